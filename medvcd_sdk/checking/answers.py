"""Which check the answers of a call get: a calibration's, the model's own, or none."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeGuard

from medvcd_sdk.asking.answer import Answer, Question
from medvcd_sdk.asking.messages import images_in
from medvcd_sdk.checking.calibrated import Checker, shows_one_image
from medvcd_sdk.checking.grounded import Grounded
from medvcd_sdk.checking.model import AskableModel
from medvcd_sdk.checking.photographs import is_calibrated_on, is_fitted_model
from medvcd_sdk.checking.self_check import by_own_answers
from medvcd_sdk.claims import find_claims
from medvcd_sdk.plugin.method import Method

Questions = Mapping[int, Question]
Replies = Callable[[Questions, Method | None], list[Answer]]
"""The answers to some questions, under a method that stands in for the call's, if one is given."""


def awaits_the_image(method: Method) -> TypeGuard[Grounded]:
    """Whether it is `medvcd-grounded`, left to find out where it is calibrated."""
    return isinstance(method, Grounded) and method.calibrated_for == "auto"


@dataclass(frozen=True)
class AnswerCheck:
    """For one call, with its method and its `check`."""

    vlm: AskableModel
    checker: Checker | None
    method: Method
    check: bool | None

    @property
    def afterwards(self) -> bool:
        """Whether each answer is checked once it is whole, rather than by its method."""
        if isinstance(self.method, Grounded):
            return self.checker is not None and awaits_the_image(self.method)
        return self.checker is not None if self.check is None else self.check

    @property
    def revises(self) -> bool:
        """Whether a calibration may change an answer's text."""
        asked = self.check or awaits_the_image(self.method)
        return asked and self.afterwards and self.checker is not None

    def answers(self, questions: Questions, replies: Replies) -> dict[int, Answer]:
        """The answer to each question, under the check that applies to it."""
        if self.afterwards:
            return self._checked(questions, replies)
        groups: dict[Method | None, dict[int, Question]] = defaultdict(dict)
        fitted = awaits_the_image(self.method) and is_fitted_model(self.vlm.model)
        for index, question in questions.items():
            own = None
            if fitted and awaits_the_image(self.method) and shows_one_image(question):
                question = self._read(question)
                if is_calibrated_on(self.vlm, question.image):
                    own = replace(self.method, calibrated_for="objects")
            groups[own][index] = question
        return {
            index: answer
            for own, group in groups.items()
            for index, answer in zip(group, replies(group, own), strict=True)
        }

    def _read(self, question: Question) -> Question:
        """With its last turn's images read, since the check needs them too, and a pipe is read
        only once."""
        if not images_in(question.image):
            return question
        images = self.vlm.text.conversations([question])[0][-1].images
        return replace(question, image=images, allow_blank=True)

    def _checked(self, questions: Questions, replies: Replies) -> dict[int, Answer]:
        vlm, checker = self.vlm, self.checker
        free = [index for index, each in questions.items() if each.choices is None]
        single = [index for index in free if checker and shows_one_image(questions[index])]
        read = {**questions, **{index: self._read(questions[index]) for index in free}}
        writer = self.method.without_check() if isinstance(self.method, Grounded) else None
        answers = dict(zip(read, replies(read, writer), strict=True))
        images = [read[index].image[0] for index in single]
        found = dict(
            zip(single, checker.chances(images) if checker and single else (), strict=True)
        )
        for index, question in read.items():
            answer = answers[index]
            if writer and answer.method == writer.name:
                answer = replace(answer, method=self.method.name)
            if checker and found.get(index):
                prompt = vlm.text.pose(question).prompt
                answer = checker.checked(answer, prompt, found[index], self.revises)
            elif index in free and images_in(question.image):
                claims = find_claims(answer.text, synonyms=vlm.synonyms)
                claims = by_own_answers(vlm, question.image, answer.text, claims, "auto")
                answer = replace(answer, claims=claims)
            answers[index] = answer
        return answers
