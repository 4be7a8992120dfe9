"""Decoding steps on tensors that stay where they are, so that a step can be compiled."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache

from medvcd_sdk.engine.attention_state import spare_room
from medvcd_sdk.engine.cutoff import Scored
from medvcd_sdk.engine.decode import Steps
from medvcd_sdk.engine.forward import SteeredModel
from medvcd_sdk.engine.passes import Pass
from medvcd_sdk.engine.tokens import media_of
from medvcd_sdk.hf.copying import tensor_holders
from medvcd_sdk.hf.encodings import settings_of
from medvcd_sdk.hf.loop import Kwargs
from medvcd_sdk.hf.routing import attention_kernel
from medvcd_sdk.plugin.method import Step
from medvcd_sdk.speed.caches import ExtraKeyBuffers, FixedLayer
from medvcd_sdk.speed.compiler import Compiler, code_digests
from medvcd_sdk.speed.graphs import FreeDims, end_piece, in_first_piece
from medvcd_sdk.speed.layers import is_plain_linear
from medvcd_sdk.speed.recording import Recording
from medvcd_sdk.speed.sums import FEW_SEQUENCES, compilable_product
from medvcd_sdk.speed.weights import PackedWeights, compilable_packed_product, packed_weight
from medvcd_sdk.store import content_key
from medvcd_sdk.swaps import Place, temporarily_set

# Up to here the number of rows is part of a compiled graph, which lets each product be unrolled.
FIXED_ROWS = 2

SharedWork = Callable[[], AbstractContextManager[None]]
StaticStep = Callable[[SharedWork], list[Tensor]]


def reassign(places: list[int], parents: list[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Where each beam lives after a reordering, and the (to, from) copies that this takes.

    A parent's first child stays where the parent was, so only forks move any memory.
    """
    sources = [places[parent] for parent in parents]
    free = iter(sorted(set(places) - set(sources)))
    moved = [s if s not in sources[:row] else next(free) for row, s in enumerate(sources)]
    return moved, [(to, source) for to, source in zip(moved, sources, strict=True) if to != source]


