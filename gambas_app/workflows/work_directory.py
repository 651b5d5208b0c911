"""A run's own directory for Nipype's files, which leaves nothing behind."""

import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gambas_app.errors import WriteError
from gambas_app.files import hash_values


@contextmanager
def create_work_directory(parent: Path | None) -> Iterator[Path]:
    """Yield a new directory in `parent`, or in the temporary directory, and delete it afterwards.

    The run holds a lock beside it. One whose lock is free belongs to a killed run, and is deleted
    too, but only by the same host: some network file systems keep locks local to a host.
    """
    prefix = f"gambas-bids-{hash_values(socket.gethostname())[:6]}-"
    try:
        root = (parent or Path(tempfile.gettempdir())).absolute()
        root.mkdir(parents=True, exist_ok=True)
        directory = root / f"{prefix}{uuid.uuid4().hex[:8]}"
        lock = FileLock(directory.with_suffix(".lock"))
        lock.acquire()
        directory.mkdir(mode=0o700)
    except OSError as error:
        raise WriteError(
            f"{parent or 'The temporary directory'}: cannot be written ({error.strerror}). "
            "Give another --work-dir."
        ) from error
    try:
        for other in set(root.glob(f"{prefix}????????")) - {directory}:
            with suppress(Timeout, OSError), FileLock(other.with_suffix(".lock"), blocking=False):
                _remove_directory(other)
        yield directory
    finally:
        _remove_directory(directory)
        lock.release()


def _remove_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        directory.with_suffix(".lock").unlink()
