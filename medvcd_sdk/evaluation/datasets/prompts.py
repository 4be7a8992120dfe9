"""What the model is asked of an item. Only the item's question and options can enter it."""

from medvcd_sdk.asking.messages import read_template
from medvcd_sdk.evaluation.items import Item
from medvcd_sdk.prompts import TEMPLATES as TEMPLATES
from medvcd_sdk.prompts import Choices, Prompts, Template, pose, template_of

_EITHER_OR = "{question} Answer with a single word or phrase."


def template_for(item: Item, templates: Prompts = TEMPLATES) -> Template:
    """The template of the item's kind. An either-or question that lists no options asks for few
    words, unless the template is the caller's own."""
    either_or = item.kind == "open" and item.closed and templates["open"] == TEMPLATES["open"]
    return template_of({**templates, "open": _EITHER_OR} if either_or else templates, item.kind)


def choices_for(item: Item) -> Choices | None:
    """The item's choices for `ask`: yes and no, or each option under its letter."""
    if item.kind == "yes_no":
        return item.choices
    return dict(zip(item.choices, item.options, strict=False)) or None


def write_prompt(item: Item, templates: Prompts = TEMPLATES) -> str:
    """The last message of the prompt that the item's reply answers."""
    template = read_template(template_for(item, templates)).text
    return pose(item.question, choices_for(item), template).prompt
