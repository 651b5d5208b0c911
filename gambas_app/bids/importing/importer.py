"""An import: each visit's new series get their names in the key, and then their files."""

import os
import re
import secrets
from contextlib import nullcontext
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gambas_app.bids.importing import dataset
from gambas_app.bids.importing.conversion import ConvertedScan, convert_scan
from gambas_app.bids.importing.discovery import Visit, find_visits
from gambas_app.bids.importing.id_table import IdTable
from gambas_app.bids.importing.key import IMPORT_ID_FIELD, KeyRecord, read_key, write_key
from gambas_app.bids.importing.options import ImportOptions, Reporter
from gambas_app.bids.importing.series import Patient, Series, normalize_id
from gambas_app.bids.importing.session_ages import SessionAge, compute_session_age
from gambas_app.bids.importing.subjects import Subject, SubjectResolver, find_next_number
from gambas_app.bids.tables import MISSING_VALUE, read_table
from gambas_app.errors import DataError, UsageError
from gambas_app.files import check_writable, lock_file
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.volume import Volume

# The shifted date of each subject's first imported scan. BIDS marks shifted dates by a year up to 1925.
_FIRST_SHIFTED_DATE = date(1905, 7, 1)
_SCANNER_FIELDS = ("Manufacturer", "ManufacturersModelName", "DeviceSerialNumber")


def import_export(options: ImportOptions, reporter: Reporter) -> None:
    """Add the new series of `options.source` to the dataset, and give `reporter` every outcome."""
    _validate_paths(options)
    table = IdTable(options.id_table_path)
    read_table(options.root / "participants.tsv", "participant_id")  # fail before any conversion
    if not options.dry_run:
        check_writable(options.key_path.parent)
    with (
        nullcontext() if options.dry_run else lock_file(options.root / "import"),
        TemporaryDirectory(prefix="gambas-import-") as directory,
    ):
        records = read_key(options.key_path, options.root)
        visits = find_visits(options, Path(directory), reporter)
        patients = (patient for visit in visits for _, patient in visit)
        resolver = SubjectResolver(patients, records, table, options.root)
        importer = _Importer(options, records, resolver, reporter, Path(directory))
        for visit in reporter.track_progress("Importing", visits):
            importer.import_visit(visit)
        importer.save_key()


def _validate_paths(options: ImportOptions) -> None:
    root = options.root
    if not options.source.exists():
        raise UsageError(
            f"{options.source}: does not exist. Give an export's directory or zip file."
        )
    for path in filter(None, (options.source, options.key_path, options.id_table_path)):
        if path.resolve().is_relative_to(root.resolve()):
            raise UsageError(
                f"{path}: identifies patients, but is inside the dataset {root}. Keep it elsewhere."
            )
    if (options.site or "").lower() == MISSING_VALUE:
        raise UsageError(f"--site {options.site}: means a missing value. Give the site's name.")
    is_empty = not root.exists() or (root.is_dir() and not any(root.glob("[!.]*")))
    if not (is_empty or (root / "dataset_description.json").exists()):
        raise UsageError(f"{root}: is neither empty nor a BIDS dataset. Give a new directory.")


