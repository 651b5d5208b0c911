"""Patch layout and blending weights for tiled inference."""

import itertools
import math
from typing import Literal, NamedTuple

import numpy as np
from scipy import ndimage

from gambas_app.imaging.intensity import compute_robust_max
from gambas_app.imaging.volume import find_bounding_box
from gambas_app.networks.architecture import SIZE_MULTIPLE, Architecture

Tiling = Literal["auto", "reference"]

PATCH_SIZE = 128
MIN_OVERLAP = 32
_REFERENCE_STRIDE = 32
_MAX_FEATURE_COUNT = 70_000_000  # in a full-size layer of one patch; this bounds memory
# Fraction of the robust maximum; low, because cropping dark brain is worse than an extra patch.
_FOREGROUND_FRACTION = 0.07


class PatchLimits(NamedTuple):
    """Bounds on a patch: `min_size` for each side, and `max_voxel_count` for its volume."""

    min_size: int
    max_voxel_count: int


CUBES = PatchLimits(PATCH_SIZE, PATCH_SIZE**3)
_NEAR_CUBES = PatchLimits(PATCH_SIZE, 5 * PATCH_SIZE**3 // 4)


def get_patch_limits(architecture: Architecture) -> PatchLimits:
    """Return the patches that a generator of `architecture` can take without losing accuracy."""
    if architecture.family != "gambas" or architecture.transformer:
        return CUBES
    if architecture.norm == "instance":  # thinner patches would change its statistics
        return _NEAR_CUBES
    max_voxel_count = max(_MAX_FEATURE_COUNT // architecture.width, PATCH_SIZE**3)
    return PatchLimits(2 * MIN_OVERLAP, max_voxel_count)


class Tile(NamedTuple):
    """One patch: the voxel index of its first corner, and its separable blending weights."""

    corner: tuple[int, ...]
    blend_weights: tuple[np.ndarray, ...]  # one weight vector per axis

    @property
    def slices(self) -> tuple[slice, ...]:
        """The slices that select this patch from the padded volume."""
        return tuple(
            slice(start, start + len(weights))
            for start, weights in zip(self.corner, self.blend_weights, strict=True)
        )

    def compute_weights(self) -> np.ndarray:
        """Return the (i, j, k) blending weights: the outer product of `blend_weights`."""
        i, j, k = self.blend_weights
        return i[:, None, None] * j[:, None] * k


def pad_volume(scaled: np.ndarray, tiling: Tiling) -> np.ndarray:
    """Pad `scaled`, normalised to [-1, 1], to at least `PATCH_SIZE`, like the authors' code.

    Edge voxels then extend the last axis to an even size if `tiling` is "reference", and otherwise
    every axis to a multiple of `SIZE_MULTIPLE`.
    """
    widths = [(0, max(PATCH_SIZE - n, 0)) for n in scaled.shape]
    padded = np.pad(scaled.astype(np.float32, copy=False), widths, constant_values=-1)
    multiples = (1, 1, 2) if tiling == "reference" else (SIZE_MULTIPLE,) * 3
    return np.pad(padded, [(0, n) for n in np.negative(padded.shape) % multiples], mode="edge")


def plan_tiles(padded: np.ndarray, tiling: Tiling, limits: PatchLimits = CUBES) -> list[Tile]:
    """Return the patches to run on `padded`.

    A `tiling` of "reference" uses the authors' cubes and fixed stride. "auto" covers only the head,
    with the shape within `limits` that needs the least work.
    """
    if tiling == "reference":
        starts = [
            [*range(0, n - PATCH_SIZE, _REFERENCE_STRIDE), n - PATCH_SIZE] for n in padded.shape
        ]
        return _build_tile_grid(
            [[(n, np.ones(PATCH_SIZE, np.float32)) for n in axis] for axis in starts]
        )

    foreground_mask = _compute_foreground_mask(padded)
    spans = [slice(2 * s.start, 2 * s.stop) for s in find_bounding_box(foreground_mask, 1)]
    lengths = [max(span.stop - span.start, PATCH_SIZE) for span in spans]
    patch_shape = _choose_patch_shape(lengths, limits)
    tiles = _build_tile_grid(list(map(_plan_axis_patches, spans, padded.shape, patch_shape)))

    def contains_foreground(tile: Tile) -> bool:
        half_size_tile = Tile(
            tuple(n // 2 for n in tile.corner), tuple(vector[::2] for vector in tile.blend_weights)
        )
        has_weight = half_size_tile.compute_weights() > 0.01
        return bool((foreground_mask[half_size_tile.slices] & has_weight).any())

    return list(filter(contains_foreground, tiles))


def _build_tile_grid(axes: list[list[tuple[int, np.ndarray]]]) -> list[Tile]:
    """Return a tile for each combination of one (start, weights) pair per axis of `axes`."""
    return [Tile(*zip(*pairs, strict=True)) for pairs in itertools.product(*axes)]


def _compute_foreground_mask(scaled: np.ndarray) -> np.ndarray:
    """Return the foreground mask of `scaled` at half resolution, smoothed to reject noise."""
    coarse = ndimage.uniform_filter(scaled[::2, ::2, ::2] + 1, 3)
    return coarse >= _FOREGROUND_FRACTION * compute_robust_max(coarse)


def _count_patches(length: int, patch_size: int) -> int:
    if length <= patch_size:
        return 1
    return math.ceil((length - MIN_OVERLAP) / (patch_size - MIN_OVERLAP))


def _choose_patch_shape(lengths: list[int], limits: PatchLimits) -> tuple[int, ...]:
    """Return the shape within `limits` that covers a box of `lengths` with the fewest voxels."""

    def list_sizes(length: int) -> list[int]:
        patch_counts = np.arange(1, _count_patches(length, limits.min_size) + 1)
        sizes = np.maximum((length - MIN_OVERLAP) / patch_counts + MIN_OVERLAP, limits.min_size)
        return (SIZE_MULTIPLE * np.ceil(sizes / SIZE_MULTIPLE)).astype(int).tolist()

    shapes = itertools.product(*map(list_sizes, lengths))
    return min(
        (shape for shape in shapes if math.prod(shape) <= limits.max_voxel_count),
        key=lambda shape: math.prod(shape) * math.prod(map(_count_patches, lengths, shape)),
    )


def _plan_axis_patches(span: slice, size: int, patch_size: int) -> list[tuple[int, np.ndarray]]:
    """Return (start, weights) for the fewest patches that cover `span` of an axis of `size`."""
    length = span.stop - span.start
    patch_count = _count_patches(length, patch_size)
    if patch_count == 1:
        starts = [int(np.clip((span.start + span.stop - patch_size) // 2, 0, size - patch_size))]
    else:
        starts = [
            span.start + (length - patch_size) * index // (patch_count - 1)
            for index in range(patch_count)
        ]
    blend_weights = [np.ones(patch_size, np.float32) for _ in starts]
    for index, (first, second) in enumerate(itertools.pairwise(starts)):
        overlap = first + patch_size - second
        fade_in = np.sin(np.pi / 2 * (np.arange(overlap) + 0.5) / overlap) ** 2
        blend_weights[index][-overlap:] *= fade_in[::-1]
        blend_weights[index + 1][:overlap] *= fade_in
    return list(zip(starts, blend_weights, strict=True))
