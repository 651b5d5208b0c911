"""Three-plane fusion against a single plane, with the starter model (simulated scans, PSNR inside the brain).

GAMBAS_TEST_DATA=... python benchmarks/fusion.py

The head moves between scans, each scan has its own intensity scale, and the slice profile is a
smoothed box where fusion assumes a Gaussian. Averaging uses the same registration and intensity
matching.
"""

from dataclasses import replace

import numpy as np
from standard import (
    STANDARD_FILES,
    compute_brain_psnr,
    enhance_image,
    load_reference,
    make_brain_mask,
    simulate_subject,
)

from gambas_app.anatomy.planes import coregister_planes
from gambas_app.anatomy.registration import register_to_atlas
from gambas_app.anatomy.tissues import INTRACRANIAL
from gambas_app.imaging.forward_model import average_scans, fuse_scans
from gambas_app.simulation.scanner import FIELD_OF_VIEW_MM, Acquisition, simulate_acquisition

COLUMNS = ("axial", "axial enhanced", "averaged", "fused", "fused enhanced", "two planes enhanced")


def generate_cases(rng):
    """Yield each case's name, reference, brain mask and age in months, drawing from `rng`."""
    for number, age_months in ((18, 0), (19, 6), (20, 24)):
        image, tissues = simulate_subject(number, age_months, rng)
        brain_mask = make_brain_mask(tissues.with_data(np.isin(tissues.data, INTRACRANIAL)))
        yield f"map {number} at {age_months} months", image, brain_mask, age_months
    for name, age_months in zip(STANDARD_FILES, (3, 12, 24, 600, 600), strict=True):
        yield name, (image := load_reference(name)), make_brain_mask(image), age_months


def score_methods(reference, brain_mask, age_months, rng):
    """Simulate three planes of `reference`, and return the PSNR in `brain_mask` for `COLUMNS`."""
    acquisition = replace(Acquisition.draw_typical(rng), noise=0.03)
    axial = simulate_acquisition(reference, acquisition, FIELD_OF_VIEW_MM)
    other_scans = {}
    for plane in ("coronal", "sagittal"):
        scan = simulate_acquisition(
            reference, acquisition.draw_repeat(rng, plane), FIELD_OF_VIEW_MM
        )
        other_scans[plane] = scan.with_data(scan.data * np.float32(rng.uniform(0.8, 1.25)))
    other_scans, flags = coregister_planes(axial, register_to_atlas(axial, age_months), other_scans)
    assert not flags, flags
    to_reference = np.linalg.inv(acquisition.get_pose(reference.grid.center))
    scans = [scan.apply_transform(to_reference) for scan in (axial, *other_scans.values())]
    single_plane, fused = (
        scans[0].resample_to(reference.grid, "cubic"),
        fuse_scans(scans, reference.grid),
    )
    two_planes = fuse_scans(scans[:2], reference.grid)
    images = [
        single_plane,
        enhance_image(single_plane, scans[0]),
        average_scans(scans, reference.grid),
        fused,
    ]
    images += [enhance_image(fused, fused), enhance_image(two_planes, two_planes)]
    return [compute_brain_psnr(image, reference, brain_mask) for image in images]


def main():
    rng, rows = np.random.default_rng(0), []
    print("case", *COLUMNS, sep=" | ")
    for name, reference, brain_mask, age_months in generate_cases(rng):
        rows.append(score_methods(reference, brain_mask, age_months, rng))
        print(name, *(f"{score:.2f}" for score in rows[-1]), sep=" | ", flush=True)
    print("mean", *(f"{score:.2f}" for score in np.mean(rows, 0)), sep=" | ")


if __name__ == "__main__":
    main()
