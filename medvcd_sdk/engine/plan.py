"""Checks a call's arguments into one frozen value."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from medvcd_sdk.engine import refusals, resume
from medvcd_sdk.engine.attention import SteeredAttention
from medvcd_sdk.engine.forward import Prefilled
from medvcd_sdk.engine.resume import PromptState
from medvcd_sdk.engine.tokens import keep_tokens, real_tokens
from medvcd_sdk.errors import NoImageWarning, UnsupportedError
from medvcd_sdk.hf import caches
from medvcd_sdk.hf.loop import Kwargs, PreparedCall, end_tokens, generation_config
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import ATTENTION_NEEDS, Method, Need


class Runtime:
    """The places where a call may be made quicker. This one leaves them as they are."""

    compiles = False

    def attention(self, adapter: Adapter, *rest: Any) -> SteeredAttention:
        """A call's attention, from `SteeredAttention`'s arguments."""
        return SteeredAttention(adapter, *rest)

    def steps(
        self, plan: "Plan", call: PreparedCall, prompt: Prefilled
    ) -> Callable[..., Any] | None:
        """What runs the decoding passes in place of `Steps`, whose arguments it takes."""
        return None

    def drafts(self, adapter: Adapter, method: Method, config: Any) -> bool:
        """Whether a call with this generation config may read drafted tokens."""
        return False

    def wants_attention(self, adapter: Adapter) -> bool:
        """Whether the engine should compute the attention even if no method steers it."""
        return False

    def tuned(self, adapter: Adapter) -> AbstractContextManager[None]:
        """Encloses all use of a copy of the model, whose modules it may replace."""
        return nullcontext()


@dataclass(frozen=True)
class Plan:
    """One call, ready to run."""

    method: Method
    inputs: Kwargs
    """`generate`'s arguments, with any padding on the left."""
    repadded: bool
    """Whether the caller's had padding on the right."""
    given_cache: Any
    """The caller's cache, if any. It is among `inputs` only if it is to be used as it is."""
    resumed: PromptState | None
    """What that cache holds of this prompt."""
    visual: Tensor | None
    """The adapter's visual tokens, unless the method is off."""
    active: Tensor | None
    """The prompts that have an image, (batch,) bool; None if all have."""
    speed: Runtime
    steers_attention: bool
    """Whether the engine computes the attention, in the model's place."""
    drafts: bool
    """Whether the method, the search and the model's layout allow drafted tokens."""
    bit_exact: bool
    """Skip every optimisation, so that the logits equal the unwrapped model's."""

    def arguments(self) -> Kwargs:
        """`inputs`, in a form that `generate` may use up."""
        arguments = dict(self.inputs)
        if encoded := arguments.get("mm_encoder_outputs"):
            # Beam search expands these in place.
            arguments["mm_encoder_outputs"] = {kind: copy(out) for kind, out in encoded.items()}
        return arguments


def _with_inferred_mask(adapter: Adapter, inputs: Kwargs, config: Any) -> Kwargs:
    """As transformers would infer it, but in time for the engine to see the padding too."""
    ids, pad, ends = inputs.get("input_ids"), config.pad_token_id, config.eos_token_id
    unmasked = inputs.get("attention_mask") is None and not adapter.model.config.is_encoder_decoder
    if unmasked and isinstance(ids, Tensor) and pad is not None and pad not in end_tokens(ends):
        return inputs | {"attention_mask": (ids != pad).long()}
    return inputs


def make_plan(
    adapter: Adapter,
    method: Method,
    arguments: Kwargs,
    speed: Runtime | None,
    *,
    prompt_only: bool = False,
) -> Plan:
    """Refuse the call, or say how it runs. `adapter` is that of the call's copy of the model."""
    refusals.check_model(adapter, method)
    method = method.at_depth(len(adapter.layers)) if method.needs else method
    compiled = bool(speed and speed.compiles) and not prompt_only
    for name in ("num_beams", "num_return_sequences", "max_new_tokens"):
        if arguments.get(name) is not None:
            refusals.check_count(name, arguments[name])
    config = generation_config(adapter.model, arguments)
    inputs = _with_inferred_mask(adapter, arguments, config)
    refusals.check_call(adapter, method, inputs, config)
    if compiled and config.output_hidden_states:
        raise UnsupportedError("output_hidden_states needs compile=False.")
    real, cache, resumed = real_tokens(inputs), inputs.get("cache"), None
    decoder_only = not adapter.model.config.is_encoder_decoder
    repadded = decoder_only and not real[:, -1].all()
    if repadded:
        inputs = keep_tokens(adapter, inputs, real)
    used = cache is not None and caches.length_of(cache)
    if used and (method.needs or compiled or resume.state_of(cache)):
        inputs, resumed = resume.plan_resuming(adapter, method, inputs)
    visual = active = None
    if method.needs or compiled:
        visual = adapter.visual_tokens(inputs)
        refusals.check_images(adapter, inputs, visual[:, resumed.length if resumed else 0 :])
    if method.needs and visual is not None and not (has_image := visual.any(1)).all():
        active, rows = has_image, (~has_image).nonzero().flatten().tolist()
        if not prompt_only:
            message = f"Rows {rows} hold no image, so they are decoded without {method.name}."
            warnings.warn(message, NoImageWarning, stacklevel=5)
    steers = compiled or bool(method.needs & (ATTENTION_NEEDS | {Need.HIDDEN_STATES}))
    exact, speed = speed is None and not resumed, speed or Runtime()
    drafts = not prompt_only and speed.drafts(adapter, method, config)
    steers |= drafts or (not config.output_attentions and speed.wants_attention(adapter))
    return Plan(
        method=method,
        inputs=inputs,
        repadded=repadded,
        given_cache=cache,
        resumed=resumed,
        visual=visual,
        active=active,
        speed=speed,
        steers_attention=steers,
        drafts=drafts,
        bit_exact=exact,
    )
