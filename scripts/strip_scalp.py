"""Skull-strip a high-resolution T1w image that has no bias field.

python scripts/strip_scalp.py IN OUT
"""

import sys
from pathlib import Path

from scipy import ndimage
from skimage.filters import threshold_otsu

from gambas_app.imaging.loading import load_volume, save_volume
from gambas_app.imaging.volume import keep_largest_component

EROSION_MM = 3.5  # connections between brain and scalp are thinner than twice this
MARGIN_MM = 2.5


def main(input_path: str, output_path: str) -> None:
    """Write the image at `input_path` to `output_path`, with non-brain voxels set to zero."""
    image = load_volume(Path(input_path))
    spacing = image.grid.spacing
    tissue_mask = image.data > 1.25 * threshold_otsu(image.data)
    eroded_mask = keep_largest_component(
        ndimage.distance_transform_edt(tissue_mask, spacing) > EROSION_MM
    )
    brain_mask = ndimage.distance_transform_edt(~eroded_mask, spacing) <= EROSION_MM + MARGIN_MM
    save_volume(image.with_data(image.data * brain_mask), Path(output_path))


if __name__ == "__main__":
    main(*sys.argv[1:])
