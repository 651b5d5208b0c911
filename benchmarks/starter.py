"""The starter model against cubic interpolation, on simulated scans of real high-field images.

GAMBAS_TEST_DATA=... python benchmarks/starter.py [standard] [unseen] [lesions] [spots]
"""

import sys
from functools import cache
from typing import Any

import numpy as np
from scipy import ndimage
from standard import (
    STANDARD_FILES,
    compute_brain_psnr,
    enhance_image,
    load_reference,
    make_brain_mask,
    simulate_scan,
    simulate_subject,
)

from gambas_app.anatomy.tissues import Tissue

INFANT, STROKE, SCLEROSIS = (STANDARD_FILES[index] for index in (1, 3, 4))
NEWBORN = "templates/dhcp_T2w"
# Each lies outside the ranges of `Acquisition.draw_varied`.
UNSEEN_ACQUISITIONS: dict[str, dict[str, Any]] = {
    "more blur": {"blur": (1.2, 1.2, 2.8)},
    "less blur": {"blur": (0.3, 0.3, 1.0)},
    "8 % noise": {"noise": 0.08},
    "no noise": {"noise": 0},
    "8 mm slices": {"spacing": (1.5, 1.5, 8), "blur": (0.7, 0.7, 2.9)},
}
# Model-labelled from the images: a reference voxel index in each lesion, and its radius in mm.
LESIONS = {
    STROKE: {(33, 57, 84): 12, (28, 50, 107): 9, (47, 130, 84): 5, (42, 101, 107): 5},
    SCLEROSIS: {(116, 106, 98): 3, (67, 124, 85): 2},
}
EXTRA_NOISE_SEEDS = range(1, 5)


@cache
def compute_images(name, **acquisition):
    """Return the reference `name`, and its interpolated and enhanced scans under `acquisition`."""
    reference = load_reference(name)
    return reference, *simulate_and_enhance(reference, **acquisition)


def simulate_and_enhance(reference, **acquisition):
    """Simulate a scan of `reference` under `acquisition`; return it interpolated and enhanced."""
    scan = simulate_scan(reference, **acquisition)
    cubic = scan.resample_to(reference.grid, "cubic", extend=True)
    return cubic, enhance_image(cubic, scan)


def compute_gain(name, **acquisition):
    """Return the PSNR gain in dB over cubic interpolation, for image `name` under `acquisition`."""
    reference, cubic, result = compute_images(name, **acquisition)
    brain_mask = make_brain_mask(reference)
    return compute_brain_psnr(result, reference, brain_mask) - compute_brain_psnr(
        cubic, reference, brain_mask
    )


def report_standard_gain():
    """Print the PSNR gain on each standard image and on the newborn template."""
    for name in (*STANDARD_FILES, NEWBORN):
        print(f"{name}: {compute_gain(name):+.2f} dB", flush=True)
    print(
        f"mean without the newborn: {np.mean([compute_gain(name) for name in STANDARD_FILES]):+.2f} dB"
    )


def report_unseen_gain():
    """Print the PSNR gain for acquisitions outside the training distribution."""
    print("gain in dB", NEWBORN, INFANT, STROKE, sep=" | ")
    for label, acquisition in UNSEEN_ACQUISITIONS.items():
        gains = (f"{compute_gain(name, **acquisition):+.2f}" for name in (NEWBORN, INFANT, STROKE))
        print(label, *gains, sep=" | ", flush=True)


def report_lesion_contrast():
    """Print the fraction of each lesion's contrast that is retained before and after enhancement.

    Contrast is the brighter half of a ball around the lesion minus the darker half of a shell. Its
    noise is the SD of that measure on the noise image, at nearby offsets. The result for a faint
    lesion depends on the noise realisation, so it is also averaged over `EXTRA_NOISE_SEEDS`.
    """
    offsets = np.random.default_rng(0).integers(-15, 16, (200, 3))
    for name, radii_mm in LESIONS.items():
        reference, noisy = (image.data for image in compute_images(name)[:2])
        noise = noisy - compute_images(name, noise=0)[1].data
        for center, radius in radii_mm.items():
            outside_center = np.ones(reference.shape, bool)
            outside_center[center] = False
            distance = ndimage.distance_transform_edt(outside_center)
            ball, shell = distance <= radius, (distance > radius) & (distance <= radius + 4)
            ball &= reference > np.median(reference[ball])
            shell &= (reference > 0) & (reference < np.median(reference[shell]))
            regions = np.argwhere(ball), np.argwhere(shell)
            expected, *measured = (
                measure_contrast(image.data, *regions) for image in compute_images(name)
            )
            noise_sd = np.std(
                [
                    measure_contrast(noise, *(region + offset for region in regions))
                    for offset in offsets
                ]
            )
            repeats = [
                [
                    measure_contrast(image.data, *regions)
                    for image in compute_images(name, seed=seed)[1:]
                ]
                for seed in EXTRA_NOISE_SEEDS
            ]
            retained, mean_retained = (
                " to ".join(f"{value / expected:.0%}" for value in pair)
                for pair in (measured, np.mean(repeats, 0))
            )
            print(
                f"{name} at {center}, {2 * radius} mm: retained contrast goes from {retained}, "
                f"and with other noise seeds from {mean_retained}; "
                f"in the scan it is {measured[0] / noise_sd:.1f} times its noise",
                flush=True,
            )


def measure_contrast(data, ball, shell):
    """Return the mean of `data` at the (n, 3) indices `ball` minus its mean at `shell`."""
    return data[*ball.T].mean() - data[*shell.T].mean()


def report_false_spots():
    """Print the false-spot counts in the deep white matter of lesion-free simulated heads."""
    for number, age_months in ((18, 3), (19, 12), (20, 600)):
        reference, tissues = simulate_subject(number, age_months, np.random.default_rng(number))
        white_matter_mask = ndimage.distance_transform_edt(tissues.data == Tissue.WHITE) > 4
        counts = []
        for image in simulate_and_enhance(reference):
            error = image.with_data(image.data - reference.data).apply_gaussian(1.0).data
            counts.append(
                ndimage.label(white_matter_mask & (np.abs(error) > 0.15 * reference.data))[1]
            )
        print(
            f"map {number} at {age_months} months: spots with over 15 % error go from {counts[0]} to {counts[1]}"
        )


if __name__ == "__main__":
    reports = {
        "standard": report_standard_gain,
        "unseen": report_unseen_gain,
        "lesions": report_lesion_contrast,
        "spots": report_false_spots,
    }
    for report_name in sys.argv[1:] or reports:
        reports[report_name]()
