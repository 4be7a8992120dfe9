import json
import shutil
from pathlib import Path

import pytest
import torch
from flamingo_layout import VOCAB, WIDTH
from PIL import Image
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor

from medvcd_adapters.med_flamingo import MedFlamingoLoader
from medvcd_adapters.med_flamingo.prompter import PREAMBLE
from medvcd_sdk.errors import CheckpointError, InputError, OptionError
from medvcd_sdk.plugin.loader import Checkpoint, LoadOptions, Turn

END_OF_CHUNK, IMAGE = VOCAB, VOCAB + 1
RED, GREEN, BLUE = (Image.new("RGB", (40, 30), name) for name in ("red", "green", "blue"))
FEW_SHOT = [Turn([RED], "Which side?", "left"), Turn([GREEN], "Is the heart enlarged?")]
RAGGED = [[Turn([BLUE], "Which side?")], FEW_SHOT, [Turn([], "Is it?")]]
SCORED = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}


def load(source, parts, processor_kwargs=None, **model_kwargs):
    model_kwargs = {"dtype": torch.float32, "device_map": "cpu"} | model_kwargs
    options = LoadOptions(model_kwargs, processor_kwargs or {}, parts)
    return MedFlamingoLoader.load(Checkpoint(str(source)), options)


def with_edited_weights(published, folder, edit):
    weights = torch.load(Path(published["source"]) / "model.pt")
    torch.save(edit(weights), folder / "model.pt")
    return {"source": folder, "parts": published["parts"]}


def without(part):
    return lambda weights: {name: value for name, value in weights.items() if part not in name}


def first_logits(model, prompter):
    return model(**prompter.encode([FEW_SHOT])).logits[0, -1]


@pytest.fixture(scope="module")
def loaded(published):
    return load(**published)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_logits_equal_open_flamingos(published, attention):
    model, _ = load(**published, attn_implementation=attention)
    ids = torch.tensor([[1, 300, IMAGE, 301, 302, END_OF_CHUNK, IMAGE, 303, 304]])
    pixels = torch.arange(2 * 3 * 28 * 28.0).sin().view(1, 2, 3, 28, 28)
    # From open_flamingo 2.0.1 on the same checkpoint: before any image, and after each.
    theirs = [
        [-0.53208, -0.24339, 0.45154],
        [-0.83764, -0.80658, 0.28870],
        [-0.35859, -1.08701, -0.10500],
    ]
    ours = model(ids, pixel_values=pixels).logits[0, [1, 4, 8], :3]
    torch.testing.assert_close(ours, torch.tensor(theirs), atol=1e-4, rtol=0)


def test_a_few_shot_prompt_is_the_authors(published, loaded):
    pieces = SentencePieceProcessor(model_file=f"{published['parts']['base']}/tokenizer.model")
    shot = pieces.encode("Question: Which side? Answer: left.")
    last = pieces.encode("Question: Is the heart enlarged? Answer:")
    expected = [1, *pieces.encode(PREAMBLE), IMAGE, *shot, END_OF_CHUNK, IMAGE, *last]
    model, prompter = loaded
    assert prompter.encode([FEW_SHOT])["input_ids"].tolist() == [expected]
    assert model.generation_config.eos_token_id == [END_OF_CHUNK, 2]


@pytest.mark.parametrize("beams", [1, 3])
def test_a_ragged_batch_equals_its_solo_runs(loaded, beams):
    model, prompter = loaded
    batch = model.generate(**prompter.encode(RAGGED), num_beams=beams, **SCORED)
    for row, turns in enumerate(RAGGED):
        solo = model.generate(**prompter.encode([turns]), num_beams=beams, **SCORED)
        assert torch.equal(batch.sequences[row, -4:], solo.sequences[0, -4:])
        torch.testing.assert_close(
            batch.logits[-1][row * beams], solo.logits[-1][0], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    "way",
    [{}, {"use_cache": False}, {"prefill_chunk_size": 16}, {"cache_implementation": "static"}],
)
def test_generated_tokens_see_the_last_image(loaded, way):
    model, prompter = loaded
    inputs = prompter.encode([FEW_SHOT])
    output = model.generate(**inputs, **SCORED, **way)
    whole = model(output.sequences[:, :-1], pixel_values=inputs["pixel_values"]).logits
    torch.testing.assert_close(torch.stack(output.logits, 1), whole[:, -4:], atol=1e-4, rtol=0)


