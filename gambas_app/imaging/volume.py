"""Voxel grids and volumes in world coordinates (RAS, mm), and resampling between grids."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from scipy import ndimage

from gambas_app.imaging.separable import FWHM_PER_SIGMA

if TYPE_CHECKING:
    from gambas_app.imaging.interpolation import Interpolator

Interpolation = Literal["nearest", "linear", "cubic"]
_INDEX_TOLERANCE = 1e-3  # in voxels; headers store affines as float32


@dataclass(frozen=True, eq=False)
class Grid:
    """An array `shape`, and the 4x4 `affine` from its voxel indices to world coordinates."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @classmethod
    def from_center(
        cls, center: np.ndarray, shape: tuple[int, ...], spacing: float = 1.0
    ) -> "Grid":
        """Make an axis-aligned RAS grid of `shape` around `center`, with `spacing` in mm."""
        origin = center - spacing * (np.array(shape) - 1) / 2
        return cls(tuple(shape), from_matvec(spacing * np.eye(3), origin))

    @property
    def spacing(self) -> np.ndarray:
        """The voxel size along each axis, in mm."""
        return voxel_sizes(self.affine)

    @property
    def voxel_mm3(self) -> float:
        """The volume of one voxel."""
        return float(abs(np.linalg.det(self.affine[:3, :3])))

    @property
    def center(self) -> np.ndarray:
        """The world coordinates of the grid's centre."""
        return self.to_world((np.array(self.shape) - 1) / 2)

    @property
    def corners(self) -> np.ndarray:
        """World positions of the eight corner voxels' centres."""
        return self.to_world(np.array(list(itertools.product(*((0, n - 1) for n in self.shape)))))

    @property
    def axis_order(self) -> str:
        """The orientation code of the array axes, such as "RAS"."""
        return "".join(orientations.aff2axcodes(self.affine))

    def to_world(self, indices: np.ndarray) -> np.ndarray:
        """Convert voxel `indices` (..., 3) to world coordinates."""
        return apply_affine(self.affine, indices)

    def to_index(self, points: np.ndarray) -> np.ndarray:
        """Convert world `points` (..., 3) to fractional voxel indices."""
        return apply_affine(np.linalg.inv(self.affine), points)

    def get_points(self) -> np.ndarray:
        """Return the world coordinates of every voxel, with shape (i, j, k, 3)."""
        i, j, k = (
            (np.arange(n)[:, None] * self.affine[:3, axis]).astype(np.float32)
            for axis, n in enumerate(self.shape)
        )
        return i[:, None, None] + j[:, None] + (k + self.affine[:3, 3].astype(np.float32))

    def matches(self, other: "Grid") -> bool:
        """Return whether `other` has the same shape, and the same corners to about 0.01 mm."""
        return self.shape == other.shape and np.allclose(self.corners, other.corners, atol=0.01)

    def apply_transform(self, transform: np.ndarray) -> "Grid":
        """Return this grid with the 4x4 world `transform` applied to its affine."""
        return Grid(self.shape, transform @ self.affine)

    def with_spacing(self, spacing: float | np.ndarray) -> "Grid":
        """Return a grid with `spacing` in mm, and the same axes, extent and first voxel centre."""
        step = spacing / self.spacing
        shape = np.floor((np.array(self.shape) - 1) / step + _INDEX_TOLERANCE).astype(int) + 1
        return Grid(tuple(shape.tolist()), self.affine @ np.diag([*step, 1]))

    def fit_to_points(self, points: np.ndarray) -> "Grid":
        """Crop or extend this grid to the smallest one that contains world `points` (n, 3)."""
        indices = self.to_index(points)
        first_index = np.floor(indices.min(axis=0) + _INDEX_TOLERANCE)
        shape = (np.ceil(indices.max(axis=0) - _INDEX_TOLERANCE) - first_index + 1).astype(int)
        return Grid(tuple(shape.tolist()), self.affine @ from_matvec(np.eye(3), first_index))


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxel `data`, and the 4x4 `affine` from its first three axes to world coordinates."""

    data: np.ndarray
    affine: np.ndarray

    @property
    def grid(self) -> Grid:
        """The geometry of the three spatial axes."""
        return Grid(self.data.shape[:3], self.affine)

    def with_data(self, data: np.ndarray) -> "Volume":
        """Return a volume with `data` and this volume's affine."""
        return Volume(data, self.affine)

    def apply_transform(self, transform: np.ndarray) -> "Volume":
        """Apply the 4x4 world `transform` to the affine, without resampling the voxels."""
        return Volume(self.data, transform @ self.affine)

    def reorient(self, axis_order: str = "RAS") -> "Volume":
        """Permute and flip the array axes into `axis_order`, preserving world coordinates."""
        orientation_change = orientations.ornt_transform(
            orientations.io_orientation(self.affine), orientations.axcodes2ornt(axis_order)
        )
        data = np.ascontiguousarray(orientations.apply_orientation(self.data, orientation_change))
        return Volume(
            data, self.affine @ orientations.inv_ornt_aff(orientation_change, self.grid.shape)
        )

    def crop_to(self, box: tuple[slice, ...]) -> "Volume":
        """Return a view of the slices in `box`, preserving world coordinates. Steps must be 1."""
        offset = from_matvec(np.eye(3), [axis.start or 0 for axis in box])
        return Volume(self.data[box], self.affine @ offset)

    def apply_gaussian(self, sigma_mm: float | np.ndarray) -> "Volume":
        """Smooth with a Gaussian of `sigma_mm`, which is a scalar or one value per axis."""
        sigma = sigma_mm / self.grid.spacing
        data = ndimage.gaussian_filter(self.data, sigma, output=np.float32, mode="nearest")
        return self.with_data(data)

    def sample_at(self, points: np.ndarray, interpolation: Interpolation = "linear") -> np.ndarray:
        """Interpolate at world `points` (..., 3), replicating edge voxels outside the volume."""
        return self._make_interpolator(interpolation).sample_points(
            points, np.linalg.inv(self.affine)
        )

    def resample_to(
        self, grid: Grid, interpolation: Interpolation = "linear", *, extend: bool = False
    ) -> "Volume":
        """Resample onto `grid` with `interpolation`.

        Voxels outside the field of view are zero, or replicate the edge if `extend` is true.
        """
        data = self._make_interpolator(interpolation).sample_grid(
            grid.shape, np.linalg.inv(self.affine) @ grid.affine
        )
        if not extend:
            data[~compute_fov_mask(self.grid, grid)] = 0
        return Volume(data, grid.affine)

    def downsample_to(self, spacing: float) -> "Volume":
        """Antialias and resample to isotropic voxels of `spacing` mm."""
        return self.apply_antialiasing(spacing).resample_to(
            self.grid.with_spacing(spacing), extend=True
        )

    def apply_antialiasing(self, spacing: float) -> "Volume":
        """Low-pass filter for resampling to voxels of `spacing` mm."""
        return self.apply_gaussian(
            np.sqrt(np.maximum(spacing**2 - self.grid.spacing**2, 0)) / FWHM_PER_SIGMA
        )

    def _make_interpolator(self, interpolation: Interpolation) -> "Interpolator":
        from gambas_app.imaging.interpolation import Interpolator  # imports Numba

        return Interpolator(self.data, interpolation)


