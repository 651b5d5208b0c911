"""Which segmenters label a study's images, and the checks on their labels."""

from dataclasses import replace

import numpy as np
import pytest
from fake_steps import add_noise_scan
from helpers import HIGH, get_public_data, write_ages
from studies import Study

from gambas_app.anatomy.atlas import load_atlas
from gambas_app.anatomy.label_maps import load_label_map
from gambas_app.anatomy.registration import register_to_atlas
from gambas_app.anatomy.templates import render_age_template
from gambas_app.anatomy.tissues import VENTRICLES, Tissue, make_tissue_indicator
from gambas_app.bids.results import MethodResult, ScanResult
from gambas_app.evaluation.exclusions import find_region_exclusions, list_exclusions
from gambas_app.imaging.quality import measure_scan_quality
from gambas_app.processing.segment import segment_image
from gambas_app.segmentation import plausibility
from gambas_app.segmentation.selection import resolve_segmenter
from gambas_app.simulation.scanner import FIELD_OF_VIEW_MM, Acquisition, simulate_acquisition
from gambas_app.simulation.study import make_head_grid
from gambas_app.simulation.subject import SubjectParameters, render_head

# In ml, rounded from the labels of the dHCP template.
NEWBORN_ML = {
    "cortex": 148, "white matter": 155, "subcortical grey": 21, "cerebellum": 23.5,
    "brainstem": 6, "ventricles": 5,
}  # fmt: skip


@pytest.mark.parametrize(
    ("age_months", "cerebellum_percent", "thalamus_percent"),
    [(0, 5.3, 1.8), (3, 7.2, 1.35), (216, 9.6, 1.0)],
)
def test_template_has_proportions_of_its_age(age_months, cerebellum_percent, thalamus_percent):
    template = render_age_template(age_months)

    def compute_percent(*tissues):
        probabilities = load_atlas().map_tissue_values(make_tissue_indicator(tissues))
        return (
            100 * probabilities.sample_at(template.atlas_points).sum() / template.brain.data.sum()
        )

    cerebellum = compute_percent(Tissue.CEREBELLAR_CORTEX, Tissue.CEREBELLAR_WHITE)
    assert cerebellum == pytest.approx(cerebellum_percent, rel=0.08)
    assert compute_percent(Tissue.THALAMUS) == pytest.approx(thalamus_percent, rel=0.12)


def test_hydrocephalus_is_registered_measured_and_not_flagged_as_motion():
    rng = np.random.default_rng(0)
    subject = SubjectParameters.draw_typical(rng, 0)
    subject = replace(subject, shape=subject.shape.with_enlarged_ventricles(2.3))
    head = load_label_map(get_public_data("label_maps/training_seg_17.nii.gz"))
    image, tissues = render_head(head, subject, make_head_grid(1))
    scan = simulate_acquisition(image, Acquisition(), FIELD_OF_VIEW_MM)
    registration = register_to_atlas(scan, 0)
    assert registration.volume_ml == pytest.approx(subject.volume_ml, rel=0.1)
    quality = measure_scan_quality(scan, registration.make_brain_mask(scan.grid))
    assert registration.score > 0.6 and not quality.shows_motion(registration.has_large_ventricles)
    result = segment_image(scan, resolve_segmenter("unet"), 0, registration)
    expected_mm3 = np.isin(tissues.data, VENTRICLES).sum()
    assert result.volumes_mm3["ventricles"] == pytest.approx(expected_mm3, rel=0.15)
    assert "large-ventricles" in result.flags and "odd-volumes" not in result.flags


def test_doubts_name_groups_with_wrong_fraction_or_low_confidence():
    assert plausibility.find_doubts(NEWBORN_ML, {"cortex": 0.7}, 0) == {}
    doubts = plausibility.find_doubts(NEWBORN_ML | {"cerebellum": 46}, {"ventricles": 0.4}, 0)
    assert doubts.keys() == {"cerebellum", "ventricles"}
    assert "cerebellum" in plausibility.find_doubts(NEWBORN_ML, {}, 216)


def test_large_ventricles_are_reported_but_not_doubted():
    volumes = {name: 1000 * ml for name, ml in (NEWBORN_ML | {"ventricles": 90}).items()}
    assert "large: 90 ml" in plausibility.check_ventricles(volumes, 0)["large-ventricles"]
    assert plausibility.find_doubts(volumes, {}, 0) == {}
    assert plausibility.check_ventricles(NEWBORN_ML, 0) == {}


