"""Points from objects of the authors' own code to the `load` call that replaces them."""

from typing import Any

from torch import Tensor

from medvcd_adapters.med_flamingo.loader import HUB_ID
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter, Inputs

_FLAMINGO_PARTS = ("vision_encoder", "perceiver", "lang_encoder")


def _origin(model: Any) -> tuple[str, str] | None:
    """Whose code made `model`, and the arguments that load its weights here."""
    if all(hasattr(model, part) for part in _FLAMINGO_PARTS):
        return "open_flamingo", f'"{HUB_ID}", parts={{"base": "<folder of LLaMA-7B>"}}'
    config = getattr(model, "config", None)
    kind = getattr(config, "model_type", None)
    source = repr(getattr(config, "name_or_path", None) or "<its folder or Hub id>")
    if hasattr(config, "mm_vision_tower") and not hasattr(config, "text_config"):
        return "LLaVA", source
    if kind == "internvl_chat":
        return "InternVL", source
    if kind == "qwen" and hasattr(config, "visual"):
        return "Qwen-VL", source
    return None


class AuthorsCode(Adapter):
    """Refuses objects of LLaVA's, InternVL's, Qwen-VL's and open_flamingo's own code.

    They splice the image in out of sight, or keep a cache in an older form.
    """

    name = "authors-code"
    priority = -1

    @classmethod
    def matches(cls, model: Any) -> bool:
        """Never true: it raises for the authors' objects, naming the `load` call to use."""
        if origin := _origin(model):
            raise UnsupportedError(
                f"{type(model).__name__} comes from {origin[0]}'s own code, whose decoding cannot "
                f"be steered. Load the same weights with `medvcd_sdk.load({origin[1]})`."
            )
        return False

    def visual_tokens(self, inputs: Inputs) -> Tensor:
        """Always raises, as this adapter serves no model."""
        raise UnsupportedError("This adapter only refuses. Use `medvcd_sdk.load`.")
