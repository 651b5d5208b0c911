"""Enhance a preprocessed scan, and check the result against the acquired data."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.tiling import Tiling
from gambas_app.errors import DataError
from gambas_app.evaluation.consistency import check_consistency
from gambas_app.imaging.scan import Flags
from gambas_app.imaging.volume import Volume
from gambas_app.processing.geometry import ScanGeometry

_VOXEL_SIZE_TOLERANCE_MM = 0.05


class EnhancedScan(NamedTuple):
    """The enhanced `image` in the aligned space, and the results of its QC."""

    image: Volume
    mismatch_map: Volume  # on the acquired scan's grid, in scanner coordinates
    quality: dict[str, float | None]
    flags: Flags


def enhance_scan(
    scan: Volume,
    preprocessed: Volume,
    geometry: ScanGeometry,
    enhancer: Enhancer,
    tiling: Tiling = "auto",
    progress: Callable[[int, int], None] | None = None,
) -> EnhancedScan:
    """Run `enhancer` on `preprocessed`, and check for motion and for mismatch with `scan`.

    `scan` is the acquired scan, in scanner coordinates. `progress` receives the number of
    finished patches and the total.
    """
    outside_fov = ~geometry.make_fov_mask()
    enhanced = enhancer.enhance_volume(preprocessed, tiling, progress)
    enhanced.data[outside_fov] = 0

    scan = scan.apply_transform(geometry.from_scan)
    consistency = check_consistency(scan, enhanced, geometry.head.make_brain_mask(scan.grid))
    # Data consistency follows the check, since it would hide the network's errors from it.
    enhanced = enhancer.postprocess_volume(enhanced, preprocessed if geometry.fused_with else scan)
    enhanced.data[outside_fov] = 0
    return EnhancedScan(
        enhanced,
        consistency.mismatch_map.apply_transform(geometry.to_scan),
        {"mismatch": consistency.mismatch, **consistency.quality._asdict()},
        consistency.get_flags(geometry.head.has_large_ventricles),
    )


def enhance_as_stored(
    image: Volume,
    enhancer: Enhancer,
    tiling: Tiling,
    progress: Callable[[int, int], None] | None = None,
) -> Volume:
    """Run `enhancer` on the array of a 1 mm `image` in its stored axis order.

    The checks of `enhance_scan` need the acquired slices, so none is run.
    """
    spacing = image.grid.spacing
    if np.abs(spacing - 1).max() > _VOXEL_SIZE_TOLERANCE_MM:
        raise DataError(
            "--as-is (as_is=True) requires 1 mm voxels, but this image has "
            f"{' x '.join(f'{size:.3g}' for size in spacing)} mm. Omit the option."
        )
    enhanced = image.with_data(enhancer.enhance_array(image.data, tiling, progress))
    return enhancer.postprocess_volume(enhanced, image)
