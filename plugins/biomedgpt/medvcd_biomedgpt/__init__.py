"""BiomedGPT for medvcd-sdk."""

from collections.abc import Callable

from medvcd_biomedgpt.adapter import BiomedGPTAdapter
from medvcd_biomedgpt.loader import BiomedGPTLoader
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.hookspecs import hookimpl
from medvcd_sdk.plugin.loader import Loader


@hookimpl
def medvcd_register_adapters(register: Callable[[type[Adapter]], None]) -> None:
    """Offer this package's adapters to `wrap`."""
    register(BiomedGPTAdapter)


@hookimpl
def medvcd_register_loaders(register: Callable[[type[Loader]], None]) -> None:
    """Offer this package's loaders to `load`."""
    register(BiomedGPTLoader)
