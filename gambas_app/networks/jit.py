"""Compilation options, thread configuration and helpers shared by the Numba kernels."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numba
import numpy as np
import torch

from gambas_app.imaging.jit import compile_cached

# Excludes "nnan" and "ninf": NaN must propagate to the loss so that training stops.
FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}

f32 = np.float32
inline = numba.njit(inline="always", fastmath=FAST_MATH)


def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function` so that its `prange` loops use torch's thread count.

    The returned wrapper passes tensor arguments as NumPy views.
    """
    compiled = compile_cached(function, parallel=True, fastmath=FAST_MATH, error_model="numpy")

    @wraps(function)
    def launch_kernel(*arguments: Any) -> None:
        thread_count = torch.get_num_threads()
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        # Starting Numba's pool resets the OpenMP thread count that it shares with torch.
        torch.set_num_threads(thread_count)
        compiled(
            *(
                argument.detach().numpy() if isinstance(argument, torch.Tensor) else argument
                for argument in arguments
            )
        )

    return launch_kernel


@inline
def compute_nonpositive_exp(exponent: f32) -> f32:
    """Approximate exp(`exponent`) to 2e-7 for `exponent` <= 0.

    Unlike the library's exp(), this is vectorised by the compiler.
    """
    power = max(exponent * f32(1.44269504), f32(-60))
    integer_power = np.floor(power + f32(0.5))
    r = (power - integer_power) * f32(0.69314718)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * np.int32((np.int32(integer_power) + 127) << 23).view(f32)
