"""The built-in adapters and checkpoint loaders, registered as any plugin's are."""

from collections.abc import Callable

from medvcd_adapters.authors_code import AuthorsCode
from medvcd_adapters.clip import (
    CLIPAdapter,
    CLIPLoader,
    OpenClipAdapter,
    OpenClipLoader,
    PubMedCLIPLoader,
)
from medvcd_adapters.internvl2 import InternVL2Loader
from medvcd_adapters.llava_med import LlavaMedLoader
from medvcd_adapters.med_flamingo import MedFlamingoAdapter, MedFlamingoLoader
from medvcd_adapters.native import (
    CrossAttentionAdapter,
    ImageEncoderAdapter,
    PositionMaskAdapter,
    TokenIdAdapter,
)
from medvcd_adapters.native_checkpoints import NativeLoader
from medvcd_adapters.qwen_vl import QwenVLLoader
from medvcd_sdk import Adapter, hookimpl
from medvcd_sdk.plugin.loader import Loader


@hookimpl
def medvcd_register_adapters(register: Callable[[type[Adapter]], None]) -> None:
    """Offer this package's adapters to `wrap`."""
    for adapter in (
        TokenIdAdapter,
        CrossAttentionAdapter,
        PositionMaskAdapter,
        ImageEncoderAdapter,
        AuthorsCode,
        MedFlamingoAdapter,
        CLIPAdapter,
        OpenClipAdapter,
    ):
        register(adapter)


@hookimpl
def medvcd_register_loaders(register: Callable[[type[Loader]], None]) -> None:
    """Offer this package's loaders to `load`."""
    for loader in (
        NativeLoader,
        LlavaMedLoader,
        MedFlamingoLoader,
        InternVL2Loader,
        QwenVLLoader,
        CLIPLoader,
        OpenClipLoader,
        PubMedCLIPLoader,
    ):
        register(loader)
