"""Records what each token of an answer attended to, by decoding that answer again by force.

The answer itself is found untouched, so recording cannot change it. Whatever search found it, the
replay has one row, and that row is the winning beam.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from medvcd_sdk.asking.answer import Answer
from medvcd_sdk.asking.forcing import teacher_forcing
from medvcd_sdk.asking.replies import Replier
from medvcd_sdk.asking.text import Conversation
from medvcd_sdk.engine.wrapped import Wrapped
from medvcd_sdk.methods.medvcd import MedVCD
from medvcd_sdk.plugin.attention import Attention, Bias, Mix, PromptAttention
from medvcd_sdk.plugin.method import Branch, ContrastRow, Method, Need, Reading, States

Floats = NDArray[np.float32]
_STEERING = {Need.HISTORY, Need.BIAS, Need.PROMPT_ATTENTION, Need.HIDDEN_STATES}


@dataclass(frozen=True, repr=False)
class Evidence:
    """An answer, and what each of its tokens read. The arrays are None if that is unknown."""

    answer: Answer
    attention: Floats | None = None
    """The mean over layers and heads: (answer tokens, prompt keys)."""
    visual: NDArray[np.bool_] | None = None
    """Which of those keys are visual tokens."""
    kept: Floats | None = None
    """With VATS, the share of heads that kept each key; shaped like `attention`."""
    unchecked: str | None = None
    """Why the answer's claims could not be checked, if they could not."""


class _Log:
    """Sums a step's layers, and closes the step when it is called as a logits processor."""

    def __init__(self, visual: Tensor, steps: int) -> None:
        self.visual, self.steps, self.step = visual.cpu(), steps, 0
        self.layers: list[Tensor] = []
        self.attention = self.kept = torch.empty(0)

    def add(self, attention: Attention, weights: Tensor) -> None:
        """Keep one layer's mean `weights`, and the share of heads that read each key."""
        assert attention.visual is not None
        visible = attention.visible[0, 0]
        kept = (weights[0] > 0).float().mean((0, 1)) * visible
        rows = torch.stack([weights[0].mean((0, 1)).float(), kept, visible.float()])
        if attention.cross:
            self.visual = attention.visual[0, 0, visible].cpu()
            self.layers.append(rows[:, visible].cpu())
            return
        # A sliding layer holds only the latest keys.
        forgotten = len(self.visual) - 1 + self.step - int(attention.own.nonzero())
        self.layers.append(pad(rows, (forgotten, 0))[:, : len(self.visual)].cpu())

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        attention, kept, seen = torch.stack(self.layers).mean(0)
        if not self.step:
            self.attention, self.kept = torch.zeros(2, self.steps, len(attention))
        self.attention[self.step] = attention
        self.kept[self.step] = (kept / seen).nan_to_num()
        self.layers, self.step = [], self.step + 1
        return scores


@dataclass(frozen=True, kw_only=True)
class _Recorder(Method):
    """Steers the model as `method` does. Its scores do not matter to tokens that are forced."""

    name = "explain"

    method: Method
    row: ContrastRow | None
    log: _Log = field(repr=False)

    @property
    def needs(self) -> frozenset[Need]:
        needs = frozenset({Need.ATTENTION}) | self.method.needs & _STEERING
        return needs | {Need.CONTRAST_ROW} if self.row else needs

    @property
    def renews_together(self) -> bool:
        return self.method.renews_together

    @property
    def edits_mlp(self) -> bool:
        return self.method.edits_mlp

    def at_depth(self, depth: int) -> Self:
        return replace(self, method=self.method.at_depth(depth))

    def refreshes(self, step: int) -> bool:
        return self.method.refreshes(step)

    def attention_bias(self, attention: Attention) -> Bias:
        return self.method.attention_bias(attention)

    def attend_prompt(self, attention: PromptAttention) -> Tensor:
        steers = self.method.steers_layer(attention.layer)
        return self.method.attend_prompt(attention) if steers else attention.logits

    def study_prompt(self, read: Callable[[Branch], Reading]) -> Mapping[str, Tensor]:
        return self.method.study_prompt(read)

    def edit_states(self, states: States) -> Tensor:
        return self.method.edit_states(states)

    def contrast_row(self) -> ContrastRow:
        assert self.row is not None
        return self.row

    def attend(self, attention: Attention) -> Mix:
        steers = Need.ATTENTION in self.method.needs and self.method.steers_layer(attention.layer)
        mix = Mix(*self.method.attend(attention)[:2]) if steers else super().attend(attention)
        if attention.visual is not None:
            self.log.add(attention, mix.weights)
        return mix


def measuring_row(method: Method) -> ContrastRow | None:
    """Med-VCD's contrast row, which can measure the image dependence of any answer.

    Another method's row may hide nothing until that method steers it.
    """
    if not isinstance(method, MedVCD) or Need.CONTRAST_ROW not in method.needs:
        return None
    # A row that stops early misses the words too, so every token would seem to need the image.
    return replace(method.contrast_row(), stop_layer=None)


def record(
    replier: Replier, turns: Conversation, visual: Tensor, answer: Answer, row: ContrastRow | None
) -> Evidence:
    """The evidence for `answer`, which `replier` gave. `row` measures its image dependence."""
    wrapped, ids = replier.wrapped, answer.token_ids
    if not ids or wrapped.adapter.lacks(Need.ATTENTION):
        return Evidence(answer)
    log = _Log(visual, len(ids))
    recorder = _Recorder(method=wrapped.method, row=row, log=log)
    uncompiled = Wrapped(wrapped.unwrapped, recorder, wrapped.adapter, None, wrapped.encodings)
    settings = teacher_forcing(lambda step: [ids[step]], len(ids))
    settings["logits_processor"].append(log)
    (replayed,), _ = replace(replier, wrapped=uncompiled).write([turns], settings)
    if row:
        answer = replace(answer, image_dependence=replayed.image_dependence)
    kept = log.kept.numpy() if "VATS" in wrapped.method.parts() else None
    return Evidence(answer, log.attention.numpy(), log.visual.numpy(), kept)
