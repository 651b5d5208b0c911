"""Every table of the group level."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from gambas_app.bids.covariates import Covariates, assign_groups
from gambas_app.bids.results import ScanResult
from gambas_app.evaluation import group
from gambas_app.evaluation.growth import StudyGrowth, compare_volumes, fit_growth
from gambas_app.evaluation.sessions import build_sessions_table, get_volume_column


@dataclass(frozen=True)
class StudyAnalysis:
    """The `tables` of `results`, by their names in group_<name>.tsv."""

    results: Sequence[ScanResult]
    group_name: str
    tables: dict[str, pd.DataFrame]
    pairs: pd.DataFrame  # from `pair_volumes`
    growth: StudyGrowth


def analyze_study(
    results: Sequence[ScanResult], covariates: Mapping[str, Covariates], group_name: str
) -> StudyAnalysis:
    """Tabulate `results`, grouped by their `covariates` in the column or field `group_name`."""
    groups = assign_groups(covariates, group_name)
    metrics = group.build_metrics_table(results, groups)
    volumes = group.build_volumes_table(results, groups)
    pairs = group.pair_volumes(volumes, {r.source for r in results if r.seen_in_training})
    sessions = build_sessions_table(results, covariates, groups)
    growth = fit_growth(sessions)
    z_scores = growth.z_scores.rename(columns=lambda region: get_volume_column(region, "z"))
    outlying = group.find_outlying_scans(metrics, volumes)
    tables = {
        "sessions": pd.concat([sessions, z_scores], axis=1),
        "growth": growth.curves,
        "volume_tests": compare_volumes(sessions),
        "metrics": metrics,
        "volumes": volumes,
        "status": group.build_status_table(results, groups, outlying),
        "summary": group.build_summary_table(metrics),
        "tests": group.build_tests_table(metrics),
        "agreement": group.build_agreement_table(pairs),
    }
    return StudyAnalysis(results, group_name, tables, pairs, growth)
