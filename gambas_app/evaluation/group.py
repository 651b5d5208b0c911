"""A study's results as tidy tables, and the statistics of the paper's Tables 1, 2 and 6.

A subject counts once: its scans are averaged before any mean, interval or test. Nothing is pooled
across models or segmenters.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gambas_app.anatomy.structures import PAPER_TISSUES, TISSUE_GROUPS, TOTAL_INTRACRANIAL
from gambas_app.bids.results import ENHANCED, HIGH_FIELD, UNENHANCED, ScanResult, ScoreTable
from gambas_app.evaluation import statistics
from gambas_app.evaluation.exclusions import (
    Measurement,
    find_region_exclusions,
    list_exclusions,
    list_scan_exclusions,
)
from gambas_app.evaluation.image_metrics import METRICS

SCAN_COLUMNS = [
    *("participant_id", "session_id", "source", "age_months", "group", "model"),
    *("chronological_age_months", "corrected_age_months"),
]
MEASURE = ["model", "segmenter", "region", "metric"]
VOLUME_REGIONS = (TOTAL_INTRACRANIAL, *TISSUE_GROUPS)
IMAGE_REGIONS = ("brain", "field of view")
AGE_BINS = {
    "0 to 3 months": 0,
    "4 to 6 months": 4,
    "7 to 12 months": 7,
    "13 to 24 months": 13,
    "25 to 36 months": 25,
    "over 3 years": 37,
}
NO_SEGMENTER = ""
_METRIC_RANGES = {"dice": (0, 1), "ssim": (-1, 1), "psnr": (-np.inf, np.inf)}  # others start at 0
_QC_COLUMNS = ["left_out_because", "flags"]
QUALITY_COLUMNS = ["template_fit", "pair_fit", "mismatch", "noise", "ghosting", "sharpness"]
_TEST_COLUMNS = [
    "test",
    "method",
    "first",
    "second",
    "children",
    "difference",
    "ci_low",
    "ci_high",
    "p",
]

Groups = Mapping[str, str]  # each scan's group, by source


def get_model_id(result: ScanResult) -> str:
    """Return the name and short hash of the model behind `result`; empty if there is none."""
    provenance = result.provenance
    return f"{provenance['model']}-{provenance['model_sha256'][:8]}" if provenance else ""


def build_metrics_table(results: Sequence[ScanResult], groups: Groups) -> pd.DataFrame:
    """Return a row for each score in `results`. An unpaired scan has rows too, with no values."""
    rows = []
    for result in results:
        scan_cells = get_scan_cells(result, groups)
        for method, name, segmenter, scores in _list_score_tables(result):
            measurement: Measurement = "label scores" if segmenter else "image scores"
            qc_cells = _get_qc_cells(result, name, measurement, scores)
            rows += [
                (*scan_cells, method, segmenter, region, metric, value, *qc_cells[region])
                for region, values in scores.items()
                for metric, value in values.items()
            ]
    columns = [*SCAN_COLUMNS, "method", "segmenter", "region", "metric", "value", *_QC_COLUMNS]
    return pd.DataFrame(rows, columns=columns).astype({"value": float, "age_months": float})


def _list_score_tables(result: ScanResult) -> Iterator[tuple[str, str, str, ScoreTable]]:
    """Yield the method, the name in flags, the `segmenter` cell and the scores of each table."""
    no_image_scores: ScoreTable = {region: dict.fromkeys(METRICS) for region in IMAGE_REGIONS}
    no_label_scores: ScoreTable = {region: {"dice": None} for region in PAPER_TISSUES}
    labelings = result.list_labelings()
    for method, measured in result.methods.items():
        if method != HIGH_FIELD:
            yield method, method, NO_SEGMENTER, measured.image_scores or no_image_scores
            for _, name, labels in (each for each in labelings if each.method == method):
                yield method, name, labels.comparison, labels.label_scores or no_label_scores


def build_volumes_table(results: Sequence[ScanResult], groups: Groups) -> pd.DataFrame:
    """Return a row for each volume in `results`, with the scan's group from `groups`."""
    rows = []
    for result in results:
        scan_cells = get_scan_cells(result, groups)
        for method, name, labels in result.list_labelings():
            qc_cells = _get_qc_cells(result, name, "volumes", labels.volumes_mm3)
            rows += [
                (*scan_cells, method, labels.segmenter, region, volume_mm3, *qc_cells[region])
                for region, volume_mm3 in labels.volumes_mm3.items()
            ]
    columns = [*SCAN_COLUMNS, "method", "segmenter", "region", "volume_ml", *_QC_COLUMNS]
    table = pd.DataFrame(rows, columns=columns).astype({"volume_ml": float, "age_months": float})
    table["volume_ml"] /= 1000
    return table


