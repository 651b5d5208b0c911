"""Average several subjects' scans into an unbiased, life-size template."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import linalg

from gambas_app.anatomy.growth import get_relative_size
from gambas_app.anatomy.registration import MIN_TEMPLATE_FIT, register_to_atlas
from gambas_app.anatomy.templates import make_starter_grid
from gambas_app.errors import DataError
from gambas_app.imaging.ants_bridge import ResolutionLevel, fit_warp
from gambas_app.imaging.loading import open_image
from gambas_app.imaging.scan import read_scan
from gambas_app.imaging.volume import Grid, Volume, compute_fov_mask

_WARP_ROUNDS = (
    [ResolutionLevel(3, 3, 20), ResolutionLevel(2, 1.5, 8), ResolutionLevel(1, 0, 1)],
    [ResolutionLevel(3, 3, 20), ResolutionLevel(2, 1.5, 15), ResolutionLevel(1, 0, 4)],
)


class AverageTemplate(NamedTuple):
    """The mean `image` of `sources`; None if every scan was excluded."""

    image: Volume | None
    sources: list[str]
    excluded: dict[str, str]  # the reason, by file name


def build_template(paths: Sequence[Path], age_months: float) -> AverageTemplate:
    """Average the T2w scans at `paths`, whose typical age is `age_months`, on a 1 mm grid.

    Each scan is warped to the current mean, and the mean warp is subtracted, so that the
    result has the group's average size and shape and favours no subject.
    """
    affines, medians, excluded = {}, {}, {}
    for path in paths:
        try:
            image = _load_scan(path)
            head = register_to_atlas(image, age_months)
            if head.score < MIN_TEMPLATE_FIT:
                raise DataError(f"Its template fit is {head.score:.2f}, under {MIN_TEMPLATE_FIT}.")
            affines[path] = head.affine
            medians[path] = np.median(
                image.resample_to(head.brain.grid).data[head.brain.data > 0.9]
            )
        except DataError as error:
            excluded[path.name] = str(error)
    if not affines:
        return AverageTemplate(None, [], excluded)
    stretch = np.mean([linalg.polar(affine[:3, :3])[1] for affine in affines.values()], axis=0)
    unstretch = from_matvec(np.linalg.inv(stretch))
    affines = {path: affine @ unstretch for path, affine in affines.items()}
    age_grid = make_starter_grid(age_months)
    grid = age_grid.fit_to_points(age_grid.corners @ stretch)
    mean_image = _compute_mean_image(affines, medians, grid, 2.6 * get_relative_size(age_months))
    return AverageTemplate(mean_image, [path.name for path in affines], excluded)


def _compute_mean_image(
    affines: dict[Path, np.ndarray], medians: dict[Path, float], grid: Grid, warp_spacing: float
) -> Volume:
    warp_grid = grid.with_spacing(warp_spacing)
    points, images = warp_grid.get_points(), []
    for path, affine in affines.items():
        smoothed = _load_scan(path).apply_antialiasing(warp_spacing)
        data = smoothed.resample_to(warp_grid.apply_transform(affine)).data
        images.append(Volume(data / medians[path], warp_grid.affine))
    warps = np.zeros((len(images), *points.shape), np.float32)
    for levels in _WARP_ROUNDS if len(images) > 1 else ():
        warped = [image.sample_at(points + warp) for image, warp in zip(images, warps, strict=True)]
        mean_image = Volume(np.mean(warped, axis=0), warp_grid.affine)
        warps = np.stack([fit_warp([(mean_image, image)], None, levels) for image in images])
        warps -= warps.mean(axis=0)

    # Scans are read again one by one, so that memory does not grow with their number.
    total, scan_counts = np.zeros((2, *grid.shape), np.float32)
    for (path, affine), warp in zip(affines.items(), warps, strict=True):
        displacement = [
            Volume(warp[..., axis], warp_grid.affine).resample_to(grid, extend=True).data
            for axis in range(3)
        ]
        image = _load_scan(path).apply_antialiasing(1.0)
        fov_mask = compute_fov_mask(image.grid, grid.apply_transform(affine))
        scan_points = apply_affine(affine, grid.get_points() + np.stack(displacement, -1))
        total += fov_mask * image.sample_at(scan_points) / medians[path]
        scan_counts += fov_mask
    return Volume(100 * total / np.maximum(scan_counts, 1), grid.affine)


def _load_scan(path: Path) -> Volume:
    return read_scan(open_image(path)).volume
