"""`calibrate`: from a site's past images and reports to a calibration file and its page."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from medvcd_sdk.calibration import Calibration, read_calibration, write_calibration
from medvcd_sdk.checking.calibrated import make_witness
from medvcd_sdk.engine.refusals import check_count
from medvcd_sdk.errors import InputError, OptionError, StorageError, UnsupportedError
from medvcd_sdk.evaluation.calibrating.cases import read_cases
from medvcd_sdk.evaluation.calibrating.learning import common_findings, learn
from medvcd_sdk.evaluation.calibrating.measuring import Measurer
from medvcd_sdk.evaluation.calibrating.page import OPENING, render, summary
from medvcd_sdk.files import replace_file
from medvcd_sdk.images import parse_window
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.model import VLM

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Calibrated:
    """What `calibrate` made."""

    calibration: Calibration
    path: Path
    page: Path
    summary: Sequence[str]
    """The page's opening sentences."""


def calibrate(
    vlm: VLM,
    data: Place,
    *,
    question: str,
    out: Place,
    holdout: Place | None = None,
    images: Place | None = None,
    witnesses: Sequence[Place] = (),
    own_features: bool = True,
    risk: float | None = None,
    columns: Mapping[str, str] | None = None,
    window: str | None = None,
    batch_size: int = 16,
    max_new_tokens: int = 256,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Calibrated:
    """Fit the witnesses to the cases in `data`, and write `out` and its page, `out`.html.

    `holdout` holds cases that the model was not trained on. `question` asks it for a report.
    Image features are kept in the folder `out`.features, from which a second call goes on.
    docs/calibration.md has the rest.
    """
    out = Path(out).expanduser()
    page = out.with_name(f"{out.name}.html")
    _check(vlm, question, risk, window, batch_size, max_new_tokens)
    _check_destination(out, page)
    apart, root = (None if each is None else Path(each).expanduser() for each in (holdout, images))
    cases = read_cases(Path(data).expanduser(), apart, root, dict(columns or {}), vlm.synonyms)
    findings, rare = common_findings(cases)
    specs = [witnesses] if isinstance(witnesses, str | os.PathLike) else list(witnesses)
    remarks = list(cases.remarks)
    if own_features and (reason := vlm.wrapped.adapter.lacks(Need.IMAGE_IN_PROMPT)):
        remarks.append(f"The model's own image features are no witness, since {reason}.")
    elif own_features:
        specs.insert(0, "features")
    if not specs:
        raise OptionError("There is no witness. Name one, such as --witness facebook/dinov2-small.")
    chosen = [make_witness(each, vlm) for each in dict.fromkeys(specs)]
    if not any(each.describes_images for each in chosen):
        remarks.append("No witness has image features, so an unlike image cannot be told.")
    folder = out.with_name(f"{out.name}.features")
    measurer = Measurer(vlm, chosen, findings, question, folder, window, batch_size, max_new_tokens)
    done, total = 0, len(cases.train) + len(cases.holdout)

    def advance(count: int) -> None:
        nonlocal done
        on_progress(done := done + count, total)

    # The held-out cases first, since they alone show a witness or a question that cannot work.
    held_out = measurer.measure(cases.holdout, True, advance)
    train = measurer.measure(cases.train, False, advance)
    if failures := train.failures + held_out.failures:
        if (
            len(train.failures) > len(train.cases) / 4
            or len(held_out.failures) > len(held_out.cases) / 4
        ):
            raise InputError(f"{len(failures)} images cannot be read. The first is {failures[0]}")
        remarks.append(f"{len(failures)} images could not be read, and were left out.")
    learnt = learn(measurer, train, held_out, risk)
    sentences = [*summary(learnt, len(train.cases)), *remarks]
    try:
        write_calibration(learnt.calibration, out)
        replace_file(page, render(learnt, sentences, rare, failures).encode())
    except OSError as error:
        raise StorageError(f"{out.name} cannot be written: {error.strerror}.") from None
    return Calibrated(learnt.calibration, out, page, sentences)


def _check(
    vlm: VLM, question: str, risk: float | None, window: str | None, batch: int, tokens: int
) -> None:
    if isinstance(vlm, DualVLM):
        raise UnsupportedError("A dual encoder writes no reports. Name it as a --witness instead.")
    if not isinstance(question, str) or not question.strip():
        raise OptionError("`question` must ask the model for a report, in the words that you use.")
    if risk is not None and not 0 < risk < 0.5:
        raise OptionError(f"risk={risk} is outside (0, 0.5); for 5% pass 0.05.")
    if window:
        parse_window(window)
    check_count("batch_size", batch)
    check_count("max_new_tokens", tokens)


def _check_destination(out: Path, page: Path) -> None:
    """Only an earlier calibration and its page are replaced."""
    if not out.parent.is_dir():
        raise InputError("The folder of --out does not exist. Make it, or choose another.")
    try:
        if out.exists():
            read_calibration(out)
        if page.exists() and not page.read_bytes().startswith(OPENING.encode()):
            raise InputError
    except (InputError, OSError):
        raise InputError(
            f"{out.name} or {page.name} exists, and `medvcd calibrate` did not write it. Choose "
            "another --out."
        ) from None
