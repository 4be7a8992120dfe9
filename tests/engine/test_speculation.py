"""Drafted tokens: fewer passes, and the logits of single steps."""

import pickle
import random
from copy import deepcopy

import pytest
import tiny
import torch
from engine.test_compiled import interpreted
from hypothesis import given, settings
from hypothesis import strategies as st

from medvcd_sdk import Method, load, wrap
from medvcd_sdk.cli.options import load_model
from medvcd_sdk.engine.forward import SteeredModel
from medvcd_sdk.errors import InputError, NoImageWarning, OptionError
from medvcd_sdk.evaluation import read_reports
from medvcd_sdk.plugin.registry import make_method
from medvcd_sdk.speed import layers, ngrams
from medvcd_sdk.speed.ngrams import Drafter, DraftSources, DraftTable
from medvcd_sdk.testing.catalogue import tiny_model

MODEL = tiny.llava(num_hidden_layers=2)
STRONG = {"alpha": 1.0, "beta": 0.7, "keep_ratio": 0.6, "mask_ratio": 0.5, "clusters": 2}


@pytest.fixture
def passes(monkeypatch):
    """The kind of each forward pass."""
    kinds, stock = [], SteeredModel._forward_as

    def noted(self, now, inputs):
        kinds.append(type(now).__name__)
        return stock(self, now, inputs)

    monkeypatch.setattr(SteeredModel, "_forward_as", noted)
    return kinds


def ragged(rows):
    return tiny.batch([tiny.prompt(3 + 2 * row, 1 + row % 2, seed=row) for row in range(rows)])


def answer(wrapped, inputs, **search):
    """The tokens, and each step's scores and contrast in the rows that had not ended by then."""
    steps = []

    def keep(step, scored):
        steps.append(torch.stack([scored, step.logits if step.contrast is None else step.contrast]))

    search = {"max_new_tokens": 40, "do_sample": False, **search}
    tokens = wrapped.generate(**inputs, **search, on_step=keep)
    new = tokens[:, inputs["input_ids"].shape[1] :]
    ends = torch.isin(new, new.new_tensor(search.get("eos_token_id", [-1]))).long()
    return tokens, torch.stack(steps, 2)[:, ends.cumsum(1) - ends == 0]


def assert_as_undrafted(wrapped, inputs, wrong=0.0, seed=0, atol=2e-4, **search):
    """The drafts are the right answers, with a share of their tokens made `wrong`."""
    expected = answer(wrap(wrapped.unwrapped, wrapped.method, draft=False), inputs, **search)
    chance = random.Random(seed)
    for row in expected[0].tolist():
        text = [chance.randrange(4, 96) if chance.random() < wrong else token for token in row]
        for _ in range(4):
            wrapped.drafts.supplied.add(text)
    found = answer(wrapped, inputs, **search)
    assert found[0].tolist() == expected[0].tolist()
    torch.testing.assert_close(found[1], expected[1], atol=atol, rtol=0)


@pytest.mark.parametrize("name", ["medvcd", "cutoff", "yes-bias"])
def test_right_drafts_spare_most_passes(name, passes):
    options = {"medvcd": STRONG, "yes-bias": {"token_ids": [20]}}.get(name, {})
    assert_as_undrafted(wrap(MODEL, name, **options), tiny.prompt(), max_new_tokens=70)
    drafted = passes[70:]
    assert len(drafted) <= 20 and drafted.count("Pass") == 2 * (name == "medvcd")


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    rows=st.integers(1, 5),
    every=st.sampled_from([3, 7, 32, 35]),
    wrong=st.sampled_from([0, 0.15, 0.5]),
    ends=st.lists(st.integers(4, 95), max_size=6),
    penalty=st.sampled_from([1.0, 1.4]),
    seed=st.integers(0, 99),
)
def test_rows_at_their_own_pace_get_the_logits_of_single_steps(
    rows, every, wrong, ends, penalty, seed
):
    search = {"repetition_penalty": penalty} | ({"eos_token_id": ends} if ends else {})
    wrapped = wrap(MODEL, refresh_every=every, **STRONG)
    assert_as_undrafted(wrapped, ragged(rows), wrong, seed, **search)


def test_a_row_without_an_image_is_drafted_plainly():
    inputs = tiny.batch([tiny.prompt(), tiny.prompt(9, images=0), tiny.prompt(seed=2)])
    with pytest.warns(NoImageWarning):
        assert_as_undrafted(wrap(MODEL, **STRONG), inputs, 0.1, eos_token_id=[11, 30, 50])


def test_a_row_that_a_criterion_stops_goes_on_if_nothing_pads_it():
    def first_row_is_done(ids, scores, **_):
        return torch.arange(len(ids)) == 0

    assert_as_undrafted(wrap(MODEL), ragged(2), stopping_criteria=[first_row_is_done])


def test_a_returned_cache_holds_the_answer_and_no_wrong_draft():
    search = {"max_new_tokens": 20, "return_dict_in_generate": True}
    expected, wrapped = wrap(MODEL, draft=False).generate(**ragged(2), **search), wrap(MODEL)
    for row in expected.sequences.tolist():
        wrapped.drafts.supplied.add([*row[:-6], 5, 6, 7, 8])
    found = wrapped.generate(**ragged(2), **search)
    for ours, theirs in zip(found.cache.layers, expected.cache.layers, strict=True):
        torch.testing.assert_close(ours.keys, theirs.keys, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [1, 6])
