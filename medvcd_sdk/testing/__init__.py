"""Conformance checks for plugin authors. The built-in adapters and methods pass the same ones."""

from medvcd_sdk.testing.adapters import check_adapter
from medvcd_sdk.testing.methods import check_method

__all__ = ["check_adapter", "check_method"]
