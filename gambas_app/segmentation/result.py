"""The result type of every segmenter."""

import math
from dataclasses import dataclass, field

from gambas_app.anatomy.structures import (
    OTHER_CSF_LABEL,
    STRUCTURES,
    TISSUE_GROUPS,
    TOTAL_INTRACRANIAL,
)
from gambas_app.imaging.volume import Grid, Volume

_MAX_VOXEL_COUNT = 4e6  # intracranial; finer images are downsampled to bound time and memory


def make_label_grid(grid: Grid, volume_ml: float) -> Grid:
    """Return `grid` if its spacing is about 1 mm or finer, and otherwise a 1 mm grid.

    A grid that is too fine for a head of intracranial `volume_ml` is coarsened.
    """
    min_spacing = min((1000 * volume_ml / _MAX_VOXEL_COUNT) ** (1 / 3), 0.95)
    if grid.spacing.max() > 1.05:
        return grid.with_spacing(1.0)
    if grid.spacing.min() >= min_spacing:
        return grid
    return grid.with_spacing(max(min_spacing, grid.spacing.max()))


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A label map, and the volume of each label."""

    labels: Volume  # FreeSurfer label values
    structure_mm3: dict[int, float]  # voxel counts for `unet`; otherwise sums of probabilities
    confidence: dict[str, float] = field(default_factory=dict)  # expected Dice, by tissue group
    version_suffix: str = ""  # appended to the `seg-` entity: "v1" for SynthSeg 1.0

    def get_volumes_mm3(self) -> dict[str, float | None]:
        """Return the total, tissue group and structure volumes in cubic mm, keyed by name.

        If `structure_mm3` lacks `OTHER_CSF_LABEL`, every volume that includes it is None.
        """
        structure_mm3 = dict(sorted(({OTHER_CSF_LABEL: math.nan} | self.structure_mm3).items()))
        group_volumes = {
            name: sum(structure_mm3.get(label, 0) for label in labels)
            for name, labels in TISSUE_GROUPS.items()
        }
        volumes = {
            TOTAL_INTRACRANIAL: sum(structure_mm3.values()),
            **group_volumes,
            **{STRUCTURES[label]: mm3 for label, mm3 in structure_mm3.items()},
        }
        return {
            name: None if math.isnan(mm3) else round(float(mm3), 3) for name, mm3 in volumes.items()
        }
