"""The conformance check on a tiny model of each type in transformers, and its support table."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from textwrap import shorten

import transformers

from medvcd_sdk.engine.wrapped import wrap
from medvcd_sdk.errors import OptionError, UnsupportedError
from medvcd_sdk.testing.adapters import check_adapter
from medvcd_sdk.testing.catalogue import build
from medvcd_sdk.testing.catalogue.prompts import one_image_prompt
from medvcd_sdk.testing.catalogue.recipes import RECIPES
from medvcd_sdk.testing.probes import BareModelFault

_REAL_WEIGHTS = {"idefics3": "SmolVLM"}
_START, _END = "<!-- sweep -->", "<!-- /sweep -->"


class SweepOutcome(StrEnum):
    """How a model type fares in the sweep."""

    PASSES = "passes"
    REFUSED = "refused"
    BARE_MODEL_FAILS = "bare model fails"
    NOT_BUILDABLE = "not buildable"
    FAILS = "fails"


@dataclass(frozen=True)
class SweepResult:
    """One model type's outcome, and the reason for it."""

    model_type: str
    outcome: SweepOutcome
    detail: str
    """The adapter's name, or the reason."""


def check_type(model_type: str) -> SweepResult:
    """Build a tiny random model of this type, and run the adapter's conformance check on it."""
    recipe, failure = RECIPES[model_type], SweepOutcome.NOT_BUILDABLE
    try:
        model = build(model_type)
        try:
            adapter = wrap(model).adapter
        except UnsupportedError as refusal:
            # The cause stands between the model's name and the remedy.
            cause = str(refusal).split(": ", 1)[-1].split(". ")[0].removesuffix(".")
            return SweepResult(model_type, SweepOutcome.REFUSED, cause)
        inputs = one_image_prompt(model, recipe)
        failure = SweepOutcome.FAILS
        check_adapter(model, inputs, packed=recipe.packed)
    except BareModelFault as fault:
        return SweepResult(model_type, SweepOutcome.BARE_MODEL_FAILS, str(fault))
    except Exception as error:
        return SweepResult(model_type, failure, shorten(f"{type(error).__name__}: {error}", 200))
    return SweepResult(model_type, SweepOutcome.PASSES, f"`{adapter.name}`")


def support_table(results: Sequence[SweepResult]) -> str:
    """The counts and a row for each type, in Markdown."""
    counts = Counter(result.outcome for result in results)
    lines = [
        f"transformers {transformers.__version__}, {len(results)} types.",
        "",
        "| Result | Types |",
        "|---|---|",
        *(f"| {outcome} | {counts[outcome]} |" for outcome in SweepOutcome),
        "",
        "| Type | Result | Adapter or reason | Ran on real weights |",
        "|---|---|---|---|",
    ]
    for result in results:
        real = _REAL_WEIGHTS.get(result.model_type)
        cells = [f"`{result.model_type}`", result.outcome, result.detail.replace("|", r"\|")]
        lines.append(f"| {' | '.join(cells)} | {f'yes, {real}' if real else 'no'} |")
    return "\n".join(lines)


def with_table(page: bytes, table: str) -> bytes:
    """`page` with `table` in place of what stands between its two markers."""
    block = f"{_START}\n{table}\n{_END}".encode()
    edited, found = re.subn(f"(?s){_START}.*?{_END}".encode(), lambda _: block, page)
    if found != 1:
        raise OptionError(f"The page needs one `{_START}` and one `{_END}` around the table.")
    return edited
