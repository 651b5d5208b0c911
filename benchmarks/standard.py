"""Shared benchmark utilities: public data, and the standard test's reference, scan and metric."""

import os
import sys
from functools import cache
from pathlib import Path

import numpy as np
from scipy import ndimage

from gambas_app.anatomy.label_maps import load_label_map
from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import resolve_model
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.volume import Volume
from gambas_app.simulation.study import make_head_grid
from gambas_app.simulation.subject import SubjectParameters, render_head

STANDARD_FILES = (
    "templates/bcp4d_03mo_T2w",
    "templates/bcp4d_12mo_T2w",
    "templates/bcp4d_24mo_T2w",
    "high_field/arc_M2208_T2w",
    "high_field/ms_cross07_T2w",
)


def get_data_path(name, suffix=".nii.gz"):
    """Return the path of `name` plus `suffix` under GAMBAS_TEST_DATA."""
    if "GAMBAS_TEST_DATA" not in os.environ:
        sys.exit("Set GAMBAS_TEST_DATA to the directory of public data (see docs/validation.md).")
    return Path(os.environ["GAMBAS_TEST_DATA"], name + suffix)


@cache
def load_starter_enhancer():
    """Load the starter model, or the model file in GAMBAS_CANDIDATE if that is set."""
    return Enhancer.load(resolve_model(os.environ.get("GAMBAS_CANDIDATE", "starter"), None))


def enhance_image(image, source):
    """Enhance and post-process `image`, interpolated from the scan `source`, as `participant` does."""
    return load_starter_enhancer().postprocess_volume(
        load_starter_enhancer().enhance_volume(image), source
    )


@cache
def load_training_label_map(number):
    """Load SynthSeg's training label map `number` (1 to 20)."""
    return load_label_map(get_data_path(f"label_maps/training_seg_{number:02}"))


def simulate_subject(number, age_months, rng):
    """Return a high-field image and tissue labels at `age_months`, from label map `number`."""
    return render_head(
        load_training_label_map(number),
        SubjectParameters.draw_typical(rng, age_months),
        make_head_grid(age_months),
    )


def load_reference(name):
    """Load the public image `name` at 1 mm in RAS, with values below 2 % of the maximum zeroed."""
    source = load_volume(get_data_path(name)).reorient()
    reference = source.resample_to(source.grid.with_spacing(1.0))
    reference.data[reference.data < 0.02 * reference.data.max()] = 0
    return reference


def make_brain_mask(reference):
    """Return the non-zero mask of `reference`, with holes filled and eroded by three voxels."""
    return ndimage.binary_erosion(ndimage.binary_fill_holes(reference.data > 0), iterations=3)


def simulate_scan(reference, blur=(0.7, 0.7, 1.8), spacing=(1.5, 1.5, 5), noise=0.03, seed=0):
    """Blur `reference` by the Gaussian sigmas `blur` (mm), and resample it to `spacing` (mm).

    Rician `noise`, relative to the 99.5th percentile, is drawn from `seed`.
    """
    scan = reference.apply_gaussian(np.array(blur)).resample_to(
        reference.grid.with_spacing(np.array(spacing))
    )
    sigma = noise * np.percentile(reference.data[reference.data > 0], 99.5)
    real, imaginary = np.random.default_rng(seed).normal(0, sigma, (2, *scan.grid.shape))
    return Volume(np.hypot(scan.data + real, imaginary).astype(np.float32), scan.affine)


def compute_brain_psnr(image, reference, mask):
    """Return the PSNR in dB of `image` within `mask`, after a linear intensity fit to `reference`."""
    predicted, expected = image.data[mask], reference.data[mask]
    mean_squared_error = expected.var() * (1 - np.corrcoef(predicted, expected)[0, 1] ** 2)
    return 10 * np.log10(expected.max() ** 2 / mean_squared_error)
