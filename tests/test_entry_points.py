"""The command, the file tools, the Python API and a lab's own workflow agree."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
from helpers import add_scan, save_identity_model, write_ages, write_file
from nipype.pipeline.engine import Workflow
from studies import Study

import gambas_app
from gambas_app.cli import tools
from gambas_app.imaging.loading import load_volume
from gambas_app.simulation.scanner import FIELD_OF_VIEW_MM, Acquisition, simulate_acquisition
from gambas_app.workflows.steps import init_enhance_wf, init_preprocess_wf


@pytest.fixture(scope="module")
def motion_run(newborn, tmp_path_factory):
    """The path of a motion-corrupted scan, a model, and `participant`'s image and flags for them."""
    study = Study(tmp_path_factory.mktemp("motion"))
    scan = simulate_acquisition(newborn[0], Acquisition(motion=5), FIELD_OF_VIEW_MM)
    path = add_scan(study.dataset, "sub-01", volume=scan)
    write_ages(study.dataset, **{"01": 0})
    model = save_identity_model(
        study.root / "m.safetensors", restoring=True, age_range_months=(3, 36)
    )
    assert study.run_level("participant", "--model", model, "--segmenter", "none") == 0
    flags = study.read_results()["sub-01"].flags
    assert {"motion", "age-range"} <= flags.keys()
    return path, model, load_volume(next(study.output.rglob("*desc-tiny_T2w.nii.gz"))).data, flags


def assert_same_image(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.max())


def test_api_and_tool_return_image_and_flags_of_participant(motion_run, tmp_path, capsys):
    path, model, expected_image, expected_flags = motion_run
    with pytest.warns(gambas_app.FlagWarning):
        result = gambas_app.enhance(nibabel.load(path), model=model, age_months=0)
    assert result.extra["flags"] == expected_flags
    assert_same_image(result.get_fdata(), expected_image)

    output = tmp_path / "enhanced.nii.gz"
    assert (
        tools.main(["enhance", str(path), str(output), "--model", str(model), "--age-months", "0"])
        == 0
    )
    stderr = capsys.readouterr().err
    assert all(message in stderr for message in expected_flags.values())
    assert_same_image(load_volume(output).data, expected_image)


def test_lab_workflow_connects_our_factories(motion_run, tmp_path):
    path, model, expected_image, _ = motion_run
    preprocess_wf = init_preprocess_wf(interpolation="linear")
    enhance_wf = init_enhance_wf(model=str(model))
    preprocess_wf.inputs.inputnode.trait_set(in_file=str(path), age_months=0)
    enhance_wf.inputs.inputnode.scan_file = str(path)
    workflow = Workflow("lab", base_dir=str(tmp_path))
    connections = [
        ("outputnode.out_file", "inputnode.in_file"),
        ("outputnode.metadata_file", "inputnode.geometry_file"),
    ]
    workflow.connect([(preprocess_wf, enhance_wf, connections)])
    outputs = next(node for node in workflow.run() if node.name == "enhance").result.outputs
    assert "motion" in json.loads(Path(outputs.metadata_file).read_text())["flags"]
    assert_same_image(load_volume(Path(outputs.out_file)).data, expected_image)


@pytest.mark.parametrize(
    "arguments", ["enhance a.nii.gz b.nii.gz", "segment a.nii.gz c.nii.gz --volumes b.nii.gz"]
)
def test_tools_refuse_existing_output_without_overwrite(tmp_path, monkeypatch, capsys, arguments):
    monkeypatch.chdir(tmp_path)
    result = nibabel.Nifti1Image(np.ones((2, 2, 2), np.float32), np.eye(4))
    nibabel.save(result, "a.nii.gz")
    result.extra.update(
        flags={"odd-volumes": "…"}, model="m", segmenter="s", volumes_mm3={"cortex": 2000}
    )
    monkeypatch.setattr(f"gambas_app.api.{arguments.split()[0]}", lambda *_, **__: result)
    existing = write_file(tmp_path / "b.nii.gz", "a raw scan")
    assert tools.main(arguments.split()) == 64
    assert "--overwrite" in capsys.readouterr().err and existing.read_bytes() == b"a raw scan"
    assert tools.main([*arguments.split(), "--overwrite"]) == 0
    if "--volumes" in arguments:
        assert existing.read_text() == "region\tvolume_ml\tflags\ncortex\t2\todd-volumes\n"
    else:
        assert load_volume(existing).data.all()
    assert tools.main([*arguments.replace("b.nii", "a.nii").split(), "--overwrite"]) == 64


def test_demo_has_children_with_repeated_visits(tmp_path, fake_steps):
    assert tools.main(["demo", str(tmp_path)]) == 0
    table = Study(tmp_path).read_table("sessions", tmp_path / "derivatives")
    assert table.groupby("participant_id").age_months.agg(list).tolist() == [[0, 4], [1, 5]]


def test_demo_simulates_processes_and_summarizes_study(tmp_path, fake_steps):
    arguments = ["demo", str(tmp_path), "--ages", "0"]
    assert tools.main(arguments) == 0
    table = Study(tmp_path).read_table("status", tmp_path / "derivatives")
    assert table[["scan", "status"]].values.tolist() == [["sub-01_acq-axi", "done"]]
    assert table.partner.item().endswith("acq-3T_T2w.nii.gz")
    assert "Simulated scans" in (tmp_path / "derivatives/group.html").read_text()
    fake_steps.calls.clear()
    assert tools.main(arguments) == 0 and not fake_steps.calls
