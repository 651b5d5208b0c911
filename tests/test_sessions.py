"""group_sessions.tsv, and the methods text that describes it."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fake_steps import add_noise_scan
from generated_results import draw_study, make_volume_result
from helpers import LOW, write_file
from studies import Study

from gambas_app.bids.covariates import Covariates
from gambas_app.bids.results import MethodResult
from gambas_app.evaluation.sessions import build_sessions_table
from gambas_app.evaluation.study import analyze_study
from gambas_app.reports.group import write_group_report


def write_report(directory, results, covariates, group_name="site"):
    analysis = analyze_study(results, covariates, group_name)
    write_group_report(analysis, directory, subset=None, lapsed_count=0, link_prefix="")


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        ({"flags": {"motion": "…"}, "fused_with": ["x"]}, {"is_fast": True}),
        ({"rating": "fail"}, {"flags": {"motion": "…"}, "rating": "pass"}),
        ({"doubtful_regions": ["cortex"]}, {"is_fast": True}),
        ({"is_fast": True, "fused_with": ["x"]}, {}),
        ({}, {"fused_with": ["x"], "flags": {"spikes": "…"}}),
        ({"flags": {"spikes": "…"}, "quality": {"sharpness": 2}}, {"quality": {"sharpness": 1}}),
        ({"quality": {"sharpness": 1}}, {"quality": {"sharpness": 2}}),
    ],
)
def test_best_run_follows_stated_rule(worse, better):
    runs, covariates = [], {}
    for number, fields in enumerate((dict(worse), dict(better)), 1):
        is_fast = fields.pop("is_fast", False)
        runs.append(make_volume_result("1", "a", 6, 100 * number, f"_run-{number}", **fields))
        covariates[runs[-1].source] = Covariates(is_fast=is_fast)
    row = build_sessions_table(runs, covariates, {}).squeeze()
    assert (row.source, row.run_count, row.total_intracranial_ml) == (runs[1].source, 2, 200)


def test_volumes_add_up_and_excluded_ones_are_missing():
    results = [
        make_volume_result("1", "a", 6, 320),  # 10 ml a structure
        make_volume_result("2", "a", 6, flags={"motion": "…"}),
        make_volume_result("3", "a", 6, doubtful_regions=["cerebellum"], flags={"rotation": "…"}),
        make_volume_result("4", "a", 6, segmenter="synthseg"),
    ]
    table = build_sessions_table(results, {}, {})
    first, motion, doubtful, other = (row for _, row in table.iterrows())
    assert (first.supratentorial_tissue_ml, first.total_brain_ml, first.all_csf_ml) == (
        200,
        250,
        70,
    )
    assert first.total_brain_ml + first.all_csf_ml == first.total_intracranial_ml
    assert all(re.fullmatch("[a-z][a-z_]*", name) for name in table) and table.columns.is_unique
    assert motion.filter(like="_ml").isna().all() and motion.left_out_because == "motion"
    assert other.filter(like="_ml").isna().all() and "segmenter" in other.left_out_because
    assert doubtful[["cerebellum_ml", "left_thalamus_ml"]].isna().all() and doubtful.cortex_ml > 0
    assert doubtful.left_out_because == "doubtful labels, left and right may be swapped"


def test_covariates_come_from_tables_and_sidecars(tmp_path, fake_steps, tiny_model, capsys):
    study = Study(tmp_path)
    for name, version in (
        ("sub-01_ses-a", "8.10"),
        ("sub-01_ses-b", "9.0"),
        ("sub-02_ses-a", "8.1"),
    ):
        add_noise_scan(
            study.dataset, name, LOW | {"SoftwareVersions": version, "DeviceSerialNumber": "HG-7"}
        )
    write_file(
        study.dataset / "participants.tsv",
        "participant_id\tSex\tsite\tBirth Weight\tgestational_age_weeks\tdob\tstatus\tgroup\n"
        "sub-01\tfemale\t=A\t1.5\t32\t2024-02-03\texposed\tcase\nsub-02\tm\tB\tn/a\tn/a\tn/a\tn/a\tn/a\n",
    )
    write_file(
        study.dataset / "sessions.tsv",
        "participant_id\tsession_id\tage_days\nsub-01\tses-a\t70\nsub-01\tses-b\t60\nsub-02\tses-a\t9\n",
    )
    assert study.run_level("participant", "--model", tiny_model) == 0
    add_noise_scan(study.dataset, "sub-02_ses-b")
    study.run_group("--group-by", "SoftwareVersions")
    path = study.output / "group_sessions.tsv"
    table = pd.read_csv(path, sep="\t", dtype={"group": str, "software_version": str})
    assert table.session_id.tolist() == ["ses-b", "ses-a", "ses-a", "ses-b"]
    assert table.group.tolist()[:3] == table.software_version.tolist()[:3] == ["9.0", "8.10", "8.1"]
    row = table.iloc[1]
    expected = {"sex": "F", "site": "'=A", "birth_weight": 1.5, "gestational_age_weeks": 32}
    expected |= {
        "dataset_status": "exposed",
        "dataset_group": "case",
        "scanner_serial_number": "HG-7",
    }
    assert row[list(expected)].to_dict() == expected and table.sex[2] == "M"
    ages_days = (
        row[["chronological_age_months", "corrected_age_months"]].to_numpy(float) * 365.25 / 12
    )
    assert ages_days == pytest.approx([70, 14], abs=0.01)
    assert table.left_out_because[3] == "missing" and table.cortex_ml.isna().tolist() == [
        0,
        0,
        0,
        1,
    ]
    assert "2024" not in path.read_text() and "age_days" not in table
    assert list(json.loads(path.with_suffix(".json").read_text())) == list(table)

    assert study.run_level("group", "--group-by", "arm", "--dry-run") == 64
    assert "birth_weight" in capsys.readouterr().err


def test_methods_text_counts_exclusions_and_cites_its_bibliography(tmp_path):
    results, covariates = draw_study(np.random.default_rng(0), 20)
    results[0].rating = "fail"
    results[1].flags = results[2].flags = {"motion": "…"}
    results[2].rating = "pass"
    name = "arm_[@x]<b>"
    covariates = {s: Covariates({"arm_@x_<b>": each.site}) for s, each in covariates.items()}
    write_report(tmp_path, results, covariates, name)
    text, bibliography = ((tmp_path / f"group_methods.{end}").read_text() for end in ("md", "bib"))
    assert f"covered 2 of {len(results)} scans, failed 1 and readmitted 1" in text
    assert f"{len(results) - 2} of {len(results)} sessions" in text and "motion: 1" in text
    assert r"by arm\_\[\@x\]\<b\> were" in text and "SSIM" not in text and "{" not in text
    keys = set(re.findall(r"\[@(\w+)\]", text))
    assert {"dhcp", "holm"} < keys == set(re.findall(r"^@\w+\{(\w+),", bibliography, re.MULTILINE))
    assert "by arm_[@x]&lt;b&gt; were" in (tmp_path / "group.html").read_text()


def test_documented_model_recovers_group_effect(tmp_path, monkeypatch):
    write_report(tmp_path, *draw_study(np.random.default_rng(0), 60, 0.2))
    manual = (Path(__file__).parents[1] / "docs/growth.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], namespace := {})
    lower, upper = namespace["fit"].conf_int().loc["site[T.B]"]
    assert 10 < lower < 20 < upper


@pytest.mark.parametrize(
    ("fields", "row_count"),
    [
        ({"age": None}, 12),
        ({"methods": {"enhanced": MethodResult()}}, 12),
        ({"rating": "fail"}, 12),
        ({"status": "failed", "provenance": {}, "methods": {}}, 12),
        ({"status": "skipped", "provenance": {}, "methods": {}}, 0),
    ],
)
def test_study_without_usable_volumes_and_ages_gives_message(tmp_path, fields, row_count):
    results = [make_volume_result(str(i), "a", i).model_copy(update=fields) for i in range(12)]
    covariates = {each.source: Covariates(site="AB"[i % 2]) for i, each in enumerate(results)}
    write_report(tmp_path, results, covariates)
    assert "No session has both an age and a usable volume" in (tmp_path / "group.html").read_text()
    assert len(pd.read_csv(tmp_path / "group_sessions.tsv", sep="\t")) == row_count
