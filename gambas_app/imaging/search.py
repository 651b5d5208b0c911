"""Global search for a head's pose and scale, which initialises ANTs within its capture range.

Hundreds of initial rotations are refined in one batch by inverse compositional Gauss-Newton steps
(Baker and Matthews, 2004), first on the head's outline and then on its internal structure.
"""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial.transform import Rotation

from gambas_app.imaging.intensity import compute_robust_max
from gambas_app.imaging.volume import Volume

_INITIAL_POSE_COUNT = 400
_CANDIDATE_POSE_COUNT = 24
_VOXELS_PER_RADIUS = 22
_HEAD_THRESHOLD = 0.38  # of the compressed intensity
_MIN_SOLID_DEPTH_RATIO = 0.75


class HeadFeatures:
    """The `outline` and `structure` feature images of `image`, filtered relative to its radius.

    `radius`, in mm, replaces the measured one, so that two images of a head are filtered alike.
    """

    def __init__(self, image: Volume, radius: float | None = None) -> None:
        image = image.reorient()
        coarse = _compress_intensity(image.downsample_to(4.0))
        # The largest inscribed sphere locates the cranium, regardless of the neck's extent.
        depth = _compute_head_depth(coarse.apply_gaussian(4.0).data)
        self.center = coarse.grid.to_world(np.array(ndimage.center_of_mass(depth**4)))
        self.radius = radius or max(4.0 * float(depth.max()), 25.0)
        step = self.radius / _VOXELS_PER_RADIUS
        fine = _compress_intensity(image.downsample_to(step))
        # Pad with zeros, since sampling replicates the outermost voxels.
        fine = fine.resample_to(
            fine.grid.fit_to_points(
                1.15 * (fine.grid.corners - fine.grid.center) + fine.grid.center
            )
        )
        self.outline = fine.apply_gaussian(1.8 * step)
        self.structure = _extract_local_contrast(fine, 0.6 * step, 2.5 * step, 4 * step, 0.02)

    def select_interior(self, sign: int = 1) -> Self:
        """Return features with `structure` times `sign`, and a smoothed copy of it as `outline`.

        The outline of a head depends on the contrast, so a search between contrasts cannot use it.
        """
        interior = copy.copy(self)
        interior.structure = self.structure.with_data(sign * self.structure.data)
        interior.outline = interior.structure.apply_gaussian(1.5 * self.radius / _VOXELS_PER_RADIUS)
        return interior


