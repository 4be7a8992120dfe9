"""The conformance check for a witness."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from medvcd_sdk.checking.calibrated import are_alike, card_image
from medvcd_sdk.plugin.witness import Floats, Sample, Witness
from medvcd_sdk.testing.probes import expect

_FINDINGS = ("cardiomegaly", "pleural effusion")


def check_witness(
    witness: Witness, samples: Sequence[Sample] = (), findings: Sequence[str] = _FINDINGS
) -> None:
    """Raise PluginError unless `witness` behaves on two or more samples, or else on test cards."""
    name, card = witness.name, card_image()
    samples = samples or [Sample(card), Sample(card.transpose(Image.Transpose.ROTATE_90))]
    before = [each.image.tobytes() for each in samples]
    rows = witness.measure(samples, findings)
    expect(
        isinstance(rows, np.ndarray) and rows.ndim == 2 and len(rows) == len(samples) and rows.size,
        f"`measure` of {name} does not return an array with a row for each image",
    )
    expect(before == [each.image.tobytes() for each in samples], f"{name} changes its images")
    expect(not np.isinf(rows).any(), f"`measure` of {name} gives an infinity, where NaN abstains")
    expect(
        not np.isnan(rows).all(), f"{name} abstains on every image. Pass `samples` that it knows"
    )
    for sample, row in zip(samples, rows, strict=True):
        alone = witness.measure([sample], findings)[0]
        expect(_agree(row, alone), f"a row of {name} depends on its batch, or on chance")
    expect(not np.array_equal(rows[0], rows[1], True), f"{name} measures two images alike")
    if witness.describes_images:
        other = witness.measure(samples, findings[:1])
        expect(_agree(rows, other), f"the image features of {name} depend on the findings")
    if witness.needs_probe:
        return
    scores = witness.score(rows, findings)
    expect(
        isinstance(scores, np.ndarray) and scores.shape == (len(samples), len(findings)),
        f"`score` of {name} does not return an array of (images, findings)",
    )
    expect(not np.isinf(scores).any(), f"`score` of {name} gives an infinity, where NaN abstains")
    alone = witness.score(rows[:1], findings)
    expect(_agree(scores[:1], alone), f"a score of {name} depends on the other images")


def _agree(one: Floats, other: Floats) -> bool:
    same_gaps = np.array_equal(np.isnan(one), np.isnan(other))
    return same_gaps and are_alike(np.nan_to_num(one), np.nan_to_num(other))
