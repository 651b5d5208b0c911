"""The paper's five augmentations, on the training device.

Spatial transforms resample input and target together with cubic B-splines, because linear
interpolation would blur the target. Contrast and brightness change only the input.
"""

import itertools
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from gambas_app.training.datasets import BACKGROUND
from gambas_app.training.recipe import Augmentation

_FLIP_CODES = {"left-right": "LR", "front-back": "AP", "up-down": "SI"}
_KNOT_SPACING = 32  # voxels between the control points of a deformation


def augment_batch(
    batch: Tensor, settings: Augmentation, axis_order: str, rng: np.random.Generator
) -> Tensor:
    """Apply one augmentation, drawn with `rng` from `settings.kinds`, to each sample of `batch`.

    `batch` is (batch, channel, n, n, n) in `axis_order`, and its first channel is the input.
    """
    kinds = settings.kinds
    if not kinds:
        return batch
    return torch.stack(
        [
            apply_augmentation(sample, str(rng.choice(kinds)), settings, axis_order, rng)
            for sample in batch
        ]
    )


def apply_augmentation(
    sample: Tensor, kind: str, settings: Augmentation, axis_order: str, rng: np.random.Generator
) -> Tensor:
    """Apply the augmentation `kind` to `sample`, of shape (channel, n, n, n) in `axis_order`.

    `kind` names a field of `settings`, whose value bounds the magnitude drawn with `rng`.
    """
    if kind == "flips":
        codes = "".join(_FLIP_CODES[flip] for flip in settings.flips if rng.random() < 0.5)
        return sample.flip([1 + axis for axis, code in enumerate(axis_order) if code in codes])
    limit = getattr(settings, kind)
    if kind in ("contrast", "brightness"):
        intensity = (sample[0] - BACKGROUND).clamp(min=0) / 2
        factor = 1 + rng.uniform(-limit, limit)
        intensity = intensity**factor if kind == "contrast" else intensity * factor
        return torch.stack([2 * intensity + BACKGROUND, *sample[1:]])

    size = sample.shape[-1]
    axis = torch.arange(size, dtype=sample.dtype, device=sample.device)
    indices = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"), -1)
    if kind == "rotation_degrees":
        rotation = Rotation.from_euler("xyz", rng.uniform(-limit, limit, 3), degrees=True)
        center = (size - 1) / 2
        return sample_cubic(
            sample, (indices - center) @ sample.new_tensor(rotation.as_matrix()) + center
        )
    knot_count = size // _KNOT_SPACING + 2
    control_points = sample.new_tensor(
        rng.uniform(-limit, limit, (3, knot_count, knot_count, knot_count))
    )
    displacement = _apply_along_axes(
        control_points, sample.new_tensor(_make_spline_basis(size, knot_count))
    )
    return sample_cubic(sample, indices + displacement.movedim(0, -1))


def sample_cubic(images: Tensor, indices: Tensor) -> Tensor:
    """Interpolate `images` (channel, n, n, n) at voxel `indices` (n, n, n, 3) with cubic B-splines.

    Boundaries are mirrored. The four taps of each axis reduce to two linear interpolations (Sigg and
    Hadwiger, 2005), so eight trilinear samples suffice.
    """
    size = images.shape[-1]
    coefficients = _apply_along_axes(images, images.new_tensor(_make_spline_prefilter(size)))[None]
    floor = indices.floor()
    t = indices - floor
    first, second, last = (1 - t) ** 3 / 6, (3 * t**3 - 6 * t**2 + 4) / 6, t**3 / 6
    weights = (first + second, 1 - first - second)
    coordinates = (floor - 1 + second / weights[0], floor + 1 + last / weights[1])
    result = torch.zeros_like(images)
    for i, j, k in itertools.product((0, 1), repeat=3):
        grid = torch.stack(
            [coordinates[k][..., 2], coordinates[j][..., 1], coordinates[i][..., 0]], -1
        )
        values = F.grid_sample(
            coefficients, grid[None] * (2 / (size - 1)) - 1, "bilinear", "reflection", True
        )
        result += values[0] * (weights[i][..., 0] * weights[j][..., 1] * weights[k][..., 2])
    return result


def _apply_along_axes(images: Tensor, matrix: Tensor) -> Tensor:
    for _ in range(3):
        images = torch.tensordot(images, matrix, ([1], [1]))
    return images


@lru_cache
def _make_spline_prefilter(size: int) -> np.ndarray:
    return ndimage.spline_filter1d(np.eye(size), axis=0, mode="mirror").round(12)


@lru_cache
def _make_spline_basis(size: int, knot_count: int) -> np.ndarray:
    coordinates = [np.linspace(0, knot_count - 1, size)]
    columns = [
        ndimage.map_coordinates(knot, coordinates, prefilter=False) for knot in np.eye(knot_count)
    ]
    return np.stack(columns, 1)
