"""The bundled whole-head atlas: adult-sized, axis-aligned and symmetric about x = 0."""

from functools import cache
from pathlib import Path

import numpy as np

from gambas_app.anatomy.head import TissueMap
from gambas_app.anatomy.tissues import Tissue, make_tissue_indicator
from gambas_app.assets.files import ATLAS
from gambas_app.files import write_atomically
from gambas_app.imaging.separable import apply_axis_matrices, make_interpolation_matrix
from gambas_app.imaging.volume import Volume

FORMAT_VERSION = 1
_TISSUES_PER_VOXEL = 5


def save_atlas(probabilities: Volume, path: Path) -> None:
    """Write `probabilities` (i, j, k, tissue) to `path`.

    The grid must be symmetric about x = 0, because only one half is stored.
    """
    half = probabilities.data[: probabilities.grid.shape[0] // 2]
    tissues = np.argsort(-half, axis=-1)[..., :_TISSUES_PER_VOXEL]
    percent = np.rint(100 * np.take_along_axis(half, tissues, -1)).astype(np.uint8)
    with write_atomically(path) as temporary_path:
        np.savez_compressed(
            temporary_path,
            format_version=FORMAT_VERSION,
            tissues=(tissues * (percent > 0)).astype(np.uint8),
            percent=percent,
            affine=probabilities.affine,
        )


@cache
def load_atlas() -> TissueMap:
    """Load the bundled probabilistic atlas, mirroring its stored half."""
    with np.load(ATLAS) as file:
        tissues, percent = (
            np.concatenate([half, half[::-1]]) for half in (file["tissues"], file["percent"])
        )
        probabilities = percent / np.einsum("ijkt->ijk", percent, dtype=np.float32)[..., None]
        return TissueMap(Volume(tissues, file["affine"]), probabilities)


@cache
def load_atlas_label_map() -> TissueMap:
    """Return the atlas's most probable tissues at 1 mm, to simulate without a real label map."""
    atlas = load_atlas()
    atlas_grid = atlas.tissues.grid
    grid = atlas_grid.with_spacing(1.0)
    upsampling_matrices = [
        make_interpolation_matrix(np.arange(new_size) / spacing, old_size)
        for new_size, old_size, spacing in zip(
            grid.shape, atlas_grid.shape, atlas_grid.spacing, strict=True
        )
    ]
    labels, max_probability = np.zeros(grid.shape, np.uint8), np.zeros(grid.shape, np.float32)
    for tissue in Tissue:
        probability = apply_axis_matrices(
            atlas.map_tissue_values(make_tissue_indicator([tissue])).data, upsampling_matrices
        )
        labels[probability > max_probability] = tissue
        np.maximum(max_probability, probability, out=max_probability)
    return TissueMap(Volume(labels, grid.affine))
