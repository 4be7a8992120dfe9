"""Med-VCD for any vision-language model: `medvcd_sdk.wrap(model)`."""

import lazy_loader

# The names are in __init__.pyi. Each is imported on first use,
# so that `medvcd --help` and `medvcd score` never pay for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
