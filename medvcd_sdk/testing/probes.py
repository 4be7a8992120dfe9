"""What the conformance checks have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from medvcd_sdk.engine.tokens import map_tokens, media_of, real_tokens
from medvcd_sdk.engine.wrapped import Wrapped
from medvcd_sdk.errors import InputError, PluginError
from medvcd_sdk.plugin.adapter import Adapter

Inputs = dict[str, Any]
STEPS = 4


def expect(holds: object, failure: str) -> None:
    if not holds:
        raise PluginError(f"Conformance check failed: {failure}.")


def close(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Equal but for the rounding of `dtype`, relative to the logits' spread."""
    tolerance = max(2e-4, 16 * torch.finfo(dtype).eps) * float(second[second.isfinite()].std())
    return first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=tolerance)


def one_prompt(inputs: Mapping[str, Any]) -> Inputs:
    if len(inputs["input_ids"]) != 1:
        raise InputError("Pass one prompt with an image; the check builds its own batch.")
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
    return inputs | {
        name: value + torch.randn(value.shape, generator=generator).to(value) * (value != 0)
        for name, value in media_of(adapter, inputs).items()
        if isinstance(value, Tensor) and value.is_floating_point() and "mask" not in name
    }


def check_padded_batch(wrapped: Wrapped, inputs: Inputs) -> None:
    """Beside a longer prompt about another image, each row equals its solo run."""
    adapter, extra = wrapped.adapter, 3
    names = adapter.per_token_inputs
    longer = map_tokens(inputs, names, lambda t: torch.cat([t, *[t[:, -1:]] * extra], 1))
    longer = with_other_image(adapter, longer)
    if adapter.model.config.is_encoder_decoder:
        padded = map_tokens(inputs, names, lambda t: torch.cat([t, *[t[:, -1:]] * extra], 1))
        padded["attention_mask"][:, -extra:] = 0
    else:
        padded = map_tokens(inputs, names, lambda t: torch.cat([0 * t[:, :1]] * extra + [t], 1))
        padded["input_ids"][:, :extra] = inputs["input_ids"][:, -1:]

    def join(first: Any, second: Any) -> Any:
        if isinstance(first, Tensor):
            return torch.cat([first, second])
        return first + second if isinstance(first, list) else first

    together = run(wrapped, {name: join(padded[name], longer[name]) for name in inputs})
    for row, solo in enumerate((inputs, longer)):
        alone = run(wrapped, solo)
        expect(
            close(together.logits.chunk(2)[row][:1], alone.logits[:1], adapter.model.dtype),
            f"row {row} of a padded batch differs from its solo run under {wrapped.method.name}",
        )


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
