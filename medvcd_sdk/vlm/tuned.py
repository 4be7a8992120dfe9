"""What a file from `medvcd tune` asks of `ask`, beyond the method."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

from medvcd_sdk.asking.answer import Answer
from medvcd_sdk.errors import OptionError
from medvcd_sdk.plugin.registry import MethodSpec, read_settings
from medvcd_sdk.prompts import TEMPLATES, Choices, Kind, Template, kind_of, template_of


class ShareThreshold(float):
    """A threshold that release 0.1.0 chose, when a choice's confidence was its share alone."""


def is_below(answer: Answer, threshold: float | None) -> bool:
    """Whether the answer is too unsure, on the scale on which the threshold was chosen."""
    if isinstance(threshold, ShareThreshold) and answer.choices:
        return max(answer.choices.values()) < threshold
    return answer.confidence < (threshold or 0)


def check_scale(threshold: float | None, asked: Iterable[Choices | None]) -> None:
    """Refuse a threshold that does not carry over to a generative model's answers to these."""
    if isinstance(threshold, ShareThreshold) and any(kind_of(each) == "choice" for each in asked):
        raise OptionError(
            "The tuned file's threshold is from release 0.1.0, which weighed options in another "
            "way. It holds for yes/no and open questions only. Run `medvcd tune` with a new --out, "
            'or set "threshold" to null in the file.'
        )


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
        check_threshold(threshold := settings.get("threshold"))
        if threshold and settings.get("threshold_on") == "share":
            threshold = ShareThreshold(threshold)
        try:
            given = TEMPLATES | settings.get("run", {}).get("prompts", {})
            prompts = {kind: template_of(given, kind) for kind in TEMPLATES}
            return cls(threshold, prompts, {**settings.get("generate", {})})
        except (AttributeError, LookupError, TypeError):
            raise OptionError(
                f'In {spec}, "generate", "run" and its "prompts" must be JSON objects.'
            ) from None
