"""Run planning: scan discovery, age parsing and reference pairing on irregular datasets."""

import json
import tarfile

import pytest
from fake_steps import FakeSteps
from helpers import HIGH, LOW, add_scan, get_public_data, write_ages, write_file
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gambas_app.bids.plan import Selection, make_plan
from gambas_app.bids.results import list_result_files, read_result
from gambas_app.bids.tables import read_table, write_table
from gambas_app.cli import bids
from gambas_app.errors import DataError, UsageError


def build_plan(root, all_planes=False, **options):
    return make_plan(Selection(root, **options), all_planes=all_planes)


def get_scan_names(inputs):
    return [scan_inputs.scan.path.name.removesuffix("_T2w.nii.gz") for scan_inputs in inputs]


def get_ages_months(root, **options):
    return [
        scan_inputs.scan.table_metadata.age and round(scan_inputs.scan.table_metadata.age.months, 1)
        for scan_inputs in build_plan(root, **options).inputs
    ]


@pytest.mark.parametrize(
    ("metadata", "plane", "is_low_field"),
    [
        *(
            ({"MagneticFieldStrength": value, "Manufacturer": "Philips"}, "fine", True)
            for value in (0.006, 0.063, "0.064", 64)
        ),
        *(({"MagneticFieldStrength": value}, "axial", False) for value in (3, "1.5", 30000, 0.55)),
        ({"ImagingFrequency": 2.7}, "fine", True),
        ({"ImagingFrequency": 127.7}, "axial", False),
        ({}, "axial", True),
        ({}, "fine", False),
    ],
)
def test_plan_classifies_field_by_metadata_then_voxel_size(tmp_path, metadata, plane, is_low_field):
    add_scan(tmp_path, "sub-01_ses-HF", metadata, plane=plane)
    assert len(build_plan(tmp_path).inputs) == is_low_field


def test_plan_applies_inherited_sidecars_and_filter_file(tmp_path):
    for name in ("sub-01_acq-a", "sub-01_acq-b"):
        add_scan(tmp_path, name, {}, plane="fine")
    write_file(tmp_path / "acq-b_T2w.json", json.dumps(HIGH))
    assert not build_plan(tmp_path).inputs
    # The filter overrides a classification by voxel size, but a 3 T scan is never enhanced.
    filter_file = write_file(tmp_path / "filter.json", '{"low_field": {"acq": "*"}}')
    assert get_scan_names(build_plan(tmp_path, filter_file=filter_file).inputs) == ["sub-01_acq-a"]
    with pytest.raises(UsageError, match="not a BIDS entity"):
        build_plan(tmp_path, filter_file=write_file(filter_file, '{"t2w": {"colour": 1}}'))


def test_plan_derives_plane_from_affine(tmp_path):
    for name, plane in [
        ("a_rec-cor_run-1", "axial"),
        ("a_run-2", "axial"),
        ("a_acq-axi", "coronal"),
        ("b_acq-x", "sagittal"),
        ("b_acq-y", "iso"),
    ]:
        add_scan(tmp_path, f"sub-{name}", plane=plane)
    plan = build_plan(tmp_path)
    assert get_scan_names(plan.inputs) == ["sub-a_rec-cor_run-1", "sub-a_run-2", "sub-b_acq-y"]
    assert [list(scan_inputs.flags) for scan_inputs in plan.inputs] == [[], [], ["not-axial"]]
    assert all(scan.skip_reason for scan in plan.excluded) and len(plan.excluded) == 2
    assert [
        len(scan_inputs.sources) for scan_inputs in build_plan(tmp_path, all_planes=True).inputs
    ] == [2, 1, 1]


def test_plan_excludes_only_scans_with_invalid_sidecar_or_name(tmp_path):
    sidecars = [
        add_scan(tmp_path, f"sub-01_run-{run}").with_suffix("").with_suffix(".json")
        for run in range(1, 5)
    ]
    write_file(sidecars[0], "\ufeff" + json.dumps(LOW))
    write_file(sidecars[1], "{oops")
    write_file(sidecars[2], '{"run": 7}')
    sidecars[3].unlink()
    sidecars[3].symlink_to("gone")
    write_file(tmp_path / "sub-01/anat/sub-01_T2w_AXI.nii.gz", "")
    plan = build_plan(tmp_path)
    assert get_scan_names(plan.inputs) == ["sub-01_run-1"]
    assert "not BIDS" in plan.excluded[0].skip_reason
    assert [
        str(sidecar) in scan.error
        for sidecar, scan in zip(sidecars[1:], plan.excluded[1:], strict=True)
    ] == [True] * 3


