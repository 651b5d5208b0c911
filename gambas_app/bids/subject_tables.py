"""Each scan's age, date and other columns, from scans.tsv, sessions.tsv and participants.tsv."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from gambas_app.anatomy.growth import ADULT_MONTHS
from gambas_app.bids.age_columns import AgeReader, check_minimum_age
from gambas_app.bids.ages import DAYS_PER_MONTH, MONTHS_PER_UNIT, Age
from gambas_app.bids.dates import INVALID_DATE_MESSAGE, is_placeholder_date, parse_datetime
from gambas_app.bids.sidecars import find_field
from gambas_app.bids.tables import LabelIndex, Row, get_file_key, read_table
from gambas_app.errors import DataError

BIRTH_DATE_COLUMNS = ("birth_date", "birthdate", "date_of_birth", "dateofbirth", "dob")
SCAN_DATE_COLUMNS = ("acq_time", "scan_date", "scandate", "date_of_scan", "acq_date", "mri_date")
_MAX_STUDY_DAYS = 30 * 365  # sessions that span more have a mix of real and shifted dates


@dataclass(frozen=True)
class ScanMetadata:
    """One scan's `age` and acquisition `time`, from the dataset's TSV files or its sidecar."""

    age: Age | None
    time: datetime | None
    columns: dict[str, str]  # every column that applies to the scan, for grouping
    age_errors: tuple[str, ...] = ()  # the unreadable cells that would have set or corrected `age`
    age_hints: tuple[str, ...] = ()  # if `age` is None, why each other likely source gave none
    time_error: str | None = None  # the unreadable cell that would have set `time`


class _Selection(NamedTuple):
    """The `rows` of `table` that apply to one scan."""

    rows: list[Row]
    table: list[Row]


class StudyTables:
    """The top-level tables of the dataset at `root`. `age_unit` is that of `AgeReader`."""

    def __init__(self, root: Path, age_unit: str | None = None) -> None:
        self.root, self.age_reader = root, AgeReader(root, age_unit)
        self.participants = read_table(root / "participants.tsv", "participant_id", strict=False)
        self.participant_index = LabelIndex(self.participants, "participant_id", "sub")
        self.sessions = read_table(root / "sessions.tsv", "session_id", strict=False)
        self.session_index = LabelIndex(self.sessions, "participant_id", "sub")
        has_subject_column = any("participant_id" in row.cells for row in self.sessions)
        self.common_session_rows = [] if has_subject_column else self.sessions


class SubjectTables:
    """The participants, sessions and scans rows of `subject` (without "sub-") in `study`."""

    def __init__(self, study: StudyTables, subject: str) -> None:
        self.study, self.directory = study, study.root / f"sub-{subject}"
        self.participant_rows = study.participant_index.find_rows(subject, study.root)
        self.study_session_rows = study.session_index.find_rows(subject, study.root)
        self.sessions_table = read_table(
            self.directory / f"sub-{subject}_sessions.tsv", "session_id", strict=False
        )
        self.sessions: list[str | None] = [
            path.name[4:] for path in self.directory.glob("ses-*") if path.is_dir()
        ]
        self._scans_tables: dict[str | None, list[Row]] = {}

    def read_metadata(
        self, path: Path, session: str | None, sidecar: dict[str, Any]
    ) -> ScanMetadata:
        """Return the metadata of the scan at `path` in `session`, whose JSON fields are `sidecar`."""
        selections = self._select_rows(path, session)
        rows = [row for selection in selections for row in selection.rows]
        scan_rows = [row for row in rows if "filename" in row.cells]
        time = _find_earliest_time(scan_rows) or self._find_session_start(session)
        time_error = self._find_time_error(rows) if time is None else None
        errors, hints, age = list[str](), list[str](), None
        for candidate in filter(None, self._iterate_ages(selections, time, sidecar, errors, hints)):
            if age is None or not candidate.is_coarse:
                age = candidate
            if not age.is_coarse or age.months >= ADULT_MONTHS:
                break
        age = age and self._correct_for_prematurity(age, rows, errors)
        hints += [*filter(None, [time_error]), *self.study.age_reader.list_unread_columns(rows)]
        return ScanMetadata(
            age, time, _merge_cells(rows), tuple(errors), () if age else tuple(hints), time_error
        )

    def _select_rows(self, path: Path, session: str | None) -> list[_Selection]:
        """Return the rows of the scan at `path`, the most specific first and the subject's last."""
        tables = [self._get_scans_table(each) for each in dict.fromkeys((session, None))]
        key = get_file_key(path.name)
        subject_rows = [
            row
            for row in self.participant_rows
            if not (self.sessions and _find_session_column(row))
        ]
        selections = [
            *(
                _Selection(
                    [row for row in table if get_file_key(row.cells["filename"]) == key], table
                )
                for table in tables
            ),
            *self._select_session_rows(session),
            _Selection(subject_rows, self.study.participants),
        ]
        if error := next(
            (row.error for each in selections for row in each.rows if row.error), None
        ):
            raise DataError(error)
        return selections

    def _select_session_rows(self, session: str | None) -> list[_Selection]:
        selections = []
        for rows, table in (
            (self.sessions_table, self.sessions_table),
            (self.study_session_rows, self.study.sessions),
            (self.participant_rows, self.study.participants),
            (self.study.common_session_rows, self.study.sessions),
        ):
            if session and (column := next(filter(None, map(_find_session_column, rows)), None)):
                matches = LabelIndex(rows, column, "ses").find_rows(session, self.directory)
                selections.append(_Selection(matches, table))
        return selections

    def _get_scans_table(self, session: str | None) -> list[Row]:
        """Return the scans.tsv of `session`, or for None the subject's, which may cover sessions."""
        if session not in self._scans_tables:
            parts = [self.directory.name, *([f"ses-{session}"] if session else [])]
            path = self.study.root.joinpath(*parts, "_".join([*parts, "scans.tsv"]))
            self._scans_tables[session] = read_table(path, "filename", strict=False)
        return self._scans_tables[session]

    def _find_session_start(self, session: str | None) -> datetime | None:
        entity = f"ses-{session}".lower()
        return _find_earliest_time(
            [
                *self._get_scans_table(session),
                *(
                    row
                    for row in self._get_scans_table(None)
                    if entity in get_file_key(row.cells["filename"]).split("_")
                ),
                *(row for each in self._select_session_rows(session) for row in each.rows),
            ]
        )

    def _find_time_error(self, rows: list[Row]) -> str | None:
        for row in rows:
            if (text := row.get_value("acq_time")) and not parse_datetime(text):
                return row.describe_cell("acq_time", INVALID_DATE_MESSAGE, self.study.root)
        return None

    def _iterate_ages(
        self,
        selections: list[_Selection],
        time: datetime | None,
        sidecar: dict[str, Any],
        errors: list[str],
        hints: list[str],
    ) -> Iterator[Age | None]:
        """Yield the age from each source in order of precedence, reading none before it is needed."""
        for selection in selections[:-1]:
            yield self._read_age(selection, errors)
        if age := self._read_age(selections[-1], errors):
            yield self._extrapolate_age(age, time)
            hints.append(
                f"{age.source} has one age for several sessions, whose dates are missing or "
                "blanked. Give each session an age or an acq_time."
            )
        yield self._compute_age_from_dates(selections, time, sidecar, hints)
        yield self.study.age_reader.read_sidecar_age(sidecar, hints)

    def _read_age(self, selection: _Selection, errors: list[str]) -> Age | None:
        reader = self.study.age_reader
        ages = [
            (row, age)
            for row in selection.rows
            if (age := reader.read_age(row, selection.table, errors))
        ]
        if not ages:
            return None
        first_row, first_age = ages[0]
        for row, age in ages[1:]:
            if age.months != first_age.months:
                column = next(name for name, cell in row.cells.items() if cell == age.value)
                message = (
                    f"differs from '{first_age.value}' on line {first_row.line}. "
                    "Keep one row, or add a session_id column."
                )
                errors.append(reader.describe_cell(row, column, message))
                return None
        return first_age

    def _extrapolate_age(self, age: Age, time: datetime | None) -> Age | None:
        """Advance a subject-level `age`, taken as the age at the first session, to `time`."""
        if len(self.sessions) < 2:
            return age
        starts = [
            start for session in self.sessions if (start := self._find_session_start(session))
        ]
        if (
            time
            and len(starts) == len(self.sessions)  # an undated session might be the first
            and sum(map(is_placeholder_date, starts)) < 2
            and (max(starts) - min(starts)).days <= _MAX_STUDY_DAYS
        ):
            months = age.months + (time.date() - min(starts).date()).days / DAYS_PER_MONTH
            return replace(age, months=months, source=f"{age.source}, advanced by acq_time")
        return replace(age, of_this_session=False) if age.months >= ADULT_MONTHS else None

    def _compute_age_from_dates(
        self,
        selections: list[_Selection],
        time: datetime | None,
        sidecar: dict[str, Any],
        errors: list[str],
    ) -> Age | None:
        """Return the age from the dates of birth and scan. No message or `Age` quotes either."""
        # The subject's row cannot date one of several sessions.
        dated = selections if len(self.sessions) < 2 else selections[:-1]
        birth = self._find_date(selections, BIRTH_DATE_COLUMNS, sidecar, ("PatientBirthDate",))
        scan = self._find_date(
            dated, SCAN_DATE_COLUMNS, sidecar, ("AcquisitionDateTime", "AcquisitionDate")
        )
        if birth is None:
            return None
        source, birth_date = birth
        scan_date = time or (scan[1] if scan else None)
        if birth_date is None:
            errors.append(f"{source} {INVALID_DATE_MESSAGE}")
        elif scan_date is None:
            errors.append(
                f"{source} gives no age, because the scan has no valid date. Add acq_time."
            )
        elif (
            is_placeholder_date(birth_date)
            or is_placeholder_date(scan_date)
            or not 0 <= (days := (scan_date.date() - birth_date.date()).days) < 120 * 365
        ):
            errors.append(
                f"{source} gives no age, because it or the scan's date seems blanked or shifted. Add age_days."
            )
        else:
            return Age(days * MONTHS_PER_UNIT["days"], str(days), "days", source)
        return None

    def _find_date(
        self,
        selections: list[_Selection],
        columns: tuple[str, ...],
        sidecar: dict[str, Any],
        keys: tuple[str, ...],
    ) -> tuple[str, datetime | None] | None:
        """Return the location and date (None if invalid) in the first of `columns`, or else `keys`."""
        for row in (row for selection in selections for row in selection.rows):
            for column in columns:
                if text := row.get_value(column):
                    table_name = row.path.relative_to(self.study.root).as_posix()
                    return f"{table_name}, column {column}", parse_datetime(text)
        for key in keys:
            if text := find_field(sidecar, key):
                return f"the sidecar's {key}", parse_datetime(text)
        return None

    def _correct_for_prematurity(self, age: Age, rows: list[Row], errors: list[str]) -> Age | None:
        if age.prematurity_months is not None or age.is_coarse:
            return age
        # The gestational age at birth may be in the row of any one session.
        rows = [*rows, *self.participant_rows, *self.sessions_table, *self.study_session_rows]
        reader = self.study.age_reader
        months = reader.read_prematurity(rows, errors if age.corrected_months is None else [])
        if months is None:
            return age
        corrected = age.with_prematurity(months)
        try:
            check_minimum_age(corrected)
        except ValueError as error:
            errors.append(f"{age.source}: '{age.value}' with the gestational age at birth {error}")
            return None
        return corrected


def _merge_cells(rows: list[Row]) -> dict[str, str]:
    """Return the cells of `rows`, of which an earlier one takes precedence."""
    return {name: cell for row in reversed(rows) for name, cell in row.cells.items()}


def _find_earliest_time(rows: list[Row]) -> datetime | None:
    times = (parse_datetime(row.cells.get("acq_time", "")) for row in rows)
    return min(filter(None, times), default=None)


def _find_session_column(row: Row) -> str | None:
    return next((name for name in ("session_id", "session", "ses") if row.get_value(name)), None)
