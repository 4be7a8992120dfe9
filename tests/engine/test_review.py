"""A method that asks side questions and takes tokens back."""

from dataclasses import dataclass, field

import pytest
import tiny
import torch
from transformers import TextIteratorStreamer

from medvcd_sdk import MedVCD, Method, wrap
from medvcd_sdk.errors import PluginError, UnsupportedError
from medvcd_sdk.methods.m3id import M3ID
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.plugin.review import Reviewer, SideQuestion, Verdict
from medvcd_sdk.testing import check_method
from medvcd_sdk.testing.catalogue import tiny_model
from medvcd_sdk.testing.probes import run

THIRDS = [[token] for token in range(0, 96, 3)]
LONG = {"max_new_tokens": 14}


class NoThirds(Reviewer):
    """After every fourth token, takes back the first that is a multiple of three."""

    def review(self, drafts, step):
        return [self.verdict(draft) for draft in drafts]

    def verdict(self, draft):
        if len(draft.tokens) % 4 and not draft.ended:
            return Verdict(draft.settled)
        open_places = range(draft.settled, len(draft.tokens))
        wrong = [place for place in open_places if draft.tokens[place] % 3 == 0]
        return Verdict(len(draft.tokens), wrong[0] if wrong else None)


@dataclass(frozen=True, kw_only=True)
class Reviewed(Method):
    name = "reviewed"
    examinations: list = field(default_factory=list)

    def reviewer(self, examination):
        self.examinations.append(examination)
        return NoThirds()


class WithBranch(M3ID):
    needs = frozenset({Need.BRANCH, Need.IMAGE_IN_PROMPT, Need.REVIEW})
    cutoff = 0

    def score(self, step):
        return 2 * step.logits - step.contrast

    def reviewer(self, examination):
        return NoThirds()


class Steered(MedVCD):
    needs = frozenset({Need.BIAS, Need.HISTORY, Need.CONTRAST_ROW, Need.REVIEW})

    def reviewer(self, examination):
        return NoThirds()


@pytest.fixture(scope="module")
def model():
    return tiny.llava()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("search", [{}, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}])
def test_going_back_equals_never_having_chosen_those_tokens(model, search):
    inputs = tiny.batch([tiny.prompt(), tiny.prompt(3, images=2, seed=1)])
    found = run(wrap(model, Reviewed()), inputs, **LONG, **search)
    expected = run(model, inputs, bad_words_ids=THIRDS, **LONG, **search)
    assert not torch.equal(expected.sequences, run(model, inputs, **LONG, **search).sequences)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits)


def test_a_branch_goes_back_with_its_row(model):
    class Unreviewed(WithBranch):
        needs = frozenset({Need.BRANCH, Need.IMAGE_IN_PROMPT})
        reviewer = Method.reviewer

    found = run(wrap(model, WithBranch), tiny.prompt(), **LONG)
    expected = run(wrap(model, Unreviewed), tiny.prompt(), bad_words_ids=THIRDS, **LONG)
    assert_close(found.logits, expected.logits)


def test_each_row_equals_its_solo_run_and_may_end_early(model):
    rows, wrapped = [tiny.prompt(), tiny.prompt(3, seed=1)], wrap(model, Steered(refresh_every=3))
    check_method(wrapped.method)
    end = int(run(wrapped, rows[0], **LONG).sequences[0, -9])
    search = {"eos_token_id": end, "pad_token_id": 0, **LONG}
    together = wrapped.generate(**tiny.batch(rows), **search)[:, rows[0]["input_ids"].shape[1] :]
    for row, found in zip(rows, together.tolist(), strict=True):
        solo = wrapped.generate(**row, **search)[0, row["input_ids"].shape[1] :].tolist()
        assert found == solo + [0] * (len(found) - len(solo))
    assert end in together[0, :6]


def test_a_callers_processor_has_the_last_word_and_sees_each_position_once(model):
    lengths = []

    def third_is_nine(ids, scores):
        lengths.append(ids.shape[1])
        return scores.where(torch.arange(96) == 9, -torch.inf) if len(lengths) == 3 else scores

    found = run(wrap(model, Reviewed()), tiny.prompt(), logits_processor=[third_is_nine], **LONG)
    assert lengths == list(range(lengths[0], lengths[0] + 14))
    new = found.sequences[0, -14:]
    assert (new % 3 == 0).nonzero().flatten().tolist() == [2]
    whole = tiny.prompt() | {"input_ids": found.sequences, "attention_mask": None}
    assert_close(found.logits, model(**whole).logits[:, -15:-1].detach())


def test_samples_follow_the_distribution_less_the_vetoed_tokens(model):
    torch.manual_seed(0)
    search = {"do_sample": True, "top_k": 0, "max_new_tokens": 1, "num_return_sequences": 1500}
    tokens = wrap(model, Reviewed()).generate(**tiny.prompt(), **search)[:, -1]
    logits = run(model, tiny.prompt()).logits[0, 0]
    expected = logits.where(torch.arange(96) % 3 > 0, -torch.inf).softmax(-1)
    assert (tokens % 3 > 0).all()
    assert (tokens.bincount(minlength=96) / 1500 - expected).abs().max() < 0.035


def test_a_streamer_sees_only_settled_tokens(model):
    tokenizer = tiny.byte_tokenizer("<p>", "<e>")
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    tokens = wrap(model, Reviewed()).generate(**tiny.prompt(), streamer=streamer, **LONG)
    assert "".join(streamer) == tokenizer.decode(tokens[0, -14:])


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen2_vl", "gemma3"])
def test_a_side_question_equals_a_prompt_of_its_own(family):
    model, inputs = tiny_model(family)
    end = int(wrap(model).adapter.visual_tokens(inputs)[0].nonzero()[-1]) + 1
    texts, found = [(70, 71), (70,), (70, 73), (75,)], []
    questions = [SideQuestion(0, text, reply) for text in texts for reply in ([76], [72, 77])]

    class Asking(Reviewed):
        def reviewer(self, examination):
            found.extend(examination.ask(questions))
            found.append(examination.ask([each._replace(blind=True) for each in questions]))
            return NoThirds()

    run(wrap(model, Asking()), inputs, suppress_tokens=list(range(64)))
    for (_, text, reply, _), ours, blind in zip(questions, found[:-1], found[-1], strict=True):
        expected = 0
        for count, token in enumerate(reply):
            tokens = torch.tensor([*text, *reply[:count]])
            own = {n: v[:, : end + len(tokens)].clone() if v.shape == inputs["input_ids"].shape
                   else v for n, v in inputs.items()}  # fmt: skip
            own["input_ids"][0, end:] = tokens
            expected += float(run(model, own, max_new_tokens=1).logits[0, 0].log_softmax(0)[token])
        assert ours == pytest.approx(expected, abs=1e-4)
        assert ours != blind


def test_what_cannot_go_back_is_refused_by_name(model):
    class Careless(Reviewed):
        def reviewer(self, examination):
            reviewer = NoThirds()
            reviewer.verdict = lambda draft: Verdict(0, veto=len(draft.tokens))
            return reviewer

    with pytest.raises(UnsupportedError, match="num_beams=1"):
        run(wrap(model, Reviewed()), tiny.prompt(), num_beams=2)
    with pytest.raises(PluginError, match="not yet written"):
        run(wrap(model, Careless()), tiny.prompt())
    for family, reason in {"qwen3_5": "recurrent", "mllama": "cross-attention"}.items():
        with pytest.raises(UnsupportedError, match=reason):
            wrap(tiny_model(family)[0], Reviewed())
