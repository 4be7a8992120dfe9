"""An explanation as one HTML page that loads nothing."""

import hashlib
import io
import zlib
from base64 import b64encode
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, StrictUndefined
from PIL import Image

from medvcd_sdk.explain.figures import figures
from medvcd_sdk.explain.recording import Evidence, Floats

if TYPE_CHECKING:
    from medvcd_sdk.explain.explanation import Explanation

_TITLES = {"plain": "Plain", "medvcd": "Med-VCD", "medvcd-paper": "Med-VCD, as in the paper"}


def render(explanation: "Explanation") -> str:
    """The page's HTML, with its style, script and pictures inside it."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"base64": _base64, "png": _png}
    script, columns = _asset("page.js"), (explanation.plain, explanation.steered)
    mapped = explanation.no_map is None
    return environment.from_string(_asset("page.html")).render(
        **vars(explanation),
        columns=[(_TITLES.get(e.answer.method, e.answer.method), e.answer) for e in columns],
        figures=figures(explanation.plain),
        style=_asset("page.css"),
        script=script,
        script_hash=hashlib.sha256(script.encode()).digest(),
        data={
            "grids": [
                view.tokens.tolist() for view in explanation.views if view.tokens is not None
            ],
            "columns": [_column(evidence, mapped) for evidence in columns],
        },
    )


def _column(evidence: Evidence, mapped: bool) -> dict[str, Any]:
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
    return _base64(zlib.compress((shares * 255).round().astype(np.uint8).tobytes()))


def _png(image: Image.Image) -> str:
    file = io.BytesIO()
    Image.fromarray(np.asarray(image)).save(file, "PNG")  # Pixels, and no metadata.
    return f"data:image/png;base64,{_base64(file.getvalue())}"


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _asset(name: str) -> str:
    return files("medvcd_sdk.explain").joinpath(name).read_text("utf-8")
