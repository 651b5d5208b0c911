"""Tissue maps of heads: label maps, and the probabilistic atlas."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from gambas_app.anatomy.growth import ELDERLY_MONTHS
from gambas_app.anatomy.tissues import INTRACRANIAL, Tissue, make_tissue_indicator
from gambas_app.imaging.volume import Volume


@dataclass(frozen=True, eq=False)
class TissueMap:
    """A label map of `Tissue` values, or an atlas of each voxel's most probable tissues."""

    tissues: Volume  # (i, j, k), or for an atlas (i, j, k, rank)
    probabilities: np.ndarray | None = None  # an atlas's probabilities, in the same shape
    is_right: np.ndarray | None = None  # a label map's right hemisphere, (i, j, k)
    texture: np.ndarray | None = None  # a real image's signal relative to its tissue's, (i, j, k)
    age_months: float = ELDERLY_MONTHS

    def map_tissue_values(self, values: np.ndarray) -> Volume:
        """Return an image of `values[tissue]`, weighted by probability for an atlas."""
        data = values[self.tissues.data]
        if self.probabilities is not None:
            data = np.einsum("ijkt,ijkt->ijk", data, self.probabilities)
        return self.tissues.with_data(data)

    @cached_property
    def intracranial(self) -> Volume:
        """The probability that each voxel is intracranial."""
        return self.map_tissue_values(make_tissue_indicator(INTRACRANIAL))

    @cached_property
    def center(self) -> np.ndarray:
        """The world coordinates of the intracranial centroid."""
        return self.tissues.grid.to_world(np.array(ndimage.center_of_mass(self.intracranial.data)))

    @cached_property
    def sulci(self) -> np.ndarray:
        """Each voxel's volume fraction of a 1 mm sheet between sulcal banks (label maps only)."""
        labels = self.tissues.data
        depth = self.tissues.with_data(ndimage.distance_transform_edt(labels != Tissue.WHITE))
        # The depth's gradient changes from 1 to -1 there. Smaller changes are discretisation error.
        curvature = -ndimage.laplace(depth.apply_gaussian(0.6).data)
        return np.maximum(curvature - 0.15, 0) / 1.5 * (labels == Tissue.CORTEX)

    def precompute_properties(self) -> None:
        """Compute the cached properties that simulation would otherwise compute on first use."""
        _ = self.center, self.probabilities is None and self.sulci
