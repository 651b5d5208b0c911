"""Checks on volumes: which of them to doubt, and whether the ventricles are large."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from gambas_app.anatomy.atlas import load_atlas
from gambas_app.anatomy.structures import STRUCTURES, TISSUE_GROUPS, TOTAL_INTRACRANIAL
from gambas_app.anatomy.templates import render_age_template
from gambas_app.anatomy.tissues import convert_labels_to_tissues
from gambas_app.imaging.scan import Flags

Volumes = Mapping[str, float | None]  # the result of `Segmentation.get_volumes_mm3`
Doubts = dict[str, str]  # the reason, by tissue group

SOLID_GROUPS = ("cortex", "white matter", "subcortical grey", "cerebellum", "brainstem")
CHECKED_GROUPS = (*SOLID_GROUPS, "ventricles")

# odd-volumes: inclusive (minimum, maximum) of each tissue's fraction of the total intracranial
# volume outside the ventricles, and the maximum |left - right| / max(left, right) of the cerebrum.
PLAUSIBLE_TISSUE_FRACTION_RANGES = {"cortex": (0.15, 0.6), "white matter": (0.12, 0.55)}
MAX_HEMISPHERE_ASYMMETRY = 0.25
# Estimates the total when the segmenter does not label the CSF outside the brain.
TYPICAL_OTHER_CSF_FRACTION = 0.2

# doubtful-volumes: a group's fraction of the brain over
# the atlas's at that age (or the inverse), and the Dice that the network expects of its labels.
MAX_FRACTION_RATIO = 1.5
MIN_CONFIDENCE = 0.55
# labels-disagree: between the labels of the unenhanced and the enhanced image.
MIN_AGREEMENT_DICE = 0.7
MAX_VOLUME_CHANGE = 0.2
# large-ventricles: their fraction of the brain over the atlas's at that age.
MAX_VENTRICLE_RATIO = 3.0


def check_volume_plausibility(volumes: Volumes) -> Flags:
    """Return the `odd-volumes` flag if a tissue fraction or the asymmetry is out of range."""
    volumes_mm3 = {name: mm3 for name, mm3 in volumes.items() if mm3 is not None}
    labeled_mm3 = sum(volumes_mm3.get(name, 0) for name in STRUCTURES.values())
    total_mm3 = volumes_mm3.get(TOTAL_INTRACRANIAL, labeled_mm3 / (1 - TYPICAL_OTHER_CSF_FRACTION))
    total_mm3 -= volumes_mm3["ventricles"]
    violations = [
        f"{name} is {volumes_mm3[name] / total_mm3:.0%} of the intracranial volume outside "
        "the ventricles "
        f"(expected {min_fraction:.0%} to {max_fraction:.0%})"
        for name, (min_fraction, max_fraction) in PLAUSIBLE_TISSUE_FRACTION_RANGES.items()
        if not min_fraction <= volumes_mm3[name] / total_mm3 <= max_fraction
    ]
    left_mm3, right_mm3 = (
        volumes_mm3[f"{side} cerebral cortex"] + volumes_mm3[f"{side} cerebral white matter"]
        for side in ("left", "right")
    )
    if abs(left_mm3 - right_mm3) > MAX_HEMISPHERE_ASYMMETRY * max(left_mm3, right_mm3):
        asymmetry = abs(left_mm3 - right_mm3) / max(left_mm3, right_mm3)
        violations.append(
            f"the hemisphere volumes differ by {asymmetry:.0%} "
            f"(expected at most {MAX_HEMISPHERE_ASYMMETRY:.0%})"
        )
    return {"odd-volumes": f"Check the labels: {'; '.join(violations)}."} if violations else {}


def find_doubts(
    volumes: Volumes, confidence: Mapping[str, float], age_months: float | None
) -> Doubts:
    """Return the groups whose `volumes` do not suit `age_months`, or whose `confidence` is low."""
    doubts = {
        name: f"the network expects a Dice of only {confidence[name]:.2f}"
        for name in CHECKED_GROUPS
        if confidence.get(name, 1) < MIN_CONFIDENCE
    }
    if age_months is not None:
        ratios = compute_fraction_ratios(volumes, age_months)
        doubts |= {
            name: f"its fraction of the brain is {ratios[name]:.2f} times that typical of the age"
            for name in SOLID_GROUPS
            if not 1 / MAX_FRACTION_RATIO <= ratios[name] <= MAX_FRACTION_RATIO
        }
    return doubts


def find_disagreements(unenhanced: np.ndarray, enhanced: np.ndarray) -> Doubts:
    """Return the groups that differ too much between the label maps `unenhanced` and `enhanced`."""
    size = int(max(unenhanced.max(), enhanced.max(), *STRUCTURES)) + 1
    pairs = size * unenhanced.astype(np.int32) + enhanced.astype(np.int32)
    confusion = np.bincount(pairs.ravel(), minlength=size**2).reshape(size, size)
    doubts = {}
    for name in CHECKED_GROUPS:
        labels = list(TISSUE_GROUPS[name])
        before, after = confusion[labels].sum(), confusion[:, labels].sum()
        if before + after == 0:
            continue
        dice = 2 * confusion[np.ix_(labels, labels)].sum() / (before + after)
        change = 2 * (after - before) / (before + after)
        if dice < MIN_AGREEMENT_DICE or abs(change) > MAX_VOLUME_CHANGE:
            doubts[name] = f"Dice {dice:.2f}, volume {change:+.0%}"
    return doubts


def describe_doubts(doubts: Doubts) -> str:
    """Return a sentence that names each of `doubts` and its reason."""
    listed = "; ".join(f"{name} ({reason})" for name, reason in doubts.items())
    return f"Doubt these volumes, and check their labels: {listed}."


def check_ventricles(volumes: Volumes, age_months: float) -> Flags:
    """Return the `large-ventricles` flag if those in `volumes` are large for `age_months`."""
    ratio = compute_fraction_ratios(volumes, age_months)["ventricles"]
    if ratio <= MAX_VENTRICLE_RATIO:
        return {}
    return {
        "large-ventricles": f"The ventricles are large: {(volumes['ventricles'] or 0) / 1000:.0f} ml, "
        f"{ratio:.1f} times the fraction of the brain that is typical of the age. This is no "
        "diagnosis; check the labels, and have the scan read."
    }


def compute_fraction_ratios(volumes: Volumes, age_months: float) -> dict[str, float]:
    """Return each group's fraction of the brain in `volumes`, over the atlas's at `age_months`."""
    actual, typical = (
        np.array([each.get(name) or 0 for name in CHECKED_GROUPS])
        for each in (volumes, _count_atlas_voxels(age_months))
    )
    scale = typical[: len(SOLID_GROUPS)].sum() / max(actual[: len(SOLID_GROUPS)].sum(), 1)
    return dict(zip(CHECKED_GROUPS, (scale * actual / typical).tolist(), strict=True))


@lru_cache
def _count_atlas_voxels(age_months: float) -> dict[str, float]:
    atlas, points = load_atlas(), render_age_template(age_months).atlas_points
    assert atlas.probabilities is not None
    tissues, probabilities = (
        atlas.tissues.with_data(data).sample_at(points, "nearest").ravel()
        for data in (atlas.tissues.data, atlas.probabilities)
    )
    counts = np.bincount(tissues, probabilities)
    return {
        name: counts[np.unique(convert_labels_to_tissues(np.array(TISSUE_GROUPS[name])))].sum()
        for name in CHECKED_GROUPS
    }
