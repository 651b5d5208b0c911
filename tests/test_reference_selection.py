"""Which high-field scan becomes the reference."""

import pytest
from header_datasets import AXIAL, FINE, get_stem, plan_dataset, write_dataset
from helpers import HIGH, LOW
from studies import Study

from gambas_app.config import Selection
from gambas_app.workflows.template import plan_age_bins

LOW_FIELD_SCAN = {"sub-01_acq-axi_T2w": (LOW, AXIAL)}


def get_reference_stems(plan):
    return [get_stem(inputs.pairing.reference) for inputs in plan.inputs]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"sub-01_T1w": (HIGH, FINE)}, "sub-01_T1w"),
        ({"sub-01_T1w": (HIGH, FINE), "sub-01_T2w": (HIGH, (1, 1, 3))}, "sub-01_T2w"),
        ({"sub-01_T1w": ({}, FINE), "T1w.json": HIGH}, "sub-01_T1w"),
        ({"sub-01_T1w": (LOW, FINE)}, None),
        ({"sub-01_T1w": (None, FINE)}, None),
        ({"sub-01_FLAIR": (HIGH, FINE)}, None),
    ],
)
def test_high_field_t1w_is_reference_only_without_t2w(tmp_path, files, expected):
    plan = plan_dataset(tmp_path, LOW_FIELD_SCAN | files)
    assert get_reference_stems(plan) == [expected] and not plan.excluded
    assert expected is None or plan.inputs[0].pairing.reference.contrast == expected[-3:]


def test_t1w_is_reference_if_t2w_exceeds_maximum_gap(tmp_path):
    files = {
        "sub-01_ses-a_T2w": (LOW, AXIAL),
        "sub-01_ses-b_T1w": (HIGH, FINE),
        "sub-01_ses-c_T2w": (HIGH, FINE),
        "sub-01/sub-01_sessions.tsv": "session_id|age_days;a|100;b|102;c|200",
    }
    assert get_reference_stems(plan_dataset(tmp_path, files)) == ["sub-01_ses-b_T1w"]
    assert get_reference_stems(plan_dataset(tmp_path, {}, max_gap_days=100)) == ["sub-01_ses-c_T2w"]


def test_train_and_template_never_use_t1w(tmp_path, capsys):
    study = Study(tmp_path)
    for subject in ("01", "02", "03"):
        files = {f"sub-{subject}_T2w": (LOW, AXIAL), f"sub-{subject}_T1w": (HIGH, FINE)}
        write_dataset(study.dataset, files)
    write_dataset(study.dataset, {"participants.tsv": "participant_id|age_months;01|3;02|3;04|3"})
    assert study.run_level("train", "--dry-run") == 18
    assert "training needs a T2w" in " ".join(capsys.readouterr().err.split())
    write_dataset(study.dataset, {"sub-04_T2w": (HIGH, FINE)})
    (age_bin,), _ = plan_age_bins(Selection(study.dataset), [12])
    assert list(map(get_stem, age_bin.scans)) == ["sub-04_T2w"]


@pytest.mark.parametrize("coarse_size", [(1.2, 1.2, 1.2), (0.5, 0.5, 3), (1, 1, 2)])
def test_finer_scan_of_session_is_reference_although_later(tmp_path, coarse_size):
    files = {
        "sub-01_run-1_T2w": (HIGH, coarse_size),
        "sub-01_run-2_T2w": (HIGH, FINE),
        "sub-01/sub-01_scans.tsv": "filename|acq_time;anat/sub-01_acq-axi_T2w.nii.gz|2024-05-01T09:00;"
        "anat/sub-01_run-1_T2w.nii.gz|2024-05-01T10:00;anat/sub-01_run-2_T2w.nii.gz|2024-05-01T10:30",
    }
    plan = plan_dataset(tmp_path, LOW_FIELD_SCAN | files)
    assert get_reference_stems(plan) == ["sub-01_run-2_T2w"]


def plan_visits(root, sessions_table, **files):
    """Plan a low-field ses-a and a high-field ses-b, and return the inputs of the former."""
    scans = {"sub-01_ses-a_T2w": (LOW, AXIAL), "sub-01_ses-b_T2w": (HIGH, FINE)}
    table = {"sub-01/sub-01_sessions.tsv": f"session_id|{sessions_table}"}
    (inputs,) = plan_dataset(root, scans | table | files).inputs
    return inputs


@pytest.mark.parametrize(
    ("table", "expected_cause"),
    [
        ("age_months|acq_time;a|3|1900-01-01T10:00:00;b|18|1900-01-01T11:00:00", "by age 457"),
        ("age_months|acq_time;a|3|1920-06-10;b|18|1920-06-12", "by age 457"),
        ("age_months|acq_time;a|3|1920-06-10;b|3|1911-02-03", "blanked or shifted"),
        ("age_years|acq_time;a|30|1920-06-10;b|35|1920-06-10", "blanked or shifted"),
        ("acq_time;a|1900-01-01T10:00:00;b|1900-01-01T11:00:00", "1 January"),
        ("acq_time;a|2024-05-01;b|XXXX-XX-XX", "line 3, column acq_time"),
        ("age_months;a|3;b|3-4", "line 3, column age_months"),
        ("age_years;a|0;b|0", "whole years"),
        ("age_years;a|3.0;b|4.0", "whole years"),
        ("age_years;a|30;b|31", "whole years"),
    ],
)
def test_doubtful_gap_is_flagged_and_unpaired(tmp_path, table, expected_cause):
    inputs = plan_visits(tmp_path, table)
    assert inputs.pairing.reference is None and expected_cause in inputs.flags["pair-gap"]


@pytest.mark.parametrize(
    ("table", "expected_days"),
    [
        ("age_months|acq_time;a|3|1900-01-01;b|3|1900-01-06", 5),
        ("age_months|acq_time;a|3|2024-05-01;b|4|2024-05-03", 2),
        ("age_days|acq_time;a|100|1900-01-01;b|106|1900-01-01", 6),
        ("age_years|acq_time;a|0|2024-05-01;b|0|2024-05-04", 3),
        ("age_years;a|1.0;b|1.04", 14.61),
        ("age_years;a|30;b|30", None),
        ("pma_weeks|corrected_age_weeks;a|41|n/a;b|n/a|2", 7),
    ],
)
def test_consistent_dates_and_ages_are_paired(tmp_path, table, expected_days):
    inputs = plan_visits(tmp_path, table)
    assert inputs.pairing.reference.session == "b" and "pair-gap" not in inputs.flags
    assert inputs.pairing.gap_days == pytest.approx(expected_days)


def test_blanked_dates_do_not_advance_subject_age(tmp_path):
    files = {"participants.tsv": "participant_id|age_months;01|3"}
    inputs = plan_visits(tmp_path, "acq_time;a|1900-01-01;b|1900-01-01", **files)
    assert inputs.age_months is None and inputs.pairing.reference is None
    assert "one age for several sessions" in inputs.flags["no-age"]


def test_gap_compares_chronological_ages_if_one_dataset_lacks_gestation(tmp_path):
    high_field_root = write_dataset(
        tmp_path / "high",
        {"sub-01_T2w": (HIGH, FINE), "participants.tsv": "participant_id|age_weeks;01|17"},
    )
    files = LOW_FIELD_SCAN | {"participants.tsv": "participant_id|age_weeks|ga_weeks;01|16|28"}
    plan = plan_dataset(tmp_path / "low", files, high_field_root=high_field_root)
    assert plan.inputs[0].pairing.gap_days == 7