def test_disagreements_name_groups_that_moved_or_changed_volume():
    before = np.repeat([2, 3, 8, 4, 0], 100)
    after = before.copy()
    after[200:240], after[300:] = 0, before[300:][::-1]
    assert plausibility.find_disagreements(before, before) == {}
    assert plausibility.find_disagreements(before, after).keys() == {"cerebellum", "ventricles"}


def test_doubt_excludes_only_volumes_of_its_group():
    measured = MethodResult(segmenter="unet", doubtful_regions=["cerebellum"])
    result = ScanResult(
        source="s", subject="1", session=None, status="flagged", methods={"enhanced": measured}
    )
    parts = [
        f"{side} cerebellum {part}"
        for side in ("left", "right")
        for part in ("cortex", "white matter")
    ]
    assert find_region_exclusions(result, "enhanced", "volumes") == {
        region: ["doubtful labels"] for region in ("cerebellum", *parts)
    }
    assert list_exclusions(result, "enhanced", "volumes") == []
    assert find_region_exclusions(result, "enhanced", "label scores") == {}
    result.rating = "pass"
    assert find_region_exclusions(result, "enhanced", "volumes") == {}


@pytest.fixture
def study(tmp_path, fake_steps):
    """Children of 2 and 12 months with a T2w reference, and one of 12 months with a T1w."""
    study = Study(tmp_path)
    for subject in ("young", "old", "t1"):
        add_noise_scan(study.dataset, f"sub-{subject}_acq-low")
        add_noise_scan(study.dataset, f"sub-{subject}_acq-high", HIGH, "isotropic")
    for path in study.dataset.glob("sub-t1/anat/*high*"):
        path.rename(path.with_name(path.name.replace("T2w", "T1w")))
    write_ages(study.dataset, young=2, old=12, t1=12)
    return study


def list_segmenters(table, subject):
    rows = table[(table.participant_id == f"sub-{subject}") & table.segmenter.notna()]
    return rows.groupby("method").segmenter.agg(lambda cells: sorted(set(cells))).to_dict()


def test_auto_labels_every_age_with_network_and_adds_synthseg(study, tiny_model, synthseg_weights):
    options = "--model", tiny_model, "--synthseg-weights", synthseg_weights
    assert study.run_level("participant", *options, "--output-spaces", "orig") == 0
    study.run_group()
    volumes, metrics = study.read_table("volumes"), study.read_table("metrics")
    methods = ("enhanced", "highfield", "unenhanced")
    assert list_segmenters(volumes, "young") == {method: ["unet"] for method in methods}
    assert list_segmenters(volumes, "old") == {method: ["synthseg", "unet"] for method in methods}
    assert list_segmenters(volumes, "t1")["highfield"] == ["synthseg"]
    assert list_segmenters(metrics, "old")["enhanced"] == ["synthseg", "unet"]
    assert list_segmenters(metrics, "t1")["enhanced"] == ["synthseg", "unet vs synthseg"]
    assert set(study.read_table("agreement").segmenter) == {"synthseg", "unet", "unet vs synthseg"}
    has_values = metrics.groupby(["participant_id", "metric"]).value.count() > 0
    assert has_values["sub-old", "psnr"] and has_values["sub-t1", "dice"]
    assert not has_values["sub-t1", "psnr"]
    names = {path.name for path in study.output.glob("sub-old/anat/*desc-tiny_dseg.nii.gz")}
    assert names == {
        f"sub-old_acq-low_space-{space}_seg-{segmenter}_desc-tiny_dseg.nii.gz"
        for space in ("aligned", "orig")
        for segmenter in ("unet", "synthseg")
    }


def test_t1w_reference_needs_synthseg_once(study, fake_steps, tiny_model, synthseg_weights):
    arguments = (
        "participant",
        "--participant-label",
        "t1",
        "--model",
        tiny_model,
        "--segmenter",
        "unet",
    )
    assert study.run_level(*arguments) == 0
    result = study.read_results()["sub-t1_acq-low"]
    assert not result.methods["enhanced"].label_scores and "need SynthSeg" in " ".join(result.notes)

    assert study.run_level(*arguments, "--synthseg-weights", synthseg_weights) == 0
    result = study.read_results()["sub-t1_acq-low"]
    assert result.methods["enhanced"].label_scores and fake_steps.calls["segment"] == 3
    assert study.run_level(*arguments) == 0
    assert study.read_results()["sub-t1_acq-low"] == result and fake_steps.calls["segment"] == 3
