"""What preprocessing learns about a scan's position, which every later step needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gambas_app.anatomy import growth
from gambas_app.anatomy.registration import AtlasRegistration
from gambas_app.imaging.volume import Grid, compute_fov_mask


@dataclass(frozen=True, eq=False)
class ScanGeometry:
    """A scan's relation to the aligned space. All but `to_scan` are in aligned coordinates."""

    template: str  # the template's name
    to_scan: np.ndarray  # 4x4, rigid, from aligned to scanner coordinates
    grid: Grid  # 1 mm
    source_grids: Sequence[Grid]  # of the scan, then of the planes fused with it
    fused_with: Sequence[str]  # the names of those planes
    head: AtlasRegistration

    @property
    def from_scan(self) -> np.ndarray:
        """The 4x4 transform from scanner to aligned coordinates."""
        return np.linalg.inv(self.to_scan)

    def make_fov_mask(self) -> np.ndarray:
        """Return the voxels of `grid` that at least one of `source_grids` covers."""
        return np.any([compute_fov_mask(source, self.grid) for source in self.source_grids], axis=0)

    def resolve_age(self, age_months: float | None) -> float:
        """Return `age_months` or, if it is None, the age that the head's volume suggests."""
        return growth.estimate_age_months(self.head.volume_ml) if age_months is None else age_months

    def to_json(self) -> dict[str, Any]:
        """Return the form in which step records store it."""
        return {
            "template": self.template,
            "to_scan": self.to_scan.tolist(),
            "grid": serialize_grid(self.grid),
            "source_grids": [serialize_grid(grid) for grid in self.source_grids],
            "fused_with": list(self.fused_with),
            "head": {
                "age_months": self.head.age_months,
                "similarity": self.head.similarity.tolist(),
                "affine": self.head.affine.tolist(),
                "score": self.head.score,
                "has_large_ventricles": self.head.has_large_ventricles,
            },
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Read `values` as `to_json` writes them."""
        head = values["head"]
        similarity, affine = np.array(head["similarity"]), np.array(head["affine"])
        return cls(
            values["template"],
            np.array(values["to_scan"]),
            parse_grid(values["grid"]),
            [parse_grid(grid) for grid in values["source_grids"]],
            values["fused_with"],
            AtlasRegistration(
                head["age_months"],
                similarity,
                affine,
                head["score"],
                head.get("has_large_ventricles", False),
            ),
        )


def serialize_grid(grid: Grid) -> dict[str, Any]:
    """Return `grid` as JSON values."""
    return {"shape": list(grid.shape), "affine": grid.affine.tolist()}


def parse_grid(values: dict[str, Any]) -> Grid:
    """Read `values` as `serialize_grid` writes them."""
    return Grid(tuple(values["shape"]), np.array(values["affine"]))
