"""Reruns and the group level: no result is lost, recomputed needlessly, or silently stale."""

import os
import shutil
from pathlib import Path

import pytest
from fake_steps import FakeSteps, add_noise_scan, update_json
from helpers import HIGH, hash_directory, save_identity_model, write_file
from studies import Study

from gambas_app import versions
from gambas_app.cli import bids
from gambas_app.errors import DataError

AXIAL, CORONAL, OTHER = "sub-01_acq-axi", "sub-01_acq-cor", "sub-02"
PARTICIPANTS = "participant_id\tage\nsub-01\t0.2\nsub-02\t0.3\n"
ALL_DONE = {AXIAL: "done", OTHER: "done"}


def get_scan_path(study, name, extension=".nii.gz", dataset="bids"):
    return study.root / dataset / name[:6] / "anat" / f"{name}_T2w{extension}"


def list_extra_options(root):
    return [
        *("--high-field-dir", root / "highfield", "--pairs", root / "pairs.tsv"),
        *("--compare", f"other={root / 'other'}", "--output-spaces", "orig"),
    ]


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory, tiny_model):
    """A study with its inputs only, and again after a run with every extra option.

    sub-01 has two planes, and two equally near reference scans in a second dataset.
    """
    root, saved = tmp_path_factory.mktemp("study"), tmp_path_factory.mktemp("snapshots")
    study = Study(root)
    add_noise_scan(study.dataset, AXIAL)
    add_noise_scan(study.dataset, CORONAL, plane="coronal")
    add_noise_scan(study.dataset, OTHER)
    for run in (1, 2):
        add_noise_scan(root / "highfield", f"sub-01_run-{run}", HIGH, "isotropic")
    for subject in ("sub-01", "sub-02"):
        add_noise_scan(root / "other", subject, plane="isotropic")
    for dataset in (study.dataset, root / "highfield"):
        write_file(dataset / "participants.tsv", PARTICIPANTS)
        write_file(dataset / "participants.json", '{"age": {"Units": "months"}}')
    write_file(study.dataset / "dataset_description.json", '{"Name": "Site A"}')
    write_file(root / "pairs.tsv", f"low_field\thigh_field\n{AXIAL}_T2w\tsub-01_run-2_T2w\n")
    shutil.copytree(root, saved / "inputs")
    with pytest.MonkeyPatch.context() as monkeypatch:
        FakeSteps(monkeypatch)
        options = ["--model", tiny_model, "--planes", "all", *list_extra_options(root)]
        assert study.run_level("participant", *options) == 0
    shutil.copytree(root, saved / "finished")
    return root, saved


def restore_snapshot(snapshots, name):
    root, saved = snapshots
    shutil.rmtree(root)
    shutil.copytree(saved / name, root, ignore=shutil.ignore_patterns("*.lock"))
    return Study(root)


@pytest.fixture
def study(snapshots, fake_steps):
    """The finished study."""
    return restore_snapshot(snapshots, "finished")


@pytest.fixture
def new_study(snapshots, fake_steps):
    """The study before any run."""
    return restore_snapshot(snapshots, "inputs")


def drop_file(path):
    """Leave a dangling link, as `datalad drop` does."""
    path.unlink()
    path.symlink_to("dropped")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def raise_data_error():
    raise DataError("No head was detected.")


def test_rerun_without_extra_options_keeps_everything(study, fake_steps):
    before, stats = hash_directory(study.output), study.stat_derivatives()
    os.utime(get_scan_path(study, AXIAL))
    assert study.run_level("participant") == 0
    assert (hash_directory(study.output), study.stat_derivatives()) == (before, stats)
    assert not fake_steps.calls and study.run_group() == ALL_DONE
    assert study.read_results()[AXIAL].partner.endswith("run-2_T2w.nii.gz")


def test_rerun_keeps_extras_whose_datasets_are_not_mounted(study, fake_steps, capsys):
    for name in ("highfield", "other"):
        shutil.rmtree(study.root / name)
    before = hash_directory(study.output)
    assert study.run_level("participant") == 0
    assert hash_directory(study.output) == before and study.run_group() == ALL_DONE

    add_noise_scan(study.dataset, AXIAL, seed=1)
    stats = study.stat_derivatives()
    assert study.run_level("participant") == 65 and "--high-field-dir" in capsys.readouterr().err
    assert study.stat_derivatives() == stats and not fake_steps.calls


