"""Triton kernels for the selective scan and its gradients; `run_portable_scan` is the reference.

Each task processes CHUNK tokens of BLOCK channels. The first pass computes each chunk's
contribution to the state, the second propagates the state across chunks, and the third scans each
chunk from its initial state.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 32
CHUNK = 32
_MAX_BACKWARD_PROGRAMS = 4096  # each program stores the states of one chunk at a time


class TritonScan(torch.autograd.Function):
    """The CUDA autograd function for `selective_scan`, with the same arguments and shapes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        x, dt, a, b, c = (tensor.contiguous() for tensor in (x, dt, a, b, c))
        initial_states, y = (
            _compute_initial_states(dt * x, dt, a, b, reverse=False),
            torch.empty_like(x),
        )
        _launch_kernel(_scan_forward, _count_tasks(x), x, a, x, dt, a, b, c, initial_states, y)
        ctx.save_for_backward(x, dt, a, b, c, initial_states)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        x, dt, a, b, c, _ = ctx.saved_tensors
        dy = dy.contiguous()
        # The state gradient follows the same recurrence in reverse; `da` reuses its buffer.
        da = _compute_initial_states(dy, dt, a, c, reverse=True)
        dx, ddt = torch.empty_like(x), torch.empty_like(x)
        db, dc = b.new_empty(2, *b.shape[:2], triton.cdiv(len(a), BLOCK), a.shape[1])
        program_count = min(_count_tasks(x), _MAX_BACKWARD_PROGRAMS)
        states = x.new_empty(program_count, CHUNK, BLOCK, a.shape[1])
        gradients = (dy, dx, ddt, da, db, dc)
        _launch_kernel(
            _scan_backward,
            program_count,
            x,
            a,
            *ctx.saved_tensors,
            *gradients,
            states,
            _count_tasks(x),
        )
        return dx, ddt, da.sum((0, 1)), db.sum(2), dc.sum(2)


def _count_tasks(x: Tensor) -> int:
    return len(x) * triton.cdiv(x.shape[1], CHUNK) * triton.cdiv(x.shape[2], BLOCK)


def _launch_kernel(kernel: Any, program_count: int, x: Tensor, a: Tensor, *arguments: Any) -> None:
    with torch.cuda.device_of(x):
        kernel[(program_count,)](*arguments, x.shape[1], *a.shape, BLOCK, CHUNK, num_warps=1)


def _compute_initial_states(
    inputs: Tensor, dt: Tensor, a: Tensor, projection: Tensor, *, reverse: bool
) -> Tensor:
    """Return the initial state of each chunk, (batch, chunks, channels, state)."""
    chunk_count = triton.cdiv(dt.shape[1], CHUNK)
    updates, dt_sums = (
        dt.new_empty(len(dt), chunk_count, *a.shape),
        dt.new_empty(len(dt), chunk_count, len(a)),
    )
    _launch_kernel(
        _accumulate_chunks,
        _count_tasks(dt),
        dt,
        a,
        inputs,
        dt,
        a,
        projection,
        updates,
        dt_sums,
        reverse,
    )
    initial_states = torch.empty_like(updates)
    program_count = len(dt) * triton.cdiv(len(a), BLOCK)
    _launch_kernel(
        _propagate_states, program_count, dt, a, updates, dt_sums, a, initial_states, reverse
    )
    return initial_states


