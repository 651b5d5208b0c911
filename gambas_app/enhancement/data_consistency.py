"""Data consistency: restoring signal that the network removed as noise.

A denoiser attenuates anything that it cannot distinguish from noise, including faint lesions. The
removed signal appears in the residual between the scan and the forward-modelled output. Noise in
that residual is mostly finer than any lesion, so its low-pass component can be added back at almost
no cost in accuracy.
"""

import numpy as np
from scipy import ndimage

from gambas_app.imaging.forward_model import apply_forward_model, generate_profile_regressors
from gambas_app.imaging.intensity import compute_deep_signal, compute_robust_max
from gambas_app.imaging.volume import Volume

_RESIDUAL_SIGMA_MM = 1.1  # Gaussian sigma, tuned with benchmarks/development.py
# A magnitude image is mostly noise floor below both fractions: of its robust maximum, and of its
# deep tissue, which in an adult at 64 mT can be a tenth of that maximum.
_MIN_TISSUE_FRACTION, _MIN_DEEP_SIGNAL_FRACTION = 0.1, 0.5


def apply_data_consistency(enhanced: Volume, scan: Volume) -> Volume:
    """Return `enhanced` plus the smoothed residual between `scan` and its forward model.

    Both images must share world coordinates, contrast and intensity units.
    """
    # Voxels finer than 1 mm would only increase memory use.
    scan = scan.apply_antialiasing(1.0).resample_to(
        scan.grid.with_spacing(scan.grid.spacing.clip(1.0))
    )
    predicted, fov_mask = apply_forward_model(enhanced, scan.grid)
    # Boundary voxels include signal from outside one image's field of view.
    tissue_mask = ndimage.binary_erosion(fov_mask)
    tissue_mask &= predicted.data > min(
        _MIN_TISSUE_FRACTION * compute_robust_max(enhanced.data),
        _MIN_DEEP_SIGNAL_FRACTION * compute_deep_signal(enhanced.data),
    )
    regressors = np.stack(
        [regressor[tissue_mask] for regressor in generate_profile_regressors(predicted.data)],
        1,
        dtype=np.float64,
    )
    residual = (scan.data - predicted.data)[tissue_mask]
    profile_mismatch = (
        regressors @ np.linalg.lstsq(regressors.T @ regressors, regressors.T @ residual)[0]
    )
    residual_volume = scan.with_data(np.zeros(scan.grid.shape, np.float32))
    residual_volume.data[tissue_mask] = residual - profile_mismatch
    correction = residual_volume.apply_gaussian(_RESIDUAL_SIGMA_MM).resample_to(
        enhanced.grid, "cubic"
    )
    return enhanced.with_data(np.maximum(enhanced.data + correction.data, 0))