def test_rerun_of_changed_scan_also_redoes_omitted_extras(study, fake_steps):
    old = study.read_results()[AXIAL]
    names = study.stat_derivatives().keys()
    add_noise_scan(study.dataset, AXIAL, seed=1)
    assert study.run_level("participant") == 0
    assert fake_steps.calls == {
        "preprocess": 1,
        "enhance": 1,
        "coregister": 2,
        "segment": 4,
        "figures": 1,
    }
    new = study.read_results()[AXIAL]
    assert study.stat_derivatives().keys() == names and new.partner == old.partner
    assert new.methods["enhanced"].image_scores != old.methods["enhanced"].image_scores


@pytest.mark.parametrize("is_first", [True, False], ids=["finishes first", "finishes last"])
def test_concurrent_job_without_extras_keeps_those_of_another(
    new_study, fake_steps, tiny_model, is_first
):
    from gambas_app.cli.options import build_config
    from gambas_app.workflows.participant import ParticipantRun

    def plan_run(*options):
        arguments = [
            new_study.dataset,
            new_study.output,
            "participant",
            "--model",
            tiny_model,
            *options,
        ]
        return ParticipantRun(build_config(bids.build_parser().parse_args(map(str, arguments))))

    subject = ("--participant-label", "01")
    runs = [plan_run(*subject), plan_run(*subject, *list_extra_options(new_study.root))]
    for run in runs if is_first else reversed(runs):
        run.run_jobs(lambda *_: None)
    result = new_study.read_results()[AXIAL]
    assert result.partner and result.methods["other"].image_scores
    assert list(new_study.output.rglob("*space-orig_desc-tiny_T2w.nii.gz"))
    assert new_study.run_group()[AXIAL] == "done"


INPUT_ERRORS = {
    "comma in participants.json": ("bids/participants.json", '{"age": {"Units": "months"},}'),
    "typo in an age": ("bids/participants.tsv", PARTICIPANTS.replace("0.2", "o.2")),
    "typo in the age column": ("bids/participants.tsv", PARTICIPANTS.replace("age", "aeg")),
    "malformed sidecar": (f"bids/sub-01/anat/{AXIAL}_T2w.json", "{"),
    "malformed sidecar of a fused plane": (f"bids/sub-01/anat/{CORONAL}_T2w.json", "{"),
    "malformed sidecar of the reference": ("highfield/sub-01/anat/sub-01_run-2_T2w.json", "{"),
    "dropped scan": (f"bids/sub-01/anat/{AXIAL}_T2w.nii.gz", drop_file),
    "dropped reference": ("highfield/sub-01/anat/sub-01_run-2_T2w.nii.gz", drop_file),
    "dropped comparison": ("other/sub-01/anat/sub-01_T2w.nii.gz", drop_file),
    "truncated scan": (f"bids/sub-01/anat/{AXIAL}_T2w.nii.gz", truncate_file),
    "truncated fused plane": (f"bids/sub-01/anat/{CORONAL}_T2w.nii.gz", truncate_file),
    "truncated reference": ("highfield/sub-01/anat/sub-01_run-2_T2w.nii.gz", truncate_file),
}


@pytest.mark.parametrize(("name", "damage"), INPUT_ERRORS.values(), ids=INPUT_ERRORS)
def test_input_error_makes_result_stale_and_removes_nothing(
    study, fake_steps, capsys, name, damage
):
    path, stats, results = study.root / name, study.stat_derivatives(), study.read_results()
    content = path.read_bytes()
    damage(path) if callable(damage) else write_file(path, damage)
    assert study.run_group()[AXIAL] == "stale"
    assert study.run_level("participant") == 65
    assert path.name.split(".")[0] in capsys.readouterr().err
    assert study.stat_derivatives() == stats
    assert study.read_results()[AXIAL].status == "stale"
    assert "A result is stale" in (study.output / "sub-01.html").read_text()

    path.unlink()
    path.write_bytes(content)
    fake_steps.calls.clear()
    assert study.run_group() == ALL_DONE
    assert study.run_level("participant") == 0 and not fake_steps.calls
    assert (study.stat_derivatives(), study.read_results()) == (stats, results)


