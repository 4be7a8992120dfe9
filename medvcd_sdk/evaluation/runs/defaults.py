"""The defaults that a run began under. It keeps them, so that the same command resumes it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from medvcd_sdk.evaluation.runs.upgrading import upgraded
from medvcd_sdk.evaluation.runs.writing import as_recorded
from medvcd_sdk.plugin.method import Method
from medvcd_sdk.plugin.registry import make_method, read_settings, registry


def settings_of(method: Method) -> dict[str, Any]:
    """Every setting of a method, defaults included."""
    return {each.name: getattr(method, each.name) for each in dataclasses.fields(method)}


def defaults_of(kind: Any) -> dict[str, Any]:
    """The present defaults of a method, or of its class."""
    return {
        each.name: each.default
        for each in dataclasses.fields(kind)
        if each.default is not dataclasses.MISSING
    }


@dataclass(frozen=True)
class RecordedMethods:
    """What a run has recorded of its methods. A new run has nothing."""

    arms: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The settings of each, by its label."""
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By the method's name."""

    @classmethod
    def of(cls, manifest: dict[str, Any]) -> Self:
        """From a manifest of any format."""
        manifest = upgraded(manifest)
        return cls(manifest["settings"].get("methods", {}), manifest.get("defaults", {}))

    def kept_defaults(self, spec: Any) -> dict[str, Any]:
        """The run's defaults for this method, where they are not the present ones."""
        kind = registry().methods.get(spec) if isinstance(spec, str) else spec
        if not (recorded := self.defaults.get(getattr(kind, "name", ""))):
            return {}
        now = as_recorded(defaults_of(kind))
        return {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in recorded.items()
            if now.get(name, value) != value
        }

    def method(self, spec: Any, options: Mapping[str, Any]) -> Method:
        """As `make_method` gives it, with the run's defaults for what is not named."""
        if isinstance(spec, Method):
            return make_method(spec, **self._left_to_default(spec))
        tuned = read_settings(spec)
        spec, options = tuned.get("method", spec), {**tuned.get("options", {}), **options}
        return make_method(spec, **self.kept_defaults(spec) | options)

    def _left_to_default(self, method: Method) -> dict[str, Any]:
        """An instance does not tell which settings were named, so the run's nearest arm does."""
        kept, now = self.kept_defaults(method), defaults_of(method)
        own = as_recorded(settings_of(method))
        open_to = {name: kept[name] for name in kept if getattr(method, name) == now[name]}
        found = []
        for arm in self.arms.values():
            moved = {
                name: open_to[name] for name in open_to if arm["options"].get(name) != own[name]
            }
            if (arm["method"], arm["options"]) == (method.name, own | as_recorded(moved)):
                found.append(moved)
        return min(found, key=len, default={})
