"""Registration to the atlas, to templates and between scans, and its quality flags."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import compute_pose_error, get_public_data
from scipy.spatial.transform import Rotation

from gambas_app.anatomy import growth
from gambas_app.anatomy.coregistration import coregister_image
from gambas_app.anatomy.planes import coregister_planes
from gambas_app.anatomy.registration import check_coverage, register_to_atlas, register_to_template
from gambas_app.anatomy.templates import STARTER, render_age_template, resolve_templates
from gambas_app.errors import DataError
from gambas_app.imaging.loading import load_volume, save_volume
from gambas_app.imaging.search import HeadFeatures
from gambas_app.imaging.volume import Grid, Volume, make_centered_transform
from gambas_app.processing.coregister import check_pair_fit
from gambas_app.simulation.scanner import FIELD_OF_VIEW_MM, Acquisition, simulate_acquisition


@pytest.fixture(scope="module")
def real_registration():
    scan = load_volume(get_public_data("hyperfine/MS017_T2.nii.gz"))
    return scan, register_to_template(scan, STARTER, 480)


@pytest.fixture(scope="module")
def newborn_registration(newborn):
    return register_to_template(newborn[1]["axial"], STARTER, 0)


@pytest.fixture(scope="module")
def unrotated_registration(newborn):
    """A low-field scan in the world of the high-field scan, and its atlas registration."""
    scan = simulate_acquisition(newborn[0], Acquisition(), np.full(3, 190))
    return scan, register_to_atlas(scan, 0)


@pytest.mark.parametrize(
    "rotation_degrees",
    [(90, 0, 0), (-90, 0, 0), (0, 90, 0), (0, 0, -90), (0, 0, 60), (45, -55, 50)],
)
def test_register_to_template_recovers_any_pose_of_real_scan(real_registration, rotation_degrees):
    scan, baseline = real_registration
    transform = make_centered_transform(
        scan.grid.center,
        Rotation.from_rotvec(rotation_degrees, degrees=True).as_matrix(),
        np.array([58, -58, 58]),
    )
    rotated = register_to_template(scan.apply_transform(transform), STARTER, 480)
    error_mm, error_degrees = compute_pose_error(
        np.linalg.inv(transform @ baseline.to_scan) @ rotated.to_scan, np.zeros(3)
    )
    assert error_mm < 2 and error_degrees < 2
    # A quarter turn cannot be told from two exchanged array axes.
    assert set(rotated.flags) == ({"rotation"} if np.linalg.norm(rotation_degrees) > 80 else set())


@pytest.mark.parametrize(
    "corrupt_array",
    [lambda data: data[:, :, ::-1], lambda data: data[:, ::-1], lambda data: data.swapaxes(0, 1)],
    ids=["reversed-slices", "reversed-rows", "exchanged-axes"],
)
def test_register_to_template_flags_mirrored_array(newborn, corrupt_array):
    scan = newborn[1]["axial"].reorient()
    flags = register_to_template(scan.with_data(corrupt_array(scan.data)), STARTER, 0).flags
    assert list(flags) == ["rotation"] and "left and right may be swapped" in flags["rotation"]


def test_register_to_template_is_reproducible_in_any_axis_order(real_registration):
    scan, baseline = real_registration
    assert np.array_equal(register_to_template(scan, STARTER, 480).to_scan, baseline.to_scan)
    assert np.allclose(
        register_to_template(scan.reorient("SLP"), STARTER, 480).to_scan,
        baseline.to_scan,
        atol=0.05,
    )


@pytest.mark.parametrize(
    ("name", "age_months", "min_fit"),
    [("neonatal_64mT/average_T2w", 0, 0.75), ("templates/bcp4d_03mo_T2w", 3, 0.5)],
)
def test_real_infant_templates_fit_well_above_threshold(name, age_months, min_fit):
    image = load_volume(get_public_data(f"{name}.nii.gz"))
    assert register_to_atlas(image, age_months).score > min_fit


def test_register_to_template_flags_real_t1w_scan():
    t1w = load_volume(get_public_data("hyperfine/MS017_T1.nii.gz"))
    assert "poor-fit" in register_to_template(t1w, STARTER, 480).flags


def test_register_to_template_stays_rigid_with_larger_reoriented_template(
    newborn, newborn_registration, tmp_path
):
    scan = newborn[1]["axial"]
    save_volume(render_age_template(24).image.reorient("LIA"), tmp_path / "large.nii.gz")
    large = register_to_template(scan, resolve_templates(str(tmp_path / "large.nii.gz")), 0)
    assert np.allclose(large.to_scan[:3, :3] @ large.to_scan[:3, :3].T, np.eye(3))
    assert large.grid.axis_order == "LIA" and np.allclose(large.grid.spacing, 1)
    difference = np.linalg.inv(newborn_registration.to_scan) @ large.to_scan
    assert max(compute_pose_error(difference, np.zeros(3))) < 2


def test_register_to_template_flags_oversized_head_without_cropping(real_registration):
    scan, baseline = real_registration
    wrong_age = register_to_template(scan, STARTER, 0)
    assert "head-size" in wrong_age.flags
    assert (
        compute_pose_error(np.linalg.inv(baseline.to_scan) @ wrong_age.to_scan, np.zeros(3))[1] < 4
    )
    brain = baseline.head.apply_transform(np.linalg.inv(wrong_age.to_scan))
    assert brain.make_brain_mask(wrong_age.grid).sum() / 1000 == pytest.approx(
        brain.volume_ml, rel=0.02
    )


def test_register_to_template_selects_by_head_size_without_age(newborn):
    assert register_to_template(newborn[1]["axial"], STARTER, None).template.oldest_months <= 1


@pytest.mark.parametrize("age", [0, 6, 36])
def test_age_template_has_typical_intracranial_volume(age):
    brain = render_age_template(age).brain
    assert brain.data.sum() * brain.grid.voxel_mm3 / 1000 == pytest.approx(
        growth.get_typical_icv_ml(age), rel=0.02
    )


def test_register_to_template_flags_noise(newborn):
    scan = newborn[1]["axial"]
    noise = np.random.default_rng(0).rayleigh(1, scan.grid.shape).astype(np.float32)
    flags = register_to_template(scan.with_data(noise), STARTER, 0).flags
    assert set(flags) == {"poor-fit", "head-size"}


def test_register_to_template_flags_phantom(newborn):
    scan = newborn[1]["axial"]
    radius_mm = np.linalg.norm(scan.grid.get_points() - scan.grid.center, axis=-1)
    phantom = ((radius_mm < 50) + 0.01).astype(np.float32)
    assert set(register_to_template(scan.with_data(phantom), STARTER, 0).flags) == {"poor-fit"}


def test_head_features_ignore_zero_padding_around_noisy_air():
    grid = Grid.from_center(np.zeros(3), (60, 60, 60), 4.0)
    points = grid.get_points()
    air = 0.05 * (np.abs(points).max(axis=-1) < 90)
    head = np.linalg.norm(points, axis=-1) < 45
    features = HeadFeatures(Volume(np.maximum(air, head).astype(np.float32), grid.affine))
    assert features.radius == pytest.approx(45, abs=6)


def zero_inferior_half(scan):
    slice_count = scan.grid.shape[2]
    return scan.with_data(scan.data * (np.arange(slice_count) >= slice_count // 2))


def test_register_to_template_rejects_half_head(newborn):
    with pytest.raises(DataError, match=r"No head was detected: .* is \d\d ml, expected 80 to"):
        register_to_template(zero_inferior_half(newborn[1]["axial"]), STARTER, 0)


def test_check_coverage_flags_zeroed_and_cropped_scans(newborn, newborn_registration):
    scan, registration = newborn[1]["axial"], newborn_registration.head
    assert not check_coverage(scan, registration)
    for partial_scan in (zero_inferior_half(scan), scan.crop_to(np.s_[:, :, 20:])):
        assert set(check_coverage(partial_scan, registration)) == {"partial-head"}


def test_coregister_image_recovers_large_rotation(newborn):
    high_field = newborn[0]
    acquisition = Acquisition(
        rotation_degrees=np.array([40.0, -20, 70]), shift_mm=np.array([9.0, -5, 4])
    )
    scan = simulate_acquisition(high_field, acquisition, np.full(3, 190))
    transform, _, pair_fit = coregister_image(scan, register_to_atlas(scan, 0), high_field)
    difference = transform @ acquisition.get_pose(high_field.grid.center)
    assert max(compute_pose_error(difference, np.zeros(3))) < 0.6
    assert not check_pair_fit(pair_fit)


@pytest.mark.parametrize(
    "white_matter_signal", [0.4, 1.0], ids=["newborn-contrast", "adult-contrast"]
)
def test_coregister_image_accepts_prealigned_t1w_image(
    newborn, unrotated_registration, white_matter_signal
):
    high_field = newborn[0]
    t1w_data = np.interp(high_field.data, [0.1, 0.43, 0.64, 1], [0, 0.6, white_matter_signal, 0.1])
    t1w = high_field.with_data(t1w_data.astype(np.float32))
    transform, _, pair_fit = coregister_image(*unrotated_registration, t1w)
    assert max(compute_pose_error(transform, np.zeros(3))) < 1
    assert not check_pair_fit(pair_fit)


def test_coregister_planes_matches_intensity_and_excludes_motion(newborn, newborn_registration):
    high_field, planes = newborn
    motion_corrupted = simulate_acquisition(
        high_field, Acquisition("sagittal", motion=5), FIELD_OF_VIEW_MM
    )
    other_scans = {
        "bright": planes["coronal"].with_data(3 * planes["coronal"].data),
        "corrupted": motion_corrupted,
        "reversed": planes["coronal"].with_data(planes["coronal"].data[:, ::-1]),
    }
    included, flags = coregister_planes(planes["axial"], newborn_registration.head, other_scans)
    assert list(included) == ["bright"] and "corrupted" in flags["plane-left-out"]
    assert flags["plane-mirrored"].startswith("reversed:")
    assert included["bright"].data.max() == pytest.approx(planes["coronal"].data.max(), rel=0.03)


@pytest.mark.parametrize("first", ["", "import ants"])
def test_ants_library_loads_alone_and_is_shared_with_antspy(first):
    program = f"""{first}
import sys
from gambas_app.imaging.ants_bridge import load_ants_library
library, has_package = load_ants_library(), "ants" in sys.modules
import ants
print(has_package, ants.internal.lib is library, ants.make_image((2, 3), 4).sum())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"{bool(first)} True 24.0\n", "")
