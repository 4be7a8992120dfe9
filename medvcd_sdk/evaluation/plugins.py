"""The dataset formats and metrics: ours, installed ones, and single files. It imports no torch."""

import os
import runpy
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from medvcd_sdk.evaluation.datasets.format import DatasetFormat
from medvcd_sdk.evaluation.metrics.metric import Figure, Metric
from medvcd_sdk.plugin.discovery import OWN, Plugins
from medvcd_sdk.plugin.hookspecs import EVALUATION

FILES_VARIABLE = "MEDVCD_EVALUATION_PLUGINS"
_BUILT_IN = ("medvcd_sdk.evaluation.metrics.general", "medvcd_sdk.evaluation.benchmarks")


class EvaluationPlugins(Plugins):
    """The dataset formats and metrics that plugins register, by name."""

    def __init__(self) -> None:
        super().__init__({"datasets": DatasetFormat, "metrics": Metric})
        self.datasets: dict[str, type[DatasetFormat]] = {}
        self.metrics: dict[str, type[Metric]] = {}
        for module in _BUILT_IN:
            self._add(OWN, import_module(module))
        self.load_entries(entry_points(group=EVALUATION))
        for file in filter(None, os.environ.get(FILES_VARIABLE, "").split(os.pathsep)):
            self.load(file, partial(_run, file))

    def _check(self, cls: Any, base: type) -> None:
        super()._check(cls, base)
        if base is Metric:
            for other in self.metrics.values():
                if other.name != cls.name and (taken := other.figures.keys() & cls.figures):
                    raise TypeError(f"{other.name!r} already has a figure {min(taken)!r}")


def _run(file: str) -> object:
    return SimpleNamespace(**runpy.run_path(str(Path(file).expanduser())))


@cache
def plugins() -> EvaluationPlugins:
    """Every dataset format and metric. They are loaded once."""
    return EvaluationPlugins()


def figures() -> dict[str, Figure]:
    """Every figure that a metric can give, by its name in the JSON, in the order for display."""
    return {
        name: replace(figure, section=metric.section, table=metric.title or metric.name)
        for metric in plugins().metrics.values()
        for name, figure in metric.figures.items()
    }
