"""lmms-eval's two kinds of model: `Chat` by default, and `Simple` under `--force_simple`."""

import json
import math
import os
import warnings
from collections.abc import Sequence
from itertools import count, groupby
from typing import Any

import torch
from lmms_eval.api.instance import GenerationResult, Instance, TokenCounts
from lmms_eval.api.model import lmms
from tqdm import tqdm
from transformers import GenerationConfig

from medvcd_sdk import Answer, Question, load
from medvcd_sdk.asking.forcing import teacher_forcing
from medvcd_sdk.errors import InputError, UnsupportedError
from medvcd_sdk.plugin.method import Need

# lmms-eval gives this stop to every task that names none, and it would cut a report short.
_FEWSHOT_DELIMITER = "\n\n"
_SEARCH = GenerationConfig().to_dict().keys()


class Chat(lmms):
    """A model under a decoding method. `--model_args` gives `load`'s arguments."""

    is_simple = False

    def __init__(
        self,
        pretrained: str,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        device: str | None = None,
        system_prompt: str | None = None,
        **load_arguments: Any,
    ) -> None:
        super().__init__()
        if not device and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
            device = f"cuda:{os.environ['LOCAL_RANK']}"
        arguments = {name: _literal(value) for name, value in load_arguments.items()}
        self.vlm = load(pretrained, **{"device_map": device, **arguments})
        self.device = self.vlm.model.device
        # As for lmms-eval's own models, it may name a file that holds the prompt.
        self.system = system_prompt and self._resolve_system_prompt(system_prompt)
        self.batch_size = int(batch_size) if str(batch_size).isdigit() else max_batch_size or 8

    def generate_until(self, requests: list[Instance]) -> list[GenerationResult]:
        """The reply to each request. One that cannot be answered is warned of, and fails alone."""
        answers: list[Answer] = []
        with tqdm(total=len(requests), disable=self.rank != 0, desc="Answering") as progress:
            for settings, alike in groupby(requests, self._settings):
                waiting = list(alike)
                # A batch at a time, since reading a document decodes its images.
                for start in range(0, len(waiting), self.batch_size):
                    batch = waiting[start : start + self.batch_size]
                    answers += self._ask([self._round(each) for each in batch], settings, "record")
                    progress.update(len(batch))
        if errors := [answer.error for answer in answers if answer.error]:
            message = f"{len(errors)} of {len(answers)} questions failed. The first: {errors[0]}"
            if len(errors) == len(answers):
                raise InputError(message)
            warnings.warn(message, stacklevel=1)
        return [
            GenerationResult(each.text, TokenCounts(each.prompt_tokens, len(each.token_ids)))
            for each in answers
        ]

    def generate_until_multi_round(self, requests: list[Instance]) -> list[list[str]]:
        """Each request's replies, round by round, until its task ends it."""
        return list(map(self._rounds, tqdm(requests, disable=self.rank != 0, desc="Answering")))

    def loglikelihood(self, requests: list[Instance]) -> list[GenerationResult]:
        """lmms-eval makes these requests only of a simple model."""
        raise UnsupportedError("This task scores given replies. Pass --force_simple.")

    def _rounds(self, request: Instance) -> list[str]:
        replies: list[str] = []
        messages, info = self._round(request), None
        for index in count(1):
            replies.append(self._ask([messages], self._settings(request), "raise")[0].text)
            following = self._round(
                request, round_idx=index, previous_output=[*replies], previous_round_info=info
            )
            if not isinstance(following, tuple) or following[1]:
                break
            messages, _, _, info = following
        return replies

    def _document(self, request: Instance) -> Any:
        index, task, split = request.args[-3:]
        return self.task_dict[task][split][index]

    def _round(self, request: Instance, **later: Any) -> Any:
        """The first round's messages or, of a later one: (messages, is over, replies, info)."""
        return request.args[1](self._document(request), **later)

    def _settings(self, request: Instance) -> dict[str, Any]:
        given = request.args[1 if self.is_simple else 2] or {}
        # The rest, such as image_aspect_ratio, are for particular models of lmms-eval's.
        settings = {name: given[name] for name in _SEARCH if given.get(name) is not None}
        warm = settings.get("temperature", 0) > 0
        if not settings.setdefault("do_sample", warm) or settings.get("temperature") == 0:
            settings["do_sample"] = False
            for name in ("temperature", "top_p", "top_k"):
                settings.pop(name, None)
        until = given.get("until") or []
        stops = [until] if isinstance(until, str) else until
        return settings | {"stop_strings": [s for s in stops if s and s != _FEWSHOT_DELIMITER]}

    def _ask(self, chats: Sequence[Any], settings: dict[str, Any], on_error: Any) -> list[Answer]:
        return self.vlm.ask_batch(
            [Question.from_messages(list(map(_message, chat))) for chat in chats],
            system=self.system,
            allow_blank=True,
            batch_size=self.batch_size,
            on_error=on_error,
            **settings,
        )


class Simple(Chat):
    """For tasks that score given replies, which lmms-eval does not put to a chat model."""

    is_simple = True

    def loglikelihood(self, requests: list[Instance]) -> list[GenerationResult]:
        """Each reply's loss under the method, and whether greedy search would write it.

        lmms-eval picks the least, so this is the mean negative log-probability of its tokens.
        """
        method = self.vlm.wrapped.method
        if method.search() or Need.REVIEW in method.needs:
            raise UnsupportedError(
                f"{method.name} revises or searches for its reply, and cannot score a given one. "
                "Use the task's generate_until version."
            )
        # Left bare, a pair is turned into a string by lmms-eval, which then fails to unpack it.
        waiting = tqdm(requests, disable=self.rank != 0, desc="Scoring")
        return [GenerationResult(self._loss(request)) for request in waiting]

    def _loss(self, request: Instance) -> tuple[float, bool]:
        reply = request.args[1]
        ids = self.vlm.text.ids(str(reply(self._document(request)) if callable(reply) else reply))
        chat, lead = self._round(request), teacher_forcing(lambda step: [ids[step]], len(ids))
        search = {"max_new_tokens": len(ids), "num_beams": 1, "stop_strings": None, "threshold": 0}
        led, free = (self._ask([chat], search | more, "raise")[0] for more in (lead, {}))
        loss = -math.log(led.confidence) if led.confidence else math.inf
        return loss, tuple(free.token_ids) == ids

    def _round(self, request: Instance, **later: Any) -> Any:
        document = self._document(request)
        if not later:
            return _turn(request.args[2](document), request.args[0])
        images, text, *rest = request.args[3](document, **later)
        return (_turn(images, text), *rest)


def _turn(images: Any, text: str) -> list[dict[str, Any]]:
    parts = [{"type": "image", "url": image} for image in images or ()]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def _message(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(content := message["content"], str):
        return message
    # lmms-eval takes any file that is not a picture for a video, DICOM too. `ask` tells which.
    parts = [p if p["type"] == "text" else {"type": "image", "image": p["url"]} for p in content]
    return {"role": message["role"], "content": parts}


def _literal(value: Any) -> Any:
    """lmms-eval reads numbers and booleans, and leaves JSON as text."""
    is_json = isinstance(value, str) and (value[:1] in ("{", "[") or value == "null")
    return json.loads(value) if is_json else value
