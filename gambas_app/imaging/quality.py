"""Noise and motion metrics of a scan in its acquired resolution."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, stats

from gambas_app.imaging.qc_thresholds import (
    MAX_GHOSTING,
    MIN_SHARPNESS,
    MIN_SHARPNESS_WITH_LARGE_VENTRICLES,
)
from gambas_app.imaging.volume import Volume

_MIN_BACKGROUND_VOXEL_COUNT = 200
_NEAR_BACKGROUND_MM, _FAR_BACKGROUND_MM = (20, 32), (40, np.inf)  # distance from the brain
_RAYLEIGH_MEDIAN = np.sqrt(2 * np.log(2))


class ScanQuality(NamedTuple):
    """Quality metrics of a scan.

    `noise` and `ghosting` are None if the scan has too little background, or the scanner set the
    background to zero.
    """

    noise: float | None  # SD in the background, as a fraction of the brain's median
    ghosting: float | None  # background signal near the head in excess of `noise`, same unit
    sharpness: float

    def shows_motion(self, has_large_ventricles: bool = False) -> bool:
        """Return whether `ghosting` is too high, or `sharpness` too low for such a head."""
        limit = MIN_SHARPNESS_WITH_LARGE_VENTRICLES if has_large_ventricles else MIN_SHARPNESS
        return self.sharpness < limit or (self.ghosting or 0) > MAX_GHOSTING


def measure_scan_quality(scan: Volume, brain_mask: np.ndarray) -> ScanQuality:
    """Measure noise, ghosting and sharpness of `scan`, given `brain_mask` on its grid."""
    distance_mm = ndimage.distance_transform_edt(~brain_mask, sampling=scan.grid.spacing)
    normalized = scan.with_data(scan.data / (np.median(scan.data[brain_mask]) or 1))
    sharpness = _measure_sharpness(normalized, brain_mask, distance_mm < 10)
    near_background, far_background = (
        normalized.data[(distance_mm > low) & (distance_mm < high)]
        for low, high in (_NEAR_BACKGROUND_MM, _FAR_BACKGROUND_MM)
    )
    if (
        min(len(near_background), len(far_background)) < _MIN_BACKGROUND_VOXEL_COUNT
        or np.median(far_background) <= 0
    ):
        return ScanQuality(None, None, sharpness)
    # Medians are robust to the face and neck voxels in these regions.
    noise_floor = np.median(far_background)
    ghosting = np.sqrt(max(np.median(near_background) ** 2 - noise_floor**2, 0))
    return ScanQuality(float(noise_floor / _RAYLEIGH_MEDIAN), float(ghosting), sharpness)


def _measure_sharpness(scan: Volume, brain_mask: np.ndarray, head_mask: np.ndarray) -> float:
    """Return the 99th percentile of the in-plane gradient, times a relative kurtosis.

    The kurtosis is that of the band-pass filtered brain, divided by that of Gaussian noise. Motion
    reduces the gradient at the head's outline, and turns few strong edges into many weak ones.
    """
    spacing = scan.grid.spacing
    in_plane = np.arange(3) != spacing.argmax()
    fine, medium, coarse = (
        scan.apply_gaussian(n * spacing * in_plane).data for n in (0.67, 1, 2.67)
    )
    gradient_magnitude = np.hypot(*np.gradient(fine, axis=tuple(np.flatnonzero(in_plane))))
    depth_mm = ndimage.distance_transform_edt(brain_mask, sampling=spacing)
    band_pass = (medium - coarse)[depth_mm >= min(8, depth_mm.max())]
    relative_kurtosis = stats.kurtosis(band_pass, fisher=False) / 3 if band_pass.std() else 1
    return float(np.percentile(gradient_magnitude[head_mask], 99) * relative_kurtosis)
