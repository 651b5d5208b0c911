"""Flywheel exports: NIfTI files with sidecars, and the subjects and sessions around them."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from gambas_app.bids.importing.series import Series
from gambas_app.bids.importing.sources import SourceFile
from gambas_app.bids.tables import make_id
from gambas_app.errors import DataError

# The subject's and the session's directory, as `fw sync` and a downloaded archive lay them out.
_SYNC_PATTERN = re.compile(r"(.*/SUBJECTS/[^/]+)(/SESSIONS/[^/]+)/ACQUISITIONS/.*")
_DOWNLOAD_PATTERN = re.compile(r"(.*/(?:flywheel|scitran)(?:/[^/]+){3})(/[^/]+)(?:/[^/]+){2}")
_PLAIN_PATTERN = re.compile(r"(.*/[^/]+)(/[^/]+)(?:/[^/]+){2}")
_SECONDS_PER_DAY = 86400


def is_nifti(path: Path) -> bool:
    """Return whether `path` has a NIfTI extension."""
    return path.name.endswith((".nii", ".nii.gz"))


def read_nifti_series(file: SourceFile, files: Mapping[Path, SourceFile]) -> Series:
    """Return the series of the NIfTI `file`. Its header is empty if `files` has no sidecar for it."""
    sidecar_path = file.path.with_name(re.sub(r"\.nii(\.gz)?$", ".json", file.path.name))
    header = _get_object(_read_object(files, Path(f"{file.path}.flywheel.json")), "info")
    header |= _read_object(files, sidecar_path)
    with file.open() as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return Series(make_id(digest), header, [file], is_dicom=False)


def get_acquisition_directory(series: Series) -> Path:
    """Return the directory that holds the first file of `series`, or its .dicom.zip archive."""
    paths = (series.path, *series.path.parents)
    return next(
        (path for path in paths if path.name.endswith((".dicom.zip", ".dcm.zip"))), series.path
    ).parent


def apply_containers(
    series: Series, files: Mapping[Path, SourceFile], source: Path, is_plain_layout: bool
) -> None:
    """Add to `series` what its Flywheel subject and session state, if its path names them.

    `is_plain_layout` says that paths below `source` end with SUBJECT/SESSION/ACQUISITION/FILE.
    """
    path = (get_acquisition_directory(series) / "file").as_posix()
    patterns = (_SYNC_PATTERN, _PLAIN_PATTERN if is_plain_layout else _DOWNLOAD_PATTERN)
    match = next(filter(None, (pattern.fullmatch(path) for pattern in patterns)), None)
    if match is None:
        return
    subject_directory, session_directory = Path(match[1]), Path(match[1] + match[2])
    if match.re is _PLAIN_PATTERN and not subject_directory.is_relative_to(source):
        raise DataError(
            f"{series.path}: is not at SUBJECT/SESSION/ACQUISITION/FILE below {source}, as "
            "--flywheel-layout requires. Move it there."
        )
    # A directory named "flywheel" may be a coincidence, so there the header's PatientID wins.
    if match.re is _DOWNLOAD_PATTERN and series.get_text("PatientID"):
        return
    subject, session = (
        _read_object(files, directory / f"{directory.name}.flywheel.json")
        for directory in (subject_directory, session_directory)
    )
    series.flywheel_directory = subject_directory
    fields = {
        "PatientID": subject_directory.name,
        "StudyInstanceUID": session_directory.name,
        "PatientSex": subject.get("sex"),
        "PatientBirthDate": subject.get("date_of_birth"),
        "StudyDate": None if series.scan_date else _find_date(session, session_directory.name),
    }
    series.header |= {name: value for name, value in fields.items() if value}
    if isinstance(seconds := session.get("age"), int | float) and seconds > 0:
        series.flywheel_age_days = int(seconds // _SECONDS_PER_DAY)


def _find_date(session: dict[str, Any], label: str) -> str | None:
    """Return the local date of the `session`'s timestamp, or else the date that starts `label`."""
    with suppress(KeyError, TypeError, ValueError):
        time = datetime.fromisoformat(session["timestamp"])
        zone = session.get("timezone")
        return (
            (time.astimezone(ZoneInfo(zone)) if zone and time.tzinfo else time).date().isoformat()
        )
    return match[0] if (match := re.match(r"\d{4}-\d\d-\d\d", label)) else None


def _get_object(content: dict[str, Any], key: str) -> dict[str, Any]:
    return content[key] if isinstance(content.get(key), dict) else {}


def _read_object(files: Mapping[Path, SourceFile], path: Path) -> dict[str, Any]:
    """Return the JSON object at `path`, or an empty one if `files` lacks it."""
    if path not in files:
        return {}
    with files[path].open() as stream:
        try:
            return {**json.load(stream, strict=False)}
        except (TypeError, ValueError) as error:
            raise DataError(f"{path}: is not a JSON object ({error}). Export it again.") from error