def compute_fov_mask(source: Grid, grid: Grid) -> np.ndarray:
    """Return the mask of the voxels of `grid` whose centre is inside a voxel of `source`."""
    to_source = np.linalg.inv(source.affine) @ grid.affine
    i, j, k = np.ogrid[tuple(slice(n) for n in grid.shape)]
    fov_mask = np.ones(grid.shape, bool)
    for row, size in zip(to_source[:3], source.shape, strict=True):
        offset_ij = (row[0] * i + row[1] * j + row[3] - (size - 1) / 2).astype(np.float32)
        fov_mask &= (
            np.abs(offset_ij + (row[2] * k).astype(np.float32)) <= size / 2 + _INDEX_TOLERANCE
        )
    return fov_mask


def find_bounding_box(mask: np.ndarray, margin: int = 0) -> tuple[slice, ...]:
    """Return slices that enclose the true voxels of `mask`, plus `margin` voxels within bounds."""
    box = []
    for axis, size in enumerate(mask.shape):
        indices = np.flatnonzero(mask.any(tuple(n for n in range(mask.ndim) if n != axis))).tolist()
        box.append(slice(max(min(indices) - margin, 0), min(max(indices) + 1 + margin, size)))
    return tuple(box)


def keep_largest_component(mask: np.ndarray) -> np.ndarray:
    """Clear all but the largest connected component of `mask` in place, and return `mask`."""
    if mask.any():
        box = find_bounding_box(mask)
        components, _ = ndimage.label(mask[box])
        mask[box] = components == np.bincount(components[mask[box]]).argmax()
    return mask


def make_centered_transform(
    center: np.ndarray, matrix: np.ndarray, translation: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return the 4x4 transform that applies the 3x3 `matrix` about `center`, then `translation`."""
    return from_matvec(matrix, center - matrix @ center + translation)
