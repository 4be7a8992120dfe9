"""Whether SigLIP, asked in words, helps to tell false objects: python siglip.py DATA RUN

RUN holds captions under `plain(check=true)`, whose claims have the model's own support.
"""

import sys
from pathlib import Path

import numpy as np

from medvcd_sdk import read_image
from medvcd_sdk.checking.calibrated import make_witness
from medvcd_sdk.evaluation import read_run
from medvcd_sdk.evaluation.metrics.objects import read_vocabulary
from medvcd_sdk.evaluation.metrics.statistics import auroc, difference, intervals
from medvcd_sdk.plugin.witness import Sample


def mentions(data, records):
    """For each object's first mention: its image, its truth, its support and SigLIP's score."""
    witness = make_witness("words:google/siglip-base-patch16-224", None)
    vocabulary = read_vocabulary(data / "study/vocabulary.txt")
    for each in records:
        measured = witness.measure([Sample(read_image(data / "coco/images" / each.image))], [])
        first = {mention.name: mention for mention in reversed(vocabulary.find(each.reply))}
        for name, start, end in first.values():
            over = [c for c in each.claims if c["span"][0] < end and start < c["span"][1]]
            if over:
                score = witness.score(measured, [name])[0, 0]
                yield each.image, name in each.gold.split(", "), over[0]["support"], score


def main(data, run):
    records = [each for each in read_run(run).records if each.family == "plain+check"]
    images, true, support, score = map(np.array, zip(*mentions(data, records), strict=True))
    odds = np.log(support / (1 - support))
    both = odds / odds.std() + score / score.std()  # Equal weights, so that nothing is fitted.
    scores = {"own answers": odds, "SigLIP": score, "both": both}
    areas = {name: auroc(each, true, ~true) for name, each in scores.items()}
    areas["both, less own answers"] = difference(areas["both"], areas["own answers"])
    print(f"{len(true)} objects, {(~true).sum()} of them false")
    for name, each in intervals(areas, list(images)).items():
        print(f"{name}: AUROC {each.value:.3f} [{each.low:.3f}, {each.high:.3f}]")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
