"""What a check makes of one whole report: its claims, what it leaves out, and its likely errors."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from medvcd_sdk.claims.claim import Claim, Kind, Stance
from medvcd_sdk.claims.listing import claim_lists, note_on

MOST_CHARACTERS = 10_000
_UNSCORED = 0.5


@dataclass(frozen=True)
class Verification:
    """One report, checked against its image. Its `repr` shows no patient data."""

    claims: Sequence[Claim] = field(default=(), repr=False)
    findings: Mapping[str, float] | None = field(default=None, repr=False)
    """The probability of each finding, if a calibration could judge this image."""
    omitted: Mapping[str, float] = field(default_factory=dict, repr=False)
    """Those of them that are likely, and that the report neither states nor denies."""
    error: str | None = None
    """In a batch, why this report could not be checked."""

    @property
    def expected_errors(self) -> float:
        """How many findings the report probably has wrong: false ones, and missed ones.

        A stated finding that has no score counts a half. Without `findings`, this only ranks.
        """
        chances = self.findings or {}
        false = (1 - chances.get(name, support) for name, support in self._stated().items())
        return sum(false) + self.expected_misses

    @property
    def expected_misses(self) -> float:
        """The part of `expected_errors` that is findings which it denies or leaves out."""
        stated = self._stated()
        return sum((p for name, p in (self.findings or {}).items() if name not in stated), 0.0)

    def _stated(self) -> dict[str, float]:
        return {
            claim.finding: claim.support if claim.is_scored else _UNSCORED
            for claim in self.claims
            if claim.stance in (Stance.ASSERTED, Stance.HEDGED)
            and (claim.kind is Kind.FINDING or claim.calibrated)
        }

    @property
    def note(self) -> str | None:
        """If a claim is not calibrated, what that means and how to calibrate."""
        return note_on(self.claims)

    def claim_lists(self) -> dict[str, list[tuple[str, str]]]:
        """Under a heading each, the (figure, words) of its claims and of what it leaves out."""
        omitted = [(f"{chance:.2f}", name) for name, chance in self.omitted.items()]
        left_out = {"Left out, with each finding's probability": omitted} if omitted else {}
        return claim_lists(self.claims) | left_out

    def to_json(self) -> dict[str, Any]:
        """All of it but `error`, in values that JSON can hold."""
        return {
            "claims": list(map(asdict, self.claims)),
            "findings": self.findings,
            "omitted": self.omitted,
            "expected_errors": self.expected_errors,
            "expected_misses": self.expected_misses,
            "note": self.note,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """The reverse of `to_json`."""
        types = {"span": tuple, "stance": Stance, "kind": Kind}
        claims = [
            Claim(**each | {name: kind(each[name]) for name, kind in types.items()})
            for each in saved["claims"]
        ]
        return cls(claims, saved["findings"], saved["omitted"])
