from dataclasses import dataclass, replace
from itertools import pairwise

import pytest
import tiny
import torch
from methods import naive
from methods.families import family

from medvcd_sdk import load, wrap
from medvcd_sdk.errors import NoImageWarning, UnsupportedError
from medvcd_sdk.methods.opera import OPERA
from medvcd_sdk.plugin.loader import Turn
from medvcd_sdk.plugin.method import Mix
from medvcd_sdk.testing.probes import run

LENGTH = 20


@dataclass(frozen=True, kw_only=True)
class Anchored(OPERA):
    """A random model leans on no token, so this shows the search one that it seems to lean on."""

    scale: float = 25.0
    penalty_weight: float = 1000.0
    candidates: int = 2
    threshold: int = 2
    after_image: int = 19

    def attend(self, attention):
        keys = torch.arange(attention.visual.shape[-1])
        anchor = (keys * attention.visual).amax(-1, keepdim=True) + self.after_image
        super().attend(replace(attention, weights=attention.weights + (keys == anchor)[:, None]))
        return Mix(attention.weights)


def anchored(model, prompt, position=11):
    """With the anchor at this position of the answer."""
    words = wrap(model).adapter.visual_tokens(prompt)[0].flip(0).int().argmax()
    return Anchored(after_image=int(words) + 1 + position)


@pytest.fixture(scope="module")
def model():
    return tiny.llava()


def positions_visited(wrapped, inputs, **settings):
    visited = []
    output = run(wrapped, inputs, on_step=lambda s, _: visited.append(int(s.index)), **settings)
    return output, visited


def rollbacks_in(visited):
    return [now for before, now in pairwise(visited) if now <= before]


@pytest.mark.parametrize(
    "text", [{}, {"model_type": "mistral", "sliding_window": 24}], ids=["full", "sliding"]
)
@torch.no_grad()
def test_penalty_and_rollback_equal_the_naive_form(text):
    model, prompt = tiny.llava(**text), tiny.prompt()
    # The naive form would take a generated placeholder for an image.
    model.lm_head.weight[tiny.IMAGE] = 0
    method = anchored(model, prompt)
    output, visited = positions_visited(
        wrap(model, method), prompt, num_beams=2, max_new_tokens=LENGTH, output_scores=True
    )
    model.set_attn_implementation("eager")
    answer, score, rollbacks = naive.opera(model, prompt, method, LENGTH, beams=2, planted=11)
    assert rollbacks_in(visited) == rollbacks
    assert len(rollbacks) > len(set(rollbacks)) > 1
    assert output.sequences[0, -LENGTH:].tolist() == answer
    assert float(output.sequences_scores) == pytest.approx(score, abs=1e-3)
    assert len(output.scores) == LENGTH


def test_rows_of_a_batch_roll_back_as_they_would_alone(model):
    rows = [tiny.prompt(), tiny.prompt(9, images=0), tiny.prompt(4, seed=1)]
    settings = {"num_beams": 2, "max_new_tokens": LENGTH}
    wrapped = wrap(model, Anchored())
    with pytest.warns(NoImageWarning):
        together = run(wrapped, tiny.batch(rows), **settings).sequences[:, -LENGTH:]
    alone = [positions_visited(wrapped, row, **settings) for row in rows[::2]]
    assert [] != rollbacks_in(alone[0][1]) != rollbacks_in(alone[1][1]) != []
    assert torch.equal(together[::2], torch.cat([o.sequences[:, -LENGTH:] for o, _ in alone]))
    assert torch.equal(together[1], run(model, rows[1], **settings).sequences[0, -LENGTH:])


@pytest.mark.parametrize("name", ["Qwen2-VL", "Gemma 3, MedGemma", "PaliGemma", "InstructBLIP"])
def test_after_rollbacks_the_cache_gives_the_models_own_logits(name):
    model, prompt = family(name)
    wrapped = wrap(model, anchored(model, prompt), scale=10)
    output, visited = positions_visited(wrapped, prompt, num_beams=2, max_new_tokens=LENGTH)
    sequence = output.sequences[0]
    assert rollbacks_in(visited)
    forced = run(
        wrapped.with_method("plain"),
        prompt,
        max_new_tokens=LENGTH,
        prefix_allowed_tokens_fn=lambda _, ids: [sequence[len(ids)]],
    )
    found = output.logits[output.beam_indices[0], range(LENGTH)]
    torch.testing.assert_close(found, forced.logits[0], atol=3e-4, rtol=0)


