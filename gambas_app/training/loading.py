"""The DataLoaders of a training run: one of simulated blocks, which feeds one of batches.

A block takes seconds to simulate and feeds many patches, so workers simulate blocks and the training
process crops them. Workers return NumPy arrays, which travel through pipes: tensors would travel
through /dev/shm, which is only 64 MB in a default container.
"""

import copy
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from gambas_app.anatomy.head import TissueMap
from gambas_app.errors import GambasError
from gambas_app.processes import exit_with_parent
from gambas_app.training.datasets import BlockDataset, BlockSimulator, PatchDataset

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_PREFETCH_FACTOR = 3  # per worker, because some blocks take much longer than others
_MAX_PAIR_WORKERS = 2


@contextmanager
def open_batch_loader(
    dataset: PatchDataset, steps: range, device: torch.device, worker_count: int = 1
) -> Iterator[Iterator[Tensor]]:
    """Provide the float32 batch (batch, channel, n, n, n) of each of `steps`, on `device`.

    At most `worker_count` processes run until the context exits. Their number changes no batch.
    """
    batch_size, is_cuda = dataset.recipe.schedule.batch, device.type == "cuda"
    indices = range(steps.start * batch_size, steps.stop * batch_size)
    worker_count = min(worker_count, os.process_cpu_count() or 1)
    with ExitStack() as stack:
        # DataLoader pins memory in the context of the current device.
        stack.enter_context(torch.cuda.device(device if is_cuda else -1))
        if not indices:
            worker_count = 0
        elif isinstance(dataset.blocks, BlockDataset):
            blocks = stack.enter_context(
                _open_loader(
                    stack.enter_context(_share_simulator(dataset.blocks, worker_count)),
                    worker_count,
                    sampler=dataset.iterate_block_indices(indices),
                    batch_size=None,
                    collate_fn=np.asarray,
                    pin_memory=is_cuda,  # arrays are not pinned, but a background thread receives them
                )
            )
            indexed_blocks = zip(dataset.iterate_block_indices(indices), blocks, strict=True)
            dataset = copy.copy(dataset)
            dataset.blocks = _BlockCache(indexed_blocks, dataset.recipe.simulation.live_blocks)
            worker_count = 0
        else:
            # Reading a patch is a negligible part of a step on a CPU, but not on a GPU.
            worker_count = min(worker_count, _MAX_PAIR_WORKERS) if is_cuda else 0
        batches = stack.enter_context(
            _open_loader(
                dataset,
                worker_count,
                sampler=indices,
                batch_size=batch_size,
                collate_fn=_collate_patches,
                pin_memory=is_cuda,
            )
        )
        yield (torch.as_tensor(batch).to(device, non_blocking=is_cuda) for batch in batches)


class _PinnableArray(np.ndarray):
    def pin_memory(self) -> Tensor:
        """Copy the array to a page-locked tensor. DataLoader calls this if `pin_memory` is set."""
        return torch.from_numpy(self).pin_memory()


def _collate_patches(patches: Sequence[np.ndarray]) -> _PinnableArray:
    batch = np.empty((len(patches), *patches[0].shape), np.float32)
    return np.stack(patches, out=batch).view(_PinnableArray)


class _BlockCache(Dataset[np.ndarray]):
    """The last `window_size` of `indexed_blocks`, which must arrive in order of first use."""

    def __init__(self, indexed_blocks: Iterator[tuple[int, np.ndarray]], window_size: int) -> None:
        self._indexed_blocks, self._window_size = indexed_blocks, window_size
        self._blocks: dict[int, np.ndarray] = {}

    def __getitem__(self, index: int) -> np.ndarray:
        if index not in self._blocks:
            min_index = index - self._window_size + 1
            self._blocks = {key: block for key, block in self._blocks.items() if key >= min_index}
            self._blocks.update([next(self._indexed_blocks)])
        return self._blocks[index]


@dataclass
class _MappedSimulator:
    """A simulator that is pickled as `path`, and memory-mapped from that file on first use."""

    path: Path

    @cached_property
    def simulator(self) -> BlockSimulator:
        return joblib.load(self.path, mmap_mode="r")

    @property
    def sources(self) -> Sequence[object]:
        return self.simulator.sources

    def simulate_block(self, rng: np.random.Generator) -> np.ndarray:
        return self.simulator.simulate_block(rng)


@contextmanager
def _share_simulator(blocks: BlockDataset, thread_count: int) -> Iterator[BlockDataset]:
    """Provide a copy of `blocks` for workers. Every process maps the sources from one file."""
    tissue_maps = {source for source in blocks.simulator.sources if isinstance(source, TissueMap)}
    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(TissueMap.precompute_properties, tissue_maps))
    tissue_maps.clear()
    with tempfile.TemporaryDirectory(
        prefix="gambas-heads-", ignore_cleanup_errors=True
    ) as directory:
        path = Path(directory, "simulator")
        joblib.dump(blocks.simulator, path)
        blocks.simulator = _MappedSimulator(path).simulator  # releases this process's own copy
        yield replace(blocks, simulator=_MappedSimulator(path))


@contextmanager
def _open_loader(
    dataset: Dataset[np.ndarray], worker_count: int, **options: Any
) -> Iterator[Iterator[Any]]:
    """Provide an iterator over `DataLoader(dataset, **options)`, and stop its workers on exit."""
    options["generator"] = torch.Generator()  # DataLoader would otherwise draw from the global one
    if not worker_count:
        yield iter(DataLoader(dataset, **options))
        return
    loader = DataLoader(
        dataset,
        num_workers=worker_count,
        prefetch_factor=_PREFETCH_FACTOR,
        # Not forkserver: SIGTERM ends the server, and DataLoader then considers its workers dead.
        multiprocessing_context="spawn",
        worker_init_fn=_initialize_worker,
        **options,
    )
    with _block_stop_signals():
        iterator: Any = iter(loader)
    try:
        yield iterator
    except RuntimeError as error:
        # DataLoader's SIGCHLD handler raises this wherever the main thread is.
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise GambasError(
            f"One of {worker_count} data loading workers was killed, usually for lack of memory: "
            f"{str(error).strip()} Lower --nprocs. The same command resumes."
        ) from error
    finally:
        # DataLoader has no public way to stop its workers. If a traceback kept the iterator alive,
        # the interpreter would wait for ever at exit, because the workers ignore SIGTERM.
        iterator._shutdown_workers()


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Block `STOP_SIGNALS` in this thread. Processes started meanwhile inherit the mask.

    A scheduler signals every process, but the training loop must save before any worker exits.
    The mask covers a worker's imports and DataLoader's own SIGTERM handler, both of which precede
    `_initialize_worker`.
    """
    resource_tracker.ensure_running()  # starting it later would unblock both signals
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(_worker_id: int) -> None:
    exit_with_parent()
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    threadpool_limits(1)
