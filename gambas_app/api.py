"""The Python API. Its functions take and return nibabel images, and raise `GambasError`.

ANTs and torch take seconds to import, so each function imports only the step that it runs.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

import nibabel
import numpy as np
from nibabel.spatialimages import SpatialImage

from gambas_app.anatomy.structures import REGIONS, STRUCTURES
from gambas_app.anatomy.templates import resolve_templates
from gambas_app.enhancement.models import Model, resolve_model
from gambas_app.errors import DataError, FlagWarning, UsageError
from gambas_app.imaging.intensity import quantize_intensity
from gambas_app.imaging.loading import get_image_name, make_nifti_image, read_volume
from gambas_app.imaging.scan import Flags, read_scan, replace_invalid_voxels
from gambas_app.imaging.volume import Grid, Volume
from gambas_app.networks.architecture import Readout
from gambas_app.segmentation.selection import SEGMENTER_NAMES, resolve_segmenter

PathLike = str | os.PathLike[str]
_MIN_AGE_MONTHS = -3  # from term
_MAX_AGE_MONTHS = 120 * 12


def register(
    image: SpatialImage, *, age_months: float | None = None, template: PathLike = "auto"
) -> nibabel.Nifti1Image:
    """Align `image` rigidly to the `template` for `age_months`, and resample it to 1 mm.

    The result's `extra["to_scan"]` is the 4x4 transform from its coordinates to those of `image`.
    """
    _check_age(age_months)
    scan, templates = read_scan(image), resolve_templates(os.fspath(template))

    from gambas_app.processing.preprocess import preprocess_scan

    with _prefix_errors(image):
        aligned, geometry, flags = preprocess_scan(scan, templates, age_months)
    return _make_result(_round_as_stored(aligned), image, flags, to_scan=geometry.to_scan)


def enhance(
    image: SpatialImage,
    *,
    model: PathLike = "auto",
    mamba_readout: str | None = None,
    age_months: float | None = None,
    template: PathLike = "auto",
    register: bool = True,
    as_is: bool = False,
    tiling: str = "auto",
    engine: str = "fast",
    device: str = "auto",
    progress: Callable[[int, int], None] | None = None,
) -> nibabel.Nifti1Image:
    """Enhance the low-field T2w `image` to 1 mm with `model`, and check the result.

    With `register=False`, the head keeps its pose. With `as_is=True`, the network sees the array
    as it is stored, and nothing is checked against acquired slices. `progress` receives the number
    of finished patches and the total. The other keywords are those of `gambas-tools enhance`.
    """
    _check_age(age_months)
    tile_mode = _check_choice("tiling", tiling, ("auto", "reference"))
    _check_choice("engine", engine, ("fast", "plain"))
    readout = (
        None
        if mamba_readout is None
        else _check_choice("mamba_readout", mamba_readout, get_args(Readout))
    )
    templates = None if as_is else resolve_templates(os.fspath(template))
    resolved = resolve_model(os.fspath(model), templates, readout)
    scan = replace_invalid_voxels(image) if as_is else read_scan(image)
    enhancer = _load_enhancer(resolved, resolved.path.stat().st_mtime_ns, engine, device)

    from gambas_app.processing.enhance import enhance_as_stored, enhance_scan
    from gambas_app.processing.preprocess import preprocess_scan

    with _prefix_errors(image):
        if as_is:
            volume = enhance_as_stored(scan.volume, enhancer, tile_mode, progress)
            to_scan, flags = np.eye(4), scan.flags
        else:
            templates = resolve_templates(os.fspath(template), resolved.choice)
            aligned, geometry, flags = preprocess_scan(
                scan, templates if register else None, age_months, resolved.info.interpolation
            )
            aligned = _round_as_stored(aligned) if register else aligned
            enhanced = enhance_scan(scan.volume, aligned, geometry, enhancer, tile_mode, progress)
            volume = _round_as_stored(enhanced.image) if register else enhanced.image
            to_scan, flags = geometry.to_scan, flags | enhanced.flags
    flags |= resolved.check_age_range(age_months)
    return _make_result(volume, image, flags, to_scan=to_scan, model=resolved.choice)


def segment(
    image: SpatialImage,
    *,
    segmenter: str = "auto",
    age_months: float | None = None,
    synthseg_weights: PathLike | None = None,
    fast: bool = False,
    engine: str = "fast",
    device: str = "auto",
) -> nibabel.Nifti1Image:
    """Label `image` with FreeSurfer's numbers. The volumes are in `extra["volumes_mm3"]`.

    A volume that the segmenter has no label for is None. The keywords, from `segmenter` on, are the
    options of `gambas-tools segment`.
    """
    _check_age(age_months)
    names = tuple(name for name in SEGMENTER_NAMES if name != "none")
    weights = Path(synthseg_weights) if synthseg_weights else None
    choice = _check_choice("segmenter", segmenter, names)
    # There is one result, so weights that only SynthSeg can use must not be ignored.
    resolved = resolve_segmenter(
        "synthseg" if choice == "auto" and weights else choice, weights, fast=fast
    )
    scan = read_scan(image) if resolved.uses_atlas else replace_invalid_voxels(image)

    from gambas_app.processing.segment import segment_image

    with _prefix_errors(image):
        result = segment_image(scan.volume, resolved, age_months, engine=engine, device=device)
    return _make_result(
        result.labels,
        image,
        scan.flags | result.flags,
        volumes_mm3=result.volumes_mm3,
        segmenter=result.segmenter,
    )


def score(
    image: SpatialImage,
    truth: SpatialImage,
    *,
    mask: SpatialImage | None = None,
    labels: bool | None = None,
) -> dict[str, Any]:
    """Score `image` against `truth` inside `mask`. All three must lie on one grid.

    `labels` says whether the two are label maps; by default, their values decide.
    """
    reference = read_volume(truth).reorient()
    prediction = _read_on_grid(image, reference.grid, truth)
    region = np.ones(reference.grid.shape, bool)
    if mask is not None:
        region = _read_on_grid(mask, reference.grid, truth) > 0
    if labels is None:
        labels = _is_label_map(reference.data)
        if labels != _is_label_map(prediction):
            raise UsageError(
                f"Of {get_image_name(image)} and {get_image_name(truth)}, only one looks like a "
                "label map. Give two of a kind, or say which with --labels or --images."
            )
    with _prefix_errors(image):
        if labels:
            return {"labels": _score_label_maps(prediction, reference, region)}
        return _score_images(prediction, reference.data, region)


def _score_images(
    prediction: np.ndarray, reference: np.ndarray, region: np.ndarray
) -> dict[str, Any]:
    from gambas_app.evaluation.image_metrics import score_image
    from gambas_app.evaluation.lpips_files import LPIPS_UNAVAILABLE_NOTE, load_lpips

    lpips = load_lpips()
    scores: dict[str, Any] = score_image(prediction, reference, {"all": region}, lpips)["all"]
    return scores if lpips else scores | {"note": LPIPS_UNAVAILABLE_NOTE}


def _score_label_maps(
    prediction: np.ndarray, reference: Volume, region: np.ndarray
) -> dict[str, Any]:
    from gambas_app.evaluation.label_metrics import make_undefined_scores, score_labels

    whole_maps = [np.rint(data).astype(np.int32) for data in (prediction, reference.data)]
    maps = [data * region for data in whole_maps]
    values = {int(value) for data in maps for value in np.unique(data[data > 0])}
    # Tissue names would mislead for a map that is numbered in another way.
    is_freesurfer = {2, 41} <= values or (
        values <= STRUCTURES.keys() and max(values, default=0) > 8
    )
    regions = (dict(REGIONS) if is_freesurfer else {}) | {
        f"label {value}": (value,)
        for value in sorted(values)
        if not (is_freesurfer and value in STRUCTURES)
    }
    scores = score_labels(maps[0], maps[1], reference.grid.spacing, regions)
    return scores | make_undefined_scores(*whole_maps) if is_freesurfer else scores


def _is_label_map(data: np.ndarray) -> bool:
    """Return whether `data` holds integers that mostly equal their neighbour."""
    equals_neighbor = (data[1:] == data[:-1])[data[1:] != 0]
    is_integer = (data == np.rint(data)).all()
    return bool(len(equals_neighbor) and is_integer and equals_neighbor.mean() > 0.6)


def _read_on_grid(image: SpatialImage, grid: Grid, grid_source: SpatialImage) -> np.ndarray:
    volume = read_volume(image).reorient()
    if not volume.grid.matches(grid):
        raise DataError(
            f"{get_image_name(image)}: is not on the grid of {get_image_name(grid_source)}. "
            "Register and resample it first, as `gambas-bids --compare` does."
        )
    return volume.data


@lru_cache(maxsize=1)
def _load_enhancer(model: Model, _mtime_ns: int, engine: Any, device: str) -> Any:
    """Cached, so that a loop over scans loads its model once."""
    from gambas_app.enhancement.enhancer import Enhancer

    return Enhancer.load(model, engine, device)


def _round_as_stored(volume: Volume) -> Volume:
    """Round `volume` to the values that `participant` stores, so that both give one result."""
    levels, step = quantize_intensity(volume.data)
    return volume.with_data(levels * step)


def _make_result(
    volume: Volume, source: SpatialImage, flags: Flags, **extra: Any
) -> nibabel.Nifti1Image:
    for message in flags.values():
        warnings.warn(f"{get_image_name(source)}: {message}", FlagWarning, stacklevel=3)
    image = make_nifti_image(volume)
    image.extra.update(extra, flags=flags)
    return image


@contextmanager
def _prefix_errors(image: SpatialImage) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{get_image_name(image)}: {error}") from error


def _check_age(age_months: float | None) -> None:
    if age_months is not None and not _MIN_AGE_MONTHS <= age_months <= _MAX_AGE_MONTHS:
        raise UsageError(
            f"age_months is {age_months}, but must be from {_MIN_AGE_MONTHS} to {_MAX_AGE_MONTHS}. "
            "Correct it, or omit it."
        )


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> Any:
    if value not in choices:
        raise UsageError(f"{name} is '{value}', but must be one of {', '.join(choices)}.")
    return value
