"""Rigid registration of scans to an age-specific template.

Each scan is first registered to the bundled atlas, regardless of the template. That provides a
brain mask, the head size, a fit score on a common scale, and the initial transform for the
requested registration.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import linalg, ndimage
from scipy.spatial.transform import Rotation

from gambas_app.anatomy import growth
from gambas_app.anatomy.templates import (
    STARTER,
    AgeTemplate,
    Template,
    TemplateSet,
    make_starter_grid,
    render_age_template,
)
from gambas_app.errors import DataError
from gambas_app.imaging.ants_bridge import LinearKind, ResolutionLevel, fit_linear
from gambas_app.imaging.intensity import compute_robust_max
from gambas_app.imaging.loading import open_image
from gambas_app.imaging.qc_thresholds import (
    MAX_HEAD_ROTATION_DEGREES,
    MIN_BRAIN_COVERAGE,
    MIN_COVERAGE_BRAIN_PROBABILITY,
    MIN_COVERAGE_INTENSITY_FRACTION,
    MIN_TEMPLATE_FIT,
)
from gambas_app.imaging.scan import Flags, read_scan
from gambas_app.imaging.search import HeadFeatures, PoseSearch
from gambas_app.imaging.volume import Grid, Volume, compute_fov_mask, find_bounding_box

_MIN_ICV_ML, _MAX_ICV_ML = 80, 5000
_FALLBACK_AGES_MONTHS = (36.0, 0.0)
_CONFIDENT_FIT = 0.55  # a score above which a match needs no further search
# A head that fits both templates about equally has ventricles several times the typical size.
_LARGE_VENTRICLE_TOLERANCE = 0.05
_BRAIN_MARGIN_MM = 10


@dataclass(frozen=True, eq=False)
class AtlasRegistration:
    """The transforms from the age template of `age_months` to a scan, and their fit `score`."""

    age_months: float
    similarity: np.ndarray  # from the age template's world to the scan's
    affine: np.ndarray  # the same mapping with 12 degrees of freedom
    score: float
    has_large_ventricles: bool = False  # whether the template with hydrocephalus was chosen

    def apply_transform(self, transform: np.ndarray) -> "AtlasRegistration":
        """Return the registration of the scan after the 4x4 world `transform` is applied to it."""
        return replace(self, similarity=transform @ self.similarity, affine=transform @ self.affine)

    @property
    def is_confident(self) -> bool:
        """Whether the fit is good enough to tell where the brain ends."""
        return self.score > _CONFIDENT_FIT and not self.has_large_ventricles

    @property
    def template(self) -> AgeTemplate:
        """The age template that was fitted, in its own world."""
        return render_age_template(self.age_months, None, self.has_large_ventricles)

    @cached_property
    def brain(self) -> Volume:
        """The intracranial probability map, in the scan's world."""
        return render_age_template(self.age_months).brain.apply_transform(self.affine)

    @property
    def region(self) -> Volume:
        """The mask of the brain and skull that registration compares, in the scan's world."""
        return _make_region_mask(self.age_months).apply_transform(self.affine)

    @property
    def core(self) -> Volume:
        """The mask of the brain's interior, in the scan's world."""
        return _make_core_mask(self.age_months).apply_transform(self.affine)

    @property
    def volume_ml(self) -> float:
        """The estimated intracranial volume."""
        return float(self.brain.data.sum() * self.brain.grid.voxel_mm3 / 1000)

    def make_brain_mask(self, grid: Grid) -> np.ndarray:
        """Return the boolean intracranial mask on `grid`."""
        return self.brain.resample_to(grid).data > 0.5

    def get_brain_points(self) -> np.ndarray:
        """Return the world coordinates (n, 3) of every seventh intracranial voxel."""
        return self.brain.grid.to_world(np.argwhere(self.brain.data > 0.5)[::7])


@dataclass(frozen=True, eq=False)
class TemplateRegistration:
    """A scan's rigid alignment to `template`, with its output grid and quality flags."""

    template: Template
    to_scan: np.ndarray  # rigid, from the aligned world to the scan's
    grid: Grid  # 1 mm, in the aligned world
    head: AtlasRegistration
    flags: Flags


class _TemplateFile(NamedTuple):
    grid: Grid  # 1 mm
    features: HeadFeatures
    head: AtlasRegistration


def register_to_atlas(scan: Volume, age_months: float | None) -> AtlasRegistration:
    """Register the atlas at `age_months` to `scan`, or raise `DataError` if it has no head.

    If `age_months` is None, the age is estimated from the head size.
    """
    features = HeadFeatures(scan)
    registration = _fit_age_template(features, age_months, has_large_ventricles=False)
    if registration.score < _CONFIDENT_FIT:
        # Large ventricles fit the usual template poorly, and can be mistaken for a whole head.
        candidate = _fit_age_template(features, age_months, has_large_ventricles=True)
        if candidate.score > max(registration.score - _LARGE_VENTRICLE_TOLERANCE, MIN_TEMPLATE_FIT):
            registration = candidate
    if not _MIN_ICV_ML < registration.volume_ml < _MAX_ICV_ML:
        raise DataError(
            f"No head was detected: the fitted intracranial volume is {registration.volume_ml:.0f} ml, "
            f"expected {_MIN_ICV_ML} to {_MAX_ICV_ML} ml. "
            "Check that the image is a T2w scan of a complete head."
        )
    return registration


