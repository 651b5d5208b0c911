"""Simulation of a low-field acquisition from a simulated or real high-resolution image."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from nibabel.affines import from_matvec
from scipy import fft, ndimage
from scipy.spatial.transform import Rotation

from gambas_app.imaging.intensity import compute_robust_max
from gambas_app.imaging.separable import apply_axis_matrices, draw_smooth_noise, make_profile_matrix
from gambas_app.imaging.volume import Grid, Volume, make_centered_transform

SLICE_AXIS = {"sagittal": 0, "coronal": 1, "axial": 2}
FIELD_OF_VIEW_MM = np.array([180, 220, 200])  # of the Hyperfine Swoop
_MOTION_POSE_COUNT = 5


@dataclass(frozen=True, eq=False)
class Acquisition:
    """The parameters of one scan. The defaults approximate a Hyperfine Swoop T2w sequence."""

    plane: str = "axial"
    pixel_mm: float = 1.5
    slice_mm: float = 5.0
    pixel_blur_mm: float = 0.8  # Gaussian sigma
    slice_blur_mm: float = 1.2  # Gaussian sigma, convolved with a box of width `slice_box_mm`
    slice_box_mm: float = 5.0
    noise: float = 0.02  # Rician SD, as a fraction of the image's robust maximum
    noise_sigma_pixels: float = 0.5  # sigma in pixels: reconstruction smooths the noise in plane
    rotation_degrees: np.ndarray = field(default_factory=lambda: np.zeros(3))  # rotation vector
    shift_mm: np.ndarray = field(default_factory=lambda: np.zeros(3))
    motion: float = 0.0  # SD, in mm and degrees, of the head's movements during the scan
    seed: int = 0

    @classmethod
    def draw_typical(cls, rng: np.random.Generator, plane: str = "axial") -> Self:
        """Draw a Swoop acquisition in `plane`, with typical noise and head pose."""
        return cls(
            plane=plane,
            pixel_blur_mm=0.55,
            noise=rng.uniform(0.006, 0.02),
            rotation_degrees=rng.normal(0, 7, 3),
            shift_mm=rng.normal(0, 5, 3),
            seed=int(rng.integers(2**31)),
        )

    @classmethod
    def draw_varied(cls, rng: np.random.Generator) -> Self:
        """Draw from wide ranges, because a model trained on one blur generalises poorly."""
        is_typical = rng.random() < 0.6
        pixel_mm = rng.uniform(1.45, 1.65) if is_typical else rng.uniform(1.1, 2.1)
        slice_mm = 5.0 if is_typical else rng.uniform(2.0, 6.5)
        sigma = slice_mm * rng.uniform(0.29, 0.43)
        box_mm = rng.random() * min(slice_mm, 3.2 * sigma)
        return cls(
            plane=str(rng.choice(list(SLICE_AXIS), p=[0.1, 0.1, 0.8])),
            pixel_mm=pixel_mm,
            slice_mm=slice_mm,
            pixel_blur_mm=pixel_mm * rng.uniform(0.33, 0.65),
            slice_blur_mm=float(np.sqrt(sigma**2 - box_mm**2 / 12)),
            slice_box_mm=box_mm,
            noise=rng.uniform(0.003, 0.055),
            noise_sigma_pixels=rng.choice([0, rng.uniform(0.3, 0.8)]),
            rotation_degrees=rng.normal(0, rng.choice([0, 4, 12], p=[0.3, 0.35, 0.35]), 3),
            seed=int(rng.integers(2**31)),
        )

    def with_denoising(self, rng: np.random.Generator) -> Self:
        """Mimic the Swoop's learned reconstruction, with less in-plane blur and noise."""
        blur = self.pixel_mm * rng.uniform(0.22, 0.42)
        return replace(self, pixel_blur_mm=blur, noise=rng.uniform(0.001, 0.012))

    def draw_repeat(self, rng: np.random.Generator, plane: str) -> Self:
        """Draw another acquisition of the same session in `plane`, after a small head movement."""
        return replace(
            self,
            plane=plane,
            rotation_degrees=self.rotation_degrees + rng.normal(0, 2, 3),
            shift_mm=self.shift_mm + rng.normal(0, 1.5, 3),
            seed=int(rng.integers(2**31)),
        )

    def get_pose(self, center: np.ndarray) -> np.ndarray:
        """Return the 4x4 transform from the image's world to the scanner's, about `center`."""
        rotation = Rotation.from_rotvec(self.rotation_degrees, degrees=True).as_matrix()
        return make_centered_transform(center, rotation, self.shift_mm)


