"""Detection of files whose content DataLad (git-annex) has not retrieved."""

from contextlib import suppress
from pathlib import Path

from gambas_app.errors import DataError

_POINTER_PREFIX = b"/annex/objects/"  # the content of an unlocked file that is not retrieved


def check_retrieved(path: Path) -> None:
    """Raise `DataError` if `path` is a broken symbolic link or a git-annex pointer file."""
    if path.is_symlink() and not path.exists():
        raise DataError(
            f"{path}: is a broken symbolic link. In a DataLad dataset, run `datalad get` on it."
        )
    with suppress(OSError), path.open("rb") as file:  # the file's reader reports other errors
        if file.read(len(_POINTER_PREFIX)) == _POINTER_PREFIX:
            raise DataError(f"{path}: is a git-annex pointer file. Run `datalad get` on it.")