def test_one_compiled_graph_serves_drafts_of_any_length(rows, monkeypatch):
    monkeypatch.setattr(layers, "_SMALLEST_WEIGHT", 1)
    wrapped = interpreted(MODEL, draft=True, refresh_every=16, **STRONG)
    assert_as_undrafted(wrapped, ragged(rows), 0.15, eos_token_id=[11, 30] if rows > 1 else [0])
    traces = [
        pieces for key, (_, pieces, _) in wrapped.compiler.traces.items() if "width" in key[1]
    ]
    assert [len({piece.graph.code for piece in pieces}) for pieces in traces] == [3]


class Counting(Method):
    name = "counting"

    def score(self, step):
        return step.logits + step.index


@pytest.mark.parametrize(
    ("method", "search"),
    [
        ("medvcd", {"num_beams": 2}),
        ("medvcd", {"do_sample": True}),
        ("medvcd", {"output_hidden_states": True}),
        (make_method("medvcd", refresh_every=1), {}),
        (make_method("medvcd", stop_layer=1), {}),
        ("medvcd-paper", {"num_beams": 1}),
        ("vcd", {}),
        (Counting(), {}),
    ],
)
def test_what_would_not_be_exact_does_not_draft(method, search, passes):
    wrapped = wrap(MODEL, method)
    wrapped.generate(**tiny.prompt(), max_new_tokens=5, **search)
    assert "PackedPass" not in passes and not len(wrapped.drafts.answers)


def test_a_window_that_slides_and_a_callers_hook_get_single_steps(passes):
    model, inputs = tiny_model("gemma3")
    wrap(model).generate(**inputs, max_new_tokens=40, min_new_tokens=40)
    with MODEL.lm_head.register_forward_hook(lambda *_: None):
        wrap(MODEL).generate(**tiny.prompt(), max_new_tokens=5)
    assert "PackedPass" not in passes
    windowed = tiny.llava(model_type="mistral", sliding_window=80)
    assert_as_undrafted(wrap(windowed, **STRONG), ragged(1), 0.1)
    assert "PackedPass" in passes


def test_drafting_stops_while_guesses_miss_and_resumes_when_they_hit():
    table, text = DraftTable(), list(range(200))
    for _ in range(9):
        table.add(text)
    drafter = Drafter(DraftSources(table), [])
    assert [guess.token for guess in drafter.draft(text[:9], 3, 0.1, ())] == [9, 10, 11]
    assert [guess.token for guess in drafter.draft(text[:9], 3, 0.1, [11])] == [9, 10]
    for start in range(4):
        drafter.learn([*text[start : start + 9], 1000])
    assert not drafter.draft(text[:50], 3, 0.1, ())
    for end in range(50, 60):
        drafter.learn(text[:end])
    assert drafter.draft(text[:60], 3, 0.1, ())


def test_a_prompt_is_drafted_from_but_not_kept():
    table = DraftTable()
    assert (
        Drafter(DraftSources(answers=table), [[4, 5, 6, 7, 8]])
        .draft([4, 5, 6], 1, 0.1, ())[0]
        .token
        == 7
    )
    assert not len(table)


def test_the_table_is_bounded_and_drops_the_oldest(monkeypatch):
    monkeypatch.setattr(ngrams, "_MOST_RUNS", 100)
    table = DraftTable()
    table.add(range(1000))
    assert len(table) == 100
    assert (table.guess([997, 998]).token, table.guess([7, 8]).chance) == (999, 0)


def test_earlier_answers_stay_in_the_one_wrapper_until_it_is_cleared(smolvlm_folder):
    vlm = load(smolvlm_folder)
    vlm.ask(tiny.picture(), "Why?", max_new_tokens=6, min_new_tokens=6, method="plain")
    assert len(vlm.wrapped.drafts.answers)
    assert not len(pickle.loads(pickle.dumps(vlm)).wrapped.drafts.answers)
    assert not len(deepcopy(vlm.wrapped).drafts.answers)
    vlm.clear_caches()
    assert not len(vlm.wrapped.drafts.answers)
    for off in ({"draft": False}, {"cache_bytes": 0}):
        assert deepcopy(load(smolvlm_folder, **off)).wrapped.drafts is None


def test_a_seeded_call_drafts_from_supplied_reports_and_from_no_other_call(smolvlm_folder, passes):
    vlm = load(smolvlm_folder)

    def passes_of(**settings):
        passes.clear()
        answer = vlm.ask(tiny.picture(), "Why?", max_new_tokens=24, min_new_tokens=24, **settings)
        return len(passes), answer

    passes_of(seed=0)  # It reads the prefix, which is then kept.
    alone, answer = passes_of(seed=0)
    assert not len(vlm.wrapped.drafts.answers)
    for _ in range(3):
        passes_of()
    assert passes_of()[0] < passes_of(seed=0)[0] == alone
    vlm.wrapped.drafts.supplied.add(answer.token_ids)
    assert passes_of(seed=0)[0] < alone


def test_reports_are_supplied_from_a_table(smolvlm_folder, tmp_path):
    table = tmp_path / "past.csv"
    table.write_text("Image,Report\na.png,No effusion is seen.\nb.png,\n")
    vlm = load_model({"model": str(smolvlm_folder), "draft_from": str(table)}, "medvcd")
    *start, last = vlm.text.ids("No effusion is seen.")
    assert vlm.wrapped.drafts.supplied.guess(start).token == last
    vlm.clear_caches()
    assert not len(vlm.wrapped.drafts.supplied)
    with pytest.raises(InputError, match="list of texts"):
        vlm.draft_from(str(table))
    with pytest.raises(OptionError, match="drafting on"):
        load_model({"model": str(smolvlm_folder), "draft_from": table, "draft": False}, "medvcd")
    table.write_text("image,report\na.png,\n")
    with pytest.raises(InputError, match="column named report"):
        read_reports(table)
