"""Coregistration of a session's scans in other planes to its primary scan, before fusion."""

from collections.abc import Mapping

import numpy as np

from gambas_app.anatomy.coregistration import coregister_image
from gambas_app.anatomy.registration import AtlasRegistration
from gambas_app.imaging.qc_thresholds import MIN_PLANE_AGREEMENT
from gambas_app.imaging.quality import measure_scan_quality
from gambas_app.imaging.scan import Flags
from gambas_app.imaging.volume import Volume, compute_fov_mask


def coregister_planes(
    primary_scan: Volume, registration: AtlasRegistration, other_scans: Mapping[str, Volume]
) -> tuple[dict[str, Volume], Flags]:
    """Match `other_scans` to the world and mean brain intensity of `primary_scan`.

    `registration` is the atlas registration of `primary_scan`. Return the matched scans by name,
    and flags that name those excluded for motion, for low agreement or as mirror images.
    """
    included, excluded, mirrored = {}, [], []
    for name, scan in other_scans.items():
        transform, agreement, pair_fit = coregister_image(primary_scan, registration, scan)
        if pair_fit.is_mirrored:
            mirrored.append(name)
            continue
        scan = scan.apply_transform(np.linalg.inv(transform))
        if agreement < MIN_PLANE_AGREEMENT or measure_scan_quality(
            scan, registration.make_brain_mask(scan.grid)
        ).shows_motion(registration.has_large_ventricles):
            excluded.append(name)
            continue
        grid = registration.brain.grid
        mask = (
            (registration.brain.data > 0.9)
            & compute_fov_mask(primary_scan.grid, grid)
            & compute_fov_mask(scan.grid, grid)
        )
        gain = (
            primary_scan.resample_to(grid).data[mask].mean()
            / scan.resample_to(grid).data[mask].mean()
        )
        included[name] = scan.with_data(scan.data * gain)
    flags = {}
    if excluded:
        flags["plane-left-out"] = (
            f"{' and '.join(excluded)}: excluded from fusion because of motion, "
            f"or agreement with the primary scan below {MIN_PLANE_AGREEMENT}."
        )
    if mirrored:
        flags["plane-mirrored"] = (
            f"{' and '.join(mirrored)}: excluded from fusion as a mirror image of the primary scan. "
            "Left and right are swapped in one of the files. Convert them again from DICOM."
        )
    return included, flags
