"""Mamba's selective scan: a portable PyTorch implementation, and dispatch to faster kernels.

    h[t] = exp(dt[t] a) h[t-1] + dt[t] b[t] x[t]        y[t] = c[t] . h[t]

x, dt and y are (batch, tokens, channels); a is (channels, state); b and c are (batch, tokens, state).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gambas_app.networks.selective_scan_cuda import select_cuda_causal_conv, select_cuda_scan


def run_selective_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Compute y from `x`, `dt`, `a`, `b` and `c` with the fastest kernel for their device.

    The scan always runs in float32, because the state accumulates thousands of small terms.
    """
    inputs = [tensor.float() for tensor in (x, dt, a, b, c)]
    with torch.autocast(x.device.type, enabled=False):
        if x.device.type == "cpu":
            # Imported lazily because Numba is slow to import.
            from gambas_app.networks.selective_scan_cpu import CpuScan

            return CpuScan.apply(*inputs)
        if x.is_cuda and (scan := select_cuda_scan(run_portable_scan, x.device)):
            return scan(*inputs)
        # Recomputing in the backward pass keeps only one scan's states in memory at a time.
        return checkpoint(run_portable_scan, *inputs, use_reentrant=False)


def apply_causal_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `apply_portable_causal_conv(x, weight, bias)`, with a CUDA kernel if available."""
    if x.is_cuda and (conv := select_cuda_causal_conv(apply_portable_causal_conv, x.device)):
        return conv(x, weight, bias)
    return apply_portable_causal_conv(x, weight, bias)


def apply_portable_causal_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return SiLU of a causal depthwise convolution of `x`, (batch, tokens, channels).

    `weight` is (channels, 1, width) and `bias` is (channels,).
    """
    padded = F.pad(x, (0, 0, weight.shape[-1] - 1, 0))
    convolved = bias
    for tap_index, tap in enumerate(weight[:, 0].T.contiguous()):
        convolved = torch.addcmul(convolved, padded[:, tap_index : tap_index + x.shape[1]], tap)
    return F.silu(convolved)


def run_portable_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Compute y from `x`, `dt`, `a`, `b` and `c` in PyTorch on any device.

    About sqrt(tokens) chunks are scanned in parallel to minimise Python iterations.
    """
    batch, token_count, _ = x.shape
    chunk_length = math.isqrt(token_count - 1) + 1

    def split_by_step(tensor: Tensor) -> tuple[Tensor, ...]:
        """Return one (batch, chunks, features) tensor for each step within a chunk."""
        return (
            F.pad(tensor, (0, 0, 0, -token_count % chunk_length))
            .unflatten(1, (-1, chunk_length))
            .unbind(2)
        )

    steps = list(zip(split_by_step(dt), split_by_step(dt * x), split_by_step(b), strict=True))

    def advance_state(state: Tensor, dt_t: Tensor, input_t: Tensor, b_t: Tensor) -> Tensor:
        return torch.exp(dt_t[..., None] * a) * state + input_t[..., None] * b_t[..., None, :]

    # Each chunk's contribution to the state, and its decay of the initial state.
    chunk_updates = x.new_zeros(())
    for step in steps:
        chunk_updates = advance_state(chunk_updates, *step)
    chunk_decays = torch.exp(torch.stack(split_by_step(dt)).sum(0)[..., None] * a)

    initial_states = [x.new_zeros(batch, *a.shape)]
    for chunk_decay, chunk_update in zip(
        chunk_decays.unbind(1)[:-1], chunk_updates.unbind(1)[:-1], strict=True
    ):
        initial_states.append(chunk_decay * initial_states[-1] + chunk_update)

    state, outputs = torch.stack(initial_states, 1), []
    for step, c_t in zip(steps, split_by_step(c), strict=True):
        state = advance_state(state, *step)
        outputs.append((state @ c_t[..., None]).squeeze(-1))
    return torch.stack(outputs, 2).flatten(1, 2)[:, :token_count]
