"""Share a machine's GPUs between worker processes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

from filelock import FileLock, Timeout

_POLL_SECONDS = 0.05


@contextmanager
def reserve_device(devices: Sequence[str], lock_directory: str | Path | None) -> Iterator[str]:
    """Yield the first free one of `devices`. Lock files in `lock_directory` keep it exclusive."""
    if not lock_directory or list(devices) == ["cpu"]:
        yield devices[0]
        return
    import torch

    for index in cycle(range(len(devices))):
        lock = FileLock(Path(lock_directory, f"device-{index}.lock"))
        with suppress(Timeout):
            lock.acquire(timeout=_POLL_SECONDS)
            break
    try:
        yield devices[index]
    finally:
        torch.cuda.empty_cache()
        lock.release()
