"""Interpolation of 3-D arrays, with the results of `scipy.ndimage.map_coordinates(mode="nearest")`."""

import math
from functools import lru_cache, partial

import numba
import numpy as np
from numba import uint64
from scipy import ndimage

from gambas_app.imaging.jit import compile_cached
from gambas_app.imaging.separable import apply_axis_matrices
from gambas_app.imaging.volume import Interpolation

_SPLINE_PADDING = 12  # voxels, over which the prefilter's boundary effect decays

Weights = tuple[np.float32, np.float32, np.float32, np.float32]

f32 = np.float32
_inline = numba.njit(inline="always")
_compile = partial(compile_cached, nogil=True, fastmath={"contract"}, error_model="numpy")


class Interpolator:
    """Samples `data`, of shape (i, j, k) or (i, j, k, channel), and replicates its edge voxels.

    Results have the type of `data` for "nearest", and are float32 otherwise.
    """

    def __init__(self, data: np.ndarray, interpolation: Interpolation) -> None:
        self.interpolation, self.channel_shape, self.padding = interpolation, data.shape[3:], 0
        values = data.reshape(*data.shape[:3], -1)
        if interpolation == "cubic":
            self.padding = _SPLINE_PADDING
            matrices = list(map(_make_prefilter_matrix, data.shape[:3]))
            # The channel axis ends up first, where the cubic kernel expects it.
            values = apply_axis_matrices(values.astype(np.float32, copy=False), matrices)
        self.values = np.ascontiguousarray(
            values, None if interpolation == "nearest" else np.float32
        )

    def sample_points(self, points: np.ndarray, to_index: np.ndarray) -> np.ndarray:
        """Interpolate at `points` (..., 3), which the 4x4 `to_index` maps to voxel indices."""
        point_rows = np.ascontiguousarray(
            points.reshape(-1, 3), np.float32 if points.dtype == np.float32 else np.float64
        )
        matrix = np.array(to_index[:3], np.float64, order="C")
        matrix[:, 3] += self.padding
        channel_count = math.prod(self.channel_shape)
        if self.interpolation == "nearest":
            row_indices = np.empty(len(point_rows), np.int64)
            _find_nearest(self.values.shape[:3], matrix, point_rows, row_indices)
            result = self.values.reshape(-1, channel_count).take(row_indices, axis=0)
        else:
            result = np.empty((len(point_rows), channel_count), np.float32)
            kernel = _interpolate_linear if self.interpolation == "linear" else _interpolate_cubic
            kernel(self.values, matrix, point_rows, result)
        return result.reshape(points.shape[:-1] + self.channel_shape)

    def sample_grid(self, shape: tuple[int, ...], to_index: np.ndarray) -> np.ndarray:
        """Interpolate at the voxels of an array of `shape`, which `to_index` maps to `data`."""
        result = np.empty(shape + self.channel_shape, self.values.dtype)
        plane_points = np.moveaxis(np.indices((1, *shape[1:]), np.float32), 0, -1)[0].copy()
        for index in range(shape[0]):
            plane_points[..., 0] = index
            result[index] = self.sample_points(plane_points, to_index)
        return result


@lru_cache(maxsize=16)
def _make_prefilter_matrix(size: int) -> np.ndarray:
    """Return the matrix that pads `size` samples by their edges, and gives spline coefficients."""
    padded = np.pad(np.eye(size), [(_SPLINE_PADDING,) * 2, (0, 0)], "edge")
    matrix = ndimage.spline_filter1d(padded, 3, 0, mode="nearest")
    return np.where(np.abs(matrix) > 1e-9, matrix, 0)  # denormal numbers would slow every product


@_inline
def _compute_index(matrix: np.ndarray, points: np.ndarray, n: int, axis: int, size: int) -> float:
    index = matrix[axis, 3]
    for column in range(3):
        index += matrix[axis, column] * points[n, column]
    return min(index, size - 1.0) if index > 0 else 0.0  # NaN gives 0


