"""Data-parallel training under `torchrun`: this process's rank, device and process group."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, Self

import torch
from torch import distributed

from gambas_app.networks.device import resolve_device

_COLLECTIVE_TIMEOUT = timedelta(hours=6)  # the other ranks wait while rank 0 validates


class DistributedContext(NamedTuple):
    """This process's rank and the number of processes, over all nodes and on this node."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int

    @classmethod
    def from_environment(cls) -> Self:
        """Read the variables that `torchrun` sets. Without them, there is a single process."""
        defaults = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        return cls(*(int(os.environ.get(name, default)) for name, default in defaults.items()))

    def select_device(self, name: str) -> torch.device:
        """Resolve the device `name`. With several ranks, CUDA means GPU number `local_rank`."""
        device = resolve_device(name)
        if device.type == "cuda" and self.world_size > 1:
            return resolve_device(f"cuda:{self.local_rank}")
        return device


@contextmanager
def join_process_group(context: DistributedContext, device: torch.device) -> Iterator[None]:
    """Initialise the process group for `device`, unless `context` has a single process."""
    if context.world_size == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # The strides differ only along axes of size 1, in 1x1x1 kernels, which costs nothing.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield
    finally:
        distributed.destroy_process_group()
