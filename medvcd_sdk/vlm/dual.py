"""What `load` returns for a dual encoder."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from medvcd_sdk.asking.answer import Answer, Question
from medvcd_sdk.asking.pictures import Pictures, images_in
from medvcd_sdk.engine.wrapped import WrappedDual
from medvcd_sdk.errors import InputError, UnsupportedError
from medvcd_sdk.plugin.dual import NO_TEXT, DualPrompter
from medvcd_sdk.plugin.registry import MethodSpec, unknown
from medvcd_sdk.prompts import wordings
from medvcd_sdk.vlm.model import VLM, Reply

# These have no say in a generative model's choice either, so one call may serve both kinds.
_IDLE_SETTINGS = ("do_sample", "max_new_tokens", "num_beams", "seed")


class DualVLM(VLM):
    """Answers a question about one image with the choice whose text is most like the image."""

    wrapped: WrappedDual
    prompter: DualPrompter

    def replier(self, method: MethodSpec | None = None) -> NoReturn:
        """Always an error: a dual encoder writes no reply."""
        raise UnsupportedError(NO_TEXT)

    def _prepare(
        self, method: MethodSpec | None, settings: dict[str, Any], constrain: bool, rows: int
    ) -> Reply:
        for name in settings:
            if name not in _IDLE_SETTINGS:
                raise unknown("setting for a dual encoder:", name, _IDLE_SETTINGS)
        wrapped = self.wrapped if method is None else self.wrapped.with_method(method)
        return partial(self._choose, wrapped)

    def _candidates(self, question: Question) -> dict[str, str]:
        """Each choice, with the text that stands for it."""
        if question.choices is None:
            raise InputError(NO_TEXT)
        if len(images_in(question.image)) != 1 or question.examples:
            raise InputError("A dual encoder takes exactly one image a question, and no examples.")
        texts = (question.text, *wordings(question.choices))
        text, *choices = (self.text.defuse(each).strip() for each in texts)
        with self.text.lock:
            return dict(zip(question.choices, self.prompter.candidates(text, choices), strict=True))

    def _choose(self, wrapped: WrappedDual, questions: Sequence[Question]) -> list[Answer]:
        """An image or a text that several questions share is encoded once."""
        candidates, pictures = list(map(self._candidates, questions)), Pictures()
        shown = [pictures.of([each.image], each.allow_blank)[0][0] for each in questions]
        images = {id(image): image for image in shown}
        texts = dict.fromkeys(text for each in candidates for text in each.values())
        column_of = {text: column for column, text in enumerate(texts)}
        with self.text.lock:
            tokens = self.prompter.tokens(list(texts))
        step = wrapped.similarities(self.prompter.pixels(list(images.values())), **tokens)
        answers = []
        for image, each in zip(shown, candidates, strict=True):
            own = [list(images).index(id(image))], [column_of[text] for text in each.values()]
            contrast = None if step.contrast is None else step.contrast[own][None]
            scores = wrapped.decide(replace(step, logits=step.logits[own][None], contrast=contrast))
            choices = dict(zip(each, scores.logits[0].double().softmax(0).tolist(), strict=True))
            best = list(each)[int(scores.best)]
            answer = Answer(best, wrapped.method.name, "choice", choices=choices)
            # It can give nothing but a choice, and so cannot say that none fits.
            answers.append(replace(answer, confidence=choices[best], fit=1.0))
        return answers
