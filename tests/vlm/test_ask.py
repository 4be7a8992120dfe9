import copy
import gc
import json
import logging
import pickle
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from PIL import Image

from medvcd_sdk import MedVCDError, Question, load
from medvcd_sdk.asking import pictures
from medvcd_sdk.errors import CheckpointError, InputError, NoImageWarning, OptionError
from medvcd_sdk.methods.dola import DoLa
from medvcd_sdk.plugin.loader import Turn

SHORT = {"max_new_tokens": 6}


@pytest.fixture(scope="module")
def vlm(smolvlm_folder):
    return load(smolvlm_folder)


def directly(vlm, images, text, method="medvcd", **settings):
    """The same question through `generate`, with none of `ask`'s caches."""
    inputs = vlm.prompter.encode([[Turn(images, text)]])
    output = vlm.wrapped.with_method(method).generate(
        **inputs, **SHORT | settings, return_dict_in_generate=True, output_logits=True
    )
    return output.sequences[0, inputs["input_ids"].shape[1] :].tolist(), output


def test_a_long_prefix_serves_single_questions_too(smolvlm_folder):
    vlm, lengths = load(smolvlm_folder), []
    norm = vlm.model.model.text_model.norm
    norm.register_forward_hook(lambda m, a, out: lengths.append(out.shape[1]))
    images = [tiny.picture(seed) for seed in range(16)]
    first, again = (vlm.ask(images, "Why?", **SHORT) for _ in range(2))
    assert sum(length > 256 for length in lengths) == 1
    assert first == again
    assert first.token_ids == directly(vlm, images, "Why?")[0]


@pytest.mark.parametrize("method", ["plain", "medvcd", "medvcd-paper"])
def test_ask_and_its_batches_equal_generate(vlm, method):
    one, two, three = (tiny.picture(seed) for seed in range(3))
    asked = [
        ([one], "Is it?"),
        ([two], "Why"),
        ([one], "A longer question?"),
        ([three, one], "Both?"),
    ]
    together = vlm.ask_batch(asked, method=method, **SHORT)
    for (images, text), answer in zip(asked, together, strict=True):
        tokens, output = directly(vlm, images, text, method)
        assert answer.token_ids == vlm.ask(images, text, method=method, **SHORT).token_ids == tokens
        rows = output.beam_indices[0] if "beam_indices" in output else [0] * len(tokens)
        steps = zip(output.logits, rows, tokens, strict=True)
        expected = [float(logits[row].softmax(-1)[token]) for logits, row, token in steps]
        assert answer.probabilities == pytest.approx(expected, abs=1e-4)
        assert (answer.method, answer.stop_reason) == (method, "length")
        assert (answer.image_dependence is None) == (method != "medvcd")


def test_an_image_is_read_once_for_all_questions_and_methods(smolvlm_folder):
    vlm, lengths, encodings = load(smolvlm_folder), [], []
    vlm.model.model.vision_model.register_forward_hook(lambda *_: encodings.append(1))
    vlm.model.model.text_model.norm.register_forward_hook(
        lambda m, a, out: lengths.append(out.shape[1])
    )
    for method in ("plain", "medvcd", "medvcd-paper"):
        vlm.ask_batch([(tiny.picture(), text) for text in "abc"], method=method, max_new_tokens=1)
    assert len(encodings) == 1
    assert len(lengths) == 4
    before = vlm.ask(tiny.picture(), "a", **SHORT)
    with torch.no_grad():
        next(vlm.model.model.connector.parameters()).neg_()
    assert vlm.ask(tiny.picture(), "a", **SHORT).probabilities != before.probabilities


