"""The conditions under which a model sees an image: clean, with noise, or attacked.

The paper's Table 10 names no attack, so both are our choice. Each yields an ordinary 8-bit image,
which every method is then shown alike.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import BatchFeature

from medvcd_sdk.asking.answer import Question
from medvcd_sdk.asking.choices import spellings
from medvcd_sdk.errors import InputError, NumericalError, OptionError, UnsupportedError
from medvcd_sdk.evaluation.runs.calls import parse_calls, write_call
from medvcd_sdk.plugin.dual import NO_TEXT
from medvcd_sdk.plugin.registry import unknown
from medvcd_sdk.prompts import LEAD_IN, Choices
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.model import VLM

Images = list[Image.Image]
CELLS = 256  # A side of the attack's grid: as many columns as 8 bits can number.


@dataclass(frozen=True)
class Target:
    """The model and the question that an attack aims at."""

    vlm: VLM
    question: Question
    right: Sequence[str]  # Those of the choices that are right, if that is known.

    @property
    def choices(self) -> Choices:
        """The question's, if it has any."""
        return self.question.choices or ()


@dataclass(frozen=True)
class Condition:
    """The image as it is. A subclass changes it, and its fields are its settings."""

    name: ClassVar[str] = "clean"
    per_question: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for setting, value in vars(self).items():
            if type(value) is not int or not 1 <= value <= 255:
                unit = "" if setting == "steps" else " It counts grey levels: for 8/255 pass 8."
                raise OptionError(f"{setting}={value!r} is not a whole number in [1, 255].{unit}")

    @property
    def label(self) -> str:
        """Its name with its settings, as records and tables show it."""
        return write_call(self.name, vars(self))

    def apply(self, images: Images, seed: int) -> Images:
        """The images as the model is to see them. The same seed gives the same ones."""
        return images


@dataclass(frozen=True)
class Noise(Condition):
    """Gaussian noise in brightness, so that a grey image stays grey."""

    name = "noise"
    sigma: int = 16

    def apply(self, images: Images, seed: int) -> Images:
        """The images, with noise of `sigma` grey levels added."""
        random = np.random.default_rng(seed)
        return [_shifted(each, random.normal(0, self.sigma, each.size[::-1])) for each in images]


@dataclass(frozen=True)
class Attack(Condition):
    """Projected gradient descent in brightness, against the bare model."""

    name = "attack"
    per_question = True
    epsilon: int = 8
    steps: int = 10

    def against(self, target: Target, images: Images, seed: int) -> Images:
        """Of the images tried, all within `epsilon` grey levels, those that mislead it most."""
        random = np.random.default_rng(seed)
        model = _Differentiable(target, images)
        best, least = images, model.loss_and_gradient(images)[0]
        shift = random.integers(-1, 2, (CELLS, CELLS))
        stride = math.ceil(1.25 * self.epsilon / self.steps)
        for _ in range(self.steps + 1):
            tried = [
                _shifted(each, shift[np.ix_(*map(_cells, each.size[::-1]))]) for each in images
            ]
            loss, gradient = model.loss_and_gradient(tried)
            if loss < least:
                best, least = tried, loss
            shift = np.clip(shift - stride * np.sign(gradient), -self.epsilon, self.epsilon)
        return best


def make_conditions(specs: Sequence[str]) -> list[Condition]:
    """The conditions that texts such as "noise(sigma=[8, 16])" name, each once."""
    kinds = {kind.name: kind for kind in (Condition, Noise, Attack)}
    conditions = []
    for name, options in parse_calls(",".join(specs)):
        if name not in kinds:
            raise unknown("condition", name, kinds)
        known = [each.name for each in dataclasses.fields(kinds[name])]
        if strange := options.keys() - known:
            raise unknown(f"option of {name}:", min(strange), known)
        conditions.append(kinds[name](**options))
    return list(dict.fromkeys(conditions))


def _shifted(image: Image.Image, shift: Any) -> Image.Image:
    pixels = np.asarray(image) + shift[..., None]
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def _cells(side: int) -> Any:
    """The cell of each pixel along one side."""
    return np.arange(side) * CELLS // side


