"""Speculative decoding: each row reads drafted tokens ahead of the search, in packed passes.

The search still picks one token at a time, from the logits that a pass of its own would have given.
Where it picks another than the one that a row has read, that row goes on from there. Rows wait for
each other only at a selection, which is an ordinary pass.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.engine.cutoff import Scored, cut_off
from medvcd_sdk.engine.forward import SteeredModel
from medvcd_sdk.engine.tokens import map_tokens
from medvcd_sdk.hf.loop import Kwargs, PreparedCall, end_tokens
from medvcd_sdk.plugin.method import Step
from medvcd_sdk.speed.compiler import Compiler
from medvcd_sdk.speed.ngrams import LONGEST_RUN, Drafter, DraftSources, Guess
from medvcd_sdk.speed.packing import Feed, PackedSteps
from medvcd_sdk.speed.static import FIXED_ROWS
from medvcd_sdk.speed.weights import PackedWeights

# A pass costs as much again with so many more tokens. A draft saves its row's share of a pass.
_TOKENS_PER_PASS = {"cpu": 20, "cuda": 100}
_LEAST_CHANCE = 0.1
# The compiled step for one token is quicker than a packed pass by about this many tokens' worth.
_LEAST_GAIN_COMPILED = 0.35
_MOST_AHEAD_BYTES = 2**28
_LONGEST_PROMPT = 2048
_KEPT_SHARE = 3 / 4


@dataclass
class _Read:
    """A token that a row has read before the search has come to it."""

    token: int
    logits: Tensor
    """For the next token, and its contrast row's: (1 or 2, vocabulary)."""
    best: int | None = None
    """The next token that the search will pick, unless a logits processor has its say."""


@dataclass(eq=False)
class _Row:
    text: list[int]
    """The prompt's end, and what the search has picked."""
    ahead: deque[_Read] = field(default_factory=deque)
    finished: bool = False


