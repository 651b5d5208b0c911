"""Full-reference image metrics, computed with the same steps for every method."""

from collections.abc import Callable, Mapping

import numpy as np
from skimage.metrics import structural_similarity

from gambas_app.errors import DataError
from gambas_app.imaging.volume import find_bounding_box

Scores = dict[str, float | None]
PerceptualMetric = Callable[[np.ndarray, np.ndarray, np.ndarray], float | None]

METRICS = ("nrmse", "psnr", "ssim", "lpips")
_SSIM_WINDOW_SIZE = 7
_MAX_PSNR = 120.0  # float32 cannot distinguish smaller errors from zero


def match_intensity(
    prediction: np.ndarray, reference: np.ndarray, mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Scale both images so that the 99.9th percentile of `reference` inside `mask` is 1.

    MRI intensities have no unit, so `prediction` first gets the gain and offset that fit
    `reference` best inside `mask`.
    """
    prediction_values, reference_values = (
        prediction[mask].astype(np.float64),
        reference[mask].astype(np.float64),
    )
    if (
        not len(reference_values)
        or not np.isfinite(prediction_values.sum() + reference_values.sum())
        or np.ptp(reference_values) == 0
    ):
        raise DataError(
            f"The mask selects {len(reference_values)} voxels, expected at least two, with finite "
            "values and a non-constant reference. Check both images and the mask."
        )
    peak = float(np.percentile(reference_values, 99.9)) or float(reference_values.max())
    covariance = np.mean(
        (prediction_values - prediction_values.mean())
        * (reference_values - reference_values.mean())
    )
    # Inverted contrast counts as an error, so the gain is never negative.
    gain = max(covariance, 0) / (prediction_values.var() or 1)
    fitted = (prediction - np.float32(prediction_values.mean())) * np.float32(gain) + np.float32(
        reference_values.mean()
    )
    return fitted / np.float32(peak), reference / np.float32(peak)


def compute_nrmse(prediction: np.ndarray, reference: np.ndarray) -> float:
    """Return |prediction - reference| / |reference|, in Euclidean norms."""
    return float(
        np.sqrt(_compute_mean_square(prediction - reference) / _compute_mean_square(reference))
    )


def compute_psnr(prediction: np.ndarray, reference: np.ndarray) -> float:
    """Return -10 log10(mean((prediction - reference)^2)) in dB, for a peak value of 1."""
    return float(
        -10 * np.log10(max(_compute_mean_square(prediction - reference), 10 ** (-_MAX_PSNR / 10)))
    )


def score_image(
    prediction: np.ndarray,
    reference: np.ndarray,
    regions: Mapping[str, np.ndarray],
    lpips: PerceptualMetric | None = None,
) -> dict[str, Scores]:
    """Score `prediction` against `reference` in each mask of `regions`.

    Intensities are matched within each mask, and the first mask must contain the others. The LPIPS
    score is None without an `lpips` function.
    """
    outer_mask, scores = next(iter(regions.values())), dict[str, Scores]()
    for name, region in regions.items():
        scaled = match_intensity(prediction, reference, region)
        box = find_bounding_box(region, _SSIM_WINDOW_SIZE // 2)
        # Zero the voxels that only one scan covers, so that they do not affect SSIM windows.
        prediction_crop, reference_crop = (
            np.where(outer_mask[box], data[box], 0) for data in scaled
        )
        mask = region[box]
        if min(mask.shape) < _SSIM_WINDOW_SIZE:
            raise DataError(
                f"The compared region has shape {mask.shape}, expected at least "
                f"{_SSIM_WINDOW_SIZE} voxels per axis. Check that the images overlap."
            )
        _, ssim = structural_similarity(
            prediction_crop, reference_crop, win_size=_SSIM_WINDOW_SIZE, data_range=1, full=True
        )
        scores[name] = {
            "nrmse": compute_nrmse(prediction_crop[mask], reference_crop[mask]),
            "psnr": compute_psnr(prediction_crop[mask], reference_crop[mask]),
            "ssim": float(ssim[mask].mean(dtype=np.float64)),
            "lpips": lpips(prediction_crop, reference_crop, mask) if lpips else None,
        }
    return scores


def _compute_mean_square(values: np.ndarray) -> float:
    return float(np.square(values).mean(dtype=np.float64))
