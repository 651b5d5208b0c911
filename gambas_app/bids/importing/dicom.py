"""DICOM files: their grouping into series, and conversion by dcm2niix."""

import subprocess
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import dcm2niix
import numpy as np
import pydicom
from pydicom.errors import InvalidDicomError
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag

from gambas_app.bids.importing.series import DATE_FIELDS, Series
from gambas_app.bids.importing.sources import SourceFile
from gambas_app.bids.tables import make_id
from gambas_app.errors import DataError
from gambas_app.imaging.volume import Grid

_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "PatientAge", *DATE_FIELDS),
    *("InstitutionName", "Manufacturer", "ManufacturerModelName", "DeviceSerialNumber"),
    *("MagneticFieldStrength", "ImagingFrequency", "Modality", "ImageType", "NumberOfFrames"),
    *("SeriesDescription", "ProtocolName", "SeriesNumber", "SeriesTime", "Rows"),
    *("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"),
)
# Converting a keyword to its tag is slow, so it is not left to each `dcmread`.
_HEADER_TAGS = list(map(Tag, _KEYWORDS))
_POSITION_TAGS = [Tag("ImagePositionPatient"), Tag("PerFrameFunctionalGroupsSequence")]
_LPS_TO_RAS = np.array([-1, -1, 1])
_POSITION_TOLERANCE = 0.1  # in voxels
_TIMEOUT_SECONDS = 600
# dcm2niix may write an image and exit with 0 after these warnings.
_GEOMETRY_WARNINGS = (
    "Unable to determine slice direction",
    "Unable to determine spatial orientation",
    "Bogus spatial matrix",
    "File not large enough",
    "Interslice distance varies",
)
_REMEDY = "Export the whole series again."


def find_dicom_series(files: Iterable[SourceFile], errors: list[str]) -> list[Series]:
    """Return the series in `files`. Each unreadable DICOM file adds to `errors`."""
    series_by_key: dict[tuple[str, str], Series] = {}
    instances = set()
    for file in files:
        try:
            header = _read_header(file)
        except DataError as error:
            errors.append(str(error))
            continue
        if header is None:
            continue
        # An anonymiser may give several series one UID.
        series_id = make_id(*map(header.get, ("SeriesInstanceUID", "SeriesNumber", "StudyDate")))
        key = (series_id, header.get("PatientID", ""))
        if (instance := (key, header.get("SOPInstanceUID", file))) not in instances:
            instances.add(instance)
            series_by_key.setdefault(key, Series(series_id, header)).files.append(file)
    return list(series_by_key.values())


def convert_series(series: Series, directory: Path) -> list[Path]:
    """Convert `series` in the empty `directory`. Return the NIfTI files, which have sidecars."""
    for index, file in enumerate(series.files):
        file.copy_to(directory / f"{index}.dcm")
    options = ["-g", "i", "-b", "y", "-z", "n", "-f", "image", "-o", str(directory)]
    try:
        process = subprocess.run(
            [dcm2niix.bin, *options, str(directory)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DataError(f"{series.path}: dcm2niix did not finish ({error}). {_REMEDY}") from error
    lines = process.stdout.splitlines()
    causes = [line for line in lines if any(text in line for text in _GEOMETRY_WARNINGS)]
    paths = sorted(directory.glob("*.nii"))
    if process.returncode or causes or not paths:
        cause = next(iter(causes or [line for line in lines if "Error" in line]), "no image")
        raise DataError(
            f"{series.path}: dcm2niix cannot convert its series (status {process.returncode}: "
            f"{cause.replace(str(directory), '')}). {_REMEDY}"
        )
    return paths


def check_slice_positions(series: Series, grid: Grid) -> None:
    """Raise `DataError` unless the slices of `series` are exactly those of the converted `grid`.

    dcm2niix stacks or interpolates the slices of an incomplete series, which distorts the head.
    It also misplaces frames that are out of spatial order, if each has its own orientation.
    """
    file_positions = [_read_positions(file) for file in series.files]
    positions = [position for each in file_positions for position in each]
    indices = grid.to_index(np.array(positions) * _LPS_TO_RAS)
    axis = np.ptp(indices, axis=0).argmax()
    is_on_grid = np.abs(indices - indices.round()).max() <= _POSITION_TOLERANCE
    if not is_on_grid or set(indices[:, axis].round()) != set(range(grid.shape[axis])):
        raise DataError(
            f"{series.path}: the {len(positions)} slices of its series are not evenly spaced, or "
            f"some are missing. {_REMEDY}"
        )
    boundaries = np.cumsum([len(each) for each in file_positions])[:-1]
    for slice_indices in np.split(indices[:, axis].round(), boundaries):
        order = list(dict.fromkeys(slice_indices))  # echoes repeat a position
        if sorted(order) not in (order, order[::-1]):
            raise DataError(
                f"{series.path}: its frames are not stored in spatial order, so dcm2niix may "
                "misplace them. Export the series as single-frame DICOM."
            )


def _read_header(file: SourceFile) -> dict[str, Any] | None:
    """Return the `_KEYWORDS` of `file` as text, or None if it is not a DICOM instance."""

    def format_fields(dataset: pydicom.Dataset) -> dict[str, Any]:
        return {
            element.keyword.replace("ManufacturerModel", "ManufacturersModel"): (
                list(map(str, value)) if isinstance(value, MultiValue) else str(value)
            )
            for element in dataset
            if (value := element.value) is not None
        }

    if file.path.name.upper() == "DICOMDIR":
        return None
    header = _read_dataset(file, _HEADER_TAGS, format_fields)
    if header is None and file.path.suffix.lower() not in (".dcm", ".dicom", ".ima"):
        return None
    if not header or "SeriesInstanceUID" not in header:
        raise DataError(f"{file.path}: is truncated, or has no DICOM header. {_REMEDY}")
    return header


def _read_positions(file: SourceFile) -> list[list[float]]:
    """Return the LPS position, in mm, of the first pixel of each frame in `file`."""

    def list_positions(dataset: pydicom.Dataset) -> list[list[float]]:
        frames = dataset.get("PerFrameFunctionalGroupsSequence", [])
        planes = [frame.PlanePositionSequence[0] for frame in frames] or [dataset]
        return [[float(plane.ImagePositionPatient[axis]) for axis in range(3)] for plane in planes]

    return _read_dataset(file, _POSITION_TAGS, list_positions) or []


def _read_dataset[T](
    file: SourceFile, tags: list[BaseTag], extract: Callable[[pydicom.Dataset], T]
) -> T | None:
    """Return `extract` of the `tags` in `file`, or None if it has no DICOM preamble."""
    with file.open() as stream, warnings.catch_warnings(action="ignore"):
        try:
            return extract(pydicom.dcmread(stream, stop_before_pixels=True, specific_tags=tags))
        except InvalidDicomError:
            return None
        except Exception as error:  # pydicom parses lazily, and raises many types for bad bytes
            raise DataError(f"{file.path}: is not valid DICOM ({error}). {_REMEDY}") from error
