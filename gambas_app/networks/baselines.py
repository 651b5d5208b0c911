"""The paper's U-Net baseline generators. Importing this module loads MONAI, which is slow."""

import torch
from torch import Tensor, nn

from gambas_app.errors import UsageError
from gambas_app.networks.mamba import MambaBlock

try:
    from monai.networks.blocks import UnetResBlock, UnetrUpBlock
    from monai.networks.nets import SwinUNETR
except (ImportError, AttributeError) as error:  # AttributeError: PyTorch is too new for MONAI
    raise UsageError(
        f"The swinunetr and umamba networks require MONAI, which cannot be imported with PyTorch "
        f"{torch.__version__} ({error}). Install the monai extra: pip install '.[monai]' in a clone."
    ) from error

# Three downsampling steps along the first axis and five along the others.
_UMAMBA_STRIDES = ((1, 1, 1), (2, 2, 2), (2, 2, 2), (2, 2, 2), (1, 2, 2), (1, 2, 2))
_NORM = ("instance", {"affine": True})


def build_swin_unetr(width: int) -> nn.Module:
    """Build a single-channel SwinUNETR-V2 with feature size `width` and a tanh output."""
    return nn.Sequential(SwinUNETR(1, 1, feature_size=width, use_v2=True), nn.Tanh())


class RasterMamba(nn.Module):
    """A Mamba block over the voxels of (batch, `channels`, i, j, k) in raster order."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm, self.block = nn.LayerNorm(channels), MambaBlock(channels)

    def forward(self, features: Tensor) -> Tensor:
        return self.block(self.norm(features.flatten(2).mT)).mT.unflatten(2, features.shape[2:])


class UMamba(nn.Module):
    """U-Mamba_Enc (Ma et al., 2024): a residual U-Net with Mamba in every encoder stage.

    `width` is the channel count of the first stage.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width * min(2**stage, 10) for stage in range(len(_UMAMBA_STRIDES))]
        self.encoder = nn.ModuleList(
            nn.Sequential(
                UnetResBlock(3, in_channels, out_channels, 3, stride, _NORM),
                RasterMamba(out_channels),
            )
            for in_channels, out_channels, stride in zip(
                [1, *widths], widths, _UMAMBA_STRIDES, strict=False
            )
        )
        self.decoder = nn.ModuleList(
            UnetrUpBlock(
                3, widths[stage], widths[stage - 1], 3, _UMAMBA_STRIDES[stage], _NORM, True
            )
            for stage in reversed(range(1, len(widths)))
        )
        self.head = nn.Conv3d(width, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        skips = [image]
        for stage in self.encoder:
            skips.append(stage(skips[-1]))
        features = skips.pop()
        for stage in self.decoder:
            features = stage(features, skips.pop())
        return torch.tanh(self.head(features))
