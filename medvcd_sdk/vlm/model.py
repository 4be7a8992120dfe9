"""What `load` returns."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, Self

from PIL.Image import Image

from medvcd_sdk.asking.answer import Answer, Question, as_question, check_choices
from medvcd_sdk.asking.batching import batches, check_on_error, failed_answer, failing_alone
from medvcd_sdk.asking.generating import check_settings
from medvcd_sdk.asking.messages import Exchange, read_template
from medvcd_sdk.asking.prefixes import Prefixes
from medvcd_sdk.asking.replies import Replier
from medvcd_sdk.asking.studies import Studies, slices_shown, sources_of
from medvcd_sdk.asking.text import Text
from medvcd_sdk.calibration import Calibration
from medvcd_sdk.checking.answers import AnswerCheck, awaits_the_image
from medvcd_sdk.checking.calibrated import Checker
from medvcd_sdk.checking.grounded import Grounded
from medvcd_sdk.checking.photographs import is_calibrated_on
from medvcd_sdk.checking.verifier import Verifier
from medvcd_sdk.claims import Claim, Synonyms, Verification
from medvcd_sdk.engine.refusals import check_count
from medvcd_sdk.engine.wrapped import Wrapped, wrap
from medvcd_sdk.errors import InputError, OptionError, UnsupportedError
from medvcd_sdk.hf.encodings import EncodingCache, model_stamp
from medvcd_sdk.hf.loop import end_tokens
from medvcd_sdk.plugin.dual import DualPrompter
from medvcd_sdk.plugin.loader import Prompter
from medvcd_sdk.plugin.method import Method
from medvcd_sdk.plugin.registry import MethodSpec, make_method
from medvcd_sdk.prompts import Choices, Messages, Template, kind_of
from medvcd_sdk.vlm.streaming import OnText, ShouldStop, Stream, Watcher
from medvcd_sdk.vlm.tuned import Tuned, check_scale, check_threshold, is_below

ABSTENTION = "I am not sure enough to answer."
CACHE_BYTES = 2**30
Reply = Callable[[Sequence[Question]], list[Answer]]
"""From a batch of questions to their answers."""


class VLM:
    """A wrapped model with its prompt template. One instance may serve many threads."""

    def __init__(
        self,
        wrapped: Wrapped,
        prompter: Prompter,
        tuned: Tuned | None = None,
        cache_bytes: int = CACHE_BYTES,
        synonyms: Synonyms | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        check_count("cache_bytes", cache_bytes, least=0)
        self.wrapped, self.prompter = wrapped, prompter
        self._tuned, self._cache_bytes = tuned or Tuned(), cache_bytes
        self.threshold = self._tuned.threshold
        """Below this confidence an answer is an abstention, unless a call gives its own."""
        self.synonyms = synonyms
        """The names that claims give to findings. None is the built-in list alone."""
        self.text = Text(prompter)
        self._encodings = EncodingCache(cache_bytes // 4)
        self._prefixes = Prefixes(cache_bytes - cache_bytes // 4)
        # One object, since `with_template_options` shares it along with the caches.
        self._cached = SimpleNamespace(stamp=model_stamp(self.model))
        self.checker: Checker | None = None
        """The calibration with its witnesses, if there is one."""
        if calibration:
            self.use_calibration(calibration)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has no locks, compiled code or caches, which hold patient data."""
        wrapped, calibration = self.wrapped, self.checker and self.checker.calibration
        return {
            "wrap": (self.model, wrapped.method, wrapped.adapter, bool(wrapped.compiler)),
            "draft": wrapped.drafts is not None,
            "rest": (self.prompter, self.tuned(), self._cache_bytes, self.synonyms, calibration),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        model, method, adapter, compiled = state["wrap"]
        wrapped = wrap(model, method, adapter=adapter, compile=compiled, draft=state["draft"])
        VLM.__init__(self, wrapped, *state["rest"])

    @property
    def model(self) -> Any:
        """The bare model."""
        return self.wrapped.unwrapped

    def clear_caches(self) -> None:
        """Forget the images, and all text that tokens are drafted from."""
        self.wrapped.clear_caches()
        self.forget_images()

    def forget_images(self) -> None:
        """Forget every encoded image and prompt prefix."""
        self._encodings.clear()
        self._prefixes.clear()

    def draft_from(self, reports: Iterable[str]) -> None:
        """Also draft tokens from these texts, such as past reports. That only saves time: the model
        checks each drafted token, and writes none that it would not have chosen."""
        if self.wrapped.drafts is None:
            raise OptionError("This model drafts no tokens. Load it with drafting on.")
        if isinstance(reports, str | os.PathLike):
            raise InputError("`draft_from` takes a list of texts. For a table, use `read_reports`.")
        self.replier()  # Or a change of the weights, noticed later, would clear these too.
        for report in reports:
            ids = self.text.ids(report) if str(report).strip() else ()
            self.wrapped.drafts.supplied.add(ids)

    def use_calibration(self, calibration: Calibration) -> None:
        """Load its witnesses, and check claims with it from now on. It brings its own synonyms."""
        if isinstance(self.prompter, DualPrompter):
            raise UnsupportedError("A dual encoder writes no reports for a calibration to check.")
        if self.synonyms and self.synonyms.own != calibration.synonyms:
            raise OptionError(
                "A calibration holds the synonyms that it was made with. Leave `synonyms` out, or "
                "calibrate again with these."
            )
        self.synonyms = Synonyms(calibration.synonyms) if calibration.synonyms else None
        self.checker = Checker(calibration, self)

    def with_template_options(self, /, **options: Any) -> Self:
        """This model under options of its chat template, such as `enable_thinking=False`.

        The two share their weights and caches, so it costs little to call for each question.
        """
        if (text := self.text.with_template_options(options)) is self.text:
            return self
        with text.lock:
            wrapped = self.wrapped.with_method(self.wrapped.method.with_prompter(text.prompter))
        other = object.__new__(type(self))
        vars(other).update(vars(self), text=text, prompter=text.prompter, wrapped=wrapped)
        return other

    def replier(self, method: MethodSpec | None = None) -> Replier:
        """The machinery behind `ask`, under `method` or the one given to `load`."""
        if (stamp := model_stamp(self.model)) != self._cached.stamp:
            self.clear_caches()
            if self.checker:
                self.checker.check_model(self.model)
            self._cached.stamp = stamp
        chosen = self.wrapped.method
        if method is not None:
            with self.text.lock:
                chosen = make_method(method).with_prompter(self.prompter)
        if self.synonyms and isinstance(chosen, Grounded):
            chosen = replace(chosen, synonyms=self.synonyms)
        wrapped = self.wrapped.with_method(chosen)
        # Only here, behind the stamp's check: `self.wrapped` never sees a stale encoding.
        wrapped.encodings = self._encodings
        return Replier(wrapped, self.text, self._prefixes)

    def is_calibrated_on(self, images: Sequence[Image]) -> bool:
        """Whether the support of everyday objects is calibrated for this model on these images."""
        return is_calibrated_on(self, images)

    def method_for(self, images: Sequence[Image], method: MethodSpec | None = None) -> Method:
        """The method as it applies to a question on these images."""
        chosen = self.replier(method).wrapped.method
        if awaits_the_image(chosen) and not self.checker and self.is_calibrated_on(images):
            return replace(chosen, calibrated_for="objects")
        return chosen

    def tuned(self, method: MethodSpec | None = None) -> Tuned:
        """The threshold, prompts and search that apply to a call that names `method`.

        Those of `method`, if it is a tuned file. Naming any other method keeps `load`'s threshold
        and the prompts that go with it.
        """
        own = replace(self._tuned, threshold=self.threshold)
        if method is None:
            return own
        named = Tuned.read(method) or replace(own, generate={})
        return replace(named, threshold=own.threshold) if named.threshold is None else named

    def ask(
        self,
        image: Any = None,
        question: str | None = None,
        *,
        system: str | None = None,
        messages: Messages | None = None,
        choices: Choices | None = None,
        examples: Sequence[Exchange] = (),
        **settings: Any,
    ) -> Answer:
        """Answer a question about an image, a list of images or None. Settings: `ask_batch`.

        `messages` is a conversation in transformers' chat format. It ends with the question,
        unless `question` follows it.
        """
        fields: dict[str, Any] = {"system": system, "choices": choices, "examples": examples}
        if messages is not None:
            if question is not None and isinstance(messages, list | tuple):
                messages = [*messages, {"role": "user", "content": question}]
            asked = Question.from_messages(messages, image, **fields)
        elif question is not None:
            asked = Question(image, question, **fields)
        else:
            raise InputError("Give an image and a question, or `messages=`.")
        return self.ask_batch([asked], **{"on_error": "raise", **settings})[0]

    def ask_batch(
        self,
        questions: Sequence[Question | tuple[Any, str] | Messages],
        *,
        method: MethodSpec | None = None,
        threshold: float | None = None,
        constrain: bool = True,
        check: bool | None = None,
        system: str | None = None,
        template: Template | None = None,
        allow_blank: bool = False,
        slices: int | None = None,
        series: int | str | None = None,
        batch_size: int = 8,
        on_error: Literal["record", "raise"] = "record",
        on_progress: Callable[[int], None] | None = None,
        on_text: OnText | None = None,
        should_stop: ShouldStop | None = None,
        **settings: Any,
    ) -> list[Answer]:
        """The answers, in order. Questions on one image share its encoding and, if the model
        allows, its prefix.

        A question with choices is answered by the likeliest, or with `constrain=False` by a free
        reply beside their probabilities. A calibration scores a free reply's claims, unless `check`
        is False. If it is True, they are scored in any case, and a calibration revises the reply.
        An answer whose confidence is below `threshold` becomes
        an abstention. A question that cannot be answered fails alone, and its answer's `error`
        says why. `on_text` gets each answer as it is written, and `should_stop` can end any one.
        A study shows `slices` of its `series`, by default as many as fit, up to 8. Other settings
        go to `generate`. A `seed` fixes its sampling, and keeps earlier answers out of its drafts.
        """
        tuned = self.tuned(method)
        threshold = tuned.threshold if threshold is None else threshold
        check_threshold(threshold)
        check_count("batch_size", batch_size)
        if not isinstance(check, bool | None):
            raise OptionError(f"check={check!r} is neither True nor False.")
        check_on_error(on_error)
        if template is not None and "{question}" not in read_template(template).text:
            raise OptionError("`template` must hold {question}, and may hold {options}.")
        asked = list(map(as_question, questions))
        if not isinstance(self.prompter, DualPrompter):
            check_scale(threshold, (each.choices for each in asked))
        chosen = self.wrapped.method if method is None else make_method(method)
        settings = {**tuned.generate, **settings}
        if on_text:
            _check_streaming({**chosen.generation_defaults, **settings}, threshold)
            settings["num_beams"] = 1  # Whatever the checkpoint prefers.
        # A search of its own holds many rows for each prompt already.
        rows = 1 if chosen.search() or not self.wrapped.adapter.ignores_padding else batch_size
        reply = self._prepare(method, settings, constrain, rows)
        watcher = self._watcher(method, settings, on_text, should_stop)
        studies = Studies(self.slices_that_fit, slices, series)
        checking = AnswerCheck(self, self.checker, chosen, check)

        def replies(ready: Mapping[int, Question], own: Method | None) -> list[Answer]:
            questions = list(ready.values())
            free = [index for index in ready if asked[index].choices is None or not constrain]
            if not (own or (watcher and free)):
                return reply(questions)
            search = settings
            if watcher and free:
                # Text that a check may yet revise is shown only once it is whole.
                criterion = watcher.criterion(free, shows=not checking.revises)
                criteria = [*(settings.get("stopping_criteria") or ()), criterion]
                search = settings | {"stopping_criteria": criteria}
            return self._prepare(own or method, search, constrain, rows)(questions)

        def answer(batch: list[int]) -> list[Answer]:
            whole = (_completed(asked[i], tuned, system, template, allow_blank) for i in batch)
            ready = dict(zip(batch, [self._as_shown(each, studies) for each in whole], strict=True))
            found = checking.answers(ready, replies)
            return [
                replace(
                    _or_abstention(found[i], threshold), shown=slices_shown(sources_of(ready[i]))
                )
                for i in batch
            ]

        failed = partial(failed_answer, chosen.name)
        answers: dict[int, Answer] = {}
        for batch in batches(asked, rows):
            found = answer(batch) if on_error == "raise" else failing_alone(answer, batch, failed)
            for index, each in zip(batch, found, strict=True):
                answers[index] = each
                if watcher and not each.error:
                    watcher.finish(index, each)
            if on_progress:
                on_progress(len(batch))
        return [answers[index] for index in range(len(asked))]

    @property
    def verifier(self) -> Verifier:
        """The machinery behind `verify`."""
        return Verifier(self.checker, self)

    def verify(
        self,
        image: Any,
        text: str,
        *,
        calibrated_for: str = "auto",
        allow_blank: bool = False,
        slices: int | None = None,
        series: int | str | None = None,
    ) -> list[Claim]:
        """What an English text says of an image, claim by claim, each with its `support`.

        A calibration's witnesses judge it. Without one, or on an image unlike its own, the
        unsteered model is asked, and `calibrated_for` is as in `Grounded`.
        """
        showing = {"allow_blank": allow_blank, "slices": slices, "series": series}
        return self.verifier.verify(image, text, calibrated_for=calibrated_for, **showing)

    def verify_batch(self, pairs: Sequence[tuple[Any, str]], **settings: Any) -> list[Verification]:
        """`verify` for each (image, text), in batches. Settings: `Verifier.verify_batch`."""
        return self.verifier.verify_batch(pairs, **settings)

    def complete(
        self,
        question: Question,
        *,
        method: MethodSpec | None = None,
        system: str | None = None,
        template: Template | None = None,
        allow_blank: bool = False,
        slices: int | None = None,
        series: int | str | None = None,
    ) -> Question:
        """The question as `ask` puts it under these settings: with its prompt and its slices."""
        question = _completed(question, self.tuned(method), system, template, allow_blank)
        return self._as_shown(question, Studies(self.slices_that_fit, slices, series))

    def slices_that_fit(self, size: tuple[int, int], sharing: int = 1) -> int:
        """How many slices of this (width, height) a study shows, as one of `sharing` sources."""
        if isinstance(self.prompter, DualPrompter):
            return 1
        return self.replier().slices_that_fit(size, sharing)

    def _as_shown(self, question: Question, studies: Studies) -> Question:
        question = studies.read_in(question)
        if isinstance(self.prompter, DualPrompter):
            if question.system or question.history:
                raise InputError("A dual encoder reads no system prompt and no earlier turns.")
            if any(len(each.indices) > 1 for each in slices_shown(sources_of(question))):
                raise InputError("A dual encoder takes one image. Show it one slice.")
        return question

    def _prepare(
        self, method: MethodSpec | None, settings: dict[str, Any], constrain: bool, rows: int
    ) -> Reply:
        """Refuse what can be refused before any work."""
        check_settings(settings)
        replier = self.replier(method)
        return partial(replier.answer, settings=settings, constrain=constrain, rows=rows)

    def _watcher(
        self,
        method: MethodSpec | None,
        settings: dict[str, Any],
        on_text: OnText | None,
        should_stop: ShouldStop | None,
    ) -> Watcher | None:
        if not (on_text or should_stop):
            return None
        stops = self.replier(method).stop_strings(settings)
        ends = end_tokens(settings.get("eos_token_id", self.wrapped.generation_config.eos_token_id))
        return Watcher(self.text, stops, ends, on_text, should_stop)

    def stream(self, image: Any = None, question: str | None = None, **settings: Any) -> Stream:
        """The text of `ask`, as it is written. The stream then holds the whole `answer`."""
        replier, tuned = self.replier(settings.get("method")), self.tuned(settings.get("method"))
        search = {**replier.wrapped.method.generation_defaults, **tuned.generate, **settings}
        threshold = settings.get("threshold")
        _check_streaming(search, tuned.threshold if threshold is None else threshold)
        return Stream(partial(self.ask, image, question, **settings))


def _completed(
    question: Question,
    tuned: Tuned,
    system: str | None,
    template: Template | None,
    allow_blank: bool,
) -> Question:
    """What the question leaves open is taken from the call, or else from the tuned file."""
    if question.choices is not None:
        check_choices(question.choices)
    return replace(
        question,
        system=question.system or system,
        template=question.template or template or tuned.prompts[kind_of(question.choices)],
        allow_blank=question.allow_blank or allow_blank,
    )


def _or_abstention(answer: Answer, threshold: float | None) -> Answer:
    if is_below(answer, threshold):
        return replace(answer, text=ABSTENTION, abstained=True, claims=(), changes=(), draft=None)
    return answer


def _check_streaming(search: dict[str, Any], threshold: float | None) -> None:
    refused = {
        "beams; pass num_beams=1": search.get("num_beams", 1) > 1,
        "`choices`": search.get("choices"),
        "`stopping_criteria`": "stopping_criteria" in search,
        "a threshold, as text once shown cannot be withdrawn; pass threshold=0": threshold,
    }
    for what, asked in refused.items():
        if asked:
            raise UnsupportedError(f"An answer cannot be streamed with {what}.")
