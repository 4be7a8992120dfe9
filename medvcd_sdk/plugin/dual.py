"""The contracts for a dual encoder: a model that compares an image with texts, and writes none."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import torch
from PIL.Image import Image
from torch import Tensor, nn

from medvcd_sdk.errors import InputError, OptionError, UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter, Inputs, Site
from medvcd_sdk.plugin.loader import Prompter, Turn
from medvcd_sdk.plugin.method import Need

TEMPLATE = "{question} {choice}"
NO_TEXT = "A dual encoder writes no text. Give it candidates: `ask(..., choices=[...])` or `score`."
NO_DECODER = "a dual encoder has no decoder and no vocabulary, only similarities to candidates"
# Early logits serve a contrast row that stops early, and no method of their own.
_IN_THE_TOWER = (Need.ATTENTION, Need.BIAS, Need.HISTORY, Need.CONTRAST_ROW, Need.EARLY_LOGITS)

Pixels: TypeAlias = Any
"""A batch of images: (images, 3, height, width) or, for a tower that takes more than pixels, a
mapping of `pixel_values` and its other batch-first tensors."""


def check_rows(name: str, value: object, ndim: int) -> None:
    """Refuse an input that is not a tensor of `ndim` dimensions with at least one row."""
    if not isinstance(value, Tensor) or value.ndim != ndim or not len(value):
        raise InputError(
            f"`{name}` must be a tensor of {ndim} dimensions, with at least one row. "
            "The model's processor, or its transform and tokenizer, makes one."
        )


class DualAdapter(Adapter):
    """Locates the two towers of a dual encoder.

    The class token, at index 0, pools the image, unless there is a `pooling_attention`.
    """

    @abstractmethod
    def image_features(self, pixel_values: Pixels) -> Tensor:
        """(images, width), not normalised."""

    @abstractmethod
    def text_features(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """(texts, width), not normalised."""

    @abstractmethod
    def blocks(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        """Each layer of the vision tower, with its attention. A layer maps states to states."""

    @property
    def pooling_attention(self) -> nn.Module | None:
        """The module in which one learnt query reads the last layer's patches, if there is one."""
        return None

    def pool(self, states: Tensor) -> Tensor:
        """With a `pooling_attention`: the features that `states` give in the last layer's place."""
        raise UnsupportedError(f"Adapter {self.name!r} defines no `pool`. Pass stop_layer=None.")

    def check_pixels(self, pixel_values: Pixels) -> None:
        """Raise InputError unless the vision tower takes a batch of this form."""
        if isinstance(pixel_values, Mapping):
            raise InputError(
                "This model takes `pixel_values` as a tensor, `input_ids` and `attention_mask`, "
                f"and no more. It was given {', '.join(pixel_values)}."
            )
        check_rows("pixel_values", pixel_values, 4)

    def tower_fault(self) -> str | None:
        """Why the attention that pools the image cannot be steered, if so."""
        return None

    def describe(self) -> str:
        """What a method acts on in the vision tower, or why on nothing."""
        if fault := self.tower_fault():
            return fault
        if self.pooling_attention:
            return "the pooling head of the vision tower"
        return f"the class token in {len(self.sites)} attention layers of the vision tower"

    @property
    def registers(self) -> int:
        """How many tokens after the class token are not patches."""
        return 0

    def logits(self, cosines: Tensor) -> Tensor:
        """The model's logits for these cosine similarities, of any shape."""
        scaled: Tensor = cosines * self.model.logit_scale.to(cosines).exp()
        bias = getattr(self.model, "logit_bias", None)
        return scaled if bias is None else scaled + bias.to(cosines)

    def lacks(self, need: Need) -> str | None:
        return self.tower_fault() if need in _IN_THE_TOWER else NO_DECODER

    @cached_property
    def layers(self) -> Sequence[nn.Module]:
        return [] if self.tower_fault() else [layer for layer, _ in self.blocks()]

    @cached_property
    def sites(self) -> Sequence[Site]:
        if self.layers and self.pooling_attention:
            return [Site(self.pooling_attention, len(self.layers) - 1)]
        blocks = self.blocks() if self.layers else []
        return [Site(attention, index) for index, (_, attention) in enumerate(blocks)]

    def visual_tokens(self, inputs: Inputs) -> Tensor:
        """The patches among `inputs["hidden_states"]`, the states that enter the first layer.

        With a `pooling_attention` all others are padding, and `inputs` has `pixel_values` too.
        """
        states = inputs["hidden_states"]
        places = torch.arange(states.shape[1], device=states.device)
        first = 0 if self.pooling_attention else 1 + self.registers
        return (places >= first).expand(len(states), -1)


class DualPrompter(Prompter):
    """A dual encoder's image preprocessing, and the text that stands for each choice."""

    def __init__(self, tokenizer: Any, context: int, template: str = TEMPLATE) -> None:
        try:
            distinct = len({template.format(question="", choice=choice) for choice in "ab"})
        except (AttributeError, LookupError, ValueError):
            distinct = 0
        if distinct != 2:
            raise OptionError("`template` must hold {choice}, and may hold {question}.")
        self.tokenizer, self.context, self.template = tokenizer, context, template

    @abstractmethod
    def pixels(self, images: Sequence[Image]) -> Pixels:
        """The images as the adapter's `image_features` takes them."""

    @abstractmethod
    def tokens(self, texts: Sequence[str]) -> Mapping[str, Tensor]:
        """Padded `input_ids`, with an `attention_mask` if the model takes one."""

    def canonical(self, text: str) -> str:
        """`text` as the model's training would have spelt it."""
        return text

    def candidates(self, question: str, choices: Sequence[str]) -> list[str]:
        """The text of each choice. None may be truncated, which would cut the choice off."""
        filled = (self.template.format(question=question, choice=choice) for choice in choices)
        texts = list(map(self.canonical, filled))
        ids = {tuple(self.tokenizer.encode(text, add_special_tokens=True)) for text in texts}
        if (longest := max(map(len, ids))) > self.context:
            raise InputError(
                f"The question and a choice make {longest:,} tokens, and this model reads "
                f"{self.context}. Shorten them."
            )
        if len(ids) < len(texts):
            raise InputError("The tokenizer cannot tell two of the choices apart. Reword one.")
        return texts

    def encode(self, conversations: Sequence[Sequence[Turn]]) -> Mapping[str, Any]:
        raise UnsupportedError(NO_TEXT)
