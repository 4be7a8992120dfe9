"""One model's work on one unit: each image is read once, and each item fails alone."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from time import perf_counter
from typing import Any, NamedTuple

from medvcd_sdk.asking.answer import Question
from medvcd_sdk.asking.batching import failing_alone
from medvcd_sdk.errors import InputError, NumericalError, StorageError, is_out_of_memory
from medvcd_sdk.evaluation.items import Item, Record, item_fields, seed_from
from medvcd_sdk.evaluation.metrics.closed import mark
from medvcd_sdk.evaluation.retrieval.asking import with_reports
from medvcd_sdk.evaluation.runs.adversarial import Attack, Images, Target
from medvcd_sdk.evaluation.runs.answering import answered, question_for
from medvcd_sdk.evaluation.runs.arms import Arm
from medvcd_sdk.evaluation.runs.plan import RunPlan, Unit
from medvcd_sdk.images import Shown
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.model import VLM

# What one item can cause. On a CPU, torch reports a lack of memory as a bare RuntimeError.
_FAULTS = (InputError, NumericalError, MemoryError, RuntimeError)


class _Asked(NamedTuple):
    item: Item
    images: Images
    slices: Sequence[Shown]
    question: Question


@dataclass(frozen=True)
class UnitJob:
    """Asks one model a unit's questions under every method, except those that are `done`."""

    plan: RunPlan
    model: str
    unit: Unit
    done: Container[Any]
    postponed: dict[str, str] = field(default_factory=dict)
    """Each row that storage or memory failed, with the cause. It gets no record, and so a resumed
    run asks it again."""

    def remaining(self) -> int:
        """How many answers the unit still lacks."""
        items = [item for batch in self.unit.batches for item in batch]
        return sum(self._lacking(items, arm) for arm in self.plan.arms)

    def pending(self) -> Iterator[tuple[Arm, Item]]:
        """Each method, with each item that it has yet to answer."""
        for batch, arm in product(self.unit.batches, self.plan.arms):
            yield from ((arm, item) for item in batch if self._lacking([item], arm))

    def answer(self, vlm: VLM) -> Iterator[list[Record]]:
        """The new records, batch by batch. A half-recorded batch is asked whole, as at first."""
        shown: dict[Any, tuple[Images, Sequence[Shown]]] = {}
        overhead = None
        for batch in self.unit.batches:
            if not (arms := [arm for arm in self.plan.arms if self._lacking(batch, arm)]):
                continue
            if self.unit.condition.per_question:
                shown, overhead = {}, None
            ready = []
            for item in batch:
                try:
                    if item.sources not in shown:
                        shown[item.sources] = self._images(vlm, item)
                    images, slices = shown[item.sources]
                    ready.append(_Asked(item, images, slices, self._question(vlm, images, item)))
                except _FAULTS as error:
                    yield self._new(self._failed(item, arms, error))
            if not ready:
                continue
            if overhead is None:
                overhead = self._encode_once(vlm, ready) if len(arms) > 1 else 0.0
            for arm in arms:
                if records := self._ask_or_fail(vlm, ready, arm, overhead):
                    yield self._new(records)

    def _blank(self, item: Item, arm: Arm) -> Record:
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

    def _lacking(self, items: Sequence[Item], arm: Arm) -> int:
        *alike, _ = self._blank(items[0], arm).key
        return sum((*alike, item.id) not in self.done for item in items)

    def _new(self, records: list[Record]) -> list[Record]:
        return [record for record in records if record.key not in self.done]

    def _question(self, vlm: VLM, images: Images, item: Item) -> Question:
        return question_for(vlm, images, item, self.plan.experiment.prompts)

    def _images(self, vlm: VLM, item: Item) -> tuple[Images, Sequence[Shown]]:
        images, slices = self.unit.selection.read_images(item, vlm.slices_that_fit)
        return self._under_condition(vlm, item, images), slices

    def _under_condition(self, vlm: VLM, item: Item, images: Images) -> Images:
        condition = self.unit.condition
        if not isinstance(condition, Attack):
            return condition.apply(images, seed_from(self.unit.seed, item.image))
        gold = mark(self._blank(item, self.plan.arms[0])).gold or ""
        question = self._question(vlm, images, item)
        choices = question.choices or ()
        right = [asked for key, asked in zip(item.choices, choices, strict=True) if key in gold]
        target = Target(vlm, question, right)
        return condition.against(target, images, seed_from(self.unit.seed, item.id))

    def _encode_once(self, vlm: VLM, batch: Sequence[_Asked]) -> float:
        """Fill the caches first, or the first method alone would pay for the images.

        Returns each answer's share of that time, which every method is charged in full.
        """
        sharing = 1 if self.unit.condition.per_question else sum(map(len, self.unit.batches))
        questions = list({each.item.sources: each.question for each in batch}.values())
        if not isinstance(vlm, DualVLM):  # Weighing the choices is each method's own work.
            questions = [replace(each, choices=None) for each in questions]
        if len(questions) == 1 < sharing:
            questions *= 2  # It takes two questions to have a short prefix kept.
        start = perf_counter()
        try:
            size = len(questions)
            vlm.ask_batch(
                questions,
                method="plain",
                check=False,
                max_new_tokens=1,
                batch_size=size,
                on_error="raise",
            )
        except _FAULTS:
            return 0.0  # The real call reports it, for the item at fault.
        return (perf_counter() - start) / sharing

    def _ask_or_fail(
        self, vlm: VLM, batch: list[_Asked], arm: Arm, overhead: float
    ) -> list[Record]:
        records = failing_alone(
            lambda part: self._ask(vlm, part, arm, overhead),
            batch,
            lambda asked, error: self._failed(asked.item, [arm], error),
            retries=lambda error: isinstance(error, _FAULTS),
        )
        return list(records)

    def _ask(self, vlm: VLM, batch: Sequence[_Asked], arm: Arm, overhead: float) -> list[Record]:
        if not self._lacking([each.item for each in batch], arm):
            return []
        experiment, seed, first = self.plan.experiment, self.unit.seed, batch[0].item
        start = perf_counter()
        answers = vlm.ask_batch(
            self._questions(batch, arm),
            method=arm.seeded(seed),
            check=arm.check,
            constrain=experiment.constrain and bool(first.choices),
            batch_size=len(batch),
            on_error="raise",
            max_new_tokens=experiment.max_new_tokens[first.kind],
            seed=seed_from(seed, [each.item.id for each in batch]),
            **arm.generate,
        )
        seconds = (perf_counter() - start) / len(batch) + overhead
        return [
            answered(self._blank(item, arm), item, arm, replace(answer, shown=slices), seconds)
            for (item, _, slices, _), answer in zip(batch, answers, strict=True)
        ]

    def _questions(self, batch: Sequence[_Asked], arm: Arm) -> list[Question]:
        """As `arm` asks them: with any retrieved reports, found once for each image."""
        if not (arm.retrieve and (retriever := self.plan.retriever)):
            return [each.question for each in batch]
        found = {
            sources: retriever.neighbours(each.item, each.images, arm.retrieve)
            for sources, each in {each.item.sources: each for each in batch}.items()
        }
        return [
            replace(question, text=with_reports(question.text, found[item.sources]))
            for item, *_, question in batch
        ]

    def _failed(self, item: Item, arms: Sequence[Arm], error: Exception) -> list[Record]:
        """A record of the item's own fault, or none for a failure that may pass."""
        if isinstance(error, StorageError):
            self.postponed[item.where] = str(error)
        elif is_out_of_memory(error):
            self.postponed[item.where] = "Memory ran out. Free some, or use a larger device."
        elif isinstance(error, InputError | NumericalError):
            cause = f"{type(error).__name__}: {item.where}: {error}"
            return [replace(self._blank(item, arm), error=cause) for arm in arms]
        else:
            raise error  # It would hit every item, and so it ends the run.
        return []
