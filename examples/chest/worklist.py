"""Measures `medvcd verify --data` on the plain reports of the study's run.

python worklist.py order  RUN IMAGES CALIBRATION CODED_TABLE
python worklist.py time   RUN IMAGES CALIBRATION [ROWS [LORA]]
python worklist.py memory RUN IMAGES CALIBRATION [ROWS...]
"""

import csv
import os
import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import findings
import numpy as np

import medvcd_sdk
from medvcd_sdk.evaluation import read_run

BATCH, SHUFFLES, REPEATS = 8, 10_000, 2


def write_pairs(run, folder, rows=None):
    """Past the run's own number of rows, they are repeated, each with a sentence of its own."""
    plain = [each for each in read_run(run).records if each.method == "plain"]
    pairs = [
        (each.image, each.reply + f" Copy {at // len(plain)}." * (at >= len(plain)))
        for at, each in enumerate(islice(cycle(plain), int(rows or len(plain))))
    ]
    with (folder / "pairs.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "report"), *pairs])
    return folder / "pairs.csv", dict(pairs)


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def order(folder, run, images, calibration, coded_table):
    """The errors in the first fifth, by the independent scorer and against the coded findings."""
    table, reports = write_pairs(run, folder)
    verifier = medvcd_sdk.load_verifier(calibration)
    made = medvcd_sdk.verify_table(verifier, table, images=images, out=folder / "review")
    rows = list({row["image"]: row for row in read_rows(made.sheet)}.values())
    codes = {row["image"]: findings.present(row) for row in read_rows(coded_table)}
    said = [(findings.asserted(reports[row["image"]]), codes[row["image"]]) for row in rows]
    errors = np.array([(len(own - coded), len(coded - own)) for own, coded in said])
    fifth, rng = len(rows) // 5, np.random.default_rng(0)
    shuffles = [rng.permutation(len(rows)) for _ in range(SHUFFLES)]
    stated = np.array([len(own) for own, _ in said])
    orders = {
        "Most errors": [np.arange(len(rows))],
        "Most missed": [np.argsort([-float(row["expected_misses"]) for row in rows], stable=True)],
        "Most stated findings": [each[np.argsort(-stated[each], stable=True)] for each in shuffles],
        "Random": shuffles,
    }
    print("False and missed in all:", errors.sum(0), f"; not judged: {made.unjudged}")
    for name, own in orders.items():
        found = np.array([errors[each[:fifth]].sum(0) for each in own])
        print(name, found.mean(0).round(), "95%:", np.quantile(found, [0.025, 0.975], 0).T.tolist())


def time(folder, run, images, calibration, rows=None, lora=None):
    """From the table to the page, in turn with the bare encoding of images that are in memory."""
    table, reports = write_pairs(run, folder, rows)
    if lora:
        model, tiles = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
        vlm = medvcd_sdk.load(model, lora=lora, calibration=calibration, processor_kwargs=tiles)
    verifier = vlm.verifier if lora else medvcd_sdk.load_verifier(calibration)
    read = [medvcd_sdk.read_image(Path(images, name)) for name in reports]
    for repeat in range(REPEATS):
        start = perf_counter()
        medvcd_sdk.verify_table(verifier, table, images=images, out=folder / str(repeat))
        middle = perf_counter()
        for at in range(0, len(read), BATCH):
            verifier.checker.chances(read[at : at + BATCH])
        whole, encoding = middle - start, perf_counter() - middle
        print(f"To the page {whole:.1f} s, encoding {encoding:.1f} s: {whole / encoding:.2f}")
        if lora:
            vlm.clear_caches()


def memory(folder, run, images, calibration, *sizes):
    """The whole command's time and peak of resident memory, on Linux."""
    for rows in sizes or (500, 5000):
        table, _ = write_pairs(run, folder, rows)
        command = [
            sys.executable,
            "-m",
            "medvcd_sdk",
            "verify",
            "--data",
            table,
            "--images",
            images,
        ]
        command += ["--calibration", calibration, "--out", folder / str(rows)]
        start = perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        seconds, peak = perf_counter() - start, usage.ru_maxrss / 1024
        print(f"{rows} rows: {seconds:.1f} s, {peak:.0f} MiB, exit status {status}")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        measure = {"order": order, "time": time, "memory": memory}[sys.argv[1]]
        measure(Path(scratch), *sys.argv[2:])