def build_status_table(
    results: Sequence[ScanResult], groups: Groups, outlying: Mapping[str, list[str]]
) -> pd.DataFrame:
    """Return a row for each of `results`. `outlying` holds each scan's outlying measures."""
    rows = [
        dict(zip(SCAN_COLUMNS, get_scan_cells(result, groups), strict=True))
        | {
            "status": result.status,
            "flags": ", ".join(result.flags),
            "outlying": ", ".join(outlying.get(result.source, [])),
            "message": " ".join(result.messages),
            "partner": result.partner,
            "gap_days": result.gap_days,
        }
        | {name: result.quality.get(name) for name in QUALITY_COLUMNS}
        | {"left_out_because": ", ".join(list_scan_exclusions(result)), "rating": result.rating}
        for result in results
    ]
    return pd.DataFrame(rows)


def get_scan_cells(result: ScanResult, groups: Groups) -> tuple[Any, ...]:
    """Return the `SCAN_COLUMNS` of `result`."""
    return (
        f"sub-{result.subject}",
        result.session and f"ses-{result.session}",
        result.source,
        result.age.months if result.age else np.nan,
        groups.get(result.source),
        get_model_id(result),
        result.age.chronological_months if result.age else None,
        result.age.corrected_months if result.age else None,
    )


def _get_qc_cells(
    result: ScanResult, name: str, measurement: Measurement, regions: Iterable[str]
) -> dict[str, tuple[str, str]]:
    reasons, flags = list_exclusions(result, name, measurement), ", ".join(result.flags)
    by_region = find_region_exclusions(result, name, measurement)
    return {region: (", ".join(reasons + by_region.get(region, [])), flags) for region in regions}


