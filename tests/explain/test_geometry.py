"""Each layout, against the model's own processor, tower and projector."""

from dataclasses import replace
from functools import partial

import numpy as np
import original_layouts
import pytest
import tiny
from cachetools import cached
from PIL import Image

from medvcd_adapters.geometry import LAYOUTS
from medvcd_sdk import Question, load, wrap
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.explain.views import views_of
from medvcd_sdk.hf.copying import WeightSharingCopy
from medvcd_sdk.testing.catalogue import tiny_model
from medvcd_sdk.testing.catalogue.prompts import one_image_prompt
from medvcd_sdk.testing.catalogue.recipes import RECIPES, Recipe

pytestmark = pytest.mark.filterwarnings("ignore:The image is blank")

GREY, RED = (90, 100, 110), (250, 0, 0)
WIDE, TALL = (96, 64), (64, 96)
UNCROPPED = {"do_center_crop": False, "size": {"height": 32, "width": 32}}
IN_TILES = {"do_image_splitting": True, "size": {"longest_edge": 96}}
ANY_AREA = {"size": {"shortest_edge": 32**2, "longest_edge": 128**2}}
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 16,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
PINPOINTS = {"image_grid_pinpoints": [[64, 96]]}
UNROLLED = [name for name in LAYOUTS if name.startswith(("qwen", "glm"))]
PROCESSORS = {
    "aya_vision": {"crop_to_patches": True, "max_patches": 6},
    "cohere2_vision": {"max_patches": 6},
    "gemma3": PAN_AND_SCAN,
    "idefics3": IN_TILES,
    "internvl": {"crop_to_patches": True, "max_patches": 6},
    "llama4": {"max_patches": 6},
    "llava": {"do_pad": True},
    "llava_next": PINPOINTS,
    "mistral3": {"size": {"longest_edge": 96}},
    "smolvlm": IN_TILES,
    "vipllava": UNCROPPED,
} | dict.fromkeys(UNROLLED, ANY_AREA)


def scan(size, marked=True):
    """Markers in the top right corner and off the centre, which no flip or turn maps together."""
    image = Image.new("RGB", size, GREY)
    width, height = size
    if marked:
        image.paste(RED, (width * 7 // 8, 0, width, height // 8))
        image.paste(RED, (width // 4, height * 5 // 8, width * 5 // 16, height * 11 // 16))
    return image


def unmix(adapter):
    """Silence the tower's attention, so that a token changes only if its own pixels do."""
    decoder = set(adapter.decoder.modules())
    for module in adapter.model.modules():
        if "Attention" in type(module).__name__ and module not in decoder:
            for weight in module.parameters():
                weight.data.zero_()


def visual_embeddings(adapter, inputs):
    twin, entering = WeightSharingCopy(adapter.model).model, []
    type(adapter)(twin).layers[0].register_forward_pre_hook(
        lambda _, args: entering.append(args[0])
    )
    twin.generate(**inputs, max_new_tokens=1)
    return entering[0][adapter.visual_tokens(inputs)]


def check_markers(adapter, encode, size):
    """The tokens that the markers change are exactly those whose cells show them."""
    unmix(adapter)
    marked, blank = scan(size), scan(size, marked=False)
    before, after = (visual_embeddings(adapter, encode(image)) for image in (blank, marked))
    changed = set(((after - before).abs().amax(1) > 1e-5).nonzero().flatten().tolist())
    (views, no_map), (blanks, _) = (views_of(adapter, image, encode) for image in (marked, blank))
    assert no_map is None
    shown = set()
    for view, other in zip(views, blanks, strict=True):
        differs = np.asarray(view.image) != np.asarray(other.image)
        rows, columns = view.tokens.shape
        cells = differs.reshape(rows, view.image.height // rows, columns, -1).any((1, 3))
        shown |= set(view.tokens[cells].tolist()) - {-1}
        # The corner marker is still at the top right, and the colours are the image's.
        pixels = np.asarray(view.image).astype(int)
        y, x = np.nonzero(np.abs(pixels - RED).max(2) < 40)
        assert x.max() > 0.7 * view.image.width and y[x.argmax()] < 0.4 * view.image.height
        assert np.abs(pixels - GREY).max(2).min() <= 1
    assert changed == shown
    assert 1 < len(changed) < len(before) * 0.8
    return views


def catalogue(model_type):
    model, _ = tiny_model(model_type)
    recipe = RECIPES.get(model_type, Recipe())
    recipe = replace(recipe, processor=recipe.processor | PROCESSORS.get(model_type, {}))
    if model_type in (*UNROLLED, "mistral3"):
        recipe = replace(recipe, placeholders=12 * 8)
    if model_type == "qwen2_5_vl":
        # Small enough that the tower reorders its patches into windows.
        model.model.visual.window_size = 32
    if model_type == "llava_next":
        model.config.update(PINPOINTS)
    encode = cached({}, Image.Image.tobytes)(partial(one_image_prompt, model, recipe))
    return wrap(model, "plain").adapter, encode


@pytest.mark.parametrize("model_type", LAYOUTS)
def test_markers_change_the_tokens_drawn_over_them(model_type):
    # LLaVA-NeXT pads this one, and drops the padding's tokens.
    views = check_markers(*catalogue(model_type), (96, 48) if model_type == "llava_next" else WIDE)
    if "max_patches" in PROCESSORS.get(model_type, {}) or model_type in ("smolvlm", "llava_next"):
        assert sorted(view.tiles for view in views) == [(1, 1), (2, 3)]


def loaded(folder, **processor):
    vlm = load(folder, processor_kwargs=processor)

    def encode(image):
        return vlm.text.encode(vlm.text.conversations([Question(image, "Why?", allow_blank=True)]))

    return vlm.wrapped.adapter, encode


@pytest.mark.parametrize(
    ("write", "processor", "tiles"),
    [
        (tiny.write_smolvlm, IN_TILES, [(3, 2), (1, 1)]),
        (original_layouts.write_internvl2, {"max_patches": 6}, [(3, 2), (1, 1)]),
        (original_layouts.write_llava_med, {"do_pad": True}, [(1, 1)]),
    ],
)
def test_checkpoints_with_their_own_prompters(tmp_path, write, processor, tiles):
    views = check_markers(*loaded(write(tmp_path), **processor), TALL)
    assert [view.tiles for view in views] == tiles


def test_a_crop_shows_as_the_model_saw_it(tmp_path):
    adapter, encode = loaded(original_layouts.write_llava_med(tmp_path), do_pad=False)
    image = Image.new("RGB", (200, 64), GREY)
    image.paste(RED, (180, 0, 200, 20))
    (view,), _ = views_of(adapter, image, encode)
    assert [colour for _, colour in view.image.getcolors()] == [GREY]


@pytest.mark.parametrize("model_type", ["blip-2", "idefics2"])
def test_a_square_number_of_latents_gets_pixels_but_no_map(model_type):
    adapter, encode = catalogue(model_type)
    views, no_map = views_of(adapter, scan(WIDE), encode)
    assert "resampled" in no_map
    assert views and all(view.tokens is None for view in views)


def test_a_class_token_among_the_patches_gets_no_map():
    inputs = tiny.prompt()
    inputs["input_ids"][0, 1] = tiny.IMAGE
    with pytest.raises(UnsupportedError, match="17 visual tokens form no even grid"):
        wrap(tiny.llava()).adapter.geometry(inputs)
