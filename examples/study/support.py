"""How well `verify` tells false claims from true: python support.py DATA CLAIMS RUN [RUN ...]

It checks the runs' plain captions, and statements on the body regions of their radiology images.
The file CLAIMS keeps what was checked, so a second call goes on from there.
"""

import json
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import medvcd_sdk
from medvcd_sdk.evaluation import read_run
from medvcd_sdk.evaluation.metrics.objects import read_vocabulary
from medvcd_sdk.evaluation.metrics.statistics import auroc, intervals

ORGANS = {"head or brain": "brain", "chest or lungs": "lungs", "abdomen": "abdomen"}
REGION_IMAGES = 60


@cache
def model(name):
    one_tile = {"do_image_splitting": False}
    source = f"HuggingFaceTB/{name}-Instruct"
    return medvcd_sdk.load(source, dtype="bfloat16", processor_kwargs=one_tile)


class Checker:
    """`verify`, with each result kept in a file."""

    def __init__(self, path):
        self.path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self.known = {tuple(key): claims for key, claims in map(json.loads, lines)}

    def support(self, name, image, text, start, end):
        """That of the shortest claim which overlaps `text[start:end]`; None if none does."""
        key = name, image.name, text
        if key not in self.known:
            self.known[key] = [(*c.span, c.support) for c in model(name).verify(image, text)]
            with self.path.open("a") as file:
                print(json.dumps([key, self.known[key]]), file=file)
        over = [(b - a, support) for a, b, support in self.known[key] if a < end and start < b]
        return min(over)[1] if over else None


def objects(checker, data, records):
    """For the first mention of each object in a caption: its table, image, truth and support."""
    vocabulary = read_vocabulary(data / "study/vocabulary.txt")
    for each in records:
        image = data / "coco/images" / each.image
        first = {mention.name: mention for mention in reversed(vocabulary.find(each.reply))}
        for name, start, end in first.values():
            support = checker.support(each.model, image, each.reply, start, end)
            for table in (each.dataset, "whole"):
                yield (each.model, table), each.image, name in each.gold.split(", "), support


def regions(checker, data, records):
    """The same for each region, asserted and denied, in a text of its own."""
    images = sorted({each.image for each in records})[:REGION_IMAGES]
    for each in (each for each in records if each.image in images):
        organ = next(word for region, word in ORGANS.items() if region in each.question)
        image, shown = data / "vqa-rad/images" / each.image, each.gold == "yes"
        for table, text, true in (
            ("regions asserted", f"The image shows the {organ}.", shown),
            ("regions denied", f"The image does not show the {organ}.", not shown),
        ):
            start = text.index(organ)
            support = checker.support(each.model, image, text, start, start + len(organ))
            yield (each.model, table), each.image, true, support


def print_row(title, rows):
    """A mention in which `verify` finds no claim is never doubted, so it counts as supported."""
    images, true, found = zip(*rows, strict=True)
    support, false = [1 if each is None else each for each in found], [not t for t in true]
    area = intervals({"": auroc(support, true, false)}, images)[""]
    doubted = [t for t, each in zip(true, support, strict=True) if each < 0.5]
    print(
        f"| {' | '.join(title)} | {area.value:.3f} [{area.low:.3f}, {area.high:.3f}] "
        f"| {doubted.count(False)} of {sum(false)} | {doubted.count(True)} of {sum(true)} "
        f"| {found.count(None)} |"
    )


def main(data, claims, *runs):
    records = {each.key: each for run in runs for each in read_run(run).records}
    plain = [each for each in records.values() if each.method == "plain"]
    checker, tables = Checker(claims), defaultdict(list)
    for title, *row in (
        *objects(checker, data, [each for each in plain if each.benchmark == "coco"]),
        *regions(checker, data, [each for each in plain if each.dataset == "regions"]),
    ):
        tables[title].append(row)
    print("| Model | Claims | AUROC | False, doubted | True, doubted | No claim found |")
    print("|---" * 6 + "|")
    for title, rows in sorted(tables.items()):
        print_row(title, rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
