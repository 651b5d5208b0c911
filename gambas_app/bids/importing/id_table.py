"""The user's table of study IDs (`--ids`)."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

from gambas_app.bids.importing import cells
from gambas_app.bids.importing.series import Patient, normalize_id
from gambas_app.bids.subject_tables import BIRTH_DATE_COLUMNS
from gambas_app.bids.tables import read_table
from gambas_app.errors import DataError


@dataclass(frozen=True)
class Assignment:
    """One row's `participant_id`, and the `birth_date` and `sex` that replace the header's."""

    participant_id: str
    has_site: bool
    birth_date: date | None
    sex: str | None


class IdTable:
    """The TSV file at `path`, which is empty if `path` is None."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.assignments: dict[tuple[str, str], Assignment] = {}
        rows = read_table(path, "patient_id") if path else []
        if path and not rows:
            raise DataError(
                f"{path}: does not exist, or has no rows. Check the path given to --ids."
            )
        spellings: dict[str, str] = {}
        for row in rows:
            patient_id, site = cells.parse_patient_id(row), row.cells.get("site", "")
            participant_id = cells.parse_label(row, "participant_id", "sub-")
            birth_dates = (cells.parse_date(row, column) for column in BIRTH_DATE_COLUMNS)
            assignment = Assignment(
                participant_id,
                bool(site),
                next(filter(None, birth_dates), None),
                cells.parse_sex(row),
            )
            key = (normalize_id(patient_id), normalize_id(site))
            if self.assignments.setdefault(key, assignment) != assignment:
                raise row.make_error(
                    "patient_id", "has an earlier row that differs. Keep one, or give each a site."
                )
            if spellings.setdefault(participant_id.lower(), participant_id) != participant_id:
                raise row.make_error(
                    "participant_id", "differs from an earlier one only in case. Use one spelling."
                )

    def find_assignment(self, patient: Patient) -> Assignment | None:
        """Return the row with the ID and site of `patient`, or else with its ID and no site."""
        patient_id = normalize_id(patient.patient_id)
        exact_match = self.assignments.get((patient_id, normalize_id(patient.site)))
        return exact_match or self.assignments.get((patient_id, ""))
