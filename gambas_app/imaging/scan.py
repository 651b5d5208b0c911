"""Validation of head scans, and replacement of their non-finite voxels and spikes."""

from typing import NamedTuple

import numpy as np
from nibabel.spatialimages import SpatialImage

from gambas_app.errors import DataError
from gambas_app.imaging.loading import (
    check_orientation_fields,
    get_image_name,
    read_grid,
    read_volume,
    translate_memory_error,
)
from gambas_app.imaging.qc_thresholds import (
    MAX_INVALID_VOXEL_FRACTION,
    MIN_NEGATIVE_SPIKE_RANGE_RATIO,
    MIN_POSITIVE_SPIKE_RANGE_RATIO,
    MIN_SPIKE_NEIGHBORHOOD_RATIO,
)
from gambas_app.imaging.volume import Grid, Volume

Flags = dict[str, str]  # flag code -> message that says why the result needs review

MIN_FOV_MM, MAX_FOV_MM = 60, 520
_NEIGHBOR_OFFSETS = np.argwhere(np.ones((3, 3, 3))) - 1


class CheckedScan(NamedTuple):
    """A validated volume, and the flags that were set while reading it."""

    volume: Volume
    flags: Flags


def read_head_grid(image: SpatialImage) -> Grid:
    """Return the grid of `image`. Raise `DataError` if its extent is implausible for a head."""
    grid = read_grid(image)
    extent = grid.spacing * grid.shape
    if extent.min() < MIN_FOV_MM or extent.max() > MAX_FOV_MM:
        raise DataError(
            f"{get_image_name(image)}: covers {' x '.join(f'{mm:.4g}' for mm in extent)} mm, which is "
            f"not the size of a head (expected {MIN_FOV_MM} to {MAX_FOV_MM} mm per axis). "
            "Check the voxel sizes in its header, or use the complete scan."
        )
    return grid


def read_scan(image: SpatialImage) -> CheckedScan:
    """Validate the extent of `image`, then read it and replace its invalid voxels."""
    read_head_grid(image)
    return replace_invalid_voxels(image)


def replace_invalid_voxels(image: SpatialImage) -> CheckedScan:
    """Read `image`, replacing non-finite voxels and spikes by their neighbourhood's median.

    A valid scan is returned unchanged, in its stored axis order. Raise `DataError` if `image` is
    constant, or either kind of voxel exceeds `MAX_INVALID_VOXEL_FRACTION`.
    """
    volume = read_volume(image)
    with translate_memory_error(image):
        flags = _replace_array_outliers(volume.data, get_image_name(image))
    return CheckedScan(volume, check_orientation_fields(image) | flags)


def _replace_array_outliers(data: np.ndarray, name: str) -> Flags:
    """Replace the invalid voxels of `data`, from the image called `name`, and return the flags."""
    flags = {}
    non_finite_mask = ~np.isfinite(data)
    data[non_finite_mask] = 0
    low, high = np.percentile(data, [1, 99.5])
    if non_finite_mask.mean() <= MAX_INVALID_VOXEL_FRACTION and high <= low:
        raise DataError(f"{name}: is empty: nearly all its voxels equal {low:g}. Export it again.")

    intensity_range, max_count = high - low, int(MAX_INVALID_VOXEL_FRACTION * data.size)
    candidates = np.argwhere(
        (data > low + MIN_POSITIVE_SPIKE_RANGE_RATIO * intensity_range)
        | (data < low - MIN_NEGATIVE_SPIKE_RANGE_RATIO * intensity_range)
    )
    medians = _compute_neighborhood_median(data, candidates)
    ratios = np.abs(data[*candidates.T] - low) / (np.abs(medians - low) + 1e-30)
    for code, description, indices in (
        ("non-finite", "NaN or infinite voxels", np.argwhere(non_finite_mask)),
        ("spikes", "isolated spikes", candidates[ratios > MIN_SPIKE_NEIGHBORHOOD_RATIO]),
    ):
        if len(indices) > max_count:
            raise DataError(
                f"{name}: has {len(indices)} {description}, too many to replace "
                f"(at most {max_count}). Export it again."
            )
        if len(indices):
            data[*indices.T] = _compute_neighborhood_median(data, indices)
            flags[code] = (
                f"{len(indices)} {description} were replaced by the median of their neighbours."
            )
    if low < 0:  # a magnitude image that was stored with an offset
        data -= low
    return flags


def _compute_neighborhood_median(data: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the median of `data` in the 3x3x3 neighbourhood of each of `indices` (n, 3)."""
    neighbor_indices = np.clip(indices[:, None] + _NEIGHBOR_OFFSETS, 0, np.array(data.shape) - 1)
    return np.median(data[*np.moveaxis(neighbor_indices, -1, 0)], axis=1)
