"""Checks the rows that a folder has no result for, a batch at a time. A bad row fails alone."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any, NamedTuple

from medvcd_sdk.asking.answer import Question
from medvcd_sdk.asking.studies import Studies, read_but_studies
from medvcd_sdk.checking.calibrated import card_image
from medvcd_sdk.checking.identity import weights_sample
from medvcd_sdk.checking.verifier import Verifier
from medvcd_sdk.claims import Verification
from medvcd_sdk.errors import InputError, StorageError, is_out_of_memory
from medvcd_sdk.evaluation.contents import content_digest, json_digest
from medvcd_sdk.evaluation.report.pictures import as_jpeg
from medvcd_sdk.evaluation.reviewing.folder import FORMAT, ReviewFolder, StoredResult
from medvcd_sdk.evaluation.reviewing.pairs import ImageReport
from medvcd_sdk.evaluation.runs.weights import whole_digest
from medvcd_sdk.store import content_key

_SIDE = 1024  # Of the page's copy of an image, in pixels.


class CheckedRow(NamedTuple):
    """The little that stays in memory of a row that is done. Its result is in the folder."""

    pair: ImageReport
    key: str = ""
    image_digest: str = ""
    pictures: Sequence[str] = ()
    expected_errors: float = 0.0
    is_judged: bool = False
    """Whether a calibration gave its findings' probabilities."""
    error: str | None = None
    may_pass: bool = False
    """Whether the error was one of storage, which another try may not meet."""


@dataclass(frozen=True, repr=False)
class Checking:
    """One table's way through a verifier."""

    verifier: Verifier
    folder: ReviewFolder
    calibrated_for: str
    allow_blank: bool
    batch_size: int

    def rows(
        self, pairs: Sequence[ImageReport], on_progress: Callable[[int, int], None]
    ) -> list[CheckedRow]:
        """A row for each pair, in order."""
        done: dict[int, CheckedRow] = {}
        waiting: dict[int, tuple[CheckedRow, list[Any]]] = {}
        for at, pair in enumerate(pairs):
            row, images = self._begun(pair)
            if images:
                waiting[at] = row, images
            else:
                done[at] = row
            if waiting and (len(waiting) == self.batch_size or at == len(pairs) - 1):
                done.update(zip(waiting, self._checked(list(waiting.values())), strict=True))
                waiting = {}
            on_progress(len(done), len(pairs))
        return [done[at] for at in range(len(pairs))]

    @cached_property
    def _identity(self) -> str:
        """A digest of all that decides a result, but for its row."""
        checker, vlm, synonyms = self.verifier.checker, self.verifier.vlm, self.verifier.synonyms
        parts: list[Any] = [FORMAT, version("medvcd-sdk"), synonyms and synonyms.own]
        if checker:
            sources = [each.source for each in checker.calibration.witnesses if each.source]
            fitted = json.dumps(
                asdict(checker.calibration), default=lambda array: content_digest(array.tobytes())
            )
            parts += [fitted, whole_digest(sources)]
        if vlm:
            prompt = vlm.text.encode(vlm.text.conversations([Question(card_image(), "?")]))
            parts += [weights_sample(vlm.model), str(vlm.model.dtype), dict(prompt)]
        return content_key(*parts, self.calibrated_for, self.allow_blank).hex()

    def _begun(self, pair: ImageReport) -> tuple[CheckedRow, list[Any]]:
        """The row, and its images if it has yet to be checked."""
        try:
            digests = _digests(pair)
            key = json_digest([self._identity, digests, pair.image, pair.text, pair.showing])[:24]
            row = CheckedRow(pair, key, digests[0])
            if kept := self.folder.read(key):
                return _done(row, kept), []
            return row, self._images(pair)
        except (InputError, MemoryError) as error:
            cause = "Memory ran out." if is_out_of_memory(error) else str(error)
            return CheckedRow(
                pair, error=cause, may_pass=isinstance(error, StorageError | MemoryError)
            ), []

    def _images(self, pair: ImageReport) -> list[Any]:
        reading = pair.showing._asdict()
        series, slices = reading.pop("series"), reading.pop("slices")
        sources = read_but_studies(pair.sources, series, self.allow_blank, **reading)
        studies = Studies(self.verifier.slices_that_fit, slices)
        return [studies.read(each, len(sources)) for each in sources]

    def _checked(self, batch: Sequence[tuple[CheckedRow, list[Any]]]) -> Iterator[CheckedRow]:
        # A calibration has learnt each case from its first image.
        most = 1 if self.verifier.checker and self.calibrated_for == "auto" else None
        found = self.verifier.verify_batch(
            [(images[:most], row.pair.text) for row, images in batch],
            calibrated_for=self.calibrated_for,
            allow_blank=True,
            batch_size=len(batch),
        )
        if self.verifier.vlm:
            self.verifier.vlm.forget_images()  # No image comes again.
        for (row, images), each in zip(batch, found, strict=True):
            result = StoredResult(
                each, [self.folder.add_picture(as_jpeg(one, _SIDE)) for one in images]
            )
            if not each.error:
                self.folder.write(row.key, result)
            yield _done(row, result)

    def verification(self, row: CheckedRow) -> Verification:
        """Read back from the folder."""
        if row.error:
            return Verification(error=row.error)
        if not (kept := self.folder.read(row.key)):
            raise StorageError(f"{self.folder.path} was changed meanwhile. Run the command again.")
        return kept.verification


def _digests(pair: ImageReport) -> list[str]:
    if not pair.sources:
        raise InputError("The row has no image.")
    try:
        return list(map(content_digest, pair.sources))
    except OSError as error:
        raise StorageError(f"The image cannot be opened: {error.strerror}.") from None
    except ValueError:
        raise InputError("The image's name cannot be that of a file.") from None


def _done(row: CheckedRow, result: StoredResult) -> CheckedRow:
    found = result.verification
    return row._replace(
        pictures=result.pictures,
        expected_errors=found.expected_errors,
        is_judged=found.findings is not None,
        error=found.error and found.error.removeprefix("InputError: "),
    )