@_compile
def _find_nearest(
    shape: tuple[int, int, int], matrix: np.ndarray, points: np.ndarray, result: np.ndarray
) -> None:
    for n in range(len(points)):
        i = int(_compute_index(matrix, points, n, 0, shape[0]) + 0.5)
        j = int(_compute_index(matrix, points, n, 1, shape[1]) + 0.5)
        k = int(_compute_index(matrix, points, n, 2, shape[2]) + 0.5)
        result[n] = (i * shape[1] + j) * shape[2] + k


@_inline
def _find_neighbors(
    matrix: np.ndarray, points: np.ndarray, n: int, axis: int, size: int, stride: int
) -> tuple[np.uint64, np.uint64, np.float32]:
    """Return the offset of the lower neighbour, the step to the upper one, and the fraction."""
    index = _compute_index(matrix, points, n, axis, size)
    low = int(index)
    return uint64(low * stride), uint64(stride * (low + 1 < size)), f32(index - low)


@_inline
def _lerp(start: np.float32, end: np.float32, fraction: np.float32) -> np.float32:
    return start + fraction * (end - start)


@_inline
def _interpolate_plane(
    flat: np.ndarray, offset: np.uint64, dj: np.uint64, dk: np.uint64, y: np.float32, z: np.float32
) -> np.float32:
    low = _lerp(flat[offset], flat[offset + dk], z)
    return _lerp(low, _lerp(flat[offset + dj], flat[offset + dj + dk], z), y)


# Offsets are unsigned, which spares Numba's test for negative indices.
@_compile
def _interpolate_linear(
    values: np.ndarray, matrix: np.ndarray, points: np.ndarray, result: np.ndarray
) -> None:
    ni, nj, nk, channels = values.shape
    flat, target = values.reshape(-1), result.reshape(-1)
    for n in range(len(points)):
        i, di, x = _find_neighbors(matrix, points, n, 0, ni, nj * nk * channels)
        j, dj, y = _find_neighbors(matrix, points, n, 1, nj, nk * channels)
        k, dk, z = _find_neighbors(matrix, points, n, 2, nk, channels)
        offset, stop = i + j + k, uint64((n + 1) * channels)
        index = uint64(n * channels)
        while index != stop:
            target[index] = _lerp(
                _interpolate_plane(flat, offset, dj, dk, y, z),
                _interpolate_plane(flat, offset + di, dj, dk, y, z),
                x,
            )
            offset, index = offset + uint64(1), index + uint64(1)


@_inline
def _find_taps(
    matrix: np.ndarray, points: np.ndarray, n: int, axis: int, size: int
) -> tuple[int, Weights]:
    """Return the index of the first of four taps, and their weights. The padding is constant."""
    index = max(_compute_index(matrix, points, n, axis, size - 2), 1.0)
    t = f32(index - int(index))
    u, sixth, half = f32(1) - t, f32(1 / 6), f32(0.5)
    return int(index) - 1, (
        sixth * u * u * u,
        t * t * (half * t - f32(1)) + f32(2 / 3),
        u * u * (half * u - f32(1)) + f32(2 / 3),
        sixth * t * t * t,
    )


@_inline
def _sum_taps(flat: np.ndarray, offset: int, weights: Weights) -> np.float32:
    low = weights[0] * flat[uint64(offset)] + weights[1] * flat[uint64(offset + 1)]
    return low + weights[2] * flat[uint64(offset + 2)] + weights[3] * flat[uint64(offset + 3)]


@_compile
def _interpolate_cubic(
    coefficients: np.ndarray, matrix: np.ndarray, points: np.ndarray, result: np.ndarray
) -> None:
    channels, ni, nj, nk = coefficients.shape
    flat = coefficients.reshape(-1)
    for c in range(channels):
        for n in range(len(points)):
            i, x = _find_taps(matrix, points, n, 0, ni)
            j, y = _find_taps(matrix, points, n, 1, nj)
            k, z = _find_taps(matrix, points, n, 2, nk)
            offset, total = ((c * ni + i) * nj + j) * nk + k, f32(0)
            for weight in x:
                total += weight * (
                    y[0] * _sum_taps(flat, offset, z)
                    + y[1] * _sum_taps(flat, offset + nk, z)
                    + y[2] * _sum_taps(flat, offset + 2 * nk, z)
                    + y[3] * _sum_taps(flat, offset + 3 * nk, z)
                )
                offset += nj * nk
            result[n, c] = total
