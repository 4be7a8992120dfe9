"""What the model is asked. Only an item's question and options can enter it."""

import re
from collections.abc import Mapping

from medvcd_sdk.evaluation.datasets.options import split_labelled
from medvcd_sdk.evaluation.items import Item, Kind

TEMPLATES: dict[Kind, str] = {
    "yes_no": "{question} Answer yes or no.",
    "choice": "{question}\n{options}Answer with the letter of one option.",
    "open": "{question}",
    "report": "{question}",
}


def write_prompt(item: Item, templates: Mapping[Kind, str] = TEMPLATES) -> str:
    lines = [
        f"{letter}. {text}\n" for letter, text in zip(item.choices, item.options, strict=False)
    ]
    already_listed = len(split_labelled(item.question)) == len(lines)
    fields = {"question": item.question, "options": "" if already_listed else "".join(lines)}
    # One pass, so that braces in a question stay text.
    return re.sub(r"\{(question|options)\}", lambda slot: fields[slot[1]], templates[item.kind])
