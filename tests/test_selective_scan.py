"""Every selective scan implementation against the explicit recurrence."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from gambas_app.networks import selective_scan_cuda
from gambas_app.networks.selective_scan import (
    apply_portable_causal_conv,
    run_portable_scan,
    run_selective_scan,
)


def compute_recurrence(x, dt, a, b, c):
    state, outputs = 0, []
    for t in range(x.shape[1]):
        state = torch.exp(dt[:, t, :, None] * a) * state + (dt * x)[:, t, :, None] * b[:, t, None]
        outputs.append((state * c[:, t, None]).sum(-1))
    return torch.stack(outputs, 1)


def make_scan_inputs(token_count, channel_count, dtype=torch.float32):
    torch.manual_seed(token_count)
    x, b, c = (torch.randn(2, token_count, n) for n in (channel_count, 16, 16))
    values = x, torch.rand_like(x) ** 4 * 6, -16 * torch.rand(channel_count, 16) ** 3, b, c
    return [value.to(dtype).requires_grad_() for value in values]


@pytest.mark.parametrize(("token_count", "channel_count"), [(1, 3), (32, 128), (77, 150)])
@pytest.mark.parametrize(
    ("scan", "device"),
    [
        (run_portable_scan, "cpu"),
        (run_selective_scan, "cpu"),
        pytest.param(run_selective_scan, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_scan_matches_recurrence_outputs_and_gradients(scan, device, token_count, channel_count):
    assert_scan_matches_recurrence(scan, device, token_count, channel_count)


def assert_scan_matches_recurrence(scan, device, token_count, channel_count):
    scan_inputs, output_gradient = (
        make_scan_inputs(token_count, channel_count),
        torch.randn(2, token_count, channel_count),
    )
    outputs = (
        scan(*(value.to(device) for value in scan_inputs)).cpu(),
        compute_recurrence(*(value.double() for value in scan_inputs)).float(),
    )
    actual, expected = ([y, *torch.autograd.grad(y, scan_inputs, output_gradient)] for y in outputs)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            actual_tensor,
            expected_tensor,
            rtol=0,
            atol=2e-5 * max(expected_tensor.abs().max().item(), 1),
        )


def test_portable_scan_gradients_match_finite_differences():
    assert torch.autograd.gradcheck(run_portable_scan, make_scan_inputs(5, 2, torch.float64))


@pytest.mark.parametrize("failure_mode", [None, "incorrect", "crash"])
def test_cuda_kernel_selection_rejects_failing_kernels(monkeypatch, failure_mode):
    """The mocks use the tensor layouts that mamba-ssm and causal-conv1d document."""

    def selective_scan_fn(u, delta, a, b, c):
        if failure_mode == "crash":
            raise ImportError("undefined symbol")
        return compute_recurrence(u.mT, delta.mT, a, b.mT, c.mT).mT + (failure_mode == "incorrect")

    def causal_conv1d_fn(x, weight, bias, activation):
        return F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], bias, groups=len(weight)))

    module = types.SimpleNamespace(
        selective_scan_fn=selective_scan_fn, causal_conv1d_fn=causal_conv1d_fn
    )
    for name in ("causal_conv1d", "mamba_ssm.ops.selective_scan_interface"):
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(selective_scan_cuda, "find_spec", lambda package: package != "triton")
    cpu = torch.device("cpu")
    assert (
        selective_scan_cuda.select_cuda_scan.__wrapped__(run_portable_scan, cpu) is None
    ) == bool(failure_mode)
    assert selective_scan_cuda.select_cuda_causal_conv.__wrapped__(apply_portable_causal_conv, cpu)


def test_triton_scan_matches_recurrence_in_interpreter():
    pytest.importorskip("triton")
    # Triton reads TRITON_INTERPRET on import, so this test needs a separate process.
    program = (
        "from test_selective_scan import assert_scan_matches_recurrence;"
        "from gambas_app.networks import selective_scan_triton as kernel;"
        "kernel._MAX_BACKWARD_PROGRAMS = 3;"
        "assert_scan_matches_recurrence(kernel.TritonScan.apply, 'cpu', 70, 40)"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(
        [sys.executable, "-c", program], env=environment, cwd=Path(__file__).parent, check=True
    )


@pytest.mark.gpu
def test_cuda_scan_kernel_is_selected_and_matches_recurrence(monkeypatch):
    pytest.importorskip("triton")
    assert selective_scan_cuda.select_cuda_scan(run_portable_scan, torch.device("cuda"))
    # With only 7 programs, each processes several tasks.
    monkeypatch.setattr("gambas_app.networks.selective_scan_triton._MAX_BACKWARD_PROGRAMS", 7)
    assert_scan_matches_recurrence(run_selective_scan, "cuda", 700, 96)
