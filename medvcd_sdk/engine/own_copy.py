"""A call's own copy of the model, and the way through transformers' `generate` to its prompt."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from medvcd_sdk.engine import resume
from medvcd_sdk.engine.forward import Prefilled
from medvcd_sdk.engine.plan import Plan, Runtime
from medvcd_sdk.engine.prefill import prefill
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.hf.copying import WeightSharingCopy, core_of
from medvcd_sdk.hf.encodings import EncodingCache
from medvcd_sdk.hf.loop import PreparedCall, generate_through
from medvcd_sdk.plugin.adapter import Adapter

Located = TypeVar("Located", bound=Adapter)


def adapter_for(copied: WeightSharingCopy, adapter: Located) -> Located:
    """`adapter`, pointed at a copy of its model."""
    located = copy(adapter)
    for name in list(vars(located)):
        if isinstance(getattr(type(located), name, None), cached_property):
            del vars(located)[name]
    located.model = core_of(copied.model)
    return located


class OwnCopy(NamedTuple):
    """A copy of the model that serves one prompt, and its adapter."""

    copied: WeightSharingCopy
    adapter: Adapter

    def generate(
        self,
        plan: Plan,
        studied: Mapping[str, Tensor],
        then: Callable[[PreparedCall, Prefilled], Any],
    ) -> Any:
        """The model's `generate`, in which `then` does all that follows the prompt."""
        entered = []

        def run(call: PreparedCall) -> Any:
            entered.append(True)
            return then(call, prefill(plan, self.adapter, self.copied, call, studied))

        if plan.resumed:
            resume.rewind(self.adapter, plan.given_cache, plan.resumed)
        with plan.speed.tuned(self.adapter):
            once = not plan.bit_exact
            output = generate_through(self.copied.model, plan.arguments(), run, read_once=once)
        if not entered:
            raise UnsupportedError(
                f"{type(self.adapter.model).__name__} decodes in a loop of its own, where "
                f"{plan.method.name} cannot apply."
            )
        return output


@dataclass(frozen=True)
class Setup:
    """What every call of one wrapper needs beside its arguments."""

    model: Any
    adapter: Adapter
    encodings: EncodingCache | None
    speed: Runtime | None
    """None skips every optimisation, so that plain logits equal the unwrapped model's."""

    @contextmanager
    def own_copy(self) -> Iterator[OwnCopy]:
        """A copy of the model to hook, for the length of the block."""
        with WeightSharingCopy(self.model) as copied:
            adapter = adapter_for(copied, self.adapter)
            if self.encodings is not None:
                self.encodings.install(adapter.model)
            yield OwnCopy(copied, adapter)
