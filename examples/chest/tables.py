"""Prints the study's tables: python tables.py CODED_TABLE CALIBRATION RUN"""

import csv
import sys
from collections import Counter, defaultdict
from pathlib import Path

import findings
import numpy as np

from medvcd_sdk.calibration import read_calibration
from medvcd_sdk.claims import find_claims
from medvcd_sdk.evaluation import Metrics, read_run
from medvcd_sdk.evaluation.calibrating.thresholds import HeldOutClaim, least_support
from medvcd_sdk.evaluation.metrics.statistics import auroc, difference, intervals, ratio
from medvcd_sdk.evaluation.scoring import score_records

CHECKED = "plain(check=True)"
RESAMPLES = 200


def statistics(replies, coded):
    """By the independent scorer, against the coded findings."""
    said = [findings.asserted(each) for each in replies]
    true = np.array([len(one & other) for one, other in zip(said, coded, strict=True)])
    count, total = (np.array(list(map(len, each))) for each in (said, coded))
    return {
        "False findings": (ratio(count - true, np.ones(len(said))), len(said)),
        "Recall": (ratio(true, total), 100),
        "F1": (ratio(2 * true, count + total), 100),
    }


def print_methods(arms, coded, state):
    images = [each.image for each in arms["plain"]]
    replies = {label: [each.reply for each in records] for label, records in arms.items()}
    replies["The witnesses' list alone"] = [
        ". ".join(name for name, chance in (each.findings or {}).items() if chance >= state)
        for each in arms[CHECKED]
    ]
    control = statistics(replies["plain"], coded)
    print("| Method |", *(f"{name} | Change |" for name in control), "BLEU-4 | ROUGE-L |")
    for label, texts in replies.items():
        cells = []
        for name, (own, scale) in statistics(texts, coded).items():
            both = intervals({0: own, 1: difference(own, control[name][0])}, images)
            value, change, digits = both[0].value, both[1], int(scale == 100)
            cells += [f"{scale * value:.{digits}f}", ""]
            if label != "plain":
                ends = (scale * each for each in (change.value, change.low, change.high))
                cells[-1] = "{} [{}, {}]".format(*(f"{each:+.{digits}f}" for each in ends))
        if records := arms.get(label):
            found = score_records(records, Metrics()).statistics(records, "open")
            overlap = intervals({name: found[name] for name in ("bleu", "rouge_l")}, images)
            cells += [f"{100 * each.value:.1f}" for each in overlap.values()]
        print(f"| {label} |", " | ".join(cells).replace("-", "\N{MINUS SIGN}"), "|")


def outcomes(records, coded, calibration, denials):
    """Each claim of the plain reports that names one coded finding, once a report."""
    for record, there in zip(records, coded, strict=True):
        seen = set()
        for claim in find_claims(record.draft or record.reply):
            names = findings.asserted(claim.finding)
            if len(names) == 1 and (claim.stance == "denied") == denials and not names & seen:
                seen |= names
                yield (
                    record.image,
                    calibration.judge(claim, record.findings or {}),
                    bool(names & there) != denials,
                )


def print_support(records, coded, calibration):
    for title, denials in (("Assertions", False), ("Denials", True)):
        every = list(outcomes(records, coded, calibration, denials))
        judged = [each for each in every if each[1].calibrated]
        images, claims, true = zip(*judged, strict=True)
        support, true = np.array([each.support for each in claims]), np.array(true)
        area = intervals({"": auroc(support, true, ~true)}, images)[""]
        print(
            f"\n{title}: {len(judged)} of {len(every)} calibrated; "
            f"AUROC {area.value:.3f} [{area.low:.3f}, {area.high:.3f}]"
        )
        for fifth in np.array_split(np.argsort(support), 5):
            print(f"  support {support[fifth].mean():.3f}, true {true[fifth].mean():.3f}")
        for verdict in ("doubtful", "passed"):
            marked = np.array([getattr(each, verdict) for each in claims])
            print(f"  {verdict}: {(marked & true).sum()} true, {(marked & ~true).sum()} false")
        for risk in (0.05, 0.1, 0.3):
            print_coverage(list(map(HeldOutClaim, images, support, true)), risk)


def print_coverage(claims, risk):
    """Thresholds from half of the patients, held against the other half."""
    rng, patients = np.random.default_rng(0), sorted({each.patient for each in claims})
    shares = []
    for _ in range(RESAMPLES):
        half = set(rng.choice(patients, len(patients) // 2, replace=False))
        least = least_support([each for each in claims if each.patient in half], risk)
        if least is not None:
            passed = [c.true for c in claims if c.patient not in half and c.support >= least]
            shares.append(1 - np.mean(passed) if passed else 0)
    broken = sum(each > risk for each in shares)
    print(
        f"  risk {risk}: of {RESAMPLES} splits, {len(shares)} give a threshold; {broken} break it"
    )


def main(table, calibration, run):
    with Path(table).open(encoding="utf-8") as file:
        codes = {row["image"]: findings.present(row) for row in csv.DictReader(file)}
    arms, calibration = defaultdict(list), read_calibration(calibration)
    for record in read_run(run).records:
        arms[record.method].append(record)
    coded = [codes[each.image] for each in arms["plain"]]
    print_methods(arms, coded, calibration.thresholds.state)
    print_support(arms[CHECKED], coded, calibration)
    grounded = arms["medvcd-grounded"]
    changes = Counter((each["action"], each["applied"]) for r in grounded for each in r.changes)
    print(f"\nChanges: {dict(changes)}; unlike images: {sum(not r.findings for r in grounded)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
