"""The data behind the growth charts, which templates/growth.js draws, and the tables beside them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gambas_app.evaluation.growth import CENTILE_COLUMNS, StudyGrowth
from gambas_app.evaluation.sessions import (
    HEADLINE_REGIONS,
    SESSION_REGIONS,
    find_sessions_with_volumes,
    get_volume_column,
)
from gambas_app.reports.pages import CHART_DATA_FILENAME, write_page

_TABLE_AGE_COUNT = 6
_MAX_PAIR_ROW_COUNT = 40


def describe_growth(
    sessions: pd.DataFrame, growth: StudyGrowth, tests: pd.DataFrame
) -> dict[str, Any]:
    """Return the content of the group page's first section, for the tables of those names."""
    notes = defaultdict(list)
    for region in filter(growth.notes.get, HEADLINE_REGIONS):
        notes[growth.notes[region]].append(region)
    has_volumes = find_sessions_with_volumes(sessions)
    groups = sessions.assign(included=has_volumes).groupby("group")
    groups = groups.agg(
        children=("participant_id", "nunique"),
        sessions=("source", "size"),
        included=("included", "sum"),
        youngest=("age_months", "min"),
        oldest=("age_months", "max"),
    )
    is_pair = tests["first"].notna()
    pairs = tests[is_pair]
    is_two_groups = len(groups) == 2
    if is_two_groups:  # the overall test repeats the pair's, so only its notes are of use
        pairs = tests[is_pair | ~tests.region.isin(pairs.region)]
    elif len(pairs) > _MAX_PAIR_ROW_COUNT:
        pairs = pairs.sort_values("p").head(_MAX_PAIR_ROW_COUNT)
    return {
        "chart_data": _build_chart_data(sessions, growth),
        "segmenter": next(iter(sessions.segmenter[has_volumes]), None),
        "ageless_count": int((has_volumes & sessions.age_months.isna()).sum()),
        "notes": notes,
        "rates": _build_rate_table(growth.curves),
        "groups": groups.to_dict("index"),
        "overall_tests": tests[~is_pair].to_dict("records"),
        "pair_tests": pairs.to_dict("records"),
        "is_two_groups": is_two_groups,
        "has_more_pairs": is_pair.sum() > len(pairs),
        "common_test_note": None if is_pair.any() else next(iter(tests.note), None),
    }


def _build_chart_data(sessions: pd.DataFrame, growth: StudyGrowth) -> dict[str, Any]:
    """Return the points of `sessions` and the curves of `growth` as JSON values."""
    points = sessions[sessions.age_months.notna()]
    curves = dict(list(growth.curves.groupby("region")))
    regions = [
        {
            "name": region,
            "isHeadline": region in HEADLINE_REGIONS,
            "volumes": _list_rounded(volumes),
            "zScores": _list_rounded(points[get_volume_column(region, "z")], 2),
            "curve": _describe_curve(curves[region]) if region in curves else None,
        }
        for region in SESSION_REGIONS
        if (volumes := points[get_volume_column(region)]).notna().any()
    ]
    return {
        "subjects": points.participant_id.tolist(),
        "sources": points.source.tolist(),
        "ages": _list_rounded(points.age_months),
        "groups": points.group.fillna("n/a").tolist(),
        "regions": regions,
    }


def write_chart_data(directory: Path, chart_data: dict[str, Any]) -> None:
    """Write `chart_data` for the participant pages. From a file, a page can load only a script."""
    write_page(directory / CHART_DATA_FILENAME, "growth_data.js", chart_data=chart_data)


def _build_rate_table(curves: pd.DataFrame) -> dict[str, Any]:
    """Return the headline `curves` at a few whole `ages`, as `rows` by region and then by age."""
    curves = curves[curves.region.isin(HEADLINE_REGIONS)]
    ages = np.unique(curves.age_months)
    ages = ages[ages % 1 == 0] if (ages % 1 == 0).sum() > 1 else ages
    indices = (len(ages) - 1) * np.linspace(0, 1, min(len(ages), _TABLE_AGE_COUNT)) ** 1.5
    ages = np.unique(ages[indices.round().astype(int)])
    rows = {
        region: curve.set_index("age_months").to_dict("index")
        for region, curve in curves[curves.age_months.isin(ages)].groupby("region", sort=False)
    }
    return {"ages": ages.tolist(), "rows": rows}


def _describe_curve(curve: pd.DataFrame) -> dict[str, Any]:
    return {
        "ages": _list_rounded(curve.age_months),
        "centiles": [_list_rounded(curve[column]) for column in CENTILE_COLUMNS],
    }


def _list_rounded(values: pd.Series, decimals: int = 3) -> list[float | None]:
    return [None if value != value else value for value in values.round(decimals).tolist()]
