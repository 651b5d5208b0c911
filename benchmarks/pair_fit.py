"""The pair fit of true pairs and of strangers, which sets the limits of `check_pair_fit`.

GAMBAS_TEST_DATA=... python benchmarks/pair_fit.py [STRANGER_COUNT]

Each real 64 mT T2w is registered to its own 3 T T1w, and to those of STRANGER_COUNT others (default:
all five). Error is the brain's mean distance from the publishers' alignment. The simulated pairs are
T2w, from two label maps that the atlas does not include.
"""

import sys

import numpy as np
from nibabel.affines import apply_affine
from standard import get_data_path

from gambas_app.anatomy.coregistration import coregister_image
from gambas_app.anatomy.growth import ADULT_MONTHS
from gambas_app.anatomy.label_maps import load_label_map
from gambas_app.anatomy.templates import STARTER
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.scan import CheckedScan
from gambas_app.processing.coregister import check_pair_fit
from gambas_app.processing.preprocess import preprocess_scan
from gambas_app.simulation.study import simulate_session

SUBJECTS = ("0015", "0046", "0047", "0048", "0064", "0066")


def load_real_scan(subject, name):
    return load_volume(get_data_path(f"paired_adults/sub-{subject}/{name}"))


def print_pair_fit(name, preprocessed, reference, scan_to_reference=None):
    """Print a row for `reference`, with its error if the true `scan_to_reference` is known."""
    image, geometry, _ = preprocessed
    transform, _, fit = coregister_image(image, geometry.head, reference, [geometry.to_scan])
    cells = [name, f"{fit.direct:.2f}", f"{fit.mirrored:.2f}", ", ".join(check_pair_fit(fit))]
    if scan_to_reference is not None:
        points = geometry.head.get_brain_points()
        expected = apply_affine(scan_to_reference @ geometry.to_scan, points)
        errors_mm = np.linalg.norm(apply_affine(transform, points) - expected, axis=1)
        cells.append(f"{errors_mm.mean():.1f}")
    print(*cells, sep=" | ", flush=True)


def measure_real_pairs(stranger_count):
    for index, subject in enumerate(SUBJECTS):
        scan = load_real_scan(subject, "64mT_T2w")
        preprocessed = preprocess_scan(CheckedScan(scan, {}), STARTER, ADULT_MONTHS)
        to_t1w = load_real_scan(subject, "64mT_T2w_registered").affine @ np.linalg.inv(scan.affine)
        for offset in range(1 + stranger_count):
            other = SUBJECTS[(index + offset) % len(SUBJECTS)]
            reference = load_real_scan(other, "3T_T1w")
            print_pair_fit(
                f"{subject} with {other}", preprocessed, reference, None if offset else to_t1w
            )


def measure_simulated_pairs(age_months):
    rng = np.random.default_rng(age_months)
    (reference, planes), (stranger, _) = (
        simulate_session(
            load_label_map(get_data_path(f"label_maps/training_seg_{number}")),
            age_months,
            ["axial"],
            rng,
        )
        for number in (18, 19)
    )
    preprocessed = preprocess_scan(CheckedScan(planes["axial"], {}), STARTER, age_months)
    print_pair_fit(f"{age_months} months, own", preprocessed, reference)
    print_pair_fit(f"{age_months} months, stranger", preprocessed, stranger)


if __name__ == "__main__":
    print("pair | fit | mirrored fit | flag | error in mm")
    measure_real_pairs(int(sys.argv[1]) if sys.argv[1:] else len(SUBJECTS) - 1)
    for age_months in (0, 6, 24):
        measure_simulated_pairs(age_months)
