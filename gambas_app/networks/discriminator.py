"""The paper's conditional PatchGAN."""

from itertools import pairwise

import torch
from torch import Tensor, nn


class PatchDiscriminator(nn.Module):
    """Classifies overlapping regions of `image` as real or generated, conditioned on `low_field`.

    `width` is the channel count of the first layer.
    """

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv3d(2, width, 4, 2, 1), nn.LeakyReLU(0.2)]
        widths = pairwise(width * factor for factor in (1, 2, 4, 8))
        for (in_channels, out_channels), stride in zip(widths, (2, 2, 1), strict=True):
            layers += [
                nn.Conv3d(in_channels, out_channels, 4, stride, 1),
                nn.InstanceNorm3d(out_channels),
                nn.LeakyReLU(0.2),
            ]
        self.layers = nn.Sequential(*layers)
        self.head = nn.Conv3d(8 * width, 1, 4, 1, 1)

    def forward(self, low_field: Tensor, image: Tensor) -> Tensor:
        features = self.layers(torch.cat([low_field, image], 1))
        # `features` may be smaller than the kernel; CPU bfloat16 gradients are then incorrect.
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features.float())
