"""The costly part of calibrating: the witnesses' measurements and the model's reports, on disk."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count
from pathlib import Path

import numpy as np

from medvcd_sdk.asking.answer import Question
from medvcd_sdk.asking.pictures import Pictures
from medvcd_sdk.checking.calibrated import are_alike, card_image, measure_card, sample_of
from medvcd_sdk.checking.identity import weights_sample
from medvcd_sdk.errors import InputError, StorageError
from medvcd_sdk.evaluation.calibrating.cases import Case
from medvcd_sdk.files import make_private_folder, replace_file
from medvcd_sdk.plugin.witness import Floats, Sample, Witness
from medvcd_sdk.vlm.model import VLM


@dataclass(repr=False)
class Measured:
    """What is known of the cases whose images could be read."""

    cases: list[Case] = field(default_factory=list)
    rows: list[Floats] = field(default_factory=list)
    """For each witness, (cases, width)."""
    reports: list[str] = field(default_factory=list)
    """The model's, for held-out cases."""
    failures: list[str] = field(default_factory=list)


@dataclass(repr=False)
class Measurer:
    """Keeps each result in `folder`, under a digest of its image and of all that decides it."""

    vlm: VLM
    witnesses: Sequence[Witness]
    findings: Sequence[str]
    question: str
    folder: Path
    window: str | None
    batch_size: int
    max_new_tokens: int

    def __post_init__(self) -> None:
        self.cards = [measure_card(each, self.findings) for each in self.witnesses]
        """What each witness measures on the test card."""
        weights = weights_sample(self.vlm.model).numpy().tobytes()
        # One that abstains on the card, such as a table, goes by more than pixels, and is not kept.
        self._keys = [
            None if np.isnan(card).any() else self._key(each, weights, card)
            for each, card in zip(self.witnesses, self.cards, strict=True)
        ]
        prompt = self.vlm.text.encode(
            self.vlm.text.conversations([Question(card_image(), self.question)])
        )
        asked = prompt["input_ids"].tolist(), self.max_new_tokens, self.window, self.vlm.model.dtype
        self._report_key = _digest(weights, repr(asked).encode())

    def measure(
        self, cases: Sequence[Case], held_out: bool, on_progress: Callable[[int], None]
    ) -> Measured:
        """Only held-out cases get a report, and the measurements of witnesses without a probe."""
        wanted = [at for at, each in enumerate(self.witnesses) if held_out or each.needs_probe]
        found = Measured(
            rows=[np.empty((len(cases), len(card)), np.float32) for card in self.cards]
        )
        for start in range(0, len(cases), self.batch_size):
            batch = cases[start : start + self.batch_size]
            self._add(found, batch, wanted, held_out)
            on_progress(len(batch))
        found.rows = [each[: len(found.cases)] for each in found.rows]
        return found

    def _key(self, witness: Witness, weights: bytes, card: Floats) -> str:
        findings = () if witness.describes_images else self.findings
        about = repr((witness.name, witness.source, findings, self.window)).encode()
        # The name may stand for other weights or settings than last time, which the card shows.
        for attempt in count():
            key = _digest(about, b"" if witness.source else weights, str(attempt).encode())
            if (earlier := self._read(key, "card")) is None:
                self._write(key, "card", card)
            if earlier is None or are_alike(earlier, card):
                break
        return key

    def _add(self, found: Measured, batch: Sequence[Case], wanted: list[int], writes: bool) -> None:
        keys = [self._keys[at] for at in wanted] + [self._report_key] * writes
        kept = [[self._read(key, case.digest) for key in keys] for case in batch]
        samples, failed = {}, set()
        for at, case in enumerate(batch):
            try:
                if any(each is None for each in kept[at]):
                    samples[at] = self._sample(case)
            except StorageError:
                raise
            except InputError as error:
                found.failures.append(f"{case.where}: {error}")
                failed.add(at)
        for column, key in enumerate(keys):
            lacking = [at for at in samples if kept[at][column] is None]
            witness = self.witnesses[wanted[column]] if column < len(wanted) else None
            made = self._make(witness, [samples[at] for at in lacking]) if lacking else []
            for at, each in zip(lacking, made, strict=True):
                kept[at][column] = each
                self._write(key, batch[at].digest, each)
        for at, (case, own) in enumerate(zip(batch, kept, strict=True)):
            if at not in failed:
                for index, row in zip(wanted, own, strict=False):
                    found.rows[index][len(found.cases)] = row
                found.reports += map(str, own[len(wanted) :])
                found.cases.append(case)

    def _sample(self, case: Case) -> Sample:
        ((image,),) = Pictures(window=self.window).of([case.source], allow_blank=False)
        return sample_of(image)

    def _make(self, witness: Witness | None, samples: list[Sample]) -> Sequence[np.ndarray]:
        """A witness's measurements or, without one, the model's reports."""
        if witness:
            return list(np.asarray(witness.measure(samples, self.findings), np.float32))
        answers = self.vlm.ask_batch(
            [(each.image, self.question) for each in samples],
            method="plain",
            threshold=0,
            check=False,
            batch_size=len(samples),
            max_new_tokens=self.max_new_tokens,
            on_error="raise",
        )
        return [np.array(each.text) for each in answers]

    def _read(self, key: str | None, name: str) -> np.ndarray | None:
        try:
            return np.load(self.folder / key / f"{name}.npy") if key else None
        except (OSError, ValueError, EOFError):  # A damaged one is made again.
            return None

    def _write(self, key: str | None, name: str, array: np.ndarray) -> None:
        if not key:
            return
        np.save(content := io.BytesIO(), array)
        try:
            make_private_folder(self.folder)
            make_private_folder(self.folder / key)
            replace_file(self.folder / key / f"{name}.npy", content.getvalue())
        except OSError as error:
            raise StorageError(
                f"{self.folder.name} cannot take the image features: {error.strerror}. Free some "
                "room, and the same command goes on from here."
            ) from None


def _digest(*parts: bytes) -> str:
    return sha256(b"".join(sha256(each).digest() for each in parts)).hexdigest()[:16]
