"""Loads plugins and keeps what they register. It imports no torch, so scoring can use it."""

import difflib
import warnings
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import EntryPoint
from typing import Any

import pluggy

from medvcd_sdk.errors import OptionError, PluginWarning
from medvcd_sdk.plugin import hookspecs

OWN = "medvcd-sdk"


class Plugins:
    """What the plugins registered. A broken or clashing one is named, and the rest still load.

    `kinds` gives the base class for each hook: "methods" stands for `medvcd_register_methods`,
    and for the attribute `methods`, which holds the classes by name.
    """

    def __init__(self, kinds: Mapping[str, type]) -> None:
        self.owners: dict[type, str] = {}
        self.problems: list[str] = []
        self._kinds = kinds

    def load_entries(self, entries: Iterable[EntryPoint]) -> None:
        """Loads installed plugins. Ours go first, so that none can displace a built-in."""
        for entry in sorted(entries, key=lambda e: (_owner(e) != OWN, _owner(e), e.name)):
            self.load(_owner(entry), entry.load)

    def load(self, owner: str, module: Callable[[], object]) -> None:
        """Imports one plugin by calling `module`, and takes all of its classes or none."""
        try:
            self._add(owner, module())
        except (Exception, SystemExit) as error:
            self._report(f"Plugin {owner!r} is broken and was skipped: {error!r}.")

    def _add(self, owner: str, plugin: object) -> None:
        # A manager each, so that a failure has one suspect and entry-point names cannot clash.
        manager = pluggy.PluginManager(hookspecs.PROJECT)
        manager.add_hookspecs(hookspecs)
        manager.register(plugin, name=owner)
        manager.check_pending()
        if not manager.get_hookcallers(plugin):
            raise TypeError("it has no function marked with @medvcd_sdk.hookimpl")
        hooks = {kind: getattr(manager.hook, f"medvcd_register_{kind}") for kind in self._kinds}
        if not any(hook.get_hookimpls() for hook in hooks.values()):
            raise TypeError(
                f"datasets and metrics go in the entry-point group {hookspecs.EVALUATION!r}, "
                f"and all else in {hookspecs.PROJECT!r}"
            )
        found: list[tuple[dict[str, Any], Any]] = []
        for kind, base in self._kinds.items():
            classes: list[Any] = []
            hooks[kind](register=classes.append)
            for cls in classes:
                self._check(cls, base)
                found.append((getattr(self, kind), cls))
        for table, cls in found:
            if table.setdefault(cls.name, cls) is cls:
                self.owners[cls] = owner
            else:
                first = self.owners[table[cls.name]]
                self._report(
                    f"{first!r} and {owner!r} both register {cls.name!r}; the first is used. "
                    "Uninstall one, or give its class another `name`."
                )

    def _check(self, cls: Any, base: type) -> None:
        if not (isinstance(cls, type) and issubclass(cls, base) and hasattr(cls, "name")):
            raise TypeError(f"{cls!r} is not a subclass of {base.__name__} with a name")
        if missing := sorted(getattr(cls, "__abstractmethods__", ())):
            raise TypeError(f"{cls.__name__} does not define {', '.join(missing)}")

    def _report(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)
            warnings.warn(problem, PluginWarning, stacklevel=2)


def _owner(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.name


def unknown(what: str, name: object, known: Iterable[str]) -> OptionError:
    """The error for a name that is not among `known`."""
    names = sorted(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return OptionError(f"Unknown {what} {name!r}.{hint} Known: {', '.join(names) or 'none'}.")
