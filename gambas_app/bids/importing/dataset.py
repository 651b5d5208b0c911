"""The files of the imported dataset. No image, and no cell that has a value, is replaced."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gambas_app import __version__
from gambas_app.bids.importing.anonymization import make_image
from gambas_app.bids.tables import LabelIndex, normalize_column_name, read_table, write_table
from gambas_app.errors import DataError
from gambas_app.files import format_json, remove_partial_files, write_json, write_text
from gambas_app.imaging.loading import save_image
from gambas_app.imaging.volume import Volume

_README = """\
Anatomical MRI, converted by `gambas-tools import`.

The dates in acq_time are shifted by a constant for each subject, so only their intervals are real.
Session numbers follow the order of import. The images are not defaced.
"""
_SESSION_COLUMNS = {
    "acq_time": {"Description": "The date of the scan, shifted by a constant for each subject"},
    "age_days": {"Description": "Chronological age at the scan", "Units": "day"},
    "site": {"Description": "The site of the scan"},
    "scanner": {"Description": "The scanner's manufacturer, model and serial number"},
}


def write_top_level_files(root: Path) -> None:
    """Write the description, the README and the tables' sidecars that `root` lacks."""
    description = {
        "Name": root.name,
        "BIDSVersion": "1.10.0",
        "DatasetType": "raw",
        "GeneratedBy": [{"Name": "gambas-tools import", "Version": __version__}],
    }
    sex = {"Description": "Sex", "Levels": {"M": "male", "F": "female", "O": "other"}}
    for name, text in {
        "dataset_description.json": format_json(description),
        "README": _README,
        "participants.json": format_json({"sex": sex}),
        "sessions.json": format_json(_SESSION_COLUMNS),
    }.items():
        if not any(root.glob(f"{name}*")):
            write_text(root / name, text)


def write_scan(path: Path, volume: Volume, sidecar: Mapping[str, Any]) -> None:
    """Write `sidecar` and then `volume` at `path`, so that an image always has its sidecar."""
    sidecar_path = path.with_name(path.name.replace(".nii.gz", ".json"))
    for each in (sidecar_path, path):
        remove_partial_files(each)
    if not sidecar_path.exists():
        write_json(sidecar_path, sidecar)
    save_image(make_image(volume), path)


def add_row(path: Path, cells: Mapping[str, str | None], *, fill: bool) -> dict[str, str]:
    """Add `cells` to the table at `path`, and return those that already have another value there.

    The first of `cells` is the row's label. If that row exists, `fill` fills its empty cells.
    """
    (key_column, label), *_ = cells.items()
    prefix, _, label = str(label).partition("-")
    index = LabelIndex(read_table(path, key_column), key_column, prefix)
    match = next(iter(index.find_rows(label, path.parent)), None)
    # `read_table` normalises the user's column names, which must be written back as they were.
    text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    reader = csv.DictReader(io.StringIO(text), delimiter="\t")
    rows = {}
    for row in reader:
        if any(row.values()):
            rows[reader.reader.line_num] = row
    header = [name for name in reader.fieldnames or [] if name]
    names = {normalize_column_name(name): name for name in header}
    if text and key_column not in names:
        raise DataError(f"{path}: its first line is not the header. Remove the lines above that.")
    existing = match.cells if match else {}
    added = {name: value for name, value in cells.items() if name not in existing}
    if not match or (fill and any(added.values())):
        row = rows.setdefault(match.line if match else 0, {})
        row |= {names.get(name, name): value for name, value in added.items()}
        remove_partial_files(path)
        write_table(path, [*header, *(n for n in added if n not in names)], rows.values())
    return {
        name: existing[name]
        for name, value in cells.items()
        if value and existing.get(name, value) != value
    }
