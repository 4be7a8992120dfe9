"""`explain`, and what it returns."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL.Image import Image

from medvcd_sdk.asking.answer import Answer, Question
from medvcd_sdk.asking.pictures import images_in
from medvcd_sdk.asking.studies import slices_shown
from medvcd_sdk.errors import InputError, OptionError, UnsupportedError
from medvcd_sdk.explain.destination import write_page
from medvcd_sdk.explain.page import render
from medvcd_sdk.explain.recording import Evidence, measuring_row, record
from medvcd_sdk.explain.views import View, views_of_all
from medvcd_sdk.notebook import framed
from medvcd_sdk.plugin.adapter import Inputs
from medvcd_sdk.plugin.dual import DualAdapter
from medvcd_sdk.plugin.loader import Turn
from medvcd_sdk.plugin.registry import MethodSpec
from medvcd_sdk.vlm.model import VLM

_POSING = ("system", "template", "allow_blank", "slices", "series")


@dataclass(frozen=True, repr=False)
class Explanation:
    """Two answers to one question, with claims and evidence. Its `repr` shows no patient data."""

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
        return render(**vars(self))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page. It replaces an earlier such page, and no other file."""
        return write_page(path, self.html())

    def __repr__(self) -> str:
        counts = f"{len(self.plain.answer.tokens)} and {len(self.steered.answer.tokens)} tokens"
        return f"<Explanation: {self.model}, plain and {self.steered.answer.method}, {counts}>"

    def _repr_html_(self) -> str:
        return framed(self.html())


def explain(
    vlm: VLM,
    image: Any,
    question: str,
    *,
    method: MethodSpec | None = None,
    on_stage: Callable[[str], None] = lambda stage: None,
    **settings: Any,
) -> Explanation:
    """Answer plainly and under `method`, check each answer's claims, and record its attention.

    `method` is by default the one given to `load`. `image` may be a list or a study, and other
    settings are as in `ask`. `on_stage` is told what is about to be done.
    """
    adapter = vlm.wrapped.adapter
    if isinstance(adapter, DualAdapter):
        raise UnsupportedError(
            "A dual encoder writes no tokens to explain. Use `ask` with choices."
        )
    if not images_in(image):
        raise InputError("`explain` needs at least one image.")
    if settings.keys() & {"threshold", "choices", "messages"}:
        raise OptionError(
            "`explain` shows a free reply to one question, and takes no `threshold`, `choices` "
            "or `messages`."
        )
    posing = {name: settings.pop(name) for name in _POSING if name in settings}
    asked = Question(image, question, examples=settings.pop("examples", ()))
    asked = vlm.complete(asked, method=method, **posing)
    replier, settings = vlm.replier(method), {**vlm.tuned(method).generate, **settings}
    (turns,) = vlm.text.conversations([asked], replier.check_room)
    pictures, shown = turns[-1].images, slices_shown(images_in(asked.image))
    asked = replace(asked, image=pictures, allow_blank=True)  # A pipe can be read only once.
    visual = adapter.visual_tokens(vlm.text.encode([turns]))[0]
    chosen = vlm.method_for([image for turn in turns for image in turn.images], method)

    def evidence(spec: MethodSpec, name: str) -> Evidence:
        on_stage(f"Answering: {name}")
        (answer,) = vlm.ask_batch([asked], method=spec, threshold=0, on_error="raise", **settings)
        on_stage(f"Checking claims: {name}")
        answer, unchecked = _checked(vlm, pictures, replace(answer, shown=shown))
        on_stage(f"Recording attention: {name}")
        found = record(vlm.replier(spec), turns, visual, answer, measuring_row(chosen))
        return replace(found, unchecked=unchecked)

    def encode(*images: Image) -> Inputs:
        return vlm.text.encode([[Turn(images, turns[-1].question)]])

    steered, plain = evidence(chosen, chosen.name), evidence("plain", "plain")
    on_stage("Mapping tokens to pixels")
    views: list[View] = []
    no_map: str | None = "The examples' images are in the prompt too."
    if not any(turn.images for turn in turns[:-1]):
        views, no_map = views_of_all(adapter, pictures, encode)
    model = Path(getattr(vlm.model, "name_or_path", "")).name or type(vlm.model).__name__
    return Explanation(question, model, repr(chosen), plain, steered, pictures, views, no_map)


def _checked(vlm: VLM, pictures: Sequence[Image], answer: Answer) -> tuple[Answer, str | None]:
    """The answer with its claims, or without them and with the reason."""
    if answer.claims or not answer.text:
        return answer, None
    try:
        return replace(answer, claims=vlm.verify(pictures, answer.text, allow_blank=True)), None
    except (InputError, UnsupportedError) as error:
        return answer, str(error)
