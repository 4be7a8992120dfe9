"""Reads the claims of any text, and scores them by the model's own answers."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from PIL.Image import Image
from torch import Tensor

from medvcd_sdk.asking.forcing import teacher_forcing
from medvcd_sdk.asking.generating import Generator
from medvcd_sdk.checking.model import AskableModel
from medvcd_sdk.checking.photographs import is_calibrated_on
from medvcd_sdk.checking.questions import DESCRIBE, Phrasing, Probe, Tokens, inquire
from medvcd_sdk.checking.support import CALIBRATED_KINDS, SupportSignals
from medvcd_sdk.claims import Claim, Stance, Synonyms, find_claims
from medvcd_sdk.claims.verification import MOST_CHARACTERS
from medvcd_sdk.errors import InputError, UnsupportedError
from medvcd_sdk.plugin.loader import Turn
from medvcd_sdk.plugin.method import Method, Step
from medvcd_sdk.plugin.review import Draft, Examination, Reviewer, Verdict

# The model reads this much of the text as if it were its own. The questions cover all of it.
_MOST_READ = 512
_ROWS = 8


def read_claims(text: str, synonyms: Synonyms | None) -> list[Claim]:
    """The claims of a text that can be verified, or an error that says why it cannot be."""
    if not isinstance(text, str) or not text.strip():
        raise InputError("The text to verify must be a string that is not blank.")
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"The text has over {MOST_CHARACTERS:,} characters. Verify it in parts.")
    claims = find_claims(text, synonyms=synonyms)
    if claims and all(claim.stance is Stance.UNCHECKED for claim in claims):
        raise UnsupportedError("The text does not read as English, and only that can be checked.")
    return claims


def ask_about(vlm: AskableModel, image: Image, things: Sequence[str]) -> list[float]:
    """The support for each thing's presence, by the model's own answers."""
    claims = [
        Claim(text="", span=(0, 0), thing=vlm.text.defuse(each), stance=Stance.ASSERTED, anchor=0)
        for each in things
    ]
    return [each.support for each in by_own_answers(vlm, [image], "", claims, "everything")]


def by_own_answers(
    vlm: AskableModel, images: Sequence[Image], text: str, claims: list[Claim], calibrated_for: str
) -> list[Claim]:
    """The claims of `text`, each with the support that the unsteered model gives it."""
    vlm = vlm.with_template_options(enable_thinking=False)
    plain, turn, defused = (
        vlm.replier("plain"),
        Turn(images, DESCRIBE),
        text and vlm.text.defuse(text),
    )
    if calibrated_for == "auto" and claims and is_calibrated_on(vlm, images):
        calibrated_for = "objects"
    signals = SupportSignals(calibrated=CALIBRATED_KINDS[calibrated_for])
    with vlm.text.lock:
        phrasing = Phrasing.of_prompter(vlm.prompter)

    def examine(examination: Examination) -> None:
        question = phrasing.on_prefix(examination)
        inquire(phrasing, lambda probes: examination.ask([*map(question, probes)]), cases)
        mentions = _mentions(phrasing, defused, vlm.synonyms)
        seeing = [question(probe) for _, probe in mentions]
        found = examination.ask([*seeing, *(each._replace(blind=True) for each in seeing)])
        for (claim, _), own, blind in zip(mentions, found, found[len(seeing) :], strict=False):
            signals.note_dependence(claim, own - blind)

    cases = {0: (signals, claims)}
    with suppress(UnsupportedError):  # Where no prefix can be shared, whole prompts do the work.
        if claims:
            examiner = vlm.replier(_Examiner(examine=examine))
            examiner.generate([[turn]], {"max_new_tokens": 1, "num_beams": 1})
    inquire(phrasing, partial(_ask_in_full, plain, turn), cases)
    return list(map(signals.checked, claims))


def _mentions(
    phrasing: Phrasing, text: str, synonyms: Synonyms | None
) -> list[tuple[Claim, Probe]]:
    """Each claim's tokens, where the text is the model's own description."""
    tokens = phrasing.opening(text)[:_MOST_READ]
    ends = [len(phrasing.decode(tokens[: count + 1])) for count in range(len(tokens))]
    found = []
    for claim in find_claims(phrasing.decode(tokens), synonyms=synonyms):
        if claim.stance is not Stance.UNCHECKED:
            start, end = bisect_right(ends, claim.span[0]), bisect_right(ends, claim.span[1] - 1)
            found.append((claim, Probe(0, DESCRIBE, tokens[start : end + 1], tokens[:start])))
    return found


class _Idle(Reviewer):
    def review(self, drafts: Sequence[Draft], step: int) -> list[Verdict]:
        return [Verdict(len(draft.tokens)) for draft in drafts]


@dataclass(frozen=True, kw_only=True)
class _Examiner(Method):
    """Steers nothing. It is there for the side questions that a reviewer may ask."""

    name = "verify"
    examine: Callable[[Examination], None]

    def reviewer(self, examination: Examination) -> Reviewer:
        self.examine(examination)
        return _Idle()


def _ask_in_full(generator: Generator, turn: Turn, probes: Sequence[Probe]) -> list[float]:
    """Each reply's log-probability, by leading the model along it after a prompt of its own."""
    led: dict[tuple[str, Tokens], list[int]] = defaultdict(list)
    for index, probe in enumerate(probes):
        led[probe.prompt, (probe.opening + probe.reply)[:-1]].append(index)
    totals, rows = [0.0] * len(probes), sorted(led, key=lambda row: len(row[1]))
    size = _ROWS if generator.wrapped.adapter.ignores_padding else 1

    def read(batch: Sequence[tuple[str, Tokens]], step: Step, scored: Tensor) -> None:
        logs, place = step.logits.log_softmax(-1), int(step.index)
        for at, row in enumerate(batch):
            for index in led[row]:
                _, _, reply, opening = probes[index]
                if 0 <= place - len(opening) < len(reply):
                    totals[index] += float(logs[at, reply[place - len(opening)]])

    def tokens_at(batch: Sequence[tuple[str, Tokens]], place: int) -> list[int]:
        # A row that is done repeats a word, since any other token may stand for an image.
        return [(path[place:] or probes[0].reply)[0] for _, path in batch]

    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        settings = teacher_forcing(partial(tokens_at, batch), len(batch[-1][1]) + 1)
        settings["on_step"] = partial(read, batch)
        defuse = generator.text.defuse
        generator.generate([[replace(turn, question=defuse(each))] for each, _ in batch], settings)
    return totals
