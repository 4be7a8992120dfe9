"""Where CLIP models keep their towers."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from medvcd_sdk.plugin.adapter import Attend
from medvcd_sdk.plugin.dual import DualAdapter


def _placed(tensor: Tensor, model: nn.Module) -> Tensor:
    """`tensor` where `model` takes it. An offloaded model moves its inputs itself."""
    weight = max(model.parameters(), key=Tensor.dim)  # For pixels, the first convolution's.
    device = tensor.device if weight.is_meta else weight.device
    return tensor.to(device, weight.dtype if tensor.is_floating_point() else None)


class CLIPAdapter(DualAdapter):
    """transformers' CLIPModel."""

    name = "clip"
    priority = -5

    @classmethod
    def matches(cls, model: Any) -> bool:
        """Whether `model` is a transformers CLIP with both towers."""
        config = getattr(model, "config", None)
        return getattr(config, "model_type", None) == "clip" and hasattr(model, "text_model")

    def image_features(self, pixel_values: Tensor) -> Tensor:
        """Each image's embedding in the shared space."""
        pixels = _placed(pixel_values, self.model.vision_model)
        features: Tensor = self.model.get_image_features(pixels, return_dict=True).pooler_output
        return features

    def text_features(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Each text's embedding in the shared space."""
        ids = _placed(input_ids, self.model.text_model)
        mask = None if attention_mask is None else attention_mask.to(ids.device)
        features: Tensor = self.model.get_text_features(ids, mask, return_dict=True).pooler_output
        return features

    def blocks(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        """Each layer of the vision tower, with its attention module."""
        return [(layer, layer.self_attn) for layer in self.model.vision_model.encoder.layers]


class _Diverted(TorchFunctionMode):
    """Sends this thread's `scaled_dot_product_attention` to `attend`."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not scaled_dot_product_attention:
            return func(*args, **kwargs)
        return self.attend(*args[:3], None, scaling=kwargs.get("scale"))[0].transpose(1, 2)


class OpenClipAdapter(DualAdapter):
    """open_clip's CLIP, with its own ViT or with a timm trunk, as BiomedCLIP has."""

    name = "open-clip"
    priority = -5

    @classmethod
    def matches(cls, model: Any) -> bool:
        """Whether `model` is one of open_clip's two CLIP classes."""
        # The import takes seconds, and whoever holds such a model has paid for it.
        library = sys.modules.get("open_clip")
        return library is not None and isinstance(model, library.CLIP | library.CustomTextCLIP)

    def image_features(self, pixel_values: Tensor) -> Tensor:
        """Each image's embedding in the shared space."""
        features: Tensor = self.model.encode_image(_placed(pixel_values, self.model.visual))
        return features

    def text_features(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Each text's embedding in the shared space. open_clip finds the padding itself."""
        features: Tensor = self.model.encode_text(_placed(input_ids, self.model))
        return features

    @property
    def _tower(self) -> Any:
        return getattr(self.model.visual, "trunk", self.model.visual)

    @property
    def registers(self) -> int:
        """How many tokens lie between the class token and the patches."""
        return int(getattr(self._tower, "num_prefix_tokens", 1)) - 1

    def blocks(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        """Each layer of the vision tower, with its attention module."""
        tower = self._tower
        layers = tower.transformer.resblocks if tower is self.model.visual else tower.blocks
        return [(layer, getattr(layer, "attn", layer)) for layer in layers]

    def tower_fault(self) -> str | None:
        """Why a method cannot steer this vision tower, or None if it can."""
        from open_clip import transformer
        from timm.models import vision_transformer

        tower = self._tower
        if type(tower) is transformer.VisionTransformer:
            has_class_token = tower.pool_type == "tok"
        elif type(tower) is vision_transformer.VisionTransformer:
            has_class_token = tower.global_pool == "token"
        else:
            return (
                f"its vision tower is a {type(tower).__name__}, not a plain ViT whose class token "
                'attends to patches in every layer. Use a ViT checkpoint, or the method "plain"'
            )
        if not has_class_token or tower.attn_pool is not None:
            return "its vision tower pools the patches without a class token"
        for _, attention in self.blocks():
            known = type(attention) in (transformer.Attention, vision_transformer.Attention)
            if not known or getattr(attention, "scaled_cosine", False):
                return "its vision tower's attention is not a plain scaled dot product"
        return None

    def tap(self, module: Any, attend: Attend) -> None:
        """Make `module` compute its attention through `attend`."""
        forward = module.forward
        module.use_sdpa = module.fused_attn = True  # open_clip's switch, and timm's.

        def diverted(*args: Any, **kwargs: Any) -> Any:
            with _Diverted(attend):
                return forward(*args, **kwargs)

        module.forward = diverted