def _fit_age_template(
    features: HeadFeatures, age_months: float | None, has_large_ventricles: bool
) -> AtlasRegistration:
    attempts = []
    # Contrast reverses in the first year, so the search can fail with the wrong age's template.
    known_ages = () if age_months is None else (age_months,)
    # Large ventricles dominate the fit at any contrast, so they need no other age.
    fallback_ages = () if has_large_ventricles and known_ages else _FALLBACK_AGES_MONTHS
    for months in (*known_ages, *fallback_ages):
        template_months = STARTER.select_for_age(months).youngest_months
        search = _make_pose_search(template_months, has_large_ventricles)
        pose = search.find_transform(features)
        attempts.append((search.score_transform(features, pose), template_months, pose))
        if attempts[-1][0] > _CONFIDENT_FIT:
            break
    _, searched_months, initial_transform = max(attempts, key=lambda attempt: attempt[0])
    if age_months is None:
        age_months = growth.estimate_age_months(
            growth.get_typical_icv_ml(searched_months) * np.linalg.det(initial_transform)
        )
    template_months = STARTER.select_for_age(age_months).youngest_months
    initial_transform = initial_transform @ _make_age_scaling(template_months, searched_months)
    search = _make_pose_search(template_months, has_large_ventricles)
    atlas_features, region = search.template_features, _make_region_mask(template_months)
    similarity = _register_features(
        atlas_features, region, features, initial_transform, "Similarity"
    )
    affine = _register_features(atlas_features, region, features, similarity, "Affine")
    # A phantom can match the outline, so the score also requires the interior to match.
    core_mask = _make_core_mask(template_months)
    scores = [
        max(region_search.score_transform(features, affine), 0)
        for region_search in (search, PoseSearch(atlas_features, core_mask))
    ]
    score = float(np.sqrt(np.prod(scores)))
    return AtlasRegistration(template_months, similarity, affine, score, has_large_ventricles)


def register_to_template(
    scan: Volume, templates: TemplateSet, age_months: float | None
) -> TemplateRegistration:
    """Rigidly register `scan` to the member of `templates` for `age_months`.

    If `age_months` is None, the head size selects the template. If `templates` has a target, the
    fit continues from that member to the target. The result's grid is the last template's at 1 mm,
    extended where necessary to contain the brain.
    """
    registration = register_to_atlas(scan, age_months)
    estimated_months = growth.estimate_age_months(registration.volume_ml)
    template = templates.select_for_age(estimated_months if age_months is None else age_months)
    # A single file has the range 0 to 0, which says nothing about its age.
    template_months = (template.youngest_months + template.oldest_months) / 2 or None
    files = [
        _load_template(path, path.stat().st_mtime_ns, months)
        for path, months in ((template.path, template_months), (templates.target_path, None))
        if path
    ]
    if files:
        grid, to_scan = files[-1].grid, _register_template_files(scan, registration, files)
    else:
        grid = make_starter_grid(template.youngest_months)
        to_scan = _remove_scale(registration.similarity, np.zeros(3))

    brain_points = apply_affine(np.linalg.inv(to_scan), registration.get_brain_points())
    # A model may have been trained on a file's exact grid, so no margin is added unless the brain
    # would be cropped.
    if not (files and _contains_points(grid, brain_points)):
        margins = _BRAIN_MARGIN_MM * np.concatenate([np.eye(3), -np.eye(3)])
        grid = grid.fit_to_points(
            np.concatenate([grid.corners, *(brain_points + offset for offset in margins)])
        )
    return TemplateRegistration(
        template, to_scan, grid, registration, check_registration(scan, registration, age_months)
    )


def _register_template_files(
    scan: Volume, registration: AtlasRegistration, files: Sequence[_TemplateFile]
) -> np.ndarray:
    """Refine the atlas `registration` of `scan` with each of `files` in turn.

    Return the rigid transform from the world of the last file to that of `scan`.
    """
    scan_features, atlas_to_scan = HeadFeatures(scan), registration.similarity
    for _, features, head in files:
        atlas_to_file = head.similarity @ _make_age_scaling(
            registration.age_months, head.age_months
        )
        file_to_scan = atlas_to_scan @ np.linalg.inv(atlas_to_file)
        # A template with another age's contrast would bias the fit; keep the previous result then.
        if all(
            PoseSearch(features, mask).score_transform(scan_features, file_to_scan) > _CONFIDENT_FIT
            for mask in (head.region, head.core)
        ):
            file_to_scan = _register_features(
                features, head.region, scan_features, file_to_scan, "Similarity"
            )
            atlas_to_scan = file_to_scan @ atlas_to_file
    return _remove_scale(file_to_scan, head.similarity[:3, 3])


