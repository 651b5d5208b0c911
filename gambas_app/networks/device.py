"""Selection of the compute device, precision and memory layout."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gambas_app.errors import UsageError

logger = logging.getLogger(__name__)


def resolve_device(name: str = "auto") -> torch.device:
    """Return the device called `name`, or raise `UsageError` if it is unavailable.

    "auto" selects CUDA if available, else the CPU. MPS must be requested explicitly.
    """
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UsageError(
            f"--device {name}: invalid name. Use auto, cpu, cuda, cuda:N or mps."
        ) from error
    device_counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}
    device_count = device_counts.get(device.type, 0)
    if (device.index or 0) >= device_count:
        raise UsageError(
            f"--device {name}: not available; PyTorch detects {device_count} {device.type} devices. "
            "Use --device cpu."
        )
    return device


def get_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit floating-point type that `device` supports natively, or None."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float16
    capabilities = torch.cpu.get_capabilities()
    is_native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if device.type == "cpu" and is_native else None


def has_tensor_cores(device: torch.device) -> bool:
    """Return whether `device` is a CUDA device of compute capability 7.0 or higher."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)


def to_channels_last(network: nn.Module) -> nn.Module:
    """Convert `network` in place to channels-last, the fastest layout for convolutions."""
    layout = torch.channels_last_3d
    for module in network.modules():
        # A single-channel input does not propagate the layout, and mixed layouts slow all
        # subsequent layers.
        if isinstance(module, nn.Conv3d) and module.in_channels == 1:
            module.register_forward_hook(
                lambda _, __, output: output.contiguous(memory_format=layout)
            )
    return network.to(memory_format=layout)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Stop cuDNN from rounding float32 to TF32, which makes results device-dependent."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def run_with_cpu_fallback(
    network: nn.Module,
    image: Tensor,
    device: torch.device,
    run_inference: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, torch.device]:
    """Run `network` on `image` on `device`, or on the CPU if `device` runs out of memory.

    Return the output, on the CPU, and the device used. `run_inference` replaces the single call of
    `network` when inference needs several.
    """
    run_inference = run_inference or network
    if device.type != "cpu":
        try:
            network.to(device)
            return run_inference(image.to(device)).cpu(), device
        except torch.OutOfMemoryError:
            logger.warning("%s is out of memory. Running the same model on the CPU.", device)
    network.cpu()
    return run_inference(image), torch.device("cpu")
