"""SynthSeg's layers for the CPU: channels-last, in place, without upsampling or concatenation."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor, nn

from gambas_app.networks.fast.buffers import allocate_tensor, to_voxel_major
from gambas_app.networks.fast.slabs import CHANNELS_LAST, convolve_slab, plan_slabs
from gambas_app.networks.fast.winograd import build_fastest_conv
from gambas_app.networks.jit import compile_kernel, compute_nonpositive_exp
from gambas_app.networks.synthseg import ConvElu, Merge, Norm, Posterior


def accelerate_unets(network: nn.Module) -> nn.Module:
    """Return a copy of `network` with its SynthSeg layers replaced by CPU-optimised ones."""
    network = copy.deepcopy(network)
    replacements = {
        ConvElu: FastConvElu,
        Merge: FastMerge,
        Norm: FastNorm,
        Posterior: FastPosterior,
    }
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if type(child) in replacements:
                setattr(parent, name, replacements[type(child)](child))
    return network


class FastConvElu(nn.Module):
    """Computes the `ConvElu` `reference` with the bias and activation fused."""

    def __init__(self, reference: ConvElu) -> None:
        super().__init__()
        self.conv, self.bias = build_fastest_conv(reference.conv.weight), reference.conv.bias

    def forward(self, features: Tensor) -> Tensor:
        return _apply_activation_(to_voxel_major(self.conv(features)), self.bias)


class FastMerge(nn.Module):
    """Computes the `Merge` `reference` without materialising the upsampled features.

    Nearest-neighbour upsampling repeats voxels, so taps that read the same voxel can be summed.
    This gives a smaller kernel on the coarse grid, with one set of outputs (a phase) for each of
    the eight fine voxels in a coarse voxel.
    """

    def __init__(self, reference: Merge) -> None:
        super().__init__()
        weight, self.bias = reference.conv.weight, reference.conv.bias
        out_channels, kernel_size = len(weight), weight.shape[2]
        self.skip = (
            build_fastest_conv(weight[:, :out_channels])
            if weight.shape[1] > 2 * out_channels
            else None
        )
        self.reach = kernel_size // 2
        # (phase, tap): the offset of the coarse voxel that each tap reads.
        source_offsets = (torch.arange(2)[:, None] + torch.arange(kernel_size) - self.reach) // 2
        self.border = -int(source_offsets[0, 0])
        # The index at which the odd phase's outputs start.
        self.shift = int(source_offsets[1, 0] - source_offsets[0, 0])
        tap_matrix = F.one_hot(source_offsets - source_offsets[:, :1]).float()
        folded = torch.einsum(
            "oixyz,axu,byv,czw->abcoiuvw",
            weight[:, -2 * out_channels :],
            tap_matrix,
            tap_matrix,
            tap_matrix,
        )
        self.weight = folded.flatten(0, 3).to(memory_format=CHANNELS_LAST)

    def forward(self, features: Tensor, skip: Tensor | None) -> Tensor:
        if self.skip is None:
            result = allocate_tensor(
                1, *(2 * n for n in features.shape[2:]), len(self.weight) // 8
            ).zero_()
        else:
            result = to_voxel_major(self.skip(skip))
        for first, last in plan_slabs(result, result[0, 0].numel() * 3 // 2, multiple=2):
            start, stop = first // 2 - self.border, last // 2 + self.border
            slab_padding = (max(-start, 0), max(stop - features.shape[2], 0))
            slab = F.pad(features[:, :, max(start, 0) : stop], (0, 0, 0, 0, *slab_padding))
            phases = convolve_slab(slab, self.weight, 1, (0, self.border, self.border))
            _add_phases(to_voxel_major(phases)[0], self.shift, result[0, first:last])
        return _apply_activation_(result, self.bias)


class FastNorm(nn.Module):
    """Computes the `Norm` `reference`, in place unless it pools.

    The input of a pooling layer is also a skip connection, so it must be preserved.
    """

    def __init__(self, reference: Norm) -> None:
        super().__init__()
        norm, self.pool = reference.norm, reference.pool
        assert norm.running_var is not None and norm.running_mean is not None
        self.scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        self.offset = norm.bias - norm.running_mean * self.scale

    def forward(self, features: Tensor) -> Tensor:
        voxels = to_voxel_major(features)
        if not self.pool:
            return torch.addcmul(self.offset, voxels, self.scale, out=voxels).movedim(-1, 1)
        result = allocate_tensor(1, *(n // 2 for n in voxels.shape[1:4]), voxels.shape[4])
        _apply_affine_and_pool(voxels[0], self.scale, self.offset, result[0])
        return result.movedim(-1, 1)


class FastPosterior(nn.Module):
    """Computes the `Posterior` `reference` one plane at a time."""

    def __init__(self, reference: Posterior) -> None:
        super().__init__()
        assert reference.conv.bias is not None
        self.weight, self.bias = reference.conv.weight.flatten(1), reference.conv.bias[:, None]

    def forward(self, features: Tensor) -> Tensor:
        voxels = to_voxel_major(features)[0]
        result = allocate_tensor(len(self.weight), *voxels.shape[:3])
        for i, plane in enumerate(voxels):
            logits = torch.addmm(self.bias, self.weight, plane.flatten(0, 1).T)
            result[:, i] = logits.softmax(0).view(-1, *plane.shape[:2])
        return result[None]


def _apply_activation_(voxels: Tensor, bias: Tensor | None) -> Tensor:
    assert bias is not None
    # Tile the bias over a whole row, because 24 channels vectorise poorly.
    _apply_bias_and_elu(voxels.flatten(0, 2).flatten(1), bias.repeat(voxels.shape[3]))
    return voxels.movedim(-1, 1)


@compile_kernel
def _apply_bias_and_elu(rows: np.ndarray, bias: np.ndarray) -> None:
    for index in prange(len(rows)):
        row = rows[index]
        for n in range(len(row)):
            value = row[n] + bias[n]
            row[n] = max(value, np.float32(0)) + (
                compute_nonpositive_exp(min(value, np.float32(0))) - np.float32(1)
            )


@compile_kernel
def _add_phases(phases: np.ndarray, shift: int, voxels: np.ndarray) -> None:
    ni, nj, nk, channels = voxels.shape
    for j in prange(nj):
        for i in range(ni):
            row = phases[i // 2 + i % 2 * shift, j // 2 + j % 2 * shift]
            for k in range(nk):
                first = (i % 2 * 4 + j % 2 * 2 + k % 2) * channels
                source, target = row[k // 2 + k % 2 * shift, first:], voxels[i, j, k]
                for c in range(channels):
                    target[c] += source[c]


@compile_kernel
def _apply_affine_and_pool(
    voxels: np.ndarray, scale: np.ndarray, offset: np.ndarray, pooled: np.ndarray
) -> None:
    for i in prange(len(pooled)):
        for j in range(pooled.shape[1]):
            for k in range(pooled.shape[2]):
                target = pooled[i, j, k]
                target[:] = -np.inf
                for corner in range(8):
                    source = voxels[
                        2 * i + corner // 4, 2 * j + corner // 2 % 2, 2 * k + corner % 2
                    ]
                    for c in range(len(scale)):
                        target[c] = max(target[c], source[c] * scale[c] + offset[c])
