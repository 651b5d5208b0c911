"""The Mamba-1 block (Gu and Dao, 2023), and a layer that applies it along a 3-D scan order."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gambas_app.assets.files import REVERSE_READOUT
from gambas_app.files import read_json
from gambas_app.networks.architecture import Architecture
from gambas_app.networks.curve import IntTriple, compute_scan_order
from gambas_app.networks.selective_scan import apply_causal_conv, run_selective_scan

STATE_SIZE = 16
PUBLISHED_CHANNELS = 256


class MambaBlock(nn.Module):
    """Maps (batch, tokens, `channels`) to the same shape. Parameter names match `mamba-ssm`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        inner_channels, self.rank = 2 * channels, math.ceil(channels / 16)
        self.in_proj = nn.Linear(channels, 2 * inner_channels, bias=False)
        self.conv1d = nn.Conv1d(inner_channels, inner_channels, 4, groups=inner_channels)
        self.x_proj = nn.Linear(inner_channels, self.rank + 2 * STATE_SIZE, bias=False)
        self.dt_proj = nn.Linear(self.rank, inner_channels)
        decay_rates = torch.arange(1.0, STATE_SIZE + 1)
        self.A_log = nn.Parameter(decay_rates.log().repeat(inner_channels, 1))
        self.D = nn.Parameter(torch.ones(inner_channels))
        self.out_proj = nn.Linear(inner_channels, channels, bias=False)
        # Step sizes of 0.001 to 0.1 give time constants of about 1000 to 10 tokens.
        step_sizes = torch.empty(inner_channels).uniform_(math.log(1e-3), math.log(1e-1)).exp()
        self.dt_proj.bias = nn.Parameter(step_sizes.expm1().log())

    def forward(self, tokens: Tensor) -> Tensor:
        x, gate = self.in_proj(tokens).chunk(2, dim=-1)
        assert self.conv1d.bias is not None
        x = apply_causal_conv(x, self.conv1d.weight, self.conv1d.bias)
        dt, b, c = self.x_proj(x).split([self.rank, STATE_SIZE, STATE_SIZE], dim=-1)
        y = run_selective_scan(x, F.softplus(self.dt_proj(dt).float()), -self.A_log.exp(), b, c)
        return self.out_proj((y + self.D * x) * F.silu(gate))


class MambaLayer(nn.Module):
    """Mamba over the voxels of (batch, `channels`, i, j, k), in one or both directions.

    The `full` read-out returns each voxel's own token. The `published` read-out takes one token per
    channel, as the authors' code does, and returns (batch, channels, 1, 1, 1).
    """

    def __init__(self, channels: int, architecture: Architecture) -> None:
        super().__init__()
        self.order, self.readout = architecture.order, architecture.readout
        self.norm = nn.LayerNorm(channels)
        self.blocks = nn.ModuleList(MambaBlock(channels) for _ in range(architecture.directions))
        self.merge = nn.Conv3d(architecture.directions * channels, channels, 1)
        self.read_tokens = [tuple(range(channels))] * 2
        if channels == PUBLISHED_CHANNELS:
            self.read_tokens[1] = tuple(read_json(REVERSE_READOUT)["tokens"])

    def forward(self, features: Tensor) -> Tensor:
        voxels = features.flatten(2).mT
        order = _get_scan_order_tensor(features.device, features.shape[2:], self.order)
        directions = zip(self.blocks, (order, order.flip(0)), self.read_tokens, strict=False)
        if self.readout == "published":
            outputs = [self._read_token_per_channel(voxels, *direction) for direction in directions]
            return self.merge(torch.cat(outputs, 1)[..., None, None, None])
        tokens = self.norm(voxels)
        outputs = [
            block(tokens.index_select(1, voxel_indices)).index_select(1, voxel_indices.argsort())
            for block, voxel_indices, _ in directions
        ]
        return self.merge(torch.cat(outputs, 2).mT.unflatten(2, features.shape[2:]))

    def _read_token_per_channel(
        self, voxels: Tensor, block: nn.Module, voxel_indices: Tensor, read_tokens: tuple[int, ...]
    ) -> Tensor:
        # The scan is causal, so tokens after the last one read do not affect the output.
        outputs = block(self.norm(voxels[:, voxel_indices[: len(read_tokens)]]))
        token_indices = _get_index_tensor(voxel_indices.device, read_tokens) % len(voxel_indices)
        return outputs[
            :, token_indices, torch.arange(len(read_tokens), device=voxel_indices.device)
        ]


# Each host-to-GPU copy synchronises the device, so the index tensors are cached.
@lru_cache(maxsize=16)
def _get_scan_order_tensor(device: torch.device, shape: IntTriple, order: str) -> Tensor:
    return torch.tensor(compute_scan_order(shape, order), device=device)


@lru_cache(maxsize=16)
def _get_index_tensor(device: torch.device, indices: tuple[int, ...]) -> Tensor:
    return torch.tensor(indices, device=device)
