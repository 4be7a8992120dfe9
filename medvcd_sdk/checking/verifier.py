"""Checks texts against their images, one or many: by a calibration, or else by the model."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from PIL.Image import Image

from medvcd_sdk.asking.answer import Question
from medvcd_sdk.asking.batching import check_on_error, failing_alone
from medvcd_sdk.asking.pictures import Pictures
from medvcd_sdk.asking.studies import Studies
from medvcd_sdk.calibration import Calibration, read_calibration
from medvcd_sdk.checking.calibrated import Checker, shows_one_image
from medvcd_sdk.checking.grounded import check_calibrated_for
from medvcd_sdk.checking.model import AskableModel
from medvcd_sdk.checking.questions import DESCRIBE
from medvcd_sdk.checking.self_check import by_own_answers, read_claims
from medvcd_sdk.claims import Claim, Synonyms, Verification
from medvcd_sdk.engine.refusals import check_count
from medvcd_sdk.errors import InputError, OptionError, UnsupportedError
from medvcd_sdk.images import DEFAULT_SLICES


class _Read(NamedTuple):
    text: str
    claims: list[Claim]
    images: Sequence[Image]
    is_one_image: bool


@dataclass(frozen=True, repr=False)
class Verifier:
    """Checks reports from any source. `load_verifier` makes one that has no language model."""

    checker: Checker | None
    vlm: AskableModel | None = None
    """It is asked where the calibration cannot judge an image. Without it, nothing is scored."""

    @property
    def synonyms(self) -> Synonyms | None:
        """The names that claims give to findings. None is the built-in list alone."""
        owner = self.vlm or self.checker
        return owner.synonyms if owner else None

    def slices_that_fit(self, size: tuple[int, int], sharing: int = 1) -> int:
        """How many slices of this (width, height) a study shows, as one of `sharing` sources."""
        return self.vlm.slices_that_fit(size, sharing) if self.vlm else DEFAULT_SLICES

    def verify(self, image: Any, text: str, **settings: Any) -> list[Claim]:
        """The claims of one text, each with its `support`. Settings: `verify_batch`."""
        return list(self.verify_batch([(image, text)], on_error="raise", **settings)[0].claims)

    def verify_batch(
        self,
        pairs: Sequence[tuple[Any, str]],
        *,
        calibrated_for: str = "auto",
        allow_blank: bool = False,
        slices: int | None = None,
        series: int | str | None = None,
        batch_size: int = 8,
        on_error: Literal["record", "raise"] = "record",
        on_progress: Callable[[int], None] | None = None,
    ) -> list[Verification]:
        """A result for each (image, text), in order. `batch_size` images are encoded together.

        A pair that cannot be checked fails alone, and its `error` says why. `calibrated_for` is as
        in `Grounded`, and the other settings are as in `ask_batch`.
        """
        check_calibrated_for(calibrated_for)
        check_count("batch_size", batch_size)
        if calibrated_for != "auto" and not self.vlm:
            raise OptionError("`calibrated_for` is for a model's own answers. Leave it out.")
        check_on_error(on_error)
        pairs = list(pairs)
        if not all(isinstance(each, list | tuple) and len(each) == 2 for each in pairs):
            raise InputError("Each pair of a batch is an (image, text) tuple.")
        read = partial(self._read, Studies(self.slices_that_fit, slices, series), allow_blank)

        def check(batch: list[int]) -> list[Verification]:
            texts = [self._claims(pairs[at][1], on_error) for at in batch]
            ready = [read(*pairs[at], claims) for at, claims in zip(batch, texts, strict=True)]
            return self._check(ready, calibrated_for)

        found: list[Verification] = []
        for start in range(0, len(pairs), batch_size):
            batch = list(range(len(pairs))[start : start + batch_size])
            found += check(batch) if on_error == "raise" else failing_alone(check, batch, _failed)
            if on_progress:
                on_progress(len(batch))
        return found

    def _claims(self, text: str, on_error: str) -> list[Claim]:
        try:
            return read_claims(text, self.synonyms)
        except UnsupportedError as error:  # Another language is the fault of this pair alone.
            raise (error if on_error == "raise" else InputError(str(error))) from None

    def _read(
        self, studies: Studies, allow_blank: bool, image: Any, text: str, claims: list[Claim]
    ) -> _Read:
        # This also has the calibration refuse a model whose weights have changed.
        check_room = self.vlm.replier("plain").check_room if self.vlm else None
        asked = studies.read_in(Question(image, DESCRIBE))
        (images,) = Pictures(check_room).of([asked.image], allow_blank)
        if not images:
            raise InputError("There is no image to verify the text against.")
        return _Read(text, claims, images, shows_one_image(asked))

    def _check(self, ready: Sequence[_Read], calibrated_for: str) -> list[Verification]:
        checker, found = self.checker if calibrated_for == "auto" else None, {}
        if checker and (single := [at for at, each in enumerate(ready) if each.is_one_image]):
            chances = checker.chances([ready[at].images[0] for at in single])
            found = {
                at: checker.verified(ready[at].claims, own)
                for at, own in zip(single, chances, strict=True)
                if own
            }
        return [
            found.get(at) or self._unjudged(each, calibrated_for) for at, each in enumerate(ready)
        ]

    def _unjudged(self, read: _Read, calibrated_for: str) -> Verification:
        text, claims, images, _ = read
        if self.vlm:
            claims = by_own_answers(self.vlm, images, text, claims, calibrated_for)
        return Verification(claims)


def _failed(_: int, error: Exception) -> list[Verification]:
    return [Verification(error=f"{type(error).__name__}: {error}")]


def load_verifier(calibration: str | os.PathLike[str] | Calibration) -> Verifier:
    """Load only a calibration's witnesses. It is refused if one of them needs the model."""
    if not isinstance(calibration, Calibration):
        calibration = read_calibration(calibration)
    return Verifier(Checker(calibration, None))
