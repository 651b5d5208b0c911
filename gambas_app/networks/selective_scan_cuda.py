"""Optional CUDA kernels for the selective scan and causal convolution, validated before use."""

import logging
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Kernel = Callable[..., Tensor]


@cache
def select_cuda_scan(reference: Kernel, device: torch.device) -> Kernel | None:
    """Return the first scan kernel that matches `reference` on `device`, or None."""
    shapes = [(2, 40, 8), (2, 40, 8), (8, 16), (2, 40, 16), (2, 40, 16)]
    x, dt, a, b, c = _draw_test_inputs(shapes, device)
    kernels: dict[str, Kernel] = {"mamba_ssm": _run_mamba_ssm_scan, "triton": _run_triton_scan}
    return _select_valid_kernel(kernels, reference, x, dt, -a, b, c)


@cache
def select_cuda_causal_conv(reference: Kernel, device: torch.device) -> Kernel | None:
    """Return the causal-conv1d kernel if it matches `reference` on `device`, or None."""
    inputs = _draw_test_inputs([(2, 24, 8), (8, 1, 4), (8,)], device)
    return _select_valid_kernel({"causal_conv1d": _run_causal_conv1d}, reference, *inputs)


def _draw_test_inputs(shapes: list[tuple[int, ...]], device: torch.device) -> list[Tensor]:
    rng = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=rng).to(device) for shape in shapes]


def _select_valid_kernel(
    kernels: dict[str, Kernel], reference: Kernel, *inputs: Tensor
) -> Kernel | None:
    """Return the first of `kernels` that matches `reference` on `inputs`, or None.

    Each key of `kernels` is the package that its kernel requires.
    """
    for package, kernel in kernels.items():
        if not find_spec(package):
            continue
        try:
            with torch.autocast(inputs[0].device.type, enabled=False):
                torch.testing.assert_close(
                    kernel(*inputs), reference(*inputs), atol=1e-2, rtol=1e-2
                )
        except Exception as error:  # an incompatible torch or GPU, or a missing C compiler
            logger.warning("The %s kernel failed validation (%s) and is disabled.", package, error)
        else:
            return kernel
    return None


def _run_triton_scan(*inputs: Tensor) -> Tensor:
    from gambas_app.networks.selective_scan_triton import TritonScan

    return TritonScan.apply(*inputs)


def _run_mamba_ssm_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    x, dt, b, c = (tensor.mT.contiguous() for tensor in (x, dt, b, c))
    return selective_scan_fn(x, dt, a, b, c).mT


def _run_causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from causal_conv1d import causal_conv1d_fn

    return causal_conv1d_fn(x.mT.contiguous(), weight.squeeze(1), bias, activation="silu").mT
