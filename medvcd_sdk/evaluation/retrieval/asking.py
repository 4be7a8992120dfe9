"""`ask`, with the reports of similar images in the prompt."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from medvcd_sdk.asking.answer import Answer, Question
from medvcd_sdk.asking.batching import batches, failed_answer, failing_alone
from medvcd_sdk.asking.pictures import images_in
from medvcd_sdk.engine.refusals import check_count
from medvcd_sdk.errors import InputError, UnsupportedError
from medvcd_sdk.evaluation.patients import ids_from
from medvcd_sdk.evaluation.retrieval.references import Neighbour, References, check_k
from medvcd_sdk.plugin.registry import make_method
from medvcd_sdk.prompts import Choices
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.model import VLM

PREAMBLE = (
    "These reports describe similar images of other cases. "
    "They are for comparison only; answer from the image shown."
)


@dataclass(frozen=True, repr=False)
class Query(Question):
    """A question that says whose image it is about."""

    patient: object = None
    study: object = None


def with_reports(text: str, neighbours: Sequence[Neighbour]) -> str:
    """The reports come first, so that questions on one image share them as a prefix."""
    if not isinstance(text, str) or not text.strip():
        raise InputError("A question must be a string that is not blank.")
    reports = (f"Report {number}: {each.report}" for number, each in enumerate(neighbours, 1))
    return "\n".join([PREAMBLE, *reports, "", text])


def retrieval_name(method: str) -> str:
    """What a method is called when retrieved reports join its prompt."""
    return f"{method}+retrieval"


def check_reads_reports(vlm: VLM) -> None:
    """Refuse a model that has no prompt."""
    if isinstance(vlm, DualVLM):
        raise UnsupportedError("A dual encoder has no prompt that retrieved reports could join.")


@dataclass(frozen=True)
class Retrieval:
    """A model that is shown the reports of the `k` nearest references with each question."""

    vlm: VLM
    references: References
    k: int = 3

    def __post_init__(self) -> None:
        check_k(self.k)
        check_reads_reports(self.vlm)

    def ask(
        self,
        image: Any,
        question: str,
        *,
        choices: Choices | None = None,
        examples: Sequence[tuple[Any, str, str]] = (),
        patient: object = None,
        study: object = None,
        **settings: Any,
    ) -> Answer:
        """As `VLM.ask`. A DICOM file, or an image among the references, needs no ids."""
        query = Query(image, question, choices, examples, patient, study)
        return self.ask_batch([query], **{"on_error": "raise", **settings})[0]

    def ask_batch(
        self, questions: Sequence[Question | tuple[Any, str]], **settings: Any
    ) -> list[Answer]:
        """As `VLM.ask_batch`, with a Query for a question that has ids."""
        asked = [q if isinstance(q, Question) else Query(*q) for q in questions]
        answers: dict[int, Answer] = {}
        raises = settings.pop("on_error", "record") == "raise"
        name = make_method(settings.get("method") or self.vlm.wrapped.method).name
        failed = partial(failed_answer, name)
        on_progress = settings.pop("on_progress", None)

        def answer(batch: list[int]) -> list[Answer]:
            augmented = self._augment([asked[index] for index in batch])
            return self.vlm.ask_batch(augmented, on_error="raise", **settings)

        check_count("batch_size", size := settings.get("batch_size", 8))
        for batch in batches(asked, size):
            replies = answer(batch) if raises else failing_alone(answer, batch, failed)
            answers.update(zip(batch, replies, strict=True))
            if on_progress:
                on_progress(len(batch))
        return [
            replace(each, method=retrieval_name(each.method)) for _, each in sorted(answers.items())
        ]

    def _augment(self, questions: Sequence[Question]) -> list[Question]:
        """One search for each image, however many questions are about it."""
        found: dict[Any, tuple[Any, list[Neighbour]]] = {}
        augmented = []
        for question in questions:
            ids = ids_from((role, getattr(question, role, None)) for role in ("patient", "study"))
            sources = images_in(question.image)
            key = ids, *(str(s) if isinstance(s, str | os.PathLike) else id(s) for s in sources)
            if key not in found:
                shown = self.references.show(sources, ids)
                own = self.references.own_cases(shown, self.k)
                found[key] = shown.images, self.references.search(shown.images, self.k, own)
            images, neighbours = found[key]
            augmented.append(
                replace(question, image=images, text=with_reports(question.text, neighbours))
            )
        return augmented
