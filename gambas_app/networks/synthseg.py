"""SynthSeg's U-Nets (Billot et al., 2023) in PyTorch, and a loader for its Keras weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gambas_app.errors import DataError
from gambas_app.networks.model_info import check_weights_file
from gambas_app.networks.state_dict import SkipInitialization, assign_weights

LEVEL_COUNT = 5
_KERAS_EPSILON = 1e-3
_KERAS_NAMES = {
    nn.Conv3d: {"weight": "kernel", "bias": "bias"},
    nn.BatchNorm3d: {
        "weight": "gamma",
        "bias": "beta",
        "running_mean": "moving_mean",
        "running_var": "moving_variance",
    },
}


@dataclass(frozen=True)
class UNetLayout:
    """The hyperparameters of one SynthSeg U-Net."""

    prefix: str  # prefix of the layer names in the Keras file
    in_channels: int
    out_channels: int
    width: int = 24
    kernel_size: int = 3
    finest_skip: int = 0  # levels below this index have no skip connection


STANDARD = (UNetLayout("unet", 1, 33),)
VERSION_1 = (UNetLayout("unet", 1, 32),)
ROBUST = (
    UNetLayout("unet", 1, 5),
    UNetLayout("l2l", 5, 5, width=16, kernel_size=5, finest_skip=2),
    UNetLayout("unet2", 6, 33),
)


class ConvElu(nn.Module):
    """A size-preserving convolution followed by an ELU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.conv = nn.Conv3d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)

    def forward(self, features: Tensor) -> Tensor:
        return F.elu_(self.conv(features))


class Merge(ConvElu):
    """Upsamples `features`, concatenates `skip` if given, and applies a `ConvElu`."""

    def forward(self, features: Tensor, skip: Tensor | None = None) -> Tensor:
        features = F.interpolate(features, scale_factor=2, mode="nearest")
        return super().forward(features if skip is None else torch.cat([skip, features], 1))


class Norm(nn.Module):
    """Batch normalisation of `channels` channels, followed by 2x max pooling if `pool`."""

    def __init__(self, channels: int, *, pool: bool = False) -> None:
        super().__init__()
        self.norm, self.pool = nn.BatchNorm3d(channels, _KERAS_EPSILON), pool

    def forward(self, features: Tensor) -> Tensor:
        features = self.norm(features)
        return F.max_pool3d(features, 2) if self.pool else features


class Posterior(nn.Module):
    """A 1x1x1 convolution and a softmax over `out_channels` labels."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv3d(in_channels, out_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.conv(features).softmax(1)


class UNet(nn.Module):
    """Maps (1, in_channels, x, y, z), with sizes divisible by 16, to label probabilities."""

    def __init__(self, layout: UNetLayout) -> None:
        super().__init__()
        self.layout, kernel_size = layout, layout.kernel_size
        self.down: Any = nn.ModuleList()
        self.up: Any = nn.ModuleList()
        for level in range(LEVEL_COUNT):
            width = layout.width * 2**level
            first = ConvElu(width // 2 if level else layout.in_channels, width, kernel_size)
            norm = Norm(width, pool=level < LEVEL_COUNT - 1)
            self.down.append(nn.ModuleList([first, ConvElu(width, width, kernel_size), norm]))
        for level in reversed(range(LEVEL_COUNT - 1)):
            width = layout.width * 2**level
            merge = Merge((3 if level >= layout.finest_skip else 2) * width, width, kernel_size)
            self.up.append(nn.ModuleList([merge, ConvElu(width, width, kernel_size), Norm(width)]))
        self.posterior = Posterior(layout.width, layout.out_channels)

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for level, (first, second, norm) in enumerate(self.down):
            features = second(first(features))
            if level < LEVEL_COUNT - 1:
                skips.append(features if level >= self.layout.finest_skip else None)
            features = norm(features)
        for merge, second, norm in self.up:
            features = merge(features, skips.pop())
            features = second(features)
            features = norm(features)
        return self.posterior(features)

    def list_keras_layers(self) -> Iterator[tuple[str, str]]:
        """Yield (PyTorch module name, Keras layer name without prefix) for each weighted layer."""
        for level in range(LEVEL_COUNT):
            yield from ((f"down.{level}.{n}.conv", f"conv_downarm_{level}_{n}") for n in (0, 1))
            yield f"down.{level}.2.norm", f"bn_down_{level}"
        for step in range(LEVEL_COUNT - 1):
            yield from (
                (f"up.{step}.{n}.conv", f"conv_uparm_{LEVEL_COUNT + step}_{n}") for n in (0, 1)
            )
            yield f"up.{step}.2.norm", f"bn_up_{step}"
        yield "posterior.conv", "likelihood"


class SynthSeg(nn.Module):
    """Runs `networks`: one U-Net, or the robust cascade of segmenter, denoiser and segmenter."""

    def __init__(self, networks: list[UNet]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, image: Tensor) -> Tensor:
        first, *remaining_networks = self.networks
        if not remaining_networks:
            return first(image)
        denoiser, fine_segmenter = remaining_networks
        return fine_segmenter(
            torch.cat([image, _encode_one_hot(denoiser(_encode_one_hot(first(image))))], 1)
        )


def _encode_one_hot(posterior: Tensor) -> Tensor:
    return torch.zeros_like(posterior).scatter_(1, posterior.max(1, keepdim=True).indices, 1)


def load_synthseg(path: Path, layouts: tuple[UNetLayout, ...] | None = None) -> SynthSeg:
    """Load the U-Nets described by `layouts` from the Keras HDF5 file at `path`.

    If `layouts` is None, the file's output channel count selects `STANDARD` or `VERSION_1`.
    """
    check_weights_file(path)
    try:
        with h5py.File(path, "r") as file:
            root = file.get("model_weights", file)
            with SkipInitialization():
                networks = [UNet(layout) for layout in layouts or _detect_layouts(root, path)]
            for network in networks:
                assign_weights(network, _read_weights(root, network, path), path)
    except OSError as error:
        raise DataError(
            f"{path}: is a truncated or invalid HDF5 file. Fetch or copy it again."
        ) from error
    return SynthSeg(networks).eval().requires_grad_(False)


def _detect_layouts(root: h5py.Group, path: Path) -> tuple[UNetLayout, ...]:
    bias = _get_layer_datasets(root, "unet_likelihood", path).get("bias", ())
    return VERSION_1 if np.shape(bias) == (VERSION_1[0].out_channels,) else STANDARD


def _get_layer_datasets(root: h5py.Group, layer: str, path: Path) -> dict[str, h5py.Dataset]:
    if layer not in root:
        raise DataError(
            f"{path}: lacks the layer {layer}. Use the weights file of this SynthSeg variant."
        )
    names: list[str] = []
    root[layer].visit(names.append)
    # Keras may add a suffix to the inner group, so match only the last path component.
    return {name.split("/")[-1].removesuffix(":0"): root[layer][name] for name in names}


def _read_weights(root: h5py.Group, network: UNet, path: Path) -> dict[str, Tensor]:
    weights = {k: v for k, v in network.state_dict().items() if k.endswith("num_batches_tracked")}
    for module, layer in network.list_keras_layers():
        datasets = _get_layer_datasets(root, f"{network.layout.prefix}_{layer}", path)
        for torch_name, keras_name in _KERAS_NAMES[type(network.get_submodule(module))].items():
            if keras_name in datasets:
                tensor = torch.from_numpy(np.asarray(datasets[keras_name]))
                tensor = tensor.permute(4, 3, 0, 1, 2) if tensor.ndim == 5 else tensor
                weights[f"{module}.{torch_name}"] = tensor.contiguous()
    return weights
