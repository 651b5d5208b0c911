"""Consistency of an enhanced image with the acquired scan, which needs no reference scan.

The forward model is applied to the enhanced image, and smooth changes of contrast, blur and bias
are fitted. The mismatch is the residual, averaged over regions the size of a small lesion.
"""

from typing import NamedTuple

import numpy as np

from gambas_app.imaging.forward_model import apply_forward_model, generate_profile_regressors
from gambas_app.imaging.qc_thresholds import MAX_MISMATCH
from gambas_app.imaging.quality import ScanQuality, measure_scan_quality
from gambas_app.imaging.scan import Flags
from gambas_app.imaging.volume import Volume

_EDGE_TOLERANCE = 4
_REGION_SIGMA_MM = 2.5
_CONTRAST_KNOTS = (5, 30, 60, 85, 95)  # percentiles


class Consistency(NamedTuple):
    """The result of `check_consistency`."""

    mismatch_map: Volume  # on the scan's grid, relative to the local intensity and contrast
    mismatch: float  # its largest magnitude inside the brain
    quality: ScanQuality

    def get_flags(self, has_large_ventricles: bool = False) -> Flags:
        """Return the `inconsistent` and `motion` flags, given `has_large_ventricles`."""
        flags = {}
        if self.mismatch > MAX_MISMATCH:
            flags["inconsistent"] = (
                f"The network's output differs locally by {self.mismatch:.1%} from the acquired scan, "
                f"expected at most {MAX_MISMATCH:.0%}. "
                "A lesion may have been removed or hallucinated: see the mismatch map."
            )
        if self.quality.shows_motion(has_large_ventricles):
            flags["motion"] = (
                "The scan is blurred or has ghosting in the background, which indicates motion. "
                "Detail in the enhanced image may be hallucinated."
            )
        return flags


def check_consistency(scan: Volume, enhanced: Volume, brain_mask: np.ndarray) -> Consistency:
    """Measure the mismatch between `enhanced` and `scan`, and the quality of `scan`.

    Both images are in the same world coordinates, and `brain_mask` is on the grid of `scan`.
    """
    predicted, fov_mask = apply_forward_model(enhanced, scan.grid)
    mask = brain_mask & fov_mask
    scan_median = float(np.median(scan.data[mask]))

    predicted_median = np.median(predicted.data[mask]) or 1
    values = predicted.data[mask] / predicted_median
    contrast_terms = [
        np.maximum(values - knot, 0) for knot in np.percentile(values, _CONTRAST_KNOTS)
    ]
    profile_terms = [
        term[mask] / predicted_median for term in generate_profile_regressors(predicted.data)
    ]
    smoothed_terms = [
        predicted.apply_gaussian(sigma_mm).data[mask] / predicted_median for sigma_mm in (2.0, 4.0)
    ]
    indices = np.argwhere(mask).astype(np.float32)
    x, y, z = ((indices - indices.mean(0)) / indices.std(0)).T
    bias_terms = [values * term for term in (x, y, z, x * x, y * y, z * z, x * y, x * z, y * z)]
    design_matrix = np.stack(
        [
            np.ones_like(values),
            values,
            *contrast_terms,
            *profile_terms,
            *smoothed_terms,
            *bias_terms,
        ],
        1,
    ).astype(np.float64)
    acquired = scan.data[mask] / scan_median
    fitted = (
        design_matrix
        @ np.linalg.lstsq(design_matrix.T @ design_matrix, design_matrix.T @ acquired)[0]
    )

    def compute_local_mean(data: np.ndarray, sigma_mm: float) -> np.ndarray:
        full = np.zeros(scan.grid.shape, np.float32)
        full[mask] = data
        return scan.with_data(full).apply_gaussian(sigma_mm).data[mask]

    residual = acquired - fitted
    residual -= compute_local_mean(residual, 15.0) / compute_local_mean(
        np.ones_like(residual), 15.0
    )
    mismatch = np.zeros(scan.grid.shape, np.float32)
    mask_fraction, mean_residual, mean_intensity, mean_square = (
        compute_local_mean(data, _REGION_SIGMA_MM)
        for data in (np.ones_like(fitted), residual, fitted, fitted**2)
    )
    # The slice profile is never known exactly, which matters at edges and at the brain's border.
    variance = np.maximum(mean_square / mask_fraction - (mean_intensity / mask_fraction) ** 2, 0)
    tolerance = np.sqrt(np.maximum(mean_intensity, 0.8) ** 2 + _EDGE_TOLERANCE**2 * variance)
    mismatch[mask] = -mean_residual * mask_fraction / tolerance
    return Consistency(
        scan.with_data(mismatch),
        float(np.abs(mismatch).max()),
        measure_scan_quality(scan, brain_mask),
    )
