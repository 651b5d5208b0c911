"""`register_to_template` against antsRegistrationSyNQuick[r] at 1 mm, each on one thread.

GAMBAS_TEST_DATA=... python benchmarks/registration.py

Time is measured on the real scan. Error is the mean target registration error of the brain's
voxels, on simulated scans of the atlas's own head in known poses.
"""

import tempfile
import time
from dataclasses import replace

import ants
import numpy as np
from nibabel.affines import apply_affine
from standard import get_data_path

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.anatomy.growth import ADULT_MONTHS
from gambas_app.anatomy.registration import register_to_template
from gambas_app.anatomy.templates import STARTER, render_age_template
from gambas_app.imaging.loading import load_volume, make_nifti_image
from gambas_app.simulation.scanner import (
    FIELD_OF_VIEW_MM,
    Acquisition,
    apply_bias_field,
    apply_low_field_contrast,
    simulate_acquisition,
)
from gambas_app.simulation.study import make_head_grid
from gambas_app.simulation.subject import SubjectParameters, render_head

TO_LPS = np.array([-1, -1, 1])


def register_with_gambas(scan, age_months, points):
    """Register and resample `scan`, and map the (n, 3) template `points` to its coordinates."""
    registration = register_to_template(scan, STARTER, age_months)
    scan.resample_to(registration.grid.apply_transform(registration.to_scan))
    return apply_affine(registration.to_scan, points)


def to_ants(volume):
    """Convert `volume` to an ANTsPy image."""
    return ants.from_nibabel_nifti(make_nifti_image(volume))


def register_with_ants(scan, age_months, points):
    """Register `scan` with ANTs' preset, and map the (n, 3) template `points` to its coordinates."""
    with tempfile.TemporaryDirectory() as directory:
        template, transform_type = (
            to_ants(render_age_template(age_months, 1.0).image),
            "antsRegistrationSyNQuick[r]",
        )
        result = ants.registration(
            template, to_ants(scan), transform_type, outprefix=f"{directory}/"
        )
        transform = ants.read_transform(result["fwdtransforms"][0])
    return np.array([transform.apply_to_point(point) for point in points * TO_LPS]) * TO_LPS


def main():
    scan, seconds = load_volume(get_data_path("hyperfine/MS017_T2")), []
    render_age_template(ADULT_MONTHS, 1.0)  # the baseline would read its template from a file
    for register in (register_with_ants, register_with_gambas):
        start_time = time.perf_counter()
        register(scan, ADULT_MONTHS, np.zeros((1, 3)))
        seconds.append(time.perf_counter() - start_time)
    ratio = seconds[0] / seconds[1]
    print("baseline {:.1f} s, ours {:.1f} s,".format(*seconds), f"ratio {ratio:.1f}")

    rng = np.random.default_rng(0)
    print("error in mm | baseline | ours")
    for age_months, degrees in ((0, 10), (3, 20), (6, 10), (12, 20), (24, 10), (6, 60)):
        head = render_head(
            load_atlas_label_map(),
            SubjectParameters.draw_typical(rng, age_months),
            make_head_grid(age_months),
        )[0]
        axis = rng.normal(size=3)
        rotation_vector = degrees * axis / np.linalg.norm(axis)
        acquisition = replace(Acquisition.draw_typical(rng), rotation_degrees=rotation_vector)
        low_field_image = apply_low_field_contrast(apply_bias_field(head, rng), rng)
        scan = simulate_acquisition(low_field_image, acquisition, FIELD_OF_VIEW_MM)
        brain = render_age_template(age_months).brain
        points = brain.grid.to_world(np.argwhere(brain.data > 0.5)[::500])
        expected = apply_affine(acquisition.get_pose(head.grid.center), points)
        errors = (
            np.linalg.norm(register(scan, age_months, points) - expected, axis=1).mean()
            for register in (register_with_ants, register_with_gambas)
        )
        print(
            f"{age_months} months, rotated {degrees} degrees",
            *(f"{error:.1f}" for error in errors),
            sep=" | ",
        )


if __name__ == "__main__":
    main()
