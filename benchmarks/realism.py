"""Compare image statistics of simulated adult scans with those of a real 64 mT adult scan.

GAMBAS_TEST_DATA=... python benchmarks/realism.py [PICTURE.png]

`typical` is what `gambas-tools simulate` makes, and `varied` what the starter model is trained on.
"""

import sys
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from standard import get_data_path, load_training_label_map

from gambas_app.anatomy.registration import register_to_atlas
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.quality import measure_scan_quality
from gambas_app.simulation.scanner import (
    FIELD_OF_VIEW_MM,
    Acquisition,
    apply_bias_field,
    apply_long_echo_contrast,
    simulate_acquisition,
)
from gambas_app.simulation.study import make_head_grid, simulate_session
from gambas_app.simulation.subject import SubjectParameters
from gambas_app.training.simulated import render_random_image

AGE_MONTHS = 600
MAD_PER_SD = 0.6745


def measure_statistics(scan):
    """Return the relative noise, sharpness and contrast of `scan` inside the brain.

    Noise includes the finest detail. It is measured in the most uniform 20 % of the brain, because
    the real scan's background is zero.
    """
    brain = register_to_atlas(scan, AGE_MONTHS).make_brain_mask(scan.grid)
    median = np.median(scan.data[brain])
    curvature = np.outer([1, -2, 1], [1, -2, 1])[..., None] / 6  # keeps the SD of white noise
    local_range = ndimage.maximum_filter(scan.data, (7, 7, 1)) - ndimage.minimum_filter(
        scan.data, (7, 7, 1)
    )
    uniform = brain & (local_range < np.percentile(local_range[brain], 20))
    noise = np.median(np.abs(ndimage.convolve(scan.data, curvature)[uniform])) / MAD_PER_SD
    contrast = np.percentile(scan.data[brain], 99) / median
    return noise / median, measure_scan_quality(scan, brain).sharpness, contrast


def simulate_typical_scan(number, rng):
    """Simulate an axial scan of label map `number` with typical parameters drawn from `rng`."""
    return simulate_session(load_training_label_map(number), AGE_MONTHS, ["axial"], rng)[1]["axial"]


def simulate_varied_scan(number, rng):
    """Simulate an axial scan of label map `number` as training does. Odd numbers are denoised."""
    subject, grid = SubjectParameters.draw_varied(rng, AGE_MONTHS), make_head_grid(AGE_MONTHS)
    image = apply_bias_field(
        render_random_image(load_training_label_map(number), subject, grid, True, rng)[0], rng
    )
    acquisition = replace(Acquisition.draw_varied(rng), plane="axial")
    if number % 2:
        image, acquisition = apply_long_echo_contrast(image, rng), acquisition.with_denoising(rng)
    return simulate_acquisition(image, acquisition, FIELD_OF_VIEW_MM)


def main():
    rng = np.random.default_rng(0)
    scans = {"real": [load_volume(get_data_path("hyperfine/MS017_T2")).reorient()]}
    for name, simulate, count in (
        ("typical", simulate_typical_scan, 4),
        ("varied", simulate_varied_scan, 12),
    ):
        scans[name] = [simulate(number + 1, rng) for number in range(count)]
    print("scans | grain | sharpness | contrast")
    for name, group in scans.items():
        columns = np.transpose([measure_statistics(scan) for scan in group])
        print(name, *(f"{min(c):.3f} to {max(c):.3f}" for c in columns), sep=" | ")
    if sys.argv[1:]:
        figure = Figure((16, 10), layout="tight")
        panels = [(name, scan) for name, group in scans.items() for scan in group[:4]][:8]
        for axes, (name, scan) in zip(figure.subplots(2, 4).flat, panels, strict=True):
            axes.imshow(scan.data[..., scan.grid.shape[2] * 4 // 7].T, "gray", origin="lower")
            axes.set(title=name, xticks=[], yticks=[])
        figure.savefig(sys.argv[1], dpi=90)


if __name__ == "__main__":
    main()
