"""3x3x3 convolution by Winograd's F(4, 3) on all three axes (Lavin and Gray, 2016).

A tile of 6x6x6 inputs gives 4x4x4 outputs from 216 products per channel pair instead of 1728.
"""

import numpy as np
import torch
from numba import prange, uint64
from torch import Tensor, nn

from gambas_app.networks.fast.buffers import allocate_tensor, to_voxel_major
from gambas_app.networks.fast.slabs import SlabConv
from gambas_app.networks.jit import compile_kernel, inline

LANE_COUNT = 32  # channels transformed together; one tile of them fits the L1 cache
POINTS_PER_TILE = 216
_MAX_BATCH_BYTES = 28 * 2**20  # transformed tiles must stay in cache until they are multiplied
_MAX_BATCH_TILES = 288  # narrow layers do too little arithmetic to hide even that cache's latency
# The interpolation points are 0, +-A, +-B and infinity. The usual 1 and 2 round far worse.
_A, _B = 0.625, 1.5
_A2, _B2 = _A**2, _B**2
_KERNEL_TRANSFORM = torch.tensor(
    [
        [1 / (_A2 * _B2), 0, 0],
        *([x**n / (2 * _A2 * (_A2 - _B2)) for n in range(3)] for x in (_A, -_A)),
        *([x**n / (2 * _B2 * (_B2 - _A2)) for n in range(3)] for x in (_B, -_B)),
        [0, 0, 1],
    ],
    dtype=torch.float64,
)
f32 = np.float32


def build_fastest_conv(weight: Tensor, stride: int = 1, *, replicate: bool = False) -> nn.Module:
    """Build the fastest bias-free convolution with `weight` and `stride`.

    It pads by half the kernel size: with edge values if `replicate`, else with zeros.
    """
    # In narrower layers, the transforms would cost more than they save.
    if min(weight.shape[:2]) >= LANE_COUNT and weight.shape[2] == 3 and stride == 1:
        return WinogradConv(weight, replicate=replicate)
    return SlabConv(weight, stride, replicate=replicate)


