"""Instance normalisation and ReLU, in place and in two passes over memory."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from gambas_app.networks.jit import compile_kernel
from gambas_app.networks.layers import NORM_EPSILON


def normalize_in_place(voxels: Tensor, slope: float) -> None:
    """Apply instance normalisation and a leaky ReLU of negative `slope` to `voxels`.

    `voxels` is a contiguous (batch, i, j, k, channels) tensor.
    """
    for sample in voxels:
        moments = torch.zeros(len(sample), 2, sample.shape[-1], dtype=torch.float64)
        _accumulate_moments(sample, moments)
        shifted_mean, mean_square = moments.sum(0) / sample[..., 0].numel()
        scale = ((mean_square - shifted_mean**2).clamp(min=0) + NORM_EPSILON).rsqrt()
        mean = shifted_mean + sample[tuple(n // 2 for n in sample.shape[:3])]
        _standardize_planes(sample.flatten(1, 2), mean.float(), scale.float(), np.float32(slope))


@compile_kernel
def _accumulate_moments(voxels: np.ndarray, moments: np.ndarray) -> None:
    """Accumulate per-plane first and second moments of `voxels` into `moments`.

    Values are shifted by the central voxel to avoid cancellation when the mean is large.
    """
    planes, rows, columns, channels = voxels.shape
    pivot = voxels[planes // 2, rows // 2, columns // 2].copy()
    for i in prange(planes):
        sums, square_sums = np.empty(channels, np.float32), np.empty(channels, np.float32)
        for j in range(rows):
            sums[:], square_sums[:] = 0, 0
            for k in range(columns):
                voxel = voxels[i, j, k]
                for c in range(channels):
                    value = voxel[c] - pivot[c]
                    sums[c] += value
                    square_sums[c] += value * value
            for c in range(channels):
                moments[i, 0, c] += sums[c]
                moments[i, 1, c] += square_sums[c]


@compile_kernel
def _standardize_planes(
    planes: np.ndarray, mean: np.ndarray, scale: np.ndarray, slope: np.float32
) -> None:
    for i in prange(len(planes)):
        for voxel in planes[i]:
            for c in range(len(mean)):
                value = (voxel[c] - mean[c]) * scale[c]
                voxel[c] = slope * value if value < 0 else value
