"""The network of `--segmenter unet`, which labels a head on a size-normalised grid.

A residual U-Net computes at half resolution, with 2x2x2 voxels folded into channels. It can be
trained on crops, because a small second branch gives it the context of the whole head.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

GRID_SHAPE = (144, 176, 144)  # RAS, centred on the intracranial centroid
CLASS_COUNT = 18  # background, then the intracranial `Tissue` values
OVERVIEW_STRIDE = 4
CONTEXT_STRIDE = 8  # a crop's bounds are multiples of this
_WIDTHS, _EXTRA_BLOCK_COUNTS = (32, 48, 64), (0, 1, 2)
_CONTEXT_WIDTHS = (32, 48)
_POSITION_CHANNELS = CLASS_COUNT + 3
_WHOLE_GRID = tuple(slice(0, n) for n in GRID_SHAPE)


class SegmenterOutput(NamedTuple):
    """The channels-last results of `SegmenterNetwork.forward`."""

    features: Tensor  # (batch, i, j, k, channel) at half resolution, for `predict_logits`
    coarse_logits: Tensor  # of the whole grid at `CONTEXT_STRIDE`; only training uses them


def compute_overviews(images: Tensor) -> Tensor:
    """Average `images` (batch, i, j, k) over blocks of `OVERVIEW_STRIDE` voxels."""
    return F.avg_pool3d(images, OVERVIEW_STRIDE)


class SegmenterNetwork(nn.Module):
    """`priors` holds the mean class maps, which tell the network where a voxel lies."""

    priors: Tensor

    def __init__(self) -> None:
        super().__init__()
        overview_shape = [n // OVERVIEW_STRIDE for n in GRID_SHAPE]
        self.register_buffer("priors", torch.zeros(1, CLASS_COUNT, *overview_shape))
        self.context = _ContextBranch()
        self.stem = _Stem(_WIDTHS[0])
        self.maturity_correction = _zero_weights(nn.Linear(_CONTEXT_WIDTHS[1], 1))
        self.context_input = _zero_weights(nn.Conv3d(_CONTEXT_WIDTHS[0], _WIDTHS[-1], 1))
        self.encoders = nn.ModuleList(
            nn.Sequential(*(ResidualBlock(width) for _ in range(1 + extra_count)))
            for width, extra_count in zip(_WIDTHS, _EXTRA_BLOCK_COUNTS, strict=True)
        )
        pairs = list(pairwise(_WIDTHS))
        self.downsamplers = nn.ModuleList(nn.Conv3d(a, b, 2, 2) for a, b in pairs)
        self.upsamplers = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs)
        self.decoders = nn.ModuleList(ResidualBlock(width) for width in _WIDTHS[:-1])
        self.head_hidden = nn.Linear(_WIDTHS[0], 64)
        self.head_output = nn.Linear(64, 8 * (CLASS_COUNT + 1))

    def compute_positions(self) -> Tensor:
        """Return the priors and the coordinates of the half-resolution grid, (1, c, i, j, k)."""
        priors = F.interpolate(self.priors, scale_factor=2, mode="trilinear")[0]
        axes = [torch.linspace(1 - n, n - 1, n // 2, device=priors.device) / 80 for n in GRID_SHAPE]
        positions = torch.cat([priors, torch.stack(torch.meshgrid(*axes, indexing="ij"))])
        return positions[None].contiguous(memory_format=torch.channels_last_3d)

    def forward(
        self,
        crops: Tensor,
        overviews: Tensor,
        maturities: Tensor,
        positions: Tensor,
        boxes: Sequence[tuple[slice, ...]] = (_WHOLE_GRID,),
    ) -> SegmenterOutput:
        """Compute the features of `crops` (batch, i, j, k), which are the `boxes` of normalised images.

        `overviews` is `compute_overviews` of the whole images, `positions` the result of
        `compute_positions`, and `maturities` (batch,) run from 0 (newborn contrast) to 1 (adult).
        """
        step, signs = CONTEXT_STRIDE // 2, 2 * maturities - 1
        coarse_positions = positions[..., step // 2 :: step, step // 2 :: step, step // 2 :: step]
        context, summaries, coarse_logits = self.context(overviews, signs, coarse_positions)
        features = self.stem(
            crops,
            signs + self.maturity_correction(summaries)[:, 0],
            _crop_features(positions.expand(len(boxes), -1, -1, -1, -1), boxes, 2),
        )
        skips = []
        for level, downsampler in enumerate(self.downsamplers):
            skips.append(self.encoders[level](features))
            features = downsampler(skips[-1])
        features = features + self.context_input(_crop_features(context, boxes, CONTEXT_STRIDE))
        features = self.encoders[-1](features)
        for level in reversed(range(len(skips))):
            features = self.decoders[level](self.upsamplers[level](features) + skips.pop())
        return SegmenterOutput(features.movedim(1, -1), coarse_logits)

    def predict_logits(self, features: Tensor) -> Tensor:
        """Map `features` (..., channel) to the logits (..., 2, 2, 2, class) of eight voxels.

        After the `CLASS_COUNT` classes comes the logit of the right hemisphere.
        """
        return self.head_output(F.silu(self.head_hidden(features))).unflatten(-1, (2, 2, 2, -1))


class _ContextBranch(nn.Module):
    """A two-level U-Net on the whole head, whose coarser level is also averaged globally."""

    def __init__(self) -> None:
        super().__init__()
        fine, coarse = _CONTEXT_WIDTHS
        self.stem = _Stem(fine)
        self.encoder, self.decoder = ResidualBlock(fine), ResidualBlock(fine)
        self.downsampler = nn.Conv3d(fine, coarse, 2, 2)
        self.upsampler = nn.ConvTranspose3d(coarse, fine, 2, 2)
        self.first, self.second = ResidualBlock(coarse), ResidualBlock(coarse)
        self.summarizer = nn.Linear(coarse, coarse)
        self.head = nn.Linear(fine, CLASS_COUNT)

    def forward(
        self, overviews: Tensor, signs: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        skip = self.encoder(self.stem(overviews, signs, positions))
        features = self.first(self.downsampler(skip))
        summaries = self.summarizer(F.silu(features).mean((2, 3, 4)))
        features = self.second(features + summaries[..., None, None, None])
        features = F.silu(self.decoder(self.upsampler(features) + skip))
        return features, summaries, self.head(features.movedim(1, -1))


class _Stem(nn.Module):
    """Folds an image into channels. Half of the filters are multiplied by a sign for each image.

    The sign follows age, which decides whether grey or white matter is the brighter.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.image = nn.Conv3d(16, channels, 3, padding=1)
        self.position = nn.Linear(_POSITION_CHANNELS, channels)
        self.sign = nn.Linear(1, channels, bias=False)

    def forward(self, images: Tensor, signs: Tensor, positions: Tensor) -> Tensor:
        folded = rearrange(2 * images, "b (i x) (j y) (k z) -> b i j k (x y z)", x=2, y=2, z=2)
        signs = signs[:, None, None, None, None]
        features = self.image(torch.cat([folded, signs * folded], -1).movedim(-1, 1))
        return features + (self.position(positions.movedim(1, -1)) + self.sign(signs)).movedim(
            -1, 1
        )


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv3d(channels, channels, 3, padding=1)
        self.second = _zero_weights(nn.Conv3d(channels, channels, 3, padding=1))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(F.silu(self.first(F.silu(features))))


def _zero_weights[Layer: nn.Module](layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _crop_features(features: Tensor, boxes: Sequence[tuple[slice, ...]], stride: int) -> Tensor:
    crops = [
        item[tuple(slice(axis.start // stride, axis.stop // stride) for axis in box)]
        for item, box in zip(features.movedim(1, -1), boxes, strict=True)
    ]
    return torch.stack(crops).movedim(-1, 1)