class SpeculativeSteps(PackedSteps):
    """Steps of a greedy search. `prompts` are the tokens from which each row may draft."""

    def __init__(
        self,
        compiler: Compiler | None,
        weights: PackedWeights,
        sources: DraftSources,
        call: PreparedCall,
        prompts: Sequence[list[int]],
        returns_cache: bool,
        model: SteeredModel,
        cache: Any,
        *,
        branched: bool,
    ) -> None:
        super().__init__(compiler, weights, model, cache, branched=branched)
        self._drafter = Drafter(sources, [prompt[-_LONGEST_PROMPT:] for prompt in prompts])
        self._texts = [_Row(prompt[-LONGEST_RUN:]) for prompt in prompts]
        self._held = list(self._texts)
        """The rows that the cache holds."""
        self._may_drop_rows = not (self._records or returns_cache)
        self._ends = end_tokens(call.config.eos_token_id)
        self._last_index = call.config.max_length - call.input_ids.shape[1] - 1
        # Without an end token, the search goes on with the rows that have met another criterion.
        self._pads = any(hasattr(each, "eos_token_id") for each in call.stopping_criteria)
        self._most_ahead = self.width

    def note_picks(self, tokens: Tensor, finished: Tensor) -> None:
        """Learn from the search's picks, and drop what a row has read past a wrong guess."""
        picks = torch.stack([tokens, finished.to(tokens)]).tolist()
        for row, token, done in zip(self._texts, *picks, strict=True):
            if not row.finished:
                row.text.append(token)
                self._drafter.learn(row.text)
                row.finished = bool(done) and self._pads
                if row.finished or (row.ahead and row.ahead[0].token != token):
                    row.ahead.clear()

    def run(self, inputs: Kwargs) -> tuple[None, Scored]:
        """The logits after each row's newest token, for which a pass may have run already."""
        index = self.index
        quiet = self._attention.schedule.quiet_passes(index)
        needs_pass = not all(row.ahead or row.finished for row in self._texts)
        if needs_pass:
            self._drop_finished_rows()
            inputs = self._for_held_rows(inputs)
        live = {place: row for place, row in enumerate(self._held) if not row.finished}
        if needs_pass:
            room = min(quiet, self._last_index + 1 - index, self._most_ahead)
            if not (feeds := room and self._feeds(live, room)):
                return self._run_one_step(inputs)
            self._read_ahead(inputs, feeds)
        self.skip()
        return None, self._for_all_rows({row: row.ahead.popleft().logits for row in live.values()})

    def _run_one_step(self, inputs: Kwargs) -> tuple[None, Scored]:
        _, scored = super().run(inputs)
        if len(self._held) == len(self._texts):
            return None, scored
        parts = [each for each in (scored.step.logits, scored.step.contrast) if each is not None]
        return None, self._for_all_rows(dict(zip(self._held, torch.stack(parts, 1), strict=True)))

    def _for_all_rows(self, logits: dict[_Row, Tensor]) -> Scored:
        # A finished row is padded whatever its logits, so it borrows another's.
        spare = next(iter(logits.values()))
        return self._scored([logits.get(row, spare) for row in self._texts])

    def _drop_finished_rows(self) -> None:
        """Once they are so many that moving the others pays."""
        # Compiled code would need another graph for one or two rows.
        least = FIXED_ROWS + 1 if self._compiler else 1
        kept = sorted(self._held, key=lambda row: row.finished)
        kept = kept[: max(least, sum(not row.finished for row in kept))]
        if self._may_drop_rows and len(kept) <= _KEPT_SHARE * len(self._held):
            self._keep_rows(torch.tensor(list(map(self._held.index, kept)), device=self._device))
            self._held = kept

    def _for_held_rows(self, inputs: Kwargs) -> Kwargs:
        if len(self._held) == len(self._texts):
            return inputs
        rows, names = list(map(self._texts.index, self._held)), self.model.adapter.per_token_inputs
        return map_tokens(inputs, names, lambda value: value[rows] if len(value) > 1 else value)

    def _scored(self, logits: Sequence[Tensor]) -> Scored:
        wide = torch.promote_types(logits[0].dtype, torch.float32)
        own, *contrast = torch.stack(list(logits), 1).to(wide)
        index = own.new_full((), self.index - 1, dtype=torch.long)
        step = Step(index, own, contrast[0] if contrast else None, None)
        return Scored(step, self.model.method.score(step))

    def _feeds(self, live: dict[int, _Row], room: int) -> list[Feed]:
        """What each row reads next, within `room` tokens of the search. None, if an ordinary
        step is quicker."""
        self._drop_wrong_drafts(list(live.values()))
        free = _TOKENS_PER_PASS.get(self._device.type, _TOKENS_PER_PASS["cpu"])
        least = max(_LEAST_CHANCE, len(live) / (len(live) + free))
        feeds, guesses = [], list[Guess]()
        for place, row in live.items():
            text = row.text[-LONGEST_RUN:] + [_best_of(each) for each in row.ahead]
            left = min(self.width, room - len(row.ahead))
            if not row.ahead or (left > 0 and text[-1] not in self._ends):
                drafted = self._drafter.draft(text, left - 1, least, self._ends)
                feeds.append(Feed(place, len(row.ahead), [text[-1], *(g.token for g in drafted)]))
                guesses += drafted
        in_step = len(live) == len(self._held) and not any(row.ahead for row in live.values())
        gain = sum(guess.chance for guess in guesses) / len(live)
        return [] if self._compiler and in_step and gain < _LEAST_GAIN_COMPILED else feeds

    def _drop_wrong_drafts(self, rows: Sequence[_Row]) -> None:
        """Judge the drafts that the search has yet to reach, so that their rows can go on."""
        if unjudged := [each for row in rows for each in row.ahead if each.best is None]:
            scored = self._scored([each.logits for each in unjudged])
            best = cut_off(scored.logits, scored, self.model.method.cutoff).argmax(-1)
            for each, token in zip(unjudged, best.tolist(), strict=True):
                # A copy lets go of the whole pass's logits.
                each.best, each.logits = token, each.logits.clone()
        for row in rows:
            read = list(row.ahead)
            wrong = (at for at in range(1, len(read)) if read[at].token != read[at - 1].best)
            row.ahead = deque(read[: next(wrong, None)])

    def _read_ahead(self, inputs: Kwargs, feeds: Sequence[Feed]) -> None:
        logits = self.read(inputs, feeds)
        each_token = iter(logits.unbind(1))
        for feed in feeds:
            self._held[feed.row].ahead += (_Read(t, next(each_token)) for t in feed.tokens)
        each_position = len(self._texts) * logits[:, 0].nbytes
        self._most_ahead = max(self.width, _MOST_AHEAD_BYTES // each_position)


def _best_of(read: _Read) -> int:
    assert read.best is not None
    return read.best
