"""Runs packed passes on a static cache: as they are, compiled, or as a recorded graph."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from medvcd_sdk.engine.forward import SteeredModel
from medvcd_sdk.engine.packed import PackedPass
from medvcd_sdk.engine.tokens import map_tokens
from medvcd_sdk.hf.loop import Kwargs
from medvcd_sdk.speed.caches import ExtraKeyBuffers, PackedLayer
from medvcd_sdk.speed.compiler import Compiler
from medvcd_sdk.speed.graphs import FreeDims
from medvcd_sdk.speed.static import SharedWork, StaticSteps
from medvcd_sdk.speed.weights import PackedWeights
from medvcd_sdk.swaps import Place

_WIDEST = 9
# A recorded graph reads a whole grid, however few of its tokens are drafted.
_RECORDED_TOKENS = 72
_LAYOUT = ("slot", "waiting", "rows", "offsets", "grid")


class Feed(NamedTuple):
    """The tokens that one row reads in a packed pass."""

    row: int
    ahead: int
    """How many tokens it has read past the search's."""
    tokens: list[int]


class PackedSteps(StaticSteps):
    """Static steps whose rows can also read ahead, each at its own pace."""

    def __init__(
        self,
        compiler: Compiler | None,
        weights: PackedWeights,
        model: SteeredModel,
        cache: Any,
        *,
        branched: bool,
    ) -> None:
        super().__init__(compiler, weights, model, cache, branched=branched)
        self._records = bool(compiler) and self._device.type == "cuda"
        fitting = max(2, _RECORDED_TOKENS // len(self._rows))
        self.width = min(_WIDEST, fitting) if self._records else _WIDEST
        """The most tokens that a row may read in one pass."""
        self._packed: dict[str, Tensor] = {}

    def read(self, inputs: Kwargs, feeds: Sequence[Feed]) -> Tensor:
        """The logits after each token in turn: (1 or 2, tokens, vocabulary), with the contrast
        rows' second. `inputs` are the search's, for its newest token."""
        packed = self._laid_out(feeds)
        farthest = self._length + max(feed.ahead for feed in feeds)
        self._make_ready(inputs, farthest + self._attention.queries * packed["grid"].shape[1])
        packed |= self._per_token(packed)
        if self._records:
            torch._foreach_copy_([self._packed[name] for name in packed], list(packed.values()))
        else:
            self._packed.update(packed)
        (logits,) = self._run_as("packed", self._packed_step)
        logits = logits[:, : sum(len(feed.tokens) for feed in feeds)]
        return logits.clone() if self._records else logits

    def skip(self) -> None:
        """Pass over the next token, which every unfinished row has read."""
        self._attention.schedule.next(self.index)
        self._length += 1

    def _laid_out(self, feeds: Sequence[Feed]) -> dict[str, Tensor]:
        batch, counts = len(self._rows), [len(feed.tokens) for feed in feeds]
        tokens = [(feed.row, *each) for feed in feeds for each in enumerate(feed.tokens)]
        # Compiled code needs sizes above 1, and a recording fixed ones. A token that is read
        # twice only writes the same key twice.
        width = self.width if self._records else max(*counts, 1 + bool(self._compiler))
        least = batch * width if self._records else 1 + bool(self._compiler)
        tokens += tokens[-1:] * (least - len(tokens))
        ahead, grid = [0] * batch, [0] * batch * width
        for feed, count, end in zip(feeds, counts, accumulate(counts), strict=True):
            ahead[feed.row] = feed.ahead
            grid[feed.row * width : feed.row * width + count] = range(end - count, end)
        rows, offsets, ids = zip(*tokens, strict=True)
        parts = {
            "slot": [self._length + each for each in ahead],
            "waiting": [self._attention.schedule.waiting + each for each in ahead],
            "rows": rows,
            "offsets": offsets,
            "grid": grid,
            "input_ids": ids,
        }
        sent = torch.tensor([each for part in parts.values() for each in part], device=self._device)
        laid = dict(zip(parts, sent.split(list(map(len, parts.values()))), strict=True))
        return laid | {
            "grid": laid["grid"].view(batch, width),
            "input_ids": laid["input_ids"][None],
        }

    def _per_token(self, packed: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's other arguments. Each token has its row's, and a later position."""
        batch, rows = len(self._rows), packed["rows"]
        names = set(self.model.adapter.per_token_inputs) - {"input_ids", "attention_mask"}
        given = {n: t for n, t in self._inputs.items() if n in names and isinstance(t, Tensor)}
        own = map_tokens(given, given, lambda t: t.expand(batch, *t.shape[1:])[None, rows, -1])
        later = packed["slot"][rows] - self._length + packed["offsets"]
        return own | {"position_ids": (own["position_ids"] + later).contiguous()}

    def _feed(self, inputs: Kwargs) -> None:
        first = not self._inputs
        super()._feed(inputs)
        if first and self._records:  # A recording takes over all its tensors at once.
            packed = self._laid_out([Feed(0, 0, [0])])
            self._packed = {n: t.clone() for n, t in (packed | self._per_token(packed)).items()}

    def _packed_step(self, shared_work: SharedWork) -> list[Tensor]:
        fronts, real = ExtraKeyBuffers(self._front), self._inputs["attention_mask"]
        layout: dict[str, Any] = {name: self._packed[name] for name in _LAYOUT}
        now = PackedPass(
            **layout,
            length=self._keys_shown(),
            real=real,
            queries=self._attention.queries,
            catches_up=False,
            prepend=fronts.prepend,
            shared_work=shared_work,
        )
        rows, slots = now.key_places
        slots = slots + self._front
        layers = [
            layer if layer.keys is None else PackedLayer(layer, fronts, rows, slots, now.length)
            for layer in self.cache.layers
        ]
        inputs = {n: t for n, t in (self._inputs | self._packed).items() if n not in _LAYOUT}
        return [self.model.run_packed(inputs | {"cache": Cache(layers)}, now)]

    def _arguments(self, kind: str | None) -> list[tuple[Place, FreeDims]]:
        def free(name: str, tensor: Tensor) -> FreeDims:
            if name not in ("slot", "waiting", "grid"):
                last = name in ("position_ids", "rows", "offsets")
                return {tensor.ndim - 1 if last else 1: ("tokens", 0)}
            return self._free_rows(0) | ({1: ("width", 0)} if name == "grid" else {})

        own = [((self._packed, name), free(name, t)) for name, t in self._packed.items()]
        return super()._arguments(kind) + own * (kind in ("packed", None))
