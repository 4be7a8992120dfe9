"""From what a model says about a thing to the support for a claim.

a is the model's log-odds of yes for "Does this image show any THING?", and b the same for
"objects". L is 8 plus the log-probability that it lists the thing first, or at least 0. f is the
word's image dependence, held to [-1, 6]. With the logistic function σ, the support is:

    asserted or hedged: σ(0.6 (a - 0.4 b + 0.8 L + 0.2 f - 1))
    denied:             σ(0.6 (2 - (a - 0.4 b + 0.4 L)))

The weights were chosen with the two SmolVLMs, on dev halves of COCO photographs and of VQA-RAD's
body regions.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field, replace

from medvcd_sdk.claims.claim import Claim, Kind, Stance

CALIBRATED_KINDS = {
    "auto": (),  # Until a model and an image are known to be those that the weights were fitted to.
    "objects": (Kind.OTHER,),
    "everything": tuple(Kind),
}
"""For each value of `calibrated_for`, the kinds of claim whose support has a threshold."""

_BIAS_WEIGHT, _FALL_WEIGHT = 0.4, 0.2
_LIST_FOR_PRESENCE, _LIST_AGAINST_ABSENCE = 0.8, 0.4
# Below this log-probability the model's list says nothing: rare words are all there.
_UNLISTED = -8.0
_LEAST_FALL, _USUAL_FALL, _MOST_FALL = -1.0, 1.5, 6.0
_PRESENT_FROM, _ABSENT_UP_TO, _SLOPE = 1.0, 2.0, 0.6


@dataclass
class SupportSignals:
    """What a model has said about one image."""

    yes_bias: float | None = None
    """Its margin of yes over no, in log-probability, on whether the image shows any objects."""
    margins: dict[str, float] = field(default_factory=dict)
    """That margin for each thing."""
    listed: dict[str, float] = field(default_factory=dict)
    """The log-probability that its list of the image's objects starts with each thing."""
    dependence: dict[str, float] = field(default_factory=dict)
    """By `Claim.head`, the most that a mention's log-probability falls without the image."""
    calibrated: Container[Kind] = ()
    """The kinds of claim for which the formula holds on this model and image."""

    def checked(self, claim: Claim, fall: float | None = None) -> Claim:
        """The claim with its support. `fall` is this mention's image dependence, if it is new."""
        if claim.stance is Stance.UNCHECKED:
            return claim
        assert self.yes_bias is not None
        margin = self.margins[claim.thing] - _BIAS_WEIGHT * self.yes_bias
        listed = max(self.listed[claim.thing] - _UNLISTED, 0)
        if claim.stance is Stance.DENIED:
            lead = _ABSENT_UP_TO - margin - _LIST_AGAINST_ABSENCE * listed
        else:
            known = [each for each in (fall, self.dependence.get(claim.head)) if each is not None]
            most = min(max(max(known, default=_USUAL_FALL), _LEAST_FALL), _MOST_FALL)
            lead = margin + _LIST_FOR_PRESENCE * listed + _FALL_WEIGHT * most - _PRESENT_FROM
        support = (1 + math.tanh(_SLOPE * lead / 2)) / 2
        if claim.kind not in self.calibrated:
            return replace(claim, support=support)
        passed = support >= 0.5
        return replace(claim, support=support, calibrated=True, doubtful=not passed, passed=passed)

    def note_dependence(self, claim: Claim, fall: float) -> None:
        """Keep the largest, since a repeated word is easy to guess without the image."""
        self.dependence[claim.head] = max(fall, self.dependence.get(claim.head, fall))
