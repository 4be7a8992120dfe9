"""What a call's attention keeps from step to step, and how that follows its rows and keys."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from medvcd_sdk.engine import fused
from medvcd_sdk.engine.memory import Memory, resize, take_rows
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import ContrastRow

_CARRIED = "carried "


def spare_room(device: torch.device) -> int:
    """Room for keys grows in multiples of this. A compiled step attends over the empty ones too."""
    return 64 if device.type == "cpu" else 256


class AttentionState:
    """`visual` and `real` are (batch, keys) bool. `active` rows are steered; None means all."""

    def __init__(
        self,
        adapter: Adapter,
        contrast_row: ContrastRow | None,
        visual: Tensor | None,
        real: Tensor,
        active: Tensor | None,
        history: Sequence[Memory] | None,
    ) -> None:
        self._sites, self._contrast_row = adapter.sites, contrast_row
        self.capacity = real.shape[1]
        self.shared = Memory(other={} if active is None else {"active": active})
        """`real`, `visual` and `hidden` keys, and `active` rows unless all are."""
        self.layers = [Memory() for _ in self._sites]
        """What the method and the history keep for each site."""
        self.fused = [Memory() for _ in self._sites]
        """Each site's bias as its fused kernel takes it, and its waiting queries."""
        if history:
            self.layers = resize(history, self.capacity - history[0].per_key["received"].shape[-1])
        if visual is not None and adapter.image_in_cross_attention:
            self.shared.other["visual_runs"] = visual
        elif visual is not None:
            self.mark_visual(self.shared.per_key, visual)
            self.shared.per_key["real"] = real

    @property
    def memories(self) -> list[Memory]:
        """All that follows the rows."""
        return [self.shared, *self.layers, *self.fused]

    @property
    def extra_keys(self) -> int:
        """The most keys that a site's bias adds to its own."""
        return max(map(fused.extra_keys, self.fused), default=0)

    def carry(self, tensors: Mapping[str, Tensor]) -> None:
        """Keep these batch-first tensors for someone else, and have them follow their rows."""
        self.shared.other.update({_CARRIED + name: tensor for name, tensor in tensors.items()})

    def carried(self) -> dict[str, Tensor]:
        """What `carry` was given, as the rows now stand."""
        held = self.shared.other.items()
        return {name[len(_CARRIED) :]: t for name, t in held if name.startswith(_CARRIED)}

    def seen_by_contrast(self) -> Tensor:
        """The prompt's tokens that the contrast row may see: (batch, keys), bool."""
        return self.shared.per_key["real"] & ~self.shared.per_key["hidden"]

    def reserve(self, capacity: int) -> None:
        """Have room for this many keys."""
        change, self.capacity = capacity - self.capacity, capacity
        (self.shared,) = resize([self.shared], change)
        self.layers, self.fused = (
            self._resized(each, change) for each in (self.layers, self.fused)
        )

    def reorder(self, rows: Tensor) -> None:
        """Hold these rows."""
        self.shared, *rest = take_rows(self.memories, rows)
        self.layers, self.fused = rest[: len(self._sites)], rest[len(self._sites) :]

    def add_unsteered_rows(self, rows: int, padding: int, device: torch.device) -> None:
        """Follow the steered rows with as many that attend plainly, after `padding` new keys."""
        self.reorder(torch.arange(rows, device=device).repeat(2))
        steered = torch.arange(2 * rows, device=device) < rows
        self.shared.other["active"] = steered & self.shared.other.get("active", True)
        for memory in self.fused:
            fused.add_unsteered_rows(memory, rows, padding)
        (self.shared,) = resize([self.shared], 0, padding)
        self.layers = self._resized(self.layers, 0, padding)
        self.capacity += padding

    def _resized(self, memories: list[Memory], change: int, front: int = 0) -> list[Memory]:
        pairs = list(zip(self._sites, memories, strict=True))
        resized = iter(resize([memory for site, memory in pairs if not site.cross], change, front))
        return [memory if site.cross else next(resized) for site, memory in pairs]

    def mark_visual(self, store: dict[str, Tensor], visual: Tensor) -> None:
        """Note the visual keys in `store`, and those that are hidden from the contrast row."""
        store["visual"] = visual
        if self._contrast_row:
            store["hidden"] = self._contrast_row.hide(visual)

    def where_active(self, steered: Tensor, plain: Tensor | float) -> Tensor:
        """`steered` in the rows that the method steers, and `plain` in the others."""
        if (active := self.shared.other.get("active")) is None:
            return steered
        return steered.where(active.to(steered.device).view(-1, *[1] * (steered.ndim - 1)), plain)