class _Differentiable:
    """How likely the right answer is, and its gradient over a grid laid on the image.

    No gradient flows through a processor, which may resize, crop, pad, tile and flatten. So we
    pass it ramps, whose brightness is the position, and read where each input value came from.
    """

    def __init__(self, target: Target, images: Images) -> None:
        vlm = target.vlm
        self.head = (
            _Similarity(target, vlm) if isinstance(vlm, DualVLM) else _FirstToken(target, images)
        )
        self.weight = next(vlm.model.parameters())

        def probe(brightness: Callable[[int, int], Any]) -> dict[str, Any]:
            blanks = [Image.new("RGB", each.size) for each in images]
            return self.head.encode([_shifted(each, brightness(*each.size)) for each in blanks])

        black, white = probe(lambda *_: np.array(0)), probe(lambda *_: np.array(255))
        ramps = (
            probe(lambda _, height: _cells(height)[:, None]),
            probe(lambda width, _: _cells(width)),
        )
        self.geometry: dict[str, tuple[Tensor, Tensor]] = {}
        for name, dark in black.items():
            if isinstance(dark, Tensor) and dark.is_floating_point():
                gain = (white[name] - dark).float()  # Zero in padding.
                row, column = (
                    ((ramp[name] - dark) / gain * 255).nan_to_num().round().clamp(0, 255).long()
                    for ramp in ramps
                )
                self.geometry[name] = (row * CELLS + column).flatten(), gain.flatten()

    @torch.enable_grad()
    def loss_and_gradient(self, images: Images) -> tuple[float, Any]:
        inputs = self.head.encode(images)
        pixels = [inputs[name].requires_grad_() for name in self.geometry]
        placed = BatchFeature(inputs).to(device=self.weight.device, dtype=self.weight.dtype)
        head, logits = self.head, self.head.logits(placed).float()
        # Without a reference, the model is turned away from what it says of the clean image.
        head.right = head.right or [int(logits.argmax())]
        loss = logits[head.right].logsumexp(0) - logits[head.wrong or slice(None)].logsumexp(0)
        gradients = (
            torch.autograd.grad(loss, pixels, allow_unused=True)
            if pixels and loss.requires_grad
            else ()
        )
        if all(gradient is None for gradient in gradients):
            raise UnsupportedError("No gradient reaches this model's image. Use noise instead.")
        total = torch.zeros(CELLS * CELLS)
        for gradient, (cell, gain) in zip(gradients, self.geometry.values(), strict=False):
            if gradient is not None:
                total.index_add_(0, cell, gradient.flatten() * gain)
        if not total.isfinite().all():
            raise NumericalError("The attack's gradient overflowed. Use bfloat16 or float32.")
        return loss.item(), self._spread(total.view(CELLS, CELLS))

    def _spread(self, total: Tensor) -> Any:
        """A model that sees fewer pixels than there are cells leaves gaps, which this fills."""
        side = max(1, int(total.count_nonzero().sqrt()))
        coarse = torch.nn.functional.adaptive_avg_pool2d(total[None], side)[0].numpy()
        nearest = np.arange(CELLS) * side // CELLS
        return coarse[np.ix_(nearest, nearest)]


class _FirstToken:
    """A generative model's logits, and the tokens that start a right or a wrong choice."""

    def __init__(self, target: Target, images: Images) -> None:
        self.target, self.model = target, target.vlm.model
        self.posed = target.vlm.text.pose(target.question)
        (self.turns,) = target.vlm.text.conversations([replace(target.question, image=None)])
        replies = zip(target.choices if target.right else (), self.posed.replies, strict=False)
        ways = {choice: spellings(target.vlm.text, each[:1]) for choice, each in replies}
        right = {ids[0] for choice in target.right for ids in ways[choice]}
        wrong = {ids[0] for choice in ways.keys() - {*target.right} for ids in ways[choice]}
        self.right, self.wrong = sorted(right - wrong), sorted(wrong - right)
        self.lead = self._lead_in(images) if target.right else []

    def _lead_in(self, images: Images) -> list[int]:
        """The tokens of "Answer:", if the model writes that first: its choice comes after them."""
        vlm, words = self.target.vlm, LEAD_IN.strip()
        most = max(map(len, spellings(vlm.text, [words])))
        settings: dict[str, Any] = {"method": "plain", "max_new_tokens": most, "threshold": 0}
        asked = replace(self.target.question, image=images, text=self.posed.prompt, choices=None)
        asked = replace(asked, template="{question}", allow_blank=True)
        (said,) = vlm.ask_batch([asked], on_error="raise", **settings)
        starts = (list(said.token_ids[: count + 1]) for count in range(most))
        return next((ids for ids in starts if vlm.text.decode(ids).strip() == words), [])

    def encode(self, images: Images) -> dict[str, Any]:
        *earlier, last = self.turns
        inputs = self.target.vlm.text.encode([[*earlier, replace(last, images=images)]])
        if self.model.config.is_encoder_decoder:
            config = self.model.generation_config
            start = [config.decoder_start_token_id, config.forced_bos_token_id]
            known = [at for at in start if at is not None]
            inputs["decoder_input_ids"] = torch.tensor(
                [known + [at for at in self.lead if at not in known]]
            )
        elif self.lead:
            for name in inputs.keys() & {*self.target.vlm.wrapped.adapter.per_token_inputs}:
                last = inputs[name][:, -1:].repeat_interleave(len(self.lead), 1)
                more = torch.tensor([self.lead]) if name == "input_ids" else last
                inputs[name] = torch.cat([inputs[name], more], 1)
        return inputs

    def logits(self, inputs: Any) -> Tensor:
        logits: Tensor = self.model(**inputs).logits[0, -1]
        return logits


class _Similarity:
    """The same for a dual encoder, whose logits are the choices' likeness to the image."""

    def __init__(self, target: Target, vlm: DualVLM) -> None:
        self.prompter, self.adapter = vlm.prompter, vlm.wrapped.adapter
        question, *choices = map(vlm.text.defuse, (target.question.text, *target.choices))
        if not choices:
            raise InputError(NO_TEXT)
        self.tokens = self.prompter.tokens(self.prompter.candidates(question, choices))
        self.right = [at for at, choice in enumerate(target.choices) if choice in target.right]
        self.wrong = [at for at in range(len(choices)) if self.right and at not in self.right]

    def encode(self, images: Images) -> dict[str, Any]:
        pixels: Any = self.prompter.pixels(images)
        named = pixels if isinstance(pixels, Mapping) else {"pixel_values": pixels}
        return {**named, **self.tokens}

    def logits(self, inputs: Any) -> Tensor:
        pixels: Any = {name: inputs[name] for name in inputs if name not in self.tokens}
        image = self.adapter.image_features(pixels if len(pixels) > 1 else pixels["pixel_values"])
        texts = self.adapter.text_features(inputs["input_ids"], inputs.get("attention_mask"))
        return self.adapter.logits(torch.cosine_similarity(image[:1], texts))
