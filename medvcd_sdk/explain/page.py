"""An explanation as one HTML page that loads nothing."""

import io
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from medvcd_sdk.asking.answer import Answer
from medvcd_sdk.claims import Claim
from medvcd_sdk.claims.listing import change_row
from medvcd_sdk.explain.comparing import are_few, differences, only_in
from medvcd_sdk.explain.figures import figures
from medvcd_sdk.explain.recording import Evidence, Floats
from medvcd_sdk.explain.views import View
from medvcd_sdk.pages.marking import MarkedText, Span, mark
from medvcd_sdk.pages.templates import base64, data_url, templates

_TITLES = {
    "plain": "Plain",
    "medvcd": "Med-VCD",
    "medvcd-grounded": "Med-VCD, grounded",
    "medvcd-paper": "Med-VCD, as in the paper",
}


class _Column(NamedTuple):
    title: str
    evidence: Evidence
    marked: MarkedText
    own: list[Claim]
    """What the other answer does not say."""
    data: Callable[[Claim], dict[str, Any]]


def render(
    plain: Evidence, steered: Evidence, views: Sequence[View], no_map: str | None, **fields: Any
) -> str:
    """The HTML for an Explanation's fields, with its style, script and pictures inside it."""
    both, texts = (plain, steered), (plain.answer.text, steered.answer.text)
    differing = differences(*texts)
    underlined = differing if all(map(are_few, differing, texts)) else ([], [])
    page = templates(__package__).get_template("page.html")
    return page.render(
        **fields,
        plain=plain,
        steered=steered,
        views=views,
        no_map=no_map,
        columns=list(map(_column, range(2), both, both[::-1], underlined)),
        alike=not any(differing),
        underlines=any(underlined),
        figures=figures(plain),
        png=_png,
        change_row=change_row,
        no_data=lambda claim: {},
        data={
            "grids": [view.tokens.tolist() for view in views if view.tokens is not None],
            "columns": [_signals(evidence, no_map is None) for evidence in both],
        },
    )


def _column(place: int, own: Evidence, other: Evidence, underlined: list[Span]) -> _Column:
    answer = own.answer
    return _Column(
        _TITLES.get(answer.method, answer.method),
        own,
        mark(answer.text, answer.claims, answer.vetoed, underlined),
        only_in(answer, other.answer),
        partial(_first_token, place, answer),
    )


def _first_token(place: int, answer: Answer, claim: Claim) -> dict[str, Any]:
    """Where the model wrote the claim's thing, unless a revision put it in."""
    written, words = "".join(answer.tokens), answer.text[claim.anchor : claim.span[1]]
    start = written.find(answer.text)
    at = start + claim.anchor if start >= 0 else written.find(words)
    if at < 0:
        return {}
    token = bisect_right(list(accumulate(map(len, answer.tokens))), at)
    return {"data-answer": place, "data-token": token}


def _signals(evidence: Evidence, mapped: bool) -> dict[str, Any]:
    """What the script shows of one answer."""
    answer, visual = evidence.answer, evidence.visual
    column: dict[str, Any] = {
        "probability": answer.probabilities,
        "dependence": answer.image_dependence,
    }
    if evidence.attention is not None and visual is not None:
        on_image = evidence.attention[:, visual]
        # Cross-attention that holds nothing else gives the image everything.
        column["share"] = None if visual.all() else on_image.sum(1).tolist()
        if mapped:
            peaks = on_image.max(1, keepdims=True).clip(1e-30)
            # The square root spends a byte's levels on the many weak cells.
            column |= {"peak": peaks[:, 0].tolist(), "heat": _pack(np.sqrt(on_image / peaks))}
    if evidence.kept is not None and visual is not None:
        kept = evidence.kept[:, visual]
        column |= {"keptShare": kept.mean(1).tolist(), "kept": _pack(kept) if mapped else None}
    return column


def _pack(shares: Floats) -> str:
    return base64(zlib.compress((shares * 255).round().astype(np.uint8).tobytes()))


def _png(image: Image.Image) -> str:
    file = io.BytesIO()
    Image.fromarray(np.asarray(image)).save(file, "PNG")  # Pixels, and no metadata.
    return data_url(file.getvalue(), "image/png")
