"""Optional speed. Without this package everything works but `compile=True`, only slower."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from transformers import DynamicCache, DynamicLayer

from medvcd_sdk.engine.plan import NoSpeedUps
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.speed.compiler import Compiler
from medvcd_sdk.speed.growing import GrowingSteps
from medvcd_sdk.speed.layers import quicken_layers, without_cudnn_attention
from medvcd_sdk.speed.static import StaticSteps

__all__ = ["Compiler", "SpeedUps"]


class SpeedUps(NoSpeedUps):
    """Quicker forms of some layers, a cache that grows in place and, with a compiler, its steps."""

    def __init__(self, compiler: Compiler | None) -> None:
        self.compiles = compiler is not None
        self.steps = partial(StaticSteps, compiler) if compiler else GrowingSteps

    def wants_attention(self, adapter: Adapter) -> bool:
        """In 16 bits on a CPU, the engine's fused call takes a fifth of the time of the model's."""
        model = adapter.model
        return (
            (model.device.type, model.dtype.itemsize) == ("cpu", 2)
            and not (adapter.lacks(Need.ATTENTION) or adapter.image_in_cross_attention)
            and all(type(each) is DynamicLayer for each in DynamicCache(config=model.config).layers)
        )

    @contextmanager
    def tuned(self, adapter: Adapter) -> Iterator[None]:
        """Replace the layers of the call's copy of the model."""
        quicken_layers(adapter.model)
        with without_cudnn_attention(adapter.model.device):
            yield
