"""Writes ahead of the search, so that a reviewer can take tokens back before anyone sees them.

Each row drafts at its own pace. Tokens that are taken back stay in the cache, masked as padding is,
so no row waits for another. transformers' loop then picks the settled tokens from the recorded
logits, as it would any; where a caller's processor makes it pick another, that row drafts again.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from medvcd_sdk.engine.cutoff import Scored, cut_off
from medvcd_sdk.engine.decode import Decoder
from medvcd_sdk.errors import PluginError, UnsupportedError
from medvcd_sdk.hf.loop import Kwargs, PreparedCall, end_tokens
from medvcd_sdk.plugin.method import Step
from medvcd_sdk.plugin.review import Draft, Reviewer

Processor = Callable[[Tensor, Tensor], Tensor]


class _Choice(NamedTuple):
    """All from which one row's token at one position is picked. Each tensor is (vocabulary,)."""

    logits: Tensor
    contrast: Tensor | None
    scored: Tensor
    noise: Tensor | None
    """In sampling, the best token after adding this is a sample, even if some are banned later."""
    banned: set[int]
    dictated: list[int]
    """The reviewer's tokens from here on, of which the first is the only one allowed."""


@dataclass
class _Row:
    tokens: list[int] = field(default_factory=list)
    falls: list[float] = field(default_factory=list)
    choices: dict[int, _Choice] = field(default_factory=dict)
    """By position, until the search has passed it."""
    slots: list[int] = field(default_factory=list)
    """Where the cache holds each token that the model has read."""
    settled: int = 0
    stopped: bool = False
    """Whether the search has finished this row."""
    vetoed: int = 0
    """How many tokens the reviewer has taken back. A processor's changes do not count."""

    def write(self, token: int) -> None:
        choice = self.choices[len(self.tokens)]
        self.tokens.append(token)
        fall = 0.0
        if choice.contrast is not None:
            seeing, blind = torch.stack([choice.logits, choice.contrast]).log_softmax(-1)[:, token]
            fall = float(seeing - blind)
        self.falls.append(fall)


