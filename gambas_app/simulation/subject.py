"""The random parameters of a simulated subject, and rendering of its high-resolution T2w image."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from gambas_app.anatomy import growth
from gambas_app.anatomy.head import TissueMap
from gambas_app.anatomy.newborn import sample_newborn_signal
from gambas_app.anatomy.shape import HeadShape, compute_head_warp
from gambas_app.anatomy.tissues import BRAIN_TISSUE, INTRACRANIAL, Tissue, make_tissue_indicator
from gambas_app.imaging.separable import draw_smooth_noise
from gambas_app.imaging.volume import Grid, Volume
from gambas_app.simulation.cortex import dilate_cerebellum, vary_cortex

_DEFORMATION_GRID = Grid.from_center(np.zeros(3), (41, 41, 41), 8.0)
_VENTRICULOMEGALY_PROBABILITY = 0.1
_MIN_SULCUS_CSF_FRACTION = 0.6  # above which a voxel of cortex is labelled as CSF
# Groups of tissues that vary together in volume, and the SD of its logarithm.
_VOLUME_VARIATION = {
    (Tissue.LATERAL_VENTRICLE, Tissue.THIRD_VENTRICLE): 0.35,
    (Tissue.CSF,): 0.3,
    (Tissue.BONE, Tissue.MARROW): 0.3,
    (Tissue.CEREBELLAR_WHITE, Tissue.CEREBELLAR_CORTEX): 0.11,
    (Tissue.THALAMUS,): 0.11,
    (Tissue.CAUDATE, Tissue.ACCUMBENS): 0.11,
    (Tissue.PUTAMEN, Tissue.PALLIDUM): 0.11,
    (Tissue.HIPPOCAMPUS, Tissue.AMYGDALA): 0.11,
    (Tissue.BRAINSTEM, Tissue.VENTRAL_DC): 0.11,
}


@dataclass(frozen=True, eq=False)
class SubjectParameters:
    """The random parameters of a head, which are drawn separately from rendering it."""

    age_months: float
    volume_ml: float  # intracranial
    shape: HeadShape
    proportions: np.ndarray  # scale along x, y and z; a negative x mirrors the head
    signal: np.ndarray  # T2w intensity, indexed by `Tissue`
    texture: np.ndarray  # relative variation within tissues, at three scales
    blur_sigma_mm: float  # Gaussian sigma of the blur
    lesions: int  # count
    has_scalp: bool
    seed: int
    sulcus_mm: float = 0.0  # width of CSF between sulcal banks that touch in the label map
    has_varied_cortex: bool = False  # whether the cerebral and cerebellar surfaces are moved

    @classmethod
    def draw_typical(
        cls, rng: np.random.Generator, age_months: float, lesion_count: int = 0
    ) -> Self:
        """Draw a head from the typical range for `age_months`, with `lesion_count` lesions."""
        proportions = np.exp(rng.normal(0, 0.03, 3))
        signal = growth.get_t2w_intensities(age_months)
        return cls(
            age_months=age_months,
            volume_ml=growth.get_typical_icv_ml(age_months) * np.exp(rng.normal(0, 0.06)),
            shape=HeadShape.for_age(age_months, rng.uniform(-0.15, 0.1)),
            proportions=proportions / proportions.prod() ** (1 / 3),
            signal=signal * np.exp(rng.normal(0, 0.03, len(signal))).astype(np.float32),
            texture=np.array([0.02, 0.02, 0.02]),
            blur_sigma_mm=0.4,
            lesions=lesion_count,
            has_scalp=True,
            seed=int(rng.integers(2**31)),
        )

    @classmethod
    def draw_varied(cls, rng: np.random.Generator, age_months: float) -> Self:
        """Draw a head of `age_months` from a much wider range, for domain randomisation."""
        typical = cls.draw_typical(rng, age_months)
        signal = typical.signal * np.exp(rng.normal(0, rng.uniform(0, 0.1), len(Tissue)))
        # Echo time determines CSF-to-brain contrast, and fat suppression the scalp's signal.
        signal = signal ** rng.uniform(0.5, 1.35)
        signal[Tissue.CSF] *= rng.uniform(0.75, 1)
        signal[Tissue.SOFT_TISSUE :] *= np.exp(rng.normal(0, 0.4, len(Tissue) - Tissue.SOFT_TISSUE))
        is_blurred = rng.random() < 0.3
        return cls(
            age_months=age_months,
            volume_ml=typical.volume_ml * rng.uniform(0.7, 1.15),
            shape=_draw_varied_shape(rng, age_months),
            proportions=typical.proportions * [rng.choice([-1, 1]), 1, 1],
            signal=signal.astype(np.float32),
            texture=rng.uniform(0, (0.03, 0.05, 0.07)) * (0.5 if is_blurred else 1),
            blur_sigma_mm=rng.uniform(0.6, 1.4) if is_blurred else rng.uniform(0.25, 0.6),
            lesions=int(rng.choice([0, 2, 6, 20], p=[0.45, 0.25, 0.2, 0.1])),
            has_scalp=bool(rng.random() < 0.5),
            seed=typical.seed,
        )


def _draw_varied_shape(rng: np.random.Generator, age_months: float) -> HeadShape:
    shape = HeadShape.for_age(age_months, rng.uniform(-0.4, 0.4))
    for tissues, log_sd in _VOLUME_VARIATION.items():
        shape.log_shrinkage[list(tissues)] += rng.normal(0, log_sd)
    shape = replace(shape, ventricle_gradient=rng.normal(0, (0.008, 0.005, 0)))
    if rng.random() < _VENTRICULOMEGALY_PROBABILITY:
        return shape.with_enlarged_ventricles(rng.uniform(0.2, 2.8))
    return shape


@dataclass(frozen=True, eq=False)
class Lesion:
    """An ellipsoid at the world coordinates `center`, in which the signal is scaled."""

    center: np.ndarray
    axes: np.ndarray  # 3x3, from the unit ball to the lesion, in mm
    factor: float  # multiplies the signal
    edge_fraction: float = 0.15  # width of its border, as a fraction of its radius

    @classmethod
    def draw(cls, rng: np.random.Generator, center: np.ndarray) -> Self:
        """Draw a hyperintense or hypointense lesion at `center`, about 1.5 to 14 mm in radius."""
        radii = np.exp(rng.uniform(np.log(1.5), np.log(14)) + rng.normal(0, 0.3, 3))
        axes = Rotation.random(rng=rng).as_matrix() * radii
        factor = rng.uniform(1.2, 2.8) if rng.random() < 0.7 else rng.uniform(0.3, 0.8)
        return cls(center, axes, factor, rng.uniform(0.15, 0.6))

    @classmethod
    def draw_small(cls, rng: np.random.Generator, center: np.ndarray) -> Self:
        """Draw a lesion at `center` that is a few millimetres wide and often has low contrast."""
        radii = rng.uniform(1.3, 4) * np.exp(rng.normal(0, 0.25, 3))
        axes = Rotation.random(rng=rng).as_matrix() * radii
        factor = rng.uniform(1.15, 2.1) if rng.random() < 0.8 else rng.uniform(0.4, 0.85)
        return cls(center, axes, factor, rng.uniform(0.5, 1))

    def compute_weights(self, points: np.ndarray) -> np.ndarray:
        """Return the weight at world `points` (..., 3): 1 inside, falling to 0 at the border."""
        radius = np.linalg.norm((points - self.center) @ np.linalg.inv(self.axes).T, axis=-1)
        return np.clip((1 - radius) / self.edge_fraction + 0.5, 0, 1).astype(np.float32)


def render_head(head: TissueMap, subject: SubjectParameters, grid: Grid) -> tuple[Volume, Volume]:
    """Render the T2w image and `Tissue` labels of `subject`, with the anatomy of `head`.

    `grid` must have voxels of about 1 mm. The intracranial centroid is the world's origin.
    """
    return render_sided_head(head, subject, grid)[:2]


def render_sided_head(
    head: TissueMap, subject: SubjectParameters, grid: Grid
) -> tuple[Volume, Volume, np.ndarray]:
    """Return the results of `render_head`, and the mask of the right hemisphere on `grid`."""
    rng = np.random.default_rng(subject.seed)
    scale = (subject.volume_ml / growth.get_typical_icv_ml(growth.ADULT_MONTHS)) ** (1 / 3)
    # The warp is smooth, so half resolution suffices.
    coarse_grid = Grid(tuple(n // 2 + 1 for n in grid.shape), grid.affine @ np.diag([2, 2, 2, 1]))
    head_points = deform_points(
        coarse_grid.get_points() / (scale * subject.proportions).astype(np.float32), rng
    )
    warp = compute_head_warp(head, subject.shape)
    points, log_signal = (
        Volume(field, coarse_grid.affine).resample_to(grid, extend=True).data
        for field in (
            warp.map_to_source(head_points),
            sample_newborn_signal(head_points, subject.age_months),
        )
    )
    box = find_enclosing_box(head.tissues.grid, points)
    image, tissues = _render_tissue_signal(head, box, subject, rng)
    data = image.apply_gaussian(subject.blur_sigma_mm * warp.scale / scale).sample_at(points)
    labels = tissues.sample_at(points, "nearest")
    data *= np.exp(log_signal * BRAIN_TISSUE[labels])
    is_right = (
        points[..., 0] > head.center[0]
        if head.is_right is None
        else head.tissues.with_data(head.is_right).sample_at(points, "nearest")
    )
    is_mirrored = bool(subject.proportions[0] < 0)
    return Volume(data, grid.affine), Volume(labels, grid.affine), is_right ^ is_mirrored


def find_enclosing_box(grid: Grid, points: np.ndarray) -> tuple[slice, ...]:
    """Return the slices of `grid` that enclose smoothly varying world `points` (i, j, k, 3)."""
    indices = grid.to_index(points[::4, ::4, ::4].reshape(-1, 3))
    return tuple(
        slice(int(np.clip(low - 10, 0, size - 2)), max(int(high) + 11, 2))
        for low, high, size in zip(indices.min(0), indices.max(0), grid.shape, strict=True)
    )


def deform_points(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Displace `points` by a smooth random field of 1 to 2 mm, to vary the head's shape."""
    fields = [
        sum(
            amplitude_mm * draw_smooth_noise(rng, _DEFORMATION_GRID.shape, feature_size)
            for amplitude_mm, feature_size in ((1.5, 6), (0.8, 2))
        )
        for _ in range(3)
    ]
    return points + Volume(np.stack(fields, -1), _DEFORMATION_GRID.affine).sample_at(points)


