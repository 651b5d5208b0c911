"""Ages from tables and sidecars, their correction for prematurity, and defective cells."""

import numpy as np
import pytest
from fake_steps import add_noise_scan
from header_datasets import AXIAL, plan_dataset, write_dataset
from helpers import HIGH, LOW
from studies import Study

from gambas_app.bids.ages import MONTHS_PER_UNIT

WEEK = MONTHS_PER_UNIT["weeks"]
SESSIONS, SCANS = "sub-01/sub-01_sessions.tsv", "sub-01/ses-a/sub-01_ses-a_scans.tsv"
SCAN_PATH = "anat/sub-01_ses-a_T2w.nii.gz"


def plan_scan(root, files, sidecar=None):
    """Return the inputs of sub-01's one scan, in ses-a, with the tables in `files`."""
    scan = {"sub-01_ses-a_T2w": (LOW | (sidecar or {}), AXIAL)}
    (inputs,) = plan_dataset(root, scan | files).inputs
    return inputs


def make_sessions_table(columns, cells, **fields):
    """Return sessions.tsv with one row, and a sidecar with `fields` for the first of `columns`."""
    sidecar = {"sessions.json": {columns.split("|")[0]: fields}}
    return {SESSIONS: f"session_id|{columns};ses-a|{cells}"} | (sidecar if fields else {})


@pytest.mark.parametrize(
    ("files", "sidecar"),
    [
        (make_sessions_table("age_at_scan_months", "6"), None),
        (make_sessions_table("AgeAtMRIMonths", "6"), None),
        (make_sessions_table("Child age (mo.)", "6"), None),
        (make_sessions_table("scan_age", "6", Units="months"), None),
        (make_sessions_table("age", "P6M"), None),
        (make_sessions_table("age", "P0Y6M"), None),
        (make_sessions_table("age", "26 weeks 1 day"), None),
        (make_sessions_table("age_months", "6", Description="Not corrected for gestation"), None),
        (make_sessions_table("age_months|maternal_age_days", "6|9000"), {"PatientAge": "009M"}),
        (make_sessions_table("date_of_birth|acq_time", "2024-02-01|2024-08-02T09:00"), None),
        (make_sessions_table("DOB|scan_date", "2024-02-01|2024/8/2"), None),
        (make_sessions_table("age_years", "0"), {"PatientAge": "006M"}),
        ({}, {"PatientAge": "006M"}),
        ({}, {"(0010, 1010)": "026W"}),
        ({}, {"Age": 0.5}),
        ({}, {"PatientBirthDate": "20240201", "AcquisitionDateTime": "2024-08-02T09:00:00.5"}),
        ({"sub-01/sub-01_scans.tsv": f"filename|age_months;ses-a/{SCAN_PATH}|6"}, None),
        ({"sessions.tsv": "participant_id|session_id|age_months;02|a|9;01|b|8;01|a|6"}, None),
        ({"sessions.tsv": "session_id|age_months;ses-b|9;ses-a|6"}, None),
    ],
)
def test_age_of_six_months_is_read(tmp_path, files, sidecar):
    inputs = plan_scan(tmp_path, files, sidecar)
    assert inputs.age_months == pytest.approx(6, abs=0.03) and not inputs.flags


