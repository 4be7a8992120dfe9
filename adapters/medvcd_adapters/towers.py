"""Where a transformers model keeps its pixels and its vision tower."""

from medvcd_sdk.plugin.adapter import Adapter


class TowerAdapter(Adapter):
    """The part of the native adapters that faces the vision tower."""
