"""The transformer block of 3-D ResViT (Dalmaz et al., 2022), an alternative to the Mamba layer."""

import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor, nn

from gambas_app.errors import DataError
from gambas_app.networks.architecture import Architecture
from gambas_app.networks.layers import ConvUnit
from gambas_app.networks.state_dict import SkipInitialization, assign_weights

GRID_SIZE = 16  # tokens per in-plane axis
_HEAD_WIDTH = 64
_TIMM_KEY_REPLACEMENTS = {
    r"^blocks\.": "layers.",
    r"attn\.qkv\.": "self_attn.in_proj_",
    r"attn\.proj": "self_attn.out_proj",
    r"mlp\.fc": "linear",
}


class Transformer(nn.Module):
    """A ViT encoder of `depth` layers with embedding size `width`. The defaults are ViT-B's."""

    def __init__(self, width: int = 768, depth: int = 12) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(1, GRID_SIZE**2, width))
        options: dict[str, Any] = {"layer_norm_eps": 1e-6, "batch_first": True, "norm_first": True}
        head_count = max(width // _HEAD_WIDTH, 1)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, head_count, 4 * width, 0, "gelu", **options)
                for _ in range(depth)
            )
        )
        self.norm = nn.LayerNorm(width, 1e-6)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.layers(tokens + self.positions))


class TransformerLayer(nn.Module):
    """A transformer over a feature map with `channels` channels, resized to 16x16x16.

    Each of the 16x16 tokens embeds one column along the last axis.
    """

    def __init__(self, channels: int, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.transformer_width
        self.down = ConvUnit(nn.Conv3d(channels, channels, 3, 2, 1), norm=True, slope=0)
        self.embed = nn.Linear(GRID_SIZE * channels, width)
        self.transformer = Transformer(width, architecture.transformer_depth)
        self.unembed = nn.Linear(width, GRID_SIZE * channels)
        self.up = ConvUnit(nn.Conv3d(channels, channels, 3, 1, 1), norm=True, slope=0)

    def forward(self, features: Tensor) -> Tensor:
        resized = F.interpolate(self.down(features), (GRID_SIZE,) * 3, mode="trilinear")
        tokens = self.embed(resized.movedim(1, -1).reshape(len(resized), GRID_SIZE**2, -1))
        resized = self.unembed(self.transformer(tokens)).view(
            len(resized), GRID_SIZE, GRID_SIZE, GRID_SIZE, -1
        )
        return self.up(F.interpolate(resized.movedim(-1, 1), features.shape[2:], mode="trilinear"))


def load_imagenet_transformer(path: Path, width: int = 768, depth: int = 12) -> Transformer:
    """Load the encoder of the timm-layout ViT at `path`, of the given `width` and `depth`.

    Its position embedding is resized to `GRID_SIZE` x `GRID_SIZE`.
    """
    try:
        tensors = safetensors.torch.load_file(path)
        positions = tensors["pos_embed"][:, 1:]  # without the class token
    except (SafetensorError, OSError, KeyError) as error:
        raise DataError(
            f"{path}: is truncated, or is not a ViT in timm's layout ({error}). Fetch it again."
        ) from error
    position_grid = positions.mT.unflatten(2, (round(positions.shape[1] ** 0.5), -1))
    weights = {
        "positions": F.interpolate(position_grid, (GRID_SIZE, GRID_SIZE), mode="bicubic")
        .flatten(2)
        .mT
    }
    for name, tensor in tensors.items():
        if name.startswith(("blocks.", "norm.")):
            for pattern, replacement in _TIMM_KEY_REPLACEMENTS.items():
                name = re.sub(pattern, replacement, name)
            weights[name] = tensor
    with SkipInitialization():
        transformer = Transformer(width, depth)
    assign_weights(transformer, weights, path)
    return transformer
