"""Results of a longitudinal study whose growth curve and group effect are known."""

import numpy as np

from gambas_app.anatomy.structures import (
    REGIONS,
    STRUCTURES,
    TOTAL_INTRACRANIAL,
)
from gambas_app.bids.ages import Age
from gambas_app.bids.covariates import Covariates
from gambas_app.bids.results import MethodResult, ScanResult

SUBJECT_SD, VISIT_SD, MALE_EFFECT = 0.08, 0.03, 0.07  # of the logarithm of volume
PROVENANCE = {
    "model": "m",
    "model_sha256": "m" * 64,
    "version": "0",
    "template": "t",
    "trained_on": "",
}


def compute_true_median(ages_months):
    """A saturating curve in ml, which is not in the span of the model's splines."""
    return 1250 - 810 * np.exp(-np.asarray(ages_months) / 8)


def make_volume_result(subject, session, age_months, total_ml=1000.0, run="", **fields):
    """Return a result in which each structure has an equal part of `total_ml`."""
    structure_mm3 = 1000 * total_ml / len(STRUCTURES)
    volumes = {region: structure_mm3 * len(labels) for region, labels in REGIONS.items()}
    enhanced = MethodResult(
        segmenter=fields.pop("segmenter", "unet"),
        volumes_mm3={TOTAL_INTRACRANIAL: 1000 * total_ml} | volumes,
        doubtful_regions=fields.pop("doubtful_regions", []),
    )
    return ScanResult(
        source=f"sub-{subject}/ses-{session}/anat/sub-{subject}_ses-{session}{run}_T2w.nii.gz",
        subject=subject,
        session=session,
        status="flagged" if fields.get("flags") else "done",
        age=Age(age_months, str(age_months), "months", "participants.tsv"),
        provenance=PROVENANCE,
        methods={"enhanced": enhanced},
        **fields,
    )


def draw_visits(rng, subject_count, log_effect=0.0):
    """Yield (subject, session, age, volume, sex, group) for up to three visits of each subject.

    Group B has `log_effect`. It is also older and has more boys, so an unadjusted test would fail.
    """
    for index in range(subject_count):
        is_second = index % 2
        is_male = rng.random() < (0.75 if is_second else 0.25)
        offset = rng.normal(0, SUBJECT_SD) + MALE_EFFECT * (is_male - 0.5) + log_effect * is_second
        first_age = rng.uniform(0, 9) + 3 * is_second
        for visit in range(rng.integers(1, 4)):
            age = round(first_age + 6 * visit, 2)
            volume = compute_true_median(age) * np.exp(offset + rng.normal(0, VISIT_SD))
            yield f"{index:03}", str(visit), age, volume, "FM"[is_male], "AB"[is_second]


def draw_study(rng, subject_count, log_effect=0.0):
    """Return the results of `draw_visits`, and their covariates by source."""
    results, covariates = [], {}
    for *visit, sex, site in draw_visits(rng, subject_count, log_effect):
        results.append(result := make_volume_result(*visit))
        covariates[result.source] = Covariates({"sex": sex}, site=site)
    return results, covariates
