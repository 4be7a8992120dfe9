"""Experiments: datasets, runs, scores and reports. Importing this package never imports torch."""

import lazy_loader

# The names are in __init__.pyi. Each is imported on first use,
# so that each command loads only its own part.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