@pytest.mark.parametrize(
    "typed", ["<image>", "<end_of_utterance>", "<<image>image>", "<row_1_col_1>"]
)
def test_a_typed_special_token_stays_text(vlm, typed):
    def special(text):
        ids = vlm.text.encode(vlm.text.conversations([Question(tiny.picture(), text)]))["input_ids"]
        return [i for i in ids[0].tolist() if i in vlm.prompter.tokenizer.added_tokens_decoder]

    assert special(f"What is {typed}?") == special("What is it?")
    assert vlm.ask(tiny.picture(), typed, **SHORT).token_ids


def test_stop_reasons(vlm):
    whole = vlm.ask(tiny.picture(), "Why?", max_new_tokens=24)
    cut = next(
        n
        for n in range(2, 24)
        if whole.tokens[n].isalnum() and whole.tokens[n] not in whole.tokens[:n]
    )
    ended = vlm.ask(tiny.picture(), "Why?", eos_token_id=whole.token_ids[cut])
    assert (ended.stop_reason, ended.token_ids) == ("end", whole.token_ids[:cut])
    stopped = vlm.ask(tiny.picture(), "Why?", stop_strings=whole.tokens[cut])
    assert (stopped.stop_reason, stopped.text) == ("stop_string", ended.text)


def test_a_stream_gives_the_answer_and_stops_when_abandoned(vlm):
    stream = vlm.stream(tiny.picture(), "Why?", max_new_tokens=20)
    assert stream.answer is None
    whole = vlm.ask(tiny.picture(), "Why?", max_new_tokens=20)
    assert ("".join(stream), list(stream), stream.answer) == (whole.text, [], whole)
    assert stream.answer.stop_reason == "length"
    threads, steps = threading.active_count(), []

    def count(ids, scores):
        steps.append(1)
        return scores

    long = {"min_new_tokens": 1500, "max_new_tokens": 1500, "logits_processor": [count]}
    pieces = vlm.stream(tiny.picture(), "Why?", **long)
    next(pieces)
    pieces.close()
    assert threading.active_count() == threads
    assert len(steps) < 1500


def test_threads_get_the_answers_that_they_get_alone(vlm):
    def ask(n):
        sampling = {"do_sample": True, "seed": n} if n % 2 else {}
        return vlm.ask(tiny.picture(n % 3), "Why" + "?" * n, **SHORT, **sampling).token_ids

    alone = [ask(n) for n in range(8)]
    vlm.clear_caches()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(8))) == alone


def test_no_image_is_plain_and_flagged(vlm):
    with pytest.warns(NoImageWarning):
        answer = vlm.ask(None, "Why?", **SHORT)
    assert answer.method == "plain"
    assert answer.token_ids == vlm.ask(None, "Why?", method="plain", **SHORT).token_ids


@pytest.mark.parametrize(
    ("question", "settings", "message"),
    [
        ("Jane Roe " * 300, {}, "context of 2,048"),
        ("Jane Roe " * 200_000, {}, "1,000,000 characters"),
        (" ", {}, "blank"),
        ("Jane Roe \udcff", {}, "UTF-8"),
        ("Jane Roe", {"choices": ["Jane Roe", "jane roe"]}, "differ only in case"),
        ("Jane Roe", {"choices": "ab"}, "list of 2"),
        ("Jane Roe", {"threshold": 80}, "threshold=80"),
        ("Jane Roe", {"max_new_tokens": 0}, "max_new_tokens=0"),
        ("Jane Roe", {"max_tokens": 5}, "max_tokens"),
        ("Jane Roe", {"do_sample": True, "temperature": 0.0}, "temperature"),
        ("Jane Roe", {"examples": [(None, "Jane Roe")]}, "examples"),
        ("Jane Roe", {"stop_strings": [""]}, "stop_strings"),
        ("Jane Roe", {"num_return_sequences": 2}, "one Answer"),
        ("Jane Roe", {"seed": 2**70}, "below 2"),
        ("Jane Roe", {"choices": ["Jane Roe", 7]}, "must be a string"),
        ("Jane Roe", {"choices": ["a", "b"], "max_tokens": 5}, "max_tokens"),
        ("Jane Roe", {"template": "{options}"}, "must hold"),
    ],
    ids=range(17),
)
def test_errors_name_the_cause_and_not_the_patient(vlm, question, settings, message):
    with pytest.raises((InputError, OptionError), match=message) as caught:
        vlm.ask(tiny.picture(), question, **settings)
    assert "Jane" not in str(caught.value)


