"""Field strength, .bidsignore, plane matching, and messages that name the real cause."""

import numpy as np
import pytest
from fake_steps import add_noise_scan
from header_datasets import AXIAL, CORONAL, FINE, SAGITTAL, get_stem, plan_dataset, write_dataset
from helpers import HIGH, LOW, add_scan, write_file
from studies import Study

from gambas_app.imaging.volume import Volume

FINE_AXIAL = (0.8, 0.8, 5)


@pytest.mark.parametrize(
    "sidecar",
    [
        {"(0018, 0087)": "0.064"},
        {"0018|0087": "0.064 "},
        {"00180087": {"vr": "DS", "Value": [0.064]}},
        {"Magnetic Field Strength": 0.064},
        {"MagneticFieldStrength": "", "(0018,0084)": "2.7"},
    ],
)
def test_field_strength_is_read_by_dicom_tag(tmp_path, sidecar):
    files = {"sub-01_run-1_T2w": (sidecar, AXIAL), "sub-01_run-2_T2w": (sidecar, FINE_AXIAL)}
    inputs = plan_dataset(tmp_path, files).inputs
    assert [(each.pairing.reference, each.flags) for each in inputs] == [(None, {})] * 2


@pytest.mark.parametrize("voxel_size", [FINE, FINE_AXIAL])
def test_guessed_high_field_scan_is_listed_but_never_reference(tmp_path, voxel_size):
    files = {"sub-01_acq-axi_T2w": (LOW, AXIAL), "sub-01_rec-gambas_T2w": (None, voxel_size)}
    plan = plan_dataset(tmp_path, files)
    (inputs,), (skipped,) = plan.inputs, plan.excluded
    assert inputs.pairing.reference is None and not plan.high_field
    assert "rec-gambas" in inputs.flags["field-guessed"]
    assert "MagneticFieldStrength" in skipped.skip_reason


def test_guessed_low_field_scan_is_flagged_until_filter_confirms_it(tmp_path):
    files = {"sub-01_T2w": (None, AXIAL), "filter.json": {"low_field": {}}}
    assert list(plan_dataset(tmp_path, files).inputs[0].flags) == ["field-guessed"]
    assert not plan_dataset(tmp_path, {}, filter_file=tmp_path / "filter.json").inputs[0].flags


@pytest.mark.parametrize("option", ["filter_file", "pairs_file", "high_field_root"])
def test_option_confirms_guessed_high_field_scan(tmp_path, option):
    root, path = tmp_path / "bids", tmp_path / option
    write_dataset(path if option == "high_field_root" else root, {"sub-01_acq-b_T2w": (None, FINE)})
    if option == "filter_file":
        write_file(path, '{"high_field": {"acq": "b"}}')
    elif option == "pairs_file":
        write_file(path, "low_field\thigh_field\nsub-01_acq-a_T2w\tsub-01_acq-b_T2w\n")
    (inputs,) = plan_dataset(root, {"sub-01_acq-a_T2w": (LOW, AXIAL)}, **{option: path}).inputs
    assert get_stem(inputs.pairing.reference) == "sub-01_acq-b_T2w" and not inputs.flags


def test_rerun_follows_confirmed_guess_and_discards_its_status(tmp_path, fake_steps, tiny_model):
    study = Study(tmp_path)
    add_noise_scan(study.dataset, "sub-01_acq-a")
    data = np.random.default_rng(0).random((64, 64, 64), np.float32)
    add_scan(study.dataset, "sub-01_acq-b", {}, Volume(data, np.eye(4)))
    write_dataset(study.dataset, {"sub-02_T1w": (LOW, AXIAL)})
    assert study.run_level("participant", "--model", tiny_model, "--segmenter", "none") == 0
    assert study.run_group() == {
        "sub-01_acq-a": "flagged",
        "sub-01_acq-b": "skipped",
        "sub-02_T1w.nii.gz": "skipped",
    }
    filter_file = write_file(tmp_path / "filter.json", '{"high_field": {"acq": "b"}}')
    assert study.run_level("participant", "--bids-filter-file", filter_file) == 0
    assert study.run_level("participant") == 0
    result, _ = study.read_results().values()
    assert result.partner.endswith("acq-b_T2w.nii.gz") and "field-guessed" not in result.flags


@pytest.mark.parametrize("level", ["train", "template"])
def test_study_level_names_missing_field_strength(tmp_path, capsys, level):
    study = Study(tmp_path)
    write_dataset(study.dataset, {"sub-01_T2w": (None, FINE)})
    assert study.run_level(level, "--dry-run") == 18
    assert "MagneticFieldStrength" in capsys.readouterr().err


