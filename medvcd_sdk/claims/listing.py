"""Claims as a reader is shown them: findings first, and no verdict without a calibration."""

from collections.abc import Iterable
from itertools import groupby

from medvcd_sdk.claims.claim import Claim, Kind, Stance, on_one_line
from medvcd_sdk.claims.revising import Change

_TITLES = {
    Kind.FINDING: "Findings",
    Kind.DEVICE: "Devices",
    Kind.NORMAL: "Statements of normality",
    Kind.ANATOMY: "Anatomy",
    Kind.OTHER: "Other things",
}
_NOT_CALIBRATED = (
    "A claim that is not calibrated for this model, image and finding has neither passed nor "
    "failed, and none such was withheld. To calibrate on past reports of your own, run `medvcd "
    "calibrate`, and pass its file as `calibration`."
)


def findings_first(claim: Claim) -> tuple[int, bool, bool, float]:
    """A key that sorts claims by kind, then the doubtful and the calibrated, the weakest first."""
    return list(Kind).index(claim.kind), not claim.doubtful, not claim.calibrated, claim.support


def note_on(claims: Iterable[Claim]) -> str | None:
    """If any of these is not calibrated, what that means and how to calibrate."""
    checked = (each for each in claims if each.stance is not Stance.UNCHECKED)
    return None if all(each.calibrated for each in checked) else _NOT_CALIBRATED


def claim_row(claim: Claim) -> tuple[str, str]:
    """Its support, and its words with any stance but an assertion and with the verdict."""
    if claim.stance is Stance.UNCHECKED:
        return "    ", f"{claim.label} (not English, so unchecked)"
    verdict, support = claim.verdict, f"{claim.support:.2f}" if claim.is_scored else "    "
    remarks = [verdict] if claim.stance is Stance.ASSERTED else [claim.stance, verdict]
    return support, f"{claim.label} ({', '.join(remarks)})"


def change_row(change: Change) -> tuple[str, str]:
    """The finding's probability, and what became of it in the report."""
    action = change.action if change.applied else f"would be {change.action}, but the text stands"
    went = "; ".join(map(on_one_line, change.removed))
    against = f' (it said "{went}")' if went and change.action != "removed" else ""
    return f"{change.probability:.2f}", f"{change.finding}: {action}{against}"


def claim_lists(claims: Iterable[Claim]) -> dict[str, list[tuple[str, str]]]:
    """Under a heading for each kind, the rows of its claims."""
    kinds = groupby(sorted(claims, key=findings_first), lambda claim: claim.kind)
    return {
        f"{_TITLES[kind]}, with their support from 0 to 1": list(map(claim_row, group))
        for kind, group in kinds
    }
