"""What is asked (`Item`) and what is kept of each answer (`Record`)."""

import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from hashlib import sha256
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Self, TypeVar

from medvcd_sdk.errors import InputError
from medvcd_sdk.prompts import Kind as Kind

# Adding an optional field keeps the number. Changing what a field means raises it, and the
# readers then go on reading every earlier number.
FORMAT = 1

Key = TypeVar("Key", bound=Hashable)
# The fields of an item that its records repeat.
_ITEM_FIELDS = ("id", "dataset", "image", "kind", "question", "gold", "options", "category")
_BENCHMARK_FIELDS = ("benchmark", "closed", "tags")


@dataclass(frozen=True)
class Item:
    """One question. `gold` is the reference as published, and never reaches a prompt."""

    id: str
    dataset: str
    image: str  # Items that share this key are split and resampled together.
    question: str
    gold: str
    kind: Kind
    options: tuple[str, ...] = ()  # Without their labels, which are A, B, C... in order.
    category: str | None = None  # MedHEval: anatomy, measurement, symptom or technique.
    sources: tuple[Path | bytes, ...] = field(default=(), repr=False)  # What the model is shown.
    where: str = field(default="", compare=False)  # Its place in the data file, for messages.
    benchmark: str = ""  # The dataset format that read it, as "pope". Blank for your own table.
    closed: bool = False  # Right or wrong though it lists no options: "Is this T1 or T2?".
    # What the benchmark's metrics and breakdowns need to know of it, such as its modality.
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)
    # The cells of its row. They can identify a patient, so no record repeats them.
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def choices(self) -> tuple[str, ...]:
        """The short replies that answer a closed question; none for an open one."""
        if self.kind == "yes_no":
            return ("yes", "no")
        return tuple(ascii_uppercase[: len(self.options)])


@dataclass(frozen=True, kw_only=True)
class Record:
    """One line of `answers*.jsonl`. It holds all that scoring needs.

    A method's control is the record whose `family` is "plain" and whose model, dataset, seed,
    condition, search and id are the same.
    """

    id: str
    method: str
    """The arm's label, different for each setting: "medvcd(alpha=0.5)"."""
    family: str = ""
    """The method's registered name: "medvcd"."""
    model: str = ""
    dataset: str = ""
    seed: int = 0
    condition: str = "clean"
    """Or "noise(...)" or "attack(...)", with the settings."""
    search: str = "greedy"
    """Or "beams=2" or "sample", then any other settings of `generate`."""
    image: str = ""
    kind: Kind = "open"
    question: str = ""
    gold: str = ""
    options: tuple[str, ...] = ()
    category: str | None = None
    benchmark: str = ""
    closed: bool = False
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)
    reply: str = ""
    choices: Mapping[str, float] | None = None
    """A probability for each of `Item.choices`."""
    confidence: float | None = None
    abstained: bool = False
    """The confidence is under a tuned threshold. The reply is still kept."""
    stop_reason: str | None = None
    new_tokens: int | None = None
    seconds: float | None = None
    """An equal share of its batch's time."""
    error: str | None = None
    """Why there is no reply. The item still counts, as wrong."""
    fit: float | None = None
    """The probability that the answer is any of the choices."""
    # The fields of each of `Answer.shown`, `Answer.claims` and `Answer.vetoed`.
    shown: Sequence[Mapping[str, Any]] = field(default=(), hash=False)
    claims: Sequence[Mapping[str, Any]] = field(default=(), hash=False)
    vetoed: Sequence[Mapping[str, Any]] = field(default=(), hash=False)
    # Under a calibration, as in `Answer`.
    findings: Mapping[str, float] | None = field(default=None, hash=False)
    changes: Sequence[Mapping[str, Any]] = field(default=(), hash=False)
    draft: str | None = None

    @property
    def key(self) -> tuple[str, str, str, int, str, str]:
        """What makes this line unique in a run."""
        return (self.model, self.dataset, self.method, self.seed, self.condition, self.id)

    @property
    def is_closed(self) -> bool:
        """Whether the reply is marked right or wrong, and not measured as free text."""
        return self.closed or self.kind in ("yes_no", "choice")

    def to_line(self) -> str:
        """This record as one line of JSON, with its newline."""
        # ASCII, so that no character of a reply can be taken for the end of a line.
        return json.dumps({"format": FORMAT, **vars(self)}, allow_nan=False) + "\n"

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> Self:
        """The record in a parsed line. Fields that a later release added are ignored."""
        check_format(line.get("format", FORMAT))
        known = {name: line[name] for name in _RECORD_FIELDS if name in line}
        for name in ("options", "shown", "claims", "vetoed", "changes"):
            known[name] = tuple(known.get(name, ()))
        return cls(**known)


_RECORD_FIELDS = tuple(each.name for each in fields(Record))


def item_fields(source: Item | Record) -> dict[str, Any]:
    """The fields of an item that its records repeat, by name."""
    return {name: getattr(source, name) for name in (*_ITEM_FIELDS, *_BENCHMARK_FIELDS)}


def grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    """The records that share each value of `key`, in the order in which they came."""
    groups: dict[Key, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def check_format(number: object) -> None:
    """Refuses a run that a later release wrote in a format that this one does not know."""
    if number not in range(1, FORMAT + 1):
        raise InputError(
            f"This run has format {number!r}, and this release reads up to {FORMAT}. "
            "Upgrade medvcd-sdk."
        )


def seed_from(*parts: object) -> int:
    """A number in [0, 2**63) that depends on `parts` alone: never on order of work or process."""
    return int.from_bytes(sha256(json.dumps(parts).encode()).digest()[:8]) >> 1
