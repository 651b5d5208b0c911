"""By default, the published model gets the pose and grid of the authors' template."""

import json
import warnings

import numpy as np
import pytest
from fake_steps import add_noise_scan
from helpers import compute_pose_error, write_ages, write_file
from scipy.spatial.transform import Rotation
from studies import Study

from gambas_app import api
from gambas_app.anatomy.registration import register_to_template
from gambas_app.anatomy.templates import STARTER, render_age_template, resolve_templates
from gambas_app.assets.published import AUTHORS_TEMPLATE, GAMBAS_WEIGHTS, list_mniinfant_files
from gambas_app.imaging.loading import make_nifti_image, save_volume
from gambas_app.imaging.volume import Grid, make_centered_transform
from gambas_app.processing.enhance import EnhancedScan
from gambas_app.workflows.steps import init_preprocess_wf

# Like the authors' template: skull-stripped, 6 degrees from the atlas, and with another origin.
ATLAS_TO_AUTHORS = make_centered_transform(
    np.zeros(3), Rotation.from_rotvec([6, 0, 0], degrees=True).as_matrix(), np.array([3, -20, 15])
)
AUTHORS_GRID = Grid.from_center(np.array([3, -15, 5]), (144, 256, 256))


@pytest.fixture(scope="module")
def home_directory(tmp_path_factory):
    directory, (image, brain, _) = tmp_path_factory.mktemp("home"), render_age_template(12)
    stripped = image.with_data(image.data * brain.data).apply_transform(ATLAS_TO_AUTHORS)
    save_volume(stripped.resample_to(AUTHORS_GRID), directory / AUTHORS_TEMPLATE.name)
    write_file(directory / GAMBAS_WEIGHTS.name, "never loaded")
    return directory


@pytest.fixture(autouse=True)
def use_fetched_files(home_directory, monkeypatch):
    monkeypatch.setenv("GAMBAS_HOME", str(home_directory))


@pytest.fixture(scope="module")
def expected_to_scan(newborn):
    to_scan = register_to_template(newborn[1]["axial"], STARTER, 0).to_scan
    return to_scan @ np.linalg.inv(ATLAS_TO_AUTHORS)


@pytest.fixture
def study(tmp_path, fake_steps, monkeypatch):
    monkeypatch.setattr("gambas_app.enhancement.enhancer.Enhancer.load", lambda *_: None)
    monkeypatch.setattr("gambas_app.networks.weights.load_generator", lambda *_: None)
    study = Study(tmp_path)
    add_noise_scan(study.dataset, "sub-01")
    write_ages(study.dataset, **{"01": 6})
    return study


def compute_max_error(expected, actual):
    return max(compute_pose_error(np.linalg.inv(expected) @ actual, ATLAS_TO_AUTHORS[:3, 3]))


def test_enhance_gives_published_model_the_authors_pose_and_grid(
    newborn, expected_to_scan, monkeypatch
):
    monkeypatch.setattr(api, "_load_enhancer", lambda *_: None)
    monkeypatch.setattr(
        "gambas_app.processing.enhance.enhance_scan",
        lambda scan, preprocessed, *_: EnhancedScan(preprocessed, scan, {}, {}),
    )
    with warnings.catch_warnings(action="ignore"):  # the age is outside the model's range
        model_input = api.enhance(make_nifti_image(newborn[1]["axial"]), age_months=0)
    assert Grid(model_input.shape, model_input.affine).matches(AUTHORS_GRID)
    assert compute_max_error(expected_to_scan, model_input.extra["to_scan"]) < 2


def test_age_template_file_guides_fit_without_setting_pose(newborn, expected_to_scan, tmp_path):
    pose = make_centered_transform(
        np.zeros(3), Rotation.from_rotvec([-15, 0, 10], degrees=True).as_matrix(), 30.0
    )
    save_volume(render_age_template(0).image.apply_transform(pose), tmp_path / "guide.nii")
    templates = resolve_templates(f"{tmp_path / 'guide.nii'}+authors")
    registration = register_to_template(newborn[1]["axial"], templates, 0)
    assert registration.grid.matches(AUTHORS_GRID)
    assert compute_max_error(expected_to_scan, registration.to_scan) < 2


def test_auto_keeps_mniinfant_as_guide(tmp_path, monkeypatch):
    monkeypatch.setenv("GAMBAS_HOME", str(tmp_path))
    for file in (AUTHORS_TEMPLATE, *list_mniinfant_files().values()):
        save_volume(render_age_template(0, 8.0).image, file.path)
    templates = resolve_templates("auto", "published")
    assert templates == resolve_templates("MNIInfant+authors")
    assert templates.select_for_age(6).path == resolve_templates("auto").select_for_age(6).path
    assert templates.get_space_path(6) == AUTHORS_TEMPLATE.path
    assert templates.compute_digest() != resolve_templates("auto").compute_digest()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((), "starter+authors"),
        (("--model", "starter"), "starter"),
        (("--template", "starter"), "starter"),  # what 0.1.0 recorded for the published model
    ],
)
def test_participant_records_template_and_rerun_follows_it(study, fake_steps, options, expected):
    assert study.run_level("participant", *options) == 0
    assert json.loads((study.output / "records/settings.json").read_text())["template"] == expected
    template_name = study.read_results()["sub-01"].provenance["template"]
    assert template_name == resolve_templates(expected).select_for_age(6).name
    assert study.run_level("participant") == 0 and fake_steps.calls["preprocess"] == 1


@pytest.mark.parametrize(
    ("model", "expected"),
    [("auto", ("starter+authors", "linear")), ("starter", ("starter", "cubic"))],
)
def test_preprocess_workflow_follows_model(model, expected):
    workflow = init_preprocess_wf(model=model)
    (name,) = set(workflow.list_node_names()) - {"inputnode", "outputnode"}
    inputs = workflow.get_node(name).inputs
    assert (inputs.template, inputs.interpolation) == expected
