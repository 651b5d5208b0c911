"""Detect a truncated derivative without reading it whole."""

import json
import math
import os
from pathlib import Path

import nibabel

from gambas_app.errors import DataError
from gambas_app.imaging.loading import open_image

_END_MARKERS = {".jpg": b"\xff\xd9", ".txt": b"FixedParameters: 0 0 0\n"}


def is_complete_file(path: Path, expected_size: int | None = None) -> bool:
    """Return whether `path` has `expected_size` bytes or, without one, ends as its format must."""
    try:
        if expected_size is not None:
            return path.stat().st_size == expected_size
        if path.suffix == ".json":
            return json.loads(path.read_bytes()) is not None
        marker = _END_MARKERS.get(path.suffix) or _compute_gzip_trailer(path)
        with path.open("rb") as file:
            file.seek(-len(marker), os.SEEK_END)
            return file.read() == marker
    except (OSError, ValueError, DataError):
        return False


def _compute_gzip_trailer(path: Path) -> bytes:
    """A gzip file ends with its uncompressed size, which the NIfTI header also gives."""
    image = open_image(path)
    assert isinstance(image.dataobj, nibabel.arrayproxy.ArrayProxy)
    size = image.dataobj.offset + image.dataobj.dtype.itemsize * math.prod(image.shape)
    return (size % 2**32).to_bytes(4, "little")
