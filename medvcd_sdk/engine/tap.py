"""The attention that a tapped decoder runs.

A pass holds any prompt tokens, then the newest token, then its contrast row if there is one. The
prompt attends as it always does, while its history is summed; the method steers only the newest.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from medvcd_sdk.engine.graphs import in_first_piece
from medvcd_sdk.engine.memory import Memory
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.ops import MASKED
from medvcd_sdk.plugin.adapter import Adapter, Site
from medvcd_sdk.plugin.method import Attention, ContrastRow, Method, Need

# Prompt queries taken at once. No length × length matrix is held, and on a CPU a block stays in
# the processor's cache.
_BLOCK = {"cpu": 64}
_ACCELERATOR_BLOCK = 512


@dataclass
class Pass:
    """Where one forward pass stands in the sequence."""

    slot: Tensor
    """The newest token's index."""
    length: int
    """The keys that a full-attention layer holds during the pass."""
    refresh: bool = False
    real: Tensor | None = None
    """Which of the pass's prompt tokens are not padding: (batch, tokens)."""
    in_place: bool = False
    """Whether what a method stores must go into the tensors that it replaces."""
    views: dict[Any, "_Keys"] = field(default_factory=dict)
    taps: int = 0


@dataclass
class _Keys:
    """What the last queries may see. Layers that are given the same mask share one."""

    source: Tensor | None
    window: slice
    visible: Tensor
    own: Tensor
    bias: Tensor
    mask: Tensor
    visual: Tensor | None
    visual_column: Tensor | None


class _Layer(NamedTuple):
    """What one attention module hands over beside its queries."""

    place: int
    """In `Tap.sites`."""
    keys: _Keys
    key: Tensor
    value: Tensor
    softcap: float | None
    position_bias: Tensor | None


