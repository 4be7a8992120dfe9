"""`score_with_past`: a method's earlier tokens and memory, under each kind of search."""

from dataclasses import dataclass

import pytest
import tiny
import torch
from engine.test_compiled import Interpreter

from medvcd_sdk import MedVCD, Method, wrap
from medvcd_sdk.errors import PluginError
from medvcd_sdk.methods import OPERA, VCD
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.testing.catalogue import tiny_model
from medvcd_sdk.testing.probes import run


def fingerprint(tokens):
    return (tokens * torch.arange(1, tokens.shape[1] + 1)).sum(1)


class Remembers:
    """Rebuilds the fingerprint of its tokens in memory, one step at a time, and scores by it."""

    @property
    def needs(self):
        return super().needs | {Need.PAST}

    def score_with_past(self, step, past):
        assert past.tokens.shape == (len(step.logits), int(step.index))
        newest = past.tokens[:, -1:].sum(1) * int(step.index)
        past.memory["sum"] = past.memory.get("sum", 0) + newest
        return self.score(step) + tilt(past.memory["sum"], step.logits)


def tilt(sums, logits):
    return torch.sin(sums.unsqueeze(1) + torch.arange(logits.shape[1]))


@dataclass(frozen=True, kw_only=True)
class Alone(Remembers, Method):
    name = "alone"
    needs = Method.needs  # Which follows from the hook.


@dataclass(frozen=True, kw_only=True)
class Branched(Remembers, VCD):
    name = "branched"


@dataclass(frozen=True, kw_only=True)
class Steered(Remembers, MedVCD):
    name = "steered"


def ragged():
    return tiny.batch([tiny.prompt(12), tiny.prompt(5, seed=1)])


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"do_sample": True}], ids=str)
@pytest.mark.parametrize(("method", "base"), [(Alone, "plain"), (Branched, VCD), (Steered, MedVCD)])
def test_the_memory_and_the_tokens_follow_their_row(method, base, search):
    model, inputs, seen = tiny.llava(), ragged(), []
    start, bare = inputs["input_ids"].shape[1], wrap(tiny.llava(), base).method

    def compare(input_ids, scores):
        step, scored = seen[-1]
        expected = bare.score(step) + tilt(fingerprint(input_ids[:, start:]), scored)
        torch.testing.assert_close(scored, expected)
        return scores

    watching = {"on_step": lambda *each: seen.append(each), "logits_processor": [compare]}
    run(wrap(model, method), inputs, max_new_tokens=7, **watching, **search)
    assert len(seen) == 7


def test_an_encoder_decoder_has_a_past_too():
    model, inputs = tiny_model("florence2")
    ours, plain = (run(wrap(model, each), inputs, max_new_tokens=3) for each in (Alone, "plain"))
    first = plain.logits[:, 0]
    torch.testing.assert_close(ours.logits[:, 0], first + tilt(torch.zeros(1), first))


def test_compiled_steps_give_the_same_logits():
    model, search = tiny.llava(), {"num_beams": 2, "max_new_tokens": 6}
    compiled = wrap(model, Steered)
    compiled.compiler = Interpreter()
    found, expected = (run(each, ragged(), **search) for each in (compiled, wrap(model, Steered)))
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)


def test_memory_that_cannot_follow_a_beam_is_refused():
    @dataclass(frozen=True)
    class Counts(Method):
        name = "counts"

        def score_with_past(self, step, past):
            past.memory["steps"] = 1
            return step.logits

    with pytest.raises(PluginError, match="first dimension is the batch"):
        run(wrap(tiny.llava(), Counts), tiny.prompt())


def test_a_search_that_goes_back_is_refused():
    @dataclass(frozen=True, kw_only=True)
    class Rewinds(Remembers, OPERA):
        name = "rewinds"

    with pytest.raises(PluginError, match="takes tokens back"):
        wrap(tiny.llava(), Rewinds)
