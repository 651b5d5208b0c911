"""Wrappers for ANTs. Arguments and results are in RAS; ITK's LPS is used only in this module."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import nibabel
import numpy as np
from nibabel.affines import from_matvec
from scipy.io import loadmat

from gambas_app.errors import DataError
from gambas_app.imaging.volume import Volume

# ITK reads this once, at its first use. With several threads, results are not reproducible.
os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"

LinearKind = Literal["Rigid", "Similarity", "Affine"]

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


class ResolutionLevel(NamedTuple):
    """One resolution level: its shrink factor, Gaussian sigma and maximum iteration count."""

    shrink: int
    smoothing_mm: float
    iterations: int


def fit_linear(
    fixed: Volume,
    moving: Volume,
    mask: Volume,
    initial_transform: np.ndarray,
    kind: LinearKind,
    levels: Sequence[ResolutionLevel],
    metric: str = "Mattes[{},{},1,32,Regular,0.3]",
) -> np.ndarray:
    """Refine `initial_transform` by registering `moving` to `fixed` inside `mask`.

    The input and the result are 4x4 matrices from the fixed world to the moving world, and the
    input must have no shear. `kind` selects the degrees of freedom, `levels` the resolution
    schedule, and `metric` is an ANTs metric with placeholders for the two images.
    """
    # ANTs rotates about the origin, so translate the centroid of `mask` to the origin.
    centering = from_matvec(np.eye(3), -mask.grid.to_world(np.argwhere(mask.data).mean(axis=0)))
    pair = (
        fixed.apply_transform(centering),
        moving.apply_transform(centering @ np.linalg.inv(initial_transform)),
    )
    with _run_registration(
        [pair], mask.apply_transform(centering), f"{kind}[0.25]", metric, levels
    ) as output_directory:
        variables = loadmat(output_directory / "0GenericAffine.mat", squeeze_me=True)
    parameters, center = variables["AffineTransform_float_3_3"], variables["fixed"]
    matrix = parameters[:9].reshape(3, 3).astype(np.float64)
    fitted_transform = from_matvec(matrix, parameters[9:] + center - matrix @ center)
    return (
        initial_transform
        @ np.linalg.inv(centering)
        @ _RAS_TO_LPS
        @ fitted_transform
        @ _RAS_TO_LPS
        @ centering
    )


def fit_warp(
    pairs: Sequence[tuple[Volume, Volume]],
    mask: Volume | None,
    levels: Sequence[ResolutionLevel],
    metric: str = "MeanSquares[{},{},1,0]",
    transform: str = "SyN[0.25,3,0]",
) -> np.ndarray:
    """Return the displacement (i, j, k, 3), in mm, from each fixed voxel to the moving world.

    `pairs` holds (fixed, moving) for each channel, and `mask` restricts the metric. The last of
    `levels` must have a shrink factor of 1. `metric` and `transform` use ANTs syntax.
    """
    with _run_registration(pairs, mask, transform, metric, levels) as output_directory:
        warp = nibabel.Nifti1Image.from_filename(output_directory / "0Warp.nii.gz")
        displacement = warp.get_fdata(dtype=np.float32)[:, :, :, 0]
    return displacement * _RAS_TO_LPS.diagonal()[:3].astype(np.float32)


def load_ants_library() -> ModuleType:
    """Import ANTsPy's compiled library alone.

    `import ants` takes seconds, as it also imports statsmodels, scikit-learn, pandas and pyplot.
    """
    name, package = "ants.lib", find_spec("ants")
    if name not in sys.modules:
        spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _make_itk_image(volume: Volume, dtype: type) -> tuple[Any, np.ndarray]:
    """Return `volume` as an ITK image in LPS, and the array of `dtype` that holds its voxels."""
    library = load_ants_library()
    voxels: np.ndarray = np.array(volume.data.T, dtype, order="C")
    from_numpy = library.fromNumpyUC3 if dtype is np.uint8 else library.fromNumpyF3
    image, affine = from_numpy(voxels, volume.grid.shape), _RAS_TO_LPS @ volume.affine
    library.setOrigin(image, affine[:3, 3].tolist())
    library.setSpacing(image, volume.grid.spacing.tolist())
    library.setDirection(image, affine[:3, :3] / volume.grid.spacing)
    return image, voxels


@contextmanager
def _run_registration(
    pairs: Sequence[tuple[Volume, Volume]],
    mask: Volume | None,
    transform: str,
    metric: str,
    levels: Sequence[ResolutionLevel],
) -> Iterator[Path]:
    """Run antsRegistration, and yield the temporary directory that contains its output."""
    library = load_ants_library()
    images = []  # ANTs gets pointers, so the images must outlive the call

    def make_pointer(volume: Volume, dtype: type = np.float32) -> str:
        images.append(_make_itk_image(volume, dtype))
        return library.ptrstr(images[-1][0])

    shrink_factors, smoothing_sigmas, iterations = (
        "x".join(map(str, values)) for values in zip(*levels, strict=True)
    )
    with tempfile.TemporaryDirectory(prefix="gambas-ants-") as output_directory:
        arguments = ["-d", "3", "--float", "1", "--random-seed", "1", "-u", "0", "-z", "1"]
        for fixed, moving in pairs:
            arguments += ["-m", metric.format(make_pointer(fixed), make_pointer(moving))]
        arguments += ["-t", transform, "-c", f"[{iterations},1e-6,8]", "-f", shrink_factors]
        arguments += ["-s", f"{smoothing_sigmas}mm", "-o", f"{output_directory}{os.sep}"]
        if mask is not None:
            # ANTs reads a mask's buffer as uint8, regardless of its declared type.
            arguments += ["-x", f"[{make_pointer(mask, np.uint8)},NA]"]
        if library.antsRegistration(arguments) != 0:
            raise DataError(
                f"ANTs registration with transform {transform} failed. "
                "Check that the image contains a complete head."
            )
        yield Path(output_directory)
