"""An example adapter for medvcd-sdk."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from medvcd_sdk import Adapter, hookimpl


class TaggedSpanAdapter(Adapter):
    """Models whose image lies between two tags."""

    name = "tagged-span"

    @classmethod
    def matches(cls, model: Any) -> bool:
        return hasattr(getattr(model, "config", None), "image_tags")

    def visual_tokens(self, inputs: Mapping[str, Any]) -> Tensor:
        opens, closes = (inputs["input_ids"] == tag for tag in self.model.config.image_tags)
        inside: Tensor = (opens.cumsum(1) > closes.cumsum(1)) & ~opens
        return inside


@hookimpl
def medvcd_register_adapters(register: Callable[[type[Adapter]], None]) -> None:
    register(TaggedSpanAdapter)
