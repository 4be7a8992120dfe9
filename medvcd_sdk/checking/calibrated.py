"""Checks and revises reports with a calibration's witnesses."""

import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from medvcd_sdk.asking.answer import Answer, Question
from medvcd_sdk.asking.messages import images_in
from medvcd_sdk.asking.studies import sources_of
from medvcd_sdk.calibration import Calibration
from medvcd_sdk.checking.identity import has_weights
from medvcd_sdk.claims import Claim, Synonyms, Verification, find_claims
from medvcd_sdk.claims.revising import revise
from medvcd_sdk.errors import OptionError
from medvcd_sdk.images import Study
from medvcd_sdk.plugin.registry import registry, unknown
from medvcd_sdk.plugin.witness import Floats, Sample, Witness

_TABLES = (".csv", ".tsv", ".xlsx", ".parquet", ".json", ".jsonl")
# Rounding to 16 bits moves features by a hundredth or two of their length.
_MOST_DRIFT = 0.05


def make_witness(spec: str | os.PathLike[str], model: Any) -> Witness:
    """The witness for "NAME" or "NAME:SOURCE". A bare source is a table or an image encoder."""
    spec, known = os.fspath(spec), registry().witnesses
    name, _, source = spec.partition(":")
    if name not in known:
        if not ("/" in spec or os.path.exists(spec) or spec.lower().endswith(_TABLES)):  # noqa: PTH110
            raise unknown("witness", name, known)
        name, source = "table" if spec.lower().endswith(_TABLES) else "encoder", spec
    return known[name](source, model)


def witness_that_needs_the_model(calibration: Calibration) -> str | None:
    """The name of the first such witness, if the calibration has one."""
    known = registry().witnesses
    names = (each.name for each in calibration.witnesses)
    return next((name for name in names if name in known and known[name].needs_model), None)


def shows_one_image(question: Question) -> bool:
    """Whether its last turn has one image, which is no study, and no other turn has any."""
    sources = sources_of(question)
    return len(sources) == len(images_in(question.image)) == 1 and not isinstance(sources[0], Study)


def sample_of(image: Image.Image) -> Sample:
    """With the name of its file, which `Pictures` keeps where Pillow does."""
    return Sample(image, PureWindowsPath(getattr(image, "filename", "")).name or None)


def card_image() -> Image.Image:
    """A fixed test card, which is oblong so that tiling and cropping show."""
    bands = Image.linear_gradient("L"), Image.radial_gradient("L"), Image.new("L", (256, 256), 90)
    return Image.merge("RGB", bands).resize((320, 256))


def measure_card(witness: Witness, findings: Sequence[str]) -> Floats:
    """What it measures on the test card."""
    return np.asarray(witness.measure([Sample(card_image())], findings)[0], np.float32)


class Checker:
    """A calibration with its witnesses loaded. It refuses any model but its own.

    With no model, only the witnesses are confirmed: the probabilities rest on them alone.
    """

    def __init__(self, calibration: Calibration, model: Any) -> None:
        self.calibration, self._lock = calibration, threading.Lock()
        self.synonyms = Synonyms(calibration.synonyms) if calibration.synonyms else None
        if model is not None:
            self.check_model(model.model)
        elif name := witness_that_needs_the_model(calibration):
            raise OptionError(
                f"This calibration's witness {name!r} needs the model that it was made with. Load "
                "that one (--model), or calibrate with --no-own-features and an image encoder."
            )
        owner = SimpleNamespace(synonyms=self.synonyms) if model is None else model
        self._witnesses = [
            make_witness(f"{each.name}:{each.source}", owner) for each in calibration.witnesses
        ]
        for fitted, witness in zip(calibration.witnesses, self._witnesses, strict=True):
            if witness.describes_images:
                _check_card(fitted.name, fitted.card, measure_card(witness, calibration.findings))

    def check_model(self, model: Any) -> None:
        """Refuse a model that has other weights than the calibration's own."""
        if not has_weights(model, self.calibration.weights_sample):
            needed = witness_that_needs_the_model(self.calibration)
            raise OptionError(
                "This calibration was made for another model. Load the same checkpoint, with the "
                "same `lora` and `bits`, or run `medvcd calibrate` for this one."
                + ("" if needed else " To only verify reports, it needs no model.")
            )

    def chances(self, images: Sequence[Image.Image]) -> list[dict[str, float]]:
        """For each image, the probability of each finding that can be judged on it."""
        findings, samples = self.calibration.findings, list(map(sample_of, images))
        with self._lock:  # A witness need not be safe across threads.
            measured = [each.measure(samples, findings) for each in self._witnesses]
            table = self.calibration.probabilities(self._witnesses, measured)
        return list(map(self.calibration.by_finding, table))

    def judged(self, claims: Sequence[Claim], chances: dict[str, float]) -> list[Claim]:
        """The claims, each with a verdict if its finding is among `chances`."""
        return [self.calibration.judge(each, chances) for each in claims]

    def verified(self, claims: Sequence[Claim], chances: dict[str, float]) -> Verification:
        """A report's claims with their verdicts, and what it leaves out, the likeliest first."""
        named, least = {each.finding for each in claims}, self.calibration.thresholds.state
        ranked = sorted(chances.items(), key=lambda pair: -pair[1])
        omitted = {name: p for name, p in ranked if p >= least and name not in named}
        return Verification(self.judged(claims, chances), chances, omitted)

    def checked(
        self, answer: Answer, question: str, chances: dict[str, float], edit: bool
    ) -> Answer:
        """The answer with its claims judged. Even with `edit`, it is revised only if it answers the
        calibration's own question, since findings have no place in the answer to any other."""
        limits = self.calibration.thresholds
        own = question.casefold().split() == self.calibration.question.casefold().split()
        text, changes = revise(
            answer.text, chances, limits.keep, limits.state, self.synonyms, edit=edit and own
        )
        return replace(
            answer,
            text=text,
            draft=answer.text,
            changes=[each for each in changes if own or each.action != "added"],
            findings=chances,
            claims=self.judged(find_claims(text, synonyms=self.synonyms), chances),
        )


def are_alike(then: Floats, now: Floats) -> bool:
    """Whether two measurements of the test card differ only by rounding."""
    if then.shape != now.shape:
        return False
    return bool(np.linalg.norm(now - then) <= _MOST_DRIFT * np.linalg.norm(then))


def _check_card(name: str, then: Floats, now: Floats) -> None:
    if not are_alike(then, now):
        raise OptionError(
            f"The witness {name!r} sees images differently from when it was calibrated. Use the "
            "same encoder and the same processor settings as then, or calibrate again."
        )
