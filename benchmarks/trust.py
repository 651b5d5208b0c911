"""Rates at which the consistency check flags corrupted and valid results (simulated scans).

GAMBAS_TEST_DATA=... python benchmarks/trust.py calibration [T1W_BRAIN ...] | measurement

The thresholds were set on the calibration cases and the real scan. The measurement cases use
different heads.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage
from standard import (
    STANDARD_FILES,
    get_data_path,
    load_reference,
    load_starter_enhancer,
    simulate_subject,
)

from gambas_app.anatomy.growth import ADULT_MONTHS
from gambas_app.anatomy.registration import register_to_atlas, register_to_template
from gambas_app.anatomy.templates import STARTER
from gambas_app.evaluation.consistency import check_consistency
from gambas_app.imaging.intensity import compute_robust_max
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.volume import Volume
from gambas_app.simulation.contrast_synthesis import ContrastSource
from gambas_app.simulation.scanner import (
    FIELD_OF_VIEW_MM,
    Acquisition,
    apply_bias_field,
    apply_low_field_contrast,
    simulate_acquisition,
)
from gambas_app.simulation.study import make_head_grid
from gambas_app.simulation.subject import BRAIN_TISSUE, Lesion, SubjectParameters

AGES_MONTHS = (0, 3, 6, 12, 24, 600)
SEVERE_MOTION = (3, 6)  # SD of the head's movements, in mm and degrees
SLIGHT_MOTION = 0.3


def generate_heads(split, brain_paths, rng):
    """Yield each high-field image of `split`, its age in months and its brain-tissue mask.

    `brain_paths` are T1w brains that are added to the calibration split.
    """
    map_numbers = range(5, 17) if split == "calibration" else (18, 19, 20) * 4
    for index, number in enumerate(map_numbers):
        age_months = AGES_MONTHS[(index + index // 6) % len(AGES_MONTHS)]
        image, tissues = simulate_subject(number, age_months, rng)
        yield image, age_months, BRAIN_TISSUE[tissues.data] > 0
    others: Iterable[tuple[Volume, int]]
    if split == "measurement":
        others = zip(map(load_reference, STANDARD_FILES), (3, 12, 24, 600, 600), strict=True)
    else:
        sources = (ContrastSource.load(Path(path)) for path in brain_paths)
        others = (
            synthesize_image(source, age_months, rng)
            for source in sources
            for age_months in AGES_MONTHS[1::2]
        )
    for image, age_months in others:
        relative_intensity = image.data / np.median(image.data[image.data > 0])
        yield image, age_months, (relative_intensity > 0.5) & (relative_intensity < 1.35)


def synthesize_image(source, age_months, rng):
    """Synthesise a skull-stripped T2w from `source`, and return it with `age_months`.

    Its blur ranges from that of an individual scan to that of a template.
    """
    subject = replace(
        SubjectParameters.draw_typical(rng, age_months), blur_sigma_mm=rng.uniform(0.3, 1)
    )
    image = source.render(subject, make_head_grid(age_months))[0]
    return image.with_data(image.data ** np.float32(rng.uniform(0.6, 1))), age_months


def draw_lesion_gain(image, centers, change, rng):
    """Return a gain field for `image`: 1 + `change` in a 10 mm ball at one of `centers`, else 1."""
    ball = Lesion(image.grid.to_world(rng.choice(centers)), 5 * np.eye(3), 1 + change)
    return 1 + change * ball.compute_weights(image.grid.get_points())


def mask_background(scan):
    """Zero the background of `scan`, as some scanners do."""
    head = scan.apply_gaussian(3.0).data > 0.14 * compute_robust_max(scan.data)
    return scan.with_data(scan.data * ndimage.binary_fill_holes(ndimage.binary_dilation(head)))


def generate_head_cases(reference, age_months, tissue_mask, rng):
    """Yield (label, scan, result, brain mask) for the valid and corrupted cases of `reference`."""
    centers = np.argwhere(ndimage.distance_transform_edt(tissue_mask) > 4)
    low_field_image = apply_low_field_contrast(apply_bias_field(reference, rng, 0.06), rng)
    acquisition = replace(
        Acquisition.draw_typical(rng),
        pixel_blur_mm=rng.uniform(0.55, 0.95),
        slice_blur_mm=rng.uniform(0.6, 1.6),
        noise=rng.uniform(0.005, 0.035),
    )

    def acquire_scan(image, **overrides):
        scan = simulate_acquisition(image, replace(acquisition, **overrides), FIELD_OF_VIEW_MM)
        return scan.apply_transform(np.linalg.inv(acquisition.get_pose(reference.grid.center)))

    def enhance_image(scan):
        return load_starter_enhancer().enhance_volume(scan.resample_to(reference.grid, "cubic"))

    def multiply_image(image, factor):
        return image.with_data((image.data * factor).astype(np.float32))

    scan = acquire_scan(low_field_image)
    brain_mask = register_to_atlas(scan, age_months).make_brain_mask(scan.grid)
    result = enhance_image(scan)
    yield "valid: starter output", scan, result, brain_mask
    yield (
        "valid: the reference, in high-field contrast",
        mask_background(scan),
        reference,
        brain_mask,
    )
    lesion_scan = acquire_scan(
        multiply_image(low_field_image, draw_lesion_gain(reference, centers, 0.3, rng)),
        motion=SLIGHT_MOTION,
    )
    yield (
        "valid: lesion retained, slight motion",
        lesion_scan,
        enhance_image(lesion_scan),
        brain_mask,
    )
    for change, polarity in ((0.3, "bright"), (-0.3, "dark")):
        for image in (result, reference):
            with_lesion = acquire_scan(
                multiply_image(low_field_image, draw_lesion_gain(reference, centers, change, rng))
            )
            yield f"corrupted: {polarity} lesion erased", with_lesion, image, brain_mask
            hallucinated = multiply_image(image, draw_lesion_gain(reference, centers, change, rng))
            yield f"corrupted: {polarity} lesion hallucinated", scan, hallucinated, brain_mask
    motion_scan = acquire_scan(low_field_image, motion=rng.uniform(*SEVERE_MOTION))
    result = enhance_image(motion_scan)
    yield "corrupted: severe motion", motion_scan, result, brain_mask
    yield (
        "corrupted: severe motion, background masked",
        mask_background(motion_scan),
        result,
        brain_mask,
    )


def generate_cases(split, brain_paths):
    """Yield the cases of every head in `split` (see `generate_heads`), then the real scan's."""
    rng = np.random.default_rng(["calibration", "measurement"].index(split))
    for reference, age_months, tissue_mask in generate_heads(split, brain_paths, rng):
        yield from generate_head_cases(reference, age_months, tissue_mask, rng)
    scan = load_volume(get_data_path("hyperfine/MS017_T2")).reorient()
    registration = register_to_template(scan, STARTER, ADULT_MONTHS)  # as `participant` does
    brain_mask = registration.head.make_brain_mask(scan.grid)
    scan = scan.apply_transform(np.linalg.inv(registration.to_scan))
    result = load_starter_enhancer().enhance_volume(scan.resample_to(registration.grid, "cubic"))
    yield "valid: the real scan", scan, result, brain_mask


def main(split, *brain_paths):
    outcomes_by_label = defaultdict(list)
    for label, *case in generate_cases(split, brain_paths):
        check = check_consistency(*case)
        is_flagged = bool(check.get_flags())
        if label.endswith("the real scan"):
            print(f"the real scan's mismatch is {check.mismatch:.3f}")
        outcomes_by_label[label].append(is_flagged)
        outcomes_by_label[f"{label.split(':')[0]}, all"].append(is_flagged)
    for label, outcomes in sorted(outcomes_by_label.items()):
        print(f"{label}: {sum(outcomes)} of {len(outcomes)} flagged ({np.mean(outcomes):.0%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