@pytest.mark.parametrize(
    ("files", "sidecar", "expected_text"),
    [
        (make_sessions_table("scan_age", "41.0"), None, "column scan_age: '41.0' has no unit"),
        (make_sessions_table("age_at_enrolment_months", "6"), None, "age_at_enrolment_months"),
        (make_sessions_table("gestational_age_weeks", "41"), None, "gestational_age_weeks"),
        (make_sessions_table("ga_corrected_age_months", "12"), None, "ga_corrected_age_months"),
        (make_sessions_table("scan_age|birth_age", "41|39", Units="weeks"), None, "postmenstrual"),
        (make_sessions_table("age_months", "3-6"), None, "line 2, column age_months: '3-6'"),
        (make_sessions_table("age_months|Age months", "3|6"), None, "'3 or 6'"),
        (make_sessions_table("pma_weeks", "4"), None, "below the minimum"),
        (make_sessions_table("age_weeks|ga_weeks", "1|24"), None, "25.0 postmenstrual weeks"),
        (make_sessions_table("dob|acq_time", "2024-02-01|1920-08-02"), None, "blanked or shifted"),
        (make_sessions_table("dob|acq_time", "2024-01-01|2024-08-02"), None, "blanked or shifted"),
        (make_sessions_table("dob|acq_time", "01/02/2024|2024-08-02"), None, "column dob is not"),
        ({}, {"PatientAge": "000Y"}, "PatientAge: '000Y'"),
        ({}, {"Age": 6}, "months or years"),
    ],
)
def test_unreadable_age_is_missing_and_named_in_flag(tmp_path, files, sidecar, expected_text):
    inputs = plan_scan(tmp_path, files, sidecar)
    assert inputs.age_months is None and expected_text in inputs.flags["no-age"]


@pytest.mark.parametrize(
    ("files", "corrected_weeks", "chronological_weeks"),
    [
        (make_sessions_table("age", "41", Description="Postmenstrual age", Units="weeks"), 1, None),
        (make_sessions_table("age", "41", Description="Gestational age", Units="weeks"), 1, None),
        (make_sessions_table("age", "41", Units="weeks PMA"), 1, None),
        (make_sessions_table("age", "41", LongName="Post-menstrual age"), 1, None),
        (make_sessions_table("PMA", "40+3"), 3 / 7, None),
        (make_sessions_table("gestational_age_at_scan|GA_birth", "41|30"), 1, 11),
        (make_sessions_table("corrected_age_weeks", "-2"), -2, None),
        (
            make_sessions_table("age_weeks", "-2", Description="Corrected for gestational age"),
            -2,
            None,
        ),
        (make_sessions_table("age_weeks|corrected_age_weeks", "16|4"), 4, 16),
        (make_sessions_table("age_weeks|gestational_age_weeks", "16|28"), 4, 16),
        (make_sessions_table("age_weeks|ga_days", "2|238"), -4, 2),
        (
            make_sessions_table("age_weeks", "16")
            | {"participants.tsv": "participant_id|gestation_at_birth;01|28w0d"},
            4,
            16,
        ),
    ],
)
def test_age_counts_from_term(tmp_path, files, corrected_weeks, chronological_weeks):
    inputs = plan_scan(tmp_path, files)
    age = inputs.scan.table_metadata.age
    assert inputs.age_months == age.corrected_months == pytest.approx(corrected_weeks * WEEK)
    assert age.chronological_months == pytest.approx(
        chronological_weeks and chronological_weeks * WEEK
    )
    assert not inputs.flags


@pytest.mark.parametrize(
    ("files", "expected_text"),
    [
        (make_sessions_table("age_months|ga_weeks", "6|preterm"), "column ga_weeks: 'preterm'"),
        (
            make_sessions_table("age_months", "6") | {SCANS: f"filename|age_days;{SCAN_PATH}|18o"},
            "column age_days: '18o'",
        ),
    ],
)
def test_fallback_age_is_flagged_with_unreadable_cell(tmp_path, files, expected_text):
    inputs = plan_scan(tmp_path, files)
    assert inputs.age_months == 6 and expected_text in inputs.flags["age-unreadable"]


def test_infant_age_in_whole_years_is_flagged(tmp_path):
    files = {"participants.tsv": "participant_id|age_years;01|1;02|2"}
    assert list(plan_scan(tmp_path, files).flags) == ["coarse-age"]
    assert not plan_scan(tmp_path, {"participants.tsv": files["participants.tsv"] + ".5"}).flags


@pytest.mark.parametrize(
    "files",
    [
        {SCANS: "filename|Score|score;func/sub-01_ses-a_task-a_bold.nii.gz|1|2"},
        {SCANS: "filename|acq_time;eeg/sub-01_ses-a_task-a_eeg.set|XXXX-XX-XXT09:00:00"},
        {SCANS: f"filename|acq_time|age_days;{SCAN_PATH}|unrecorded|NA"},
        {"participants.tsv": "participant_id|age|sex|Sex;01|young|F|M;01|3|F|F"},
        {"participants.tsv": "participant_id|age_months;02|3|extra cell"},
        make_sessions_table("age_months|age_years|age_months", "6|half|6"),
    ],
)
def test_defect_in_unneeded_cell_has_no_effect(tmp_path, files):
    inputs = plan_scan(tmp_path, make_sessions_table("age_months", "6") | files)
    assert inputs.age_months == 6 and not inputs.flags


