import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from gambas_app.imaging.volume import Grid, Volume

SPLINE_ORDERS = {"nearest": 0, "linear": 1, "cubic": 3}
AFFINE = from_matvec(Rotation.from_rotvec([0.3, -0.2, 0.5]).as_matrix() * [1.5, 1, 4], [9, -4, 2])


def sample_with_scipy(volume, points, interpolation):
    indices = np.moveaxis(volume.grid.to_index(points), -1, 0)
    order = SPLINE_ORDERS[interpolation]
    return ndimage.map_coordinates(volume.data, indices, order=order, mode="nearest")


@pytest.mark.parametrize("interpolation", SPLINE_ORDERS)
def test_interpolation_matches_scipy_inside_and_outside_the_volume(interpolation):
    volume = Volume(np.random.default_rng(0).random((9, 14, 7), np.float32), AFFINE)
    grid = Grid.from_center(volume.grid.center + 0.137, (20, 21, 22), 1.7)
    points = grid.to_world(np.stack(np.indices(grid.shape), -1))
    expected = sample_with_scipy(volume, points, interpolation)
    np.testing.assert_allclose(volume.sample_at(points, interpolation), expected, atol=1e-5)
    resampled = volume.resample_to(grid, interpolation, extend=True)
    np.testing.assert_allclose(resampled.data, expected, atol=1e-5)


@pytest.mark.parametrize("interpolation", SPLINE_ORDERS)
def test_interpolation_treats_channels_separately(interpolation):
    rng = np.random.default_rng(0)
    volume, points = Volume(rng.random((5, 6, 7, 3), np.float32), AFFINE), rng.normal(9, 5, (50, 3))
    expected = [
        sample_with_scipy(volume.with_data(channel), points, interpolation)
        for channel in np.moveaxis(volume.data, -1, 0)
    ]
    np.testing.assert_allclose(volume.sample_at(points, interpolation).T, expected, atol=1e-5)
