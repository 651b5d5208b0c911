"""The segmentation network's residual blocks for the CPU: channels-last and in place."""

import copy

import torch.nn.functional as F
from torch import Tensor, nn

from gambas_app.networks.fast.slabs import CHANNELS_LAST
from gambas_app.networks.fast.winograd import build_fastest_conv
from gambas_app.networks.segmenter import ResidualBlock, SegmenterNetwork


def accelerate_segmenter(network: SegmenterNetwork) -> SegmenterNetwork:
    """Return a copy of `network` whose residual blocks are replaced by CPU-optimised ones."""
    network = copy.deepcopy(network).to(memory_format=CHANNELS_LAST)
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, ResidualBlock):
                setattr(parent, name, FastResidualBlock(child))
    return network


class FastResidualBlock(nn.Module):
    """Computes the `ResidualBlock` `reference` with the fastest convolutions."""

    def __init__(self, reference: ResidualBlock) -> None:
        super().__init__()
        convs = reference.first, reference.second
        self.first, self.second = (build_fastest_conv(conv.weight) for conv in convs)
        self.first_bias, self.second_bias = (
            conv.state_dict()["bias"].view(-1, 1, 1, 1) for conv in convs
        )

    def forward(self, features: Tensor) -> Tensor:
        hidden = F.silu(self.first(F.silu(features)).add_(self.first_bias), inplace=True)
        return self.second(hidden).add_(self.second_bias).add_(features)
