"""Reads a prompt once, however many beams or samples it has."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.engine import resume
from medvcd_sdk.engine.attention_state import spare_room
from medvcd_sdk.engine.forward import PassResult, Prefilled, SteeredModel
from medvcd_sdk.engine.passes import PromptPass
from medvcd_sdk.engine.plan import Plan
from medvcd_sdk.engine.prompt_attention import sees_ahead
from medvcd_sdk.engine.refusals import explaining_image_mismatch
from medvcd_sdk.engine.tokens import media_of, prompt_ids, real_tokens
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.hf import caches
from medvcd_sdk.hf.copying import WeightSharingCopy
from medvcd_sdk.hf.loop import PreparedCall
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import ATTENTION_NEEDS, Need, Step
from medvcd_sdk.store import map_tensors


def make_room(model: SteeredModel, length: int, device: torch.device) -> int:
    """Make the attention hold a pass that ends with token number `length`; return its keys."""
    if attention := model.attention:
        length += attention.queries - 1
        if length > attention.state.capacity:
            attention.state.reserve(length + -length % spare_room(device))
    return length


def forgetting_contrast_row(model: SteeredModel, cache: Any) -> AbstractContextManager[None]:
    """Drop the key and value that the enclosed pass stores for its contrast row, if it has one."""
    if not model.contrast_row:
        return nullcontext()
    return caches.forgetting_last_token(cache, model.adapter.image_cache_layers)


def prefill(
    plan: Plan,
    adapter: Adapter,
    copy: WeightSharingCopy,
    call: PreparedCall,
    studied: Mapping[str, Tensor],
) -> Prefilled:
    """Hook the call's `copy` of the model, and read the prompt up to the first new token."""
    method, cache, resumed = plan.method, _cache_of(plan, call), plan.resumed
    attention = None
    if plan.steers_attention:
        history = resumed.history if resumed and Need.HISTORY in method.needs else None
        real = real_tokens(plan.inputs)
        visual = plan.visual if method.needs & ATTENTION_NEEDS else None
        attention = plan.speed.attention(adapter, method, visual, real, plan.active, history)
    model = SteeredModel(adapter, method, call.generator, attention, studied)
    read: list[tuple[PromptPass, PassResult]] = []

    def forward(**inputs: Any) -> Any:
        now = _prompt_pass(plan, model, cache, inputs)
        with forgetting_contrast_row(model, cache):
            ran = model.run(inputs, now, now.real.new_zeros((), dtype=torch.long))
        read.append((now, ran))
        return ran.output

    in_prompt = model.contrast_row and not adapter.image_in_cross_attention
    with explaining_image_mismatch(
        new_turn=bool(resumed and media_of(adapter, plan.inputs)),
        repeats_image_token=bool(
            in_prompt and plan.visual is not None and plan.visual[:, -1].any()
        ),
    ):
        output = call.read_prompt(forward, cache)
    ((now, (_, step, embeddings)),) = read
    resume.remember(cache, _state(plan, model, copy, now, embeddings))
    prompts, count, active = len(call.prompt_ids), len(call.input_ids), plan.active
    if count > prompts:
        rows = torch.arange(count, device=step.logits.device) * prompts // count

        def spread(tensor: Tensor) -> Tensor:
            if not tensor.ndim or len(tensor) % prompts:
                return tensor
            return torch.unflatten(tensor, 0, (prompts, -1))[rows.to(tensor.device)].flatten(0, 1)

        cache.reorder_cache(rows)
        if attention:
            attention.state.reorder(rows)
        output, fields, active = map_tensors(spread, (output, vars(step), active))
        step = Step(**fields)
    return Prefilled(model, cache, output, step, active, now.notes.last_attention)


def _cache_of(plan: Plan, call: PreparedCall) -> Any:
    cache = call.arguments.get("cache")
    if cache is None:
        raise UnsupportedError(f"{type(call.generator).__name__} keeps no standard `cache`.")
    if plan.given_cache is not None and cache is not plan.given_cache:
        caches.take_over(plan.given_cache, cache)
        cache = plan.given_cache
    if plan.method.needs & {Need.REWIND, Need.REVIEW}:
        caches.keep_every_token(cache)
    return cache


def _prompt_pass(plan: Plan, model: SteeredModel, cache: Any, inputs: dict[str, Any]) -> PromptPass:
    tokens, mask = model.tokens(inputs), inputs.get(f"{model.prefix}attention_mask")
    length = caches.length_of(cache) + tokens.shape[1]
    located = model.attention.state.shared.per_key.get("visual") if model.attention else None
    if located is not None and located.shape[1] != length:
        raise UnsupportedError(
            f"The decoder reads {length} positions where the adapter located {located.shape[1]}. "
            "A model that inserts tokens, as prompt tuning does, needs its own adapter."
        )
    real = tokens.new_ones(tokens.shape[:2]) if mask is None else mask[:, -tokens.shape[1] :]
    return PromptPass(
        slot=length - 1,
        length=make_room(model, length, tokens.device),
        real=real.bool(),
        earlier_embeddings=plan.resumed.embeddings if plan.resumed else None,
        **(model.attention.schedule.next(0) if model.attention else {}),
    )


def _state(
    plan: Plan,
    model: SteeredModel,
    copy: WeightSharingCopy,
    now: PromptPass,
    embeddings: Tensor | None,
) -> resume.PromptState:
    media = media_of(model.adapter, plan.inputs)
    causal = "token_type_ids" not in plan.inputs
    if model.attention:
        queries = now.real.shape[1] + model.attention.queries - 1
        views = [keys for (cross, *_), keys in now.notes.visibilities.items() if not cross]
        causal = not any(sees_ahead(keys, queries) for keys in views)
    return resume.PromptState(
        ids=prompt_ids(plan.inputs)[:, :-1],
        real=real_tokens(plan.inputs)[:, :-1],
        # After a turn that added images, no one set of arguments describes them all.
        media=(plan.resumed.media if not media else {}) if plan.resumed else media,
        left_on_model=copy.tensors_set_during_forward(model.adapter.model),
        history=now.notes.history or None,
        embeddings=None if embeddings is None else embeddings[..., :-1, :],
        reusable=causal and plan.method.needs.isdisjoint(resume.STEERS_PROMPT),
    )
