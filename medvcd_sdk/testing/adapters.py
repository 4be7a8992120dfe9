from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from medvcd_sdk.engine.twin import Twin
from medvcd_sdk.engine.wrapped import AdapterSpec, Wrapped, wrap
from medvcd_sdk.plugin.method import Attention, ContrastRow, Method, Mix, Need, Step
from medvcd_sdk.testing import probes
from medvcd_sdk.testing.probes import Inputs, close, expect, run


@dataclass(frozen=True, kw_only=True)
class _Neutral(Method):
    """Goes through every hook that Med-VCD does, and changes nothing."""

    name = "neutral"
    image_keys: list[Attention] = field(default_factory=list)

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset({Need.ATTENTION, Need.HISTORY, Need.CONTRAST_ROW})

    def contrast_row(self) -> ContrastRow:
        return ContrastRow(torch.zeros_like)

    def attend(self, attention: Attention) -> Mix:
        if attention.visual is not None:
            self.image_keys.append(attention)
        return Mix(attention.weights)


def check_adapter(model: nn.Module, inputs: Mapping[str, Any], adapter: AdapterSpec = None) -> None:
    """Raise PluginError unless Med-VCD applies rightly to `model` through its adapter.

    `inputs` are `generate`'s arguments for one prompt, with an image and then some text.
    """
    wrapped, prompt = wrap(model, adapter=adapter), probes.one_prompt(inputs)
    with probes.leaving_no_trace(model):
        bare = Twin(wrapped.unwrapped).model
        plain = run(bare, prompt)
        _check_off(wrapped, bare, prompt, plain)
        _check_located(wrapped, prompt)
        for part, on in {"VATS": "keep_ratio", "SAC": "beta", "the contrast": "alpha"}.items():
            settings = {"alpha": 0, "beta": 0, "keep_ratio": 1} | {on: 0.5}
            logits = run(wrapped.with_method("medvcd", **settings), prompt, max_new_tokens=1).logits
            expect(
                (logits - plain.logits[:, :1]).nan_to_num().abs().max() > 1e-5 * logits.std(),
                f"{part} leaves the first token's scores as they were",
            )
        probes.check_padded_batch(wrapped.with_method("medvcd", refresh_every=2), prompt)


def _check_off(wrapped: Wrapped, bare: Any, prompt: Inputs, greedy: Any) -> None:
    dtype = wrapped.adapter.model.dtype
    off = wrapped.with_method("medvcd", alpha=0, beta=0, keep_ratio=1)
    for beams, expected in ((1, greedy), (2, run(bare, prompt, num_beams=2))):
        expect(
            torch.equal(run(off, prompt, num_beams=beams).sequences, expected.sequences),
            f"with the method off, the tokens of {beams} beam(s) differ from the bare model's",
        )
        steps: list[tuple[Step, Tensor]] = []
        found = run(
            wrapped.with_method(_Neutral()),
            prompt,
            num_beams=beams,
            on_step=lambda *seen, steps=steps: steps.append(seen),
        )
        # In 16 bits, rounding alone may pick another token, and the runs then part.
        compared = slice(None if dtype.itemsize > 2 else 1)
        expect(
            close(found.logits[:, compared], expected.logits[:, compared], dtype),
            "the tapped attention does not reproduce the model's own logits",
        )
        expect(
            all(s.contrast is not None and close(s.contrast, s.logits, dtype) for s, _ in steps),
            "a contrast row that hides nothing differs from its token",
        )


def _check_located(wrapped: Wrapped, prompt: Inputs) -> None:
    """The located tokens are those whose state on entering the text model depends on the pixels."""
    adapter = wrapped.adapter
    located = adapter.visual_tokens(prompt)[0]
    expect(located.any(), "the adapter locates no visual token")
    pair = (prompt, probes.with_other_image(adapter, prompt))
    if adapter.image_in_cross_attention:
        seen = [_Neutral(), _Neutral()]
        for method, inputs in zip(seen, pair, strict=True):
            run(wrapped.with_method(method), inputs, max_new_tokens=1)
        first, second = (method.image_keys[0] for method in seen)
        assert first.visual is not None
        changed = (first.keys != second.keys).any(-1).any(1)[0]
        marked = first.visual[0, 0]
        expect(changed[marked].all(), "some located keys do not depend on the image")
        # An encoder mixes the image into its text too; only a mask tells the two apart.
        if not adapter.model.config.is_encoder_decoder:
            expect(marked[changed & first.visible[0, 0]].all(), "some image keys are not located")
        return
    entering = []
    for inputs in pair:
        twin = Twin(adapter.model).model
        states: list[Tensor] = []
        type(adapter)(twin).layers[0].register_forward_pre_hook(
            lambda _, args, kwargs, states=states: states.append(  # type: ignore[misc]
                args[0] if args else kwargs["hidden_states"]
            ),
            with_kwargs=True,
        )
        run(twin, inputs, max_new_tokens=1)
        entering.append(states[0])
    changed = (entering[0] != entering[1]).any(-1).reshape(-1, len(located)).any(0).to(located)
    # Learned separators, such as LLaVA-NeXT's newlines, share the placeholder and count as image.
    ids = prompt["input_ids"][0]
    separators = located & torch.isin(ids, ids[changed])
    expect(
        torch.equal(located, changed | separators),
        f"the located tokens are not those that carry the image, at positions "
        f"{(located != changed).nonzero().flatten().tolist()[:8]}",
    )
