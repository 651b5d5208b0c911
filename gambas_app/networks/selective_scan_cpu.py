"""Numba kernels for the selective scan and its gradients; `run_portable_scan` is the reference.

Each task scans BLOCK_SIZE channels, which the compiler vectorises. The forward pass stores the
state every CHUNK_SIZE tokens, and the backward pass recomputes the intermediate states.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from gambas_app.networks.jit import compile_kernel, compute_nonpositive_exp

BLOCK_SIZE = 128
CHUNK_SIZE = 32
f32 = np.float32


class CpuScan(torch.autograd.Function):
    """The CPU autograd function for `selective_scan`, with the same arguments and shapes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        y, saved_tensors = _run_forward(x, dt, a, b, c, x.new_zeros(len(x), *a.T.shape))
        ctx.save_for_backward(*saved_tensors)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        x, _, a, b, _, _ = ctx.saved_tensors
        block_count = -(-x.shape[2] // BLOCK_SIZE)
        dx, ddt = torch.empty_like(x), torch.empty_like(x)
        # Each task writes its own partial sums, so results are independent of the thread count.
        da = a.new_zeros(len(x), *a.shape)
        db, dc = b.new_empty(block_count, *b.shape), b.new_empty(block_count, *b.shape)
        _scan_backward(*ctx.saved_tensors, dy.contiguous(), dx, ddt, da, db, dc)
        return dx, ddt, da.sum(0).T, db.sum(0), dc.sum(0)


def continue_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor) -> Tensor:
    """Compute y, without gradients, from `state`, (batch, state, channels), and update that in place.

    The other arguments are those of `run_selective_scan`.
    """
    return _run_forward(x, dt, a, b, c, state)[0]


def _run_forward(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return y, and the tensors that the backward pass needs."""
    inputs = [tensor.contiguous() for tensor in (x, dt, a.T, b, c)]
    y = x.new_empty(x.shape)
    initial_states = x.new_empty(len(x), -(-x.shape[1] // CHUNK_SIZE), *state.shape[1:])
    _scan_forward(*inputs, y, initial_states, state)
    return y, [*inputs, initial_states]


@compile_kernel
def _scan_forward(
    x: np.ndarray,
    dt: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    y: np.ndarray,
    initial_states: np.ndarray,
    carried_state: np.ndarray,
) -> None:
    batch_size, token_count, channels = x.shape
    block_count = -(-channels // BLOCK_SIZE)
    for task in prange(batch_size * block_count):
        sample, first = task // block_count, task % block_count * BLOCK_SIZE
        last = min(first + BLOCK_SIZE, channels)
        rates = a[:, first:last].copy()
        state = carried_state[sample, :, first:last].copy()
        for t in range(token_count):
            if t % CHUNK_SIZE == 0:
                initial_states[sample, t // CHUNK_SIZE, :, first:last] = state
            x_t, dt_t, y_t = (
                x[sample, t, first:last],
                dt[sample, t, first:last],
                y[sample, t, first:last],
            )
            y_t[:] = 0
            for n in range(len(a)):
                b_tn, c_tn = b[sample, t, n], c[sample, t, n]
                for d in range(last - first):
                    h = (
                        compute_nonpositive_exp(dt_t[d] * rates[n, d]) * state[n, d]
                        + dt_t[d] * x_t[d] * b_tn
                    )
                    state[n, d] = h
                    y_t[d] += h * c_tn
        carried_state[sample, :, first:last] = state


@compile_kernel
def _scan_backward(
    x: np.ndarray,
    dt: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    initial_states: np.ndarray,
    dy: np.ndarray,
    dx: np.ndarray,
    ddt: np.ndarray,
    da: np.ndarray,
    db: np.ndarray,
    dc: np.ndarray,
) -> None:
    batch_size, token_count, channels = x.shape
    block_count = -(-channels // BLOCK_SIZE)
    for task in prange(batch_size * block_count):
        sample, block = task // block_count, task % block_count
        first = block * BLOCK_SIZE
        last = min(first + BLOCK_SIZE, channels)
        width = last - first
        rates = a[:, first:last].copy()
        states = np.empty((CHUNK_SIZE + 1, len(a), width), f32)
        decays = np.empty((CHUNK_SIZE, len(a), width), f32)
        dstate, drates = np.zeros_like(rates), np.zeros_like(rates)
        dinput, dstep = np.empty(width, f32), np.empty(width, f32)
        for chunk in range(initial_states.shape[1] - 1, -1, -1):
            start = chunk * CHUNK_SIZE
            step_count = min(CHUNK_SIZE, token_count - start)
            states[0] = initial_states[sample, chunk, :, first:last]
            for s in range(step_count):
                x_t, dt_t = x[sample, start + s, first:last], dt[sample, start + s, first:last]
                for n in range(len(a)):
                    b_tn, previous_state, next_state = (
                        b[sample, start + s, n],
                        states[s, n],
                        states[s + 1, n],
                    )
                    for d in range(width):
                        decay = compute_nonpositive_exp(dt_t[d] * rates[n, d])
                        decays[s, n, d] = decay
                        next_state[d] = decay * previous_state[d] + dt_t[d] * x_t[d] * b_tn
            for s in range(step_count - 1, -1, -1):
                t = start + s
                x_t, dt_t = x[sample, t, first:last], dt[sample, t, first:last]
                dy_t = dy[sample, t, first:last]
                dinput[:], dstep[:] = 0, 0
                for n in range(len(a)):
                    b_tn, c_tn = b[sample, t, n], c[sample, t, n]
                    db_tn, dc_tn = f32(0), f32(0)
                    for d in range(width):
                        dh = dstate[n, d] + dy_t[d] * c_tn
                        dc_tn += dy_t[d] * states[s + 1, n, d]
                        db_tn += dh * dt_t[d] * x_t[d]
                        dinput[d] += dh * b_tn
                        dh *= decays[s, n, d]
                        dstate[n, d] = dh
                        dexponent = dh * states[s, n, d]
                        dstep[d] += dexponent * rates[n, d]
                        drates[n, d] += dexponent * dt_t[d]
                    db[block, sample, t, n], dc[block, sample, t, n] = db_tn, dc_tn
                for d in range(width):
                    dx[sample, t, first + d] = dinput[d] * dt_t[d]
                    ddt[sample, t, first + d] = dinput[d] * x_t[d] + dstep[d]
        da[sample, :, first:last] = drates
