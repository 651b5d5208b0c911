"""Compare candidates for the starter model without using the held-out standard test.

python benchmarks/development.py BRAIN MODEL [MODEL ...]

BRAIN is a T1w brain that no candidate was trained on. A T2w contrast is synthesised from it, and
small hyperintense lesions are inserted.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage
from standard import compute_brain_psnr, simulate_scan

from gambas_app.anatomy.tissues import Tissue
from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import resolve_model
from gambas_app.simulation.contrast_synthesis import ContrastSource
from gambas_app.simulation.study import make_head_grid
from gambas_app.simulation.subject import SubjectParameters

AGES_MONTHS = (12, 600)
LESION_RADII_MM = (2, 3)
LESION_COUNT = 40
LESION_CONTRAST = 0.45
MIN_LESION_DISTANCE_MM = 16
BOX_RADIUS = 10
CENTER_DISTANCE = np.linalg.norm(np.indices((2 * BOX_RADIUS + 1,) * 3) - BOX_RADIUS, axis=0)


class LesionCase:
    """A reference with lesions, synthesised from `source` at `age_months`, and its simulated scan."""

    def __init__(self, source, age_months):
        rng = np.random.default_rng(age_months)
        subject = replace(SubjectParameters.draw_typical(rng, age_months), lesions=0)
        self.reference, tissues = source.render(subject, make_head_grid(age_months))
        self.reference.data[self.reference.data < 0.02 * self.reference.data.max()] = 0
        self.brain_mask = ndimage.binary_erosion(tissues.data > 0, iterations=3)
        boxes = [
            tuple(slice(n - BOX_RADIUS, n + BOX_RADIUS + 1) for n in center)
            for center in draw_lesion_centers(tissues, rng)
        ]
        self.boxes = {
            radius: boxes[n :: len(LESION_RADII_MM)] for n, radius in enumerate(LESION_RADII_MM)
        }
        for radius, boxes in self.boxes.items():
            ball = ndimage.gaussian_filter(1.0 * (radius >= CENTER_DISTANCE), 0.6)
            for box in boxes:
                self.reference.data[box] *= 1 + LESION_CONTRAST * ball
        self.scan = simulate_scan(self.reference)
        self.cubic = self.scan.resample_to(self.reference.grid, "cubic", extend=True)

    def format_metrics(self, image):
        """Return the table cells of `image`: PSNR gain, retained contrast and false-spot count."""
        baseline = compute_brain_psnr(self.cubic, self.reference, self.brain_mask)
        gain = compute_brain_psnr(image, self.reference, self.brain_mask) - baseline
        retained = [
            self.measure_contrast(image, radius) / self.measure_contrast(self.reference, radius)
            for radius in LESION_RADII_MM
        ]
        return (
            f"{gain:+.2f} dB",
            *(f"{fraction:.0%}" for fraction in retained),
            self.count_false_spots(image),
        )

    def measure_contrast(self, image, radius):
        """Sum, over the lesions of `radius` mm in `image`, the lesion mean minus the shell median."""
        ball = radius >= CENTER_DISTANCE
        shell = (radius + 1 < CENTER_DISTANCE) & (radius + 3 >= CENTER_DISTANCE)
        patches = (image.data[box] for box in self.boxes[radius])
        return sum(patch[ball].mean() - np.median(patch[shell]) for patch in patches)

    def count_false_spots(self, image):
        """Count the components in homogeneous tissue where `image`, smoothed by 1 mm, errs by 10 %."""
        smoothed = self.reference.apply_gaussian(1.0).data
        is_uniform = ndimage.maximum_filter(smoothed, 7) < 1.25 * ndimage.minimum_filter(
            smoothed, 7
        )
        error = np.abs(image.apply_gaussian(1.0).data - smoothed)
        spot_mask = self.brain_mask & is_uniform & (error > 0.1 * self.reference.data)
        return ndimage.label(spot_mask)[1]


def draw_lesion_centers(tissues, rng):
    """Draw well-separated voxel indices in the deep white matter of `tissues`, using `rng`."""
    white_matter_mask = ndimage.distance_transform_edt(tissues.data == Tissue.WHITE) > 3
    centers: list[np.ndarray] = []
    for index in rng.permutation(np.argwhere(white_matter_mask))[:5000]:
        if all(np.linalg.norm(index - other) > MIN_LESION_DISTANCE_MM for other in centers):
            centers.append(index)
    return centers[:LESION_COUNT]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("brain", type=Path)
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    source = ContrastSource.load(arguments.brain)
    enhancers = {name: Enhancer.load(resolve_model(name, None)) for name in arguments.models}
    print(
        "months | image | gain",
        *(f"{2 * radius} mm retained" for radius in LESION_RADII_MM),
        "false spots",
        sep=" | ",
    )
    for age_months in AGES_MONTHS:
        case = LesionCase(source, age_months)
        print(age_months, "unenhanced", *case.format_metrics(case.cubic), sep=" | ")
        for name, enhancer in enhancers.items():
            network_output = enhancer.enhance_volume(case.cubic)
            print(
                age_months, f"{name}, network only", *case.format_metrics(network_output), sep=" | "
            )
            postprocessed = enhancer.postprocess_volume(network_output, case.scan)
            print(age_months, name, *case.format_metrics(postprocessed), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
