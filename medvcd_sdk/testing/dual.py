"""The conformance check for a dual encoder's adapter."""

import torch
from torch import Tensor

from medvcd_sdk.engine.wrapped import WrappedDual
from medvcd_sdk.plugin.dual import Pixels
from medvcd_sdk.plugin.method import Method
from medvcd_sdk.testing import probes
from medvcd_sdk.testing.probes import expect


def check_dual(
    wrapped: WrappedDual,
    pixel_values: Tensor,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    **layout: Tensor,
) -> None:
    """Raise PluginError unless Med-VCD applies rightly to the dual encoder.

    `layout` is what else the vision tower takes, such as the mask of its padded patches.
    """
    adapter, texts = wrapped.adapter, (input_ids, attention_mask)
    noise = torch.randn(pixel_values[:1].shape, generator=torch.Generator().manual_seed(0))
    pair = torch.cat([pixel_values[:1], pixel_values[:1] + noise.to(pixel_values)])
    # Logits are scaled cosines, so rounding is judged against the scale.
    with torch.no_grad():
        scale = abs(float(adapter.logits(torch.tensor([0.0, 1.0])).diff()))
    rounding = scale * max(1e-5, 4 * torch.finfo(next(wrapped.parameters()).dtype).eps)

    def batch(pixels: Tensor) -> Pixels:
        rest = {name: value[[0] * len(pixels)] for name, value in layout.items()}
        return {"pixel_values": pixels, **rest} if rest else pixels

    def logits(method: str | Method, pixels: Tensor = pair) -> Tensor:
        return wrapped.with_method(method).score(batch(pixels), *texts).logits

    def gap(first: Tensor, second: Tensor) -> float:
        return float((first - second).abs().max())

    with probes.states_entering(adapter.layers[0]) as entering:
        plain = logits("plain")
    expect(entering, "the first of the adapter's `blocks` does not run on the image")
    # A pooling head reads the located tokens alone, so there the next check finds a wrong one.
    if not adapter.pooling_attention:
        states = entering[0]
        located = adapter.visual_tokens({"hidden_states": states})[0]
        probes.expect_located(located, (states[0] != states[1]).any(-1))

    neutral = wrapped.with_method(probes.Neutral()).similarities(batch(pair), *texts)
    expect(
        gap(neutral.logits, plain) <= rounding,
        "the tapped attention does not reproduce the model's own logits",
    )
    expect(
        neutral.contrast is not None and gap(neutral.contrast, plain) <= rounding,
        "a contrast row that hides nothing differs from its token",
    )
    for part, method in probes.each_part_alone():
        change = gap(logits(method), neutral.logits)
        expect(change > 1e-6 * scale, f"{part} leaves the scores as they were")
    solo = torch.cat([logits("medvcd", image) for image in pair.split(1)])
    expect(gap(logits("medvcd"), solo) <= rounding, "an image of a batch differs from its solo run")
