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
from medvcd_sdk.explain.views import View, views_of_all
from medvcd_sdk.plugin.adapter import Inputs
from medvcd_sdk.plugin.dual import DualAdapter
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.plugin.registry import MethodSpec
from medvcd_sdk.vlm.answer import Question
from medvcd_sdk.vlm.model import VLM
from medvcd_sdk.vlm.pictures import images_in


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
    images: Sequence[Image]
    """As they went into the processor."""
    views: Sequence[View]
    """As they came out. Empty if that cannot be shown as a picture."""
    no_map: str | None
    """Why the views have no `tokens`, if they have none."""

    @property
    def image(self) -> Image:
        """The first of the images."""
        return self.images[0]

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
    template: str | None = None,
    allow_blank: bool = False,
    on_stage: Callable[[str], None] = lambda stage: None,
    **settings: Any,
) -> Explanation:
    """Answer plainly and under `method`, by default the one given to `load`, and gather evidence.

    `image` may be a list. Other settings are as in `ask`. `on_stage` is told what is about to be
    done.
    """
    adapter = vlm.wrapped.adapter
    if isinstance(adapter, DualAdapter):
        raise UnsupportedError(
            "A dual encoder writes no tokens to explain. Use `ask` with choices."
        )
    if not images_in(image):
        raise InputError("`explain` needs at least one image.")
    if settings.keys() & {"threshold", "choices"}:
        raise OptionError("`explain` shows a free reply, and takes no `threshold` or `choices`.")
    replier, tuned = vlm.replier(method), vlm.tuned(method)
    chosen, settings = replier.wrapped.method, {**tuned.generate, **settings}
    row = None
    if Need.CONTRAST_ROW in chosen.needs:
        # A row that stops early misses the words too, so every token would seem to need the image.
        row = replace(chosen.contrast_row(), stop_layer=None)
    template = template or tuned.prompts["open"]
    asked = Question(image, question, template=template, allow_blank=allow_blank)
    (turns,) = vlm.text.conversations([asked], replier.check_room)
    pictures = turns[0].images

    def encode(*shown: Image) -> Inputs:
        return vlm.text.encode([[replace(turns[0], images=shown)]])

    def evidence(spec: MethodSpec, name: str) -> Evidence:
        on_stage(f"Answering: {name}")
        answer = vlm.ask(
            pictures,
            question,
            method=spec,
            threshold=0,
            template=template,
            allow_blank=True,
            **settings,
        )
        on_stage(f"Recording attention: {name}")
        return record(vlm.replier(spec), turns, visual, answer, row)

    visual = adapter.visual_tokens(encode(*pictures))[0]
    plain, steered = evidence("plain", "plain"), evidence(chosen, chosen.name)
    on_stage("Mapping tokens to pixels")
    views, no_map = views_of_all(adapter, pictures, encode)
    model = Path(getattr(vlm.model, "name_or_path", "")).name or type(vlm.model).__name__
    return Explanation(question, model, repr(chosen), plain, steered, pictures, views, no_map)