def _sees(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > -1e4


def _bias(sees: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, MASKED)


def _logits(query: Tensor, keys: Tensor, softcap: float | None) -> Tensor:
    logits = query @ keys.mT
    return logits if softcap is None else (logits / softcap).tanh() * softcap


class Tap:
    def __init__(self, adapter: Adapter, method: Method, row: ContrastRow | None) -> None:
        self.method, self.row = method, row
        self.sites = adapter.sites
        self.image_in_cross = adapter.image_in_cross_attention
        self.steers = Need.ATTENTION in method.needs
        self.keeps_history = Need.HISTORY in method.needs
        self.reports = self.steers and Need.BRANCH in method.needs
        self.queries = 2 if row else 1
        self.shared = Memory()
        """`real`, `visual` and `hidden` keys, and `active` rows unless all are."""
        self.layers = [Memory() for _ in self.sites]
        self.prompt_history = [Memory() for _ in self.sites]
        """As it stood before the prompt's last token, which is where a later call resumes."""
        self.prompt_attention: list[Tensor] = []
        self.causal = True
        self.capacity = 0
        self.now: Pass

    def install(self, adapter: Adapter) -> None:
        for index, site in enumerate(self.sites):
            adapter.tap(site.module, partial(self.attend, index))

    def start(self, visual: Tensor, real: Tensor, active: Tensor) -> None:
        if not active.all():
            self.shared.other["active"] = active
        if self.image_in_cross:
            self.shared.other["visual_runs"] = visual
        else:
            self._mark(self.shared.per_key, visual)
            self.shared.per_key["real"] = real

    def check_prompt(self, length: int) -> None:
        visual = self.shared.per_key.get("visual")
        if visual is not None and visual.shape[1] != length:
            raise UnsupportedError(
                f"The decoder reads {length} positions where the adapter located "
                f"{visual.shape[1]}. A model that inserts tokens, as prompt tuning does, needs its "
                "own adapter."
            )

    def _mark(self, store: dict[str, Tensor], visual: Tensor) -> None:
        store["visual"] = visual
        if self.row:
            store["hidden"] = self.row.hide(visual)

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self.shared = self.shared.resized(capacity)
        self.layers = [
            memory if site.cross else memory.resized(capacity)
            for site, memory in zip(self.sites, self.layers, strict=True)
        ]

    def take(self, rows: Tensor) -> None:
        self.shared = self.shared.take(rows)
        self.layers = [memory.take(rows) for memory in self.layers]

    def attend(
        self,
        index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        position_bias: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        self.now.taps += 1
        site = self.sites[index]
        heads = key.shape[1]
        scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
        # In 16 bits, an offset that all the logits share would round their differences away.
        wide = torch.promote_types(query.dtype, torch.float32)
        query, key = (query.to(wide) * scaling).unflatten(1, (heads, -1)), key.to(wide)
        if position_bias is not None:
            position_bias = position_bias.expand(len(key), -1, -1, -1).unflatten(1, (heads, -1))
        keys = self._keys(site, key, attention_mask)
        layer = _Layer(index, keys, key, value, softcap, position_bias)
        prompt = query.shape[3] - self.queries
        outputs = []
        if prompt:
            outputs = self._attend_prompt(layer, query)
            query = query[:, :, :, prompt:]
        if self.now.real is not None and self.keeps_history and not site.cross:
            self.prompt_history[index] = self.layers[index].resized(int(self.now.slot))
        output = self._attend_newest(layer, query)
        if outputs:
            output = torch.cat([*outputs, output], 3)
        return output.flatten(1, 2).transpose(1, 2).contiguous(), None

    def _for_last_queries(self, per_query: Tensor, own: Tensor) -> Tensor:
        """The newest token's row of a mask or bias, then the contrast row's.

        That is the same, but the contrast row has its own key, which comes next, in place of the
        token's.
        """
        row = per_query.narrow(-2, -min(self.queries, per_query.shape[-2]), 1)
        if not self.row:
            return row
        swapped = row.where(~own.roll(1), row.roll(1, -1)).where(~own, row.roll(-1, -1))
        return torch.cat([row, swapped], -2)

    def _keys(self, site: Site, key: Tensor, mask: Tensor | None) -> _Keys:
        identity = (site.cross, key.device, id(mask) if mask is not None else -key.shape[2])
        if identity not in self.now.views:
            with in_first_piece():
                self.now.views[identity] = self._view(site, key, mask)
        return self.now.views[identity]

    def _view(self, site: Site, key: Tensor, mask: Tensor | None) -> _Keys:
        batch, _, length, _ = key.shape
        offset = 0 if site.cross else self.now.length - length
        if offset < 0 or (mask is not None and (mask.ndim != 4 or mask.shape[1] != 1)):
            raise UnsupportedError(
                f"{type(site.module).__name__} attends over keys or masks that are not one for "
                "each token, which the engine cannot steer."
            )
        window = slice(offset, offset + length)
        places = torch.arange(length, device=key.device) + offset
        slot = self.now.slot.to(key.device)
        own = places < 0 if site.cross else places == slot
        sees = (places >= 0 if site.cross else places <= slot).expand(batch, 1, 1, -1)
        if mask is not None:
            sees = sees & _sees(mask[..., :length].narrow(2, -min(self.queries, mask.shape[2]), 1))
        visible = sees[:, 0]
        sees = self._for_last_queries(sees, own)
        dtype = key.dtype
        visual = column = None
        if site.cross == self.image_in_cross:
            store = self.shared.other if site.cross else self.shared.per_key
            if "visual" not in store:
                runs = store["visual_runs"].to(key.device)
                self._mark(
                    store, runs.repeat_interleave(length // runs.shape[1], 1) & visible[:, 0]
                )
            visual = store["visual"][:, None, window].to(key.device)
            column = visual.unsqueeze(2).to(dtype)
            if self.row:
                hidden = store["hidden"][:, None, None, window].to(key.device)
                sees = sees & ~torch.cat([torch.zeros_like(hidden), hidden], 2)
        bias = _bias(sees, dtype)
        return _Keys(mask, window, visible, own, bias.unsqueeze(2), bias[:, :, :1], visual, column)

    def _per_key(self, index: int, keys: _Keys, shape: tuple[int, ...], name: str) -> Tensor:
        store = self.layers[index].per_key
        if name not in store:
            capacity = keys.own.shape[0] if self.sites[index].cross else self.capacity
            store[name] = keys.bias.new_zeros(*shape, capacity)
        return store[name][..., keys.window]

    def _history(self, index: int, keys: _Keys, query: Tensor) -> tuple[Any, Any]:
        if not self.keeps_history:
            return None, None
        received = self._per_key(index, keys, query.shape[:3], "received")
        if keys.visual is None or self.sites[index].cross:
            return received, None
        return received, self._per_key(index, keys, query.shape[:2], "to_image")

    def _attend_prompt(self, layer: _Layer, query: Tensor) -> list[Tensor]:
        index, keys, key, value, softcap, position_bias = layer
        assert self.now.real is not None
        cross, mask = self.sites[index].cross, keys.source
        count = query.shape[3] - self.queries
        first = key.shape[2] - query.shape[3]
        limit = key.shape[2] if cross else first + count + 1
        real = self.now.real[:, None, None, None, :count].to(key.device, keys.bias.dtype)
        received, to_image = self._history(index, keys, query)
        size = _BLOCK.get(key.device.type, _ACCELERATOR_BLOCK)
        future = _bias(key.new_ones(size, size, dtype=torch.bool).tril(), real.dtype)
        outputs, given = [], []
        for start in range(0, count, size):
            block = slice(start, min(start + size, count))
            width = block.stop - start
            reach = limit if cross else first + block.stop
            sees = None
            if mask is not None:
                sees = _sees(mask.expand(-1, -1, query.shape[3], -1)[:, :, None, block, :limit])
                if not cross and sees[..., first + start :].triu(1).any():
                    self.causal, reach = False, limit
            queries = query[:, :, :, block]
            logits = _logits(queries.flatten(2, 3), key[:, :, :reach], softcap)
            logits = logits.unflatten(2, (-1, width))
            if position_bias is not None:
                logits += position_bias[:, :, :, block, :reach]
            if sees is not None:
                logits += _bias(sees[..., :reach], logits.dtype)
            elif not cross:
                logits[..., first + start :] += future[:width, :width]
            weights = logits.softmax(-1)
            read = weights.flatten(2, 3).to(value.dtype) @ value[:, :, :reach]
            outputs.append(read.unflatten(2, (-1, width)))
            if received is not None:
                received[..., :reach] += (real[..., block] @ weights).squeeze(3)
            if to_image is not None and keys.visual_column is not None:
                shares = weights.flatten(1, 3) @ keys.visual_column[:, 0, :, :reach].mT
                given.append(shares.view(weights.shape[:-1]))
        if to_image is not None and given:
            to_image[..., first : first + count] = torch.cat(given, -1).mean(2)
        return outputs

    def _attend_newest(self, layer: _Layer, query: Tensor) -> Tensor:
        index, keys, key, value, softcap, position_bias = layer
        logits = _logits(query.flatten(2, 3), key, softcap).unflatten(2, (-1, self.queries))
        logits = logits + keys.bias
        if position_bias is not None:
            position_bias = self._for_last_queries(position_bias, keys.own)
            logits = logits + position_bias
        weights = logits.softmax(-1)
        if self.row and self.sites[index].cross:
            # With the whole image hidden the row reads nothing, not an even mix of it.
            weights = weights * (keys.bias == 0)
        own_weights = weights[:, :, :, 0]
        received, to_image = self._history(index, keys, query)
        if received is not None:
            received.add_(own_weights)
        if to_image is not None and keys.visual_column is not None:
            given = (own_weights * keys.visual_column).sum((2, 3)).unsqueeze(-1)
            to_image.addcmul_(given, keys.own, value=1 / query.shape[2])
        if self.reports and self.now.real is not None:
            row = own_weights.mean((1, 2))
            self.prompt_attention.append(torch.nn.functional.pad(row, (keys.window.start, 0)))
        extra, memory = None, self.layers[index].other
        held = dict(memory) if self.now.in_place else {}
        if self.steers:
            site = self.sites[index]
            steered, extra = self.method.attend(
                Attention(
                    layer=site.layer,
                    cross=site.cross,
                    refresh=self.now.refresh,
                    logits=logits[:, :, :, 0],
                    weights=own_weights,
                    keys=key,
                    values=value,
                    logits_for=partial(_logits, query[:, :, :, 0], softcap=softcap),
                    position_bias=None if position_bias is None else position_bias[:, :, :, 0],
                    visible=keys.visible,
                    mask=keys.mask,
                    own=keys.own,
                    visual=keys.visual,
                    received=received,
                    to_image=to_image,
                    per_key=partial(self._per_key, index, keys, key.shape[:2]),
                    memory=memory,
                )
            )
            if (active := self.shared.other.get("active")) is not None:
                active = active.to(key.device).view(-1, 1, 1, 1)
                steered = steered.where(active, own_weights)
                extra = None if extra is None else extra.where(active, 0)
            weights = torch.stack([steered, *weights.unbind(3)[1:]], 3)
        output: Tensor = (weights.flatten(2, 3).to(value.dtype) @ value).unflatten(
            2, (-1, self.queries)
        )
        if extra is not None:
            output[:, :, :, 0].add_(extra)
        # Last, and by way of copies, since the method may have handed on what it held before.
        stored = {name: memory[name].clone() for name in held if memory[name] is not held[name]}
        memory.update({name: held[name].copy_(new) for name, new in stored.items()})
        return output
