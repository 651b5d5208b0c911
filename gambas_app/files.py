"""Atomic writes, file locks and content hashes."""

import glob
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from gambas_app.errors import DataError, WriteError

PARTIAL_PREFIX = ".partial-"
_HASH_CHUNK_BYTES = 2**23  # large, since a thread must regain the GIL after each


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the same extension, and rename it to `path` if the block succeeds."""
    partial_path = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial_path
        sync_file(partial_path)
        partial_path.replace(path)
    except OSError as error:
        raise _make_write_error(path, error) from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


def sync_file(path: Path) -> None:
    """Flush `path` to disk. A network file system may report a full disk only here."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def remove_partial_files(path: Path) -> None:
    """Delete what killed writers of `path` left. The caller holds the lock that guards `path`."""
    for partial_path in path.parent.glob(f"{PARTIAL_PREFIX}????????-{glob.escape(path.name)}"):
        partial_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", newline="\n")


def update_text(path: Path, text: str) -> None:
    """Write `text` unless `path` holds it already. The caller holds the lock that guards `path`."""
    remove_partial_files(path)
    if not path.exists() or path.read_bytes() != text.encode():
        write_text(path, text)


def format_json(content: Any) -> str:
    """Return `content` as the text of a JSON file."""
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, as JSON."""
    write_text(path, format_json(content))


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or raise `DataError`."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise _make_read_error(path, error) from error
    except ValueError as error:
        raise DataError(f"{path}: is not valid JSON ({error}). Correct the file.") from error
    if not isinstance(content, dict):
        raise DataError(f"{path}: holds no JSON object. Write its fields between {{ and }}.")
    return content


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, or raise `DataError`."""
    digest = hashlib.sha256()
    try:
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_HASH_CHUNK_BYTES):
                digest.update(chunk)
    except OSError as error:
        raise _make_read_error(path, error) from error
    return digest.hexdigest()


def hash_values(*values: Any) -> str:
    """Return the SHA-256 of `values` serialised as JSON. Stored cache keys depend on it."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock named after `path`. The system releases it if its holder dies."""
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise _make_write_error(path, error) from error
    try:
        yield
    finally:
        lock.release()


def check_writable(directory: Path) -> None:
    """Create `directory`, and raise `WriteError` if no file can be created in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise _make_write_error(directory, error) from error


def _make_write_error(path: Path, error: OSError) -> WriteError:
    """Return the user's message for `error`, which was raised while writing `path`."""
    return WriteError(
        f"{path}: cannot be written ({error.strerror or error}). "
        "Check the directory's permissions and free space, then run the same command again."
    )


def _make_read_error(path: Path, error: OSError) -> DataError:
    return DataError(f"{path}: cannot be read ({error.strerror}). Restore the file.")