class StaticSteps(Steps):
    """With a compiler, runs each step as compiled code on a CPU, or as a recorded CUDA graph."""

    def __init__(
        self,
        compiler: Compiler | None,
        weights: PackedWeights,
        model: SteeredModel,
        cache: Any,
        *,
        branched: bool,
    ) -> None:
        super().__init__(model, cache, branched=branched)
        assert model.attention
        self._compiler, self._packer, self._attention = compiler, weights, model.attention
        self._layers = [layer for layer in cache.layers if layer.keys is not None]
        self._device, self._front = self._layers[0].keys.device, model.attention.state.extra_keys
        self._length, self._capacity, self._keys = self.prompt_length, 0, 0
        self._rows = list(range(len(self._layers[0].keys)))
        """Where each of the search's rows is kept."""
        self._numbers = {
            name: torch.zeros((), dtype=torch.long, device=self._device)
            for name in ("slot", "index", "waiting")
        }
        self._inputs: Kwargs = {}
        self._runs: dict[str, Callable[[], list[Tensor]]] = {}
        """By the kind of step."""
        self._recording: Recording | None = None
        self._by_row: dict[int, list[Tensor]] = {}
        modules = model.generator.modules()
        self._rotaries = [m for m in modules if getattr(m, "rope_type", None) == "dynamic"]
        if compiler:
            weights.pack(model.adapter)

    @cached_property
    def _weights(self) -> list[Place]:
        return [
            (holder, name)
            for module in self.model.generator.modules()
            for holder in tensor_holders(module)
            for name, tensor in holder.items()
            if isinstance(tensor, Tensor) and tensor.device == self._device
            if name not in self.model.adapter.prompt_attributes
        ]

    @property
    def index(self) -> int:
        """How many new tokens the cache will hold after the next pass."""
        return self._length + 1 - self.prompt_length

    def run(self, inputs: Kwargs) -> tuple[None, Scored]:
        """Read one more token in each row."""
        index, schedule = self.index, self._attention.schedule.next(self.index)
        self._make_ready(inputs, self._length + self._attention.queries)
        numbers = (self._length, index, schedule["waiting"])
        for tensor, number in zip(self._numbers.values(), numbers, strict=True):
            tensor.fill_(number)
        self._length += 1
        refresh, catches_up = schedule["refresh"], schedule["catches_up"]
        usual = not refresh and catches_up != self._attention.schedule.lets_history_wait
        recorded = refresh and self._device.type == "cuda"
        run = partial(self._step, refresh, catches_up)
        # Past its trained length, dynamic rotary scaling changes at every step.
        if any(self._length > rotary.original_max_seq_len for rotary in self._rotaries) or not (
            usual or (recorded and self.model.method.compiles_refresh(self._capacity))
        ):
            results = self._run_uncompiled(run)
        else:
            results = self._run_as("refresh" if refresh else "usual", run)
        order = self._rows[: len(results[0])]
        if order == sorted(order):
            scored, logits, *contrast = map(torch.clone, results)
        else:
            rows = torch.tensor(order, device=self._device)
            scored, logits, *contrast = (result.index_select(0, rows) for result in results)
        step = Step(self._numbers["index"].clone(), logits, contrast[0] if contrast else None, None)
        return None, Scored(step, scored)

    def reorder(self, rows: Tensor) -> None:
        """Let each row continue its parent, copying only where a parent has several children."""
        if not self._capacity:
            super().reorder(rows)
            return
        self._rows, copies = reassign(self._rows, rows.tolist())
        for to, source in copies:
            torch._foreach_copy_(self._views(to), self._views(source))

    def _keep_rows(self, rows: Tensor) -> None:
        """Hold only these rows from now on."""
        super().reorder(rows)
        self._rows = list(range(len(rows)))
        self._let_go()

    def close(self) -> None:
        """Leave the cache as uncompiled decoding would."""
        for layer in self._layers if self._capacity else ():
            start = 0
            if layer.is_sliding:
                start = max(0, self._length - layer.sliding_window + 1)
                layer.cumulative_length = self._length
            held = slice(self._front + start, self._front + self._length)
            layer.keys, layer.values = layer.keys[:, :, held], layer.values[:, :, held]
        # Also a copy, out of any tensors that a recording keeps.
        if self._recording or self._rows != sorted(self._rows):
            self.cache.reorder_cache(torch.tensor(self._rows))
        self._let_go()

    def _let_go(self) -> None:
        if self._recording:
            self._recording.wipe()
        self._runs, self._by_row, self._inputs, self._recording = {}, {}, {}, None

    def _make_ready(self, inputs: Kwargs, keys: int) -> None:
        """Have room for so many keys, and hold the search's arguments."""
        if keys > self._capacity:
            self._grow(keys)
        self._keys = keys
        self._feed(inputs)

    def _grow(self, keys: int) -> None:
        room = spare_room(self._device)
        # In whole multiples, so that prompts of like length share a recording.
        capacity = (keys + room * 3 // 2) // room * room
        self._runs, self._by_row = {}, {}  # So that only one layer is ever held twice.
        for layer in self._layers:
            held = layer.keys.shape[2]
            before = 0 if self._capacity else self._front + self._length - held
            padding = (0, 0, before, self._front + capacity - before - held)
            layer.keys, layer.values = pad(layer.keys, padding), pad(layer.values, padding)
        self._attention.state.reserve(capacity)
        self._capacity = capacity
        for (holder, name), _ in self._state():
            holder[name] = holder[name].clone(memory_format=torch.contiguous_format)
        self._let_go()

    def _state(self) -> list[tuple[Place, int | None]]:
        """Every tensor that has rows, and which of its dimensions grows with the keys."""
        state: list[tuple[Place, int | None]] = [
            ((vars(layer), name), 2) for layer in self._layers for name in ("keys", "values")
        ]
        crossing = [site.cross for site in self._attention.sites]
        for memory, cross in zip(
            self._attention.state.memories, [False, *crossing * 2], strict=True
        ):
            for name, tensor in memory.per_key.items():
                state.append(((memory.per_key, name), None if cross else tensor.ndim - 1))
            state += [((memory.other, name), None) for name in memory.other]
        return state

    def _views(self, row: int) -> list[Tensor]:
        """All that may differ between the beams of one prompt."""
        if row not in self._by_row:
            tensors = [holder[name][row] for (holder, name), _ in self._state()]
            cached, start = 2 * len(self._layers), self._front + self.prompt_length
            self._by_row[row] = [t[:, start:] for t in tensors[:cached]] + tensors[cached:]
        return self._by_row[row]

    def _feed(self, inputs: Kwargs) -> None:
        """Copy the step's arguments into tensors that stay where they are."""
        adapter, ids = self.model.adapter, inputs["input_ids"]
        unused = {"cache", *(() if adapter.image_in_cross_attention else media_of(adapter, inputs))}
        inputs = {name: value for name, value in sorted(inputs.items()) if name not in unused}
        if self._rows != sorted(self._rows):
            inputs["input_ids"] = ids.index_copy(0, ids.new_tensor(self._rows), ids)
        mask = inputs.pop("attention_mask", None)
        if not self._inputs:
            everything = ids.new_ones(len(ids), self._capacity, dtype=torch.bool)
            self._inputs = {
                name: value.to(self._device, copy=True, memory_format=torch.contiguous_format)
                if isinstance(value, Tensor)
                else value
                for name, value in (inputs | {"attention_mask": everything}).items()
            }
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                self._inputs[name].copy_(value)
        if mask is not None:
            self._inputs["attention_mask"][:, : mask.shape[1]].copy_(mask)

    def _keys_shown(self) -> int:
        """Compiled code attends over all the room, so that one graph serves many steps."""
        length: int = self._layers[0].keys.shape[2] - self._front
        return length if self._compiler else self._keys

    def _step(self, refresh: bool, catches_up: bool, shared_work: SharedWork) -> list[Tensor]:
        fronts, (slot, index, waiting) = ExtraKeyBuffers(self._front), self._numbers.values()
        length = self._keys_shown()
        layers = [
            layer if layer.keys is None else FixedLayer(layer, fronts, slot, length)
            for layer in self.cache.layers
        ]
        now = Pass(
            slot=slot,
            length=length,
            refresh=refresh,
            late=refresh and self.model.method.renews_together,
            catches_up=catches_up,
            waiting=waiting,
            in_place=True,
            prepend=fronts.prepend,
            shared_work=shared_work,
        )
        _, (step, scored) = self.forward(self._inputs | {"cache": Cache(layers)}, now, index)
        return [scored, step.logits] + ([] if step.contrast is None else [step.contrast])

    def _free_rows(self, dim: int) -> dict[int, tuple[str, int]]:
        return {dim: ("rows", 0)} if len(self._rows) > FIXED_ROWS else {}

    def _arguments(self, kind: str | None) -> list[tuple[Place, FreeDims]]:
        """All that a step of this kind, or of any, reads but the weights, and the dimensions that a
        graph leaves free."""

        def free(place: Place, growing: int | None) -> tuple[Place, FreeDims]:
            tensor = place[0][place[1]]
            batch = int(place[1] == "position_ids" and tensor.ndim == 3)
            dims = self._free_rows(batch) if tensor.shape[batch] == len(self._rows) else {}
            if growing is not None:
                dims[growing] = "capacity", tensor.shape[growing] - self._capacity
            return place, dims

        return [
            *(((self._numbers, name), {}) for name in self._numbers),
            *(free(place, growing) for place, growing in self._state()),
            *(
                free((self._inputs, name), 1 if name == "attention_mask" else None)
                for name, value in self._inputs.items()
                if isinstance(value, Tensor)
            ),
        ]

    def _run_uncompiled(self, step: StaticStep) -> list[Tensor]:
        self._packer.count_pass(self.model.adapter)
        with torch.inference_mode():
            return step(nullcontext)

    def _run_as(self, kind: str, step: StaticStep) -> list[Tensor]:
        """The results of `step`, whose code is that of every step of its `kind`."""
        if not self._compiler:
            return self._run_uncompiled(step)
        if kind not in self._runs:
            prepare = self._recorded if self._device.type == "cuda" else self._compiled
            self._runs[kind] = prepare(self._compiler, kind, step)
        return self._runs[kind]()

    def _fixed_rotaries(self) -> list[tuple[Place, Any]]:
        return [((vars(rotary), "rope_type"), "default") for rotary in self._rotaries]

    def _recorded(
        self, compiler: Compiler, kind: str, step: StaticStep
    ) -> Callable[[], list[Tensor]]:
        if not self._recording:
            places = [place for place, _ in self._arguments(None)]
            self._recording = compiler.recordings.adopt(self._key([]), places, self._weights)
            self._by_row = {}

        def with_fixed_rotaries() -> list[Tensor]:
            with temporarily_set(self._fixed_rotaries()):
                return step(nullcontext)

        return partial(self._recording.run, kind, with_fixed_rotaries)

    def _compiled(
        self, compiler: Compiler, kind: str, step: StaticStep
    ) -> Callable[[], list[Tensor]]:
        arguments = self._arguments(kind)
        places, free = zip(*arguments, *((p, {}) for p in self._weights), strict=True)
        parts = nn.ModuleList([self.model.adapter.decoder, self.model.adapter.head])
        linears: list[Any] = list(filter(is_plain_linear, parts.modules()))
        packed = {
            id(layer._parameters): weight
            for layer in linears
            if (weight := packed_weight(layer)) is not None
            and (kind == "packed" or len(self._rows) > FIXED_ROWS)
        }

        def product(layer: Any, x: Tensor) -> Any:
            if id(layer._parameters) in packed:
                bias = None if layer.bias is None else layer.bias.to(layer.weight)
                return compilable_packed_product()(layer.weight, bias, x.to(layer.weight)).to(x)
            return compilable_product(layer, x, rows=len(self._rows))

        def traced(tensors: Sequence[Tensor]) -> list[Tensor]:
            swaps = [((vars(layer), "forward"), partial(product, layer)) for layer in linears]
            held = [*zip(places, tensors, strict=True), *swaps, *self._fixed_rotaries()]
            with temporarily_set(held), ExitStack() as hooks:
                layers = self.model.adapter.layers
                hooks.enter_context(layers[0].register_forward_pre_hook(end_piece))
                for layer in layers:
                    hooks.enter_context(layer.register_forward_hook(end_piece))
                return step(in_first_piece)

        tensors = [holder[name].detach() for holder, name in places]
        given = [
            packed.get(id(holder), tensor) if name == "weight" else tensor
            for (holder, name), tensor in zip(places, tensors, strict=True)
        ]
        # The code is traced on weights of the ordinary layout, and oneDNN takes either.
        tensors = [
            own if own.dtype == other.dtype else torch.empty_like(own, dtype=other.dtype)
            for own, other in zip(tensors, given, strict=True)
        ]
        few = len(self._rows) <= FEW_SEQUENCES and not packed
        key = self._key([name for _, name in places], kind, few, len(packed))
        runner = compiler.runner(key, traced, tensors, free)
        weights = given[len(arguments) :]
        return lambda: runner([holder[name] for (holder, name), _ in arguments] + weights)

    def _key(self, *particulars: Any) -> bytes:
        """Covers all that a step's code depends on, but for its tensors."""
        model, method, adapter = self.model.generator, self.model.method, self.model.adapter
        options = {k: v for k, v in self._inputs.items() if not isinstance(v, Tensor)}
        return content_key(
            code_digests([method, adapter, *model.modules()]),
            [type(one).__qualname__ for one in (method, adapter)],
            dict(vars(method)),
            repr((particulars, self.branched, options, settings_of(model))),
            model.config.to_json_string(use_diff=False),
            attention_kernel(adapter.decoder.config),
        )
