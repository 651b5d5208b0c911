"""Full-resolution convolutions computed in slabs of planes, so that temporaries fit the cache."""

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange, uint64
from torch import Tensor, nn

from gambas_app.networks.fast.buffers import allocate_tensor, to_voxel_major
from gambas_app.networks.jit import compile_kernel

_SLAB_BYTES = 8 * 2**20
CHANNELS_LAST = torch.channels_last_3d


def plan_slabs(result: Tensor, floats_per_plane: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Split axis 1 of `result` into (start, stop) ranges of about `_SLAB_BYTES` each.

    A plane costs `floats_per_plane` floats. Each start is divisible by `multiple`.
    """
    slab_thickness = multiple * max(_SLAB_BYTES // (4 * floats_per_plane * multiple), 1)
    plane_count = result.shape[1]
    return [
        (first, min(first + slab_thickness, plane_count))
        for first in range(0, plane_count, slab_thickness)
    ]


def convolve_slab(
    slab: Tensor, weight: Tensor, stride: int, padding: tuple[int, int, int]
) -> Tensor:
    """Convolve `slab` with `weight`, using `stride` and zero `padding`, in oneDNN if available.

    `F.conv3d` treats a thin slab as a small input and bypasses oneDNN, which is five times slower.
    """
    if not torch.backends.mkldnn.is_available():
        return F.conv3d(slab, weight, None, stride, padding)
    return torch.mkldnn_convolution(slab, weight, None, padding, [stride] * 3, [1] * 3, 1)


class SlabConv(nn.Module):
    """A bias-free convolution with `weight` and `stride`, padded by half the kernel size.

    Padding repeats the edge voxels if `replicate`, and is zero otherwise.
    """

    def __init__(self, weight: Tensor, stride: int = 1, *, replicate: bool = False) -> None:
        super().__init__()
        self.weight = weight.detach().to(memory_format=CHANNELS_LAST)
        self.stride, self.reach, self.replicate = stride, weight.shape[2] // 2, replicate

    def forward(self, features: Tensor) -> Tensor:
        sizes = [-(-n // self.stride) for n in features.shape[2:]]
        result = allocate_tensor(len(features), *sizes, len(self.weight))
        padding_width = self.reach
        if self.replicate:
            features, padding_width = F.pad(features, [self.reach] * 6, mode="replicate"), 0
        for first, last in plan_slabs(result, result[0, 0].numel()):
            start = first * self.stride - padding_width
            stop = (last - 1) * self.stride - padding_width + 2 * self.reach + 1
            slab = features[:, :, max(start, 0) : stop]
            slab_padding = (max(-start, 0), max(stop - features.shape[2], 0))
            if any(slab_padding):
                slab = F.pad(slab, (0, 0, 0, 0, *slab_padding))
            planes = convolve_slab(
                slab, self.weight, self.stride, (0, padding_width, padding_width)
            )
            result[:, first:last] = planes.movedim(1, -1)
        return result.movedim(-1, 1)


class SlabUpConv(nn.Module):
    """Computes `conv`, a transposed convolution of kernel size 3 and stride 2, without its bias."""

    def __init__(self, conv: nn.ConvTranspose3d) -> None:
        super().__init__()
        self.weight = conv.weight.detach().to(memory_format=CHANNELS_LAST)

    def forward(self, features: Tensor) -> Tensor:
        result = allocate_tensor(
            len(features), *(2 * n for n in features.shape[2:]), self.weight.shape[1]
        )
        # Use thick slabs, because the plane shared by adjacent slabs is computed twice.
        for first, last in plan_slabs(result, result[0, 0].numel() // 8, multiple=2):
            slab = features[:, :, first // 2 : last // 2 + 1]
            output_padding = (int(last == result.shape[1]), 1, 1)
            planes = F.conv_transpose3d(slab, self.weight, None, 2, 1, output_padding)
            result[:, first:last] = planes[:, :, : last - first].movedim(1, -1)
        return result.movedim(-1, 1)


class SingleOutputConv(nn.Module):
    """Computes `conv`, whose single output channel would leave vector lanes unused.

    Each (i, j) row of the kernel becomes an output channel, and their shifted sum is the result.
    The last row is computed separately, because 8 or 48 channels fill whole vectors and 9 or 49 do
    not.
    """

    def __init__(self, conv: nn.Conv3d) -> None:
        super().__init__()
        assert conv.bias is not None
        self.size, self.bias = conv.kernel_size[0], conv.bias.item()
        self.replicate = conv.padding_mode == "replicate"
        rows = conv.weight.detach()[0].flatten(1, 2).transpose(0, 1)
        self.weight = rows[:-1, :, None, None].to(memory_format=CHANNELS_LAST)
        self.last_row = rows[-1].T.flatten()

    def forward(self, features: Tensor) -> Tensor:
        voxels, radius = to_voxel_major(features), self.size // 2
        result = allocate_tensor(*voxels.shape[:-1]).fill_(self.bias)
        padded_indices = torch.arange(-radius, result.shape[3] + radius).clamp(
            0, result.shape[3] - 1
        )
        for sample, target in zip(voxels, result, strict=True):
            for first, last in plan_slabs(result, 2 * sample[0].numel()):
                slab = sample[first:last].index_select(2, padded_indices)
                if not self.replicate:
                    slab[:, :, :radius], slab[:, :, -radius:] = 0, 0
                rows = to_voxel_major(
                    convolve_slab(slab[None].movedim(-1, 1), self.weight, 1, (0, 0, 0))
                )
                _add_shifted_rows(
                    rows[0],
                    slab.flatten(2),
                    self.last_row,
                    self.size,
                    self.replicate,
                    first,
                    target,
                )
        return result[:, None]


@compile_kernel
def _add_shifted_rows(
    rows: np.ndarray,
    lines: np.ndarray,
    last_row: np.ndarray,
    kernel_size: int,
    replicate: bool,
    first: int,
    result: np.ndarray,
) -> None:
    """Add to `result` the contributions of the input planes that start at index `first`."""
    ni, nj, nk = result.shape
    radius, channels = kernel_size // 2, len(last_row) // kernel_size
    for j in prange(nj):
        for dj in range(kernel_size):
            source_j = min(max(j + dj - radius, 0), nj - 1)
            for i in range(max(first - radius, 0), min(first + len(rows) + radius, ni)):
                for di in range(kernel_size):
                    source_i = min(max(i + di - radius, 0), ni - 1) - first
                    is_padding = source_i + first != i + di - radius or source_j != j + dj - radius
                    if not 0 <= source_i < len(rows) or (is_padding and not replicate):
                        continue
                    row, output_row = rows[source_i, source_j], result[i, j]
                    if di * kernel_size + dj < row.shape[1]:
                        for k in range(nk):
                            output_row[k] += row[k, uint64(di * kernel_size + dj)]
                        continue
                    for k in range(nk):
                        line, product = lines[source_i, source_j, k * channels :], np.float32(0)
                        for n in range(len(last_row)):
                            product += line[n] * last_row[n]
                        output_row[k] += product