def describe_series(name):
    return LOW | {"SeriesDescription": name}


FUSION_CASES = {
    "fast and standard": (
        {"acq-fast_rec-axi": (2, 2, 5), "rec-axi": AXIAL, "rec-cor": CORONAL, "rec-sag": SAGITTAL},
        [["acq-fast_rec-axi"], ["rec-axi", "rec-cor", "rec-sag"]],
    ),
    "first run lacks a plane": (
        {"acq-axi_run-1": AXIAL, "acq-axi_run-2": AXIAL, "acq-cor_run-2": CORONAL},
        [["acq-axi_run-1"], ["acq-axi_run-2", "acq-cor_run-2"]],
    ),
    "first run lacks its axial": (
        {"acq-axi_run-2": AXIAL, "acq-cor_run-1": CORONAL, "acq-cor_run-2": CORONAL},
        [["acq-axi_run-2", "acq-cor_run-2"]],
    ),
    "protocol and plane in one label": (
        {"acq-AXIa": AXIAL, "acq-AXIb": AXIAL, "acq-bCoronal": CORONAL},
        [["acq-AXIa"], ["acq-AXIb", "acq-bCoronal"]],
    ),
    "plane in no entity": (
        {"run-1": SAGITTAL, "run-2": AXIAL, "run-3": (1.6, 5, 1.6)},
        [["run-2", "run-3", "run-1"]],
    ),
    "other voxel size": ({"acq-axi": (2, 2, 5), "acq-cor": CORONAL}, [["acq-axi"]]),
    "only a fast axial": ({"acq-axifast": AXIAL, "acq-cor": CORONAL}, [["acq-axifast"]]),
    "protocol in the sidecar": (
        {
            "acq-axi_run-1": (describe_series("T2 (AXI) v2"), AXIAL),
            "acq-axi_run-2": (describe_series("T2 (AXI)"), AXIAL),
            "acq-cor_run-1": (describe_series("T2 (COR)"), CORONAL),
        },
        [["acq-axi_run-1"], ["acq-axi_run-2", "acq-cor_run-1"]],
    ),
}


@pytest.mark.parametrize(("scans", "expected"), FUSION_CASES.values(), ids=FUSION_CASES)
def test_planes_are_matched_by_entities_and_protocol(tmp_path, scans, expected):
    files = {
        f"sub-01_{name}_T2w": value if len(value) == 2 else (LOW, value)
        for name, value in scans.items()
    }
    plan = plan_dataset(tmp_path, files)
    assert [[get_stem(s)[7:-4] for s in inputs.sources] for inputs in plan.inputs] == expected
    assert not any(inputs.flags for inputs in plan.inputs)
    assert len(plan.excluded) == len(scans) - sum(map(len, expected))


def test_plane_with_two_equal_matches_is_flagged_and_not_fused(tmp_path):
    sizes = {"run-1": AXIAL, "run-2": CORONAL, "run-3": AXIAL}
    plan = plan_dataset(tmp_path, {f"sub-01_{run}_T2w": (LOW, size) for run, size in sizes.items()})
    assert [len(inputs.sources) for inputs in plan.inputs] == [1, 1]
    assert all("run-2" in inputs.flags["plane-tie"] for inputs in plan.inputs)


@pytest.mark.parametrize(
    "patterns", ["*acq-bad*", "\ufeff# rejected\r;**/anat/*bad_T2w.*\r", "*.gz;!*good*;!*cor*"]
)
def test_bidsignore_skips_scan(tmp_path, patterns):
    files = {
        ".bidsignore": patterns,
        "sub-01_acq-bad_T2w": (LOW, AXIAL),
        "sub-01_acq-good_T2w": (LOW, AXIAL),
        "sub-01_acq-cor_T2w": (LOW, CORONAL),
    }
    plan = plan_dataset(tmp_path, files)
    (inputs,), (skipped,) = plan.inputs, plan.excluded
    assert list(map(get_stem, inputs.sources)) == ["sub-01_acq-good_T2w", "sub-01_acq-cor_T2w"]
    assert ".bidsignore" in skipped.skip_reason


