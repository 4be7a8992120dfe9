"""How names and values are written for people, and for file names."""

import re
from collections.abc import Iterable

from medvcd_sdk.evaluation.metrics.metric import Figure
from medvcd_sdk.evaluation.metrics.statistics import Estimate

NO_VALUE = "n/a"


def number(about: Figure, value: float | None, sign: str = "") -> str:
    """Per cent to one place, or two places on the figure's own scale. `sign` may be "+"."""
    if value is None:
        return NO_VALUE
    return f"{100 * value:{sign}z.1f}" if about.percent else f"{value:{sign}z.2f}"


def interval(about: Figure, estimate: Estimate, sign: str = "") -> str:
    """As "[59.6, 98.2]", or blank if there is none."""
    if estimate.low is None:
        return ""
    return f"[{number(about, estimate.low, sign)}, {number(about, estimate.high, sign)}]"


def with_interval(about: Figure, estimate: Estimate | None, sign: str = "", unit: str = "") -> str:
    """As "90.0 [59.6, 98.2]". `unit` follows the value if that is in per cent."""
    if estimate is None:
        return NO_VALUE
    value = number(about, estimate.value, sign) + unit * about.percent
    return f"{value} {interval(about, estimate, sign)}".strip()


def units(abouts: Iterable[Figure]) -> str:
    """Says which of these figures are not in per cent."""
    others = dict.fromkeys(about.label for about in abouts if not about.percent)
    return f"Per cent, except {', '.join(others)}" if others else "Per cent"


def one_line(text: str) -> str:
    """The text without line breaks or control characters."""
    return " ".join("".join(mark if mark.isprintable() else " " for mark in text).split())


def by_value(name: str) -> list[float | str]:
    """A key that sorts the numbers in names by their values: 2 before 16."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", name)
    return [float(part) if at % 2 else part for at, part in enumerate(parts)]


def slugs(names: Iterable[str]) -> list[str]:
    """For each name, a different one that is safe in a file's name, a link and a LaTeX label."""
    found: list[str] = []
    for name in names:
        slug = stem = "-".join(re.findall(r"[a-z0-9]+", name.lower()))[:60] or "results"
        uses = 1
        while slug in found:
            uses += 1
            slug = f"{stem}-{uses}"
        found.append(slug)
    return found