def test_row_with_extra_cells_fails_only_its_subject(tmp_path):
    files = {f"sub-{subject}_T2w": (LOW, AXIAL) for subject in ("01", "02")}
    plan = plan_dataset(
        tmp_path, files | {"participants.tsv": "participant_id|age_months;01|F|3;02|4"}
    )
    assert [inputs.age_months for inputs in plan.inputs] == [4]
    assert "line 2: has 3 cells" in plan.excluded[0].error


def test_subject_scans_table_dates_each_session(tmp_path):
    files = {
        "sub-01_ses-a_T2w": (LOW, AXIAL),
        "sub-01_ses-b_T2w": (LOW, AXIAL),
        "participants.tsv": "participant_id|age_weeks;01|10",
        "sub-01/sub-01_scans.tsv": f"filename|acq_time;ses-a/{SCAN_PATH}|2024-03-01;"
        "ses-b/anat/sub-01_ses-b_T1w.nii.gz|2024-03-29",
    }
    ages = [inputs.age_months / WEEK for inputs in plan_dataset(tmp_path, files).inputs]
    assert ages == pytest.approx([10, 14])


def test_group_tables_give_both_ages_and_keep_group_names(tmp_path, fake_steps, tiny_model):
    study = Study(tmp_path)
    for subject in range(1, 5):
        add_noise_scan(study.dataset, f"sub-{subject}")
    rows = "1|16|28|none;2|2|36|NA;3|8|n/a|unknown;4|8||n/a"
    write_dataset(
        study.dataset, {"participants.tsv": f"participant_id|age_weeks|ga_weeks|arm;{rows}"}
    )
    assert study.run_level("participant", "--model", tiny_model, "--segmenter", "none") == 0
    assert "stale" not in study.run_group("--group-by", "arm").values()
    table = study.read_table("status")
    weeks = table[["age_months", "chronological_age_months", "corrected_age_months"]] / WEEK
    expected_weeks = [[4, 16, 4], [-2, 2, -2], [8, 8, np.nan], [8, 8, np.nan]]
    np.testing.assert_allclose(weeks, expected_weeks, atol=1e-4)
    lines = (study.output / "group_status.tsv").read_text().splitlines()
    groups = [line.split("\t")[table.columns.get_loc("group")] for line in lines]
    assert groups == ["group", "none", "NA", "unknown", "n/a"]
    assert study.read_results()["sub-1"].provenance["template"] == "starter, 1 months"
    assert "0.9 months from term, 3.7 from birth" in (study.output / "sub-1.html").read_text()


@pytest.mark.parametrize(
    ("cell", "typo"), [("|16|", "|l6|"), ("|28|", "|2B|"), ("2024-05-03", "2024-05-O3")]
)
def test_typo_after_run_makes_result_stale(tmp_path, fake_steps, tiny_model, capsys, cell, typo):
    study = Study(tmp_path)
    add_noise_scan(study.dataset, "sub-01_ses-a")
    add_noise_scan(study.dataset, "sub-01_ses-b", HIGH)
    table = "session_id|age_weeks|ga_weeks|acq_time;a|16|28|2024-05-01;b|n/a|n/a|2024-05-03"
    write_dataset(study.dataset, {SESSIONS: table, "T2w.json": {"PatientAge": "004M"}})
    assert study.run_level("participant", "--model", tiny_model, "--segmenter", "none") == 0
    stats = study.stat_derivatives()
    write_dataset(study.dataset, {SESSIONS: table.replace(cell, typo)})
    assert study.run_level("participant", "--dry-run") == study.run_level("participant") == 65
    assert typo.strip("|") in capsys.readouterr().err and study.stat_derivatives() == stats
