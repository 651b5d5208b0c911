"""The files of an export, in directories and in zip archives, which may be nested."""

import io
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import mkdtemp
from zipfile import BadZipFile, ZipFile

from gambas_app.errors import DataError

_MAX_ARCHIVE_DEPTH = 4
_TAR_EXTENSIONS = (".tar", ".tar.gz", ".tgz", ".7z", ".rar")
# zipfile raises RuntimeError for a password or an unsupported compression method.
_READ_ERRORS = (OSError, EOFError, BadZipFile, zlib.error, RuntimeError)


@dataclass(frozen=True)
class SourceFile:
    """The file at `path`, in which an archive counts as a directory."""

    path: Path
    archive: Path | None = None  # the zip file on disk that holds it as `member`
    member: str = ""

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Yield the file's binary stream. An I/O error in the block raises `DataError`."""
        try:
            if self.archive is None:
                with self.path.open("rb") as stream:
                    yield stream
            else:
                with _open_archive(self.archive).open(self.member) as member:
                    yield io.BufferedReader(member)  # type: ignore[arg-type]
        except _READ_ERRORS as error:
            raise _make_read_error(self.path, error) from error

    def copy_to(self, destination: Path) -> Path:
        """Copy the file to `destination`, and return that path."""
        with self.open() as stream, destination.open("wb") as output:
            shutil.copyfileobj(stream, output)
        return destination


def list_files(
    source: Path, excluded_directory: Path, work_directory: Path, errors: list[str]
) -> dict[Path, SourceFile]:
    """Return the files of `source`, except hidden ones and those in `excluded_directory`.

    Nested archives are copied into `work_directory`. Each unreadable path adds to `errors`.
    """
    _open_archive.cache_clear()
    paths = [source] if source.is_file() else _walk_directory(source, excluded_directory, errors)
    pending = [(SourceFile(path), 0) for path in paths]
    files = {}
    while pending:
        file, depth = pending.pop()
        name = file.path.name.lower()
        if name.startswith("."):
            continue
        if name.endswith(_TAR_EXTENSIONS) or depth > _MAX_ARCHIVE_DEPTH:
            errors.append(f"{file.path}: is in an unsupported archive format. Unpack it first.")
        elif name.endswith(".zip"):
            try:
                pending += [(each, depth + 1) for each in _list_members(file, work_directory)]
            except DataError as error:
                errors.append(str(error))
        else:
            files[file.path] = file
    return dict(sorted(files.items(), key=lambda item: str(item[0])))


def _walk_directory(root: Path, excluded_directory: Path, errors: list[str]) -> Iterator[Path]:
    visited = {excluded_directory.resolve()}
    for directory, subdirectories, names in os.walk(
        root,
        onerror=lambda error: errors.append(str(_make_read_error(error.filename, error))),
        followlinks=True,
    ):
        if (resolved := Path(directory).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (Path(directory, name) for name in names)


def _list_members(file: SourceFile, work_directory: Path) -> list[SourceFile]:
    archive = file.path
    if file.archive:
        archive = file.copy_to(Path(mkdtemp(dir=work_directory), "nested.zip"))
    try:
        names = _open_archive(archive).namelist()
    except _READ_ERRORS as error:
        raise _make_read_error(file.path, error) from error
    return [
        SourceFile(file.path / name.replace("\\", "/").lstrip("/"), archive, name)
        for name in names
        if not name.endswith("/")
    ]


@lru_cache(maxsize=8)  # an export may have more archives than the limit on open files
def _open_archive(path: Path) -> ZipFile:
    return ZipFile(path)


def _make_read_error(path: Path, error: Exception) -> DataError:
    return DataError(
        f"{path}: cannot be read or copied ({error}). Check its permissions and the free space in "
        "TMPDIR, or export it again, without a password."
    )
