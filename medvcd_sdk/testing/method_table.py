"""Which methods apply to which models, found by running `check_method` on every pair."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from medvcd_sdk.engine.wrapped import wrap
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.method import Method
from medvcd_sdk.testing.methods import check_method

NamedModel = tuple[str, nn.Module, Mapping[str, Any]]
"""A row's name, its model, and `generate`'s arguments for one prompt with an image."""


def refusal(method: Method, model: nn.Module) -> str | None:
    """Why `wrap` refuses the pair, or None if it does not."""
    try:
        wrap(model, method)
    except UnsupportedError as error:
        return str(error).partition("cannot supply: ")[2] or str(error)
    return None


def method_table(methods: Sequence[Method], models: Iterable[NamedModel]) -> str:
    """Markdown, with the reasons for refusals as notes. A pair that fails its check raises."""
    rows = [["Model", *(f"`{method.name}`" for method in methods)], ["---"] * (len(methods) + 1)]
    notes: dict[str, int] = {}
    for name, model, inputs in models:
        rows.append([name])
        for method in methods:
            if reason := refusal(method, model):
                rows[-1].append(f"no ({notes.setdefault(reason, len(notes) + 1)})")
            else:
                check_method(method, model, inputs)
                rows[-1].append("yes")
    lines = [f"| {' | '.join(row)} |" for row in rows]
    reasons = [f"{number}. {note[0].upper()}{note[1:]}" for note, number in notes.items()]
    return "\n".join([*lines, "", *reasons])