def test_age_comes_from_most_specific_table(tmp_path):
    for name in ("sub-01_ses-a_run-1", "sub-01_ses-a_run-2", "sub-02"):
        add_scan(tmp_path, name)
    write_file(tmp_path / "participants.tsv", "participant_id\tage\nsub-01\t2\nsub-02\t18\n")
    write_file(tmp_path / "participants.json", '{"age": {"Units": "Month"}}')
    write_file(tmp_path / "sub-01/sub-01_sessions.tsv", "session_id\tage_weeks\nses-a\t26\n")
    write_file(
        tmp_path / "sub-01/ses-a/sub-01_ses-a_scans.tsv",
        "filename\tage_days\nanat/sub-01_ses-a_run-2_T2w.nii.gz\t213\n",
    )
    assert get_ages_months(tmp_path) == [6.0, 7.0, 18]
    age = build_plan(tmp_path).inputs[0].scan.table_metadata.age
    assert (age.value, age.unit, age.source) == ("26", "weeks", "sub-01/sub-01_sessions.tsv")


def test_unitless_age_is_years_only_if_all_are_below_five(tmp_path):
    add_scan(tmp_path, "sub-01")
    table = write_file(tmp_path / "participants.tsv", "participant_id\tage\nsub-01\t1.5\n")
    assert get_ages_months(tmp_path) == [18]
    write_file(table, table.read_text() + "sub-02\t9\n")
    with pytest.raises(UsageError, match=r"line 3.*--age-unit"):
        build_plan(tmp_path)
    assert get_ages_months(tmp_path, age_unit="months") == [1.5]


def test_subject_age_is_resolved_per_session(tmp_path):
    for name in ("sub-child_ses-a", "sub-child_ses-b", "sub-parent_ses-a", "sub-parent_ses-b"):
        add_scan(tmp_path, name)
    write_ages(tmp_path, child=3, parent=360)
    assert get_ages_months(tmp_path) == [None, None, 360, 360]
    write_file(
        tmp_path / "sub-child/sub-child_sessions.tsv",
        "session_id\tacq_time\nses-a\t2024-07-01\nses-b\t2024-01-01T10:00:00\n",
    )
    assert get_ages_months(tmp_path, sessions=("a",))[0] == 9.0
    write_file(
        tmp_path / "participants.tsv",
        "participant_id\tsession_id\tage_months\nchild\ta\t5\nchild\tses-b\t4\nparent\ta\tn/a\n",
    )
    assert get_ages_months(tmp_path) == [5, 4, None, None]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["sub-007", "007", "7", "SUB-007", " sub-007 "]),
    st.sampled_from(["3.5", "3,5", "3.5M", "3.5 months", " 3.50", '"3,5"']),
    st.sampled_from(
        [
            "participant_id\tage_months",
            "Participant_ID\tAge (months)",
            " participant id\tAGE_MONTHS \t",
            "Study\n\nparticipant_id\tage_months",
        ]
    ),
    st.sampled_from(["\n", "\r\n", "\n\t\n\n"]),
    st.sampled_from(["", "\ufeff"]),
)
def test_age_parsing_accepts_spreadsheet_formats(
    tmp_path, label, age, header, newline, byte_order_mark
):
    add_scan(tmp_path, "sub-007")
    write_file(
        tmp_path / "participants.tsv", f"{byte_order_mark}{header}{newline}{label}\t{age}{newline}"
    )
    assert get_ages_months(tmp_path) == [3.5]


