"""The conformance check for an adapter."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from medvcd_sdk.engine.wrapped import AdapterSpec, Wrapped, WrappedDual, wrap
from medvcd_sdk.errors import InputError, PluginError
from medvcd_sdk.hf.copying import WeightSharingCopy
from medvcd_sdk.plugin.method import Attention, Step
from medvcd_sdk.testing import probes
from medvcd_sdk.testing.dual import check_dual
from medvcd_sdk.testing.probes import Inputs, Neutral, close, expect, run


def check_adapter(
    model: nn.Module,
    inputs: Mapping[str, Any],
    adapter: AdapterSpec = None,
    *,
    packed: Collection[str] = (),
) -> None:
    """Raise PluginError unless Med-VCD applies rightly to `model` through its adapter.

    `inputs` are `generate`'s arguments for one prompt, with an image and then some text, or a dual
    encoder's for `score`. `packed` names those that a batch joins along their last dimension.
    """
    wrapped = wrap(probes.without_dropout(model), adapter=adapter)
    with probes.leaving_no_trace(wrapped.unwrapped):
        if isinstance(wrapped, WrappedDual):
            check_dual(wrapped, **inputs)
        else:
            _check_generating(wrapped, probes.one_prompt(wrapped.adapter, inputs), packed)


def _check_generating(wrapped: Wrapped, prompt: Inputs, packed: Collection[str]) -> None:
    other = probes.with_other_image(wrapped.adapter, prompt)
    if all(value is prompt[name] or value.equal(prompt[name]) for name, value in other.items()):
        raise InputError("The prompt has no image, or a blank one. Pass one that shows something.")
    bare = WeightSharingCopy(wrapped.unwrapped).model
    plain = run(bare, prompt)
    _check_off(wrapped, prompt, plain, beams=1)
    _check_located(wrapped, prompt, other)
    _check_history(wrapped, prompt)
    _check_on(wrapped, prompt, plain.logits[:, :1])
    _check_drafts(wrapped, prompt)
    batched = partial(wrapped.with_method, "medvcd", refresh_every=2)
    try:
        probes.check_padded_batch(batched(), prompt, packed)
    except PluginError:
        # Two keys may tie, within rounding, for the last place among the pruned. Not at two ratios.
        probes.check_padded_batch(batched(keep_ratio=0.6), prompt, packed)
    try:
        searched = run(bare, prompt, num_beams=2)
    except Exception as error:
        raise probes.BareModelFault("The bare model's own beam search fails.") from error
    _check_off(wrapped, prompt, searched, beams=2)


def _check_off(wrapped: Wrapped, prompt: Inputs, bare: Any, beams: int) -> None:
    dtype = wrapped.adapter.model.dtype
    off = wrapped.with_method("medvcd", **probes.OFF)
    expect(
        torch.equal(run(off, prompt, num_beams=beams).sequences, bare.sequences),
        f"with the method off, the tokens of {beams} beam(s) differ from the bare model's",
    )
    steps: list[Step] = []
    neutral = wrapped.with_method(Neutral())
    found = run(neutral, prompt, num_beams=beams, on_step=lambda step, _: steps.append(step))
    # In 16 bits, rounding alone may pick another token, and the runs then part.
    compared = slice(None if dtype.itemsize > 2 else 1)
    expect(
        close(found.logits[:, compared], bare.logits[:, compared], dtype),
        "the tapped attention does not reproduce the model's own logits",
    )
    expect(
        all(s.contrast is not None and close(s.contrast, s.logits, dtype) for s in steps),
        "a contrast row that hides nothing differs from its token",
    )


def _first_step(wrapped: Wrapped, prompt: Inputs) -> list[Attention]:
    method = Neutral()
    run(wrapped.with_method(method), prompt, max_new_tokens=1)
    return method.seen


def _check_history(wrapped: Wrapped, prompt: Inputs) -> None:
    """Each token gives attention of one in all, so every layer must have received as much."""
    totals = {
        round(float(layer.received.sum(-1).mean()))
        for layer in _first_step(wrapped, prompt)
        if layer.received is not None
    }
    expect(len(totals) == 1, "some layers do not see every token of the prompt")


def _check_drafts(wrapped: Wrapped, prompt: Inputs) -> None:
    """An answer is drafted from itself, with one token changed, across a selection."""
    stepwise, drafting = (wrapped.with_method("medvcd", refresh_every=5) for _ in range(2))
    dtype, stepwise.drafts = wrapped.adapter.model.dtype, None
    if drafting.drafts is None or dtype.itemsize < 4:  # In 16 bits, the runs may part by rounding.
        return
    expected = run(stepwise, prompt, max_new_tokens=8)
    text = expected.sequences[0].tolist()
    drafting.clear_caches()
    drafting.drafts.supplied.add([*text[:-5], text[-8], *text[-4:]])
    expect(
        close(run(drafting, prompt, max_new_tokens=8).logits, expected.logits, dtype),
        "drafted tokens get other logits than single steps give them",
    )


def _check_on(wrapped: Wrapped, prompt: Inputs, bare: Tensor) -> None:
    for part, method in probes.each_part_alone():
        on = wrapped.with_method(method)
        change = (run(on, prompt, max_new_tokens=1).logits - bare)[bare > probes.BANNED]
        expect(
            change.abs().max() > 1e-5 * probes.spread(bare),
            f"{part} leaves the first token's scores as they were",
        )


def _check_located(wrapped: Wrapped, prompt: Inputs, other: Inputs) -> None:
    """The located tokens are those whose state on entering the text model depends on the pixels."""
    adapter = wrapped.adapter
    located = adapter.visual_tokens(prompt)[0]
    expect(located.any(), "the adapter locates no visual token")
    pair = (prompt, other)
    if adapter.image_in_cross_attention:
        first, second = (
            next(layer for layer in _first_step(wrapped, inputs) if layer.cross) for inputs in pair
        )
        assert first.visual is not None
        changed = (first.keys != second.keys).any(-1).any(1)[0]
        marked = first.visual[0, 0]
        expect(changed[marked].all(), "some located keys do not depend on the image")
        # An encoder mixes the image into its text too; only a mask tells the two apart.
        if not adapter.model.config.is_encoder_decoder:
            expect(marked[changed & first.visible[0, 0]].all(), "some image keys are not located")
        return
    with probes.states_entering(adapter.layers[0]) as entering:
        for inputs in pair:
            run(WeightSharingCopy(adapter.model).model, inputs, max_new_tokens=1)
    differs = (entering[0] != entering[len(entering) // 2]).any(-1)
    # Some models keep several residual streams, on an axis before or after the tokens'.
    changed = differs.movedim(differs.shape.index(len(located)), 0).flatten(1).any(1).to(located)
    # Learned separators, such as LLaVA-NeXT's newlines, share the placeholder and count as image.
    ids = prompt["input_ids"][0]
    separators = located & torch.isin(ids, ids[changed])
    probes.expect_located(located, changed | separators)
