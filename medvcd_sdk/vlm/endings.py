"""The tokens that end a model's turn, which a fine-tune's generation config may have left out."""

from contextlib import suppress
from typing import Any

from medvcd_sdk.hf.loop import end_tokens
from medvcd_sdk.plugin.loader import Prompter, Turn

_ANSWER = "Quite so"


def complete_end_tokens(generation_config: Any, prompter: Prompter) -> None:
    """Add the special token that follows an answer in a prompt, or else the tokenizer's end."""
    known, end = end_tokens(generation_config.eos_token_id), _after_an_answer(prompter)
    end = prompter.tokenizer.eos_token_id if end is None else end
    if end not in (None, *known):
        generation_config.eos_token_id = [*known, end]


def _after_an_answer(prompter: Prompter) -> int | None:
    tokenizer, ids = prompter.tokenizer, []
    # Processors refuse a second turn, or one with no image, each with an error of its own.
    with suppress(Exception):
        turns = [Turn([], "Is it?", _ANSWER), Turn([], "Why?")]
        ids = prompter.encode([turns])["input_ids"][0].tolist()
    for index, token in enumerate(ids):
        added = tokenizer.added_tokens_decoder.get(token)
        if added and added.special and tokenizer.decode(ids[:index]).rstrip().endswith(_ANSWER):
            return int(token)
    return None
