"""Experiments: datasets, runs, scores and reports. Importing this package never imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from medvcd_sdk.evaluation.datasets.format import DatasetFormat as DatasetFormat
    from medvcd_sdk.evaluation.datasets.format import Entry as Entry
    from medvcd_sdk.evaluation.datasets.reading import read_items as read_items
    from medvcd_sdk.evaluation.datasets.reading import read_reports as read_reports
    from medvcd_sdk.evaluation.metrics.metric import ClosedMetric as ClosedMetric
    from medvcd_sdk.evaluation.metrics.metric import Figure as Figure
    from medvcd_sdk.evaluation.metrics.metric import OpenMetric as OpenMetric
    from medvcd_sdk.evaluation.metrics.selection import Metrics as Metrics
    from medvcd_sdk.evaluation.runs.config import Experiment as Experiment
    from medvcd_sdk.evaluation.runs.folder import read_run as read_run
    from medvcd_sdk.evaluation.runs.starting import run_experiment as run_experiment
    from medvcd_sdk.evaluation.scoring import score as score
    from medvcd_sdk.evaluation.tuning import tune as tune

_HOMES = {
    "ClosedMetric": "metrics.metric",
    "DatasetFormat": "datasets.format",
    "Entry": "datasets.format",
    "Experiment": "runs.config",
    "Figure": "metrics.metric",
    "Metrics": "metrics.selection",
    "OpenMetric": "metrics.metric",
    "read_items": "datasets.reading",
    "read_reports": "datasets.reading",
    "read_run": "runs.folder",
    "run_experiment": "runs.starting",
    "score": "scoring",
    "tune": "tuning",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