def select_included_rows(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the rows of `table` that have a value in `column`, and that summaries use."""
    return table[(table.left_out_because == "") & table[column].notna()]


def _select_headline_metrics(metrics: pd.DataFrame) -> pd.DataFrame:
    """Image metrics and tissue groups. Single structures are summarised, but not tested."""
    return metrics[metrics.region.isin([*IMAGE_REGIONS, *TISSUE_GROUPS])]


def summarize_metric(values: np.ndarray, metric: str) -> statistics.Summary:
    """Summarise `values`, without an interval that goes beyond the possible range of `metric`."""
    return statistics.summarize_values(values, _METRIC_RANGES.get(metric, (0, np.inf)))


def build_summary_table(metrics: pd.DataFrame) -> pd.DataFrame:
    """Summarise `metrics` over all subjects, in each group, and in each age bin."""
    included = select_included_rows(metrics, "value")
    headline = _select_headline_metrics(included)
    age_bins = pd.cut(
        headline.age_months.clip(lower=0),
        [*AGE_BINS.values(), np.inf],
        right=False,
        labels=list(AGE_BINS),
    )
    strata = {
        "all": included.assign(level="all"),
        "group": headline.assign(level=headline.group),
        "age": headline.assign(level=age_bins),
    }
    keys, rows = [*MEASURE, "level", "method"], []
    for stratum, table in strata.items():
        subject_means = table.groupby([*keys, "participant_id"], observed=True).value.mean()
        counts = subject_means.groupby(
            keys, observed=True
        ).size()  # `subject_means` is sorted by key
        samples = np.split(subject_means.to_numpy(), counts.cumsum())
        rows += [
            (stratum, *key, *summarize_metric(values, key[MEASURE.index("metric")]))
            for key, values in zip(counts.index, samples, strict=False)
        ]
    return pd.DataFrame(rows, columns=["by", *keys, *statistics.Summary._fields])


def build_tests_table(metrics: pd.DataFrame) -> pd.DataFrame:
    """Test the headline `metrics` between methods, and between groups."""
    rows = []
    for measure, table in _select_headline_metrics(select_included_rows(metrics, "value")).groupby(
        MEASURE
    ):
        rows += [(*measure, *row) for row in (*_compare_methods(table), *_compare_groups(table))]
    return pd.DataFrame(rows, columns=[*MEASURE, *_TEST_COLUMNS])


def _compare_methods(table: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    span = np.ptp(_METRIC_RANGES.get(table.metric.iloc[0], (0, np.inf)))
    by_method = table.pivot(index=["participant_id", "source"], columns="method", values="value")
    for first, second in itertools.combinations(sorted(by_method, key=get_method_sort_key), 2):
        # Only scans that both methods have, so that the test is paired.
        paired = (by_method[second] - by_method[first]).dropna()
        differences = paired.groupby("participant_id").mean().to_numpy()
        count, mean, _, low, high = statistics.summarize_values(differences, (-span, span))
        p_value = statistics.compute_wilcoxon_p(differences)
        yield "Wilcoxon", None, first, second, count, mean, low, high, p_value


def _compare_groups(table: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    for method, rows in table.groupby("method"):
        by_group = rows.groupby(["participant_id", "group"]).value.mean().unstack()
        values = {level: column.to_numpy() for level, column in by_group.items()}
        is_absent = {level: np.isnan(each) for level, each in values.items()}
        testable = [level for level, mask in is_absent.items() if (~mask).sum() > 1]
        for first, second in itertools.combinations(testable, 2):
            # A subject in both groups would make them dependent.
            a = values[first][is_absent[first] < is_absent[second]]
            b = values[second][is_absent[second] < is_absent[first]]
            if len(a) and len(b):
                difference = b.sum() / len(b) - a.sum() / len(a)
                cells = (len(a) + len(b), difference, np.nan, np.nan)
                p_value = statistics.compute_mann_whitney_p(a, b)
                yield "Mann-Whitney", method, first, second, *cells, p_value


def pair_volumes(volumes: pd.DataFrame, excluded_sources: set[str]) -> pd.DataFrame:
    """Return each subject's mean `volumes` beside the reference's, without `excluded_sources`."""
    table = select_included_rows(volumes, "volume_ml")
    table = table[table.region.isin(VOLUME_REGIONS) & ~table.source.isin(excluded_sources)]
    keys = ["model", "segmenter", "region", "source"]
    references = table[table.method == HIGH_FIELD][[*keys, "volume_ml"]]
    references.columns = pd.Index(["model", "reference", "region", "source", "reference_ml"])
    pairs = table[table.method != HIGH_FIELD].merge(references, on=["model", "region", "source"])
    # A reference with only one segmenter's labels, such as a T1w, serves the others too.
    segmenter_counts = volumes[volumes.method == HIGH_FIELD].groupby("source").segmenter.nunique()
    is_same = pairs.segmenter == pairs.reference
    pairs["segmenter"] = pairs.segmenter.where(
        is_same, pairs.segmenter.str.cat(pairs.reference, sep=" vs ")
    )
    pairs = pairs[is_same | (pairs.source.map(segmenter_counts) == 1)]
    subjects = pairs.groupby([*keys[:3], "method", "participant_id"], as_index=False)
    return subjects[["volume_ml", "reference_ml"]].mean()


def build_agreement_table(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the agreement statistics of `pairs`, from `pair_volumes`."""
    keys = ["model", "segmenter", "region", "method"]
    rows = [
        (
            *key,
            *statistics.compute_agreement(
                table.volume_ml.to_numpy(), table.reference_ml.to_numpy()
            ),
        )
        for key, table in pairs.groupby(keys)
    ]
    return pd.DataFrame(rows, columns=[*keys, *statistics.Agreement._fields])


def find_outlying_scans(metrics: pd.DataFrame, volumes: pd.DataFrame) -> dict[str, list[str]]:
    """Return the enhanced images' `metrics` and `volumes` that are outliers for their age, by scan."""
    volumes = volumes[volumes.region.isin([TOTAL_INTRACRANIAL, *PAPER_TISSUES])]
    log_volumes = volumes.assign(metric="volume", value=np.log(volumes.volume_ml.clip(lower=1e-3)))
    scores = metrics[
        metrics.metric.isin(["psnr", "dice"]) & metrics.region.isin(["brain", *PAPER_TISSUES])
    ]
    table = select_included_rows(pd.concat([scores, log_volumes]), "value")
    table = table[(table.method == ENHANCED) & table.age_months.notna()]
    outlying: dict[str, list[str]] = {}
    for (_, _, region, metric), rows in table.groupby(MEASURE):
        is_outlier = statistics.find_outliers(rows.value.to_numpy(), rows.age_months.to_numpy())
        for source in rows.source[is_outlier]:
            outlying.setdefault(source, []).append(f"{metric} of {region}")
    return outlying


def get_method_sort_key(method: str) -> tuple[int, str]:
    """Order `method` as in the paper: the input first, other tools next, ours last."""
    return {UNENHANCED: 0, ENHANCED: 2, HIGH_FIELD: 3}.get(method, 1), method
