"""Separable filters, represented by one small dense matrix per axis."""

from collections.abc import Sequence

import numpy as np
from scipy import special

FWHM_PER_SIGMA = 2.355


def apply_axis_matrices(data: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Multiply each of the three axes of `data` by its (new size, old size) entry of `matrices`."""
    for matrix in matrices:
        # Contracting the first axis appends the new one, so three rounds restore the order.
        data = np.tensordot(data, matrix.astype(np.float32), (0, 1))
    return data


def make_profile_matrix(
    centers: np.ndarray, source_positions: np.ndarray, sigma: float, box_width: float
) -> np.ndarray:
    """Return the weights with which samples at `centers` average those at `source_positions`.

    The profile is a box of `box_width` convolved with a Gaussian of `sigma`, in the positions'
    unit.
    """
    distance = centers[:, None] - source_positions
    if box_width > 0.01:
        weights = special.ndtr((distance + box_width / 2) / sigma) - special.ndtr(
            (distance - box_width / 2) / sigma
        )
    else:
        weights = np.exp(-0.5 * (distance / sigma) ** 2)
    weights[weights < 1e-6] = 0  # denormal numbers would slow every product
    return weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-6)


def blur_array(data: np.ndarray, sigma: float) -> np.ndarray:
    """Smooth the three axes of `data` with a Gaussian of `sigma` voxels, giving float32."""
    matrices = [make_profile_matrix(np.arange(n), np.arange(n), sigma, 0) for n in data.shape]
    return apply_axis_matrices(data.astype(np.float32, copy=False), matrices)


def make_interpolation_matrix(positions: np.ndarray, size: int) -> np.ndarray:
    """Return the weights that interpolate `size` samples linearly at fractional `positions`."""
    return np.maximum(1 - np.abs(np.clip(positions, 0, size - 1)[:, None] - np.arange(size)), 0)


def draw_smooth_noise(rng: np.random.Generator, shape: Sequence[int], scale: float) -> np.ndarray:
    """Draw a unit-variance Gaussian random field of `shape`, with features `scale` voxels wide."""
    matrices = []
    for size in shape:
        knots = (np.arange(-2, size / scale + 3) - rng.random()) * scale
        weights = make_profile_matrix(np.arange(size), knots, 0.6 * scale, 0)
        matrices.append(weights / np.linalg.norm(weights, axis=1, keepdims=True))
    lattice = rng.standard_normal([m.shape[1] for m in matrices], dtype=np.float32)
    return apply_axis_matrices(lattice, matrices)