@pytest.mark.parametrize(
    "rows", ["01\tsix", "01\t-2", "01\t1,234", "01\t3\n01\t4", "01\t3-4", "01\t99999"]
)
def test_invalid_age_is_missing_and_flag_names_its_cell(tmp_path, rows):
    for name in ("sub-01", "sub-02"):
        add_scan(tmp_path, name)
    write_file(tmp_path / "participants.tsv", f"participant_id\tage_months\n{rows}\n02\t5\n")
    first, second = build_plan(tmp_path).inputs
    assert (first.age_months, second.age_months, second.flags) == (None, 5, {})
    line, cell = rows.count("\n") + 2, rows.split("\t")[-1]
    assert f"participants.tsv, line {line}, column age_months: '{cell}'" in first.flags["no-age"]


def test_label_index_ignores_row_of_colliding_subject(tmp_path):
    for name in ("sub-01", "sub-1"):
        add_scan(tmp_path, name)
    write_file(tmp_path / "participants.tsv", "participant_id\tage_months\n1\t5\n")
    assert get_ages_months(tmp_path) == [None, 5]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text('=+-@"\t\n ab1(', min_size=1))
def test_write_table_escapes_formulas_and_delimiters(tmp_path, text):
    write_table(
        tmp_path / "t.tsv", ["id", "site", "last"], [{"id": "x", "site": text, "last": -1.5}]
    )
    (row,) = read_table(tmp_path / "t.tsv", "id")
    site = row.cells.get("site", "")
    assert row.cells["last"] == "-1.5"
    assert not site.startswith(("=", "@", "+", "-")) or site[1:].isdigit()


@pytest.mark.parametrize(
    ("age", "gap_days", "is_paired"),
    [(6, 14, True), (6, 15, False), (24, 29, True), (24, 32, False), (70, 80, True)],
)
def test_pairing_selects_nearest_scan_within_age_dependent_gap(tmp_path, age, gap_days, is_paired):
    add_scan(tmp_path, "sub-01_ses-low")
    for session in ("near", "far"):
        add_scan(tmp_path, f"sub-01_ses-{session}", HIGH)
    rows = f"low\t{age * 30.5}\nnear\t{age * 30.5 + gap_days}\nfar\t{age * 30.5 + gap_days + 5}\n"
    write_file(tmp_path / "sub-01/sub-01_sessions.tsv", f"session_id\tage_days\n{rows}")
    pairing = build_plan(tmp_path).inputs[0].pairing
    if is_paired:
        assert (pairing.reference.session, pairing.gap_days) == ("near", gap_days)
    else:
        assert pairing.reference is None and f"{gap_days} days" in pairing.note
    assert build_plan(tmp_path, max_gap_days=100).inputs[0].pairing.reference.session == "near"


def test_pairing_handles_undated_scans_ties_and_pairs_table(tmp_path):
    low_field_root, high_field_root = tmp_path / "low", tmp_path / "high"
    for subject in ("child", "parent", "same", "tie"):
        add_scan(low_field_root, f"sub-{subject}_ses-a")
    for name in (
        "child_ses-b",
        "parent_ses-b",
        "same_ses-a",
        "same_ses-b",
        "tie_ses-a_run-1",
        "tie_ses-a_run-2",
    ):
        add_scan(high_field_root, f"sub-{name}", HIGH)
    write_ages(low_field_root, child=5, parent=400)
    inputs = build_plan(low_field_root, high_field_root=high_field_root).inputs
    sessions = [
        scan_inputs.pairing.reference and scan_inputs.pairing.reference.session
        for scan_inputs in inputs
    ]
    assert sessions == [None, "b", "a", None]
    assert "equally near" in inputs[3].flags["pair-tie"]
    table = write_file(
        tmp_path / "pairs.tsv",
        "low_field\thigh_field\nsub-tie_ses-a_T2w.nii.gz\tsub-tie_ses-a_run-2_T2w.nii.gz\nsub-parent_ses-a_T2w\tn/a\n",
    )
    inputs = build_plan(low_field_root, high_field_root=high_field_root, pairs_file=table).inputs
    assert inputs[1].pairing.reference is None and inputs[3].pairing.reference.entities["run"] == 2
    write_file(table, table.read_text().replace("sub-parent", "parent"))
    with pytest.raises(DataError, match="line 3, column low_field"):
        build_plan(low_field_root, high_field_root=high_field_root, pairs_file=table)


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code"),
    [
        ("bids out participant --dry-run --participant-label sub-01", 0),
        ("bids out participant --dry-run --participant_label 01", 0),
        ("bids out participant --participant-label 03", 18),
        ("bids out participant --participant-label 02", 18),
        ("bids out participant --session-label x", 18),
        ("bids out group", 18),
        ("bids bids participant", 64),
        ("bids bids/sub-01 participant", 64),
        ("bids out participant -w bids/work", 64),
        ("missing out participant", 16),
        ("bids out participant --model published", 65),
        ("bids out participant --segmenter synthseg", 65),
    ],
)
def test_cli_returns_exit_code_before_writing_output(
    tmp_path, monkeypatch, arguments, expected_exit_code
):
    monkeypatch.chdir(tmp_path)
    add_scan(tmp_path / "bids", "sub-01")
    add_scan(tmp_path / "bids", "sub-02", HIGH)
    assert bids.main(arguments.split()) == expected_exit_code
    assert not (tmp_path / "out").exists()