@pytest.mark.parametrize(
    ("path", "expected_cause"),
    [
        ("sub-01-a/anat/sub-01-a_T2w.nii.gz", "sub-01-a contains a dash"),
        ("sub-01/ses-3_mo/anat/sub-01_ses-3_mo_T2w.nii.gz", "ses-3_mo contains an underscore"),
        ("sub-01/anat/sub-01_acq-t2-axi_T2w.nii.gz", "acq-t2-axi contains a dash"),
        ("sub-01/anat/sub-01_T2w_AXI.nii.gz", "must end with _T2w"),
        ("sub-01/anat/sub-01_plane-axi_T2w.nii.gz", "'plane' is not an entity"),
        ("sub-01/anat/sub-02_T2w.nii.gz", "differ from sub-01"),
        ("sub-01/anat/sub-01_run-1_acq-axi_T2w.nii.gz", "order sub, acq, run"),
        ("sub-01/sub-01_T2w.nii.gz", "not in sub-01/anat"),
    ],
)
def test_invalid_path_message_names_cause(tmp_path, capsys, path, expected_cause):
    study = Study(tmp_path)
    write_file(study.dataset / path, "")
    assert study.run_level("participant", "--participant-label", path.split("/")[0]) == 18
    message = " ".join(capsys.readouterr().err.split())
    assert expected_cause in message and "high field" not in message


@pytest.mark.parametrize("is_unlocked", [False, True])
@pytest.mark.parametrize(
    "name", ["anat/sub-01_T2w.nii.gz", "anat/sub-01_T2w.json", "sub-01_scans.tsv"]
)
def test_unretrieved_file_message_names_datalad_get(tmp_path, name, is_unlocked):
    path = write_dataset(tmp_path, {"sub-01_T2w": (LOW, AXIAL)}) / "sub-01" / name
    path.unlink(missing_ok=True)
    target = "/annex/objects/MD5E-s1--0"
    path.write_text(target) if is_unlocked else path.symlink_to(f"../.git{target}")
    (scan,) = plan_dataset(tmp_path, {}).excluded
    assert scan.error.startswith(f"{path}: ") and "`datalad get`" in scan.error


def test_session_without_t2w_is_listed_with_its_contrasts(tmp_path, capsys):
    study = Study(tmp_path)
    files = {f"sub-01_ses-a_{suffix}": (LOW, AXIAL) for suffix in ("T1w", "FLAIR")}
    write_dataset(study.dataset, files | {"sub-01_ses-b_T1w": (HIGH, FINE)})
    assert study.run_level("participant") == 18
    message = " ".join(capsys.readouterr().err.split())
    assert "It is a FLAIR" in message and "It is a T1w" in message and "ses-b" not in message
    assert not plan_dataset(study.dataset, {"sub-01_ses-a_T2w": (LOW, AXIAL)}).excluded


def test_dry_run_lists_every_t2w(tmp_path, capsys):
    study = Study(tmp_path)
    files = {
        "sub-01_acq-axi_T2w": (LOW, AXIAL),
        "sub-01_acq-cor_T2w": (LOW, CORONAL),
        "sub-01_acq-fine_T2w": (HIGH, FINE),
        "sub-01_acq-thick_T2w": (HIGH, (1, 1, 3)),
        "sub-01_rec-gambas_T2w": (None, FINE),
        "sub-02_T2w": (HIGH, FINE),
    }
    write_dataset(study.dataset, files)
    assert study.run_level("participant", "--dry-run") == 0
    stdout = capsys.readouterr().out
    assert [stdout.count(name) for name in files] == [1] * len(files)


def write_invalid_sidecar(study):
    write_file(study.dataset / "sub-01/anat/sub-01_T2w.json", "{")


def drop_reference(study):
    path = add_noise_scan(study.dataset, "sub-01_acq-3T", HIGH)
    path.unlink()
    path.symlink_to("dropped")


def add_empty_comparison(study):
    (study.root / "other").mkdir()
    return "--compare", f"other={study.root / 'other'}"


def block_output_directory(study):
    study.output.symlink_to(write_file(study.root / "file", "") / "out")


@pytest.mark.parametrize(
    ("prepare", "expected_exit_code"),
    [
        (write_invalid_sidecar, 65),
        (drop_reference, 65),
        (add_empty_comparison, 65),
        (block_output_directory, 73),
    ],
)
def test_dry_run_exits_as_run_does(tmp_path, fake_steps, tiny_model, prepare, expected_exit_code):
    study = Study(tmp_path)
    add_noise_scan(study.dataset, "sub-01")
    options = ("--model", tiny_model, "--segmenter", "none", *(prepare(study) or ()))
    assert study.run_level("participant", *options, "--dry-run") == expected_exit_code
    assert not study.output.is_dir()
    assert study.run_level("participant", *options) == expected_exit_code
