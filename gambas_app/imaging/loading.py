"""NIfTI input and output. All other libraries receive voxels and affines from this module."""

import gzip
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nibabel
import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage
from scipy import linalg

from gambas_app.errors import DataError, UsageError
from gambas_app.files import write_atomically
from gambas_app.imaging.intensity import quantize_intensity
from gambas_app.imaging.volume import Grid, Volume

MAX_AXIS_LENGTH = 1024
MAX_VOXEL_COUNT = 512**3  # 0.5 GiB in float32
_GZIP_CHUNK_BYTES = 2**20
_MAX_SHEAR = 0.02  # cosine between axes; rounding to a few decimals causes far less
_MIN_VOXEL_SIZE = 1e-5  # in the header's units, which may be metres
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
_RECONVERT_REMEDY = "Convert it again from DICOM."


@contextmanager
def _translate_read_errors(name: str | Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        cause = "is a broken symbolic link" if Path(name).is_symlink() else "does not exist"
        raise DataError(
            f"{name}: {cause}. Check the path; in a DataLad dataset, run `datalad get`."
        ) from error
    except (OSError, EOFError, zlib.error, ImageFileError, HeaderDataError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{name}: is not a whole NIfTI image ({cause}). Copy it again.") from error


@contextmanager
def translate_memory_error(image: SpatialImage) -> Iterator[None]:
    """Raise `DataError` if the block runs out of memory while it reads `image`."""
    try:
        yield
    except MemoryError as error:
        raise DataError(
            f"{get_image_name(image)}: its {'x'.join(map(str, image.shape))} voxels do not fit in "
            "the available memory. Raise the memory limit, or resample the image to 1 mm."
        ) from error


def open_image(path: Path) -> SpatialImage:
    """Open the image at `path`, reading only its header."""
    with _translate_read_errors(path):
        image = nibabel.load(path)
    if not isinstance(image, SpatialImage):
        raise DataError(f"{path}: is a {type(image).__name__}, not a volume. Use a NIfTI image.")
    return image


def load_volume(path: Path) -> Volume:
    """Read the image at `path` as a float32 volume."""
    return read_volume(open_image(path))


def get_image_name(image: SpatialImage) -> str:
    """Return the filename of `image` for messages, or a placeholder if it has none."""
    return image.get_filename() or "The image"


def read_volume(image: SpatialImage) -> Volume:
    """Read `image` as a float32 volume. Complex voxels are converted to their magnitude."""
    grid, name = read_grid(image), get_image_name(image)
    if image.get_data_dtype().kind not in "biufc":
        raise DataError(
            f"{name}: has data type {image.get_data_dtype()}, expected scalar intensities. "
            f"{_RECONVERT_REMEDY}"
        )
    with translate_memory_error(image):
        with _translate_read_errors(name):
            data = _read_array(image)
        data = np.abs(data) if np.iscomplexobj(data) else data
        return Volume(np.array(data.reshape(grid.shape), np.float32, order="C"), grid.affine)


def _read_array(image: SpatialImage) -> np.ndarray:
    name = get_image_name(image)
    if image.in_memory or not name.endswith(".nii.gz"):
        return np.asanyarray(image.dataobj)
    with gzip.open(name) as stream:
        data = np.asanyarray(type(image).from_stream(stream).dataobj)  # type: ignore[attr-defined]
        while stream.read(_GZIP_CHUNK_BYTES):  # gzip checks its CRC only at the end of the file
            pass
    return data


def read_grid(image: SpatialImage) -> Grid:
    """Validate the geometry of `image` and return it in mm, without shear due to rounding.

    The sform is used, unless it is invalid or badly sheared and the qform is valid.
    """
    name, shape, header = get_image_name(image), image.shape, image.header
    shape_text = "x".join(map(str, shape))
    if max(shape) > MAX_AXIS_LENGTH:
        raise DataError(
            f"{name}: declares {shape_text} voxels, expected at most {MAX_AXIS_LENGTH} per axis. "
            f"{_RECONVERT_REMEDY}"
        )
    if len(shape) < 3 or min(shape[:3]) < 2:
        raise DataError(f"{name}: is a single slice ({shape_text}). Use the complete 3-D scan.")
    if any(length != 1 for length in shape[3:]):
        raise DataError(
            f"{name}: contains several volumes ({shape_text}), expected one. "
            "Save the T2w volume as a separate file."
        )
    if (voxel_count := math.prod(shape)) > MAX_VOXEL_COUNT:
        raise DataError(
            f"{name}: declares {shape_text} = {voxel_count:,} voxels, expected at most "
            f"{MAX_VOXEL_COUNT:,}. Resample it to 1 mm or, if the header is wrong, convert it "
            "again from DICOM."
        )
    is_nifti = isinstance(header, nibabel.Nifti1Header)
    if image.affine is None or (is_nifti and not (header["sform_code"] or header["qform_code"])):  # type: ignore[index]
        raise DataError(
            f"{name}: has no orientation (neither sform nor qform), so left and right are "
            f"unknown. {_RECONVERT_REMEDY}"
        )

    affine = np.array(image.affine, np.float64)
    if defect := _find_affine_defect(affine):
        if (qform := _read_valid_qform(image)) is None:
            raise DataError(f"{name}: has {defect}. {_RECONVERT_REMEDY}")
        affine = qform
    if isinstance(header, nibabel.Nifti1Header):
        affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1)
    if _compute_shear(affine) > 1e-6:
        spacing = voxel_sizes(affine)
        affine[:3, :3] = linalg.polar(affine[:3, :3] / spacing)[0] * spacing
    return Grid(tuple(shape[:3]), affine)


def has_handedness_conflict(image: SpatialImage) -> bool:
    """Return whether the qform and sform of `image` differ in handedness."""
    header = image.header
    if not (
        isinstance(header, nibabel.Nifti1Header) and header["sform_code"] and header["qform_code"]
    ):
        return False
    sform = header.get_sform()
    return bool(np.isfinite(sform).all() and np.linalg.det(sform) * (header["pixdim"][0] or 1) < 0)


def check_orientation_fields(image: SpatialImage) -> dict[str, str]:
    """Return the `invalid-sform` and `left-right` flags of an `image` that `read_grid` accepts."""
    flags = {}
    if defect := _find_affine_defect(image.affine):
        flags["invalid-sform"] = f"The header's sform has {defect}. The qform was used."
    if has_handedness_conflict(image):
        flags["left-right"] = (
            "The header's qform and sform disagree on left and right. "
            f"The {'qform' if defect else 'sform'} was used."
        )
    return flags


def _read_valid_qform(image: SpatialImage) -> np.ndarray | None:
    """Return the qform of `image` in its header's units, or None if it is unset or invalid."""
    if not isinstance(image.header, nibabel.Nifti1Header):
        return None
    try:
        qform, _ = image.header.get_qform(coded=True)
    except (HeaderDataError, ValueError):  # a negative voxel size, or a quaternion longer than 1
        return None
    return None if qform is None or _find_affine_defect(qform) else qform


def _find_affine_defect(affine: np.ndarray) -> str | None:
    """Describe why `affine` cannot be that of a voxel grid, or return None if it can."""
    if not np.isfinite(affine).all() or voxel_sizes(affine).min() < _MIN_VOXEL_SIZE:
        return (
            f"an invalid affine ({affine[:3].round(4).tolist()}), expected finite entries and "
            "non-zero voxel sizes"
        )
    if (shear := _compute_shear(affine)) > _MAX_SHEAR:
        return f"non-orthogonal axes (shear {shear:.3g}, expected at most {_MAX_SHEAR})"
    return None


def _compute_shear(affine: np.ndarray) -> float:
    axes = affine[:3, :3] / voxel_sizes(affine)
    return float(np.abs(axes.T @ axes - np.eye(3)).max())


def make_nifti_image(volume: Volume) -> nibabel.Nifti1Image:
    """Wrap `volume` in a NIfTI-1 image with equal sform and qform, in mm."""
    image = nibabel.Nifti1Image(volume.data, volume.affine)
    image.set_qform(volume.affine, "aligned")
    image.header.set_xyzt_units("mm")
    return image


def make_quantized_image(volume: Volume) -> nibabel.Nifti1Image:
    """Return the float `volume` as int16 with a scale factor, which compresses several times better."""
    levels, step = quantize_intensity(volume.data)
    image = make_nifti_image(volume.with_data(levels))
    image.header.set_slope_inter(step, 0)
    return image


def check_image_name(path: Path) -> None:
    """Raise `UsageError` unless `path` has a NIfTI extension."""
    if not path.name.endswith((".nii", ".nii.gz")):
        raise UsageError(f"{path}: has no NIfTI extension. End the name with .nii.gz or .nii.")


def save_image(image: nibabel.Nifti1Image, path: Path) -> None:
    """Write `image` to `path` atomically, with gzip compression if `path` ends with .gz.

    Equal images give identical bytes: nibabel's gzip header has no filename or timestamp.
    """
    check_image_name(path)
    with write_atomically(path) as temporary_path:
        nibabel.save(image, temporary_path)
    image.set_filename(str(path))  # nibabel recorded the temporary path


def save_volume(volume: Volume, path: Path) -> None:
    """Write `volume` to `path` atomically, as a NIfTI-1 image."""
    save_image(make_nifti_image(volume), path)