class PoseSearch:
    """Matches scans to the features of `template`, at points sampled from the mask `region`.

    If `is_rigid`, the search does not change the scale.
    """

    def __init__(self, template: HeadFeatures, region: Volume, *, is_rigid: bool = False) -> None:
        self.template_features, self.is_rigid = template, is_rigid
        region_points = region.grid.to_world(np.argwhere(region.data))
        self.points = np.random.default_rng(0).permutation(region_points)[:5000]

    def find_transform(
        self, features: HeadFeatures, likely_transforms: Sequence[np.ndarray] = ()
    ) -> np.ndarray:
        """Return the 4x4 similarity transform from the template's world to that of `features`.

        The rotations of the rigid `likely_transforms` are tried besides the evenly spaced ones.
        """
        rotations = np.array(
            [
                *_make_uniform_rotations(_INITIAL_POSE_COUNT),
                *(transform[:3, :3] for transform in likely_transforms),
            ]
        )
        initial_poses = np.tile(np.eye(4), (len(rotations), 1, 1))
        initial_poses[:, :3, :3] = rotations * (features.radius / self.template_features.radius)
        initial_poses[:, :3, 3] = (
            features.center - initial_poses[:, :3, :3] @ self.template_features.center
        )
        poses, _ = self._refine_poses(
            self.template_features.outline, features.outline, self.points[:600], initial_poses, 7
        )
        poses, scores = self._refine_poses(
            self.template_features.structure, features.structure, self.points[:900], poses, 3
        )
        return self.refine_transforms(features, poses[_select_distinct_poses(poses, scores)])

    def refine_transforms(self, features: HeadFeatures, transforms: np.ndarray) -> np.ndarray:
        """Refine `transforms` (n, 4, 4) on the structure of `features`, and return the best."""
        poses, scores = self._refine_poses(
            self.template_features.structure, features.structure, self.points, transforms, 14
        )
        return poses[scores.argmax()]

    def score_transform(self, features: HeadFeatures, transform: np.ndarray) -> float:
        """Correlate the internal structure of the template and of `features` under `transform`.

        Unrelated images score about 0.
        """
        values = features.structure.sample_at(apply_affine(transform, self.points))
        return compute_correlation(values, self.template_features.structure.sample_at(self.points))

    def _refine_poses(
        self,
        template: Volume,
        scan: Volume,
        points: np.ndarray,
        poses: np.ndarray,
        iteration_count: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        template_values = template.sample_at(points)
        expected, template_norm = (
            _normalize_vectors(template_values),
            np.linalg.norm(template_values - template_values.mean()),
        )
        gradients = np.stack(
            [
                template.sample_at(points + offset) - template.sample_at(points - offset)
                for offset in np.eye(3)
            ],
            1,
        )
        gradients /= 2 * template_norm
        offsets = points - self.template_features.center
        jacobian = np.column_stack(
            [np.cross(offsets, gradients), gradients, (offsets * gradients).sum(1)]
        )
        if self.is_rigid:
            jacobian[:, 6] = 0
        # Project out intensity offset and gain, so that they do not affect the pose.
        jacobian -= jacobian.mean(0) + np.outer(expected, expected @ jacobian)
        pseudoinverse = np.linalg.pinv(jacobian)

        def sample_scan() -> np.ndarray:
            return _normalize_vectors(
                scan.sample_at(points @ poses[:, :3, :3].mT + poses[:, None, :3, 3])
            )

        for _ in range(iteration_count):
            actual = sample_scan()
            delta = -(actual @ pseudoinverse.T) / np.maximum(actual @ expected, 0.4)[:, None]
            update = np.tile(np.eye(4), (len(poses), 1, 1))
            scale_factors = np.exp(np.clip(delta[:, 6], -0.05, 0.05))
            update[:, :3, :3] = (
                Rotation.from_rotvec(delta[:, :3]).as_matrix() * scale_factors[:, None, None]
            )
            update[:, :3, 3] = (
                self.template_features.center
                - update[:, :3, :3] @ self.template_features.center
                + delta[:, 3:6]
            )
            poses = poses @ update
        return poses, sample_scan() @ expected


def extract_detail(image: Volume, radius: float) -> Volume:
    """Return the local contrast of `image` at the scale of sulci, in a head of `radius` mm."""
    step = radius / _VOXELS_PER_RADIUS
    fine = _compress_intensity(image.reorient().downsample_to(0.65 * step))
    return _extract_local_contrast(fine, 0.4 * step, step, 2.5 * step, 0.01)


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Pearson correlation of the vectors `first` and `second`; 0 if one is constant."""
    return float(_normalize_vectors(first) @ _normalize_vectors(second))


def _extract_local_contrast(
    image: Volume, fine_mm: float, coarse_mm: float, window_mm: float, noise_floor: float
) -> Volume:
    """Divide a difference of Gaussians by its local RMS, which `noise_floor` bounds from below.

    `fine_mm` and `coarse_mm` are the two Gaussians' sigmas, and `window_mm` that of the RMS.
    """
    band_pass = image.apply_gaussian(fine_mm).data - image.apply_gaussian(coarse_mm).data
    energy = image.with_data(band_pass**2).apply_gaussian(window_mm).data
    return image.with_data(band_pass / np.sqrt(energy + noise_floor**2))


def _compute_head_depth(intensity: np.ndarray) -> np.ndarray:
    """Return each voxel's distance, in voxels, from the background of the smoothed `intensity`.

    At 64 mT, white matter can be darker than `_HEAD_THRESHOLD`, which opens tunnels in the head
    mask. A mask that is much shallower than a more inclusive one is therefore replaced by it.
    """
    # From a lower start, the threshold could settle between zero padding and the noise in air.
    isodata_threshold = _HEAD_THRESHOLD
    for _ in range(10):
        is_bright = intensity > isodata_threshold
        if is_bright.any() and not is_bright.all():
            isodata_threshold = (intensity[is_bright].mean() + intensity[~is_bright].mean()) / 2
    foreground = intensity > min(isodata_threshold, _HEAD_THRESHOLD)
    inclusive_mask = np.any(
        [ndimage.binary_fill_holes(foreground, axes=axes) for axes in ((0, 1), (0, 2), (1, 2))], 0
    )
    depth, inclusive_depth = (
        ndimage.distance_transform_edt(np.pad(ndimage.binary_fill_holes(mask), 1))[1:-1, 1:-1, 1:-1]
        for mask in (intensity > _HEAD_THRESHOLD, inclusive_mask)
    )
    is_solid = depth.max() >= _MIN_SOLID_DEPTH_RATIO * inclusive_depth.max()
    return (depth if is_solid else inclusive_depth) + 1e-3


def _compress_intensity(image: Volume) -> Volume:
    """Take the square root of the normalised `image`, so that bright CSF does not dominate."""
    return image.with_data(np.sqrt(np.clip(image.data / compute_robust_max(image.data), 0, 1)))


def _normalize_vectors(values: np.ndarray) -> np.ndarray:
    centered = values - values.mean(-1, keepdims=True)
    return centered / (np.linalg.norm(centered, axis=-1, keepdims=True) + 1e-12)


def _make_uniform_rotations(count: int) -> np.ndarray:
    """Return `count` evenly spaced rotation matrices, by super-Fibonacci spirals (Alexa, 2022)."""
    index = np.arange(count) + 0.5
    inner, outer = np.sqrt(index / count), np.sqrt(1 - index / count)
    alpha, beta = 2 * np.pi * index / np.sqrt(2), 2 * np.pi * index / 1.533751168755204
    parts = [
        inner * np.sin(alpha),
        inner * np.cos(alpha),
        outer * np.sin(beta),
        outer * np.cos(beta),
    ]
    return Rotation.from_quat(np.stack(parts, 1)).as_matrix()


def _select_distinct_poses(poses: np.ndarray, scores: np.ndarray) -> list[int]:
    rotations = poses[:, :3, :3] / np.linalg.norm(poses[:, :3, :1], axis=1, keepdims=True)
    max_trace = 1 + 2 * np.cos(np.radians(10))  # the trace of a rotation by 10 degrees
    selected: list[int] = []
    for index in np.argsort(-scores):
        if len(selected) < _CANDIDATE_POSE_COUNT and all(
            (rotations[index] * rotations[other_index]).sum() < max_trace
            for other_index in selected
        ):
            selected.append(int(index))
    return selected
