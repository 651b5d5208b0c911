"""The `full` read-out's Mamba layer for the CPU, in chunks of tokens that fit the cache."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gambas_app.networks.curve import compute_scan_order
from gambas_app.networks.fast.buffers import to_voxel_major
from gambas_app.networks.fast.slabs import convolve_slab
from gambas_app.networks.mamba import STATE_SIZE, MambaBlock, MambaLayer
from gambas_app.networks.selective_scan import apply_portable_causal_conv
from gambas_app.networks.selective_scan_cpu import continue_scan

_CHUNK_TOKENS = 2048


class ChunkedMambaLayer(nn.Module):
    """Computes `layer`, which has the `full` read-out."""

    def __init__(self, layer: MambaLayer) -> None:
        super().__init__()
        assert layer.merge.bias is not None
        self.order, self.norm, self.bias = layer.order, layer.norm, layer.merge.bias
        merge_weights = layer.merge.weight.flatten(1).chunk(len(layer.blocks), 1)
        self.blocks = nn.ModuleList(map(ChunkedMambaBlock, layer.blocks, merge_weights))  # type: ignore[arg-type]

    def forward(self, features: Tensor) -> Tensor:
        voxels = self.norm(to_voxel_major(features))
        result = self.bias.expand_as(voxels).clone()
        order = torch.tensor(compute_scan_order(features.shape[2:], self.order))
        for tokens, target in zip(voxels.flatten(1, 3), result.flatten(1, 3), strict=True):
            for block, voxel_indices in zip(self.blocks, (order, order.flip(0)), strict=False):
                block(tokens, voxel_indices, target)
        return result.movedim(-1, 1)


class ChunkedMambaBlock(nn.Module):
    """Computes `block`, with `merge_weight` folded into its output projection."""

    def __init__(self, block: MambaBlock, merge_weight: Tensor) -> None:
        super().__init__()
        self.block, self.rates = block, -block.A_log.exp()
        self.input_weight, self.gate_weight = block.in_proj.weight.chunk(2)
        self.output_weight = merge_weight @ block.out_proj.weight

    def forward(self, tokens: Tensor, voxel_indices: Tensor, target: Tensor) -> None:
        """Scan `tokens` in the order of `voxel_indices`, and add the output to `target`.

        `tokens` and `target` are (voxels, channels).
        """
        block, conv = self.block, self.block.conv1d
        assert conv.bias is not None
        history_length = conv.kernel_size[0] - 1
        history = tokens.new_zeros(history_length, conv.in_channels)
        state = tokens.new_zeros(1, STATE_SIZE, conv.in_channels)
        for indices in voxel_indices.split(_CHUNK_TOKENS):
            chunk = tokens.index_select(0, indices)
            inputs = torch.cat([history, _project_tokens(chunk, self.input_weight)])
            history = inputs[-history_length:]
            x = apply_portable_causal_conv(inputs[None], conv.weight, conv.bias)[0, history_length:]
            dt, b, c = _project_tokens(x, block.x_proj.weight).split(
                [block.rank, STATE_SIZE, STATE_SIZE], 1
            )
            dt = F.softplus(block.dt_proj(dt))
            y = continue_scan(x[None], dt[None], self.rates, b[None], c[None], state)[0]
            y.addcmul_(x, block.D).mul_(
                F.silu(_project_tokens(chunk, self.gate_weight), inplace=True)
            )
            target.index_add_(0, indices, _project_tokens(y, self.output_weight))


def _project_tokens(tokens: Tensor, weight: Tensor) -> Tensor:
    """Return `tokens @ weight.T`, as a convolution: MKL's product is fast only on Intel's CPUs."""
    column = tokens[None, :, None, None].movedim(-1, 1)
    products = convolve_slab(column, weight[..., None, None, None], 1, (0, 0, 0))
    return to_voxel_major(products).view(len(tokens), -1)