def apply_bias_field(image: Volume, rng: np.random.Generator, strength: float = 0.08) -> Volume:
    """Multiply `image` by a smooth random field whose logarithm has an SD of `strength`."""
    field = draw_smooth_noise(rng, image.grid.shape, 70 / image.grid.spacing.mean())
    return image.with_data(image.data * np.exp(np.float32(strength) * field))


def apply_low_field_contrast(image: Volume, rng: np.random.Generator) -> Volume:
    """Remap `image` to 64 mT contrast: less between tissues, and more for CSF (long echo time)."""
    robust_max = compute_robust_max(image.data)
    input_levels = np.array([0, 0.25, 0.65, 1, 10])
    output_levels = np.array([0, rng.uniform(0.18, 0.23), rng.uniform(0.46, 0.56), 1, 10])
    return image.with_data(
        np.interp(image.data, robust_max * input_levels, robust_max * output_levels).astype("f4")
    )


def apply_long_echo_contrast(image: Volume, rng: np.random.Generator) -> Volume:
    """Raise `image` to a random power, increasing CSF-to-brain contrast as in the real scan."""
    return image.with_data(image.data ** np.float32(rng.uniform(1, 1.6)))


def simulate_acquisition(
    image: Volume, acquisition: Acquisition, fov_mm: np.ndarray | None = None
) -> Volume:
    """Simulate a scan of the 1 mm `image` with the parameters of `acquisition`.

    `fov_mm` is the field of view along x, y and z. If it is None, the scan covers all of `image`
    and replicates its edge voxels instead of padding with zeros.
    """
    rng = np.random.default_rng(acquisition.seed)
    center = image.grid.center
    posed = image.apply_transform(acquisition.get_pose(center))
    corners = posed.grid.corners if fov_mm is None else center + np.outer([-0.5, 0.5], fov_mm)
    fine_grid = Grid((1, 1, 1), from_matvec(np.eye(3), image.affine[:3, 3])).fit_to_points(corners)

    is_slice_axis = np.arange(3) == SLICE_AXIS[acquisition.plane]
    spacing = np.where(is_slice_axis, acquisition.slice_mm, acquisition.pixel_mm)
    sigma = np.where(is_slice_axis, acquisition.slice_blur_mm, acquisition.pixel_blur_mm)
    offset_mm = rng.random(3) * spacing
    profiles = [
        make_profile_matrix(np.arange(start, size - 1, step), np.arange(size), blur, box)
        for start, size, step, blur, box in zip(
            offset_mm,
            fine_grid.shape,
            spacing,
            sigma,
            is_slice_axis * acquisition.slice_box_mm,
            strict=True,
        )
    ]

    def simulate_pose(motion_transform: np.ndarray) -> np.ndarray:
        return apply_axis_matrices(
            posed.apply_transform(motion_transform)
            .resample_to(fine_grid, extend=fov_mm is None)
            .data,
            profiles,
        )

    data = simulate_pose(np.eye(4))
    if acquisition.motion:
        rotation_vectors, translations = rng.normal(
            0, acquisition.motion, (2, _MOTION_POSE_COUNT - 1, 3)
        )
        matrices = Rotation.from_rotvec(rotation_vectors, degrees=True).as_matrix()
        moved_scans = [
            simulate_pose(make_centered_transform(center, *motion))
            for motion in zip(matrices, translations, strict=True)
        ]
        data = _mix_phase_encodes(
            [data, *moved_scans], int(np.flatnonzero(~is_slice_axis)[-1]), rng
        )

    noise = rng.standard_normal((2, *data.shape), dtype=np.float32)
    noise = ndimage.gaussian_filter(noise, (0, *(acquisition.noise_sigma_pixels * ~is_slice_axis)))
    noise *= acquisition.noise * compute_robust_max(image.data) / noise.std()
    data = np.hypot(data + noise[0], noise[1]).astype(np.float32)
    return Volume(data, fine_grid.affine @ from_matvec(np.diag(spacing), offset_mm))


def _mix_phase_encodes(
    pose_scans: list[np.ndarray], readout_axis: int, rng: np.random.Generator
) -> np.ndarray:
    """Take each k-space line from a random one of `pose_scans`, causing blur and ghosting."""
    spectra = np.stack([fft.fftn(scan) for scan in pose_scans])
    line_shape = [1 if axis == readout_axis else n for axis, n in enumerate(pose_scans[0].shape)]
    pose_indices = rng.integers(len(pose_scans), size=(1, *line_shape))
    return np.abs(fft.ifftn(np.take_along_axis(spectra, pose_indices, 0)[0]))