def test_unmounted_dataset_is_refused_and_removes_nothing(study):
    study.run_group()
    before = hash_directory(study.output)
    shutil.rmtree(study.dataset)
    study.dataset.mkdir()
    assert (study.run_level("participant"), study.run_level("group")) == (16, 16)
    assert hash_directory(study.output) == before


CHANGES = {
    "age": (
        lambda s: write_file(s.dataset / "participants.tsv", PARTICIPANTS.replace("0.2", "0.25")),
        {},
    ),
    "sidecar": (lambda s: update_json(get_scan_path(s, AXIAL, ".json"), EchoTime=0.2), {}),
    "reference": (
        lambda s: add_noise_scan(s.root / "highfield", "sub-01_run-2", HIGH, "isotropic", seed=1),
        {"coregister": 1, "segment": 1},
    ),
    "comparison": (
        lambda s: add_noise_scan(s.root / "other", "sub-01", plane="isotropic", seed=1),
        {"coregister": 1, "segment": 1},
    ),
    "fused plane": (
        lambda s: add_noise_scan(s.dataset, CORONAL, plane="coronal", seed=1),
        {"preprocess": 1, "enhance": 1, "coregister": 2, "segment": 4},
    ),
    "truncated labels": (
        lambda s: truncate_file(next(s.output.glob("sub-01/anat/*aligned*tiny_dseg.nii.gz"))),
        {"segment": 1},
    ),
    "truncated enhanced image": (
        lambda s: truncate_file(next(s.output.glob("sub-01/anat/*aligned_desc-tiny_T2w.nii.gz"))),
        {"enhance": 1},
    ),
    "truncated figure": (
        lambda s: truncate_file(next(s.output.glob("sub-01/records/*/*.jpg"))),
        {},
    ),
}


@pytest.mark.parametrize(("change", "expected_calls"), CHANGES.values(), ids=CHANGES)
def test_change_makes_result_stale_until_its_dependents_are_redone(
    study, fake_steps, change, expected_calls
):
    change(study)
    assert study.run_group() == {AXIAL: "stale", OTHER: "done"}
    for name in ("volumes", "metrics", "status"):
        assert set(study.read_table(name).query("scan == @AXIAL").left_out_because) == {"stale"}
    assert study.read_table("summary").empty  # only that scan has a reference
    assert study.run_level("participant") == 0
    assert fake_steps.calls == expected_calls | {"figures": 1}
    assert study.run_group() == ALL_DONE and not study.read_table("summary").empty


def test_table_saved_with_other_number_format_is_not_stale(study):
    write_file(study.dataset / "participants.tsv", PARTICIPANTS.replace("0.2", "0.20"))
    assert study.run_group() == ALL_DONE


@pytest.mark.parametrize("level", ["participant", "group"])
def test_result_of_later_release_is_refused(study, capsys, level):
    update_json(path := next(study.output.rglob("result.json")), format_version=99)
    content = path.read_bytes()
    assert study.run_level(level) == 65 and "newer format" in capsys.readouterr().err
    assert path.read_bytes() == content


def test_scan_that_turns_out_to_be_high_field_is_stale(study):
    update_json(get_scan_path(study, OTHER, ".json"), MagneticFieldStrength=3)
    assert study.run_group()[OTHER] == "stale"


def test_lost_reference_leaves_result_but_keeps_its_files(study, fake_steps):
    stats = {name: stat for name, stat in study.stat_derivatives().items() if ".jpg" not in name}
    unpaired = write_file(
        study.root / "none.tsv",
        f"low_field\thigh_field\n{AXIAL}_T2w\tn/a\n{OTHER}_T2w\tn/a\n{CORONAL}_T2w\tx\n",
    )
    assert study.run_level("participant", "--pairs", unpaired) == 0
    result = study.read_results()[AXIAL]
    assert not result.partner and not result.methods["enhanced"].image_scores
    assert study.run_level("participant", "--pairs", study.root / "pairs.tsv") == 0
    assert study.read_results()[AXIAL].methods["enhanced"].image_scores
    assert fake_steps.calls == {"figures": 2} and stats.items() <= study.stat_derivatives().items()


def test_failed_enhancement_keeps_previous_result(study, fake_steps):
    add_noise_scan(study.dataset, OTHER, seed=1)
    stats, fake_steps.hooks["enhance"] = study.stat_derivatives(), raise_data_error
    assert study.run_level("participant") == 65
    assert study.stat_derivatives() == stats
    assert "No head was detected" in study.read_results()[OTHER].suspended_because


