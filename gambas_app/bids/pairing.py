"""Selection of the high-field reference scan for each low-field scan."""

import math
from dataclasses import dataclass
from pathlib import Path

from gambas_app.anatomy.growth import ADULT_MONTHS
from gambas_app.bids.gaps import Gap, get_max_gap_days, measure_gap
from gambas_app.bids.index import Scan, list_subjects
from gambas_app.bids.tables import Row, get_file_key, read_table
from gambas_app.errors import DataError


@dataclass(frozen=True)
class Pairing:
    """The selected `reference` scan, and the interval `gap_days` between the two scans."""

    reference: Scan | None = None
    gap_days: float | None = None
    note: str | None = None  # why `reference` is None although the subject has a high-field scan
    flag_code: str | None = None  # set if `note` is also a flag


class PairsTable:
    """The `--pairs` TSV at `path`, for the dataset at `root`. It is empty if `path` is None.

    Its columns low_field and high_field hold file names.
    """

    def __init__(self, path: Path | None, root: Path) -> None:
        if path and not path.exists():
            raise DataError(f"{path}: does not exist. Check the path given to --pairs.")
        self.rows: dict[str, Row] = {}
        subjects = {f"sub-{subject.lower()}" for subject in list_subjects(root)} if path else set()
        for row in read_table(path, "low_field") if path else []:
            key = get_file_key(row.cells["low_field"])
            if key.split("_")[0] not in subjects:
                raise row.make_error(
                    "low_field", f"matches no subject in {root}. Give a scan's file name."
                )
            first_row = self.rows.setdefault(key, row)
            if first_row.get_value("high_field") != row.get_value("high_field"):
                raise row.make_error(
                    "low_field",
                    f"has a different high_field on line {first_row.line}. Keep one row.",
                )
        if self.rows and not any("high_field" in row.cells for row in self.rows.values()):
            raise DataError(f"{path}: lists no reference scan. Add a high_field column.")

    def list_references(self) -> list[str]:
        """Return the file names in the high_field column."""
        return [name for row in self.rows.values() if (name := row.get_value("high_field"))]

    def validate_filenames(self, subject: str, low_field_scans: list[Scan]) -> None:
        """Raise `DataError` if a row of `subject` names a file that is not in `low_field_scans`."""
        valid_keys = {get_file_key(scan.path.name) for scan in low_field_scans}
        for key, row in self.rows.items():
            if key.startswith(f"sub-{subject.lower()}_") and key not in valid_keys:
                raise row.make_error(
                    "low_field", f"is not a low-field T2w of sub-{subject}. Correct the file name."
                )


def find_reference(
    scan: Scan, candidates: list[Scan], table: PairsTable, max_gap_days: float | None
) -> Pairing:
    """Select the reference for `scan` from `candidates`, the subject's high-field scans.

    A row in `table` takes precedence. Otherwise the finest T2w of the session nearest in time is
    selected, within `max_gap_days` (None for the age-dependent default), or else such a T1w.
    """
    if row := table.rows.get(get_file_key(scan.path.name)):
        return _resolve_table_row(scan, candidates, row)
    t2w, t1w = (
        _find_nearest(scan, _select_finest(candidates, contrast), max_gap_days)
        for contrast in ("T2w", "T1w")
    )
    if t2w.reference or t2w.flag_code == "pair-tie":
        return t2w
    return t1w if t1w.reference or not t2w.note else t2w


def _select_finest(candidates: list[Scan], contrast: str) -> list[Scan]:
    """Return those of `candidates` with `contrast` that have their session's smallest voxels."""

    def get_voxel_sizes(scan: Scan) -> list[float]:
        # The longest side decides first: 1 mm cubes show more than 4 mm slices of 0.4 mm pixels.
        return sorted(scan.grid.spacing.round(1), reverse=True) if scan.grid else [math.inf]

    scans = [scan for scan in candidates if scan.contrast == contrast]
    return [
        scan
        for scan in scans
        if not any(
            (other.root, other.session) == (scan.root, scan.session)
            and get_voxel_sizes(other) < get_voxel_sizes(scan)
            for other in scans
        )
    ]


def _find_nearest(scan: Scan, candidates: list[Scan], max_gap_days: float | None) -> Pairing:
    if not candidates:
        return Pairing()

    age_months = scan.table_metadata.age.months if scan.table_metadata.age else None
    if max_gap_days is None:
        max_gap_days = get_max_gap_days(age_months)
    gaps = [(measure_gap(scan, candidate), candidate) for candidate in candidates]
    allowed = [(gap.days, candidate) for gap, candidate in gaps if not gap.forbids_pair]
    # Rounded ages can give another session the same gap, so the scan's own session breaks ties.
    ranked = [
        ((days or 0, candidate.session != scan.session), days, candidate)
        for days, candidate in allowed
        if (candidate.session == scan.session if days is None else round(days) <= max_gap_days)
    ]
    if not ranked and (age_months or 0) >= ADULT_MONTHS:
        ranked = [((0, True), None, candidate) for days, candidate in allowed if days is None]
    if not ranked:
        return _explain_unpaired(gaps, max_gap_days)
    best_rank = min(rank for rank, _, _ in ranked)
    nearest = [(gap, candidate) for rank, gap, candidate in ranked if rank == best_rank]
    if len(nearest) > 1:
        names = " and ".join(candidate.path.name for _, candidate in nearest)
        return Pairing(
            note=f"{names} are equally near in time, so no reference scan was selected. "
            "Select one with --pairs.",
            flag_code="pair-tie",
        )
    gap_days, reference = nearest[0]
    return Pairing(reference, gap_days)


def _explain_unpaired(gaps: list[tuple[Gap, Scan]], max_gap_days: float) -> Pairing:
    for gap, candidate in gaps:
        if gap.doubt:
            return Pairing(
                note=f"The interval to {candidate.path.name} is unknown, so it is not the reference. "
                f"{gap.doubt} Give exact dates or ages, or pass --pairs.",
                flag_code="pair-gap",
            )
    known_days = [gap.days for gap, _ in gaps if gap.days is not None]
    if len(known_days) < len(gaps):
        return Pairing(
            note="The interval to the high-field scan is unknown, because dates and ages are "
            "missing. Add acq_time, or pass --pairs."
        )
    return Pairing(
        note=f"The interval to the nearest high-field scan is {min(known_days):.0f} days, "
        f"which exceeds the maximum of {max_gap_days:g} (--max-pair-gap)."
    )


def _resolve_table_row(scan: Scan, candidates: list[Scan], row: Row) -> Pairing:
    if not row.get_value("high_field"):
        return Pairing(note="Its high_field value in the --pairs table is n/a.")
    key = get_file_key(row.cells["high_field"])
    for candidate in candidates:
        if get_file_key(candidate.path.name) == key:
            return Pairing(candidate, compute_gap_days(scan, candidate))
    raise row.make_error(
        "high_field",
        f"is not a high-field T2w or T1w of sub-{scan.subject}. Correct the file name.",
    )


def compute_gap_days(first_scan: Scan, second_scan: Scan) -> float | None:
    """Return the days between `first_scan` and `second_scan`, or None if that is unknown."""
    return measure_gap(first_scan, second_scan).days
