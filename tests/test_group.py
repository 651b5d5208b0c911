"""The group report, on made-up results whose statistics are known."""

import numpy as np
import pandas as pd
import pytest
from generated_results import draw_study

from gambas_app.anatomy.structures import PAPER_TISSUES, TOTAL_INTRACRANIAL
from gambas_app.bids.ages import Age
from gambas_app.bids.covariates import Covariates
from gambas_app.bids.results import MethodResult, ScanResult
from gambas_app.evaluation.study import analyze_study
from gambas_app.reports.group import write_group_report


def make_result(
    subject, psnr=30.0, *, session="a", model="m", segmenter="atlas", gain=1.0, **fields
):
    """Return a result whose enhanced image scores `psnr`, or has no reference if that is None."""

    def make_method_result(score):
        result = MethodResult(
            segmenter=segmenter,
            volumes_mm3=dict.fromkeys(
                (TOTAL_INTRACRANIAL, *PAPER_TISSUES), 1000 * (100 + (score or 0))
            ),
        )
        if score is not None:
            result.image_scores = {
                "brain": {"nrmse": 0.3, "psnr": score, "ssim": 0.9, "lpips": None}
            }
            result.label_scores = {tissue: {"dice": score / 50} for tissue in PAPER_TISSUES}
        return result

    scores = {"unenhanced": psnr and psnr - gain, "enhanced": psnr} | (
        {"highfield": None} if psnr else {}
    )
    return ScanResult(
        source=f"sub-{subject}/ses-{session}/anat/sub-{subject}_ses-{session}_T2w.nii.gz",
        subject=subject,
        session=session,
        status="done",
        age=Age(12, "12", "months", "participants.tsv"),
        provenance={
            "model": model,
            "model_sha256": model * 64,
            "version": "0",
            "template": "t",
            "trained_on": "",
        },
        methods={method: make_method_result(score) for method, score in scores.items()},
        **fields,
    )


def write_tables(directory, results, arms=None):
    """Write the report, grouped by each subject's value in `arms`, and return its tables."""
    covariates = {r.source: Covariates({"arm": arms[r.subject]}) for r in results} if arms else {}
    analysis = analyze_study(results, covariates, "Arm")
    write_group_report(analysis, directory, subset=None, lapsed_count=0, link_prefix="")
    return {
        path.stem.removeprefix("group_"): pd.read_csv(path, sep="\t")
        for path in directory.glob("group_*.tsv")
    }


def test_statistics_count_each_subject_once_and_group_by_any_column(tmp_path):
    results = [make_result(str(index), 30.0 + index, gain=1 + index / 10) for index in range(6)]
    results += [make_result("0", 30.0, session=session) for session in "bcd"]
    tables = write_tables(tmp_path, results, dict(zip("012345", "xxxyyy", strict=True)))
    mean = (
        tables["summary"]
        .query("by == 'all' and method == 'enhanced' and metric == 'psnr'")
        .squeeze()
    )
    assert (mean["children"], mean["mean"]) == (6, 32.5)
    tests = tables["tests"].query("metric == 'psnr' and method != 'unenhanced'").set_index("test")
    columns = ["children", "difference", "p"]
    assert tests.loc["Wilcoxon", columns].tolist() == pytest.approx([6, 1.25, 2 / 2**6])
    assert tests.loc["Mann-Whitney", columns].tolist() == pytest.approx([6, 3, 0.1])
    assert (
        tables["agreement"].query("method == 'enhanced' and region == 'cortex'").bias.item() == 32.5
    )
    assert all((tmp_path / f"group_{name}.json").exists() for name in tables)


def test_summaries_pool_neither_methods_nor_excluded_scans(tmp_path):
    tables = write_tables(
        tmp_path,
        [
            make_result("1", 30.0),
            make_result("2", 32.0, segmenter="synthseg"),
            make_result("3", 40.0, model="n"),
            make_result("4", 34.0, segmenter="synthseg", flags={"too-young": "…"}),
            make_result("5", 49.0, seen_in_training=True),
            make_result("6", 5.0, flags={"highfield-misaligned": "…"}),
            make_result("7", None),
            make_result("8", 32.0, flags={"highfield-odd-volumes": "…"}),
        ],
    )
    summary = tables["summary"].query("by == 'all' and method == 'enhanced'")
    assert summary.query("metric == 'psnr'")[["children", "mean"]].values.tolist() == [
        [4, 32],
        [1, 40],
    ]
    assert summary.query("region == 'cortex'")["mean"].tolist() == [0.6, 0.64, 0.8]
    excluded = tables["volumes"].dropna(subset="left_out_because").groupby("method").participant_id
    assert excluded.agg(set).to_dict() == {
        "unenhanced": {"sub-4"},
        "enhanced": {"sub-4"},
        "highfield": {"sub-4", "sub-6", "sub-8"},
    }
    assert tables["metrics"].query("participant_id == 'sub-7'").value.isna().all()


def test_page_explains_study_without_references(tmp_path):
    write_tables(tmp_path, [make_result("1", None)])
    assert "no accuracy figures" in (tmp_path / "group.html").read_text()


def test_interval_beyond_possible_range_gives_message(tmp_path):
    results = [make_result(str(index), psnr) for index, psnr in enumerate((35, 45, 49.5))]
    summary = write_tables(tmp_path, results)["summary"].query(
        "by == 'all' and method == 'enhanced'"
    )
    assert summary.query("metric == 'dice'").ci_high.isna().all()
    assert summary.query("metric == 'psnr'").ci_high.item() == pytest.approx(61.6, abs=0.1)
    assert "too few for an interval" in (tmp_path / "group.html").read_text()


def test_unpaired_group_is_not_dropped(tmp_path):
    results = [make_result("1"), make_result("2", None)]
    write_tables(tmp_path, results, {"1": "paired", "2": "unpaired"})
    assert '<td>unpaired</td><td class="text quiet"' in (tmp_path / "group.html").read_text()


def test_growth_leads_page_and_links_every_subject(tmp_path, page):
    results, covariates = draw_study(np.random.default_rng(0), 30, 0.2)
    analysis = analyze_study(results, covariates, "site")
    path = write_group_report(analysis, tmp_path, subset=None, lapsed_count=0, link_prefix="")
    page.goto(path.as_uri())
    assert page.inner_text("h2 >> nth=0") == "Growth" and page.locator("#children a").count() == 30
    chart = page.locator("#charts svg").first
    repeated_count = len({result.subject for result in results if result.session == "1"})
    counts = [chart.locator(shape).count() for shape in ("circle", ".visits", ".band", ".median")]
    assert counts == [len(results), repeated_count, 2, 1]
    assert "B against A" in page.inner_text("body") and "total brain" in page.inner_text("#rates")
    page.click("#groups button >> nth=1")
    assert chart.locator("circle").count() == sum(each.site == "B" for each in covariates.values())
    (tmp_path / "sub-001.html").touch()
    chart.locator("circle").first.dispatch_event("click")
    page.wait_for_url("**/sub-001.html#*")
