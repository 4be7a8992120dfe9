"""The attention that a steered decoder runs.

The prompt attends as it always does, while its history is summed. The method steers the newest
token: by a bias that a fused kernel applies, or by weights of its own.
"""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from medvcd_sdk.engine import fused, prompt_attention
from medvcd_sdk.engine.attention_state import AttentionState
from medvcd_sdk.engine.history import History, keep_waiting
from medvcd_sdk.engine.memory import Memory
from medvcd_sdk.engine.packed import PackedPass
from medvcd_sdk.engine.passes import (
    LayerInputs,
    Pass,
    PromptPass,
    Visibility,
    as_visible,
    for_last_queries,
)
from medvcd_sdk.engine.schedule import Schedule
from medvcd_sdk.engine.weighing import NewestToken, alike, stacked, weigh
from medvcd_sdk.errors import PluginError, UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.attention import (
    HIDDEN_FROM_CONTRAST,
    Attention,
    Bias,
    Mix,
    PromptAttention,
    mix_with_bias,
)
from medvcd_sdk.plugin.method import Method, Need
from medvcd_sdk.store import map_tensors


def _no_memory(*_: object) -> Tensor:
    raise PluginError("A method whose layers are renewed together has no `per_key` of its own.")


class SteeredAttention:
    """Computes every attention site of one call. The last four arguments start its `state`."""

    def __init__(
        self,
        adapter: Adapter,
        method: Method,
        visual: Tensor | None,
        real: Tensor,
        active: Tensor | None = None,
        history: Sequence[Memory] | None = None,
    ) -> None:
        needs = method.needs
        self.method, self.sites = method, adapter.sites
        self.contrast_row = method.contrast_row() if Need.CONTRAST_ROW in needs else None
        self.queries = 2 if self.contrast_row else 1
        self._needs = needs
        self._attends = [
            Need.ATTENTION in needs and method.steers_layer(s.layer) for s in self.sites
        ]
        self._unfused = [each or {Need.ATTENTION, Need.BIAS} <= needs for each in self._attends]
        self._keeps_history = Need.HISTORY in needs
        self._reports = {Need.ATTENTION, Need.BRANCH} <= needs
        self.schedule = Schedule(method)
        self.by_mask_alone = True
        """Whether no site has yet capped its logits, or biased them by position."""
        self.state = AttentionState(adapter, self.contrast_row, visual, real, active, history)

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
        """One site's attention, with the arguments and result of transformers' interface."""
        if torch.is_autocast_enabled(device := query.device.type):
            query, key, value = (
                t.to(torch.get_autocast_dtype(device)) for t in (query, key, value)
            )
            with torch.autocast(device, enabled=False):
                options = attention_mask, scaling, softcap, position_bias
                return self.attend(now, site, query, key, value, *options)
        now.notes.sites_run += 1
        heads = key.shape[1]
        self.by_mask_alone &= softcap is None and position_bias is None
        if position_bias is not None:
            position_bias = position_bias.expand(len(key), -1, -1, -1).unflatten(1, (heads, -1))
        visibility = self._visibility(now, site, key, attention_mask)
        scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
        layer = LayerInputs(site, visibility, key, value, scaling, softcap, position_bias)
        query = torch.unflatten(query, 1, (heads, -1))
        if isinstance(now, PackedPass):
            return self._attend_packed(now, layer, query), None
        parts = self._attend_prompt(now, layer, query) if isinstance(now, PromptPass) else []
        parts.append(
            self._attend_newest(now, layer, query[:, :, :, -self.queries :] if parts else query)
        )
        if (hidden := now.notes.handed_on.pop(HIDDEN_FROM_CONTRAST, None)) is not None:
            # The later layers make their masks anew.
            hidden, before = pad(hidden, (visibility.window.start, 0)), now.notes.hidden
            now.notes.hidden = hidden if before is None else hidden | before.to(hidden.device)
            now.notes.visibilities.clear()
        parts = [part.permute(0, 3, 1, 2, 4) for part in parts]
        return (torch.cat(parts, 1) if parts[1:] else parts[0]).contiguous().flatten(2, 3), None

    def _visibility(self, now: Pass, site: int, key: Tensor, mask: Tensor | None) -> Visibility:
        cross = self.sites[site].cross
        identity = (cross, key.device, key.dtype, id(mask) if mask is not None else -key.shape[2])
        if identity not in now.notes.visibilities:
            with now.for_all_layers():
                now.notes.visibilities[identity] = self._view(now, site, key, mask)
        return now.notes.visibilities[identity]

    def _view(self, now: Pass, site: int, key: Tensor, mask: Tensor | None) -> Visibility:
        cross, (batch, _, length, _) = self.sites[site].cross, key.shape
        wide = torch.promote_types(key.dtype, torch.float32)
        if isinstance(now, PackedPass):
            return now.visibility(self.state.shared.per_key.get("hidden"), wide)
        offset = 0 if cross else now.length - length
        if offset < 0 or (mask is not None and (mask.ndim != 4 or mask.shape[1] != 1)):
            raise UnsupportedError(
                f"{type(self.sites[site].module).__name__} attends over keys or masks that are not "
                "one for each token, which the engine cannot steer."
            )
        window = slice(offset, offset + length)
        places = torch.arange(offset, offset + length, device=key.device)
        own = places < 0 if cross else places == now.slot
        seen = (~own if cross else places <= now.slot).expand(batch, 1, 1, -1)
        if mask is not None:
            row = mask[..., :length].narrow(2, -min(self.queries, mask.shape[2]), 1)
            seen = seen & as_visible(row)
        store = self.state.shared.other if cross else self.state.shared.per_key
        if cross and "visual" not in store and "visual_runs" in store:
            runs = store["visual_runs"].to(key.device)
            self.state.mark_visual(
                store, runs.repeat_interleave(length // runs.shape[1], 1) & seen[:, 0, 0]
            )
        visual = store["visual"][:, None, window].to(key.device) if "visual" in store else None
        if self.contrast_row:
            # The contrast row has its own key, which comes next, in place of the token's.
            contrast = (seen & ~own) | (seen & own).roll(1, -1)
            if "hidden" in store:
                contrast = contrast & ~store["hidden"][:, None, None, window].to(key.device)
            if now.notes.hidden is not None and not cross:
                contrast = contrast & ~now.notes.hidden[:, None, None, window].to(key.device)
            seen = torch.cat([seen, contrast], 2)
        visibility = Visibility(mask, window, places, own, seen.unsqueeze(2), visual, wide)
        if any(self._unfused):
            _ = visibility.bias  # Now, so that it counts as shared work.
        return visibility

    def _capacity_of(self, layer: LayerInputs) -> int:
        """The keys that a site has room for. Cross-attention's never grow."""
        return layer.key.shape[2] if self.sites[layer.site].cross else self.state.capacity

    def _per_key(self, layer: LayerInputs, name: str, *middle: int) -> Tensor:
        store, key = self.state.layers[layer.site].per_key, layer.key
        if name not in store:
            store[name] = key.new_zeros(
                *key.shape[:2], *middle, self._capacity_of(layer), dtype=layer.visibility.wide
            )
        return store[name][..., layer.visibility.window]

    def _history(self, layer: LayerInputs, group: int) -> History | None:
        if not self._keeps_history:
            return None
        gives = layer.visibility.visual is not None and not self.sites[layer.site].cross
        to_image = self._per_key(layer, "to_image") if gives else None
        return History(self._per_key(layer, "received", group), to_image)

    def _attend_prompt(self, now: PromptPass, layer: LayerInputs, query: Tensor) -> list[Tensor]:
        site, visibility, count = (
            self.sites[layer.site],
            layer.visibility,
            query.shape[3] - self.queries,
        )
        history, parts = self._history(layer, query.shape[2]), []
        first = None if site.cross else layer.key.shape[2] - query.shape[3]
        prompt, real = query[:, :, :, :count], now.real[:, :count].to(query.device)
        steers = Need.PROMPT_ATTENTION in self._needs and self.method.steers_layer(site.layer)
        unfused = steers or layer.softcap is not None or layer.position_bias is not None
        # A CPU sums the history from written-out blocks four times as fast as by a fused kernel.
        unfused |= history is not None and query.device.type == "cpu"
        if count and (unfused or first is None or (first and visibility.source is None)):
            steer = partial(self._steer_prompt, layer) if steers else None
            parts.append(
                prompt_attention.attend_in_blocks(layer, prompt, first, real, history, steer)
            )
        elif count and first is not None:
            parts.append(prompt_attention.attend_fused(layer, prompt, first, real, history))
        if history and not site.cross:
            sums = self.state.layers[layer.site].per_key
            now.notes.history.append(
                Memory({n: t[..., : int(now.slot)].clone() for n, t in sums.items()})
            )
        return parts

    def _steer_prompt(self, layer: LayerInputs, logits: Tensor, own: slice) -> Tensor:
        visibility = layer.visibility
        assert visibility.visual is not None
        last = visibility.places.where(visibility.visual, -1).amax(-1, keepdim=True)
        after = (visibility.places[own] > last)[:, :, None, :, None]
        visual = visibility.visual[:, :, None, None, : logits.shape[-1]]
        shown = PromptAttention(self.sites[layer.site].layer, logits, visual, after)
        return self.state.where_active(self.method.attend_prompt(shown), logits)

    def _attend_newest(self, now: Pass, layer: LayerInputs, query: Tensor) -> Tensor:
        """The output for the newest token and its contrast row, shaped like `query`.

        It takes one of three paths. Most steps only call the fused kernel. One that brings the
        history up to date or renews the bias writes the weights out first, or leaves that to
        `renew_together`. A layer in which the method mixes the weights itself uses no kernel.
        """
        visibility, kept, position_bias = (
            layer.visibility,
            self.state.fused[layer.site],
            layer.position_bias,
        )
        if position_bias is not None:
            position_bias = for_last_queries(position_bias, visibility.own, self.queries)
        if self.schedule.lets_history_wait:
            query = keep_waiting(now, kept.other, query, self.schedule.room)
        attend_fused = partial(
            fused.attend, now, layer, kept, self.schedule.renewals, position_bias, query
        )
        unfused = self._unfused[layer.site] or layer.softcap is not None
        if not (unfused or (now.catches_up and self._weighs(now))):
            return attend_fused()
        history = self._history(layer, query.shape[2])
        newest = NewestToken(layer, query, position_bias, history, kept.other.get("queries"))
        if now.late and not unfused:
            now.notes.renewed_late.append(newest)
            return attend_fused()
        memory = self.state.layers[layer.site].other
        held = dict(memory) if now.in_place else {}
        per_key = partial(self._per_key, layer)
        weights, attention = weigh(now, self.sites[layer.site], newest, per_key, memory)
        if isinstance(now, PromptPass) and self._reports:
            now.notes.last_attention.append(
                pad(attention.weights.mean((1, 2)), (visibility.window.start, 0))
            )
        if now.refresh and Need.BIAS in self._needs and not unfused:
            self._keep_bias(now, newest, self.method.attention_bias(attention))
        output = (
            self._read(layer, weights, self._mix(layer, attention)) if unfused else attend_fused()
        )
        # Last, and by way of copies, since the method may have handed on what it held before.
        stored = {name: memory[name].clone() for name in held if memory[name] is not held[name]}
        memory.update({name: held[name].copy_(new) for name, new in stored.items()})
        return output

    def _attend_packed(self, now: PackedPass, layer: LayerInputs, query: Tensor) -> Tensor:
        kept, query = self.state.fused[layer.site], now.by_token(query)
        if self.schedule.lets_history_wait:
            kept.other["queries"].index_put_(now.waiting_places, query)
        renewals = self.schedule.renewals
        return now.for_model(fused.attend(now, layer, kept, renewals, None, now.by_row(query)))

    def _weighs(self, now: Pass) -> bool:
        """Whether a pass that catches up needs the weights even of a layer that stays fused."""
        return self._keeps_history or now.refresh or (isinstance(now, PromptPass) and self._reports)

    def _keep_bias(self, now: Pass, newest: NewestToken, bias: Bias) -> None:
        layer = newest.layer
        if not self.method.steers_layer(self.sites[layer.site].layer):
            return
        kept, capacity = self.state.fused[layer.site], self._capacity_of(layer)
        fused.keep_bias(now, layer, kept, bias, newest.query, capacity, self.state.where_active)

    def renew_together(self, now: Pass) -> None:
        """After a pass that refreshes late, renew the biases of many layers at once."""
        for group in alike(now.notes.renewed_late):
            whole, site = stacked(group), self.sites[group[0].layer.site]
            with torch.autocast(whole.query.device.type, enabled=False):
                bias = self.method.attention_bias(weigh(now, site, whole, _no_memory, {})[1])
            rows = len(group[0].query)
            for place, newest in enumerate(group):
                own = itemgetter(slice(place * rows, (place + 1) * rows))
                self._keep_bias(now, newest, Bias(own(bias.logits), map_tensors(own, bias.extra)))
                for held, summed in zip(newest.history or (), whole.history or (), strict=True):
                    if held is not None and summed is not None:
                        held.copy_(own(summed))
        self.schedule.renewals += now.late

    def _mix(self, layer: LayerInputs, attention: Attention) -> Mix:
        if self._attends[layer.site]:
            return self.method.attend(attention)
        if Need.BIAS in self._needs and self.method.steers_layer(attention.layer):
            return mix_with_bias(attention, self.method.attention_bias)
        return Mix(attention.weights)

    def _read(self, layer: LayerInputs, weights: Tensor, mix: Mix) -> Tensor:
        mix = Mix(*mix)
        mixed = mix.weights, mix.contrast_weights
        rows = [
            plain if steered is None else self.state.where_active(steered, plain)
            for plain, steered in zip(weights.unbind(3), mixed, strict=False)
        ]
        read = torch.stack(rows, 3).flatten(2, 3).to(layer.value.dtype) @ layer.value
        output: Tensor = read.unflatten(2, (-1, self.queries))
        if mix.extra is not None:
            output[:, :, :, 0].add_(self.state.where_active(mix.extra, 0))
        return output
