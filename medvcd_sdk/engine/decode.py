"""The decoding steps of one call, and the state that follows its rows from step to step."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from medvcd_sdk.engine.branch import BranchRows
from medvcd_sdk.engine.cutoff import Scored, refuse_unless
from medvcd_sdk.engine.forward import Prefilled, SteeredModel
from medvcd_sdk.engine.passes import Pass
from medvcd_sdk.engine.past import PastKeeper
from medvcd_sdk.engine.prefill import forgetting_contrast_row, make_room
from medvcd_sdk.hf import caches
from medvcd_sdk.hf.loop import Kwargs
from medvcd_sdk.plugin.method import Need, Step


class Steps:
    """Runs decoding passes on transformers' own cache. `speed` has quicker subclasses."""

    def __init__(self, model: SteeredModel, cache: Any, *, branched: bool) -> None:
        self.model, self.cache, self.branched = model, cache, branched
        self.prompt_length = caches.length_of(cache)

    @property
    def index(self) -> int:
        """How many new tokens the cache will hold after the next pass."""
        return caches.length_of(self.cache) + 1 - self.prompt_length

    def next_pass(self, device: torch.device) -> Pass:
        """Where the next pass stands. The attention counts it as run."""
        length, attention = caches.length_of(self.cache) + 1, self.model.attention
        return Pass(
            slot=length - 1,
            length=make_room(self.model, length, device),
            **(attention.schedule.next(length - self.prompt_length) if attention else {}),
        )

    def run(self, inputs: Kwargs) -> tuple[Any, Scored]:
        """Read one more token in each row. The first result is the model's own output, or None."""
        device = self.model.tokens(inputs).device
        now, index = self.next_pass(device), torch.full((), self.index, device=device)
        with forgetting_contrast_row(self.model, self.cache):
            return self.forward(inputs, now, index)

    def forward(self, inputs: Kwargs, now: Pass, index: Tensor) -> tuple[Any, Scored]:
        """A whole step, as tensor operations. This is what `compile=True` compiles."""
        output, step, _ = self.model.run(inputs, now, index)
        if self.model.attention:
            self.model.attention.renew_together(now)
        if self.branched:
            logits, contrast = step.logits.chunk(2)
            early = None if step.early is None else step.early.chunk(2)[0]
            step = Step(index, logits, contrast, early)
        return output, Scored(step, self.model.method.score(step))

    def note_picks(self, tokens: Tensor, finished: Tensor) -> None:
        """Learn the token that the search has picked for each row, and which rows it has ended."""

    def reorder(self, rows: Tensor) -> None:
        """Make the cache, and all that is kept beside it, hold these rows."""
        self.cache.reorder_cache(rows)
        if self.model.attention:
            self.model.attention.state.reorder(rows)

    def close(self) -> None:
        """Leave the cache as the bare model would."""


class ReadBranch(NamedTuple):
    """A branch's prompt, once it has been read."""

    rows: BranchRows
    cache: Any
    logits: Tensor


class Decoder:
    """The one owner of a call's cache, of the order of its rows, and of its latest logits."""

    def __init__(
        self, prompt: Prefilled, branch: ReadBranch | None, make_steps: Callable[..., Steps]
    ) -> None:
        self.model, self.cache, self.active = prompt.model, prompt.cache, prompt.active
        self.prompt_length = caches.length_of(self.cache)
        self._output, self._rows = prompt.output, len(prompt.step.logits)
        self._branch, step = branch and branch.rows, prompt.step
        if branch:
            step = replace(step, contrast=branch.logits)
            caches.append_rows(self.cache, branch.cache)
            if self.model.attention:
                padding = caches.length_of(self.cache) - self.prompt_length
                self.model.attention.state.add_unsteered_rows(
                    self._rows, padding, step.logits.device
                )
        self._steps = make_steps(self.model, self.cache, branched=bool(branch))
        self._finite = step.logits.new_ones((), dtype=torch.bool)
        method = self.model.method
        self._past = PastKeeper(method, step) if Need.PAST in method.needs else None
        self.latest = self._checked(Scored(step, method.score(step)))
        """What the last pass made of the next token."""

    def step(self, inputs: Kwargs) -> None:
        """Read each row's newest token, given `forward`'s arguments."""
        if self._past:
            self._past.append(self.model.tokens(inputs)[:, -1:])
        if self._branch:
            inputs = self._branch.join(inputs, self._steps.index)
        output, scored = self._steps.run(inputs)
        self._output = self._output if output is None else output
        self.latest = self._checked(scored)

    def note_picks(self, input_ids: Tensor, finished: Tensor) -> None:
        """Tell the steps of the search's newest tokens, and of the rows that they end."""
        self._steps.note_picks(input_ids[:, -1], finished)

    def output(self, logits: Tensor) -> Any:
        """What the bare model's last pass would have returned, but for these logits."""
        output = copy(self._output)
        output.logits = logits.unsqueeze(1)
        for name in ("hidden_states", "decoder_hidden_states"):
            if states := output.get(name):
                tokens = slice(-1 if self.model.contrast_row else None)
                output[name] = tuple(each[: len(logits), tokens] for each in states)
        return output

    def reorder(self, rows: Tensor) -> None:
        """Continue these rows, as beam search chose them."""
        before, self._rows = self._rows, len(rows)
        # Only on a CPU is looking free.
        if rows.device.type == "cpu" and rows.tolist() == list(range(before)):
            return
        if self._past:
            self._past.reorder(rows)
        if self.active is not None:
            self.active = self.active[rows.to(self.active.device)]
        self._steps.reorder(torch.cat([rows, rows + before]) if self._branch else rows)

    def overflowed(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        """A stopping criterion. Through it a GPU reports NaN in a wait that it has anyway."""
        return (~self._finite).to(input_ids.device).expand(len(input_ids))

    def check(self) -> None:
        """Raise NumericalError if any step's logits overflowed."""
        refuse_unless(self._finite, self.model.adapter.model.dtype)

    def close(self) -> None:
        """Leave the cache as the bare model would. After a review, leave only the prompt in it."""
        length = self.prompt_length + self._steps.index - 1
        self._steps.close()
        if self._branch:
            self.cache.reorder_cache(torch.arange(self._rows))
            if caches.length_of(self.cache) > length:
                caches.keep_last(self.cache, length)
        if Need.REVIEW in self.model.method.needs:
            self.cache.crop(
                self.prompt_length - length
            )  # The tokens taken back lie among the rest.

    def _checked(self, scored: Scored) -> Scored:
        step, logits = scored
        if self._past:
            logits = self._past.score(step)
        if self.active is not None:
            logits = logits.where(self.active.to(logits.device).unsqueeze(1), step.logits)
        self._finite = self._finite & Scored(step, logits).finite()
        if logits.device.type == "cpu":
            self.check()
            return Scored(step, logits)
        # Until the search stops, it must not sample from NaN.
        return Scored(step, logits.where(self._finite, 0))
