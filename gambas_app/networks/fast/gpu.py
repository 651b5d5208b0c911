"""Layers optimised for GPU tensor cores. They are trainable and share the reference parameters."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from gambas_app.networks.architecture import SIZE_MULTIPLE
from gambas_app.networks.layers import LINEAR, NORM_EPSILON, ConvUnit

_BLOCK_SIZE = SIZE_MULTIPLE  # the largest block size that divides every input, and the fastest


def swap_gpu_layers(network: nn.Module) -> None:
    """Replace each `ConvUnit` of `network` in place with an equivalent `GpuConvUnit`."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is ConvUnit:
                setattr(parent, name, GpuConvUnit(child.conv, child.norm, child.slope))


class GpuConvUnit(ConvUnit):
    """A `ConvUnit` that preserves channels-last, unlike PyTorch's padding and instance norm."""

    def forward(self, features: Tensor) -> Tensor:
        features = self._apply_conv(features)
        if self.norm:
            samples = [
                torch.batch_norm(sample, None, None, None, None, True, 0, NORM_EPSILON, False)
                for sample in features.split(1)
            ]
            features = torch.cat(samples) if len(samples) > 1 else samples[0]
        return features if self.slope == LINEAR else F.leaky_relu_(features, self.slope)

    def _apply_conv(self, features: Tensor) -> Tensor:
        conv = self.conv
        # Normalisation cancels the bias, but in training the optimiser needs its gradient.
        bias = None if self.norm and not self.training else conv.bias
        if isinstance(conv, nn.ConvTranspose3d):
            return F.conv_transpose3d(features, conv.weight, bias, 2, 1, 1)
        radius, replicate = conv.kernel_size[0] // 2, conv.padding_mode == "replicate"
        if min(conv.in_channels, conv.out_channels) == 1 and radius > 1:
            return _convolve_space_to_depth(features, conv.weight, bias, _BLOCK_SIZE, replicate)
        if replicate:
            features, radius = _pad_and_fold(features, radius, 1), 0
        return F.conv3d(features, conv.weight, bias, conv.stride, radius)


def _convolve_space_to_depth(
    features: Tensor, weight: Tensor, bias: Tensor | None, block_size: int, replicate: bool
) -> Tensor:
    """Convolve after a space-to-depth transform of blocks of `block_size` voxels per side.

    A single-channel convolution would underutilise the tensor cores.
    """
    kernel_size = weight.shape[-1]
    # Zero padding must be a whole number of blocks.
    radius = kernel_size // 2
    leading_padding = radius if replicate else -(-radius // block_size) * block_size
    block_count = -(-(leading_padding + radius + block_size) // block_size)
    start = leading_padding - radius
    trailing_padding = block_count * block_size - kernel_size - start
    shifted = F.pad(weight, [start + block_size - 1, trailing_padding] * 3)
    for axis in (2, 3, 4):
        shifted = shifted.unfold(axis, block_count * block_size, 1)
    kernel = rearrange(
        shifted.flip(2, 3, 4),
        "o c p q r (i x) (j y) (k z) -> (p q r o) i j k (x y z c)",
        **dict.fromkeys("xyz", block_size),
    ).movedim(-1, 1)
    folded = _pad_and_fold(features, radius if replicate else 0, block_size)
    bias = None if bias is None else bias.repeat(block_size**3)
    result = F.conv3d(
        folded, kernel, bias, padding=0 if replicate else leading_padding // block_size
    )
    return rearrange(
        result, "b (p q r o) i j k -> b (i p) (j q) (k r) o", **dict.fromkeys("pqr", block_size)
    ).movedim(-1, 1)


def _pad_and_fold(features: Tensor, radius: int, block_size: int) -> Tensor:
    """Apply replicate padding of `radius` and space-to-depth of `block_size` in one pass."""
    if torch.is_autocast_enabled(features.device.type):
        features = features.to(torch.get_autocast_dtype(features.device.type))
    if not radius:
        pattern = "b c (i x) (j y) (k z) -> b i j k (x y z c)"
        return rearrange(features, pattern, **dict.fromkeys("xyz", block_size)).movedim(-1, 1)
    source_indices = _compute_source_indices(
        features.shape[2:], radius, block_size, features.device
    )
    voxels = features.movedim(1, -1).flatten(1, 3).index_select(1, source_indices.flatten())
    return voxels.view(len(features), *source_indices.shape[:3], -1).movedim(-1, 1)


@lru_cache(maxsize=8)
def _compute_source_indices(
    shape: tuple[int, ...], radius: int, block_size: int, device: torch.device
) -> Tensor:
    i, j, k = (
        (
            torch.arange(-(-(n + 2 * radius) // block_size) * block_size, device=device) - radius
        ).clamp(0, n - 1)
        for n in shape
    )
    flat_indices = (i[:, None, None] * shape[1] + j[:, None]) * shape[2] + k
    return rearrange(
        flat_indices, "(i x) (j y) (k z) -> i j k (x y z)", **dict.fromkeys("xyz", block_size)
    )