def _make_age_scaling(from_months: float, to_months: float) -> np.ndarray:
    """Return the scaling from the age template of `from_months` to that of `to_months`."""
    ratio = growth.get_relative_size(to_months) / growth.get_relative_size(from_months)
    return np.diag([ratio, ratio, ratio, 1])


def _contains_points(grid: Grid, points: np.ndarray) -> bool:
    return grid.fit_to_points(np.concatenate([grid.corners, points])).shape == grid.shape


def _remove_scale(similarity: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return the rigid transform that has the rotation of `similarity` and agrees at `center`."""
    rotation = linalg.polar(similarity[:3, :3])[0]
    return from_matvec(rotation, apply_affine(similarity, center) - rotation @ center)


def check_registration(
    scan: Volume, registration: AtlasRegistration, age_months: float | None
) -> Flags:
    """Return the `poor-fit`, `rotation`, `partial-head` and `head-size` flags of `scan`.

    `registration` is its atlas registration, and `age_months` is None if unknown.
    """
    flags = {}
    if registration.score < MIN_TEMPLATE_FIT:
        flags["poor-fit"] = (
            f"The scan fits the T2w template poorly (score {registration.score:.2f}, "
            f"expected at least {MIN_TEMPLATE_FIT}). "
            "It may be misregistered, motion-corrupted, or not a T2w scan of a head."
        )
    else:  # the pose of a poor fit is meaningless
        flags |= _check_rotation(registration)
    return (
        flags
        | check_coverage(scan, registration)
        | growth.check_head_size(registration.volume_ml, age_months)
    )


def _check_rotation(registration: AtlasRegistration) -> Flags:
    """Flag a pose that reversed or exchanged array axes explain as well as a turned head.

    Either fault mirrors the image. A head is nearly symmetric, so it then registers well, but with
    a rotation of about 90 or 180 degrees.
    """
    rotation = Rotation.from_matrix(linalg.polar(registration.similarity[:3, :3])[0])
    if (degrees := np.degrees(rotation.magnitude())) <= MAX_HEAD_ROTATION_DEGREES:
        return {}
    return {
        "rotation": f"The head is rotated by {degrees:.0f} degrees from lying face up, expected at "
        f"most {MAX_HEAD_ROTATION_DEGREES}. Unless the subject lay that way, the file's slices or "
        "rows are reversed or two axes are exchanged, and left and right may be swapped. "
        "Check the scan, and convert it again from DICOM."
    }


def check_coverage(scan: Volume, registration: AtlasRegistration) -> Flags:
    """Return the `partial-head` flag if `scan` covers too little of the brain in `registration`."""
    brain = registration.brain
    brain_mask = brain.data > MIN_COVERAGE_BRAIN_PROBABILITY
    values = scan.resample_to(brain.grid).data
    min_intensity = MIN_COVERAGE_INTENSITY_FRACTION * compute_robust_max(scan.data)
    covered_mask = compute_fov_mask(scan.grid, brain.grid) & (values > min_intensity)
    if (coverage := covered_mask[brain_mask].mean()) >= MIN_BRAIN_COVERAGE:
        return {}
    return {
        "partial-head": f"The scan covers {coverage:.1%} of the brain, expected at least "
        f"{MIN_BRAIN_COVERAGE:.0%}, so its volumes are underestimated."
    }


def _register_features(
    fixed: HeadFeatures,
    region: Volume,
    moving: HeadFeatures,
    initial_transform: np.ndarray,
    kind: LinearKind,
) -> np.ndarray:
    """Register local contrast, which is insensitive to a low-field coil's strong bias field."""
    mask = region.resample_to(fixed.structure.grid, "nearest")
    box = find_bounding_box(mask.data, 2)
    levels, metric = [ResolutionLevel(1, 0, 12)], "GC[{},{},1,1,Regular,0.2]"
    return fit_linear(
        fixed.structure.crop_to(box),
        moving.structure,
        mask.crop_to(box),
        initial_transform,
        kind,
        levels,
        metric,
    )


@lru_cache(maxsize=4)
def _make_region_mask(age_months: float) -> Volume:
    """Mask the brain and the dark skull, which scans both with and without scalp contain."""
    brain = render_age_template(age_months).brain
    return brain.with_data(ndimage.binary_dilation(brain.data > 0.5, iterations=3))


@lru_cache(maxsize=4)
def _make_core_mask(age_months: float) -> Volume:
    """Mask the interior of the brain, excluding its boundary."""
    brain = render_age_template(age_months).brain
    return brain.with_data(ndimage.binary_erosion(brain.data > 0.5, iterations=6))


@lru_cache(maxsize=6)
def _make_pose_search(age_months: float, has_large_ventricles: bool) -> PoseSearch:
    image = render_age_template(age_months, None, has_large_ventricles).image
    return PoseSearch(HeadFeatures(image), _make_region_mask(age_months))


@lru_cache(maxsize=2)
def _load_template(path: Path, _mtime_ns: int, age_months: float | None) -> _TemplateFile:
    image = read_scan(open_image(path)).volume
    return _TemplateFile(
        image.grid.with_spacing(1.0), HeadFeatures(image), register_to_atlas(image, age_months)
    )