def test_a_folder_answers_offline_and_logs_no_text(smolvlm_folder, monkeypatch, caplog, capfd):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("used the network"))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with caplog.at_level(logging.DEBUG), caplog.at_level(logging.DEBUG, "transformers"):
        answer = load(smolvlm_folder).ask(tiny.picture(), "Is Jane Roe well?", max_new_tokens=16)
    written = caplog.text + "".join(capfd.readouterr()) + repr(answer)
    assert "Jane" not in written
    assert answer.text not in written


def test_memory_stays_flat_over_many_calls(smolvlm_folder):
    vlm = load(smolvlm_folder, cache_bytes=400_000)

    def held_after(calls):
        for n in calls:
            vlm.ask(tiny.picture(n), f"Question {n}?", max_new_tokens=1)
        gc.collect()
        tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor]
        return sum(t.nbytes for t in tensors), len(gc.get_objects())

    before, after = held_after(range(50)), held_after(range(50, 1050))
    assert after[0] <= before[0] + 50_000
    assert after[1] <= before[1] + 1000


def test_bad_checkpoints_and_options_are_refused(smolvlm_folder, tmp_path):
    with pytest.raises(CheckpointError, match="neither a folder"):
        load(tmp_path / "absent")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(CheckpointError, match="'llama'"):
        load(tmp_path)
    for options in (
        {"dtype": "int3"},
        {"processor_kwargs": {"tiles": 1}},
        {"parts": {"base": "x"}},
    ):
        with pytest.raises(MedVCDError, match="Unknown"):
            load(smolvlm_folder, **options)


def test_a_tuned_file_sets_method_and_threshold(smolvlm_folder, tmp_path):
    path = tmp_path / "tuned.json"
    path.write_text('{"method": "medvcd", "options": {"alpha": 1}, "threshold": 1}', "utf-8-sig")
    vlm = load(smolvlm_folder, path, beta=0.2)
    assert (vlm.wrapped.method.alpha, vlm.wrapped.method.beta) == (1, 0.2)
    assert vlm.ask(tiny.picture(), "Is it?", choices=["yes", "no"]).abstained
    assert vlm.ask(tiny.picture(), "Is it?", method="plain", **SHORT).abstained
    assert not vlm.ask(tiny.picture(), "Is it?", method="plain", threshold=0, **SHORT).abstained
    with pytest.raises(MedVCDError, match="threshold"):
        load(smolvlm_folder).stream(tiny.picture(), "Is it?", method=path)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_row_that_stops_first_drops_its_padding(vlm, beams):
    def first_prompt_stops(ids, scores):
        return torch.arange(len(ids)) < len(ids) // 2

    asked = [(tiny.picture(), "a"), (tiny.picture(), "bb")]
    found = vlm.ask_batch(asked, stopping_criteria=[first_prompt_stops], num_beams=beams, **SHORT)
    assert [(len(a.token_ids), a.stop_reason) for a in found] == [(1, "stopped"), (6, "length")]


def test_a_model_that_padding_upsets_is_asked_singly(vlm, monkeypatch):
    monkeypatch.setattr(vlm.model.config, "model_type", "kosmos-2")
    sizes, asked = [], [(tiny.picture(), "a"), (tiny.picture(), "bb")]
    vlm.ask_batch(asked, on_progress=sizes.append, max_new_tokens=1)
    assert sizes == [1, 1]


