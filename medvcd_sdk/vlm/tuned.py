"""What a file from `medvcd tune` asks of `ask`, beyond the method."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

from medvcd_sdk.errors import OptionError
from medvcd_sdk.plugin.registry import MethodSpec, read_settings
from medvcd_sdk.prompts import TEMPLATES, Kind, Template, template_of


def check_threshold(threshold: float | None) -> None:
    """Refuse a threshold that is no probability."""
    if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise OptionError(f"threshold={threshold!r} is outside [0, 1]; for 80% pass 0.8.")


@dataclass(frozen=True)
class Tuned:
    """A threshold, with the prompts and the search under which it was chosen."""

    threshold: float | None = None
    prompts: Mapping[Kind, Template] = field(default_factory=TEMPLATES.copy)
    generate: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, spec: MethodSpec) -> Self | None:
        """What the file holds, or None if `spec` names no file."""
        if not (settings := read_settings(spec)):
            return None
        check_threshold(settings.get("threshold"))
        try:
            given = TEMPLATES | settings.get("run", {}).get("prompts", {})
            prompts = {kind: template_of(given, kind) for kind in TEMPLATES}
            return cls(settings.get("threshold"), prompts, {**settings.get("generate", {})})
        except (AttributeError, LookupError, TypeError):
            raise OptionError(
                f'In {spec}, "generate", "run" and its "prompts" must be JSON objects.'
            ) from None
