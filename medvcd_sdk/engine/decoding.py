"""The forward passes of one call, and the state that follows its rows from step to step."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from medvcd_sdk.engine import caches
from medvcd_sdk.engine.branch import BranchRows
from medvcd_sdk.engine.compiled import CompiledSteps
from medvcd_sdk.engine.compiler import Compiler
from medvcd_sdk.engine.cutoff import Cutoff
from medvcd_sdk.engine.kernels import (
    plain_linears,
    quick_forwards,
    skipping_padding,
    without_view_tracking,
)
from medvcd_sdk.engine.static import appending_in_place, spare_room
from medvcd_sdk.engine.step import Kwargs, Stepper
from medvcd_sdk.engine.tap import Pass
from medvcd_sdk.plugin.method import Method, Step

Observer = Callable[[Step, Tensor], None]


@dataclass
class Decoding:
    method: Method
    stepper: Stepper
    cutoff: Cutoff
    cache: Any
    rows: int
    """Those of the search. A branch has as many again."""
    compiler: Compiler | None
    observe: Observer | None
    untouched: bool
    """Whether to keep the bare model's very rounding."""

    prefilling: bool = True
    branch: BranchRows | None = None
    compiled: CompiledSteps | None = None
    step: Step = field(init=False)
    output: Any = field(init=False)
    """Both are the prompt's."""

    def __post_init__(self) -> None:
        self.tap = self.stepper.tap
        self.linears = []
        if not self.untouched:
            adapter, generator = self.stepper.adapter, self.stepper.generator
            parts = nn.ModuleList([adapter.decoder, generator.get_output_embeddings()])
            self.linears = plain_linears(parts)
            for (holder, name), forward in quick_forwards(self.linears):
                holder[name] = forward

    def forward(self, **inputs: Any) -> Any:
        count = self.stepper.tokens(inputs).shape[1]
        length = (self.compiled.length if self.compiled else caches.length_of(self.cache)) + count
        if self.prefilling:
            self.prompt_length = length
            if self.tap:
                self.tap.check_prompt(length)
        index = length - self.prompt_length
        if self.branch:
            inputs = self.branch.join(inputs, index, length)
        if self.compiler and not self.prefilling:
            self.compiled = self.compiled or CompiledSteps(
                self.compiler,
                self.stepper,
                self.cache,
                self.linears,
                self._decode,
                self.output,
            )
            return self.publish(*self.compiled.step(inputs, index))
        device = self.stepper.tokens(inputs).device
        now = Pass(torch.tensor(length - 1, device=device), length, self.method.refreshes(index))
        if self.prefilling:
            mask = inputs.get(f"{self.stepper.prefix}attention_mask")
            shape = self.stepper.tokens(inputs).shape[:2]
            now.real = torch.ones(shape, device=device) if mask is None else mask[:, -count:]
        if self.tap:
            now.length += self.tap.queries - 1
            if now.length > self.tap.capacity:
                self.tap.resize(now.length + spare_room(device))
        with ExitStack() as stack:
            stack.enter_context(caches.forgetting_contrast_row(self.cache, self.tap))
            if not self.untouched:
                stack.enter_context(without_view_tracking())
            if self.prefilling:
                self._skip_padding(stack, now.real)
                output, self.step = self.stepper.run(inputs, now, torch.tensor(0, device=device))
                return output
            if not self.untouched:
                layers = caches.self_attention_cache(self.cache).layers
                stack.enter_context(appending_in_place(layers, own=index > 1))
            return self.publish(*self._decode(inputs, now, torch.tensor(index, device=device)))

    def _skip_padding(self, stack: ExitStack, real: Tensor | None) -> None:
        # Cross-attention projects the image too, whose shape could match the prompt's by chance.
        adapter = self.stepper.adapter
        if (
            self.linears
            and real is not None
            and not real.all()
            and not adapter.image_in_cross_attention
        ):
            real = pad(real.bool().cpu(), (0, int(bool(self.stepper.row))), value=True)
            stack.enter_context(skipping_padding(self.linears, real))

    def _decode(self, inputs: Kwargs, now: Pass, index: Tensor) -> tuple[Any, Step, Tensor]:
        """A whole decoding step. This is what `compile=True` compiles."""
        output, step = self.stepper.run(inputs, now, index)
        if self.branch:
            logits, contrast = step.logits.chunk(2)
            early = None if step.early is None else step.early.chunk(2)[0]
            step = Step(index, logits, contrast, early)
        return output, step, self.method.score(step)

    def publish(self, output: Any, step: Step, scored: Tensor) -> Any:
        """Give `generate` the output that the bare model would, but for the logits."""
        if (active := self.cutoff.active) is not None:
            scored = scored.where(active.to(scored.device).unsqueeze(1), step.logits)
        self.cutoff.step, self.cutoff.scored = step, scored
        if self.observe:
            self.observe(step, scored)
        output.logits = scored.unsqueeze(1)
        for name in ("hidden_states", "decoder_hidden_states"):
            if states := output.get(name):
                tokens = slice(-1 if self.stepper.row else None)
                output[name] = tuple(s[: len(scored), tokens] for s in states)
        return output

    def reorder(self, cache: Any, rows: Tensor) -> Any:
        """Make the cache, and all that the call keeps beside it, hold these rows."""
        before, self.rows = self.rows, len(rows)
        if rows.tolist() == list(range(before)):
            return cache
        if (active := self.cutoff.active) is not None:
            self.cutoff.active = active[rows.to(active.device)]
        if self.branch:
            rows = torch.cat([rows, rows + before])
        if self.compiled:
            self.compiled.reorder(rows)
            return cache
        cache.reorder_cache(rows)
        if self.tap:
            self.tap.take(rows)
        return cache

    def add_branch(self, branch: BranchRows, cache: Any) -> None:
        self.branch = branch
        caches.append_rows(self.cache, cache)
        if self.tap:
            self.tap.take(torch.arange(self.rows).repeat(2))
            steered = torch.arange(2 * self.rows, device=self.step.logits.device) < self.rows
            self.tap.shared.other["active"] = steered & self.tap.shared.other.get("active", True)

    def finish(self) -> None:
        """Leave the cache as the bare model would."""
        if self.compiled:
            self.compiled.write_back()
        if self.branch:
            self.cache.reorder_cache(torch.arange(self.rows))
