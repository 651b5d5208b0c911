"""The GAMBAS generator (Baljer et al., MIDL 2025), with extra options for narrow models."""

import torch
from torch import Tensor, nn

from gambas_app.networks.architecture import SIZE_MULTIPLE, Architecture
from gambas_app.networks.layers import LINEAR, ChannelMixing, ConvUnit, ResidualBlock
from gambas_app.networks.mamba import MambaLayer
from gambas_app.networks.resvit import TransformerLayer


def build_generator(architecture: Architecture) -> nn.Module:
    """Build an untrained generator of the family and size given by `architecture`."""
    if architecture.family == "gambas":
        return Generator(architecture)
    from gambas_app.networks.baselines import UMamba, build_swin_unetr

    return {"umamba": UMamba, "swinunetr": build_swin_unetr}[architecture.family](
        architecture.width
    )


class Bottleneck(nn.Module):
    """A residual block, optionally preceded by `context`, a long-range context layer."""

    def __init__(self, architecture: Architecture, context: nn.Module | None) -> None:
        super().__init__()
        channels = 4 * architecture.width
        self.context = context
        self.mixing = None if context is None else ChannelMixing(channels, architecture)
        self.residual = ResidualBlock(channels, architecture)

    def forward(self, features: Tensor) -> Tensor:
        if self.context is not None and self.mixing is not None:
            features = self.mixing(features, self.context(features))
        return self.residual(features)


class Generator(nn.Module):
    """Maps (batch, 1, i, j, k), normalised to about [-1, 1], to the same shape and range."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        width, norm = architecture.width, architecture.norm == "instance"

        def build_stem(in_channels: int, out_channels: int) -> nn.Conv3d:
            kernel_size, padding_mode = architecture.stem, architecture.padding
            return nn.Conv3d(
                in_channels,
                out_channels,
                kernel_size,
                padding=kernel_size // 2,
                padding_mode=padding_mode,
            )

        def build_downsampler(channels: int) -> ConvUnit:
            return ConvUnit(nn.Conv3d(channels, 2 * channels, 3, 2, 1), norm, architecture.leak)

        def build_upsampler(channels: int) -> ConvUnit:
            conv = nn.ConvTranspose3d(channels, channels // 2, 3, 2, 1, output_padding=1)
            return ConvUnit(conv, norm, architecture.leak)

        def build_half_scale_blocks() -> nn.Sequential:
            block_count = architecture.half_scale_blocks
            return nn.Sequential(
                *(ResidualBlock(2 * width, architecture) for _ in range(block_count))
            )

        def build_context_layer(index: int) -> nn.Module | None:
            if index in architecture.transformer:
                return TransformerLayer(4 * width, architecture)
            return MambaLayer(4 * width, architecture) if index in architecture.mamba else None

        self.encoder_1 = ConvUnit(build_stem(1, width), norm, architecture.leak)
        self.encoder_2 = build_downsampler(width)
        self.encoder_blocks = build_half_scale_blocks()
        self.encoder_3 = build_downsampler(2 * width)
        self.bottlenecks = nn.Sequential(
            *(
                Bottleneck(architecture, build_context_layer(i + 1))
                for i in range(architecture.bottlenecks)
            )
        )
        self.decoder_1 = build_upsampler(4 * width)
        self.decoder_blocks = build_half_scale_blocks()
        self.decoder_2 = build_upsampler(2 * width)
        self.decoder_3 = ConvUnit(build_stem(width, 1), norm=False, slope=LINEAR)
        if architecture.correction:  # the untrained network is then the identity
            for parameter in self.decoder_3.parameters():
                nn.init.zeros_(parameter)

    def forward(self, image: Tensor) -> Tensor:
        if any(size % SIZE_MULTIPLE for size in image.shape[2:]):
            raise ValueError(
                f"Spatial sizes must be divisible by {SIZE_MULTIPLE}, but image has {tuple(image.shape[2:])}"
            )
        skip_stack: list[Tensor] = []

        def push_skip(features: Tensor) -> Tensor:
            if self.architecture.skips:  # without skips, the largest tensors are freed early
                skip_stack.append(features)
            return features

        def add_skip(features: Tensor) -> Tensor:
            if not skip_stack:
                return features
            # In place, this saves a full-size tensor; but autograd needs the activation's output.
            add = features.add if torch.is_grad_enabled() else features.add_
            return add(skip_stack.pop())

        features = push_skip(self.encoder_blocks(self.encoder_2(push_skip(self.encoder_1(image)))))
        features = self.bottlenecks(self.encoder_3(features))
        features = self.decoder_blocks(add_skip(self.decoder_1(features)))
        output = self.decoder_3(add_skip(self.decoder_2(features))).to(image.dtype)
        return image + output if self.architecture.correction else torch.tanh(output)
