"""Which calls may draft tokens: those in which a packed pass computes what single steps would."""

from math import inf
from typing import Any

from transformers import DynamicCache

from medvcd_sdk.engine.forward import Prefilled
from medvcd_sdk.engine.plan import Plan
from medvcd_sdk.engine.schedule import Schedule
from medvcd_sdk.engine.tokens import prompt_ids, real_tokens
from medvcd_sdk.hf.caches import length_of
from medvcd_sdk.hf.loop import PreparedCall
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Method, Need
from medvcd_sdk.speed.compiler import why_not_static
from medvcd_sdk.speed.growing import is_observed

_PACKABLE = {Need.LOGITS, Need.BIAS, Need.HISTORY, Need.CONTRAST_ROW}


def call_allows(adapter: Adapter, method: Method, config: Any) -> bool:
    """As far as can be told before the prompt is read."""
    row = method.contrast_row() if Need.CONTRAST_ROW in method.needs else None
    return (
        method.accepts_drafts
        and method.needs <= _PACKABLE
        and (not row or (row.stop_layer is None and row.shortcut is None))
        and Schedule(method).quiet_passes(1) > 1
        and config.get_generation_mode().value == "greedy_search"
        and config.max_new_tokens not in (1, 2)
        and not (config.output_attentions or config.output_hidden_states)
        and not (adapter.image_in_cross_attention or adapter.mixers)
        and not why_not_static(adapter, method)
        # LLM.int8 picks its outliers among all the tokens of a pass.
        and not any(map(is_observed, [*adapter.decoder.modules(), adapter.head]))
    )


def prompt_allows(call: PreparedCall, prompt: Prefilled) -> bool:
    """Whether positions alone tell the tokens apart, for as long as the answer may grow."""
    attention, model = prompt.model.attention, prompt.model.adapter.model
    longest = length_of(prompt.cache) + call.config.max_length - call.input_ids.shape[1]
    return (
        attention is not None
        and attention.by_mask_alone
        and longest < _plain_span(model)
        and call.first_step_inputs(prompt.output).get("position_ids") is not None
    )


def _plain_span(model: Any) -> float:
    """The length from which a layer's window slides, or its rotary scaling follows the length."""
    layers = DynamicCache(config=model.config).layers
    spans = [getattr(layer, "sliding_window", inf) for layer in layers]
    text = model.config.get_text_config(decoder=True)
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *(part for part in rope.values() if isinstance(part, dict))):
        if each.get("rope_type") in ("dynamic", "longrope"):
            spans.append(each.get("original_max_position_embeddings", text.max_position_embeddings))
    return min(spans, default=inf)


def prompt_texts(plan: Plan, prompt: Prefilled) -> list[list[int]]:
    """The tokens of each prompt, without its padding and its images."""
    ids, words = prompt_ids(plan.inputs), real_tokens(plan.inputs)
    visual = prompt.model.adapter.visual_tokens(plan.inputs) if plan.visual is None else plan.visual
    if not ids.shape == words.shape == visual.shape:
        return [[] for _ in prompt.step.logits]
    rows = ids.where(words & ~visual, -1).tolist()
    return [[token for token in row if token >= 0] for row in rows]
