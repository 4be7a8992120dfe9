"""The work that is timed. The first arms of each are the bare model's stock `generate`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product
from typing import Any

import psutil
import torch
from torch import Tensor

from medvcd_sdk.asking.answer import Question
from medvcd_sdk.bench.measuring import COMPILED, STOCK, RunOutput, TimedArm, now
from medvcd_sdk.engine.wrapped import Wrapped
from medvcd_sdk.hf.copying import WeightSharingCopy
from medvcd_sdk.hf.encodings import EncodingCache
from medvcd_sdk.ops.precision import must_widen
from medvcd_sdk.plugin.method import Method
from medvcd_sdk.store import map_tensors
from medvcd_sdk.vlm.model import VLM

REQUEST = "Describe the findings in this image as a radiology report."
_TRIAL_TOKENS = 16
_HISTORY = "The earlier study showed clear lungs and a heart of normal size. "


def stock_models(model: Any) -> dict[str, Any]:
    """The bare model, by its arm's name. Also a copy in the other usual precision, wherever that
    could be the quicker one and there is room for it."""
    models, other = [model], torch.bfloat16 if model.dtype.itemsize > 2 else torch.float32
    on_cpu = model.device.type == "cpu"
    free = psutil.virtual_memory().available if on_cpu else torch.cuda.mem_get_info(model.device)[0]
    fits = 8 * sum(weight.numel() for weight in model.parameters()) < free
    if fits and (on_cpu or other != torch.float32) and not getattr(model, "is_quantized", False):
        models.append(deepcopy(model).to(other))
        # A processor that must widen 16 bits takes several times as long in them.
        models = [each for each in models if not must_widen(next(each.parameters()))]
    return {f"{STOCK}, {str(each.dtype).removeprefix('torch.')}": each for each in models}


def _cast(inputs: Mapping[str, Any], dtype: torch.dtype) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, dict(inputs))


def report_prompt(vlm: VLM, image: Any, tokens: int, rows: int = 1) -> dict[str, Any]:
    """A request for a report, lengthened with history to about `tokens` tokens."""

    def encode(sentences: int, rows: int) -> dict[str, Any]:
        question = Question(image, _HISTORY * sentences + REQUEST)
        return vlm.replier().encode(vlm.text.conversations([question] * rows), 1)

    bare, longer = (encode(sentences, 1)["input_ids"].shape[1] for sentences in (0, 1))
    return encode(max(0, round((tokens - bare) / (longer - bare))), rows)


def timed_generate(model: Any, inputs: Mapping[str, Any], **search: Any) -> RunOutput:
    """Generate exactly `max_new_tokens`, noting when the first of them came."""
    stamps: list[float] = []

    def first_token(input_ids: Tensor, scores: Tensor) -> Tensor:
        if not stamps:
            stamps.append(now())
        return scores

    tokens = search["max_new_tokens"]
    fixed = {"do_sample": False, "eos_token_id": None, "logits_processor": [first_token]}
    model.generate(**inputs, **fixed | search)
    return RunOutput(tokens * len(inputs["input_ids"]), now() - stamps[0])


def decoding_arms(
    wrapped: Wrapped,
    inputs: Mapping[str, Any],
    methods: Sequence[Method],
    *,
    new_tokens: int,
    beams: int,
) -> list[TimedArm]:
    """A fixed number of new tokens. Every arm finds its image encoded, and reads its prompt."""
    encodings = wrapped.encodings = wrapped.encodings or EncodingCache(sys.maxsize)
    compiler = wrapped.compiler

    def arm(name: str, model: Any, warm_up: int = 4) -> TimedArm:
        def run(**search: Any) -> RunOutput:
            if isinstance(model, Wrapped):
                model.clear_caches()  # Or each run would be drafted from the one before.
            return timed_generate(model, _cast(inputs, model.dtype), num_beams=beams, **search)

        return TimedArm(
            name,
            partial(run, max_new_tokens=new_tokens),
            partial(run, max_new_tokens=warm_up),
            lambda: compiler.seconds if compiler else 0.0,
            model=model,
        )

    # A GPU plans its attention once for each length, and records a graph for each size of cache.
    warm_up = min(new_tokens, 4) if wrapped.device.type == "cpu" else new_tokens
    arms = []
    for name, model in stock_models(wrapped.unwrapped).items():
        stock = WeightSharingCopy(model).model
        encodings.install(stock)
        arms.append(arm(name, stock, warm_up))
    for suffix, how in ({"": None} | ({COMPILED: compiler} if compiler else {})).items():
        for method in methods:
            ours = Wrapped(
                wrapped.unwrapped, method, wrapped.adapter, how, encodings, wrapped.drafts
            )
            arms.append(arm(method.name + suffix, ours, warm_up))
    return arms


@dataclass(frozen=True)
class Work:
    """Questions to answer from their image files."""

    rounds: Sequence[Sequence[Question]]
    """Those of each run."""
    rows: int
    """How many of them stock `generate` takes at once."""
    search: Mapping[str, Any]
    earlier: Sequence[Question] = ()
    """Answered before the first run, and not timed."""
    trial: Sequence[Question] = ()
    """For warming up. Without any, the one round is repeated, with the caches emptied."""

    def arm(
        self,
        name: str,
        answer: Callable[..., RunOutput],
        forget: Callable[[], None] = lambda: None,
        **fields: Any,
    ) -> TimedArm:
        """`answer` takes questions, and any `max_new_tokens`. `forget` empties its caches."""
        rounds, is_stock = cycle(self.rounds), name.startswith(STOCK)
        trial = (self.trial or self.rounds[0])[: 1 if is_stock else self.rows]

        def warm_up() -> None:
            # The second trial is drafted from the first, which takes other code.
            for _ in range(1 if is_stock else 2):
                answer(trial, max_new_tokens=min(_TRIAL_TOKENS, self.search["max_new_tokens"]))
            forget()
            for start in range(0, 0 if is_stock else len(self.earlier), self.rows):
                answer(self.earlier[start : start + self.rows])

        def run() -> RunOutput:
            if not self.trial:
                forget()
            return answer(next(rounds))

        return TimedArm(name, run, warm_up, **fields)


def stock_arms(vlm: VLM, work: Work) -> list[TimedArm]:
    """From image files to text, by `generate` in a loop."""
    replier, stock = vlm.replier("plain"), {"do_sample": False, **work.search}
    if stops := replier.stop_strings(dict(work.search)):
        stock |= {"stop_strings": stops, "tokenizer": vlm.prompter.tokenizer}

    def loop(model: Any, questions: Sequence[Question], **fewer: Any) -> RunOutput:
        tokens = 0
        for first in range(0, len(questions), work.rows):
            turns = vlm.text.conversations(questions[first : first + work.rows])
            inputs = _cast(replier.encode(turns, stock["max_new_tokens"]), model.dtype)
            start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
            for ids in model.generate(**inputs, **stock | fewer)[:, start:].tolist():
                vlm.text.decode(ids)
                tokens += len(ids)
        return RunOutput(tokens)

    models = stock_models(vlm.model).items()
    return [work.arm(name, partial(loop, model), model=model) for name, model in models]


def with_own_caches(vlm: VLM, *, compiled: bool) -> tuple[VLM, Callable[[], None]]:
    """A twin that learns nothing from other arms, and what makes it forget its own answers."""
    twin, sources = VLM(vlm.wrapped.with_method("plain"), vlm.prompter), vlm.wrapped.drafts
    twin.wrapped.compiler = vlm.wrapped.compiler if compiled else None

    def forget() -> None:
        twin.forget_images()
        twin.wrapped.drafts = sources and sources.without_answers()

    forget()
    return twin, forget


def answering_arms(vlm: VLM, work: Work, methods: Sequence[Method]) -> list[TimedArm]:
    """From image files to text, by `ask_batch`."""

    def ask(asked: VLM, method: Method, questions: Sequence[Question], **fewer: Any) -> RunOutput:
        settings = {"batch_size": max(work.rows, 8), "on_error": "raise", **work.search, **fewer}
        answers = asked.ask_batch(questions, method=method, check=False, **settings)
        return RunOutput(sum(len(a.token_ids) + (a.stop_reason == "end") for a in answers))

    arms, compiler = [], vlm.wrapped.compiler
    seconds = (lambda: compiler.seconds) if compiler else float
    for suffix, method in product(["", COMPILED] if compiler else [""], methods):
        twin, forget = with_own_caches(vlm, compiled=bool(suffix))
        answer = partial(ask, twin, method)
        arms.append(work.arm(method.name + suffix, answer, forget, compile_seconds=seconds))
    return arms
