"""The decoding steps of one call, run as one compiled graph on a static cache."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache

from medvcd_sdk.engine import static
from medvcd_sdk.engine.caches import length_of
from medvcd_sdk.engine.compiler import Compiler, Runner, code_digests
from medvcd_sdk.engine.encodings import content_key, settings_of
from medvcd_sdk.engine.graphs import FreeDims, end_piece
from medvcd_sdk.engine.step import Kwargs, Stepper
from medvcd_sdk.engine.sums import SMALL_BATCH, compilable_product
from medvcd_sdk.engine.swaps import Place, holding
from medvcd_sdk.engine.tap import Pass
from medvcd_sdk.engine.tokens import media_of
from medvcd_sdk.plugin.method import Step

Decode = Callable[[Kwargs, Pass, Tensor], tuple[Any, Step, Tensor]]

# Up to here the number of rows is part of the graph, which lets each product be unrolled.
_FIXED_ROWS = 2


class CompiledSteps:
    def __init__(
        self,
        compiler: Compiler,
        stepper: Stepper,
        cache: Any,
        linears: Sequence[nn.Linear],
        decode: Decode,
        output: Any,
    ) -> None:
        assert stepper.tap is not None
        self.compiler, self.stepper, self.tap = compiler, stepper, stepper.tap
        self.cache, self.linears, self.decode, self.output = cache, linears, decode, output
        self.layers = [layer for layer in cache.layers if layer.keys is not None]
        self.length = self.prompt_length = length_of(cache)
        self.rows = list(range(len(self.layers[0].keys)))
        """Where each of the search's rows is kept."""
        self.device = self.layers[0].keys.device
        self.small_batch = len(self.rows) <= SMALL_BATCH and bool(linears)
        self.capacity = 0
        self.slot, self.index = (torch.tensor(0, device=self.device) for _ in range(2))
        self.inputs: Kwargs = {}
        self.runners: dict[bool, Runner] = {}
        self.replays: dict[bool, Callable[[], list[Tensor]]] = {}
        """Both by whether the step refreshes."""
        self.by_row: dict[int, list[Tensor]] = {}
        modules = list(stepper.generator.modules())
        self.weights: list[Place] = [
            (holder, name)
            for module in modules
            for holder in (module._parameters, module._buffers, vars(module))
            for name, tensor in holder.items()
            # Rotary offsets are spent by now: `generate` passes the positions.
            if isinstance(tensor, Tensor) and tensor.device == self.device and name != "rope_deltas"
        ]
        self.rotaries = [m for m in modules if getattr(m, "rope_type", None) == "dynamic"]

    def step(self, inputs: Kwargs, index: int) -> tuple[Any, Step, Tensor]:
        if self.length + self.tap.queries > self.capacity:
            self._grow()
        self._feed(inputs)
        self.slot.fill_(self.length)
        self.index.fill_(index)
        self.length += 1
        method = self.tap.method
        refresh = method.refreshes(index)
        # Past its trained length, dynamic rotary scaling changes at every step.
        rescales = any(self.length > rotary.original_max_seq_len for rotary in self.rotaries)
        if rescales or (refresh and not method.compiles_refresh(self.capacity)):
            results = self._decode(refresh)
        else:
            results = self._run_compiled(refresh)
        order = torch.tensor(self.rows[: len(results[0])], device=self.device)
        scored, logits, *contrast = (result.index_select(0, order) for result in results)
        step = Step(self.index.clone(), logits, contrast[0] if contrast else None, None)
        return copy(self.output), step, scored

    def _grow(self) -> None:
        capacity = self.length + static.spare_room(self.device)
        # First let go of the old tensors, so that only one layer is ever held twice.
        self.replays, self.by_row, self.inputs = {}, {}, {}
        for layer in self.layers:
            static.widen(layer, self.length, capacity, widened=self.capacity > 0)
        self.tap.resize(capacity)
        self.capacity = capacity
        memories = (self.tap.shared, *self.tap.layers)
        crossing = (False, *(site.cross for site in self.tap.sites))
        self.state: list[tuple[Place, int | None]] = [
            ((vars(layer), name), 2) for layer in self.layers for name in ("keys", "values")
        ]
        """Every tensor that has rows, and which of its dimensions is the capacity."""
        for memory, cross in zip(memories, crossing, strict=True):
            for name, tensor in memory.per_key.items():
                self.state.append(((memory.per_key, name), None if cross else tensor.ndim - 1))
            self.state += [((memory.other, name), None) for name in memory.other]
        for (holder, name), _ in self.state:
            holder[name] = holder[name].contiguous()

    def _feed(self, inputs: Kwargs) -> None:
        """Copy the step's arguments into tensors that stay where they are."""
        adapter = self.stepper.adapter
        unused = {"cache"} | (
            set() if adapter.image_in_cross_attention else set(media_of(adapter, inputs))
        )
        inputs = {name: value for name, value in inputs.items() if name not in unused}
        ids = inputs["input_ids"]
        inputs["input_ids"] = torch.empty_like(ids).index_copy_(0, ids.new_tensor(self.rows), ids)
        if self.inputs:
            inputs["attention_mask"] = self.inputs["attention_mask"]
            for name, value in inputs.items():
                if isinstance(value, Tensor):
                    self.inputs[name].copy_(value)
            return
        mask = inputs.get("attention_mask")
        mask = torch.ones_like(ids) if mask is None else mask
        inputs["attention_mask"] = pad(mask.bool(), (0, self.capacity - mask.shape[1]), value=True)
        self.inputs = {
            name: value.to(self.device, copy=True, memory_format=torch.contiguous_format)
            if isinstance(value, Tensor)
            else value
            for name, value in sorted(inputs.items())
        }

    def _arguments(self) -> list[tuple[Place, FreeDims]]:
        """The graph's inputs, and the dimensions of each that it leaves free."""
        rows = len(self.rows)

        def free(place: Place, capacity: int | None) -> tuple[Place, FreeDims]:
            tensor = place[0][place[1]]
            batch = int(place[1] == "position_ids" and tensor.ndim == 3)
            dims = {batch: "rows"} if rows > _FIXED_ROWS and tensor.shape[batch] == rows else {}
            return place, dims if capacity is None else dims | {capacity: "capacity"}

        return [
            *(((vars(self), name), {}) for name in ("slot", "index")),
            *((place, {}) for place in self.weights),
            *(free(place, capacity) for place, capacity in self.state),
            *(
                free((self.inputs, name), 1 if name == "attention_mask" else None)
                for name, value in self.inputs.items()
                if isinstance(value, Tensor)
            ),
        ]

    def _decode(self, refresh: bool) -> list[Tensor]:
        layers = [
            layer
            if layer.keys is None
            else static.FixedLayer(layer.keys, layer.values, self.slot, layer.is_sliding)
            for layer in self.cache.layers
        ]
        now = Pass(self.slot, self.layers[0].keys.shape[2], refresh, in_place=True)
        _, step, scored = self.decode(self.inputs | {"cache": Cache(layers)}, now, self.index)
        return [scored, step.logits] + ([] if step.contrast is None else [step.contrast])

    def _traced(
        self, refresh: bool, places: Sequence[Place], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        product = partial(compilable_product, small_batch=self.small_batch)
        swaps: list[tuple[Place, Any]] = [
            ((vars(m), "forward"), partial(product, m)) for m in self.linears
        ]
        swaps += [((vars(m), "rope_type"), "default") for m in self.rotaries]
        with holding([*zip(places, tensors, strict=True), *swaps]), ExitStack() as hooks:
            layers = self.stepper.adapter.layers
            hooks.enter_context(layers[0].register_forward_pre_hook(end_piece))
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(end_piece))
            return self._decode(refresh)

    def _run_compiled(self, refresh: bool) -> list[Tensor]:
        if refresh in self.replays:
            return self.replays[refresh]()
        places, free = zip(*self._arguments(), strict=True)
        tensors = [holder[name].detach() for holder, name in places]
        if refresh not in self.runners:
            key = self._key(refresh, places)
            function = partial(self._traced, refresh, places)
            self.runners[refresh] = self.compiler.runner(key, function, tensors, list(free))
        run = partial(self.runners[refresh], tensors)
        results = run()
        self.replays[refresh] = _cuda_graph(run, self.device) if self.device.type == "cuda" else run
        return results

    def _key(self, refresh: bool, places: Sequence[Place]) -> bytes:
        model, method, adapter = self.stepper.generator, self.tap.method, self.stepper.adapter
        options = {k: v for k, v in self.inputs.items() if not isinstance(v, Tensor)}
        return content_key(
            code_digests([method, adapter, *model.modules()]),
            [type(one).__qualname__ for one in (method, adapter)],
            dict(vars(method)),
            repr((refresh, self.small_batch, options, settings_of(model))),
            [name for _, name in places],
            model.config.to_json_string(use_diff=False),
            adapter.decoder.config._attn_implementation,
        )

    def reorder(self, parents: Tensor) -> None:
        self.rows, copies = static.reassign(self.rows, parents.tolist())
        for to, source in copies:
            torch._foreach_copy_(self._views(to), self._views(source))

    def _views(self, row: int) -> list[Tensor]:
        """All that may differ between the beams of one prompt."""
        if row not in self.by_row:
            tensors = [holder[name][row] for (holder, name), _ in self.state]
            cached = 2 * len(self.layers)
            generated = [tensor[:, self.prompt_length :] for tensor in tensors[:cached]]
            self.by_row[row] = generated + tensors[cached:]
        return self.by_row[row]

    def write_back(self) -> None:
        """Leave the cache as uncompiled decoding would."""
        self.replays, self.by_row = {}, {}
        for layer in self.layers:
            static.narrow(layer, self.length)
        if self.rows != sorted(self.rows):
            self.cache.reorder_cache(torch.tensor(self.rows))


def _cuda_graph(
    run: Callable[[], list[Tensor]], device: torch.device
) -> Callable[[], list[Tensor]]:
    """Record `run`, which has run once already. Recording executes nothing."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        results = run()

    def replay() -> list[Tensor]:
        graph.replay()
        return results

    return replay