def test_failed_segmenter_keeps_enhanced_image_and_is_retried(new_study, fake_steps, tiny_model):
    options = (
        "--model",
        tiny_model,
        "--participant-label",
        "01",
        *list_extra_options(new_study.root),
    )
    fake_steps.hooks["segment"] = lambda: 1 / 0
    assert new_study.run_level("participant", *options) == 65
    result = new_study.read_results()[AXIAL]
    assert result.methods["enhanced"].image_scores and not result.methods["enhanced"].volumes_mm3
    assert "ZeroDivisionError" in Path(result.problems[0].split()[-1].rstrip(".")).read_text()
    assert result.status == new_study.run_group()[AXIAL] == "incomplete"

    fake_steps.hooks.clear()
    assert new_study.run_level("participant", *options) == 0
    assert new_study.read_results()[AXIAL].methods["enhanced"].label_scores
    assert fake_steps.calls["enhance"] == 1


def test_scan_that_changes_during_run_is_not_stored(new_study, fake_steps, tiny_model, capsys):
    fake_steps.hooks["enhance"] = lambda: add_noise_scan(new_study.dataset, OTHER, seed=1)
    assert (
        new_study.run_level("participant", "--model", tiny_model, "--participant-label", "02") == 65
    )
    assert "changed during the run" in capsys.readouterr().err
    assert not list(new_study.output.rglob("*.nii.gz"))


def test_age_in_months_read_as_years_fails_without_output(new_study, tiny_model, capsys):
    write_file(new_study.dataset / "participants.tsv", "participant_id\tage\nsub-02\t1\n")
    (new_study.dataset / "participants.json").unlink()
    options = ("--model", tiny_model, "--participant-label", "02")
    assert new_study.run_level("participant", *options) == 65
    assert "--age-unit" in capsys.readouterr().err and not list(new_study.output.rglob("*.nii.gz"))
    assert new_study.run_level("participant", *options, "--age-unit", "weeks") == 0
    assert new_study.run_group()[OTHER] == "done"  # it follows the recorded unit


def test_group_lists_unprocessed_and_withdrawn_scans(study):
    add_noise_scan(study.dataset, "sub-01_acq-axi_run-2")
    (study.dataset / "sub-03").mkdir()
    shutil.rmtree(study.dataset / "sub-02")
    assert study.run_group() == {
        AXIAL: "done",
        "sub-01_acq-axi_run-2": "missing",
        OTHER: "skipped",
        "sub-03": "missing",
    }
    assert set(study.read_table("volumes").query("scan == @OTHER").left_out_because) == {"skipped"}


def test_superseded_result_is_excluded_from_summaries(new_study, tiny_model):
    get_scan_path(new_study, AXIAL).unlink()
    assert (
        new_study.run_level("participant", "--model", tiny_model, "--participant-label", "01") == 0
    )
    add_noise_scan(new_study.dataset, AXIAL)
    assert new_study.run_group().items() >= {AXIAL: "missing", CORONAL: "skipped"}.items()
    assert new_study.run_level("participant", "--participant-label", "01") == 0
    assert new_study.run_group().items() >= {AXIAL: "done", CORONAL: "skipped"}.items()
    assert set(new_study.read_table("volumes").query("left_out_because.isna()").scan) == {AXIAL}
    assert new_study.read_results()[CORONAL].status == "skipped"
    assert list(new_study.output.rglob(f"{CORONAL}*_T2w.nii.gz"))


def test_group_follows_filter_of_each_run(new_study, tiny_model):
    for acquisition in ("cor", "axi"):
        path = write_file(new_study.root / "filter.json", f'{{"t2w": {{"acq": "{acquisition}"}}}}')
        options = ("--model", tiny_model, "--planes", "all", "--bids-filter-file", path)
        assert new_study.run_level("participant", *options) == 0
    assert new_study.run_group() == {AXIAL: "done", CORONAL: "flagged", OTHER: "skipped"}


