"""Rigid registration of two images of one head, and a test that they do show the same head."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine

from gambas_app.anatomy.registration import AtlasRegistration
from gambas_app.imaging.ants_bridge import ResolutionLevel, fit_linear
from gambas_app.imaging.qc_thresholds import CONCLUSIVE_PAIR_FIT, MIN_MIRROR_MARGIN
from gambas_app.imaging.search import HeadFeatures, PoseSearch, compute_correlation, extract_detail
from gambas_app.imaging.volume import Volume, find_bounding_box

_CONFIDENT_CORE_SCORE = 0.7  # above this, the other image has the scan's contrast
_LEFT_RIGHT_REFLECTION = np.diag([-1.0, 1, 1, 1])


class PairFit(NamedTuple):
    """The correlation of two images' fine detail inside the brain, which differs between people."""

    direct: float
    mirrored: float  # with left and right exchanged in one image

    @property
    def is_mirrored(self) -> bool:
        """Whether one image fits clearly better as its mirror image."""
        return self.mirrored - self.direct >= MIN_MIRROR_MARGIN


class Coregistration(NamedTuple):
    """A rigid `transform` from a scan's world to another image's, and the measures of its fit."""

    transform: np.ndarray
    agreement: float  # correlation of the coarser structure that the pose search uses
    pair_fit: PairFit


def coregister_image(
    scan: Volume,
    registration: AtlasRegistration,
    other_image: Volume,
    initial_transforms: Sequence[np.ndarray] = (),
) -> Coregistration:
    """Register `other_image`, a T2w or T1w image in any pose, to the T2w `scan` of the same head.

    `registration` is the atlas registration of `scan`. The identity and `initial_transforms` are
    tried besides the pose search, for a contrast that is neither the scan's nor its inverse.
    """
    scan_features = HeadFeatures(scan)
    features = HeadFeatures(other_image, scan_features.radius)
    # Inside the brain, a T1w image has the same structure as a T2w with the opposite sign.
    inverted_features = features.select_interior(sign=-1)
    search = PoseSearch(scan_features, registration.region, is_rigid=True)
    core_search = PoseSearch(scan_features.select_interior(), registration.core, is_rigid=True)

    def compute_agreement(transform: np.ndarray) -> float:
        return max(
            search.score_transform(features, transform),
            core_search.score_transform(inverted_features, transform),
        )

    header_transforms = [np.eye(4), *initial_transforms]
    candidates = [search.find_transform(features, header_transforms), *header_transforms]
    if core_search.score_transform(features, candidates[0]) < _CONFIDENT_CORE_SCORE:
        candidates.append(core_search.find_transform(inverted_features, header_transforms))
    transform = _fit_rigid(scan, registration, other_image, max(candidates, key=compute_agreement))

    is_inverted = core_search.score_transform(features, transform) < 0
    similarity = registration.similarity
    reflection = similarity @ _LEFT_RIGHT_REFLECTION @ np.linalg.inv(similarity)
    mirrored_transform = core_search.refine_transforms(
        inverted_features if is_inverted else features, np.array([transform @ reflection])
    )
    points = core_search.points
    scan_detail = extract_detail(scan, scan_features.radius).sample_at(points)

    def measure_pair_fit(image: Volume, sign: int) -> PairFit:
        detail = extract_detail(image, scan_features.radius)
        return PairFit._make(
            sign * compute_correlation(scan_detail, detail.sample_at(apply_affine(pose, points)))
            for pose in (transform, mirrored_transform)
        )

    pair_fit = measure_pair_fit(other_image, -1 if is_inverted else 1)
    if max(pair_fit) < CONCLUSIVE_PAIR_FIT:
        # Some tools output adult contrast at any age, which matches an infant's with neither sign.
        remapped = _match_contrast(scan, other_image, transform, registration.get_brain_points())
        pair_fit = max(pair_fit, measure_pair_fit(remapped, 1), key=max)
    return Coregistration(transform, compute_agreement(transform), pair_fit)


def _match_contrast(
    scan: Volume, other_image: Volume, transform: np.ndarray, points: np.ndarray
) -> Volume:
    """Map each intensity of `other_image` to the mean of `scan` at the `points` where it occurs."""
    other_values = other_image.sample_at(apply_affine(transform, points))
    counts, edges = np.histogram(other_values, 16, tuple(np.percentile(other_values, [1, 99])))
    sums, _ = np.histogram(other_values, edges, weights=scan.sample_at(points))
    bin_centers, means = (
        (edges[:-1] + edges[1:])[counts > 0] / 2,
        sums[counts > 0] / counts[counts > 0],
    )
    return other_image.with_data(np.interp(other_image.data, bin_centers, means).astype(np.float32))


def _fit_rigid(
    fixed: Volume, registration: AtlasRegistration, moving: Volume, initial_transform: np.ndarray
) -> np.ndarray:
    coarse = fixed.reorient().downsample_to(2.0)
    mask = registration.region.resample_to(coarse.grid, "nearest").data
    box = find_bounding_box(mask, 2)
    return fit_linear(
        coarse.crop_to(box),
        moving.reorient().downsample_to(1.5),
        coarse.with_data(mask).crop_to(box),
        initial_transform,
        "Rigid",
        [ResolutionLevel(2, 2, 30), ResolutionLevel(1, 0, 15)],
    )
