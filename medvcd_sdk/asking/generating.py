"""From conversations to one call of `generate`, once it is known that they fit the model."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from medvcd_sdk.asking.prefixes import Prefixes
from medvcd_sdk.asking.text import Conversation, Text
from medvcd_sdk.engine.refusals import check_count
from medvcd_sdk.engine.tokens import real_tokens
from medvcd_sdk.engine.wrapped import Wrapped
from medvcd_sdk.errors import ContextError, InputError, OptionError, UnsupportedError
from medvcd_sdk.images import DEFAULT_SLICES
from medvcd_sdk.plugin.loader import Turn

MAX_NEW_TOKENS = 256
_SHARE_FOR_SLICES = 2 / 3  # Of the context. The rest is for the question and the answer.
_SEEDS = 2**64
MOST_ALTERNATIVES = 20
PLAIN_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None, "typical_p": 1.0}
"""The settings under which tokens are drawn by their own probabilities."""
_OUR_OWN = ("stop_strings", "seed", "on_prompts", "top_logprobs")
_ONE_ANSWER = ("num_return_sequences", 1)
# transformers samples from torch's global generator, so calls that sample take turns.
_SAMPLING = threading.Lock()


@contextmanager
def _sampling(seed: int | None) -> Iterator[None]:
    with _SAMPLING, torch.random.fork_rng(enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def check_settings(settings: dict[str, Any]) -> None:
    """Refuse those of a call's settings that `generate` would take, and `ask` cannot."""
    check_count("max_new_tokens", settings.get("max_new_tokens", MAX_NEW_TOKENS))
    if (seed := settings.get("seed")) is not None:
        check_count("seed", seed, least=0)
        if seed >= _SEEDS:
            raise OptionError("`seed` must be below 2**64.")
    check_count("top_logprobs", alternatives := settings.get("top_logprobs", 0), least=0)
    if alternatives > MOST_ALTERNATIVES:
        raise OptionError(f"`top_logprobs` must be at most {MOST_ALTERNATIVES}.")
    for name in ("num_return_sequences", "return_dict_in_generate", "generation_config"):
        if settings.get(name) not in (None, False) and (name, settings[name]) != _ONE_ANSWER:
            raise OptionError(
                f"`ask` takes no `{name}`: it returns one Answer, and takes the search's "
                "settings one by one. For more, call `vlm.wrapped.generate`."
            )


@dataclass(frozen=True)
class Generator:
    """A wrapped model with its prompter and its cache of prefixes."""

    wrapped: Wrapped
    text: Text
    prefixes: Prefixes

    def generate(self, conversations: Sequence[Conversation], settings: dict[str, Any]) -> Tensor:
        """The tokens of each row. The search is greedy unless `settings` say otherwise.

        Among them, `on_prompts` is told the length of each prompt.
        """
        settings = {"do_sample": False, "max_new_tokens": MAX_NEW_TOKENS, **settings}
        if settings["do_sample"] and self.wrapped.generation_config.top_k == 1:
            # Qwen2-VL ships greedy search as sampling settings, which would undo the caller's.
            settings = {**PLAIN_SAMPLING, **self.wrapped.method.generation_defaults, **settings}
        seed, on_prompts = settings.get("seed"), settings.get("on_prompts")
        inputs = self.inputs(conversations, settings["max_new_tokens"])
        if on_prompts:
            on_prompts(real_tokens(inputs).sum(1).tolist())
        arguments = inputs | {name: settings[name] for name in settings if name not in _OUR_OWN}
        wrapped = self.wrapped
        if seed is not None and wrapped.drafts:  # Other drafts would round its sums differently.
            wrapped = wrapped.with_method(wrapped.method)
            wrapped.drafts = wrapped.drafts and wrapped.drafts.without_answers()
        with _sampling(seed) if settings["do_sample"] else torch.no_grad():
            output = wrapped.generate(**arguments)
        tokens: Tensor = getattr(output, "sequences", output)
        return tokens

    def inputs(self, conversations: Sequence[Conversation], new_tokens: int) -> dict[str, Any]:
        """The arguments of `generate`, on a cached prefix if the prompts share one."""
        images = [[image for turn in turns for image in turn.images] for turns in conversations]
        if images[0] and Prefixes.serve(self.wrapped) and all(i == images[0] for i in images):
            rows = self.text.encode_each(conversations)
            rows = [self._placed(row, conversations[:1], new_tokens) for row in rows]
            if batch := self.prefixes.batch(self.wrapped, rows):
                return batch
            if len(rows) == 1:
                return rows[0]
        return self.encode(conversations, new_tokens)

    def encode(self, conversations: Sequence[Conversation], new_tokens: int) -> dict[str, Any]:
        """The arguments of `generate`, with no cached prefix."""
        return self._placed(self.text.encode(conversations), conversations, new_tokens)

    def check_room(self, sizes: Sequence[tuple[int, int]]) -> None:
        """Refuse images of these sizes, before any is tiled, if they overfill the context."""
        if len(sizes) <= 2 or not (context := self._context):
            return
        total = 0
        for count, size in enumerate(sizes):
            if (total := total + self._tokens_of(size)) > context:
                raise ContextError(
                    f"The {len(sizes)} images exceed the model's context of {context:,} tokens, "
                    f"which holds {count} of them at most. Use fewer images, slices or tiles."
                )

    def slices_that_fit(self, size: tuple[int, int], sharing: int) -> int:
        """How many images of this size each of `sharing` studies may show.

        The question has no say in it, so that all questions on a study see the same slices.
        """
        try:
            tokens = self._tokens_of(size)
        except InputError:  # The model takes one image.
            return 1
        room = (self._context or 0) * _SHARE_FOR_SLICES / sharing / max(tokens, 1)
        return max(1, min(int(room), DEFAULT_SLICES)) if self._context else DEFAULT_SLICES

    def _tokens_of(self, size: tuple[int, int]) -> int:
        """Only a prompter knows how it tiles, so it is shown a card of that size: two at once,
        since some cut a lone image finer."""
        known = self.text.tokens_by_size
        if size not in known:
            cards = self.text.encode([[Turn([Image.new("RGB", size)] * 2, "?")]])
            known[size] = int(self.wrapped.adapter.visual_tokens(cards).sum()) // 2
        return known[size]

    @property
    def _context(self) -> int | None:
        config = self.wrapped.adapter.model.config.get_text_config()
        return getattr(config, "max_position_embeddings", None)

    def _placed(
        self, inputs: dict[str, Any], conversations: Sequence[Conversation], new_tokens: int
    ) -> dict[str, Any]:
        """On the model's device, once it is known that they fit and hold their images."""
        model = self.wrapped.adapter.model
        length = int(real_tokens(inputs).sum(1).max())
        context = self._context
        room = 0 if model.config.is_encoder_decoder else new_tokens
        if context and length + room > context:
            raise ContextError(
                f"The prompt's {length:,} tokens and up to {room:,} new ones exceed the model's "
                f"context of {context:,}. Use fewer images, slices or tiles, less text, or a "
                "smaller max_new_tokens."
            )
        located = self.wrapped.adapter.visual_tokens(inputs).any(1).tolist()
        for turns, found in zip(conversations, located, strict=True):
            if any(turn.images for turn in turns) and not found:
                raise UnsupportedError(
                    "The prompt template left the image out. Add the checkpoint's chat template."
                )
        # accelerate's hooks place the inputs of a model whose first weights are offloaded.
        device = "cpu" if model.device.type == "meta" else model.device
        return {
            name: value.to(device, model.dtype if value.is_floating_point() else None)
            if isinstance(value, Tensor)
            else value
            for name, value in inputs.items()
        }
