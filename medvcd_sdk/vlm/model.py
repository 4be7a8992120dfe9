"""What `load` returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from medvcd_sdk.engine.encodings import EncodingCache, model_stamp
from medvcd_sdk.engine.request import check_count
from medvcd_sdk.engine.wrapped import Wrapped
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.loader import Prompter
from medvcd_sdk.plugin.registry import MethodSpec, make_method, read_settings
from medvcd_sdk.vlm.answer import Answer, Question, as_question
from medvcd_sdk.vlm.batching import batches
from medvcd_sdk.vlm.choices import check_threshold, spellings
from medvcd_sdk.vlm.prefixes import Prefixes
from medvcd_sdk.vlm.replies import Conversation, Replier
from medvcd_sdk.vlm.streaming import stream
from medvcd_sdk.vlm.text import Text

ABSTENTION = "I am not sure enough to answer."
CACHE_BYTES = 2**30
Reply = Callable[[Sequence[int], Sequence[Conversation]], list[Answer]]
"""From some questions' indices and their conversations to their answers."""


class VLM:
    """A wrapped model with its prompt template. One instance may serve many threads."""

    def __init__(
        self,
        wrapped: Wrapped,
        prompter: Prompter,
        threshold: float | None = None,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        check_threshold(threshold)
        check_count("cache_bytes", cache_bytes, least=0)
        self.wrapped, self.prompter, self.threshold = wrapped, prompter, threshold
        self.text = Text(prompter)
        self._encodings = EncodingCache(cache_bytes // 4)
        self._prefixes = Prefixes(cache_bytes - cache_bytes // 4)
        self._stamp = model_stamp(self.model)

    @property
    def model(self) -> Any:
        """The bare model."""
        return self.wrapped.unwrapped

    def clear_caches(self) -> None:
        """Forget every encoded image and prompt prefix."""
        self._encodings.clear()
        self._prefixes.clear()

    def replier(self, method: MethodSpec | None = None) -> Replier:
        """The machinery behind `ask`, under `method` or the one given to `load`."""
        if (stamp := model_stamp(self.model)) != self._stamp:
            self.clear_caches()
            self._stamp = stamp
        chosen = self.wrapped.method
        if method is not None:
            with self.text.lock:
                chosen = make_method(method).with_tokenizer(self.prompter.tokenizer)
        wrapped = self.wrapped.with_method(chosen)
        # Only here, behind the stamp's check: `self.wrapped` never sees a stale encoding.
        wrapped.encodings = self._encodings
        return Replier(wrapped, self.text, self._prefixes)

    def ask(
        self,
        image: Any,
        question: str,
        *,
        choices: Sequence[str] | None = None,
        examples: Sequence[tuple[Any, str, str]] = (),
        **settings: Any,
    ) -> Answer:
        """Answer a question about an image, a list of images or None. Settings: `ask_batch`."""
        return self.ask_batch([Question(image, question, choices, examples)], **settings)[0]

    def ask_batch(
        self,
        questions: Sequence[Question | tuple[Any, str]],
        *,
        method: MethodSpec | None = None,
        threshold: float | None = None,
        constrain: bool = True,
        batch_size: int = 8,
        on_progress: Callable[[int], None] | None = None,
        **settings: Any,
    ) -> list[Answer]:
        """The answers, in order. Questions on one image share its encoding and, if the model
        allows, its prefix.

        A question with choices is answered by the likeliest, or with `constrain=False` by a free
        reply beside their probabilities. An answer whose confidence is below `threshold` becomes
        an abstention. Other settings go to `generate`, and `seed` fixes its sampling.
        """
        check_count("batch_size", batch_size)
        threshold = self._threshold(method, threshold)
        asked = list(map(as_question, questions))
        reply = self._prepare(asked, method, settings, constrain)
        answers: dict[int, Answer] = {}
        # A search of its own holds many rows for each prompt already.
        searches = make_method(self.wrapped.method if method is None else method).search()
        singly = searches or not self.wrapped.adapter.ignores_padding
        for batch in batches(asked, 1 if singly else batch_size):
            conversations = self.text.conversations([asked[index] for index in batch])
            answers.update(zip(batch, reply(batch, conversations), strict=True))
            if on_progress:
                on_progress(len(batch))
        return [
            replace(answer, text=ABSTENTION, abstained=True)
            if answer.confidence < threshold
            else answer
            for _, answer in sorted(answers.items())
        ]

    def _threshold(self, method: MethodSpec | None, given: float | None) -> float:
        if given is None:
            given = self.threshold if method is None else read_settings(method).get("threshold")
        check_threshold(given)
        return given or 0

    def _prepare(
        self,
        asked: Sequence[Question],
        method: MethodSpec | None,
        settings: dict[str, Any],
        constrain: bool,
    ) -> Reply:
        """Refuse what can be refused before any work."""
        replier = self.replier(method)
        ways = [None if q.choices is None else spellings(self.text, q.choices) for q in asked]
        return lambda batch, conversations: replier.reply(
            conversations, [ways[index] for index in batch], settings, constrain
        )

    def stream(self, image: Any, question: str, **settings: Any) -> Iterator[str]:
        """The text of `ask`, as it is written."""
        replier = self.replier(settings.get("method"))
        search = {**replier.wrapped.method.generation_defaults, **settings}
        refused = {
            "beams; pass num_beams=1": search.setdefault("num_beams", 1) > 1,
            "`choices`": search.get("choices"),
            "`stopping_criteria`": "stopping_criteria" in search,
            "a threshold, as text once shown cannot be withdrawn; pass threshold=0": (
                self._threshold(settings.get("method"), settings.get("threshold"))
            ),
        }
        for what, asked in refused.items():
            if asked:
                raise UnsupportedError(f"An answer cannot be streamed with {what}.")
        ask = partial(self.ask, image, question, **{**search, "threshold": 0})
        return stream(ask, self.text, replier.stop_strings(settings))
