"""An output directory and a template set of release 0.1.0 open whole."""

import json
import shutil

import pandas as pd
import pytest
from helpers import hash_directory, write_file
from released_study import extract_released_study

from gambas_app import versions
from gambas_app.anatomy.templates import resolve_templates
from gambas_app.bids.results import list_result_files, read_result
from gambas_app.cli import bids
from gambas_app.imaging.loading import load_volume

SCAN = "sub-01_acq-axi"
STATUSES = {SCAN: "flagged", "sub-01_acq-extra": "skipped", "sub-02": "failed"}


@pytest.fixture
def study(tmp_path, fake_steps):
    return extract_released_study(tmp_path)


def run_participant(study):
    """Run with the filter file, but without the options that the first run also had."""
    options = (
        "--model",
        study.root / "tiny.safetensors",
        "--bids-filter-file",
        study.root / "filter.json",
    )
    return study.run_level("participant", "--participant-label", "01", *options)


def test_results_open_whole(study):
    for path in list_result_files(study.output):
        assert json.loads(read_result(path).to_text()) == json.loads(path.read_text())


@pytest.mark.parametrize("version_increment", [0, 1])
def test_group_gives_same_tables(study, monkeypatch, version_increment):
    kind = versions.StepKind.ENHANCE
    monkeypatch.setitem(
        versions.PARTICIPANT_VERSIONS, kind, versions.get_step_version(kind) + version_increment
    )
    expected = {
        name: study.read_table(name)
        for name in ("volumes", "metrics", "summary", "tests", "agreement")
    }
    assert study.run_group() == STATUSES
    for name, table in expected.items():
        assert len(table) > 0
        pd.testing.assert_frame_equal(study.read_table(name)[table.columns], table)


def test_participant_recomputes_nothing_unless_methods_have_changed(study, fake_steps, capsys):
    stats, result = study.stat_derivatives(), study.read_results()[SCAN]
    if versions.get_method_version() == 1:
        assert run_participant(study) == 0
    else:
        assert run_participant(study) == 64 and "new output directory" in capsys.readouterr().err
    assert not fake_steps.calls and study.stat_derivatives() == stats
    assert study.read_results()[SCAN] == result and study.run_group() == STATUSES


def test_group_trusts_datasets_that_are_not_mounted(study):
    for name in ("highfield", "other"):
        shutil.rmtree(study.root / name)
    assert study.run_group() == STATUSES


@pytest.mark.parametrize(
    "pattern",
    [
        "bids/sub-01/anat/*cor_T2w.nii.gz",
        "highfield/sub-01/anat/*run-1_T2w.nii.gz",
        "other/*.nii.gz",
        "out/sub-01/anat/*aligned_desc-tiny_T2w.nii.gz",
        "out/sub-01/anat/*brain_mask.json",
        "out/sub-01/anat/*xfm.txt",
        "out/sub-01/records/*/mismatch.jpg",
    ],
)
def test_group_detects_truncated_input_or_derivative(study, pattern):
    path = next(study.root.glob(pattern))
    write_file(path, path.read_bytes()[:-20])
    assert study.run_group()[SCAN] == "stale"


def test_template_set_opens_and_is_not_rebuilt(study, fake_steps):
    directory = study.root / "template_out/templates"
    before = hash_directory(directory)
    (template,) = resolve_templates(str(directory)).templates
    assert template.name == "study, 0.197 to 0.197 months, n = 1"
    assert load_volume(template.path).data.max() > 100
    arguments = [study.root / "highfield", directory.parent, "template", "--age-unit", "days"]
    is_same_version = versions.get_step_version(versions.StepKind.TEMPLATE) == 1
    assert bids.main(list(map(str, arguments))) == (0 if is_same_version else 64)
    assert not fake_steps.calls and before.items() <= hash_directory(directory).items()
