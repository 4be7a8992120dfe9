import json
import shutil

import pytest
import torch
from PIL import Image

from medvcd_sdk.errors import CheckpointError, InputError, OptionError
from medvcd_sdk.plugin.loader import Checkpoint, LoadOptions, Turn

plugin = pytest.importorskip("medvcd_biomedgpt", reason="needs `pip install ./plugins/biomedgpt`")

RED, BLUE = (Image.new("RGB", (40, 30), name) for name in ("red", "blue"))
RAGGED = [
    [Turn([RED], "Which side?")],
    [Turn([BLUE], "What does the image describe?")],
    [Turn([], "Is the heart enlarged?")],
]
SCORED = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}


def load(source, processor_kwargs, **model_kwargs):
    model_kwargs = {"dtype": torch.float32, "device_map": "cpu"} | model_kwargs
    options = LoadOptions(model_kwargs, processor_kwargs)
    return plugin.BiomedGPTLoader.load(Checkpoint(str(source)), options)


def last_logits(model, prompter):
    return model.generate(**prompter.encode(RAGGED), **SCORED | {"max_new_tokens": 1}).logits[0]


@pytest.fixture(scope="module")
def loaded(published):
    return load(**published)


@pytest.fixture
def copied(published, tmp_path):
    return shutil.copytree(published["source"], tmp_path / "copy")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_logits_equal_the_ofa_forks(published, attention):
    model, _ = load(**published, attn_implementation=attention)
    # From OFAModel on the same checkpoint. Both texts reach the logarithmic buckets.
    theirs = [
        [1.17515, -0.92126, 0.60866],
        [-1.16763, -1.07409, -1.03783],
        [-1.06872, -0.85318, -0.43588],
    ]
    ours = model(
        torch.tensor([[0, *range(10, 22), 2]]),
        pixel_values=torch.arange(3 * 48 * 64.0).sin().view(1, 3, 48, 64),
        decoder_input_ids=torch.tensor([[0, *range(30, 41)]]),
    ).logits[0, [0, 5, 11], :3]
    torch.testing.assert_close(ours, torch.tensor(theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_ragged_batch_equals_its_solo_runs(loaded, beams):
    model, prompter = loaded
    batch = model.generate(**prompter.encode(RAGGED), num_beams=beams, **SCORED)
    for row, turns in enumerate(RAGGED):
        solo = model.generate(**prompter.encode([turns]), num_beams=beams, **SCORED)
        assert torch.equal(batch.sequences[row], solo.sequences[0])
        torch.testing.assert_close(
            batch.logits[-1][row * beams], solo.logits[-1][0], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("way", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_decoding_equals_one_whole_pass(loaded, way):
    model, prompter = loaded
    inputs = prompter.encode(RAGGED)
    output = model.generate(**inputs, **SCORED, **way)
    whole = model(**inputs, decoder_input_ids=output.sequences[:, :-1]).logits
    torch.testing.assert_close(torch.stack(output.logits, 1), whole, atol=1e-4, rtol=0)


def test_a_pass_on_a_cache_takes_several_tokens(loaded):
    model, prompter = loaded
    inputs, answer = prompter.encode(RAGGED[:1]), torch.tensor([[0, 30, 31, 32, 33]])
    cache = model(**inputs, decoder_input_ids=answer[:, :2], use_cache=True).cache
    rest = model(**inputs, decoder_input_ids=answer[:, 2:], cache=cache).logits
    whole = model(**inputs, decoder_input_ids=answer).logits
    torch.testing.assert_close(rest, whole[:, 2:], atol=1e-4, rtol=0)


def test_half_precision_and_offloading_stay_close(published, loaded, tmp_path):
    exact = last_logits(*loaded)
    half = load(**published, dtype=torch.bfloat16)
    torch.testing.assert_close(last_logits(*half), exact, atol=0.3, rtol=0)
    offloaded = load(**published, device_map={"": "disk"}, offload_folder=tmp_path)
    torch.testing.assert_close(last_logits(*offloaded), exact)


def test_a_question_is_written_as_in_training(loaded):
    _, prompter = loaded
    ids = prompter.encode([[Turn([RED], "Is the\n X-ray/CT <PAD> <S> <BIN_1>?")]])["input_ids"][0]
    assert prompter.tokenizer.decode(ids) == "<s> is the x ray ct <pad> <s> <bin_1>?</s>"
    assert ids[1:-1].min() > 4 and ids.max() < 300


def test_the_embeddings_are_held_once(loaded):
    model, _ = loaded
    assert (
        model.lm_head.weight
        is model.encoder.embed_tokens.weight
        is model.decoder.embed_tokens.weight
    )


def test_boxes_survive_decoding(loaded):
    model, prompter = loaded
    last = model.config.vocab_size - 1
    assert prompter.tokenizer.decode([0, last, 2], skip_special_tokens=True) == "<bin_999>"


@pytest.mark.parametrize(
    "turns", [[Turn([RED, BLUE], "Which?")], [Turn([RED], "Side?", "left"), Turn([BLUE], "Side?")]]
)
def test_several_images_and_examples_are_refused(loaded, turns):
    with pytest.raises(InputError, match="at most one image"):
        loaded[1].encode([turns])


def test_text_past_the_position_table_is_refused(loaded):
    model, prompter = loaded
    with pytest.raises(InputError, match="reads at most 1024"):
        model.generate(**prompter.encode([[Turn([RED], "yes " * 1024)]]))
    with pytest.raises(OptionError, match="writes at most 1024"):
        model.generate(**prompter.encode(RAGGED), max_new_tokens=1025)


@pytest.mark.parametrize("options", [{"image_size": 673}, {"image_size": "480"}, {"size": 480}])
def test_bad_image_options_are_refused(published, options):
    with pytest.raises(OptionError, match="image_size"):
        load(published["source"], options)


def test_missing_and_unexpected_weights_are_refused(copied):
    weights = torch.load(copied / "pytorch_model.bin")
    weights["decoder.layers.0.attn_ln.bias"] = weights.pop("decoder.layers.0.cross_attn.c_attn")
    torch.save(weights, copied / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"1 missing.*c_attn.*1 unexpected.*attn_ln"):
        load(copied, {})


def test_other_arithmetic_is_refused(copied):
    config = json.loads((copied / "config.json").read_text())
    (copied / "config.json").write_text(json.dumps(config | {"scale_embedding": True}))
    with pytest.raises(CheckpointError, match="scale_embedding=True"):
        load(copied, {})


def test_merges_may_have_windows_line_ends_but_not_be_damaged(copied, loaded):
    merges = copied / "merges.txt"
    merges.write_text(merges.read_text("utf-8") + "\n", "utf-8-sig", newline="\r\n")
    ids = load(copied, {})[1].encode(RAGGED)["input_ids"]
    assert torch.equal(ids, loaded[1].encode(RAGGED)["input_ids"])
    merges.write_text("<html>Not found</html>")
    with pytest.raises(CheckpointError, match=r"merges\.txt"):
        load(copied, {})
