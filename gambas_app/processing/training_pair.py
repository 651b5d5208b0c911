"""Align a low-field scan with its high-field target, and scale both for the network."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gambas_app.anatomy.coregistration import coregister_image
from gambas_app.anatomy.planes import coregister_planes
from gambas_app.anatomy.registration import register_to_template
from gambas_app.anatomy.templates import TemplateSet
from gambas_app.errors import DataError
from gambas_app.imaging.intensity import IntensityNormalizer, Scaling
from gambas_app.imaging.volume import Interpolation, Volume, compute_fov_mask, find_bounding_box
from gambas_app.processing.coregister import check_pair_fit, resample_reference
from gambas_app.processing.preprocess import resample_scans
from gambas_app.simulation.study import simulate_session

_MARGIN_MM = 30  # around the brain; patches of pure background would teach nothing
_NORMALIZED_BACKGROUND = -1


class TrainingArrays(NamedTuple):
    """Arrays in RAS order, cropped to the brain."""

    images: np.ndarray  # (2, i, j, k) in float16: the input, then the target
    regions: np.ndarray  # (i, j, k): 1 inside both scans' fields of view, 2 inside the brain too


def prepare_training_pair(
    low_field: Sequence[Volume],
    high_field: Volume,
    templates: TemplateSet,
    age_months: float | None,
    scaling: Scaling,
    interpolation: Interpolation,
    seed: int = 0,
) -> TrainingArrays:
    """Register `high_field` to its template and `low_field` to that, as in the paper.

    Several `low_field` planes are fused. If there is none, an axial scan is simulated from
    `high_field` with `seed`. A poor template fit or pair fit raises `DataError`.
    """
    registration = register_to_template(high_field, templates, age_months)
    if "poor-fit" in registration.flags:
        raise DataError(f"High-field scan: {registration.flags['poor-fit']}")
    if not low_field:
        rng = np.random.default_rng(seed)
        low_field = [simulate_session(high_field, 0, ["axial"], rng)[1]["axial"]]
    transform, _, pair_fit = coregister_image(high_field, registration.head, low_field[0])
    if flags := check_pair_fit(pair_fit):
        raise DataError(f"High-field scan: {' '.join(flags.values())}")
    planes, _ = coregister_planes(
        low_field[0],
        registration.head.apply_transform(transform),
        {str(index): plane for index, plane in enumerate(low_field[1:])},
    )

    to_aligned, grid = np.linalg.inv(registration.to_scan), registration.grid
    high_field = high_field.apply_transform(to_aligned)
    sources = [
        source.apply_transform(to_aligned @ np.linalg.inv(transform))
        for source in (low_field[0], *planes.values())
    ]
    fov_mask = compute_fov_mask(high_field.grid, grid) & compute_fov_mask(sources[0].grid, grid)
    brain_mask = registration.head.apply_transform(to_aligned).make_brain_mask(grid)
    regions = Volume(fov_mask * (1 + brain_mask.astype(np.uint8)), grid.affine).reorient().data
    arrays = [
        resample_scans(sources, grid, interpolation).reorient().data,
        # Cubic undershoot would shift the target's min-max scaling.
        np.maximum(resample_reference(high_field, grid).reorient().data, 0),
    ]
    images = np.stack([IntensityNormalizer.fit(data, scaling).normalize(data) for data in arrays])
    images[:, regions == 0] = _NORMALIZED_BACKGROUND
    box = find_bounding_box(regions == 2, _MARGIN_MM)
    return TrainingArrays(images[:, *box].astype(np.float16), regions[box])
