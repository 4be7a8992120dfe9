"""Prints the study's tables: python tables.py VOCABULARY RUN [RUN ...]

To what `medvcd report` gives, it adds both halves of the captions together, plain captions cut
to a method's recall, what the grounded method withheld, and the answers won and lost.
"""

import re
import sys
from collections import defaultdict
from dataclasses import replace

from medvcd_sdk.evaluation import Metrics, read_run
from medvcd_sdk.evaluation.metrics.objects import read_vocabulary
from medvcd_sdk.evaluation.metrics.statistics import difference, intervals
from medvcd_sdk.evaluation.scoring import score_records

HALVES = {"dev", "test"}
GROUNDED = "medvcd-grounded"
RIVALS = (GROUNDED, "deco")  # Plain captions are cut to the recall of each.
SHORT = 75  # Words. This cut shows what merely saying less does.
# Each figure, and whether its difference from plain decoding is shown.
FIGURES = {
    "open": {"chair_i_distinct": True, "chair_s": True, "object_recall": True, "words": True},
    "closed": {"accuracy": True, "yes_rate": False, "auroc": True},
}


def measure(records, metrics):
    """Each figure's statistic and value, and whether each answer is right."""
    scores = score_records(records, metrics)
    section = "closed" if records[0].is_closed else "open"
    found = scores.statistics(records, section)
    statistics = {name: found[name] for name in FIGURES[section]}
    values = intervals(statistics, [record.image for record in records])
    return statistics, values, [scores.is_right(record) for record in records]


def cut(records, words):
    first = re.compile(rf"(\s*\S+\s?){{0,{words}}}")
    return [replace(record, reply=first.match(record.reply)[0]) for record in records]


def fewest_words(plain, rival, metrics):
    """The shortest cut of the plain captions that keeps the rival's recall; None if none can."""

    def recall(records):
        return measure(records, metrics)[1]["object_recall"].value

    if (target := recall(rival)) > recall(plain):
        return None
    low, high = 1, max(len(record.reply.split()) for record in plain)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if recall(cut(plain, middle)) >= target else (middle + 1, high)
    return low


def print_table(title, arms, metrics):
    plain_label, plain = next(arm for arm in arms.items() if arm[1][0].family == "plain")
    items = [record.id for record in plain]
    arms = {plain_label: plain} | {
        label: records for label, records in arms.items() if [r.id for r in records] == items
    }
    closed, images = plain[0].is_closed, [record.image for record in plain]
    if not closed:
        cuts = [fewest_words(plain, arms[rival], metrics) for rival in RIVALS if rival in arms]
        for words in filter(None, [*cuts, SHORT]):
            arms[f"plain, cut to {words} words"] = cut(plain, words)
    shown = FIGURES["closed" if closed else "open"]
    heads = [head for name, paired in shown.items() for head in [name, *["change"] * paired]]
    heads = ["Method", *heads, *["Won, lost"] * closed]
    print(f"\n{title}: {len(plain)} items on {len(set(images))} images\n")
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    control, _, was_right = measure(plain, metrics)
    for label, records in arms.items():
        statistics, values, is_right = measure(records, metrics)
        changes = intervals({n: difference(statistics[n], control[n]) for n in shown}, images)
        cells = [f"`{label}`"]
        for name, paired in shown.items():
            scale = 1 if name == "words" else 100
            cells.append(f"{scale * values[name].value:.1f}")
            if paired:
                cells.append("" if records is plain else bracketed(changes[name], scale))
        if closed:
            pairs = list(zip(was_right, is_right, strict=True))
            won, lost = pairs.count((False, True)), pairs.count((True, False))
            cells.append("" if records is plain else f"{won}, {lost}")
        print("|", " | ".join(cells), "|")
    if GROUNDED in arms and not closed:
        print_withheld(arms[GROUNDED], read_vocabulary(metrics.vocabulary))


def print_withheld(records, vocabulary):
    """Only a withheld thing of one of COCO's classes can be called true or false."""
    things = unlabelled = true = false = 0
    for record in records:
        named = [{each.name for each in vocabulary.find(c["text"])} for c in record.vetoed]
        things, unlabelled = things + len(named), unlabelled + named.count(set())
        lost = set().union(*named) - {each.name for each in vocabulary.find(record.reply)}
        present = set(record.gold.split(", "))
        true, false = true + len(lost & present), false + len(lost - present)
    print(
        f"\nWithheld: {things / len(records):.1f} a caption; {unlabelled} of {things} name no "
        f"class. Objects that the caption then never names: {false} false, {true} true."
    )


def bracketed(change, scale):
    text = f"{scale * change.value:+.1f}"
    if change.low is not None:
        text += f" [{scale * change.low:+.1f}, {scale * change.high:+.1f}]"
    return text.replace("-", "\N{MINUS SIGN}")


def main(vocabulary, *runs):
    # Where two runs hold one answer, the first run's is used.
    records = {each.key: each for run in reversed(runs) for each in read_run(run).records}
    tables = defaultdict(lambda: defaultdict(list))
    for record in sorted(records.values(), key=lambda each: (each.dataset, each.id, each.method)):
        for dataset in [record.dataset, *["whole"] * (record.dataset in HALVES)]:
            tables[record.model, dataset, record.search][record.method].append(record)
    for title, arms in sorted(tables.items()):
        model, dataset, search = title
        if dataset != "whole" or all((model, half, search) in tables for half in HALVES):
            print_table(", ".join(title), arms, Metrics(vocabulary=vocabulary))


if __name__ == "__main__":
    main(*sys.argv[1:])