def _render_tissue_signal(
    head: TissueMap, box: tuple[slice, ...], subject: SubjectParameters, rng: np.random.Generator
) -> tuple[Volume, Volume]:
    tissues = head.tissues.crop_to(box)
    labels = tissues.data
    if subject.has_varied_cortex:
        labels = vary_cortex(labels, subject.age_months, rng)
        labels = dilate_cerebellum(labels, subject.age_months, rng)
    signal = (
        subject.signal
        if subject.has_scalp
        else subject.signal * make_tissue_indicator(INTRACRANIAL)
    )
    fields = [
        draw_smooth_noise(rng, labels.shape, feature_size) for feature_size in (1.6, 5.0, 18.0)
    ]
    variation = sum(
        float(amplitude) * field for amplitude, field in zip(subject.texture, fields, strict=True)
    )
    # Myelination is heterogeneous, and the CSF label includes membranes and vessels.
    texture_gain = np.ones(len(Tissue), np.float32)
    texture_gain[[Tissue.WHITE, Tissue.CSF]] = 1.4, 2.5
    texture_gain[Tissue.SOFT_TISSUE :] = 4
    data = signal[labels]
    if head.texture is not None:
        data *= head.texture[box]
    if subject.sulcus_mm:
        csf_fraction = np.minimum(head.sulci[box] * subject.sulcus_mm * np.exp(0.4 * fields[2]), 1)
        csf_fraction *= labels == Tissue.CORTEX
        data += (signal[Tissue.CSF] - data) * csf_fraction
        labels = np.where(csf_fraction > _MIN_SULCUS_CSF_FRACTION, np.uint8(Tissue.CSF), labels)
    image = tissues.with_data(data * np.exp(variation * texture_gain[labels]))
    brain_mask = BRAIN_TISSUE[labels]
    lesions = draw_lesions(image.grid, brain_mask, subject.lesions, rng)
    add_lesions(image, brain_mask, lesions, subject.signal[Tissue.LATERAL_VENTRICLE], fields[1])
    return image, tissues.with_data(labels)


