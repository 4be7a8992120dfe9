"""What a reader's mark on a claim tells `medvcd calibrate`."""

from dataclasses import dataclass, field
from typing import Any

from medvcd_sdk.claims import Claim, Kind, Stance, Synonyms
from medvcd_sdk.evaluation.calibrating.cases import finding_columns
from medvcd_sdk.evaluation.contents import json_digest
from medvcd_sdk.evaluation.spreadsheets import inert
from medvcd_sdk.pages.marking import statement


@dataclass(repr=False)
class Labels:
    """Gives the attributes by which the page's script marks a line, and saves it as 1 or 0."""

    synonyms: Synonyms | None
    _is_column: dict[str, bool] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """Each finding so far that has a column in the table of marks."""
        return sorted(name for name, is_column in self._is_column.items() if is_column)

    def has_column(self, finding: str) -> bool:
        """Whether a column of this name would be read as this finding, and as no other."""
        if finding not in self._is_column:
            read = finding_columns([finding], self.synonyms)
            self._is_column[finding] = read == {finding: finding} and inert(finding) == finding
        return self._is_column[finding]

    def of_claim(self, claim: Claim) -> dict[str, Any]:
        """None for a claim that names no finding, such as one on a device."""
        if claim.kind not in (Kind.FINDING, Kind.NORMAL):
            return {}
        if claim.stance is not Stance.DENIED:
            return self._line(claim.finding, statement(claim), "1", "0")
        # "No large effusion" and "no left effusion" can be right where there is one.
        is_partial = claim.size or claim.side in ("left", "right")
        return self._line(claim.finding, statement(claim), "?" if is_partial else "0", "1")

    def of_omission(self, finding: str) -> dict[str, Any]:
        """For a finding that the report leaves out."""
        return self._line(finding, finding, "1", "0")

    def _line(self, finding: str, identity: object, if_yes: str, if_no: str) -> dict[str, Any]:
        if not self.has_column(finding):
            return {}
        key = json_digest(identity)[:8]
        return {"data-key": key, "data-finding": finding, "data-yes": if_yes, "data-no": if_no}


def image_cell(name: str) -> object:
    """A file's name that no spreadsheet runs. "./" does that, and still names the same file."""
    return inert(name if inert(name[:1]) == name[:1] else f"./{name}")
