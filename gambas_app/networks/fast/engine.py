"""`--engine fast`: replaces a generator's layers with faster, numerically equivalent ones."""

import copy
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gambas_app.networks.device import to_channels_last
from gambas_app.networks.fast.buffers import retain_freed_memory, to_voxel_major
from gambas_app.networks.fast.gpu import swap_gpu_layers
from gambas_app.networks.fast.mamba import ChunkedMambaLayer
from gambas_app.networks.fast.norm import normalize_in_place
from gambas_app.networks.fast.slabs import SingleOutputConv, SlabUpConv
from gambas_app.networks.fast.winograd import WinogradConv, build_fastest_conv
from gambas_app.networks.generator import Bottleneck
from gambas_app.networks.layers import ChannelMixing, ConvUnit
from gambas_app.networks.mamba import MambaLayer


def accelerate_generator(generator: nn.Module, device: torch.device) -> nn.Module:
    """Return an inference-only copy of `generator` that is optimised for `device`.

    The copy shares the weights that it does not transform.
    """
    shared_parameters = {
        id(p): nn.Parameter(p.detach(), requires_grad=False) for p in generator.parameters()
    }
    generator = copy.deepcopy(generator, shared_parameters).eval()
    if device.type == "cpu":
        with retain_freed_memory():
            _swap_layers(generator)
    elif device.type == "cuda":
        swap_gpu_layers(generator)
        # A GPU reorders weights faster. If they do not fit, inference falls back to the CPU.
        with suppress(torch.OutOfMemoryError):
            generator.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    return to_channels_last(generator)


def _swap_layers(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, ConvUnit):
            setattr(module, name, _accelerate_conv_unit(child))
        elif (
            isinstance(child, ChannelMixing) and child.first.norm and _has_constant_context(module)
        ):
            setattr(module, name, ConstantContextMixing(child))
        elif isinstance(child, MambaLayer) and child.readout == "full":
            setattr(module, name, ChunkedMambaLayer(child))
        else:
            _swap_layers(child)


def _has_constant_context(module: nn.Module) -> bool:
    context = module.context if isinstance(module, Bottleneck) else None
    return isinstance(context, MambaLayer) and context.readout == "published"


def _accelerate_conv_unit(unit: ConvUnit) -> nn.Module:
    conv = unit.conv
    if unit.norm:
        return NormalizedConv(_accelerate_conv(conv), unit.slope)
    if isinstance(conv, nn.Conv3d) and conv.out_channels == 1:
        unit.conv = SingleOutputConv(conv)  # type: ignore[assignment]
    elif conv.bias is not None and (
        isinstance(fast_conv := _accelerate_conv(conv), WinogradConv) or conv.in_channels == 1
    ):
        unit.conv = BiasedConv(fast_conv, conv.bias)  # type: ignore[assignment]
    return unit


def _accelerate_conv(conv: nn.Conv3d | nn.ConvTranspose3d) -> nn.Module:
    if isinstance(conv, nn.ConvTranspose3d):
        return SlabUpConv(conv)
    return build_fastest_conv(
        conv.weight, conv.stride[0], replicate=conv.padding_mode == "replicate"
    )


class BiasedConv(nn.Module):
    """Adds the per-channel `bias` to the output of `conv`, a convolution without one."""

    def __init__(self, conv: nn.Module, bias: Tensor) -> None:
        super().__init__()
        self.conv, self.bias = conv, bias.detach()[:, None, None, None]

    def forward(self, features: Tensor) -> Tensor:
        return self.conv(features).add_(self.bias)


class NormalizedConv(nn.Module):
    """`conv`, an optional `offset`, instance normalisation and a leaky ReLU of `slope`.

    Normalisation cancels a bias, so `conv` needs none.
    """

    def __init__(self, conv: nn.Module, slope: float) -> None:
        super().__init__()
        self.conv, self.slope = conv, slope

    def forward(self, features: Tensor, offset: Tensor | None = None) -> Tensor:
        voxels = to_voxel_major(self.conv(features))
        if offset is not None:
            voxels += offset
        normalize_in_place(voxels, self.slope)
        return voxels.movedim(-1, 1)


class ConstantContextMixing(nn.Module):
    """Replaces `mixing` for the `published` read-out, whose context is spatially constant.

    Normalisation cancels the context's contribution to the skip branch. Its contribution to the
    zero-padded convolution has only 27 values per channel: the interior, faces, edges and corners.
    """

    def __init__(self, mixing: ChannelMixing) -> None:
        super().__init__()
        self.slope = mixing.slope
        self.context_weight = mixing.first.conv.weight.chunk(2, 1)[1].contiguous()
        for unit in (mixing.first, mixing.skip):
            unit.conv.weight = nn.Parameter(unit.conv.weight.chunk(2, 1)[0], requires_grad=False)
        self.first, self.second, self.skip = map(
            _accelerate_conv_unit, (mixing.first, mixing.second, mixing.skip)
        )

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        sizes = features.shape[2:]
        context_block = context.expand(-1, -1, *(min(n, 3) for n in sizes))
        offset = to_voxel_major(F.conv3d(context_block, self.context_weight, padding=1))
        for axis, n in enumerate(sizes, 1):
            if n > 3:
                offset = offset.index_select(axis, torch.tensor([0, *[1] * (n - 2), 2]))
        mixed = self.second(self.first(features, offset)).add_(self.skip(features))
        return F.leaky_relu_(mixed, self.slope)
