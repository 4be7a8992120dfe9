"""The work that is timed. The first arm of each is the bare model's stock `generate`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from medvcd_sdk.bench.measuring import COMPILED, Arm, Outcome, now
from medvcd_sdk.engine.wrapped import Wrapped
from medvcd_sdk.hf.copying import WeightSharingCopy
from medvcd_sdk.hf.encodings import EncodingCache
from medvcd_sdk.plugin.method import Method
from medvcd_sdk.vlm.answer import Question
from medvcd_sdk.vlm.model import VLM

STOCK = "generate"
_REQUEST = "Describe the findings in this image as a radiology report."
_HISTORY = "The earlier study showed clear lungs and a heart of normal size. "


def report_prompt(vlm: VLM, image: Any, tokens: int, rows: int = 1) -> dict[str, Any]:
    """A request for a report, lengthened with history to about `tokens` tokens."""

    def encode(sentences: int, rows: int) -> dict[str, Any]:
        question = Question(image, _HISTORY * sentences + _REQUEST)
        return vlm.replier().encode(vlm.text.conversations([question] * rows), 1)

    bare, longer = (encode(sentences, 1)["input_ids"].shape[1] for sentences in (0, 1))
    return encode(max(0, round((tokens - bare) / (longer - bare))), rows)


def timed_generate(model: Callable[[], Any], inputs: Mapping[str, Any], **search: Any) -> Outcome:
    """Generate exactly `max_new_tokens`, noting when the first of them came."""
    stamps: list[float] = []

    def first_token(input_ids: Tensor, scores: Tensor) -> Tensor:
        if not stamps:
            stamps.append(now())
        return scores

    tokens = search["max_new_tokens"]
    fixed = {"do_sample": False, "min_new_tokens": tokens, "logits_processor": [first_token]}
    model().generate(**inputs, **fixed | search)
    return Outcome(tokens * len(inputs["input_ids"]), now() - stamps[0])


def decoding_arms(
    wrapped: Wrapped,
    inputs: Mapping[str, Any],
    methods: Sequence[Method],
    *,
    new_tokens: int,
    beams: int,
) -> list[Arm]:
    """A fixed number of new tokens. Every arm finds its image encoded, and reads its prompt."""
    encodings = wrapped.encodings = wrapped.encodings or EncodingCache(sys.maxsize)
    compiler = wrapped.compiler
    stock = WeightSharingCopy(wrapped.unwrapped).model
    encodings.install(stock)

    def arm(name: str, model: Callable[[], Any], warm_up: int = 4) -> Arm:
        run = partial(timed_generate, model, inputs, num_beams=beams)
        return Arm(
            name,
            partial(run, max_new_tokens=new_tokens),
            partial(run, max_new_tokens=min(new_tokens, warm_up)),
            lambda: compiler.seconds if compiler else 0.0,
        )

    ours = partial(Wrapped, wrapped.unwrapped, adapter=wrapped.adapter, encodings=encodings)
    arms = [arm(STOCK, lambda: stock)]
    arms += [
        arm(method.name, partial(ours, method))
        for method in methods
        if method.needs or not compiler
    ]
    for method in methods if compiler else ():
        # A step that refreshes has a graph of its own, compiled when it is first reached.
        first = next(filter(method.refreshes, range(2, new_tokens)), 2)
        compiled = partial(ours, method, compiler=compiler)
        arms.append(arm(method.name + COMPILED, compiled, first + 2))
    return arms


def answering_arms(
    vlm: VLM, questions: Sequence[Question], methods: Sequence[Method], **search: Any
) -> list[Arm]:
    """From image files to text, with nothing cached: a loop over `generate`, then `ask_batch`."""

    replier, stock = vlm.replier("plain"), {"do_sample": False, **search}
    if stops := list(vlm.prompter.stop_strings):
        stock |= {"stop_strings": stops, "tokenizer": vlm.prompter.tokenizer}

    def loop(questions: Sequence[Question]) -> Outcome:
        tokens = 0
        for question in questions:
            inputs = replier.encode(vlm.text.conversations([question]), search["max_new_tokens"])
            start = 1 if vlm.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
            ids = vlm.model.generate(**inputs, **stock)[0, start:].tolist()
            vlm.text.decode(ids)
            tokens += len(ids)
        return Outcome(tokens)

    def ask(method: Method, questions: Sequence[Question]) -> Outcome:
        vlm.clear_caches()
        answers = vlm.ask_batch(questions, method=method, **search)
        return Outcome(sum(len(a.token_ids) + (a.stop_reason == "end") for a in answers))

    runs = {STOCK: loop} | {method.name: partial(ask, method) for method in methods}
    return [
        Arm(name, partial(run, questions), partial(run, questions[:1]))
        for name, run in runs.items()
    ]