def test_dolas_probabilities_are_not_won_by_implausible_tokens(vlm):
    plain, strict = (
        vlm.ask(tiny.picture(), "Why?", method=method, max_new_tokens=1)
        for method in ("plain", DoLa(plausibility=1))
    )
    assert strict.token_ids == plain.token_ids
    assert strict.probabilities == pytest.approx(plain.probabilities, abs=1e-5)


def test_a_blank_image_or_an_empty_list_is_refused_unless_it_is_meant(vlm):
    black, scan = Image.new("L", (40, 40)), tiny.picture()
    for image, examples, cause in [
        (black, [], "^The image is blank"),
        ([scan, black], [], "^Image 2 of 2: The image is blank"),
        (scan, [(black, "Is it?", "No")], "^Image 1 of 2"),
        ([], [], "empty.*None"),
    ]:
        with pytest.raises(InputError, match=cause):
            vlm.ask(image, "Is it?", examples=examples, choices=["yes", "no"])
    assert vlm.ask(black, "Why?", allow_blank=True, **SHORT).token_ids


def test_a_bad_question_fails_alone_and_by_its_index(vlm, tmp_path):
    image = tiny.picture()
    asked = [(image, "Why?"), (tmp_path / "Roe.png", "Why?"), (image, "Long " * 3000)]
    asked += [Question(image, "Which?", ["a"]), (tiny.picture(1), "Why?")]
    answers = vlm.ask_batch(asked, threshold=1e-9, **SHORT)
    for index, cause in {1: "does not exist", 2: "context", 3: "list of 2"}.items():
        failed = answers[index]
        assert failed.error.startswith(f"questions[{index}]: ") and cause in failed.error
        assert (failed.stop_reason, failed.abstained, "Roe" in failed.error) == (
            "error",
            True,
            False,
        )
    for index in (0, 4):
        assert answers[index].token_ids == vlm.ask(*asked[index], **SHORT).token_ids
    with pytest.raises(InputError):
        vlm.ask_batch(asked, on_error="raise", **SHORT)


def test_too_many_tiles_are_refused_before_any_image_is_decoded(smolvlm_folder, monkeypatch):
    vlm = load(smolvlm_folder, processor_kwargs={"do_image_splitting": True})
    slices = [tiny.picture(seed) for seed in range(26)]
    assert vlm.ask(slices[:3], "Why?", max_new_tokens=1).token_ids
    monkeypatch.setattr(pictures, "read_image", lambda *_: pytest.fail("an image was decoded"))
    with pytest.raises(InputError, match=r"26 images exceed.*holds 25"):
        vlm.ask(slices, "Why?")
    with pytest.raises(InputError, match="limit of 256"):
        vlm.ask(slices * 10, "Why?")


@pytest.mark.parametrize("tokenizers_own", ["<end_of_utterance>", "<pad>"])
def test_a_turns_end_stops_the_reply_though_the_config_lacks_it(
    smolvlm_folder, tmp_path, tokenizers_own
):
    folder = shutil.copytree(smolvlm_folder, tmp_path / "tuned")
    for name, change in {
        "generation_config.json": {"eos_token_id": 0},
        "tokenizer_config.json": {
            "eos_token": tokenizers_own,
            "additional_special_tokens": ["<end_of_utterance>"],
        },
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    vlm = load(folder, "plain")
    script = iter(vlm.prompter.tokenizer.encode("Yes<end_of_utterance> or no"))
    answer = vlm.ask(
        tiny.picture(), "Is it?", prefix_allowed_tokens_fn=lambda *_: [next(script)], **SHORT
    )
    assert (answer.text, answer.stop_reason) == ("Yes", "end")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda vlm: pickle.loads(pickle.dumps(vlm))])
def test_a_copy_answers_alike(vlm, duplicate):
    expected = vlm.ask(tiny.picture(), "Why?", seed=0, **SHORT)
    other = duplicate(vlm)
    assert other.model is not vlm.model is not other.wrapped.adapter.model
    assert other.ask(tiny.picture(), "Why?", seed=0, **SHORT) == expected