def write_public_dataset(directory, get_volume=lambda name: None):
    """Extract ds006557's metadata into `directory`, and add the image `get_volume(name)` per scan."""
    with tarfile.open(get_public_data("ds006557_metadata.tar.gz")) as archive:
        archive.extractall(directory, filter="data")
    root = directory / "ds006557"
    for sidecar in root.glob("sub-*/*/anat/*_T2w.json"):
        name = sidecar.name.removesuffix("_T2w.json")
        plane = next(
            (
                plane
                for plane in ("axial", "coronal", "sagittal", "iso")
                if f"acq-{plane[:3]}" in name
            ),
            "fine",
        )
        add_scan(root, name, json.loads(sidecar.read_text()), get_volume(name), plane)
    return root


def test_plan_pairs_every_session_of_public_dataset(tmp_path, capsys):
    root = write_public_dataset(tmp_path)
    inputs = build_plan(root).inputs
    assert len(inputs) == 46 and {scan_inputs.scan.session for scan_inputs in inputs} == {
        "HFC",
        "HFE",
    }
    assert all(
        scan_inputs.scan.plane == "axial" and scan_inputs.pairing.reference.session == "GE"
        for scan_inputs in inputs
    )
    assert all(
        scan_inputs.pairing.reference.subject == scan_inputs.scan.subject for scan_inputs in inputs
    )
    assert bids.main([str(root), str(tmp_path / "out"), "participant", "--dry-run"]) == 0
    stdout = capsys.readouterr().out
    assert (
        stdout.count("process: ")
        == stdout.count("older than the model's range")
        == stdout.count("starter, adult")
        == 46
    )
    assert "skip: " in stdout and "Expected time" in stdout


def test_pipeline_processes_two_subjects_of_public_dataset(
    newborn, tiny_model, tmp_path, monkeypatch
):
    subjects = sorted(
        {
            scan_inputs.scan.subject
            for scan_inputs in build_plan(write_public_dataset(tmp_path)).inputs
        }
    )[:2]

    def get_volume(name):
        if name.split("_")[0].removeprefix("sub-") not in subjects:
            return None
        return newborn[0] if "ses-GE" in name else newborn[1]["axial"] if "axi" in name else None

    arguments = [str(write_public_dataset(tmp_path, get_volume)), str(tmp_path / "out")]
    fast_options = ["--model", str(tiny_model), "--segmenter", "none"]
    participant = [*arguments, "participant", *fast_options, "--participant-label"]
    assert bids.main([*participant, subjects[0], "--session-label", "HFC"]) == 0
    FakeSteps(monkeypatch)  # the other three sessions hold the same images
    assert bids.main([*participant, *subjects]) == 0
    assert bids.main([*arguments, "group"]) == 0
    results = [
        result
        for result in map(read_result, list_result_files(tmp_path / "out"))
        if result.status != "skipped"
    ]
    assert [(result.subject, result.session) for result in results] == [
        (subject, session) for subject in subjects for session in ("HFC", "HFE")
    ]
    for result in results:
        assert f"sub-{result.subject}/ses-GE" in result.partner and "head-size" in result.flags
    assert results[0].methods["enhanced"].image_scores["brain"]["psnr"] > 15
