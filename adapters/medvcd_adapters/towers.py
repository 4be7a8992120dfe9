"""Where a transformers model keeps its pixels and its vision tower."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

from medvcd_adapters.geometry import native_geometry
from medvcd_sdk.errors import InputError, UnsupportedError
from medvcd_sdk.hf.copying import WeightSharingCopy
from medvcd_sdk.plugin.adapter import Adapter, Inputs
from medvcd_sdk.plugin.geometry import Tile
from medvcd_sdk.plugin.method import Need

_CLASS_TOKEN_TOWERS = ("clip_vision_model", "internvl_vision")
# Their projectors keep the patches apart and in order, where others resample or pool them.
_PATCHWISE_MODELS = ("llava", "vipllava", "llava_next", "internvl")


def _unpadded(image: Tensor) -> Tensor:
    """Without its trailing zeros, which is how processors pad."""
    filled = image != 0
    for dim in range(image.ndim):
        places = filled.movedim(dim, 0).flatten(1).any(1).nonzero()
        image = image.narrow(dim, 0, int(places[-1]) + 1 if len(places) else 0)
    return image


def _tiles(images: Tensor) -> list[Tensor]:
    """Each (channels, height, width) or (patches, values) part of a padded batch."""
    if images.ndim > 4:
        return [tile for part in images for tile in _tiles(part)]
    return [tile for tile in map(_unpadded, images) if tile.numel()]


class TowerAdapter(Adapter):
    """The part of the native adapters that faces the vision tower."""

    def lacks(self, need: Need) -> str | None:
        if need is not Need.CLASS_ATTENTION:
            return super().lacks(need)
        config = self.model.config
        tower = getattr(getattr(config, "vision_config", None), "model_type", None)
        if tower in _CLASS_TOKEN_TOWERS and config.model_type in _PATCHWISE_MODELS:
            return None
        return "its vision tower has no class token whose patches map onto the visual tokens"

    def pixels(self, inputs: Inputs) -> list[Tensor]:
        views: list[Tensor] = []
        for name, value in inputs.items():
            if not (isinstance(value, Tensor) and ("pixel_values" in name or "patches" in name)):
                continue
            if not value.is_floating_point():
                continue
            kind = "video" if "video" in name else "image"
            grid = inputs.get(f"{kind}_grid_thw")
            places = inputs.get(f"{kind}_position_ids")
            if grid is not None and len(value) == grid.prod(-1).sum():
                views += value.split(grid.prod(-1).tolist())
            elif places is not None and places.shape[:-1] == value.shape[:-1]:
                # These pixels are not centred, so zero is black as well as padding.
                counts = (places[..., 0] >= 0).sum(-1).flatten().tolist()
                frames = value.view(-1, *value.shape[-2:])
                views += [frame[:count] for frame, count in zip(frames, counts, strict=True)]
            elif value.ndim > 2:
                views += _tiles(value)
            else:
                raise UnsupportedError(f"Nothing shows where one image of `{name}` ends.")
        return views

    def geometry(self, inputs: Inputs) -> list[Tile]:
        return native_geometry(self, inputs)

    def class_attention(self, inputs: Inputs) -> Tensor:
        visual = self.visual_tokens(inputs)
        drawn = torch.zeros_like(visual, dtype=torch.float32)
        if not visual.any():
            return drawn
        if (pixels := inputs.get("pixel_values")) is None:
            raise InputError("This method reads the vision tower. Pass `pixel_values`.")
        model = self.model.base_model
        if hasattr(model, "pack_image_features"):
            per_token = self._on_packed_tiles(pixels, inputs["image_sizes"])
        else:
            per_token = self._on_patches(pixels)
        if hasattr(model, "pixel_shuffle"):
            side = int(per_token.shape[1] ** 0.5)
            grid = per_token.reshape(-1, side, side, 1)
            per_token = model.pixel_shuffle(grid, model.config.downsample_ratio).sum(-1)
        drawn[visual] = per_token.flatten().to(drawn)
        return drawn

    def _on_packed_tiles(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        """LLaVA-NeXT lays an image's tiles out as one grid, and ends each row with a newline."""
        model, config = self.model.base_model, self.model.config
        side = config.vision_config.image_size
        counts = [image_size_to_num_patches(s, config.image_grid_pinpoints, side) for s in sizes]
        if pixels.ndim == 5:
            pixels = torch.cat([tiles[:count] for tiles, count in zip(pixels, counts, strict=True)])
        drawn = self._on_patches(pixels).unsqueeze(-1)
        packed, _ = model.pack_image_features(
            drawn.split(counts), sizes, config.vision_feature_select_strategy, drawn.new_zeros(1)
        )
        return torch.cat(packed)

    def _on_patches(self, pixels: Tensor) -> Tensor:
        """The class token's attention in the last layer, averaged over heads: (tiles, patches)."""
        tower = WeightSharingCopy(self.model.base_model.vision_tower).model
        rows: list[Tensor] = []

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any) -> Any:
            scale = kwargs["scaling"]
            rows.append((query[:, :, :1].float() @ key.float().mT * scale).softmax(-1).mean((1, 2)))
            output = scaled_dot_product_attention(query, key, value, scale=scale)
            return output.transpose(1, 2), None

        self.tap([module for module in tower.modules() if hasattr(module, "k_proj")][-1], attend)
        tower(pixels.to(tower.dtype))
        if getattr(self.model.config, "vision_feature_select_strategy", "default") == "default":
            return rows[0][:, 1:]
        # The class token is then a visual token too, but it is no patch.
        return torch.cat([0 * rows[0][:, :1], rows[0][:, 1:]], 1)
