"""Robust intensity statistics, and intensity normalisation for network inputs."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Scaling = Literal["minmax", "percentile"]

_LEVEL_COUNT, _MAX_LEVEL = 512, np.iinfo(np.int16).max


@dataclass(frozen=True)
class IntensityNormalizer:
    """The linear map that takes the intensities `low` and `high` to -1 and 1."""

    low: float
    high: float

    @classmethod
    def fit(cls, data: np.ndarray, scaling: Scaling) -> "IntensityNormalizer":
        """Use the range of `data` if `scaling` is "minmax", or else 0 and its robust maximum."""
        if scaling == "minmax":
            return cls(float(data.min()), float(data.max()))
        return cls(0.0, compute_robust_max(data))

    def normalize(self, data: np.ndarray) -> np.ndarray:
        """Map `data` from [low, high] to [-1, 1], as float32."""
        return ((data - self.low) * (2 / (self.high - self.low)) - 1).astype(np.float32, copy=False)

    def denormalize(self, data: np.ndarray) -> np.ndarray:
        """Map `data` from [-1, 1] to [low, high], as float32."""
        return ((data + 1) * ((self.high - self.low) / 2) + self.low).astype(np.float32, copy=False)


def compute_robust_max(data: np.ndarray) -> float:
    """Return the 99.5th percentile of the values of `data` that are at or above its mean.

    The result is insensitive to the amount of background.
    """
    return float(np.percentile(data[data >= min(data.mean(dtype=np.float64), data.max())], 99.5))


def compute_deep_signal(data: np.ndarray) -> float:
    """Return the lower quartile of the centre of the head in `data`, a 3D image whose air is near 0.

    The centre is the box within one standard deviation of the centroid of the squared intensities.
    """
    box, weights = [], np.square(data[::2, ::2, ::2], dtype=np.float64) + np.finfo(np.float32).tiny
    for other_axes in ((1, 2), (0, 2), (0, 1)):
        profile = weights.sum(other_axes)
        indices = 2 * np.arange(len(profile))
        center = np.average(indices, weights=profile)
        radius = np.sqrt(np.average((indices - center) ** 2, weights=profile))
        box.append(slice(max(int(center - radius), 0), int(center + radius) + 1))
    return float(np.percentile(data[tuple(box)], 25))


def quantize_intensity(data: np.ndarray) -> tuple[np.ndarray, np.float32]:
    """Return int16 levels, and the step by which to multiply them to approximate `data`.

    Zero stays zero. The step is 1/512 of the robust maximum, unless a level would then overflow.
    """
    magnitudes = np.abs(data)
    step = np.float32(
        max(compute_robust_max(magnitudes) / _LEVEL_COUNT, magnitudes.max() / _MAX_LEVEL) or 1
    )
    return np.rint(data / step).astype(np.int16), step
