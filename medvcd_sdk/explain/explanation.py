"""`explain`, and what it returns."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL.Image import Image

from medvcd_sdk.errors import InputError, OptionError, UnsupportedError
from medvcd_sdk.explain.destination import write_page
from medvcd_sdk.explain.page import render
from medvcd_sdk.explain.recording import Evidence, record
from medvcd_sdk.explain.views import View, views_of
from medvcd_sdk.plugin.adapter import Inputs
from medvcd_sdk.plugin.dual import DualAdapter
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.plugin.registry import MethodSpec
from medvcd_sdk.vlm.answer import Question
from medvcd_sdk.vlm.model import VLM
from medvcd_sdk.vlm.text import images_in


@dataclass(frozen=True, repr=False)
class Explanation:
    """Two answers to one question, with their evidence. Its `repr` shows no patient data."""

    question: str
    model: str
    method: str
    """The method's settings."""
    plain: Evidence
    steered: Evidence
    """The answer under the method."""
    image: Image
    """As it went into the processor."""
    views: Sequence[View]
    """As it came out. Empty if that cannot be shown as a picture."""
    no_map: str | None
    """Why the views have no `tokens`, if they have none."""

    def html(self) -> str:
        """One page that loads nothing."""
        return render(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page. It replaces an earlier such page, and no other file."""
        return write_page(path, self.html())


def explain(
    vlm: VLM,
    image: Any,
    question: str,
    *,
    method: MethodSpec | None = None,
    on_stage: Callable[[str], None] = lambda stage: None,
    **settings: Any,
) -> Explanation:
    """Answer plainly and under `method`, by default the one given to `load`, and gather evidence.

    Other settings go to `generate`, as in `ask`. `on_stage` is told what is about to be done.
    """
    adapter = vlm.wrapped.adapter
    if isinstance(adapter, DualAdapter):
        raise UnsupportedError(
            "A dual encoder writes no tokens to explain. Use `ask` with choices."
        )
    if len(images_in(image)) != 1:
        raise InputError("`explain` takes exactly one image.")
    if settings.keys() & {"threshold", "choices"}:
        raise OptionError("`explain` shows a free reply, and takes no `threshold` or `choices`.")
    chosen = vlm.replier(method).wrapped.method
    row = None
    if Need.CONTRAST_ROW in chosen.needs:
        # A row that stops early misses the words too, so every token would seem to need the image.
        row = replace(chosen.contrast_row(), stop_layer=None)
    (turns,) = vlm.text.conversations([Question(image, question)])
    (picture,) = turns[0].images

    def encode(shown: Image) -> Inputs:
        return vlm.text.encode([[replace(turns[0], images=[shown])]])

    def evidence(spec: MethodSpec, name: str) -> Evidence:
        on_stage(f"Answering: {name}")
        (answer,) = vlm.ask_batch([(picture, question)], method=spec, threshold=0, **settings)
        on_stage(f"Recording attention: {name}")
        return record(vlm.replier(spec), turns, visual, answer, row)

    visual = adapter.visual_tokens(encode(picture))[0]
    plain, steered = evidence("plain", "plain"), evidence(chosen, chosen.name)
    on_stage("Mapping tokens to pixels")
    views, no_map = views_of(adapter, picture, encode)
    model = Path(getattr(vlm.model, "name_or_path", "")).name or type(vlm.model).__name__
    return Explanation(question, model, repr(chosen), plain, steered, picture, views, no_map)
