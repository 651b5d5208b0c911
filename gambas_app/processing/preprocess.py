"""Register a low-field scan to its template, fuse its planes and resample it to 1 mm."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gambas_app.anatomy import growth
from gambas_app.anatomy.planes import coregister_planes
from gambas_app.anatomy.registration import (
    check_registration,
    register_to_atlas,
    register_to_template,
)
from gambas_app.anatomy.templates import TemplateSet
from gambas_app.errors import DataError
from gambas_app.imaging.loading import open_image
from gambas_app.imaging.scan import CheckedScan, Flags, read_scan
from gambas_app.imaging.volume import Grid, Interpolation, Volume
from gambas_app.processing.geometry import ScanGeometry


class PreprocessedScan(NamedTuple):
    """The 1 mm `image` that the model sees, with its geometry and QC flags."""

    image: Volume
    geometry: ScanGeometry
    flags: Flags


def preprocess_scan(
    scan: CheckedScan,
    templates: TemplateSet | None,
    age_months: float | None,
    interpolation: Interpolation = "cubic",
    other_planes: Mapping[str, Path] | None = None,
) -> PreprocessedScan:
    """Align `scan` rigidly to the one of `templates` for `age_months`, and resample it to 1 mm.

    With no `templates`, the head keeps its pose, on a grid along the scan's own axes.
    `other_planes` are files, by name, to fuse with it; one that is unusable is flagged and
    excluded. `interpolation` applies if nothing is fused.
    """
    volume = scan.volume
    if templates is None:
        head = register_to_atlas(volume, age_months)
        template_name, to_scan, grid = "none", np.eye(4), volume.grid.with_spacing(1.0)
        flags = scan.flags | check_registration(volume, head, age_months)
    else:
        registration = register_to_template(volume, templates, age_months)
        head, template_name = registration.head, registration.template.name
        to_scan, grid = registration.to_scan, registration.grid
        flags = scan.flags | registration.flags | check_age(head.volume_ml, age_months)

    planes, read_flags = _read_planes(other_planes or {})
    planes, plane_flags = coregister_planes(volume, head, planes)
    from_scan = np.linalg.inv(to_scan)
    sources = [source.apply_transform(from_scan) for source in (volume, *planes.values())]
    geometry = ScanGeometry(
        template_name,
        to_scan,
        grid,
        [source.grid for source in sources],
        list(planes),
        head.apply_transform(from_scan),
    )
    image = resample_scans(sources, grid, interpolation)
    return PreprocessedScan(image, geometry, flags | read_flags | plane_flags)


def resample_scans(scans: Sequence[Volume], grid: Grid, interpolation: Interpolation) -> Volume:
    """Fuse coregistered `scans` on `grid`, or resample a single one with `interpolation`."""
    if len(scans) == 1:
        return scans[0].resample_to(grid, interpolation)
    from gambas_app.imaging.forward_model import fuse_scans  # imports torch

    return fuse_scans(scans, grid)


def check_age(volume_ml: float, age_months: float | None) -> Flags:
    """Flag a missing `age_months`, or an intracranial `volume_ml` that does not suit it."""
    flags = growth.check_head_size(volume_ml, age_months)
    if age_months is None:
        flags["no-age"] = (
            f"No age is known, so the template was chosen by head size ({volume_ml:.0f} ml). "
            "Add it to scans.tsv, sessions.tsv or participants.tsv; for one file, give --age-months."
        )
    return flags


def _read_planes(paths: Mapping[str, Path]) -> tuple[dict[str, Volume], Flags]:
    planes, flags = {}, Flags()
    for name, path in paths.items():
        try:
            planes[name], plane_flags = read_scan(open_image(path))
            flags |= {code: f"{name}: {message}" for code, message in plane_flags.items()}
        except DataError as error:
            flags["plane-unreadable"] = f"Not fused: {error}"
    return planes, flags
