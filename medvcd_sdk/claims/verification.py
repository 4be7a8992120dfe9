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
        stated = {
            claim.finding: claim.support or _UNSCORED
            for claim in self.claims
            if claim.stance in (Stance.ASSERTED, Stance.HEDGED)
            and (claim.kind is Kind.FINDING or claim.calibrated)
        }
        false = sum(1 - chances.get(name, support) for name, support in stated.items())
        return false + sum(chance for name, chance in chances.items() if name not in stated)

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
