"""A COCO instances file as requests for captions, and CHAIR (Rohrbach et al. 2018) on them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from medvcd_sdk.evaluation.datasets.format import DatasetFormat, Entry
from medvcd_sdk.evaluation.datasets.tables import Row, Table
from medvcd_sdk.evaluation.items import Record
from medvcd_sdk.evaluation.metrics.metric import Figure, OpenMetric
from medvcd_sdk.evaluation.metrics.objects import object_name, read_vocabulary
from medvcd_sdk.evaluation.metrics.pairs import MissingMetricError, Part, Parts

CAPTION_REQUEST = "Describe this image in detail."
_NO_OBJECT = "(no object)"  # A blank reference would leave the image out.


class COCO(DatasetFormat):
    """COCO's instances: a caption is asked for each image, and its objects are the reference."""

    name = "coco"
    sampled = True

    def matches(self, table: Table) -> bool:
        """The file is one object with three lists."""
        return {"images", "annotations", "categories"} <= table.document.keys()

    def read(self, table: Table) -> Iterator[Entry]:
        """The reference lists the labelled objects' names, with commas."""
        names = {each["id"]: object_name(each["name"]) for each in table.document["categories"]}
        objects = defaultdict(set)
        for label in table.document["annotations"]:
            objects[label["image_id"]].add(names[label["category_id"]])
        for number, image in enumerate(table.document["images"], 1):
            yield Entry(
                Row(image.items(), f"{table.path.name}, image {number}"),
                question=CAPTION_REQUEST,
                answer=", ".join(sorted(objects[image["id"]])) or _NO_OBJECT,
                kind="report",
            )


def labelled_objects(reference: str) -> set[str]:
    """The names of the objects in a COCO item's `gold`."""
    return set(reference.split(", ")) - {_NO_OBJECT}


class ObjectChair(OpenMetric):
    """CHAIR: how many of the objects that captions name are not in their images."""

    name = "object-chair"
    title = "Objects in captions"
    benchmark = COCO.name
    headline = "chair_i"
    error_rate = "chair_s"
    figures: ClassVar[Mapping[str, Figure]] = {
        "chair_s": Figure("CHAIRs", better="lower"),
        "chair_i": Figure("CHAIRi", better="lower"),
        "chair_i_distinct": Figure("CHAIRi, distinct", better="lower"),
        "object_recall": Figure("Object recall"),
        "words": Figure("Words", better=None, percent=False),
    }

    def is_requested(self) -> bool:
        """By name, or by giving a vocabulary."""
        return super().is_requested() or bool(self.settings.vocabulary)

    def measure(self, records: Sequence[Record]) -> Parts:
        """A failed item names nothing. It lowers recall, and is not counted as a clean caption."""
        if not self.settings.vocabulary:
            raise MissingMetricError(
                "It needs the words for each object: --vocabulary FILE, such as CHAIR's "
                "synonyms.txt."
            )
        vocabulary = read_vocabulary(self.settings.vocabulary)
        rows: list[dict[str, Part]] = []
        unnamed: set[str] = set()
        for record in records:
            present = labelled_objects(record.gold)
            unnamed |= present - vocabulary.names
            named = [mention.name for mention in vocabulary.find(record.reply)]
            false = [name for name in named if name not in present]
            answered = not record.error
            rows.append(
                {
                    "chair_s": (bool(false), answered),
                    "chair_i": (len(false), len(named)),
                    "chair_i_distinct": (len(set(false)), len(set(named))),
                    "object_recall": (len(present & set(named)), len(present & vocabulary.names)),
                    "words": (len(record.reply.split()), answered),
                }
            )
        if unnamed:
            self.notes.append(
                f"No line of the vocabulary starts with these {len(unnamed)} labelled objects, so "
                f"CHAIR and recall leave them out: {', '.join(sorted(unnamed)[:10])}."
            )
        return {name: [row[name] for row in rows] for name in self.figures}
