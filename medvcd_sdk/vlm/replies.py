"""From conversations to answers, for a model that generates."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import StopStringCriteria

from medvcd_sdk.engine.request import check_count
from medvcd_sdk.engine.tokens import real_tokens
from medvcd_sdk.engine.wrapped import Wrapped
from medvcd_sdk.errors import InputError, OptionError, UnsupportedError
from medvcd_sdk.plugin.loader import Turn
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.vlm.answer import Answer, StopReason
from medvcd_sdk.vlm.choices import Tokens, choice_probabilities
from medvcd_sdk.vlm.prefixes import Prefixes
from medvcd_sdk.vlm.text import Text
from medvcd_sdk.vlm.trace import Trace

Conversation = Sequence[Turn]
Spellings = dict[str, set[Tokens]]

MAX_NEW_TOKENS = 256
_FORCED_ROWS = 16
_ONE_ANSWER = ("num_return_sequences", 1)
_ONE_GREEDY_STEP = {"max_new_tokens": 1, "num_beams": 1}
# transformers samples from torch's global generator, so calls that sample take turns.
_SAMPLING = threading.Lock()


@contextmanager
def _sampling(seed: int | None) -> Iterator[None]:
    with _SAMPLING, torch.random.fork_rng(enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield


@dataclass(frozen=True)
class Replier:
    wrapped: Wrapped
    text: Text
    prefixes: Prefixes

    def inputs(self, conversations: Sequence[Conversation], new_tokens: int) -> dict[str, Any]:
        """The arguments of `generate`, on a cached prefix if the prompts share one."""
        images = [[image for turn in turns for image in turn.images] for turns in conversations]
        if images[0] and Prefixes.serve(self.wrapped) and all(i == images[0] for i in images):
            with self.text.lock:
                rows = list(map(dict, self.text.prompter.encode_each(conversations)))
            rows = [self._placed(row, conversations[:1], new_tokens) for row in rows]
            if batch := self.prefixes.batch(self.wrapped, rows):
                return batch
            if len(rows) == 1:
                return rows[0]
        return self.encode(conversations, new_tokens)

    def encode(self, conversations: Sequence[Conversation], new_tokens: int) -> dict[str, Any]:
        return self._placed(self.text.encode(conversations), conversations, new_tokens)

    def _placed(
        self, inputs: dict[str, Any], conversations: Sequence[Conversation], new_tokens: int
    ) -> dict[str, Any]:
        """On the model's device, once it is known that they fit and hold their images."""
        model = self.wrapped.adapter.model
        length = int(real_tokens(inputs).sum(1).max())
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        room = 0 if model.config.is_encoder_decoder else new_tokens
        if context and length + room > context:
            raise InputError(
                f"The prompt's {length:,} tokens and up to {room:,} new ones exceed the model's "
                f"context of {context:,}. Use fewer images or tiles, less text, or a smaller "
                "max_new_tokens."
            )
        located = self.wrapped.adapter.visual_tokens(inputs).any(1).tolist()
        for turns, found in zip(conversations, located, strict=True):
            if turns[-1].images and not found:
                raise UnsupportedError(
                    "The prompt template left the image out. Add the checkpoint's chat template."
                )
        # accelerate's hooks place the inputs of a model whose first weights are offloaded.
        device = "cpu" if model.device.type == "meta" else model.device
        return {
            name: value.to(device, model.dtype if value.is_floating_point() else None)
            if isinstance(value, Tensor)
            else value
            for name, value in inputs.items()
        }

    def stop_strings(self, settings: dict[str, Any]) -> list[str]:
        """The template's and the caller's; `stop_strings=None` turns both off."""
        if (extra := settings.get("stop_strings", [])) is None:
            return []
        return [
            *self.text.prompter.stop_strings,
            *(extra if isinstance(extra, list | tuple) else [extra]),
        ]

    def _generate(
        self, conversations: Sequence[Conversation], settings: dict[str, Any]
    ) -> tuple[list[list[int]], Trace]:
        stops = self.stop_strings(settings)
        settings = {"do_sample": False, "max_new_tokens": MAX_NEW_TOKENS, **settings}
        settings.pop("stop_strings", None)
        seed, most = settings.pop("seed", None), settings["max_new_tokens"]
        check_count("max_new_tokens", most)
        check_count("seed", seed or 0, least=0)
        for name in ("num_return_sequences", "return_dict_in_generate", "generation_config"):
            if settings.get(name) not in (None, False) and (name, settings[name]) != _ONE_ANSWER:
                raise OptionError(
                    f"`ask` takes no `{name}`: it returns one Answer, and takes the search's "
                    "settings one by one. For more, call `vlm.wrapped.generate`."
                )
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise OptionError("`stop_strings` must be strings that are not empty.")
        if stops:
            with self.text.lock:
                criterion = StopStringCriteria(self.text.prompter.tokenizer, stops)
            settings["stopping_criteria"] = [*(settings.get("stopping_criteria") or []), criterion]
        trace = Trace(len(conversations), self.wrapped.method)
        arguments = self.inputs(conversations, most) | trace.arguments(settings)
        with _sampling(seed) if settings["do_sample"] else torch.no_grad():
            output = self.wrapped.generate(**arguments)
        return getattr(output, "sequences", output)[:, trace.start :].tolist(), trace

    def reply(
        self,
        conversations: Sequence[Conversation],
        choices: Sequence[Spellings | None],
        settings: dict[str, Any],
        constrain: bool,
    ) -> list[Answer]:
        method = self.wrapped.method
        picks = constrain and all(choices)
        if method.search() and any(choices):
            if constrain:
                raise UnsupportedError(
                    f"{method.name} searches for a reply and gives choices no probability. "
                    "Ask without `choices`."
                )
            choices = [None] * len(choices)
        rows, trace = self._generate(conversations, settings | (_ONE_GREEDY_STEP if picks else {}))
        answers = []
        for row, (turns, ways) in enumerate(zip(conversations, choices, strict=True)):
            applied = method.name if any(turn.images for turn in turns) else "plain"
            answer = self._read(rows[row], trace, row, settings, applied)
            if ways:
                scores = choice_probabilities(ways, self._score(turns, ways, trace.first[row]))
                best = max(scores, key=scores.__getitem__)
                answer = Answer(best, applied, "choice") if constrain else answer
                answer = replace(answer, choices=scores, confidence=scores[best])
            answers.append(answer)
        return answers

    def _read(
        self, ids: list[int], trace: Trace, row: int, settings: dict[str, Any], method: str
    ) -> Answer:
        ends = settings.get("eos_token_id", self.wrapped.generation_config.eos_token_id)
        ends = torch.tensor([] if ends is None else ends).flatten().tolist()
        full = len(ids) == settings.get("max_new_tokens", MAX_NEW_TOKENS)
        reason: StopReason = "length" if full else "stopped"
        if stopped := trace.stop(row, ids):
            ids = ids[: stopped[0]]
            reason = "stop_string" if isinstance(stopped[1], StopStringCriteria) else "stopped"
        if ended := [index for index, token in enumerate(ids) if token in ends]:
            ids, reason = ids[: ended[0]], "end"
        text, pieces = self.text.decode(ids), self.text.pieces(ids)
        for stop in self.stop_strings(settings):
            if stop in text:
                text, reason = text[: text.index(stop)], "stop_string"
        while reason == "stop_string" and pieces and len("".join(pieces[:-1])) >= len(text):
            pieces.pop()
        ids = ids[: len(pieces)]
        logs, dependence = zip(*trace.evidence(row, ids), strict=True) if ids else ((), (None,))
        # A row that stops early has missed the words too, so it does not measure the image's part.
        steering = self.wrapped.method
        early = (
            Need.CONTRAST_ROW in steering.needs and steering.contrast_row().stop_layer is not None
        )
        measured = method != "plain" and not early and None not in dependence
        return Answer(
            text.strip(),
            method,
            reason,
            token_ids=ids,
            tokens=pieces,
            probabilities=[math.exp(log) for log in logs],
            image_dependence=list(dependence) if measured else None,
            confidence=math.exp(sum(logs) / len(logs)) if logs else 0.0,
        )

    def _score(self, turns: Conversation, ways: Spellings, first: Tensor) -> dict[Tokens, float]:
        """The log-probability of every spelling. Those of several tokens are decoded by force."""
        paths = sorted(set().union(*ways.values()), key=lambda ids: (len(ids), ids))
        found: dict[Tokens, float] = {ids: float(first[ids[0]]) for ids in paths if len(ids) == 1}
        longer = paths[len(found) :]
        for start in range(0, len(longer), _FORCED_ROWS):
            batch = longer[start : start + _FORCED_ROWS]
            force = Force(batch)
            settings = {
                "max_new_tokens": len(batch[-1]),
                "num_beams": 1,
                "logits_processor": [force],
            }
            _, trace = self._generate([turns] * len(batch), settings | {"stop_strings": None})
            for row, ids in enumerate(batch):
                found[ids] = sum(step.log_probability for step in trace.evidence(row, list(ids)))
        return found


class Force:
    """A logits processor that makes each row spell its own tokens."""

    def __init__(self, paths: Sequence[Tokens]) -> None:
        self.paths, self.step = paths, 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = [ids[min(self.step, len(ids) - 1)] for ids in self.paths]
        self.step += 1
        forced = torch.full_like(scores, -torch.inf)
        forced[range(len(tokens)), tokens] = 0
        return forced
