"""Compilation of Numba kernels, with an on-disk cache where one can be written."""

from collections.abc import Callable
from typing import Any

import numba


def compile_cached(function: Callable[..., None], **options: Any) -> Callable[..., None]:
    """Compile `function` with the `options` of `numba.njit`."""
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no writable cache directory: installation and home are read-only
        return numba.njit(**options)(function)
