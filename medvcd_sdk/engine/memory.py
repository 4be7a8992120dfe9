"""Tensors that a call keeps beside the cache, and that follow their rows and keys."""

from dataclasses import dataclass, field

from torch import Tensor
from torch.nn.functional import pad


@dataclass
class Memory:
    per_key: dict[str, Tensor] = field(default_factory=dict)
    """(batch, ..., capacity), zero for the keys yet to come."""
    other: dict[str, Tensor] = field(default_factory=dict)
    """(batch, ...)."""

    def take(self, rows: Tensor) -> "Memory":
        """A copy that has these rows."""

        def take(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: t.index_select(0, rows.to(t.device)) for name, t in tensors.items()}

        return Memory(take(self.per_key), take(self.other))

    def resized(self, capacity: int) -> "Memory":
        """A copy with room for this many keys."""
        per_key = {name: pad(t, (0, capacity - t.shape[-1])) for name, t in self.per_key.items()}
        return Memory(per_key, dict(self.other))
