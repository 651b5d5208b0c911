"""Simulated heads and scans, and the fusion and quality checks that they validate."""

from functools import cache

import numpy as np
import pytest
from scipy import ndimage

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.anatomy.growth import get_relative_size
from gambas_app.anatomy.head import TissueMap
from gambas_app.anatomy.templates import make_starter_grid
from gambas_app.anatomy.tissues import FLUIDS, INTRACRANIAL, Tissue
from gambas_app.cli import tools
from gambas_app.evaluation.consistency import check_consistency
from gambas_app.imaging.forward_model import average_scans, fuse_scans
from gambas_app.imaging.loading import load_volume, save_volume
from gambas_app.imaging.quality import measure_scan_quality
from gambas_app.imaging.volume import Grid, Volume
from gambas_app.simulation.contrast_synthesis import ContrastSource
from gambas_app.simulation.detail import add_fine_detail
from gambas_app.simulation.scanner import (
    FIELD_OF_VIEW_MM,
    SLICE_AXIS,
    Acquisition,
    simulate_acquisition,
)
from gambas_app.simulation.subject import Lesion, SubjectParameters, render_head


@cache
def render_subject(age, lesion_count=0):
    subject = SubjectParameters.draw_typical(np.random.default_rng(0), age, lesion_count)
    return subject, *render_head(load_atlas_label_map(), subject, make_starter_grid(age + 3))


@cache
def simulate_scan(motion):
    """Return a scan of the 12-month-old subject, and brain and head masks on its grid."""
    _, reference, tissues = render_subject(12)
    scan = simulate_acquisition(reference, Acquisition(motion=motion), FIELD_OF_VIEW_MM)
    labels = tissues.resample_to(scan.grid, "nearest").data
    return scan, np.isin(labels, INTRACRANIAL), labels > 0


@pytest.mark.parametrize(("age", "white_is_brighter"), [(1, True), (24, False)])
def test_render_head_matches_size_anatomy_and_contrast_of_age(age, white_is_brighter):
    subject, image, tissues = render_subject(age)
    white, cortex = (
        image.data[tissues.data == tissue].mean() for tissue in (Tissue.WHITE, Tissue.CORTEX)
    )
    assert (white > cortex) == white_is_brighter
    assert np.isin(tissues.data, INTRACRANIAL).sum() / 1000 == pytest.approx(
        subject.volume_ml, rel=0.1
    )
    rendered_fraction, atlas_fraction = (
        np.isin(labels, FLUIDS).sum() / np.isin(labels, INTRACRANIAL).sum()
        for labels in (tissues.data, load_atlas_label_map().tissues.data)
    )
    assert rendered_fraction < 0.8 * atlas_fraction


def test_render_head_keeps_lesions_local():
    changed = np.abs(render_subject(1, 4)[1].data - render_subject(1)[1].data) > 0.02
    assert 20 < changed.sum() < 0.05 * changed.size


def test_simulate_command_accepts_high_field_scan(newborn, tmp_path):
    save_volume(newborn[0], tmp_path / "real.nii.gz")
    arguments = [
        "simulate",
        str(tmp_path / "bids"),
        "--high-field",
        str(tmp_path / "real.nii.gz"),
        "--ages",
        "0",
        "--planes",
        "coronal",
    ]
    assert tools.main(arguments) == 0
    assert np.allclose(
        load_volume(tmp_path / "bids/sub-01/anat/sub-01_acq-cor_T2w.nii.gz").grid.spacing,
        (1.5, 5, 1.5),
    )
    assert tools.main(arguments) == 64  # an existing study is never overwritten


def test_fuse_scans_has_lower_error_than_average_scans(newborn):
    reference = newborn[0].crop_to((slice(35, 99),) * 3)
    scans = [simulate_acquisition(reference, Acquisition(plane)) for plane in SLICE_AXIS]
    for subset in (scans, scans[1:]):
        errors = [
            np.std((combine(subset, reference.grid).data - reference.data)[6:-6, 6:-6, 6:-6])
            for combine in (fuse_scans, average_scans)
        ]
        assert 20 * np.log10(errors[1] / errors[0]) > 1.5