class _Importer:
    """The state of one import: the key's `records`, to which a dry run adds in memory only."""

    def __init__(
        self,
        options: ImportOptions,
        records: list[KeyRecord],
        resolver: SubjectResolver,
        reporter: Reporter,
        work_directory: Path,
    ) -> None:
        self.options, self.root, self.records = options, options.root, records
        self.resolver, self.reporter, self.work_directory = resolver, reporter, work_directory
        self.records_by_series = {record.series_id: record for record in records}
        self.is_key_modified = False
        self.reported_warnings: set[str] = set()
        if not (self.root / "dataset_description.json").exists():
            for record in records:  # a new directory gets every scan again, under the same name
                record.status = "pending"

    def save_key(self) -> None:
        """Write the key, if it has changed."""
        if self.is_key_modified and not self.options.dry_run:
            write_key(self.options.key_path, self.records)
        self.is_key_modified = False

    def import_visit(self, visit: Visit) -> None:
        """Import the new series of `visit`. An invalid series does not affect the others."""
        first_series, patient = visit[0]
        new_series = [each for each in visit if not self._report_if_known(*each)]
        if not (new_series or self.resolver.table.find_assignment(patient)):
            return
        try:
            subject = self.resolver.resolve_subject(patient)
        except DataError as error:
            for series, _ in new_series or visit[:1]:
                self.reporter.report_series("fail", series, f"{patient.describe()}: {error}")
            return
        scans: dict[str, tuple[Series, ConvertedScan]] = {}  # by series_id
        for series, series_patient in new_series:
            try:
                if scan := self._convert_new_scan(series, subject, scans):
                    scans[series.series_id] = (series, scan)
                    self._reserve_name(series, series_patient, subject, scan)
            except DataError as error:
                self.reporter.report("fail", str(error))
        age = compute_session_age(first_series, subject)
        try:
            self._write_session(first_series, subject, age, scans)
        except DataError as error:  # a table that the user has edited; the rows stay pending
            self.reporter.report("fail", str(error))

    def _report_if_known(self, series: Series, patient: Patient) -> bool:
        """Return whether the key has `series` as imported, and if so report it."""
        if (record := self.records_by_series.get(series.series_id)) is None:
            return False
        exists = os.path.lexists(record.get_path(self.root))
        if normalize_id(record.patient.patient_id) != normalize_id(patient.patient_id):
            message = f"It is already {record.filename}, as {record.patient.describe()}."
            self.reporter.report_series("check", series, message)
        elif record.status == "pending" and not exists:
            return False
        elif not exists:
            message = f"It was imported as {record.filename}, which has been removed or renamed."
            self.reporter.report_series("skip", series, message)
        elif len(series.files) > record.file_count:
            self.reporter.report_series(
                "fail",
                series,
                f"It has {len(series.files)} files, but {record.filename} was made from "
                f"{record.file_count}. Delete that image, and set its status in the key to pending.",
            )
        else:
            self._mark_imported(record)
            self.reporter.report_series("known", series, record.filename)
        return True

    def _mark_imported(self, record: KeyRecord) -> None:
        self.is_key_modified |= record.status != "imported"
        record.status = "imported"

    def _list_session_records(self, series: Series, subject: Subject) -> list[KeyRecord]:
        key = (subject.participant_id, series.visit_id)
        return [each for each in self.records if (each.participant_id, each.visit_id) == key]

    def _convert_new_scan(
        self, series: Series, subject: Subject, scans: dict[str, tuple[Series, ConvertedScan]]
    ) -> ConvertedScan | None:
        """Return the scan of `series`, unless it is another contrast or a copy of one of its session."""
        scan = convert_scan(series, self.work_directory)
        if scan is None:
            message = "Its name, ImageType and timings do not show a magnitude T2w, T1w or FLAIR."
            self.reporter.report_series("skip", series, message)
            return None
        for record in self._list_session_records(series, subject):
            path = record.get_path(self.root)
            if not record.filename.endswith(f"_{scan.contrast}.nii.gz") or (
                f"_acq-{scan.acquisition}_" not in record.filename
            ):
                continue
            if record.series_id in scans:
                volume = scans[record.series_id][1].volume
            elif path.exists():
                volume = load_volume(path)
            else:
                continue
            if _has_equal_voxels(volume, scan.volume):
                self.reporter.report_series("skip", series, f"It is a copy of {record.filename}.")
                return None
        return scan

    def _reserve_name(
        self, series: Series, patient: Patient, subject: Subject, scan: ConvertedScan
    ) -> None:
        """Give `series` a pending record, with the next free session and run."""
        self.is_key_modified = True
        if record := self.records_by_series.get(series.series_id):
            record.file_count = len(series.files)
            return
        directory = self.root / subject.participant_id
        subject_records = [r for r in self.records if r.participant_id == subject.participant_id]
        if session_records := self._list_session_records(series, subject):
            session_id = session_records[0].session_id
        else:
            names = [r.session_id for r in subject_records] + [
                p.name for p in directory.glob("ses-*")
            ]
            session_id = f"ses-{find_next_number(name[4:] for name in names):02d}"
        prefix = f"{subject.participant_id}_{session_id}_acq-{scan.acquisition}_run-"
        names = [r.filename for r in session_records]
        names += [path.name for path in directory.glob(f"{session_id}/anat/*")]
        matches = (re.match(rf"{prefix}(\d+)_{scan.contrast}\.", name) for name in names)
        run = find_next_number(match[1] for match in matches if match)
        record = KeyRecord(
            subject.participant_id,
            session_id,
            patient,
            series.scan_date,
            _shift_date(series.scan_date, subject_records),
            f"{prefix}{run}_{scan.contrast}.nii.gz",
            "pending",
            len(series.files),
            series.visit_id,
            series.series_id,
            f"x{secrets.token_hex(12)}",
        )
        self.records.append(record)
        self.records_by_series[series.series_id] = record

    def _write_session(
        self,
        first_series: Series,
        subject: Subject,
        age: SessionAge,
        scans: dict[str, tuple[Series, ConvertedScan]],
    ) -> None:
        """Write the key, then the session's rows, then `scans`, so that any prefix can be resumed."""
        records = [self.records_by_series[series_id] for series_id in scans] or [
            record
            for record in self._list_session_records(first_series, subject)
            if record.get_path(self.root).exists()
        ]
        if not records:
            return
        if not self.options.dry_run:
            if scans:
                self.save_key()
            self._write_rows(first_series, records[0], subject, age)
        for series, scan in scans.values():
            record = self.records_by_series[series.series_id]
            if not self.options.dry_run:
                sidecar = scan.sidecar | {IMPORT_ID_FIELD: record.import_id}
                sidecar |= {"PatientAge": age.rounded} if age.rounded else {}
                dataset.write_scan(record.get_path(self.root), scan.volume, sidecar)
            self._mark_imported(record)
            days = "" if age.days is None else f", at {age.days} days"
            self.reporter.report_series("add", series, f"{record.filename}{days}")
        if scans:
            for warning in subject.warnings:
                self._warn_once(f"{subject.participant_id} {warning}")
            if age.warning:
                self._warn_once(f"{subject.participant_id}/{records[0].session_id}: {age.warning}")

    def _write_rows(
        self, series: Series, record: KeyRecord, subject: Subject, age: SessionAge
    ) -> None:
        participant_id, assignment = record.participant_id, subject.assignment
        dataset.write_top_level_files(self.root)
        session_cells = {
            "session_id": record.session_id,
            "acq_time": f"{record.shifted_date}T00:00:00" if record.shifted_date else None,
            "age_days": None if age.days is None else str(age.days),
            "site": record.patient.site,
            "scanner": " ".join(filter(None, map(series.get_text, _SCANNER_FIELDS))),
        }
        # An age that the user has removed is restored only from the ID table.
        for path, cells, column, fill in (
            (
                self.root / "participants.tsv",
                {"participant_id": participant_id, "sex": subject.sex},
                "sex",
                True,
            ),
            (
                self.root / participant_id / f"{participant_id}_sessions.tsv",
                session_cells,
                "age_days",
                bool(assignment and assignment.birth_date),
            ),
        ):
            if existing := dataset.add_row(path, cells, fill=fill).get(column):
                self._warn_once(
                    f"{path}: keeps {column} {existing} for {next(iter(cells.values()))}, but this "
                    f"import gives {cells[column]}. Correct the cell if it is wrong."
                )

    def _warn_once(self, message: str) -> None:
        if message not in self.reported_warnings:
            self.reported_warnings.add(message)
            self.reporter.report("check", message)


def _shift_date(scan_date: date | None, subject_records: list[KeyRecord]) -> date | None:
    """Return `scan_date`, shifted like the dates of the subject's earlier `subject_records`."""
    for record in subject_records:
        if scan_date and record.scan_date and record.shifted_date:
            return record.shifted_date + (scan_date - record.scan_date)
    return _FIRST_SHIFTED_DATE if scan_date else None


def _has_equal_voxels(first: Volume, second: Volume) -> bool:
    return np.array_equal(first.reorient().data, second.reorient().data, equal_nan=True)
