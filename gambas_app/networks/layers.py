"""Reference implementations of the generator's convolutional layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gambas_app.networks.architecture import Architecture

NORM_EPSILON = 1e-5
LINEAR = 1.0  # the negative slope that makes a leaky ReLU the identity


class ConvUnit(nn.Module):
    """`conv`, instance normalisation if `norm`, then a leaky ReLU with negative `slope`."""

    def __init__(self, conv: nn.Conv3d | nn.ConvTranspose3d, norm: bool, slope: float) -> None:
        super().__init__()
        self.conv, self.norm, self.slope = conv, norm, slope

    def forward(self, features: Tensor) -> Tensor:
        features = self.conv(features)
        if self.norm:
            # One group per channel equals instance normalisation, but accepts a single voxel.
            features = torch.group_norm(features, features.shape[1], eps=NORM_EPSILON)
        return features if self.slope == LINEAR else F.leaky_relu_(features, self.slope)


class ResidualBlock(nn.Module):
    """Two 3x3x3 convolutions with `channels` channels and an identity shortcut."""

    def __init__(self, channels: int, architecture: Architecture) -> None:
        super().__init__()
        self.first, self.second = (
            ConvUnit(
                nn.Conv3d(channels, channels, 3, padding=1, padding_mode=architecture.padding),
                architecture.norm == "instance",
                slope,
            )
            for slope in (architecture.leak, LINEAR)
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self.first(features))


class ChannelMixing(nn.Module):
    """Concatenates `features` and `context`, and projects them back to `channels` channels."""

    def __init__(self, channels: int, architecture: Architecture) -> None:
        super().__init__()
        norm, self.slope = architecture.norm == "instance", architecture.leak
        self.first = ConvUnit(nn.Conv3d(2 * channels, channels, 3, padding=1), norm, self.slope)
        self.second = ConvUnit(nn.Conv3d(channels, channels, 3, padding=1), norm, LINEAR)
        self.skip = ConvUnit(nn.Conv3d(2 * channels, channels, 1), norm, LINEAR)

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        concatenated = torch.cat([features, context.expand_as(features)], 1)
        return F.leaky_relu_(
            self.second(self.first(concatenated)) + self.skip(concatenated), self.slope
        )