def test_each_image_is_encoded_once(loaded):
    model, prompter = loaded
    counts = []
    with model.vision_tower.register_forward_pre_hook(lambda _, args: counts.append(len(args[0]))):
        model.generate(**prompter.encode(RAGGED), num_beams=2, max_new_tokens=3)
    assert counts == [3]


def test_images_without_marks_are_refused(loaded):
    model, prompter = loaded
    inputs = prompter.encode([FEW_SHOT])
    with pytest.raises(InputError, match="2 <image> marks, but there are 1 images"):
        model.generate(**inputs | {"pixel_values": inputs["pixel_values"][:, :1]})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(published, loaded, dtype):
    model, prompter = load(**published, dtype=dtype, attn_implementation="eager")
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    half = first_logits(model, prompter).float()
    torch.testing.assert_close(half, first_logits(*loaded), atol=0.3, rtol=0)


def test_offloading_changes_nothing(published, loaded, tmp_path):
    devices = {"model": "disk", "lm_head": "cpu", "vision_tower": "cpu", "perceiver": "disk"}
    offloaded = load(**published, device_map=devices, offload_folder=tmp_path)
    torch.testing.assert_close(first_logits(*offloaded), first_logits(*loaded))


@pytest.mark.parametrize("alias", ["gated_cross_attn_layers.", "gated_cross_attn_layer."])
def test_either_name_of_the_gated_blocks_will_do(published, loaded, tmp_path, alias):
    edited = load(**with_edited_weights(published, tmp_path, without(alias)))
    assert torch.equal(first_logits(*edited), first_logits(*loaded))


def test_model_pt_overrides_its_parts(published, tmp_path):
    extra = {
        "lang_encoder.lm_head.weight": torch.randn(VOCAB + 3, WIDTH),
        "lang_encoder.model.layers.0.decoder_layer.input_layernorm.weight": torch.randn(WIDTH),
        "vision_encoder.visual.class_embedding": torch.randn(64),
        "vision_encoder.logit_scale": torch.tensor(1.0),
    }
    model, _ = load(**with_edited_weights(published, tmp_path, lambda weights: weights | extra))
    head, norm, token, _ = extra.values()
    assert torch.equal(model.lm_head.weight, head)
    assert torch.equal(model.model.layers[0].input_layernorm.weight, norm)
    assert torch.equal(model.vision_tower.class_embedding, token)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without("ff_gate"), "2 missing.*ff_gate"),
        (without("perceiver.layers.5"), "missing.*perceiver.layers.5"),
        (without("embed_tokens"), "wrong shape.*embed_tokens"),
        (lambda weights: weights | {"perceiver.frame_embs": torch.ones(1)}, "1 unexpected"),
        (lambda weights: weights | {"path": Path("x")}, "more than tensors"),
    ],
)
def test_weights_that_do_not_fit_are_refused(published, tmp_path, edit, message):
    with pytest.raises(CheckpointError, match=message):
        load(**with_edited_weights(published, tmp_path, edit))


@pytest.mark.parametrize("part", ["conv1", "resblocks.1.mlp.c_fc.bias"])
def test_an_incomplete_tower_is_refused(published, tmp_path, part):
    weights = load_file(f"{published['parts']['vision_tower']}/open_clip_model.safetensors")
    save_file(without(part)(weights), tmp_path / "tower.safetensors")
    parts = published["parts"] | {"vision_tower": str(tmp_path / "tower.safetensors")}
    with pytest.raises(CheckpointError, match=part):
        load(published["source"], parts)


def test_wrong_parts_and_options_are_named(published, tmp_path):
    source, parts = published["source"], published["parts"]
    with pytest.raises(CheckpointError, match=r'parts=\{"base"'):
        load(source, {})
    with pytest.raises(CheckpointError, match="open_clip_model"):
        load(source, parts | {"vision_tower": str(tmp_path)})
    with pytest.raises(OptionError, match="size"):
        load(source, parts, {"size": 336})
    base = shutil.copytree(parts["base"], tmp_path / "llama")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"hidden_size": 2 * WIDTH}))
    with pytest.raises(CheckpointError, match="wrong shape"):
        load(source, parts | {"base": str(base)})


def test_it_matches_only_its_own_layout(published):
    assert MedFlamingoLoader.matches(Checkpoint(published["source"]))
    assert MedFlamingoLoader.matches(Checkpoint("med-flamingo/med-flamingo"))
    assert not MedFlamingoLoader.matches(Checkpoint(published["parts"]["base"]))
