"""Checks a text's claims against its image: by a calibration, or by the model's own answers.

`verifier` checks anyone's text, and `answers` the model's own once it is written. The method in
`grounded` checks it while it is written, and is registered as any plugin's is.
"""

from collections.abc import Callable

from medvcd_sdk.checking.grounded import Grounded
from medvcd_sdk.plugin.hookspecs import hookimpl
from medvcd_sdk.plugin.method import Method


@hookimpl
def medvcd_register_methods(register: Callable[[type[Method]], None]) -> None:
    """Register `medvcd-grounded`."""
    register(Grounded)
