"""What holds for every family, on a tiny random checkpoint in its original layout."""

import pytest
import torch

import medvcd_sdk
from medvcd_sdk.plugin.loader import Turn
from medvcd_sdk.testing import check_adapter

QUESTION = "Is there a  fracture (骨折) of 12.5 mm?\nAnswer yes or no."

# The first three next-token logits that each model's own code gave for these checkpoints, from its
# own template, tokenizer and preprocessing. A change to a builder's weights makes them stale.
AUTHORS_LOGITS = {
    "llava-med-1.5": [0.1256, -0.0127, -0.6922],
    "llava-med-1.0": [1.6933, -0.7908, -1.2969],
    "internvl2-internlm2": [0.5241, -0.7022, 0.5214],
    "internvl2-qwen2": [0.2527, 1.4785, 0.3504],
    "internvl2-phi3": [-0.4246, 1.5344, -1.939],
    "internvl2-llama": [-0.6813, -0.6793, -2.0813],
    "qwen-vl": [-0.6828, -1.1124, -0.4901],
}
END_TOKENS = {
    "llava-med-1.5": ["</s>"],
    "llava-med-1.0": ["</s>"],
    "internvl2-phi3": ["<|end|>"],
    "qwen-vl": ["<|im_end|>", "<|im_start|>", "<|endoftext|>"],
}


@pytest.fixture(scope="module")
def vlm(family, folder_of):
    return medvcd_sdk.load(folder_of(family), device_map="cpu")


@torch.no_grad()
def next_logits(vlm, turns):
    return vlm.model(**vlm.prompter.encode([turns])).logits[0, -1]


def test_logits_are_those_of_the_authors_code(vlm, family, images):
    turns = [Turn(images[:1], "What is it?", "A lung."), Turn(images[1:], QUESTION)]
    if family == "llava-med-1.0":  # Its own code sees only the last image of a prompt.
        turns = [Turn(images[:1], QUESTION)]
    assert next_logits(vlm, turns)[:3].tolist() == pytest.approx(AUTHORS_LOGITS[family], abs=2e-4)


def test_a_system_prompt_stands_where_the_authors_put_theirs(vlm, family):
    expected = {
        "llava-med-1.5": "[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nWhat? [/INST] CT </s>[INST] Why?",
        "llava-med-1.0": "Be brief.###Human: Hi!###",
        "internvl2-phi3": "<|system|>\nBe brief.<|end|><|user|>\nWhat?",
    }.get(family, "<|im_start|>system\nBe brief.<|im_end|>")
    turns = [Turn([], "What?", "CT", system="Be brief."), Turn([], "Why?", follows_up=True)]
    prompt = vlm.prompter.render(turns, [[], []])
    assert prompt.startswith(expected) and prompt.count("Be brief.") == 1
    assert vlm.text.encode([turns])["input_ids"].tolist() == [vlm.prompter.tokenizer.encode(prompt)]


def test_each_of_several_images_matters(vlm, images):
    flipped = [image.rotate(180) for image in images]
    both = next_logits(vlm, [Turn(images, QUESTION)])
    for changed in ([flipped[0], images[1]], [images[0], flipped[1]]):
        assert (next_logits(vlm, [Turn(changed, QUESTION)]) - both).abs().max() > 1e-3


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_batch_with_none_one_and_two_images_equals_its_solo_runs(vlm, images, num_beams):
    def generate(conversations):
        inputs = vlm.prompter.encode(conversations)
        output = vlm.model.generate(
            **inputs, num_beams=num_beams, min_new_tokens=3, max_new_tokens=3
        )
        return output[:, -3:].tolist()

    rows = [[Turn(some, "What is it?")] for some in ([], images, [], images[1:])]
    assert generate(rows) == [generate([row])[0] for row in rows]


def test_stock_generate_stops_at_the_end_token_and_emits_only_text(vlm, family, images):
    tokenizer, model = vlm.prompter.tokenizer, vlm.model
    ends = model.generation_config.eos_token_id
    assert tokenizer.convert_ids_to_tokens(ends) == END_TOKENS.get(family, ["<|im_end|>"])
    assert tokenizer.decode(ends, skip_special_tokens=True) == ""

    inputs = vlm.prompter.encode([[Turn(images[:1], "What is it?")]])
    output = model.generate(
        **inputs, max_new_tokens=1, output_scores=True, return_dict_in_generate=True
    )
    allowed = set(output.scores[0][0].isfinite().nonzero().flatten().tolist())
    assert allowed == set(tokenizer.get_vocab().values()) - {model.config.image_token_id}


def test_text_survives_the_tokenizer(vlm):
    tokenizer = vlm.prompter.tokenizer
    assert tokenizer.decode(tokenizer.encode(QUESTION), skip_special_tokens=True) == QUESTION


def test_the_generic_adapter_conforms(vlm, images):
    check_adapter(vlm.model, vlm.prompter.encode([[Turn(images, "Is the heart normal?")]]))


def test_ask(vlm, images):
    inputs = vlm.prompter.encode([[Turn(images[:1], "What is it?")]])
    expected = vlm.model.generate(**inputs, max_new_tokens=3)[0, -3:].tolist()
    plain = vlm.ask(images[0], "What is it?", method="plain", max_new_tokens=3)
    assert list(plain.token_ids) == expected

    # A placeholder in the question is text: as a token, it would outnumber the image's features.
    answer = vlm.ask(images[0], f"What is {vlm.prompter.placeholder}?", max_new_tokens=3)
    assert (answer.method, len(answer.token_ids)) == ("medvcd", 3)


@pytest.mark.parametrize("name", ["llava-med-1.0", "internvl2-internlm2", "qwen-vl"])
def test_bfloat16_eager_attention_and_disk_offload(name, folder_of, images, tmp_path):
    settings = {"dtype": "bfloat16", "model_kwargs": {"attn_implementation": "eager"}}
    whole = medvcd_sdk.load(folder_of(name), device_map="cpu", **settings)
    assert {parameter.dtype for parameter in whole.model.parameters()} == {torch.bfloat16}
    assert whole.model.config.text_config._attn_implementation == "eager"

    settings["model_kwargs"]["offload_folder"] = tmp_path
    places = dict.fromkeys(["model.vision_tower", "model.multi_modal_projector", "lm_head"], "disk")
    places["model.language_model"] = "cpu"
    offloaded = medvcd_sdk.load(folder_of(name), device_map=places, **settings)
    turns = [Turn(images[:1], "What is it?")]
    torch.testing.assert_close(next_logits(offloaded, turns), next_logits(whole, turns))
