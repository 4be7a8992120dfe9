"""Where Med-Flamingo keeps its images."""

from typing import Any

import torch
from torch import Tensor

from medvcd_adapters.med_flamingo.model import MedFlamingo
from medvcd_sdk.errors import InputError
from medvcd_sdk.plugin.adapter import Adapter, Inputs


class MedFlamingoAdapter(Adapter):
    """Med-Flamingo, whose visual tokens are the perceiver's latents."""

    name = "med-flamingo"
    priority = -5

    @classmethod
    def matches(cls, model: Any) -> bool:
        """Whether `model` is this package's Med-Flamingo."""
        return isinstance(model, MedFlamingo)

    def visual_tokens(self, inputs: Inputs) -> Tensor:
        """The image that the answer sees. Each slot stands for its latents."""
        return self._visible(inputs)[:, -1]

    def pixels(self, inputs: Inputs) -> list[Tensor]:
        """Each image that some token sees, the examples' included."""
        if inputs.get("image_hidden_states") is not None:
            raise InputError(
                "This method changes the pixels. Pass them, not `image_hidden_states`."
            )
        used = self._visible(inputs).any(dim=1).nonzero().tolist()
        return [inputs["pixel_values"][row, slot] for row, slot in used]

    def _visible(self, inputs: Inputs) -> Tensor:
        ids = inputs["input_ids"]
        for name in ("image_hidden_states", "pixel_values"):
            if (images := inputs.get(name)) is not None:
                mask = inputs.get("cross_attention_mask")
                visible: Tensor = self.model.visible_images(ids, images.shape[1], mask)
                return visible
        return torch.zeros_like(ids, dtype=torch.bool).unsqueeze(-1)
