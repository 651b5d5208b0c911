"""The key: a private TSV file, outside the dataset, that links each scan to its patient."""

import os
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from gambas_app.bids.importing import cells
from gambas_app.bids.importing.series import Patient
from gambas_app.bids.sidecars import read_sidecar
from gambas_app.bids.tables import Row, read_table, write_table
from gambas_app.errors import DataError
from gambas_app.files import remove_partial_files

IMPORT_ID_FIELD = "ImportID"  # in each sidecar: a random value that names its row in the key
_COLUMNS = (
    *("participant_id", "session_id", "patient_id", "site", "name", "birth_date", "sex"),
    *("scan_date", "shifted_date", "filename", "status", "file_count"),
    *("visit_id", "series_id", "import_id"),
)


@dataclass
class KeyRecord:
    """One imported scan. A row is saved as "pending" before its image, and then as "imported"."""

    participant_id: str
    session_id: str
    patient: Patient
    scan_date: date | None
    shifted_date: date | None
    filename: str
    status: str
    file_count: int
    visit_id: str
    series_id: str
    import_id: str

    def get_path(self, root: Path) -> Path:
        """Return the image's path in the dataset at `root`."""
        return root / self.participant_id / self.session_id / "anat" / self.filename


def read_key(path: Path, root: Path) -> list[KeyRecord]:
    """Return the records at `path`. Raise `DataError` unless they cover the dataset at `root`."""
    records = [_parse_record(row) for row in read_table(path, "series_id")]
    subjects = {record.import_id: record.participant_id for record in records}
    for sidecar in sorted(root.glob("sub-*/ses-*/anat/sub-*.json")):
        import_id = read_sidecar(sidecar).get(IMPORT_ID_FIELD)
        if import_id and subjects.get(str(import_id)) != sidecar.parents[2].name:
            cause = (
                "has no matching row for" if path.exists() else "does not exist, but is the key of"
            )
            raise DataError(
                f"{path}: {cause} {sidecar}. Without it, a child could get a second ID or another "
                "child's. Give the dataset's latest key with --key, or import everything into a new directory."
            )
    return records


def write_key(path: Path, records: list[KeyRecord]) -> None:
    """Write `records` to `path`. A new key is readable only by its owner."""
    rows = (
        {name: value and str(value) for name, value in (vars(each) | vars(each.patient)).items()}
        for each in records
    )
    remove_partial_files(path)
    previous_mask = os.umask(~path.stat().st_mode & 0o777 if path.exists() else 0o077)
    try:
        write_table(path, _COLUMNS, rows)
    finally:
        os.umask(previous_mask)


def _parse_record(row: Row) -> KeyRecord:
    names = ("site", "filename", "status", "file_count", "visit_id", "series_id", "import_id")
    site, filename, status, file_count, *ids = (cells.get_required_cell(row, n) for n in names)
    status, file_count = status.lower(), file_count.removesuffix(".0")
    participant_id = cells.parse_label(row, "participant_id", "sub-")
    session_id = cells.parse_label(row, "session_id", "ses-")
    scan_date, shifted_date = (cells.parse_date(row, n) for n in ("scan_date", "shifted_date"))
    for column, is_valid in (
        (
            "filename",
            filename.startswith(f"{participant_id}_{session_id}_") and "/" not in filename,
        ),
        ("status", status in ("pending", "imported")),
        ("file_count", file_count.isdecimal()),
        ("shifted_date", bool(scan_date) == bool(shifted_date)),
    ):
        if not is_valid:
            raise row.make_error(column, "is invalid for its row. Restore the key from a backup.")
    patient = Patient(
        cells.parse_patient_id(row),
        site,
        row.cells.get("name", ""),
        cells.parse_date(row, "birth_date"),
        cells.parse_sex(row),
    )
    return KeyRecord(
        participant_id, session_id, patient, scan_date, shifted_date, filename, status,
        int(file_count), *ids,
    )  # fmt: skip
