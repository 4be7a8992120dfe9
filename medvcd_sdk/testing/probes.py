"""What the conformance checks have in common."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from medvcd_sdk.engine.tokens import map_tokens, media_of, prompt_ids, real_tokens
from medvcd_sdk.engine.wrapped import Wrapped
from medvcd_sdk.errors import InputError, PluginError
from medvcd_sdk.hf.copying import WeightSharingCopy
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Attention, ContrastRow, Method, Mix, Need
from medvcd_sdk.plugin.registry import make_method

Inputs = dict[str, Any]
OFF: dict[str, Any] = {"alpha": 0, "beta": 0, "keep_ratio": 1}
STEPS = 4
BANNED = -1e4
"""A model bans a token by giving it a logit below this."""


def expect(holds: object, failure: str) -> None:
    """Raise PluginError with `failure` unless `holds`."""
    if not holds:
        raise PluginError(f"Conformance check failed: {failure}.")


class BareModelFault(PluginError):
    """The model fails a check with no method applied, so the check cannot judge the adapter."""


def spread(logits: Tensor) -> float:
    """The standard deviation, without the tokens that the model bans."""
    return float(logits[logits > BANNED].std())


def close(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Equal but for the rounding of `dtype`, relative to the logits' spread."""
    tolerance = max(2e-4, 16 * torch.finfo(dtype).eps) * spread(second)
    return first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=tolerance)


@dataclass(frozen=True, kw_only=True)
class Neutral(Method):
    """Goes through every hook that Med-VCD does, and changes nothing."""

    name = "neutral"
    seen: list[Attention] = field(default_factory=list)

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset({Need.ATTENTION, Need.HISTORY, Need.CONTRAST_ROW})

    def contrast_row(self) -> ContrastRow:
        return ContrastRow(torch.zeros_like)

    def attend(self, attention: Attention) -> Mix:
        self.seen.append(attention)
        return Mix(attention.weights)


def each_part_alone() -> Iterator[tuple[str, Method]]:
    """Med-VCD with only one of its three parts on, for each part by name."""
    for part, setting in {"VATS": "keep_ratio", "SAC": "beta", "the contrast": "alpha"}.items():
        # One cluster, since merging loses nothing of a prompt with fewer keys than clusters.
        yield part, make_method("medvcd", **OFF | {setting: 0.5}, clusters=1)


def without_dropout(model: nn.Module) -> nn.Module:
    """PEFT and open_clip hand their models over in training mode, where no two runs agree."""
    return (
        WeightSharingCopy(model).model.eval() if any(m.training for m in model.modules()) else model
    )


def one_prompt(adapter: Adapter, inputs: Mapping[str, Any]) -> Inputs:
    """`inputs` with a mask, if they are one prompt that ends with text."""
    given = [inputs["input_ids"]] if "input_ids" in inputs else inputs.values()
    if not any(isinstance(value, Tensor) for value in given) or len(prompt_ids(inputs)) != 1:
        raise InputError(
            "Pass one prompt with an image, as a processor makes it with return_tensors='pt'. "
            "The check builds its own batch."
        )
    if "input_ids" not in inputs:
        return dict(inputs)
    prompt = {**inputs, "attention_mask": real_tokens(inputs).long()}
    expect(
        adapter.image_in_cross_attention or not adapter.visual_tokens(prompt)[0, -1],
        "the adapter takes the prompt's last token for the image, and the check needs text there",
    )
    return prompt


def run(model: Any, inputs: Inputs, **settings: Any) -> Any:
    """A few steps, with their logits as `.logits`: (rows, steps, vocabulary).

    The search is greedy whatever the checkpoint prefers, with the beams that a method asks for.
    """
    steps = settings.get("max_new_tokens", STEPS)
    asked = model.method.generation_defaults if isinstance(model, Wrapped) else {}
    search = {"do_sample": False, "num_beams": asked.get("num_beams", 1)}
    length = {"max_new_tokens": steps, "min_new_tokens": steps}
    returned = {"return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**{**inputs, **search, **length, **settings, **returned})
    output.logits = torch.stack(list(output.logits), 1)
    return output


@contextmanager
def states_entering(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Collects the layer's input, and that of any twin made meanwhile."""
    states: list[Tensor] = []

    def collect(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        states.append(args[0] if args else kwargs["hidden_states"])

    with layer.register_forward_pre_hook(collect, with_kwargs=True):
        yield states


def expect_located(located: Tensor, carrying: Tensor) -> None:
    """Fail unless the `located` tokens are those `carrying` the image: both (tokens,) bool."""
    wrong = (located != carrying).nonzero().flatten().tolist()
    expect(
        not wrong,
        f"the located tokens are not those that carry the image, at positions {wrong[:8]}",
    )


def with_other_image(adapter: Adapter, inputs: Inputs) -> Inputs:
    """The same prompt, with noise added to its pixels."""
    generator = torch.Generator().manual_seed(0)

    def disturb(value: Tensor) -> Tensor:
        # Whole numbers are padding, or a patch's coordinates.
        noise = torch.randn(value.shape, generator=generator).to(value)
        return value + noise * (value != value.round())

    return inputs | {
        name: disturb(value)
        for name, value in media_of(adapter, inputs).items()
        if isinstance(value, Tensor) and value.is_floating_point() and "mask" not in name
    }


def check_padded_batch(wrapped: Wrapped, inputs: Inputs, packed: Collection[str] = ()) -> None:
    """Beside a longer prompt about another image, each row equals its solo run."""
    adapter = wrapped.adapter
    longer, padded = _longer_and_padded(adapter, inputs)
    longer = with_other_image(adapter, longer)

    def join(name: str) -> Any:
        first, second = padded[name], longer[name]
        if isinstance(first, Tensor):
            return torch.cat([first, second], -1 if name in packed else 0)
        return first + second if isinstance(first, list) else first

    def differing(model: Any) -> list[int]:
        together = run(model, {name: join(name) for name in inputs}).logits.chunk(2)
        return [
            row
            for row, solo in enumerate((inputs, longer))
            if not close(together[row][:1], run(model, solo).logits[:1], adapter.model.dtype)
        ]

    if rows := differing(wrapped):
        if differing(WeightSharingCopy(wrapped.unwrapped).model):
            raise BareModelFault("The bare model's own padded batch differs from its solo runs.")
        fault = f"row {rows[0]} of a padded batch differs from its solo run"
        expect(False, f"{fault} under {wrapped.method.name}")


def _longer_and_padded(adapter: Adapter, inputs: Inputs, extra: int = 3) -> tuple[Inputs, Inputs]:
    if "input_ids" not in inputs:
        return inputs, inputs
    names = adapter.per_token_inputs
    longer = map_tokens(inputs, names, lambda t: torch.cat([t, *[t[:, -1:]] * extra], 1))
    if adapter.model.config.is_encoder_decoder:
        return longer, longer | {"attention_mask": pad(inputs["attention_mask"], (0, extra))}
    padded = map_tokens(inputs, names, lambda t: torch.cat([0 * t[:, :1]] * extra + [t], 1))
    padded["input_ids"][:, :extra] = inputs["input_ids"][:, -1:]
    return longer, padded


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Fail if the block changes any attribute of the model's modules."""

    def state() -> list[Any]:
        return [
            (path, name, id(value), len(value) if isinstance(value, dict) else None)
            for path, module in model.named_modules()
            for name, value in vars(module).items()
        ]

    before = state()
    yield
    changed = {f"{path}.{name}" for path, name, *_ in set(state()) ^ set(before)}
    expect(not changed, f"the call changed the user's model: {sorted(changed)[:3]}")
