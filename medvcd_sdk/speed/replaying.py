"""On a GPU, records one layer's work on a prompt as a graph, and replays it in the other layers.

The first selection must go layer by layer, and takes a hundred small kernels in each.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from medvcd_sdk.engine.attention import SteeredAttention
from medvcd_sdk.engine.memory import Memory
from medvcd_sdk.engine.passes import AttentionNotes, Pass, PromptPass
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.speed.recording import Recordings

Stores = list[dict[str, Tensor]]
# With more, the GPU is busy for longer than the launches take.
_MOST_TOKENS = 4096


class _Layer(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    results: Stores


class ReplayedAttention(SteeredAttention):
    """Takes `SteeredAttention`'s arguments after `recordings`."""

    def __init__(self, recordings: Recordings, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recordings, self._recorded = recordings, dict[Hashable, _Layer]()
        method = self.method
        self._treats_layers_alike = (
            method.renews_together
            and method.compiles_refresh(self.state.capacity)
            and method.needs.isdisjoint({Need.ATTENTION, Need.PROMPT_ATTENTION})
        )

    def attend(
        self,
        now: Pass,
        site: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        position_bias: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """One site's attention, by the graph of an earlier site that is like it."""
        attend = super().attend
        if not (
            isinstance(now, PromptPass)
            and self._treats_layers_alike
            and now.real.numel() <= _MOST_TOKENS
            and softcap is None
            and position_bias is None
            and not (self.sites[site].cross or torch.is_autocast_enabled("cuda"))
        ):
            return attend(
                now, site, query, key, value, attention_mask, scaling, softcap, position_bias
            )
        history = self.state.layers[site].per_key
        inputs, names = [query, key, value, *history.values()], list(history)
        steered = self.method.steers_layer(self.sites[site].layer)
        kind = id(attention_mask), scaling, steered, *((t.shape, t.dtype) for t in inputs)

        def work(held: Sequence[Tensor]) -> Stores:
            self.state.layers[site] = Memory(dict(zip(names, held[3:], strict=True)))
            self.state.fused[site] = Memory()
            own = replace(now, notes=AttentionNotes(visibilities=now.notes.visibilities))
            output, _ = attend(own, site, held[0], held[1], held[2], attention_mask, scaling)
            memories = self.state.layers[site], self.state.fused[site], *own.notes.history
            return [{"output": output}, *(s for m in memories for s in (m.per_key, m.other))]

        first, *stores = _copies(self._run(kind, work, inputs))
        self.state.layers[site], self.state.fused[site], *earlier = map(
            Memory, stores[::2], stores[1::2]
        )
        now.notes.history += earlier
        now.notes.sites_run += 1
        if site == len(self.sites) - 1:
            self._recorded.clear()
        return first["output"], None

    def _run(
        self, kind: Hashable, work: Callable[[Sequence[Tensor]], Stores], inputs: list[Tensor]
    ) -> Stores:
        if layer := self._recorded.get(kind):
            _copy_into(layer.inputs, inputs)
            layer.graph.replay()
            return layer.results
        held = list(map(torch.clone, inputs))
        results = work(held)
        graph, recorded = self._recordings.record_for_one_call(partial(work, held), held[0].device)
        self._recorded[kind] = _Layer(graph, held, recorded)
        return results


def _copy_into(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """With one kernel for each precision."""
    for dtype in {each.dtype for each in sources}:
        to, of = ([t for t in each if t.dtype == dtype] for each in (targets, sources))
        torch._foreach_copy_(to, of)


def _copies(stores: Stores) -> Stores:
    copies = [{name: torch.empty_like(t) for name, t in store.items()} for store in stores]
    _copy_into(*([t for store in each for t in store.values()] for each in (copies, stores)))
    return copies
