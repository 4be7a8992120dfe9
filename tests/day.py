"""An invented day's reports, under a calibration whose one witness is a table of scores."""

import csv

import numpy as np
import tiny

from medvcd_sdk import load_verifier, verify_table
from medvcd_sdk.calibration import Calibration, FittedWitness, Thresholds, write_calibration

FINDINGS = ["cardiomegaly", "pleural effusion", "degenerative changes of the spine"]
# Each image's report, and the witness's scores. A 1 gives 0.92, and a 0 gives 0.05.
ROWS = {
    "right.png": ("The heart is enlarged. No effusion.", (1, 0, 0)),
    "missed.png": ("Heart size is normal.", (0, 1, 0)),
    "wrong.png": ("Cardiomegaly. Left effusion. No large effusion. Pacemaker.", (0, 0, 1)),
    "unknown.png": ("There is a granuloma.", None),
}


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


class Day:
    def __init__(self, folder, rows=ROWS):
        self.folder, self.out, self.calibration = folder, folder / "out", folder / "a.calibration"
        for seed, name in enumerate(rows):
            tiny.picture(seed).save(folder / name, "PNG")
        scored = [(name, *scores) for name, (_, scores) in rows.items() if scores]
        scores = write_csv(folder / "scores.csv", [("image", *FINDINGS), *scored])
        none, ones = np.empty(0), np.ones(len(FINDINGS))
        witness = FittedWitness("table", str(scores), *[none] * 5, 0 * ones, ones, 2 * ones)
        fitted = Calibration(
            "?", FINDINGS, FINDINGS, [witness], -3 * ones, Thresholds(0.2, 0.3), none
        )
        write_calibration(fitted, self.calibration)
        self.rows = [(name, report) for name, (report, _) in rows.items()]
        self.table = self.write(self.rows)

    def write(self, rows, header=("image", "report")):
        return write_csv(self.folder / "pairs.csv", [header, *rows])

    def verify(self, data=None, **settings):
        verifier = load_verifier(self.calibration)
        return verify_table(verifier, data or self.table, **{"out": self.out} | settings)