@triton.jit
def _locate_task(task, token_count, D: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr):
    """Return the chunk index, first token index, token count and channel indices of `task`.

    The chunk and token indices run over the whole batch.
    """
    chunk, chunk_count = task.to(tl.int64) // tl.cdiv(D, BLOCK), tl.cdiv(token_count, CHUNK)
    start = chunk % chunk_count * CHUNK
    d = task % tl.cdiv(D, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    return (
        chunk,
        chunk // chunk_count * token_count + start,
        tl.minimum(token_count - start, CHUNK),
        d,
    )


@triton.jit
def _load_column(tensor, row, d, D: tl.constexpr):
    """Load channels `d` of `row` as a column vector."""
    return tl.load(tensor + row * D + d[:, None], d[:, None] < D, 0.0)


@triton.jit
def _store_column(tensor, row, d, D: tl.constexpr, column):
    tl.store(tensor + row * D + d[:, None], column, d[:, None] < D)


@triton.jit
def _load_state(tensor, row, d, D: tl.constexpr, N: tl.constexpr):
    return tl.load(tensor + (row * D + d[:, None]) * N + tl.arange(0, N), d[:, None] < D, 0.0)


@triton.jit
def _store_state(tensor, row, d, D: tl.constexpr, N: tl.constexpr, state):
    tl.store(tensor + (row * D + d[:, None]) * N + tl.arange(0, N), state, d[:, None] < D)


@triton.jit
def _accumulate_chunks(
    inputs, dt, a, projection, updates, dt_sums, REVERSE: tl.constexpr,
    token_count, D: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    chunk, first, step_count, d = _locate_task(tl.program_id(0), token_count, D, BLOCK, CHUNK)
    rates, n = _load_state(a, 0, d, D, N), tl.arange(0, N)[None, :]
    state, dt_sum = tl.zeros((BLOCK, N), tl.float32), tl.zeros((BLOCK, 1), tl.float32)
    for step in range(step_count):
        t = first + (step_count - 1 - step if REVERSE else step)
        dt_t, update = (
            _load_column(dt, t, d, D),
            _load_column(inputs, t, d, D) * tl.load(projection + t * N + n),
        )
        decay = tl.exp(dt_t * rates)
        state = decay * (state + update) if REVERSE else decay * state + update
        dt_sum += dt_t
    _store_state(updates, chunk, d, D, N, state)
    _store_column(dt_sums, chunk, d, D, dt_sum)


@triton.jit
def _propagate_states(
    updates, dt_sums, a, initial_states, REVERSE: tl.constexpr,
    token_count, D: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    sample, _, _, d = _locate_task(tl.program_id(0), CHUNK, D, BLOCK, CHUNK)
    rates, chunk_count = _load_state(a, 0, d, D, N), tl.cdiv(token_count, CHUNK)
    state = tl.zeros((BLOCK, N), tl.float32)
    for step in range(chunk_count):
        chunk = sample * chunk_count + (chunk_count - 1 - step if REVERSE else step)
        decay, update = (
            tl.exp(_load_column(dt_sums, chunk, d, D) * rates),
            _load_state(updates, chunk, d, D, N),
        )
        _store_state(initial_states, chunk, d, D, N, state)
        state = decay * state + update


@triton.jit
def _scan_forward(
    x, dt, a, b, c, initial_states, y,
    token_count, D: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    chunk, first, step_count, d = _locate_task(tl.program_id(0), token_count, D, BLOCK, CHUNK)
    rates, n = _load_state(a, 0, d, D, N), tl.arange(0, N)[None, :]
    state = _load_state(initial_states, chunk, d, D, N)
    for t in range(first, first + step_count):
        dt_t = _load_column(dt, t, d, D)
        state = tl.exp(dt_t * rates) * state + dt_t * _load_column(x, t, d, D) * tl.load(
            b + t * N + n
        )
        _store_column(y, t, d, D, tl.sum(state * tl.load(c + t * N + n), 1, keep_dims=True))


@triton.jit
def _scan_backward(
    x, dt, a, b, c, initial_states, dy, dx, ddt, da, db, dc, states, task_count,
    token_count, D: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    n, lanes, block_count = tl.arange(0, N)[None, :], tl.arange(0, BLOCK), tl.cdiv(D, BLOCK)
    states += tl.program_id(0) * CHUNK * BLOCK * N
    for task in range(tl.program_id(0), task_count, tl.num_programs(0)):
        chunk, first, step_count, d = _locate_task(
            tl.cast(task, tl.int32), token_count, D, BLOCK, CHUNK
        )
        rates, state = _load_state(a, 0, d, D, N), _load_state(initial_states, chunk, d, D, N)
        for step in range(step_count):
            t = first + step
            dt_t = _load_column(dt, t, d, D)
            state *= tl.exp(dt_t * rates)
            _store_state(states, step, lanes, BLOCK, N, state)
            state += dt_t * _load_column(x, t, d, D) * tl.load(b + t * N + n)
        dstate, drates = _load_state(da, chunk, d, D, N), tl.zeros((BLOCK, N), tl.float32)
        tl.debug_barrier()
        for reverse_step in range(step_count):
            t = first + step_count - 1 - reverse_step
            x_t, dt_t, dy_t = (
                _load_column(x, t, d, D),
                _load_column(dt, t, d, D),
                _load_column(dy, t, d, D),
            )
            b_t, decayed = tl.load(b + t * N + n), _load_state(states, t - first, lanes, BLOCK, N)
            dstate += dy_t * tl.load(c + t * N + n)
            offset = (t * block_count + task % block_count) * N + n
            tl.store(dc + offset, tl.sum(dy_t * (decayed + dt_t * x_t * b_t), 0, keep_dims=True))
            tl.store(db + offset, tl.sum(dstate * (dt_t * x_t), 0, keep_dims=True))
            dinput, dexponent = tl.sum(dstate * b_t, 1, keep_dims=True), dstate * decayed
            _store_column(dx, t, d, D, dinput * dt_t)
            _store_column(ddt, t, d, D, dinput * x_t + tl.sum(dexponent * rates, 1, keep_dims=True))
            drates += dexponent * dt_t
            dstate *= tl.exp(dt_t * rates)
        tl.debug_barrier()
        _store_state(da, chunk, d, D, N, drates)
