"""Stacks of slices for scrolling, each stored as one image of tiles in neurological orientation."""

import io
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from einops import rearrange
from PIL import Image
from skimage.filters import threshold_otsu

from gambas_app.anatomy.structures import TISSUE_GROUPS
from gambas_app.imaging.volume import Volume, find_bounding_box
from gambas_app.reports.slices import TISSUE_COLORS, compute_display_max

COLUMN_COUNT = 8
_PLANE_AXES = {"sagittal": 0, "coronal": 1, "axial": 2}
_ENHANCED_STRIDE = 2  # voxels between slices
_MARGIN_MM = 12
_MAX_TILE_PIXELS = 256
_NAME_PATTERN = re.compile(r"stack-(\w+)-(\w+)-(\d+)\.\w+")


class Stack(NamedTuple):
    """The figure `name`, which has `slice_count` tiles of `kind`: acquired, enhanced or labels."""

    name: str
    kind: str
    plane: str
    slice_count: int


def list_stacks(figure_names: list[str]) -> list[Stack]:
    """Return the stacks among `figure_names`. A result of release 0.1.0 has none."""
    matches = filter(None, map(_NAME_PATTERN.fullmatch, figure_names))
    return [Stack(match[0], match[1], match[2], int(match[3])) for match in matches]


def render_acquired_stacks(scans: Mapping[str, Volume]) -> dict[str, bytes]:
    """Return every slice of `scans`, which are keyed by plane, cropped to the head, by file name."""
    figures = {}
    for plane, scan in scans.items():
        scan, axis = scan.reorient(), _PLANE_AXES.get(plane, 2)
        head_mask = scan.data >= threshold_otsu(scan.data.ravel())
        box = list(find_bounding_box(head_mask, round(_MARGIN_MM / scan.grid.spacing.min())))
        box[axis] = slice(None)
        slices = _get_slices(_to_bytes(scan.data, head_mask)[tuple(box)], axis)
        spacing = np.delete(scan.grid.spacing, axis)
        extent_mm = spacing * slices.shape[:0:-1]
        size = np.rint(extent_mm / max(spacing.min(), extent_mm.max() / _MAX_TILE_PIXELS))
        tiles = [Image.fromarray(each).resize(size.astype(int).tolist()) for each in slices]
        figures[f"stack-acquired-{plane}-{len(tiles)}.jpg"] = _encode_tiles(np.array(tiles))
    return figures


def render_enhanced_stacks(
    image: Volume, labels: Volume | None, brain_mask: np.ndarray
) -> dict[str, bytes]:
    """Return slices of the 1 mm `image` and its `labels` around `brain_mask` in three planes, by file name."""
    box = find_bounding_box(brain_mask, _MARGIN_MM)
    arrays = {"enhanced": _to_bytes(image.data, brain_mask)}
    if labels is not None:
        color_indices = np.zeros(max(max(TISSUE_GROUPS[name]) for name in TISSUE_COLORS) + 2, "u1")
        for index, name in enumerate(TISSUE_COLORS, 1):
            color_indices[list(TISSUE_GROUPS[name])] = index
        values = labels.resample_to(image.grid, "nearest").data.astype(np.int32)
        arrays["labels"] = color_indices.take(values, mode="clip")
    figures = {}
    for kind, data in arrays.items():
        cropped = image.with_data(data).crop_to(box).reorient().data
        for plane, axis in _PLANE_AXES.items():
            tiles, is_labels = _get_slices(cropped, axis)[::_ENHANCED_STRIDE], kind == "labels"
            name = f"stack-{kind}-{plane}-{len(tiles)}.{'png' if is_labels else 'jpg'}"
            figures[name] = _encode_tiles(tiles, is_labels)
    return figures


def _to_bytes(data: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.rint(255 * (data / compute_display_max(data[mask])).clip(0, 1)).astype(np.uint8)


def _get_slices(data: np.ndarray, axis: int) -> np.ndarray:
    """Return (slice, row, column) of the RAS array `data`, with superior or anterior at the top."""
    return np.moveaxis(data, axis, 0).swapaxes(1, 2)[:, ::-1]


def _encode_tiles(tiles: np.ndarray, is_labels: bool = False) -> bytes:
    padded = np.pad(tiles, ((0, -len(tiles) % COLUMN_COUNT), (0, 0), (0, 0)))
    image = Image.fromarray(rearrange(padded, "(r c) y x -> (r y) (c x)", c=COLUMN_COUNT))
    buffer = io.BytesIO()
    if is_labels:
        image.putpalette(np.ravel([(0, 0, 0), *TISSUE_COLORS.values()]).tolist())
        image.save(buffer, "PNG", transparency=0)
    else:
        image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
