"""The hooks that a plugin implements. A plugin is a module in the `medvcd` entry-point group.

Datasets and metrics have the group `medvcd.evaluation`, so that scoring imports no model code.
"""

from collections.abc import Callable

import pluggy

PROJECT = "medvcd"
EVALUATION = "medvcd.evaluation"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def medvcd_register_adapters(register: Callable[[type], None]) -> None:
    """Call `register` with each Adapter class."""


@hookspec
def medvcd_register_loaders(register: Callable[[type], None]) -> None:
    """Call `register` with each Loader class."""


@hookspec
def medvcd_register_methods(register: Callable[[type], None]) -> None:
    """Call `register` with each Method class."""


@hookspec
def medvcd_register_witnesses(register: Callable[[type], None]) -> None:
    """Call `register` with each Witness class."""


@hookspec
def medvcd_register_datasets(register: Callable[[type], None]) -> None:
    """Call `register` with each DatasetFormat class."""


@hookspec
def medvcd_register_metrics(register: Callable[[type], None]) -> None:
    """Call `register` with each ClosedMetric and OpenMetric class."""
