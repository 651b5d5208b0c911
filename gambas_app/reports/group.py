"""The group report: tidy tables and one page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from gambas_app.anatomy.structures import PAPER_TISSUES
from gambas_app.bids.results import ScanResult, is_synthseg
from gambas_app.evaluation import group
from gambas_app.evaluation.exclusions import list_automatic_exclusions
from gambas_app.evaluation.image_metrics import METRICS
from gambas_app.evaluation.sessions import find_sessions_with_volumes
from gambas_app.evaluation.study import StudyAnalysis
from gambas_app.files import write_text
from gambas_app.reports import plots
from gambas_app.reports.dictionary import write_described_table
from gambas_app.reports.growth import describe_growth, write_chart_data
from gambas_app.reports.methods import MethodsText, describe_methods
from gambas_app.reports.pages import METRIC_TITLES, write_page

PAGE_FILENAME = "group.html"


@dataclass(frozen=True)
class TableLayout:
    """One table's columns: the image metrics of a region, or one segmenter's Dice."""

    title: str
    measures: dict[str, tuple[str, str, str, str]]  # heading: (model, segmenter, region, metric)


def write_group_report(analysis: StudyAnalysis, directory: Path, **page_content: Any) -> Path:
    """Write the tables, methods text and page of `analysis` into `directory`; return the page.

    `page_content` gives the page a `subset` description or None, the `lapsed_count` of ratings,
    and the `link_prefix` that leads to the participant pages.
    """
    results, tables = analysis.results, analysis.tables
    for name, table in tables.items():
        write_described_table(directory / f"group_{name}.tsv", table)
    growth = describe_growth(tables["sessions"], analysis.growth, tables["volume_tests"])
    write_chart_data(directory, growth["chart_data"])
    model_ids = sorted({group.get_model_id(result) for result in results} - {""})
    models = [_describe_model(model, analysis) for model in model_ids]
    methods = MethodsText("\n\n".join(model["methods_text"].markdown for model in models))
    write_text(directory / "group_methods.md", f"{methods.markdown}\n")
    write_text(directory / "group_methods.bib", methods.format_bibtex())

    status, summary, tests = (
        tables[name].to_dict("records") for name in ("status", "summary", "tests")
    )
    summary_keys = ("by", "level", "method", *group.MEASURE)
    write_page(
        directory / PAGE_FILENAME,
        "group.html",
        subject_count=len({result.subject for result in results if result.status != "missing"}),
        reported_subjects=sorted(
            {r.subject for r in results if r.has_images or r.status == "failed"}
        ),
        counts=Counter(row["status"] for row in status),
        rating_counts=Counter(result.rating for result in results),
        attention=[
            row
            for row in status
            if row["status"] != "done" or row["outlying"] or row["left_out_because"]
        ],
        notes={note for result in results for note in result.notes if note.startswith("Simulated")},
        growth=growth,
        summary={tuple(row[key] for key in summary_keys): row for row in summary},
        tests=_index_tests(tests),
        groups=sorted(tables["status"].group.dropna().unique()),
        group_name=analysis.group_name,
        age_bins=list(group.AGE_BINS),
        models=models,
        table_names=list(tables),
        **page_content,
    )
    return directory / PAGE_FILENAME


def _index_tests(tests: list[dict[Any, Any]]) -> dict[tuple[str, ...], dict[tuple[str, ...], Any]]:
    index: dict[tuple[str, ...], dict[tuple[str, ...], Any]] = {}
    for row in tests:
        method = row["method"] if row["test"] == "Mann-Whitney" else ""
        measure = tuple(row[key] for key in group.MEASURE)
        index.setdefault(measure, {})[method, row["first"], row["second"]] = row
    return index


def _describe_model(model: str, analysis: StudyAnalysis) -> dict[str, Any]:
    """Return the content of the page's section on `model`."""
    tables = analysis.tables
    results = [result for result in analysis.results if group.get_model_id(result) == model]
    metrics, volumes, agreement, pairs = (
        table[table.model == model]
        for table in (tables["metrics"], tables["volumes"], tables["agreement"], analysis.pairs)
    )
    scores = group.select_included_rows(metrics, "value")
    comparisons = sorted(set(scores.segmenter) - {group.NO_SEGMENTER}, key=_get_segmenter_sort_key)
    excluded = pd.concat(table[table.left_out_because != ""] for table in (metrics, volumes))
    notes = {note for result in results for note in result.notes}
    return {
        "name": model,
        "methods_text": describe_methods(results, _describe_study(results, analysis)),
        "paired": len(scores) > 0,
        "notes": sorted(note for note in notes if note.startswith("LPIPS")),
        "excluded": excluded.groupby("left_out_because").source.nunique().to_dict(),
        "methods": sorted(scores.method.unique(), key=group.get_method_sort_key),
        "images": [
            TableLayout(
                region,
                {
                    METRIC_TITLES[metric]: (model, group.NO_SEGMENTER, region, metric)
                    for metric in METRICS
                },
            )
            for region in group.IMAGE_REGIONS
        ],
        "dice": [
            TableLayout(name, {tissue: (model, name, tissue, "dice") for tissue in PAPER_TISSUES})
            for name in comparisons
        ],
        "agreement": agreement.to_dict("records"),
        **_plot_charts(scores, pairs),
    }