@pytest.mark.parametrize("option", ["--participant-label", "--bids-filter-file"])
def test_group_subset_never_replaces_whole_study(study, capsys, option):
    value = write_file(study.root / "filter.json", '{"t2w": {"subject": "02"}}')
    options = (option, "02" if option == "--participant-label" else value)
    assert study.run_group(*options) == {OTHER: "done"}
    assert "subset of the study" in (study.output / "group.html").read_text()
    assert study.run_group() == ALL_DONE
    assert study.run_group(*options) == ALL_DONE  # the top-level table is unchanged
    (directory,) = study.output.glob("group_subset-*")
    assert study.read_table("status", directory).scan.tolist() == [OTHER]
    assert str(directory / "group.html") in capsys.readouterr().err


@pytest.mark.parametrize("level", ["participant", "group"])
def test_another_dataset_is_refused(study, tmp_path, capsys, level):
    stats, copy = study.stat_derivatives(), shutil.copytree(study.dataset, tmp_path / "copy")
    arguments = [str(copy), str(study.output), level]
    assert bids.main(arguments) == 0
    add_noise_scan(copy, OTHER, seed=1)
    assert bids.main(arguments) == 64 and "a different scan" in capsys.readouterr().err
    write_file(copy / "dataset_description.json", '{"Name": "Site B"}')
    assert bids.main(arguments) == 64 and "Site A" in capsys.readouterr().err
    assert study.stat_derivatives() == stats


def test_group_refuses_dataset_without_any_processed_scan(study, tmp_path):
    add_noise_scan(tmp_path / "other", "sub-09")
    shutil.copy(study.dataset / "dataset_description.json", tmp_path / "other")
    assert bids.main([str(tmp_path / "other"), str(study.output), "group"]) == 64


def test_rerun_rejects_changed_methods(study, tmp_path, capsys):
    model = save_identity_model(tmp_path / "other.safetensors", axis_order="LAS")
    for option, value in [
        ("--model", model),
        ("--tiling", "reference"),
        ("--segmenter", "none"),
        ("--planes", "axial"),
    ]:
        assert study.run_level("participant", option, value) == 64
        assert f"another {option}" in capsys.readouterr().err


def test_new_step_version_needs_new_directory_but_group_reads_old_one(study, monkeypatch, capsys):
    monkeypatch.setitem(versions.PARTICIPANT_VERSIONS, versions.StepKind.SEGMENT, 99)
    assert study.run_level("participant") == 64
    assert "new output directory" in capsys.readouterr().err
    assert study.run_group() == ALL_DONE


@pytest.mark.parametrize(
    ("step", "code", "reason"),
    [
        ("enhance", "motion", "motion"),
        ("enhance", "inconsistent", "inconsistent with the scan"),
        ("preprocess", "poor-fit", "poor fit"),
        ("segment", "odd-volumes", "implausible volumes"),
    ],
)
def test_flagged_scan_is_marked_in_every_table(study, fake_steps, step, code, reason):
    fake_steps.flags[step] = {code: "A message."}
    add_noise_scan(study.dataset, AXIAL, seed=1)
    assert study.run_level("participant") == 0
    assert study.run_group() == {AXIAL: "flagged", OTHER: "done"}
    for name in ("volumes", "metrics", "status"):
        table = study.read_table(name).set_index("scan")
        assert set(table.loc[[AXIAL]].left_out_because) == {reason}
        assert table.loc[[AXIAL], "flags"].str.contains(code).all()
        assert table.loc[[OTHER]].left_out_because.isna().all()
    assert all(study.read_table(name).empty for name in ("summary", "tests", "agreement"))
    assert f"Left out: {reason}" in (study.output / "sub-01.html").read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        "participant --epochs 3",
        "participant --group-by site",
        "group --segmenter atlas",
        "train --model starter",
        "template --device cpu",
    ],
)
def test_option_of_another_level_is_usage_error(tmp_path, capsys, arguments):
    level, option, value = arguments.split()
    assert Study(tmp_path).run_level(level, option, value) == 64
    assert f"{option} applies to" in capsys.readouterr().err


def test_worker_processes_give_same_group_tables(study, monkeypatch):
    add_noise_scan(study.dataset, OTHER, seed=1)
    assert study.run_group("--nprocs", 1) == {AXIAL: "done", OTHER: "stale"}
    expected = hash_directory(study.output, "group*")
    monkeypatch.setattr("gambas_app.derivatives.group._MIN_SUBJECTS_PER_WORKER", 1)
    study.run_group("--nprocs", 2)
    assert hash_directory(study.output, "group*") == expected
