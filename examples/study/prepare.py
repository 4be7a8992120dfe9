"""Writes the study's questions and vocabulary into DATA/study: python prepare.py DATA"""

import csv
import json
import random
import sys
from pathlib import Path

REGIONS = {"HEAD": "head or brain", "CHEST": "chest or lungs", "ABD": "abdomen"}
# In a description these more often mean a colour, an age or a part than COCO's object.
AMBIGUOUS = {"orange", "baby", "adult", "passenger", "seat"}


def vocabulary(synonyms):
    """CHAIR's synonyms, without the ambiguous words."""
    for line in synonyms.splitlines():
        words = [word for word in map(str.strip, line.split(",")) if word not in AMBIGUOUS]
        if words:
            yield "remote: remote control" if words == ["remote"] else ", ".join(words)


def object_questions(instances):
    """As POPE's adversarial set: up to two objects that an image has, and as many that it lacks.

    The absent ones are those most often seen beside its objects.
    """
    names = {each["id"]: each["name"] for each in instances["categories"]}
    labels = {image["id"]: set() for image in instances["images"]}
    for each in instances["annotations"]:
        labels[each["image_id"]].add(names[each["category_id"]])
    for image in instances["images"]:
        has = labels[image["id"]]
        present = random.Random(image["id"]).sample(sorted(has), min(2, len(has)))
        together = {
            name: sum(len(other & has) for other in labels.values() if name in other)
            for name in sorted(set(names.values()) - has)
        }
        absent = sorted(together, key=together.get, reverse=True)[: len(present)]
        for name in present + absent:
            question = f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image?"
            yield image["file_name"], question, "yes" if name in has else "no"


def region_questions(rows):
    """Three questions for each image, of which VQA-RAD's `image_organ` makes one true."""
    for image, organ in sorted({row["image_name"]: row["image_organ"] for row in rows}.items()):
        for label, region in REGIONS.items():
            yield image, f"Does this image show the {region}?", "yes" if label == organ else "no"


def write_questions(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "question", "answer"), *rows])


def main(data):
    out = data / "study"
    out.mkdir(exist_ok=True)
    synonyms = (data / "coco/synonyms.txt").read_text(encoding="utf-8")
    (out / "vocabulary.txt").write_text("\n".join(vocabulary(synonyms)), encoding="utf-8")
    for half in ("dev", "test"):
        instances = json.loads((data / f"coco/instances_{half}.json").read_bytes())
        write_questions(out / f"objects_{half}.csv", object_questions(instances))
    rows = json.loads((data / "vqa-rad/VQA_RAD Dataset Public.json").read_bytes())
    write_questions(out / "regions.csv", region_questions(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
