"""Data consistency on phantoms, in both interfaces, and in the report's methods text."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import add_scan, run_program, save_identity_model, write_ages
from scipy import ndimage

import gambas_app
from gambas_app.bids.results import ScanResult
from gambas_app.enhancement.data_consistency import apply_data_consistency
from gambas_app.evaluation.consistency import check_consistency
from gambas_app.imaging.loading import load_volume, make_nifti_image, read_volume
from gambas_app.imaging.separable import draw_smooth_noise
from gambas_app.imaging.volume import Grid, Volume
from gambas_app.reports.methods import describe_methods
from gambas_app.simulation.scanner import Acquisition, simulate_acquisition

GRID = Grid.from_center(np.zeros(3), (72, 72, 72))
RADIUS = np.linalg.norm(GRID.get_points(), axis=-1)
OBLIQUE_ACQUISITION = Acquisition(noise=0, rotation_degrees=np.array([8.0, -5.0, 12.0]))


METHODS_SENTENCE_FRAGMENT = "was added back"


def make_sphere(radius):
    return ndimage.gaussian_filter(np.float32(radius > RADIUS), 0.6)


@pytest.fixture(scope="module")
def phantom():
    """A sphere with a uniform core and a textured shell, on a zero background."""
    texture = np.tanh(3 * draw_smooth_noise(np.random.default_rng(0), GRID.shape, 5))
    return Volume(
        np.float32(100 * make_sphere(30) * (1 + 0.4 * texture * (1 - make_sphere(14)))), GRID.affine
    )


def simulate_scan(image, acquisition):
    return simulate_acquisition(image, acquisition).apply_transform(
        np.linalg.inv(acquisition.get_pose(GRID.center))
    )


def measure_lesion_contrast(image):
    return image.data[RADIUS < 2].mean() - np.median(image.data[RADIUS < 8])


@pytest.mark.parametrize("plane", ["axial", "coronal", "sagittal"])
@pytest.mark.parametrize("lesion_contrast", [40, -40])
def test_data_consistency_recovers_removed_lesion_without_overshoot(
    phantom, plane, lesion_contrast
):
    reference = phantom.with_data(phantom.data + lesion_contrast * make_sphere(3))
    scan = simulate_scan(reference, replace(OBLIQUE_ACQUISITION, plane=plane))
    recovered_fraction = measure_lesion_contrast(
        apply_data_consistency(phantom, scan)
    ) / measure_lesion_contrast(scan.resample_to(GRID, "cubic"))
    assert 0.6 < recovered_fraction < 1


def test_data_consistency_recovers_lesion_in_tissue_under_a_tenth_of_maximum():
    image = Volume(100 * make_sphere(30) - 93 * make_sphere(28.5), GRID.affine)
    scan = simulate_scan(image.with_data(image.data - 3 * make_sphere(3)), OBLIQUE_ACQUISITION)
    expected = measure_lesion_contrast(scan.resample_to(GRID, "cubic"))
    assert 0.6 < measure_lesion_contrast(apply_data_consistency(image, scan)) / expected < 1


def test_data_consistency_attenuates_hallucinated_lesion(phantom):
    hallucinated = phantom.with_data(phantom.data + 40 * make_sphere(4))
    assert measure_lesion_contrast(
        apply_data_consistency(hallucinated, simulate_scan(phantom, OBLIQUE_ACQUISITION))
    ) < 0.5 * measure_lesion_contrast(hallucinated)


@pytest.mark.parametrize(
    "profile_overrides",
    [
        {},
        {"slice_blur_mm": 2.2, "pixel_blur_mm": 1.1},
        {"slice_blur_mm": 0.5, "slice_box_mm": 3.0, "pixel_blur_mm": 0.5},
        {"pixel_mm": 0.6, "slice_mm": 0.6, "slice_box_mm": 0, "slice_blur_mm": 0.8},
    ],
)
def test_data_consistency_preserves_correct_image_for_any_slice_profile(phantom, profile_overrides):
    scan = simulate_scan(phantom, replace(OBLIQUE_ACQUISITION, **profile_overrides))
    correction_error, interpolation_error = (
        (image.data - phantom.data)[RADIUS < 27].std()
        for image in (apply_data_consistency(phantom, scan), scan.resample_to(GRID, "cubic"))
    )
    assert correction_error < 0.2 * interpolation_error


def test_data_consistency_adds_little_tissue_noise_and_no_background_noise(phantom):
    scan = simulate_scan(phantom, replace(OBLIQUE_ACQUISITION, noise=0.03, noise_sigma_pixels=0))
    result = apply_data_consistency(phantom, scan).data
    assert result[RADIUS < 10].std() < 0.5 * scan.resample_to(GRID, "cubic").data[RADIUS < 10].std()
    assert result[RADIUS > 38].mean() < 0.01 and result.min() >= 0


def test_data_consistency_adds_no_artifact_at_slab_boundary(phantom):
    slab = simulate_scan(phantom, Acquisition(noise=0)).crop_to(
        (slice(None), slice(None), slice(4, 10))
    )
    cropped = phantom.with_data(phantom.data * (slab.resample_to(GRID).data > 0))
    assert np.abs(apply_data_consistency(cropped, slab).data - cropped.data).max() < 4


@pytest.mark.parametrize(
    ("model_fields", "expects_sentence"),
    [({"restoring": True}, True), ({"restoring": False}, False), ({}, False)],
    ids=["enabled", "disabled", "not-recorded"],
)
def test_methods_text_describes_data_consistency_only_if_enabled(model_fields, expects_sentence):
    provenance = {
        "version": "1.2.3",
        "model": "example",
        "template": "MNIInfant",
        "model_sha256": "0" * 64,
        "trained_on": "simulated scans",
        **model_fields,
    }
    result = ScanResult(source="s", subject="1", session=None, status="done", provenance=provenance)
    text = describe_methods([result]).markdown
    assert "example" in text
    assert (METHODS_SENTENCE_FRAGMENT in text) == expects_sentence


@pytest.mark.filterwarnings("ignore::gambas_app.FlagWarning")
def test_cli_and_api_apply_data_consistency_after_mismatch_check(newborn, tmp_path):
    bids_directory, scan = tmp_path / "bids", newborn[1]["axial"]
    add_scan(bids_directory, "sub-01", volume=scan)
    write_ages(bids_directory, **{"01": 0})
    model, output_directory = (
        save_identity_model(tmp_path / "model.safetensors", restoring=True),
        tmp_path / "out",
    )
    process = run_program(
        "gambas-bids",
        bids_directory,
        output_directory,
        "participant",
        "--model",
        model,
        "--segmenter",
        "none",
    )
    assert process.returncode == 0, process.stderr
    assert METHODS_SENTENCE_FRAGMENT in (output_directory / "sub-01.html").read_text()
    network_output, saved, mismatch = (
        load_volume(next(output_directory.rglob(f"*desc-{name}_T2w.nii.gz")))
        for name in ("preproc", "tiny", "tinymismatch")
    )
    api_result = gambas_app.enhance(make_nifti_image(scan), model=model, age_months=0)
    mean_correction = np.abs(saved.data - network_output.data).mean()
    assert np.abs(read_volume(api_result).data - saved.data).mean() < 0.1 * mean_correction
    mismatch_before, mismatch_after = (
        check_consistency(
            scan, image.apply_transform(api_result.extra["to_scan"]), mismatch.data != 0
        ).mismatch
        for image in (network_output, saved)
    )
    assert np.abs(mismatch.data).max() == pytest.approx(mismatch_before, rel=0.02) != mismatch_after