def draw_lesions(
    grid: Grid, brain_mask: np.ndarray, count: int, rng: np.random.Generator
) -> list[Lesion]:
    """Draw `count` lesions whose centres are inside `brain_mask`, which is on `grid`."""
    return [
        Lesion.draw(rng, center) for center in draw_mask_points(grid, brain_mask, count, 3, rng)
    ]


def draw_mask_points(
    grid: Grid, mask: np.ndarray, count: int, stride: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw `count` world points from `mask` on `grid`, subsampled by `stride` along each axis.

    An empty mask gives no points.
    """
    indices = np.argwhere(mask[::stride, ::stride, ::stride]) * stride
    return grid.to_world(rng.choice(indices, count) if len(indices) else indices)


def add_lesions(
    image: Volume,
    brain_mask: np.ndarray,
    lesions: list[Lesion],
    max_signal: float,
    noise: np.ndarray,
) -> None:
    """Apply `lesions` to `image` in place, inside `brain_mask` and up to `max_signal`.

    The smooth random field `noise` makes their borders irregular.
    """
    data = image.data
    for lesion in lesions:
        center_index = np.rint(image.grid.to_index(lesion.center)).astype(int)
        radius_voxels = int(1.6 * np.linalg.norm(lesion.axes, 2) / image.grid.spacing.min()) + 2
        box = tuple(
            slice(max(index - radius_voxels, 0), index + radius_voxels) for index in center_index
        )
        perturbed_points = (
            image.crop_to(box).grid.get_points() + 0.08 * radius_voxels * noise[box][..., None]
        )
        lesion_signal = np.minimum(data[box] * lesion.factor, max_signal)
        data[box] += (
            (lesion_signal - data[box]) * lesion.compute_weights(perturbed_points) * brain_mask[box]
        )