def _describe_study(results: Sequence[ScanResult], analysis: StudyAnalysis) -> dict[str, Any]:
    """Return the counts and choices that the methods text on `results` states."""
    sessions = analysis.tables["sessions"]
    has_volumes = find_sessions_with_volumes(sessions)
    included = sessions[has_volumes]
    current = [result for result in results if not result.suspended_because]
    passed = [result for result in current if result.rating == "pass"]
    failed_count = sum(result.rating == "fail" for result in current)
    return {
        "segmenter": next(iter(included.segmenter), None),
        "has_repeats": (sessions.run_count > 1).any(),
        "scan_count": len(current),
        "rated_count": len(passed) + failed_count,
        "failed_count": failed_count,
        "readmitted_count": sum(bool(list_automatic_exclusions(result)) for result in passed),
        "session_count": len(sessions),
        "included_count": len(included),
        "subject_count": included.participant_id.nunique(),
        "exclusions": sessions.left_out_because[~has_volumes].value_counts().to_dict(),
        "partial_count": (included.left_out_because != "").sum(),
        "has_corrected_ages": included.corrected_age_months.notna().any(),
        "has_z_scores": analysis.growth.z_scores.notna().any(axis=None),
        "has_tests": analysis.tables["volume_tests"].p.notna().any(),
        "is_sex_adjusted": included.sex.nunique() > 1 and analysis.group_name.lower() != "sex",
        "group_name": analysis.group_name,
    }


def _get_segmenter_sort_key(name: str) -> tuple[bool, str]:
    """Order our segmenters, which cover every age, before SynthSeg."""
    return is_synthseg(name.partition(" ")[0]), name


def _plot_charts(scores: pd.DataFrame, pairs: pd.DataFrame) -> dict[str, Any]:
    def split_regions(table: pd.DataFrame, regions: Sequence[str]) -> dict[str, pd.DataFrame]:
        panels = {region: table[table.region == region] for region in regions}
        return {name if len(rows) else f"{name}: n/a": rows for name, rows in panels.items()}

    brain_scores = scores[(scores.region == "brain") & scores.age_months.notna()]
    score_panels = {
        METRIC_TITLES[metric]: rows
        for metric in METRICS
        if len(rows := brain_scores[brain_scores.metric == metric])
    }
    return {
        "scores_by_age": score_panels and plots.plot_against_age(score_panels, "value"),
        "bland_altman": {
            segmenter: plots.plot_bland_altman(split_regions(rows, PAPER_TISSUES))
            for segmenter, rows in pairs.groupby("segmenter")
        },
    }
