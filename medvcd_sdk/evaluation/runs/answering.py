"""From a run's item to the question that `ask` takes, and from its answer to a record."""

from dataclasses import asdict, replace

from medvcd_sdk.asking.answer import Answer, Question
from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets.prompts import choices_for, template_for
from medvcd_sdk.evaluation.items import Item, Record
from medvcd_sdk.evaluation.runs.adversarial import Images
from medvcd_sdk.evaluation.runs.arms import Arm
from medvcd_sdk.prompts import Prompts
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.model import VLM
from medvcd_sdk.vlm.tuned import is_below


def question_for(vlm: VLM, images: Images, item: Item, prompts: Prompts) -> Question:
    """The item's question about `images`, which are as the run's condition left them.

    They may be blank: the item's own were checked before the condition changed them.
    """
    if not item.question:
        raise InputError("The question is blank.")
    if isinstance(vlm, DualVLM):  # It follows no instruction, and a letter means nothing to it.
        choices = item.options or item.choices or None
        return Question(images, item.question, choices, allow_blank=True)
    template = template_for(item, prompts)
    return Question(images, item.question, choices_for(item), template=template, allow_blank=True)


def answered(blank: Record, item: Item, arm: Arm, answer: Answer, seconds: float) -> Record:
    """`blank`, filled in with the answer. Under a tuned threshold, the reply is still kept."""
    return replace(
        blank,
        reply=answer.text,
        choices=answer.choices and dict(zip(item.choices, answer.choices.values(), strict=True)),
        fit=answer.fit,
        confidence=answer.confidence,
        abstained=is_below(answer, arm.threshold),
        stop_reason=answer.stop_reason,
        new_tokens=len(answer.token_ids),
        seconds=round(seconds, 6),
        shown=tuple(map(asdict, answer.shown)),
        claims=tuple(map(asdict, answer.claims)),
        vetoed=tuple(map(asdict, answer.vetoed)),
        findings=answer.findings,
        changes=tuple(map(asdict, answer.changes)),
        draft=answer.draft,
    )