@pytest.mark.parametrize("rules", [{}, {"early_stopping": True, "length_penalty": 0.5}], ids=str)
def test_with_no_penalty_and_every_candidate_it_is_transformers_beam_search(rules):
    model = tiny.llava()
    inputs = tiny.batch([tiny.prompt(), tiny.prompt(3, seed=1)]) | rules
    inputs |= {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 8}
    inputs |= {"eos_token_id": list(range(20, 32)), "pad_token_id": 2}
    inputs |= {"suppress_tokens": list(range(64, 96)), "renormalize_logits": True}
    inputs |= {"return_dict_in_generate": True, "output_scores": True}
    found = wrap(model, "opera", penalty_weight=0, candidates=64).generate(**inputs)
    expected = model.generate(**inputs)
    assert (expected.sequences[:, -1] == 2).any()
    for name in ("sequences", "sequences_scores", "beam_indices"):
        torch.testing.assert_close(found[name], expected[name])
    torch.testing.assert_close(found.cache.layers[0].keys, expected.cache.layers[0].keys)


def test_the_callers_constraints_and_stopping_criteria_hold(model):
    inputs = tiny.batch([tiny.prompt(), tiny.prompt(3, seed=1)])
    start = inputs["input_ids"].shape[1]
    answers = wrap(model, "opera").generate(
        **inputs,
        max_new_tokens=9,
        prefix_allowed_tokens_fn=lambda prompt, _: [[10, 11], [12]][prompt],
        stopping_criteria=[lambda ids, _: torch.full((len(ids),), ids.shape[1] == start + 4)],
    )[:, start:]
    assert set(answers[0].tolist()) <= {10, 11}
    assert answers[1].tolist() == [12] * 4


def test_a_step_is_one_pass_and_a_second_turn_resumes(model):
    prompt, wrapped, rows = tiny.prompt(), wrap(model, "opera"), []
    with model.lm_head.register_forward_hook(lambda m, args, out: rows.append(len(out))):
        first = run(wrapped, prompt)
    assert rows == [1, 25, 25, 25, 25]
    ids = torch.cat([first.sequences, torch.tensor([[20, 21]])], 1)
    turn = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    resumed = run(wrapped, turn, cache=first.cache).logits
    torch.testing.assert_close(resumed, run(wrapped, prompt | turn).logits, atol=2e-4, rtol=0)


def test_ask_reports_the_models_own_probabilities(smolvlm_folder):
    vlm = load(smolvlm_folder)
    inputs = vlm.prompter.encode([[Turn([tiny.picture()], "Is it?")]])
    method = anchored(vlm.model, inputs)
    wrapped = vlm.wrapped.with_method(method)
    settings = {"num_beams": 2, "max_new_tokens": LENGTH}
    answer = vlm.ask(tiny.picture(), "Is it?", method=method, **settings)
    output, visited = positions_visited(wrapped, inputs, **settings, min_new_tokens=0)
    assert rollbacks_in(visited)
    assert answer.token_ids == output.sequences[0, -LENGTH:].tolist()
    expected = output.logits.softmax(-1)[output.beam_indices[0], range(LENGTH), answer.token_ids]
    assert answer.probabilities == pytest.approx(expected.tolist(), abs=1e-4)
    stop = {"stop_strings": ["no"], "tokenizer": vlm.prompter.tokenizer}
    only_no = {"prefix_allowed_tokens_fn": lambda *_: vlm.prompter.tokenizer.encode("no")}
    stopped = wrapped.generate(**inputs, **settings, **stop, **only_no)
    assert stopped.shape[1] == inputs["input_ids"].shape[1] + 1


@pytest.mark.parametrize("search", [{"num_beams": 1}, {"do_sample": True}], ids=str)
def test_other_searches_are_refused(model, search):
    with pytest.raises(UnsupportedError, match=f"pass {next(iter(search))}="):
        run(wrap(model, "opera"), tiny.prompt(), **search)
