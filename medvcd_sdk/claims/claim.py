"""A claim: one thing that a text says about an image."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

Side = Literal["left", "right", "bilateral"]


class Stance(StrEnum):
    """Whether a text says that a thing is there, is not there, or may be there."""

    ASSERTED = "asserted"
    DENIED = "denied"
    HEDGED = "hedged"
    UNCHECKED = "unchecked"
    """A whole sentence that is not English, of which nothing can be told."""


class Kind(StrEnum):
    """What a claim is about. Lists of claims show the kinds in this order."""

    FINDING = "finding"
    """An abnormality, such as "effusion" or "widened mediastinum"."""
    DEVICE = "device"
    """A tube, line, implant or the like."""
    NORMAL = "normal"
    """A statement of normality, such as "the lungs are clear"."""
    ANATOMY = "anatomy"
    """A part of the body, of which nothing more is said."""
    OTHER = "other"
    """Any other thing, such as an object in a photograph."""


@dataclass(frozen=True, kw_only=True)
class Claim:
    """One statement that a thing is, is not, or may be in the image. `repr` shows no text."""

    text: str = field(repr=False)
    """The words as written, such as "small left pleural effusion"."""
    span: tuple[int, int]
    """Where `text` starts and ends, in characters."""
    thing: str = field(repr=False)
    """What to look for, in lower case, such as "pleural effusion". A denial or a hedge keeps
    all its qualifiers, since "no large effusion" allows a small one."""
    stance: Stance
    """What the text says of `thing`, and of `finding`."""
    kind: Kind = Kind.OTHER
    finding: str = field(default="", repr=False)
    """One name for all wordings of the thing. "The heart is enlarged" asserts "cardiomegaly",
    and "heart size is normal" denies it."""
    side: Side | None = field(default=None, repr=False)
    size: str | None = field(default=None, repr=False)
    """A size or a severity, such as "small", "mild" or "2.1 cm"."""
    anchor: int
    """Where in the text the words of `thing` start: the place to go back to, to say otherwise."""
    attribute: bool = False
    """Whether it says how a thing is, as in "the heart is not enlarged"."""
    definite: bool = False
    """Whether the text takes it for granted: "the heart", "its tail", "the man's shirt"."""
    support: float = 0.0
    """How far the image bears the claim out, from 0 to 1; for a denial, the thing's absence.
    Under a calibration file it is a probability, and otherwise it only ranks. 0 is unscored."""
    calibrated: bool = False
    """Whether `support` was fitted for this model, image and finding. If not, the claim is
    neither doubtful nor passed."""
    doubtful: bool = False
    passed: bool = False
    """A calibrated claim may be neither, if it lies between the two thresholds."""

    @property
    def head(self) -> str:
        """The last word of `finding`, by which two mentions are of one thing."""
        return self.finding.rpartition(" ")[2]

    @property
    def verdict(self) -> str:
        """One of "doubtful", "uncertain", "passed", "not calibrated" and "unchecked"."""
        if self.stance is Stance.UNCHECKED:
            return "unchecked"
        if not self.calibrated:
            return "not calibrated"
        return "doubtful" if self.doubtful else "passed" if self.passed else "uncertain"

    @property
    def is_scored(self) -> bool:
        """Whether `support` means anything."""
        return self.calibrated or self.support > 0

    @property
    def label(self) -> str:
        """The thing in words that fit its stance, for a list: "effusion", "enlarged heart"."""
        words = on_one_line(self.text)
        # In "left and right effusions", the first claim's own words are only its side.
        only_side = self.side and words.lower().removesuffix("-sided") == self.side
        if self.kind is Kind.NORMAL or self.attribute or only_side:
            words = self.thing
        if self.side in ("left", "right") and self.side not in words.lower():
            return f"{self.side} {words}"
        return words


def on_one_line(text: str) -> str:
    """With single spaces between its words, and nothing that a terminal would act on."""
    return "".join(filter(str.isprintable, " ".join(text.split())))
