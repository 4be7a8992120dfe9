"""The built-in methods, registered as any plugin's are."""

from collections.abc import Callable

from medvcd_sdk.methods.medvcd import MedVCD, MedVCDPaper
from medvcd_sdk.methods.plain import Plain
from medvcd_sdk.plugin.hookspecs import hookimpl
from medvcd_sdk.plugin.method import Method


@hookimpl
def medvcd_register_methods(register: Callable[[type[Method]], None]) -> None:
    for method in (Plain, MedVCD, MedVCDPaper):
        register(method)
