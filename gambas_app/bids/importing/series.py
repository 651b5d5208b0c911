"""A series of an export, and what its header says of the patient, the date and the scanner."""

import re
import unicodedata
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from gambas_app.bids.covariates import SEXES
from gambas_app.bids.dates import is_placeholder_date, parse_datetime
from gambas_app.bids.importing.sources import SourceFile
from gambas_app.bids.sidecars import classify_field_strength, find_field
from gambas_app.bids.tables import MISSING_VALUE, make_id
from gambas_app.errors import DataError

DATE_FIELDS = ("StudyDate", "SeriesDate", "AcquisitionDateTime", "AcquisitionDate")


@dataclass(frozen=True)
class Patient:
    """A child as one series describes it. `patient_id` is unique only within `site`."""

    patient_id: str
    site: str
    name: str = ""
    birth_date: date | None = None
    sex: str | None = None
    flywheel_directory: Path | None = None  # of the Flywheel subject

    def describe(self) -> str:
        """Return the patient ID and site, for messages."""
        return f"patient '{self.patient_id}' at site '{self.site}'"


@dataclass
class Series:
    """The DICOM `files` of one series, or one NIfTI file. `series_id` is equal in every export."""

    series_id: str
    header: dict[str, Any]  # keyed as in a dcm2niix sidecar, with the patient's identifiers
    files: list[SourceFile] = field(default_factory=list)
    is_dicom: bool = True
    flywheel_directory: Path | None = None  # of the Flywheel subject
    flywheel_age_days: int | None = None

    @property
    def path(self) -> Path:
        """The path of the first file."""
        return self.files[0].path

    @property
    def scan_date(self) -> date | None:
        """The date of the scan, or None if it is absent or blanked."""
        return next(filter(None, map(self.get_date, DATE_FIELDS)), None)

    @property
    def visit_id(self) -> str:
        """A hash that is equal for a patient's series of one day and one scanner."""
        scanner = self.get_text("DeviceSerialNumber") or self.get_text("ManufacturersModelName")
        visit = self.scan_date or self.get_text("StudyInstanceUID")
        return make_id(visit, scanner, classify_field_strength(self.header))

    def get_text(self, name: str) -> str:
        """Return the header field `name` with single spaces, or "" if it is missing."""
        text = " ".join((find_field(self.header, name) or "").split())
        return "" if text.lower() == MISSING_VALUE else text

    def get_date(self, name: str) -> date | None:
        """Return the date in the header field `name`, or None if it is absent or blanked."""
        time = parse_datetime(self.get_text(name))
        return None if time is None or is_placeholder_date(time) else time.date()

    def get_patient(self, site: str | None) -> Patient:
        """Return the series' patient. `site` replaces the header's institution."""
        patient_id = self.get_text("PatientID")
        if not patient_id or re.fullmatch(r"(?i)anon(ym(ous|i[sz]ed))?|unknown|none", patient_id):
            raise DataError(
                f"{self.path}: has no usable PatientID ('{patient_id}'), so its child is unknown. Export it "
                "with one or, if its path is SUBJECT/SESSION/ACQUISITION/FILE, pass --flywheel-layout."
            )
        if not (self.scan_date or self.get_text("StudyInstanceUID")):
            raise DataError(
                f"{self.path}: has neither a date nor a StudyInstanceUID, so its session is unknown. "
                "Export it with one, or pass --flywheel-layout."
            )
        serial_number = self.get_text("DeviceSerialNumber") or "unknown"
        return Patient(
            patient_id,
            site or self.get_text("InstitutionName") or f"scanner {serial_number}",
            self.get_text("PatientName"),
            self.get_date("PatientBirthDate"),
            SEXES.get(self.get_text("PatientSex").lower()),
            self.flywheel_directory,
        )


def normalize_id(text: str) -> str:
    """Return a patient ID or site without case, leading zeros and spreadsheets' number formats."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return re.sub(r"^'?0*(?=.)|(?<=\d),(?=\d{3})|(?<=\d)\.0+$", "", text)