class WinogradConv(nn.Module):
    """A size-preserving, bias-free convolution with the 3x3x3 `weight`.

    Channel counts must be at least `LANE_COUNT`. `replicate` selects edge over zero padding.
    """

    def __init__(self, weight: Tensor, *, replicate: bool) -> None:
        super().__init__()
        self.replicate = replicate
        self.outputs, self.inputs = weight.shape[:2]
        tile_capacity = _MAX_BATCH_BYTES // (4 * POINTS_PER_TILE * max(weight.shape[:2]))
        self.tiles_per_round = int(np.clip(tile_capacity, 1, _MAX_BATCH_TILES))
        axis_transform = _KERNEL_TRANSFORM.contiguous()
        transform = torch.kron(torch.kron(axis_transform, axis_transform), axis_transform).float()
        matrices = allocate_tensor(POINTS_PER_TILE, self.outputs * self.inputs)
        torch.mm(transform, weight.detach().reshape(-1, 27).T, out=matrices)
        self.matrices = matrices.view(POINTS_PER_TILE, self.outputs, self.inputs)
        if torch.backends.mkldnn.is_available():
            # As a grouped 1x1 convolution the products run in oneDNN, which uses the widest
            # vectors on any vendor's CPU. MKL, which implements `bmm`, does so only on Intel's.
            self.matrices = torch.ops.mkldnn._reorder_convolution_weight(
                matrices.view(-1, self.inputs, 1, 1),
                *([0, 0], [1, 1], [1, 1], POINTS_PER_TILE),
                [1, POINTS_PER_TILE * self.inputs, self.tiles_per_round, 1],
            )

    def forward(self, features: Tensor) -> Tensor:
        voxels = to_voxel_major(features)
        result = allocate_tensor(*voxels.shape[:-1], self.outputs)
        corners = 4 * np.argwhere(np.ones([-(-n // 4) for n in voxels.shape[1:4]]))
        tiles = allocate_tensor(
            min(self.tiles_per_round, len(corners)), POINTS_PER_TILE, self.inputs
        )
        for source, target in zip(voxels, result, strict=True):
            for first in range(0, len(corners), len(tiles)):
                batch_corners = np.ascontiguousarray(corners[first : first + len(tiles)])
                _gather_tiles(source, batch_corners, self.replicate, tiles)
                _scatter_tiles(
                    self._multiply_tiles(tiles[: len(batch_corners)]), batch_corners, target
                )
        return result.movedim(-1, 1)

    def _multiply_tiles(self, tiles: Tensor) -> Tensor:
        if not self.matrices.is_mkldnn:
            return (tiles.transpose(0, 1) @ self.matrices.mT).transpose(0, 1).contiguous()
        column = tiles.view(1, len(tiles), 1, -1).movedim(-1, 1)
        products = torch.ops.mkldnn._convolution_pointwise(
            column, self.matrices, None, [0, 0], [1, 1], [1, 1], POINTS_PER_TILE, "none", [], ""
        )
        return to_voxel_major(products).view(len(tiles), POINTS_PER_TILE, -1)


# Strides are constants and indices unsigned, so the compiler can prove that lanes are independent.
@inline
def _apply_input_transform(tile: np.ndarray, start: int, stride: int) -> None:
    """Apply the input transform to `tile` in place, along the axis with `stride`."""
    s = uint64(stride)
    for lane in range(stride):
        p0 = uint64(start + lane)
        p1, p2, p3 = p0 + s, p0 + uint64(2) * s, p0 + uint64(3) * s
        p4, p5 = p0 + uint64(4) * s, p0 + uint64(5) * s
        d0, d1, d2, d3, d4, d5 = tile[p0], tile[p1], tile[p2], tile[p3], tile[p4], tile[p5]
        even, odd = d4 - f32(_B2) * d2, f32(_A) * (d3 - f32(_B2) * d1)
        outer_even, outer_odd = d4 - f32(_A2) * d2, f32(_B) * (d3 - f32(_A2) * d1)
        tile[p0] = f32(_A2 * _B2) * d0 - f32(_A2 + _B2) * d2 + d4
        tile[p1], tile[p2] = even + odd, even - odd
        tile[p3], tile[p4] = outer_even + outer_odd, outer_even - outer_odd
        tile[p5] = f32(_A2 * _B2) * d1 - f32(_A2 + _B2) * d3 + d5


@inline
def _apply_output_transform(tile: np.ndarray, start: int, stride: int) -> None:
    """Apply the output transform along the axis with `stride`, into its first four entries."""
    s = uint64(stride)
    for lane in range(stride):
        p0 = uint64(start + lane)
        p1, p2, p3 = p0 + s, p0 + uint64(2) * s, p0 + uint64(3) * s
        m3, m4 = tile[p3], tile[p0 + uint64(4) * s]
        inner_sum, inner_difference = tile[p1] + tile[p2], tile[p1] - tile[p2]
        tile[p0] += inner_sum + m3 + m4
        tile[p1] = f32(_A) * inner_difference + f32(_B) * (m3 - m4)
        tile[p2] = f32(_A2) * inner_sum + f32(_B2) * (m3 + m4)
        tile[p3] = (
            f32(_A2 * _A) * inner_difference + f32(_B2 * _B) * (m3 - m4) + tile[p0 + uint64(5) * s]
        )


@inline
def _copy_lanes(
    source: np.ndarray, source_offset: int, target: np.ndarray, target_offset: int
) -> None:
    for lane in range(LANE_COUNT):
        target[uint64(target_offset + lane)] = source[uint64(source_offset + lane)]


@compile_kernel
def _gather_tiles(
    voxels: np.ndarray, corners: np.ndarray, replicate: bool, tiles: np.ndarray
) -> None:
    ni, nj, nk, channels = voxels.shape
    source, target = voxels.reshape(-1), tiles.reshape(-1)
    for t in prange(len(corners)):
        tile = np.empty(POINTS_PER_TILE * LANE_COUNT, f32)
        offsets = np.empty(POINTS_PER_TILE, np.int64)
        for a, b, c in np.ndindex(6, 6, 6):
            i, j, k = corners[t, 0] + a - 1, corners[t, 1] + b - 1, corners[t, 2] + c - 1
            ci, cj, ck = min(max(i, 0), ni - 1), min(max(j, 0), nj - 1), min(max(k, 0), nk - 1)
            is_valid = replicate | ((ci == i) & (cj == j) & (ck == k))
            offsets[36 * a + 6 * b + c] = ((ci * nj + cj) * nk + ck) * channels if is_valid else -1
        for start in range(0, channels, LANE_COUNT):
            first = min(start, channels - LANE_COUNT)  # the last group may overlap the previous one
            for point in range(POINTS_PER_TILE):
                if offsets[point] < 0:
                    tile[point * LANE_COUNT : (point + 1) * LANE_COUNT] = 0
                else:
                    _copy_lanes(source, offsets[point] + first, tile, point * LANE_COUNT)
            _apply_input_transform(tile, 0, 36 * LANE_COUNT)
            for plane in range(6):
                _apply_input_transform(tile, plane * 36 * LANE_COUNT, 6 * LANE_COUNT)
            for row in range(36):
                _apply_input_transform(tile, row * 6 * LANE_COUNT, LANE_COUNT)
            for point in range(POINTS_PER_TILE):
                _copy_lanes(
                    tile,
                    point * LANE_COUNT,
                    target,
                    (t * POINTS_PER_TILE + point) * channels + first,
                )


@compile_kernel
def _scatter_tiles(tiles: np.ndarray, corners: np.ndarray, voxels: np.ndarray) -> None:
    ni, nj, nk, channels = voxels.shape
    source, target = tiles.reshape(-1), voxels.reshape(-1)
    for t in prange(len(corners)):
        tile = np.empty(POINTS_PER_TILE * LANE_COUNT, f32)
        i0, j0, k0 = corners[t, 0], corners[t, 1], corners[t, 2]
        for start in range(0, channels, LANE_COUNT):
            first = min(start, channels - LANE_COUNT)  # the last group may overlap the previous one
            for point in range(POINTS_PER_TILE):
                _copy_lanes(
                    source,
                    (t * POINTS_PER_TILE + point) * channels + first,
                    tile,
                    point * LANE_COUNT,
                )
            _apply_output_transform(tile, 0, 36 * LANE_COUNT)
            for i in range(min(4, ni - i0)):
                _apply_output_transform(tile, i * 36 * LANE_COUNT, 6 * LANE_COUNT)
                for j in range(min(4, nj - j0)):
                    row = (i * 6 + j) * 6 * LANE_COUNT
                    _apply_output_transform(tile, row, LANE_COUNT)
                    for k in range(min(4, nk - k0)):
                        offset = (((i0 + i) * nj + j0 + j) * nk + k0 + k) * channels + first
                        _copy_lanes(tile, row + k * LANE_COUNT, target, offset)
