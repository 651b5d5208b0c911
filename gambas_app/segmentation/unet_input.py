"""The grid, intensity scale and age input of the segmentation network."""

from functools import cache

import numpy as np

from gambas_app.anatomy.growth import interpolate_by_age
from gambas_app.imaging.volume import Grid
from gambas_app.networks.segmenter import GRID_SHAPE

_ADULT_VOXEL_MM = 1.15
_BRAIN_RADII = (52, 68, 46)  # voxels
_MAX_RELATIVE_INTENSITY = 5
# Linear in the logarithm of the typical ratio of white matter's T2w signal to the cortex's.
_MATURITY_BY_MONTHS = {-2.0: -0.12, 0: 0, 3: 0.16, 6: 0.38, 9: 0.55, 12: 0.7, 24: 0.9, 216: 1}


def make_network_grid(relative_size: float) -> Grid:
    """Return the grid for a head at the origin whose length is `relative_size` of an adult's."""
    return Grid.from_center(np.zeros(3), GRID_SHAPE, _ADULT_VOXEL_MM * relative_size)


def normalize_intensity(data: np.ndarray) -> np.ndarray:
    """Scale `data`, on the network's grid, so that air is -1 and the brain's mean is about 0."""
    brain_mean = max(float(data[_make_brain_ellipsoid()].mean()), np.finfo(np.float32).tiny)
    return np.clip(data / brain_mean, 0, _MAX_RELATIVE_INTENSITY).astype(np.float32) - 1


def get_maturity(age_months: float) -> float:
    """Return the network's input for `age_months`."""
    return interpolate_by_age(_MATURITY_BY_MONTHS, age_months)


@cache
def _make_brain_ellipsoid() -> np.ndarray:
    points = Grid.from_center(np.zeros(3), GRID_SHAPE).get_points()
    return np.square(points / np.array(_BRAIN_RADII, np.float32)).sum(-1) < 1
