"""Conversion of one series to a validated volume, with its contrast and acquisition label."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gambas_app.bids.importing.anonymization import make_sidecar
from gambas_app.bids.importing.classification import classify_contrast
from gambas_app.bids.importing.dicom import check_slice_positions, convert_series
from gambas_app.bids.importing.series import Series
from gambas_app.bids.index import Contrast, Scan
from gambas_app.bids.sidecars import classify_field_strength, get_series_name, is_fast_name
from gambas_app.errors import DataError
from gambas_app.files import read_json
from gambas_app.imaging.loading import has_handedness_conflict, open_image, read_volume
from gambas_app.imaging.scan import read_head_grid
from gambas_app.imaging.volume import Volume


@dataclass(frozen=True)
class ConvertedScan:
    """The `volume` of a series, its anonymous `sidecar`, and the parts of its BIDS name."""

    volume: Volume
    sidecar: dict[str, Any]
    contrast: Contrast
    acquisition: str


def convert_scan(series: Series, work_directory: Path) -> ConvertedScan | None:
    """Return the T2w, T1w or FLAIR scan in `series`, or None if it has another contrast."""
    with TemporaryDirectory(dir=work_directory) as directory:
        if series.is_dicom:
            paths = convert_series(series, Path(directory))
            # dcm2niix writes no sidecar for a resampled copy.
            sidecars = {p: read_json(s) for p in paths if (s := p.with_suffix(".json")).exists()}
        else:
            name = "image.nii.gz" if series.path.suffix == ".gz" else "image.nii"
            sidecars = {series.files[0].copy_to(Path(directory, name)): series.header}
        images = [(p, c) for p, sidecar in sidecars.items() if (c := classify_contrast(sidecar))]
        if not images:
            return None
        if len(images) > 1:
            raise DataError(
                f"{series.path}: its series holds {len(images)} images, expected one. "
                "Export one echo and one orientation as a series."
            )
        path, contrast = images[0]
        try:
            volume = _read_head_volume(path)
        except DataError as error:
            raise DataError(str(error).replace(str(path), str(series.path))) from error
    if series.is_dicom:
        check_slice_positions(series, volume.grid)
    metadata = series.header | sidecars[path]  # dcm2niix omits a manufacturer that it does not know
    acquisition = Scan(work_directory, path, "", None, grid=volume.grid).plane[:3]
    if classify_field_strength(metadata) != "high" and is_fast_name(get_series_name(metadata)):
        acquisition += "Fast"
    sidecar = make_sidecar(metadata, series.get_text("PatientName"))
    return ConvertedScan(volume, sidecar, contrast, acquisition)


def _read_head_volume(path: Path) -> Volume:
    image = open_image(path)
    read_head_grid(image)
    if has_handedness_conflict(image):
        raise DataError(
            f"{path}: its qform and sform disagree on left and right. Import its DICOM instead."
        )
    return read_volume(image)
