"""The built-in adapters and checkpoint loaders, registered as any plugin's are."""

from collections.abc import Callable

from medvcd_adapters.native import CrossAttentionAdapter, TokenIdAdapter
from medvcd_adapters.native_checkpoints import NativeLoader
from medvcd_sdk import Adapter, hookimpl
from medvcd_sdk.plugin.loader import Loader


@hookimpl
def medvcd_register_adapters(register: Callable[[type[Adapter]], None]) -> None:
    for adapter in (TokenIdAdapter, CrossAttentionAdapter):
        register(adapter)


@hookimpl
def medvcd_register_loaders(register: Callable[[type[Loader]], None]) -> None:
    for loader in (NativeLoader,):
        register(loader)
