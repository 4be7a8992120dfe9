"""Asking one model about one image, under every method, and recording what it says."""

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import torch

from medvcd_sdk.errors import InputError, NumericalError
from medvcd_sdk.evaluation.datasets.prompts import write_prompt
from medvcd_sdk.evaluation.items import Item, Record, item_fields, seed_from
from medvcd_sdk.evaluation.metrics.closed import mark
from medvcd_sdk.evaluation.retrieval.asking import with_reports
from medvcd_sdk.evaluation.runs.adversarial import Attack, Images, Target
from medvcd_sdk.evaluation.runs.arms import Arm
from medvcd_sdk.evaluation.runs.plan import Plan, Unit
from medvcd_sdk.images import read_image
from medvcd_sdk.vlm.answer import Answer, Question
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.model import VLM

# Faults of one item. Any other fault would hit every item, and so it ends the run.
_BAD_ITEM = (InputError, NumericalError)


@dataclass(frozen=True)
class Job:
    """One model's work on one unit."""

    plan: Plan
    model: str
    unit: Unit

    def blank(self, item: Item, arm: Arm) -> Record:
        """The record of an answer that is still to come."""
        return Record(
            method=arm.label,
            family=arm.family,
            model=self.model,
            seed=self.unit.seed,
            condition=self.unit.condition.label,
            search=arm.search,
            **item_fields(item),
        )

    def lacking(self, items: Sequence[Item], arm: Arm, done: Container[Any]) -> int:
        *alike, _ = self.blank(items[0], arm).key
        return sum((*alike, item.id) not in done for item in items)

    def remaining(self, done: Container[Any]) -> int:
        items = [item for batch in self.unit.batches for item in batch]
        return sum(self.lacking(items, arm, done) for arm in self.plan.arms)

    def answer(self, vlm: VLM, done: Container[Any]) -> Iterator[list[Record]]:
        """The records not yet `done`. A half-recorded batch is asked whole, as it was at first."""
        images: Images | None = None
        for batch in self.unit.batches:
            arms = [arm for arm in self.plan.arms if self.lacking(batch, arm, done)]
            if not arms:
                continue
            try:
                if images is None or self.unit.condition.per_question:
                    images = self._images(vlm, batch[0])
                    overhead = self._encode_once(vlm, images, batch[0])
            except _BAD_ITEM as error:
                failed = (self._failed(item, arm, error) for arm in arms for item in batch)
                yield [record for record in failed if record.key not in done]
                continue
            for arm in arms:
                records = self._ask(vlm, images, batch, arm, overhead)
                yield [record for record in records if record.key not in done]

    def _images(self, vlm: VLM, item: Item) -> Images:
        dataset, condition = self.unit.dataset, self.unit.condition
        window = dataset.window or None
        images = [read_image(each, frame=dataset.frame, window=window) for each in item.sources]
        if not isinstance(condition, Attack):
            return condition.apply(images, seed_from(self.unit.seed, item.image))
        gold = mark(self.blank(item, self.plan.arms[0])).gold or ""
        question = self._question(vlm, images, item)
        choices = question.choices or ()
        right = [asked for key, asked in zip(item.choices, choices, strict=True) if key in gold]
        target = Target(vlm, question.text, choices, right)
        return condition.against(target, images, seed_from(self.unit.seed, item.id))

    def _encode_once(self, vlm: VLM, images: Images, item: Item) -> float:
        """Fill the caches first, or the first method alone would pay for the image.

        Returns each answer's share of that time, which every method is charged in full.
        """
        if len(self.plan.arms) == 1:
            return 0.0
        sharing = 1 if self.unit.condition.per_question else sum(map(len, self.unit.batches))
        start = perf_counter()
        with suppress(*_BAD_ITEM):  # The real call reports it, for the item at fault.
            # It takes two questions to have a short prefix kept.
            questions = [self._question(vlm, images, item)] * min(sharing, 2)
            vlm.ask_batch(questions, method="plain", max_new_tokens=1)
        return (perf_counter() - start) / sharing

    def _ask(
        self, vlm: VLM, images: Images, batch: Sequence[Item], arm: Arm, overhead: float
    ) -> list[Record]:
        experiment, seed = self.plan.experiment, self.unit.seed
        start = perf_counter()
        try:
            questions = [self._question(vlm, images, item) for item in batch]
            if arm.retrieve and (retriever := self.plan.retriever):
                found = retriever.neighbours(batch[0], images, arm.retrieve)
                questions = [replace(q, text=with_reports(q.text, found)) for q in questions]
            answers = vlm.ask_batch(
                questions,
                method=arm.seeded(seed),
                constrain=experiment.constrain and bool(batch[0].choices),
                batch_size=len(batch),
                max_new_tokens=experiment.max_new_tokens[batch[0].kind],
                seed=seed_from(seed, [item.id for item in batch]),
                **arm.generate,
            )
        except (*_BAD_ITEM, torch.OutOfMemoryError) as error:
            if len(batch) == 1:
                if isinstance(error, torch.OutOfMemoryError):
                    raise  # No fault of the item's: it is asked again on resume.
                return [self._failed(batch[0], arm, error)]
        else:
            seconds = (perf_counter() - start) / len(batch) + overhead
            pairs = zip(batch, answers, strict=True)
            return [self._answered(item, arm, answer, seconds) for item, answer in pairs]
        return [
            record for item in batch for record in self._ask(vlm, images, [item], arm, overhead)
        ]

    def _question(self, vlm: VLM, images: Images, item: Item) -> Question:
        if not item.question:
            raise InputError("The question is blank.")
        if isinstance(vlm, DualVLM):  # It follows no instruction, and a letter means nothing to it.
            return Question(images, item.question, item.options or item.choices or None)
        prompt = write_prompt(item, self.plan.experiment.prompts)
        return Question(images, prompt, item.choices or None)

    def _answered(self, item: Item, arm: Arm, answer: Answer, seconds: float) -> Record:
        return replace(
            self.blank(item, arm),
            reply=answer.text,
            choices=answer.choices
            and dict(zip(item.choices, answer.choices.values(), strict=True)),
            confidence=answer.confidence,
            abstained=answer.confidence < (arm.threshold or 0),
            stop_reason=answer.stop_reason,
            new_tokens=len(answer.token_ids),
            seconds=round(seconds, 6),
        )

    def _failed(self, item: Item, arm: Arm, error: Exception) -> Record:
        return replace(self.blank(item, arm), error=f"{type(error).__name__}: {error}")
