"""The forward model of thick-slice acquisition, and its inversion to fuse several scans."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from nibabel.affines import from_matvec
from scipy import ndimage
from torch import Tensor

from gambas_app.imaging.separable import FWHM_PER_SIGMA, make_profile_matrix
from gambas_app.imaging.volume import Grid, Volume, compute_fov_mask

# Full width at half maximum of the assumed Gaussian profile, as a fraction of the voxel spacing.
PIXEL_FWHM, SLICE_FWHM = 1.0, 0.85
_SAMPLES_PER_SLICE = 3
_SMOOTHNESS_WEIGHT = 0.06
_ITERATION_COUNT = 6


class ForwardModel:
    """The differentiable linear map from a volume on `grid` to the voxels of `scan_grid`."""

    def __init__(self, grid: Grid, scan_grid: Grid) -> None:
        self.slice_axis = int(scan_grid.spacing.argmax())
        steps = np.ones(3)
        if scan_grid.spacing.max() > 1.5 * grid.spacing.max():
            steps[self.slice_axis] = 1 / _SAMPLES_PER_SLICE
        offset = (steps - 1) / 2
        shape = tuple(round(n / step) for n, step in zip(scan_grid.shape, steps, strict=True))
        # grid_sample expects coordinates from -1 to 1, last axis first.
        to_normalized = from_matvec(np.diag(2 / (np.array(grid.shape) - 1))[::-1], -np.ones(3))
        affine = to_normalized @ np.linalg.inv(grid.affine) @ scan_grid.affine
        sample_grid = Grid(shape, affine @ from_matvec(np.diag(steps), offset))
        self.sample_points = torch.from_numpy(sample_grid.get_points())[None]
        positions = (
            np.arange(shape[self.slice_axis]) * steps[self.slice_axis] + offset[self.slice_axis]
        )
        # The in-plane blur is applied along all axes; the slice profile adds the remainder.
        pixel_mm, slice_mm = (
            PIXEL_FWHM * scan_grid.spacing.min(),
            SLICE_FWHM * scan_grid.spacing.max(),
        )
        self.blur_matrices = [
            torch.from_numpy(
                make_profile_matrix(positions_mm, positions_mm, pixel_mm / FWHM_PER_SIGMA, 0)
            ).float()
            for positions_mm in (
                np.arange(n) * mm for n, mm in zip(grid.shape, grid.spacing, strict=True)
            )
        ]
        sigma = (
            np.sqrt(max(slice_mm**2 - pixel_mm**2, 0.1)) / FWHM_PER_SIGMA / scan_grid.spacing.max()
        )
        slice_profile = make_profile_matrix(
            np.arange(scan_grid.shape[self.slice_axis]), positions, sigma, 0
        )
        self.slice_profile = torch.from_numpy(slice_profile).float()
        self.fov_mask = torch.from_numpy(compute_fov_mask(grid, scan_grid))

    def simulate_scan(self, volume: Tensor) -> Tensor:
        """Blur `volume` and sample it on the scan's grid."""
        for blur_matrix in self.blur_matrices:
            volume = torch.tensordot(volume, blur_matrix, ([0], [1]))
        sampled = F.grid_sample(volume[None, None], self.sample_points, "bilinear", "border", True)[
            0, 0
        ]
        return (sampled.movedim(self.slice_axis, -1) @ self.slice_profile.T).movedim(
            -1, self.slice_axis
        )

    def compute_squared_error(self, volume: Tensor, scan: Tensor | float) -> Tensor:
        """Sum the squared differences between the simulation of `volume` and `scan`."""
        return ((self.simulate_scan(volume) - scan) * self.fov_mask).square().sum()


def apply_forward_model(volume: Volume, scan_grid: Grid) -> tuple[Volume, np.ndarray]:
    """Simulate a noise-free scan of `volume` on `scan_grid`.

    Also return the mask of the scan's voxels that are inside the field of view of `volume`.
    """
    model = ForwardModel(volume.grid, scan_grid)
    measured = model.simulate_scan(torch.from_numpy(volume.data))
    return Volume(measured.numpy(), scan_grid.affine), model.fov_mask.numpy()


def generate_profile_regressors(measured: np.ndarray) -> Iterator[np.ndarray]:
    """Yield finite differences of `measured` along each axis.

    As regressors, they model the deviation of a scan's actual profile from the assumed one.
    """
    for axis in range(3):
        for kernel in ([1, -2, 1], [1, 0, -2, 0, 1], [1, 0, -1]):
            yield ndimage.correlate1d(measured, kernel, axis)


def fuse_scans(scans: Sequence[Volume], grid: Grid) -> Volume:
    """Reconstruct a volume on `grid` from coregistered, intensity-matched `scans`.

    Conjugate gradients minimise the squared error of every scan under the forward model, plus a
    small penalty on the volume's spatial gradient.
    """
    scans = [_crop_to_grid(scan, grid) for scan in scans]
    models = [ForwardModel(grid, scan.grid) for scan in scans]
    # Weighting by voxel volume makes each squared error an integral, like the penalty.
    weights = [scan.grid.voxel_mm3 / grid.voxel_mm3 for scan in scans]

    def compute_gradient(volume: Tensor, targets: Sequence[Tensor | float]) -> Tensor:
        with torch.enable_grad():
            volume = volume.detach().requires_grad_()
            cost = sum(
                weight * model.compute_squared_error(volume, target)
                for weight, model, target in zip(weights, models, targets, strict=True)
            ) + _SMOOTHNESS_WEIGHT * sum(volume.diff(dim=axis).square().sum() for axis in range(3))
            return torch.autograd.grad(torch.as_tensor(cost), volume)[0]

    volume = torch.from_numpy(average_scans(scans, grid).data)
    residual = -compute_gradient(volume, [torch.from_numpy(scan.data.copy()) for scan in scans])
    direction, squared_norm = residual, residual.square().sum()
    for _ in range(_ITERATION_COUNT):
        if squared_norm == 0:
            break
        hessian_product = compute_gradient(direction, [0.0] * len(scans))
        step = squared_norm / (direction * hessian_product).sum()
        volume, residual = volume + step * direction, residual - step * hessian_product
        squared_norm, previous_squared_norm = residual.square().sum(), squared_norm
        direction = residual + squared_norm / previous_squared_norm * direction
    fov_mask = np.any([compute_fov_mask(scan.grid, grid) for scan in scans], axis=0)
    # Negative values would shift min-max scaling.
    return Volume(volume.clamp(min=0).numpy() * fov_mask, grid.affine)


def average_scans(scans: Sequence[Volume], grid: Grid) -> Volume:
    """Return, for each voxel of `grid`, the mean of the `scans` that cover it."""
    intensity_sum = np.sum([scan.resample_to(grid).data for scan in scans], axis=0)
    scan_count = np.sum(
        [compute_fov_mask(scan.grid, grid) for scan in scans], axis=0, dtype=np.float32
    )
    return Volume(intensity_sum / np.maximum(scan_count, 1), grid.affine)


def _crop_to_grid(scan: Volume, grid: Grid) -> Volume:
    corners = scan.grid.to_index(grid.corners)
    limits = zip(corners.min(axis=0), corners.max(axis=0), strict=True)
    return scan.crop_to(tuple(slice(max(int(low), 0), int(high) + 2) for low, high in limits))