@pytest.mark.parametrize(
    ("motion", "lesion_contrast", "expected_flags"),
    [(0, 0, set()), (0, 0.3, {"inconsistent"}), (5, 0, {"motion", "inconsistent"})],
    ids=["valid", "hallucination", "motion"],
)
def test_check_consistency_flags_hallucination_and_motion(motion, lesion_contrast, expected_flags):
    reference = render_subject(12)[1]
    scan, brain_mask, _ = simulate_scan(motion)
    lesion = Lesion(np.array([25.0, 5, 20]), 5 * np.eye(3), 1.3).compute_weights(
        reference.grid.get_points()
    )
    enhanced = reference.with_data((reference.data * (1 + lesion_contrast * lesion)) ** 0.8)
    assert set(check_consistency(scan, enhanced, brain_mask).get_flags()) == expected_flags


@pytest.mark.parametrize("motion", [0, 5])
def test_measure_scan_quality_detects_motion_with_zeroed_background(motion):
    scan, brain_mask, head_mask = simulate_scan(motion)
    quality = measure_scan_quality(scan.with_data(scan.data * head_mask), brain_mask)
    assert quality.ghosting is None and quality.shows_motion() == (motion > 0)


def test_sulci_peak_midway_between_cortical_banks():
    labels = np.full((24, 8, 8), Tissue.WHITE, np.uint8)
    labels[8:15] = Tissue.CORTEX
    profile = TissueMap(Volume(labels, np.eye(4))).sulci[:, 4, 4]
    assert profile.argmax() == 11 and profile.sum() == pytest.approx(1, abs=0.15)
    assert not profile[:10].any()


def test_add_fine_detail_adds_small_lesions_and_preserves_background():
    subject = SubjectParameters.draw_typical(np.random.default_rng(0), 24)
    image, tissues = render_head(
        load_atlas_label_map(), subject, Grid.from_center(np.array([50, 0, 20]), (80,) * 3)
    )
    detailed, lesion_weights = (
        v.data for v in add_fine_detail(image, tissues, subject, np.random.default_rng(0))
    )
    components, component_count = ndimage.label(
        (detailed > 1.35 * image.data) & (tissues.data == Tissue.WHITE)
    )
    assert component_count > 2 and np.median(np.bincount(components.ravel())[1:]) < 200
    assert not detailed[image.data == 0].any()
    assert (
        np.median(lesion_weights[components > 0]) == 1
        and np.median(lesion_weights[tissues.data == Tissue.WHITE]) == 0
    )


def test_contrast_source_renders_subject_size_and_t2w_contrast(tmp_path):
    grid = Grid.from_center(np.array([50, -20, 0]), (64, 64, 64))
    radius = np.linalg.norm(grid.get_points() - grid.center, axis=-1)
    t1w = np.select([radius < 8, radius < 20, radius < 26], [30, 100, 75]).astype(np.float32)
    save_volume(Volume(t1w, grid.affine), tmp_path / "t1w.nii.gz")
    subject = SubjectParameters.draw_typical(np.random.default_rng(0), 24)
    grid = Grid.from_center(np.zeros(3), (64, 64, 64))
    image = ContrastSource.load(tmp_path / "t1w.nii.gz").render(subject, grid)[0].data
    radius = np.linalg.norm(grid.get_points(), axis=-1) / get_relative_size(24)
    for radius_mm, tissue in ((2, Tissue.CSF), (14, Tissue.WHITE), (23, Tissue.CORTEX)):
        actual = np.median(image[np.abs(radius - radius_mm) < 1])
        assert actual == pytest.approx(subject.signal[tissue], rel=0.12)
