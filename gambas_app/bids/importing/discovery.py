"""Discovery of an export's anatomical series, grouped into visits."""

from collections import defaultdict
from datetime import date
from pathlib import Path

from gambas_app.bids.importing import flywheel
from gambas_app.bids.importing.classification import find_skip_reason
from gambas_app.bids.importing.dicom import find_dicom_series
from gambas_app.bids.importing.options import ImportOptions, Reporter
from gambas_app.bids.importing.series import Patient, Series, normalize_id
from gambas_app.bids.importing.sources import list_files
from gambas_app.errors import DataError, NothingToDoError

Visit = list[tuple[Series, Patient]]  # one patient's series of one day and scanner, in order


def find_visits(options: ImportOptions, work_directory: Path, reporter: Reporter) -> list[Visit]:
    """Return the visits in `options.source` by date, and report each series that is in none."""
    errors: list[str] = []
    files = list_files(options.source, options.root, work_directory, errors)
    other_files = [file for path, file in files.items() if not flywheel.is_nifti(path)]
    all_series = find_dicom_series(reporter.track_progress("Reading headers", other_files), errors)
    dicom_acquisitions = set(map(_get_acquisition_key, all_series))
    for path in filter(flywheel.is_nifti, files):
        try:
            all_series.append(flywheel.read_nifti_series(files[path], files))
        except DataError as error:
            errors.append(str(error))
    if not (all_series or errors):
        raise NothingToDoError(
            f"{options.source}: has no DICOM or NIfTI file. Give an export's directory or zip file."
        )

    visits = defaultdict[tuple[str, ...], Visit](list)
    for series in sorted(all_series, key=_get_acquisition_order):
        reason = find_skip_reason(series)
        if not series.is_dicom and _get_acquisition_key(series) in dicom_acquisitions:
            reason = "The DICOM of its acquisition is used instead."
        if reason:
            reporter.report_series("skip", series, reason)
            continue
        try:
            flywheel.apply_containers(series, files, options.source, options.flywheel_layout)
            patient = series.get_patient(options.site)
        except DataError as error:
            errors.append(str(error))
            continue
        key = (*map(normalize_id, (patient.patient_id, patient.site)), series.visit_id)
        visits[key].append((series, patient))
    for message in errors:
        reporter.report("fail", message)
    return sorted(visits.values(), key=lambda visit: visit[0][0].scan_date or date.max)


def _get_acquisition_key(series: Series) -> tuple[Path, str]:
    return flywheel.get_acquisition_directory(series), series.get_text("SeriesNumber")


def _get_acquisition_order(series: Series) -> tuple[str, ...]:
    time = series.get_text("SeriesTime") or series.get_text("AcquisitionTime")
    # dcm2niix used to write 14:45:1.000000.
    digits = "".join(part.zfill(2) for part in time.split(".")[0].split(":"))
    return digits, series.get_text("SeriesNumber").zfill(12), str(series.path)
