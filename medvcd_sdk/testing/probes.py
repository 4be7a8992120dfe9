"""What the conformance checks have in common."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from medvcd_sdk.engine.tokens import map_tokens, media_of, prompt_ids, real_tokens
from medvcd_sdk.engine.twin import Twin
from medvcd_sdk.engine.wrapped import Wrapped
from medvcd_sdk.errors import InputError, PluginError
from medvcd_sdk.plugin.adapter import Adapter

Inputs = dict[str, Any]
STEPS = 4
BANNED = -1e4
"""A model bans a token by giving it a logit below this."""


def expect(holds: object, failure: str) -> None:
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


def one_prompt(inputs: Mapping[str, Any]) -> Inputs:
    if len(prompt_ids(inputs)) != 1:
        raise InputError("Pass one prompt with an image; the check builds its own batch.")
    if "input_ids" not in inputs:
        return dict(inputs)
    return {**inputs, "attention_mask": real_tokens(inputs).long()}


def run(model: Any, inputs: Inputs, **settings: Any) -> Any:
    """A few steps, with their logits as `.logits`: (rows, steps, vocabulary)."""
    steps = settings.get("max_new_tokens", STEPS)
    fixed = {"do_sample": False, "max_new_tokens": steps, "min_new_tokens": steps}
    output = model.generate(
        **inputs, **fixed | settings, return_dict_in_generate=True, output_logits=True
    )
    output.logits = torch.stack(list(output.logits), 1)
    return output


def with_other_image(adapter: Adapter, inputs: Inputs) -> Inputs:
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
        if differing(Twin(wrapped.unwrapped).model):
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