class Rewriter:
    """Stands between a Decoder and the search. `before` and `after` are the processors around the
    cutoff with which it drafts."""

    def __init__(
        self,
        decoder: Decoder,
        reviewer: Reviewer,
        call: PreparedCall,
        first_inputs: Kwargs,
        before: Sequence[Processor],
        after: Sequence[Processor],
    ) -> None:
        self._decoder, self._reviewer, self._inputs = decoder, reviewer, first_inputs
        self._prompts, self._config = call.input_ids, call.config
        self._before, self._after, self._warpers = before, after, call.warpers
        self._most = call.config.max_length - call.input_ids.shape[1]
        self._ends = end_tokens(call.config.eos_token_id)
        self._rows = [_Row() for _ in call.input_ids]
        active = decoder.active
        self._has_image = [True] * len(self._rows) if active is None else active.tolist()
        mask = first_inputs.get("attention_mask")
        self._mask = torch.ones_like(call.input_ids) if mask is None else mask[:, :-1]
        self._position = self._passes = 0
        self._record(range(len(self._rows)))
        self.latest = self._settle()
        """What the model made of the token that the search picks next."""

    def step(self, inputs: Kwargs) -> None:
        """Learn which tokens the search picked, and draft until their successors are settled."""
        position = self._position
        for index, token in enumerate(inputs["input_ids"][:, -1].tolist()):
            row = self._rows[index]
            if not row.stopped and row.tokens[position] != token:
                self._take_back(index, position)
                row.write(token)
                row.settled = position + 1
            row.choices.pop(position, None)
        self._position += 1
        self.latest = self._settle()

    def note_picks(self, input_ids: Tensor, finished: Tensor) -> None:
        """Note the rows that the search's stopping criteria have finished."""
        for row, done in zip(self._rows, finished.tolist(), strict=True):
            if done and not row.stopped:
                row.stopped, row.settled = True, self._position + 1
                if all(each.stopped for each in self._rows):
                    self._finish()

    def ban(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """A logits processor that drops the tokens vetoed at the search's position."""
        return _without(scores, self._current())

    def sample(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """The last logits processor: it leaves only the token that the draft's noise picks."""
        if not self._config.do_sample:
            return scores
        picked = _noisy(scores, self._current()).argmax(-1, keepdim=True)
        return torch.full_like(scores, -torch.inf).scatter_(1, picked, 0)

    def _finish(self) -> None:
        drafts = []
        for index in self._reviewed(range(len(self._rows))):
            row = self._rows[index]
            tokens, falls = row.tokens[: row.settled], row.falls[: row.settled]
            drafts.append(Draft(index, tokens, row.settled, True, falls, self._most))
        self._reviewer.finish(drafts)

    def _reviewed(self, indices: Iterable[int]) -> list[int]:
        return [i for i in indices if self._has_image[i] and i not in self._reviewer.spared]

    def _current(self) -> list[_Choice]:
        found = [row.choices.get(self._position) for row in self._rows]
        # A finished row is padded whatever its logits, so it borrows another's.
        spare = next(filter(None, found), None)
        assert spare is not None
        return [choice or spare for choice in found]

    def _ended(self, row: _Row) -> bool:
        return len(row.tokens) >= self._most or row.tokens[-1] in self._ends

    def _settle(self) -> Scored:
        while any(not row.stopped and row.settled <= self._position for row in self._rows):
            self._advance()
        return self._stacked(self._current(), self._position)

    def _stacked(self, choices: Sequence[_Choice], index: int) -> Scored:
        logits, contrast, scored = (
            None if parts[0] is None else torch.stack(parts)
            for parts in list(zip(*choices, strict=True))[:3]
        )
        assert logits is not None and scored is not None
        return Scored(
            Step(logits.new_full((), index, dtype=torch.long), logits, contrast, None), scored
        )

    def _advance(self) -> None:
        """Have the model read the last token of each row that goes on."""
        # A row that the search has carried past its draft's end goes on as far as the search does.
        going = [
            not row.stopped and (not self._ended(row) or len(row.tokens) <= self._position)
            for row in self._rows
        ]
        ids = self._prompts.new_tensor([row.tokens[-1:] for row in self._rows])
        offsets = self._prompts.new_tensor([[len(row.tokens) - 1] for row in self._rows])
        slot, self._mask = self._mask.shape[1], pad(self._mask, (0, 1), value=1)
        positions = self._inputs["position_ids"] + offsets.to(self._inputs["position_ids"].device)
        read = {"input_ids": ids, "attention_mask": self._mask, "position_ids": positions}
        self._decoder.step(self._inputs | read)
        self._decoder.check()
        self._passes += 1
        self._mask = self._mask.clone()
        self._mask[:, slot] = self._mask.new_tensor(going)
        for index in (grown := [index for index, goes in enumerate(going) if goes]):
            self._rows[index].slots.append(slot)
        self._record(grown)

    def _record(self, grown: Sequence[int]) -> None:
        step, scored = self._decoder.latest
        noise = None
        if self._config.do_sample:
            noise = -torch.empty_like(scored).exponential_().log()
        for index in grown:
            parts = (step.logits, step.contrast, scored, noise)
            own: list[Any] = [None if part is None else part[index].clone() for part in parts]
            row = self._rows[index]
            last = row.choices.get(len(row.tokens) - 1)
            dictated = last.dictated[1:] if last else []
            row.choices[len(row.tokens)] = _Choice._make([*own, set(), dictated])
        while grown:
            self._pick(grown)
            grown = self._review(grown)

    def _pick(self, indices: Sequence[int]) -> None:
        """Give each of these rows its next token, as the search would."""
        rows = [self._rows[index] for index in indices]
        choices = [row.choices[len(row.tokens)] for row in rows]
        latest, active = self._stacked(choices, 0), self._decoder.active
        scores = _without(self._processed(self._before, indices, latest.logits), choices)
        active = None if active is None else active[list(indices)]
        scores = cut_off(scores, latest, self._decoder.model.method.cutoff, active)
        scores = self._processed(self._after, indices, scores)
        for warper in self._warpers:
            scores = warper(self._prompts[list(indices)], scores)
        for row, token in zip(rows, _noisy(scores, choices).argmax(-1).tolist(), strict=True):
            row.write(token)

    def _processed(
        self, processors: Sequence[Processor], indices: Sequence[int], scores: Tensor
    ) -> Tensor:
        """Processors expect the whole batch at one length, so they run once for each length."""
        if not processors:
            return scores
        lengths, result = [len(self._rows[index].tokens) for index in indices], scores.clone()
        whole = scores.new_zeros(len(self._rows), scores.shape[1])
        whole[list(indices)] = scores
        for length in set(lengths):
            answers = [(row.tokens + [0] * length)[:length] for row in self._rows]
            ids, processed = (
                torch.cat([self._prompts, self._prompts.new_tensor(answers)], 1),
                whole.clone(),
            )
            for processor in processors:
                processed = processor(ids, processed)
            mine = [place for place, each in enumerate(lengths) if each == length]
            result[mine] = processed[[indices[place] for place in mine]]
        return result

    def _review(self, indices: Sequence[int]) -> list[int]:
        """Apply the reviewer's verdicts on these rows, and return those that must pick again."""
        drafts, reviewed = [], self._reviewed(indices)
        for index in indices:
            row = self._rows[index]
            if index in reviewed:
                tokens, falls = tuple(row.tokens), tuple(row.falls)
                drafts.append(
                    Draft(index, tokens, row.settled, self._ended(row), falls, self._most)
                )
            else:
                row.settled = len(row.tokens)
        again = []
        verdicts = self._reviewer.review(drafts, self._passes) if drafts else ()
        for draft, (settled, veto, banned, dictated) in zip(drafts, verdicts, strict=True):
            row = self._rows[draft.row]
            if veto is None:
                whole = len(row.tokens)
                row.settled = whole if draft.ended else max(row.settled, min(settled, whole))
                continue
            if not row.settled <= veto < len(row.tokens):
                raise PluginError("A reviewer vetoed a token that is settled, or not yet written.")
            choice = row.choices[veto]
            stuck = choice.dictated or (row.tokens[veto] in choice.banned and not dictated)
            row.vetoed += len(row.tokens) - veto
            if row.vetoed > 8 * self._most or stuck:
                raise UnsupportedError("A reviewer goes on vetoing, so the answer cannot end.")
            choice.banned.update([row.tokens[veto], *banned])
            choice.dictated.extend(dictated)
            row.settled = max(row.settled, min(settled, veto))
            self._take_back(draft.row, veto)
            again.append(draft.row)
        return again

    def _take_back(self, index: int, position: int) -> None:
        row = self._rows[index]
        self._mask[index, row.slots[position:]] = 0
        del row.tokens[position:], row.falls[position:], row.slots[position:]
        row.choices = {at: choice for at, choice in row.choices.items() if at <= position}


def _without(scores: Tensor, choices: Sequence[_Choice]) -> Tensor:
    """`scores` less each row's banned tokens, unless a caller's processor left it no others."""
    if not any(choice.banned or choice.dictated for choice in choices):
        return scores
    allowed = scores.clone()
    for row, choice in zip(allowed, choices, strict=True):
        if choice.dictated:
            row[: choice.dictated[0]] = row[choice.dictated[0] + 1 :] = -torch.inf
        elif choice.banned:
            row[list(choice.banned)] = -torch.inf
    return allowed.where(allowed.isfinite().any(-1, keepdim=True), scores)


def _noisy(scores: Tensor, choices: Sequence[_Choice]) -> Tensor:
    noises = [choice.noise for choice in choices if choice.noise is not None]
    return scores + torch.stack(noises).to(scores) if noises else scores
