"""Where the native adapters find pixels, and the class token's attention."""

import pytest
import tiny
import torch
from methods.families import family
from transformers import LlavaNextConfig, LlavaNextForConditionalGeneration

from medvcd_sdk import wrap
from medvcd_sdk.hf.copying import WeightSharingCopy


def shapes(**inputs):
    return [tuple(view.shape) for view in wrap(tiny.llava()).adapter.pixels(inputs)]


def test_pixels_leave_out_padding():
    tiles = torch.zeros(2, 2, 3, 8, 8)
    tiles[0], tiles[1, 0, :, :4, :6] = 1, 1
    assert shapes(pixel_values=tiles) == [(3, 8, 8), (3, 8, 8), (3, 4, 6)]
    grids = torch.tensor([[1, 2, 2], [1, 2, 4]])
    assert shapes(pixel_values=torch.ones(12, 5), image_grid_thw=grids) == [(4, 5), (8, 5)]
    places = torch.tensor([[[0, 0], [1, 0], [-1, -1]]])
    assert shapes(pixel_values=torch.zeros(1, 3, 5), image_position_ids=places) == [(2, 5)]


def llava_next():
    """Two images of different shapes, so that tiles are padded and cropped."""
    config = LlavaNextConfig(
        text_config=tiny.TEXT,
        vision_config={"model_type": "clip_vision_model", **tiny.VISION},
        image_token_index=tiny.IMAGE,
        image_grid_pinpoints=[[32, 64], [64, 64]],
    )
    model = tiny.lively(LlavaNextForConditionalGeneration(config))
    media = {
        "pixel_values": torch.randn(2, 5, 3, 32, 32, generator=torch.Generator().manual_seed(0)),
        "image_sizes": torch.tensor([[16, 64], [64, 48]]),
    }
    count = sum(map(len, model.get_image_features(**media).pooler_output))
    return model, media | {"input_ids": torch.tensor([[1, *[tiny.IMAGE] * count, 9]])}


@pytest.mark.parametrize("build", [llava_next, lambda: family("InternVL")])
@torch.no_grad()
def test_class_attention_takes_the_same_route_as_the_features(build):
    model, inputs = build()
    adapter = wrap(model, "damro").adapter
    found = adapter.class_attention(inputs)[adapter.visual_tokens(inputs)]

    class Sum(torch.nn.Module):
        def forward(self, features):
            return features.sum(-1, keepdim=True)

    def attention_as_features(tower, args, kwargs, output):
        eager = (
            type(tower)
            ._from_config(
                type(tower.config).from_dict(tower.config.to_dict()), attn_implementation="eager"
            )
            .eval()
        )
        eager.load_state_dict(tower.state_dict())
        pixels = args[0] if args else kwargs["pixel_values"]
        row = eager(pixels, output_attentions=True).attentions[-1][:, :, 0].mean(1).unsqueeze(-1)
        output.last_hidden_state, output.hidden_states = row, dict.fromkeys((-1, -2), row)

    twin = WeightSharingCopy(model).model.model
    twin.multi_modal_projector = Sum()
    twin.image_newline = torch.nn.Parameter(torch.zeros(1))
    twin.vision_tower.register_forward_hook(attention_as_features, with_kwargs=True)
    media = {name: inputs[name] for name in ("pixel_values", "image_sizes") if name in inputs}
    expected = torch.cat(list(twin.get_image_features(**media).pooler_output))
    torch.testing.assert_close(found, expected.flatten())
