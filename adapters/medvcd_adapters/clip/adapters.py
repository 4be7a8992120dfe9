"""Where CLIP and SigLIP models keep their towers."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from medvcd_sdk.errors import InputError
from medvcd_sdk.plugin.adapter import Attend, Inputs
from medvcd_sdk.plugin.dual import DualAdapter, Pixels, check_rows

MODEL_TYPES = ("clip", "siglip", "siglip2")
"""SigLIP 2 at a fixed resolution, and MedSigLIP, are of the type "siglip"."""
_NAFLEX = {"pixel_values": 3, "pixel_attention_mask": 2, "spatial_shapes": 2}


def _placed(tensor: Tensor, model: nn.Module) -> Tensor:
    """`tensor` where `model` takes it. An offloaded model moves its inputs itself."""
    weight = max(model.parameters(), key=Tensor.dim)  # For pixels, the first convolution's.
    device = tensor.device if weight.is_meta else weight.device
    return tensor.to(device, weight.dtype if tensor.is_floating_point() else None)


def _attend_through(
    attend: Attend, module: Any, query: Tensor, key: Tensor, value: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """The forward pass of a batch-first `nn.MultiheadAttention`, which has no place for a tap."""
    projections = module.in_proj_weight.chunk(3), module.in_proj_bias.chunk(3)
    by_head = (
        linear(*each).unflatten(-1, (module.num_heads, -1)).transpose(1, 2)
        for each in zip((query, key, value), *projections, strict=True)
    )
    read = attend(*by_head, None)[0].flatten(2)
    return linear(read, module.out_proj.weight, module.out_proj.bias), None


class CLIPAdapter(DualAdapter):
    """transformers' CLIPModel, SiglipModel and Siglip2Model, which is the NaFlex kind."""

    name = "clip"
    priority = -5

    @classmethod
    def matches(cls, model: Any) -> bool:
        """Whether `model` is a transformers CLIP or SigLIP with both towers."""
        kind = getattr(getattr(model, "config", None), "model_type", None)
        return kind in MODEL_TYPES and hasattr(model, "text_model")

    def check_pixels(self, pixel_values: Pixels) -> None:
        """A NaFlex batch is padded patches, which mean nothing without their mask and grid."""
        if self.model.config.model_type != "siglip2":
            return super().check_pixels(pixel_values)
        if not isinstance(pixel_values, Mapping) or set(pixel_values) != set(_NAFLEX):
            raise InputError(
                f"A NaFlex model needs all that its image processor returns: {', '.join(_NAFLEX)}."
            )
        for name, ndim in _NAFLEX.items():
            check_rows(name, pixel_values[name], ndim)
        return None

    def image_features(self, pixel_values: Pixels) -> Tensor:
        """Each image's embedding in the shared space."""
        given = (
            pixel_values if isinstance(pixel_values, Mapping) else {"pixel_values": pixel_values}
        )
        inputs = {name: _placed(value, self.model.vision_model) for name, value in given.items()}
        features: Tensor = self.model.get_image_features(**inputs, return_dict=True).pooler_output
        return features

    def text_features(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Each text's embedding in the shared space."""
        config = self.model.config
        context = config.text_config.max_position_embeddings
        if config.model_type != "clip" and input_ids.shape[1] != context:
            raise InputError(
                f"SigLIP reads a text at position {context}, and these have {input_ids.shape[1]} "
                f'tokens. Tokenise them with padding="max_length", max_length={context}.'
            )
        ids = _placed(input_ids, self.model.text_model)
        mask = None if attention_mask is None else attention_mask.to(ids.device)
        features: Tensor = self.model.get_text_features(ids, mask, return_dict=True).pooler_output
        return features

    def blocks(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        """Each layer of the vision tower, with its attention module."""
        return [(layer, layer.self_attn) for layer in self.model.vision_model.encoder.layers]

    @property
    def pooling_attention(self) -> nn.Module | None:
        """The attention of SigLIP's head, inside any LoRA wrapper. CLIP has no head."""
        head = getattr(self.model.vision_model, "head", None)
        parts = head.modules() if head else ()
        return next((each for each in parts if isinstance(each, nn.MultiheadAttention)), None)

    def pool(self, states: Tensor) -> Tensor:
        """SigLIP's final norm and head."""
        tower = self.model.vision_model
        features: Tensor = tower.head(tower.post_layernorm(states))
        return features

    def visual_tokens(self, inputs: Inputs) -> Tensor:
        """The patches, without NaFlex's padding."""
        patches, pixels = super().visual_tokens(inputs), inputs.get("pixel_values")
        return (
            pixels["pixel_attention_mask"].to(patches) if isinstance(pixels, Mapping) else patches
        )

    def tap(self, module: Any, attend: Attend) -> None:
        """Make `module` compute its attention through `attend`."""
        if isinstance(module, nn.MultiheadAttention):
            module.forward = partial(_attend_through, attend, module)  # type: ignore[method-assign]
        else:
            super().tap(module, attend)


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
