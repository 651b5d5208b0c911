"""Buffer allocation and memory layout for the Numba kernels."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt parameters from glibc's malloc.h


def allocate_tensor(*shape: int) -> Tensor:
    """Allocate an uninitialised float32 tensor of `shape`.

    NumPy requests huge pages, which makes allocating 500 MB several times faster than in torch.
    """
    return torch.from_numpy(np.empty(shape, np.float32))


def to_voxel_major(features: Tensor) -> Tensor:
    """Return `features` (batch, channels, i, j, k) as contiguous (batch, i, j, k, channels).

    A channels-last tensor is not copied.
    """
    return features.movedim(1, -1).contiguous()


@contextmanager
def retain_freed_memory(enabled: bool = True) -> Iterator[None]:
    """If `enabled`, retain freed memory for reuse, and release it on exit.

    Otherwise glibc returns each large tensor to the operating system, and the resulting page faults
    take a quarter of a network's run time.
    """
    if not enabled or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # The values that glibc's dynamic thresholds reach in a program with large arrays.
        libc.mallopt(_MMAP_MAX, 2**16)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
