"""Safe, strict loading of weights: every name and shape must match the network."""

import hashlib
import io
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gambas_app.errors import DataError


class SkipInitialization(TorchFunctionMode):
    """A context in which new layers keep uninitialised weights, for `assign_weights` to replace.

    The "meta" device would do the same, but its first use imports SymPy, which takes a second.
    """

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        return (
            kwargs["tensor"]
            if getattr(func, "__module__", "") == nn.init.__name__
            else func(*args, **kwargs)
        )


def read_state_dict(path: Path, trusted_checksums: Collection[str] = ()) -> dict[str, Tensor]:
    """Read the tensors of the PyTorch file at `path` without executing any unknown code in it.

    PyTorch's safe loader refuses files from before version 1.6. Such a file is read only if its
    checksum, as "sha256:<digest>", is one of `trusted_checksums`.
    """
    try:
        content = path.read_bytes()
        is_trusted = (
            bool(trusted_checksums)
            and f"sha256:{hashlib.sha256(content).hexdigest()}" in trusted_checksums
        )
        weights = torch.load(io.BytesIO(content), map_location="cpu", weights_only=not is_trusted)
    except Exception as error:  # a corrupt pickle can raise almost any exception
        raise DataError(
            f"{path}: is cut short, or contains objects other than tensors. Download or copy it "
            "again. If PyTorch older than 1.6 wrote it, save it again with a current one."
        ) from error
    if not isinstance(weights, dict) or not all(isinstance(t, Tensor) for t in weights.values()):
        raise DataError(
            f"{path}: is not a mapping of names to tensors. Save only the network's state_dict."
        )
    return weights


def assign_weights(network: nn.Module, weights: Mapping[str, Tensor], source: Path) -> None:
    """Load `weights` into `network`, or raise a `DataError` that names the file `source`.

    Missing or unexpected keys, shape mismatches and non-finite values are errors.
    """
    expected = network.state_dict()
    errors = [f"lacks {name}" for name in expected if name not in weights]
    for name, tensor in weights.items():
        if name not in expected:
            errors.append(f"has an unexpected key {name}")
        elif tensor.shape != expected[name].shape:
            errors.append(
                f"has {name} with shape {tuple(tensor.shape)}, expected {tuple(expected[name].shape)}"
            )
        elif not tensor.float().sum().isfinite():
            errors.append(f"has NaN or infinite values in {name}")
    if errors:
        suffix = f", and {len(errors) - 1} more errors" if len(errors) > 1 else ""
        raise DataError(f"{source}: {errors[0]}{suffix}. Use weights for this architecture.")
    converted = {name: tensor.to(expected[name].dtype) for name, tensor in weights.items()}
    network.load_state_dict(converted, assign=True)
