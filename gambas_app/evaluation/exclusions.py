"""Which of a scan's measurements summaries exclude, and why: the `left_out_because` column."""

from collections.abc import Set
from itertools import chain
from typing import Literal

from gambas_app.anatomy.structures import CONTRALATERAL_LABELS, REGIONS, STRUCTURES
from gambas_app.bids.results import (
    ENHANCED,
    HIGH_FIELD,
    SYNTHSEG_SUFFIX,
    UNENHANCED,
    LabelResult,
    ScanResult,
    is_synthseg,
)

Measurement = Literal["image scores", "label scores", "volumes"]

RATED_FAIL = "rated fail"
_IMPLAUSIBLE_VOLUMES = "implausible volumes"
# These flags put every measurement of the scan in doubt.
_SCAN_REASONS = {
    "motion": "motion",
    "poor-fit": "poor fit",
    "inconsistent": "inconsistent with the scan",
    f"{UNENHANCED}-odd-volumes": _IMPLAUSIBLE_VOLUMES,
    f"{ENHANCED}-odd-volumes": _IMPLAUSIBLE_VOLUMES,
}
# These flags put in doubt which side of the scan is the left.
_LEFT_RIGHT_FLAGS = {"rotation", "plane-mirrored", f"{HIGH_FIELD}-mirrored"}
_SIDED_REGIONS = {STRUCTURES[label] for label in CONTRALATERAL_LABELS}
# What the review page shows, and so what a rating of pass readmits.
_REVIEWED_FLAGS = {*_SCAN_REASONS, "partial-head"}
_REVIEWED_LABELINGS = (UNENHANCED, ENHANCED)
_PARTS = {
    group: [region for region, labels in REGIONS.items() if set(labels) <= set(REGIONS[group])]
    for group in REGIONS
}


def list_scan_exclusions(result: ScanResult) -> list[str]:
    """Return the reasons why summaries use no measurement of `result`."""
    flags = _select_effective_flags(result)
    reasons = [reason for code, reason in _SCAN_REASONS.items() if code in flags]
    if result.rating == "fail":
        reasons.insert(0, RATED_FAIL)
    return list(dict.fromkeys([result.status, *reasons] if result.suspended_because else reasons))


def list_exclusions(result: ScanResult, name: str, measurement: Measurement) -> list[str]:
    """Return the reasons why summaries exclude the `measurement` of `name`, in every region.

    `name` is a method of `result`, or the name of a `Labeling`.
    """
    reasons, flags = list_scan_exclusions(result), _select_effective_flags(result)
    method = name.removesuffix(SYNTHSEG_SUFFIX)
    images = [method] if measurement == "volumes" else [method, HIGH_FIELD]
    if measurement != "volumes" and result.seen_in_training:
        reasons.append("seen in training")
    if any(f"{image}-misaligned" in flags for image in images):
        reasons.append("misaligned")
    if any(f"{image}-mirrored" in flags for image in images):
        reasons.append("mirrored")
    if measurement != "image scores":
        reasons += _list_label_exclusions(flags, name, _get_labels(result, name), measurement)
    prefix = "" if method in _REVIEWED_LABELINGS else f"{method}-"
    if measurement == "volumes" and f"{prefix}partial-head" in flags:
        reasons.append("only part of the brain was scanned")
    return list(dict.fromkeys(reasons))


def find_region_exclusions(
    result: ScanResult, name: str, measurement: Measurement
) -> dict[str, list[str]]:
    """Return the reasons that `list_exclusions` omits because they concern one region, by region."""
    reasons: dict[str, list[str]] = {}
    if result.flags.keys() & _LEFT_RIGHT_FLAGS:
        reasons = {region: ["left and right may be swapped"] for region in _SIDED_REGIONS}
    # Scores of doubtful labels stay in: leaving them out would flatter the segmenter.
    is_approved = result.rating == "pass" and name in _REVIEWED_LABELINGS
    if measurement == "volumes" and not is_approved:
        groups = _get_labels(result, name).doubtful_regions
        for region in {part for group in groups for part in _PARTS[group]}:
            reasons.setdefault(region, []).append("doubtful labels")
    return reasons


def list_automatic_exclusions(result: ScanResult) -> list[str]:
    """Return the reasons for excluding some of the volumes of `result` that a rating of pass lifts."""
    unrated, passed = (
        [
            *list_exclusions(each, ENHANCED, "volumes"),
            *chain(*find_region_exclusions(each, ENHANCED, "volumes").values()),
        ]
        for each in (result.model_copy(update={"rating": value}) for value in (None, "pass"))
    )
    return [reason for reason in dict.fromkeys(unrated) if reason not in passed]


def _select_effective_flags(result: ScanResult) -> Set[str]:
    return result.flags.keys() - _REVIEWED_FLAGS if result.rating == "pass" else result.flags.keys()


def _get_labels(result: ScanResult, name: str) -> LabelResult:
    measured = result.methods[name.removesuffix(SYNTHSEG_SUFFIX)]
    return (measured.synthseg if name.endswith(SYNTHSEG_SUFFIX) else None) or measured


def _list_label_exclusions(
    flags: Set[str], name: str, labels: LabelResult, measurement: Measurement
) -> list[str]:
    reasons, names, segmenters = [], [name], [labels.segmenter]
    if measurement == "label scores":
        names += [
            HIGH_FIELD,
            *([HIGH_FIELD + SYNTHSEG_SUFFIX] if is_synthseg(labels.segmenter) else []),
        ]
        segmenters.append(labels.reference_segmenter)
    if "too-young" in flags and any(map(is_synthseg, segmenters)):
        reasons.append("too young for SynthSeg")
    if any(f"{each}-odd-volumes" in flags for each in names):
        reasons.append(_IMPLAUSIBLE_VOLUMES)
    return reasons
