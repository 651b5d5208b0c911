"""The hashes of a study's images, so that `group` reads only those that may have changed."""

import time
from contextlib import suppress
from pathlib import Path

from gambas_app.errors import DataError
from gambas_app.files import hash_file, read_json, write_json

# A file could change again within one tick of a coarse file system's clock.
_MIN_AGE_SECONDS = 60


class HashCache:
    """SHA-256 by path, size and the times of modification and change, in `output_directory`."""

    def __init__(self, output_directory: Path) -> None:
        self.path = output_directory / "records" / "hashes.json"
        self._stored, self.used = {}, dict[str, str]()
        with suppress(DataError):
            self._stored = read_json(self.path)

    def hash_file(self, path: Path) -> str:
        """Return the SHA-256 of the file at `path`, or raise `DataError`."""
        try:
            stat = path.stat()
        except OSError:
            return hash_file(path)
        key = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {path}"
        digest = self._stored.get(key) or hash_file(path)
        if time.time() - max(stat.st_mtime, stat.st_ctime) > _MIN_AGE_SECONDS:
            self.used[key] = digest
        return digest

    def save(self, entries: dict[str, str]) -> None:
        """Store `entries`, the `used` of one or more caches, if any of them is new."""
        if not entries.keys() <= self._stored.keys():
            write_json(self.path, entries)
