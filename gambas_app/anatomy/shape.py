"""The deformation that gives a tissue map the proportions and shape of another age."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy import fft, ndimage

from gambas_app.anatomy import growth
from gambas_app.anatomy.head import TissueMap
from gambas_app.anatomy.newborn import load_newborn_fields
from gambas_app.anatomy.tissues import Tissue, make_tissue_indicator
from gambas_app.imaging.volume import Grid, Volume

_FLOW_SHAPE, _FLOW_SPACING_MM = (90, 108, 96), 2.3
_MAX_LOG_SHRINKAGE_PER_STEP = 0.4


@dataclass(frozen=True, eq=False)
class HeadShape:
    """A head's differences from the elderly atlas, apart from its size."""

    log_shrinkage: np.ndarray  # indexed by `Tissue`; see `growth.get_log_shrinkage`
    newborn_weight: float  # see `growth.get_newborn_weight`
    # The change in the lateral ventricles' log shrinkage per mm along x, y and z.
    ventricle_gradient: np.ndarray = field(default_factory=lambda: np.zeros(3, np.float32))

    @classmethod
    def for_age(cls, age_months: float, extra_thinning: float = 0.0) -> Self:
        """Return the typical shape at `age_months`, with `extra_thinning` of the CSF and skull."""
        return cls(
            growth.get_log_shrinkage(age_months, extra_thinning),
            growth.get_newborn_weight(age_months),
        )

    def with_enlarged_ventricles(self, log_ratio: float) -> Self:
        """Return this shape with lateral ventricles `exp(log_ratio)` times the elderly head's."""
        log_shrinkage = self.log_shrinkage.copy()
        log_shrinkage[[Tissue.LATERAL_VENTRICLE, Tissue.THIRD_VENTRICLE]] = (
            -log_ratio,
            -log_ratio / 2,
        )
        return replace(self, log_shrinkage=log_shrinkage)


@dataclass(frozen=True, eq=False)
class HeadWarp:
    """Maps head coordinates (mm from the intracranial centroid, at an adult's size) to a source."""

    flow: Volume  # (i, j, k, 3) displacements
    center: np.ndarray  # the intracranial centroid, before `flow` is added
    scale: float  # the length in the world of `flow` of 1 mm in head coordinates
    newborn_weight: float

    def map_to_source(self, head_points: np.ndarray) -> np.ndarray:
        """Return the source's world coordinates for `head_points` (..., 3)."""
        if self.newborn_weight:
            displacement = load_newborn_fields().displacement.sample_at(head_points)
            head_points = head_points + np.float32(self.newborn_weight) * displacement
        points = (head_points * np.float32(self.scale) + self.center).astype(np.float32, copy=False)
        return points + self.flow.sample_at(points)


def compute_head_warp(source: TissueMap, shape: HeadShape) -> HeadWarp:
    """Return the warp that gives `source` the proportions of `shape`."""
    source_shape = HeadShape.for_age(source.age_months)
    size = growth.get_relative_size(source.age_months)
    grid = Grid.from_center(source.center, _FLOW_SHAPE, size * _FLOW_SPACING_MM)
    log_shrinkage = shape.log_shrinkage - source_shape.log_shrinkage
    shrinkage = source.map_tissue_values(log_shrinkage)
    if shape.ventricle_gradient.any():
        ventricles = source.map_tissue_values(make_tissue_indicator([Tissue.LATERAL_VENTRICLE]))
        indices = np.nonzero(ventricles.data)
        offsets = (ventricles.grid.to_world(np.transpose(indices)) - source.center) / size
        shrinkage.data[indices] += ventricles.data[indices] * (offsets @ shape.ventricle_gradient)
    step_count = max(int(np.ceil(np.abs(log_shrinkage).max() / _MAX_LOG_SHRINKAGE_PER_STEP)), 1)
    flow = _integrate_flow(shrinkage.apply_gaussian(0.8 * size), grid, step_count)

    intracranial = source.intracranial.sample_at(grid.get_points() + flow.data)
    volume_ratio = intracranial.sum() * grid.voxel_mm3 / 1000 / growth.get_typical_icv_ml(np.inf)
    return HeadWarp(
        flow,
        grid.to_world(np.array(ndimage.center_of_mass(intracranial))).astype(np.float32),
        float(volume_ratio ** (1 / 3)),
        shape.newborn_weight - source_shape.newborn_weight,
    )


def _integrate_flow(log_shrinkage: Volume, grid: Grid, step_count: int) -> Volume:
    """Return the displacement from the deformed head on `grid` to the world of `log_shrinkage`.

    Each step follows the curl-free flow whose divergence is the shrinkage. Unlike eroding labels,
    that keeps every sulcus open and preserves cortical thickness.
    """
    spacing, points = grid.spacing[0], grid.get_points()
    frequencies = [
        *(fft.fftfreq(n, spacing) for n in grid.shape[:2]),
        fft.rfftfreq(grid.shape[2], spacing),
    ]
    wavenumbers = 2 * np.pi * np.stack(np.meshgrid(*frequencies, indexing="ij"))
    squared_norm = np.maximum(np.square(wavenumbers).sum(0), 1e-12)
    divergence_to_flow = (-1j * wavenumbers / squared_norm / step_count).astype(np.complex64)
    displacement = Volume(np.zeros_like(points), grid.affine)
    for _ in range(step_count):
        spectrum = fft.rfftn(log_shrinkage.sample_at(points + displacement.data))
        step = np.stack(
            [fft.irfftn(spectrum * axis, grid.shape) for axis in divergence_to_flow], -1
        )
        displacement = displacement.with_data(step + displacement.sample_at(points + step))
    return displacement
