"""Register a reference scan, or another tool's image, to a preprocessed low-field scan."""

from typing import NamedTuple

import numpy as np

from gambas_app.anatomy.coregistration import PairFit, coregister_image
from gambas_app.anatomy.registration import check_coverage
from gambas_app.imaging.qc_thresholds import CONCLUSIVE_PAIR_FIT, MIN_MIRROR_MARGIN, MIN_PAIR_FIT
from gambas_app.imaging.scan import CheckedScan, Flags
from gambas_app.imaging.volume import Grid, Volume
from gambas_app.processing.geometry import ScanGeometry


class CoregisteredImage(NamedTuple):
    """An `image` on the aligned grid, with its direct pair fit as `agreement`."""

    image: Volume
    source_grid: Grid  # the original grid, in aligned coordinates
    agreement: float
    flags: Flags


def coregister_reference(
    reference: CheckedScan, preprocessed: Volume, geometry: ScanGeometry
) -> CoregisteredImage:
    """Register a T2w or T1w `reference` rigidly to `preprocessed`, on `geometry.grid`."""
    transform, _, pair_fit = coregister_image(
        preprocessed, geometry.head, reference.volume, [geometry.to_scan]
    )
    aligned = reference.volume.apply_transform(np.linalg.inv(transform))
    flags = reference.flags | check_pair_fit(pair_fit) | check_coverage(aligned, geometry.head)
    image = resample_reference(aligned, geometry.grid)
    return CoregisteredImage(image, aligned.grid, pair_fit.direct, flags)


def check_pair_fit(fit: PairFit) -> Flags:
    """Return the `mirrored` or `misaligned` flag, unless `fit` shows one head in one pose."""
    scores = f"{fit.direct:.2f}, and {fit.mirrored:.2f} when mirrored"
    if fit.is_mirrored and fit.mirrored >= MIN_PAIR_FIT:
        return {
            "mirrored": f"Its pair fit with the low-field scan is {scores}. Left and right are "
            "swapped in one of the two files. Convert them again from DICOM."
        }
    if fit.direct < MIN_PAIR_FIT:
        expected = f"at least {MIN_PAIR_FIT}"
    elif fit.direct < min(CONCLUSIVE_PAIR_FIT, fit.mirrored + MIN_MIRROR_MARGIN):
        expected = f"at least {CONCLUSIVE_PAIR_FIT}, or {MIN_MIRROR_MARGIN} more than when mirrored"
    else:
        return {}
    return {
        "misaligned": f"Its pair fit with the low-field scan is {scores} (expected {expected}). "
        "It may show another subject, or be misregistered."
    }


def resample_reference(reference: Volume, grid: Grid) -> Volume:
    """Resample a high-resolution `reference` to the 1 mm `grid` without aliasing."""
    return reference.apply_antialiasing(1.0).resample_to(grid, "cubic")
