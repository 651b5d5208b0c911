"""group_sessions.tsv: one row for each session, with the volumes of its best run."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gambas_app.anatomy.structures import (
    STRUCTURES,
    TISSUE_GROUPS,
    TISSUE_TOTALS,
    TOTAL_INTRACRANIAL,
)
from gambas_app.bids.covariates import Covariates
from gambas_app.bids.results import ENHANCED, ScanResult, is_synthseg
from gambas_app.bids.sidecars import find_field
from gambas_app.bids.tables import normalize_column_name
from gambas_app.evaluation.exclusions import find_region_exclusions, list_exclusions
from gambas_app.evaluation.group import (
    QUALITY_COLUMNS,
    SCAN_COLUMNS,
    Groups,
    get_model_id,
    get_scan_cells,
)

HEADLINE_REGIONS = (
    *(TOTAL_INTRACRANIAL, *TISSUE_TOTALS, "cortex", "white matter", "subcortical grey"),
    *("cerebellum", "brainstem", "ventricles", "other CSF", "all CSF"),
)
# The structures csf and brain-stem are the tissue groups other CSF and brainstem.
SESSION_REGIONS = (
    *HEADLINE_REGIONS,
    *(name for label, name in STRUCTURES.items() if (label,) not in TISSUE_GROUPS.values()),
)
_SIDECAR_COLUMNS = {
    "scanner_model": "ManufacturersModelName",
    "scanner_serial_number": "DeviceSerialNumber",
    "software_version": "SoftwareVersions",
}
_DESCRIPTIVE_COLUMNS = [
    *SCAN_COLUMNS[:4],
    *("chronological_age_months", "corrected_age_months", "sex", "site", "group"),
    *_SIDECAR_COLUMNS,
]
_QC_COLUMNS = [
    *("run_count", "plane_count", "is_fast", "status", "flags", "rating", "left_out_because"),
    *QUALITY_COLUMNS,
    *("model", "method", "segmenter"),
]


def get_volume_column(region: str, suffix: str = "ml") -> str:
    """Return the column of `region` with `suffix`, ml or z. R needs it to start with a letter."""
    name = normalize_column_name(region).replace("3rd", "third").replace("4th", "fourth")
    return f"{name}_{suffix}"


_VOLUME_COLUMNS = {region: get_volume_column(region) for region in SESSION_REGIONS}
_RESERVED_COLUMNS = {
    *_DESCRIPTIVE_COLUMNS,
    *_QC_COLUMNS,
    *(get_volume_column(region, suffix) for region in SESSION_REGIONS for suffix in ("ml", "z")),
}


@dataclass(frozen=True)
class _Run:
    result: ScanResult
    covariates: Covariates
    volumes_ml: dict[str, float]  # only those that may be used
    exclusions: list[str]

    @property
    def sort_key(self) -> tuple[Any, ...]:
        """The best run has the smallest. docs/growth.md and the methods text state the rule."""
        result = self.result
        return (
            -len(self.volumes_ml),
            not result.has_images,
            self.covariates.is_fast,
            -len(result.fused_with),
            len(result.flags),
            -(result.quality.get("sharpness") or 0),
            result.source,
        )


def build_sessions_table(
    results: Sequence[ScanResult], covariates: Mapping[str, Covariates], groups: Groups
) -> pd.DataFrame:
    """Return a row for each session of `results`. A volume that summaries exclude is missing."""
    labeler = _choose_labeler(results)
    sessions = defaultdict(list)
    for result in results:
        if result.source and result.status != "skipped":
            scan_covariates = covariates.get(result.source, Covariates())
            run = _Run(result, scan_covariates, *_select_volumes(result, labeler))
            sessions[result.subject, result.session].append(run)
    rows, user_columns = [], dict[str, None]()
    for runs in sessions.values():
        best = min(runs, key=lambda run: run.sort_key)
        user_cells = {
            f"dataset_{name}" if name in _RESERVED_COLUMNS else name: cell
            for name, cell in best.covariates.select_user_columns().items()
            if (name, cell) != ("group", groups.get(best.result.source))
        }
        user_columns |= dict.fromkeys(user_cells)
        rows.append(_describe_run(best, groups) | {"run_count": len(runs)} | user_cells)
    volume_columns = list(_VOLUME_COLUMNS.values())
    table = pd.DataFrame(
        rows, columns=[*_DESCRIPTIVE_COLUMNS, *user_columns, *_QC_COLUMNS, *volume_columns]
    ).astype(dict.fromkeys(["age_months", *volume_columns], float))
    return table.sort_values(["participant_id", "age_months", "source"], ignore_index=True)


def find_sessions_with_volumes(sessions: pd.DataFrame) -> pd.Series:
    """Return the mask of the rows of `sessions`, the table of that name, that have any volume."""
    return sessions[list(_VOLUME_COLUMNS.values())].notna().any(axis=1)


def _get_labeler(result: ScanResult) -> tuple[str, str | None]:
    return get_model_id(result), result.methods[ENHANCED].segmenter if result.methods else None


def _choose_labeler(results: Sequence[ScanResult]) -> tuple[str, str | None] | None:
    """Return the commonest model and segmenter. Release 0.1.0 changed segmenter at 4 months."""
    counts = Counter(labeler for labeler in map(_get_labeler, results) if labeler[1])
    return min(counts, key=lambda each: (-counts[each], is_synthseg(each[1])), default=None)


def _select_volumes(
    result: ScanResult, labeler: tuple[str, str | None] | None
) -> tuple[dict[str, float], list[str]]:
    """Return the usable volumes of the enhanced image of `result`, and why others are not."""
    if not result.has_images:
        return {}, [result.status]
    reasons = list_exclusions(result, ENHANCED, "volumes")
    if (own_labeler := _get_labeler(result)) != labeler:
        reasons.append("another model or segmenter" if own_labeler[1] else "no labels")
    if reasons:
        return {}, reasons
    volumes = {
        region: mm3 / 1000
        for region, mm3 in result.methods[ENHANCED].volumes_mm3.items()
        if mm3 is not None
    }
    for total, parts in TISSUE_TOTALS.items():
        if volumes.keys() >= set(parts):
            volumes[total] = sum(volumes[part] for part in parts)
    excluded = find_region_exclusions(result, ENHANCED, "volumes")
    return (
        {region: volumes[region] for region in _VOLUME_COLUMNS.keys() & volumes - excluded.keys()},
        sorted({reason for each in excluded.values() for reason in each}),
    )


def _describe_run(run: _Run, groups: Groups) -> dict[str, Any]:
    result, covariates = run.result, run.covariates
    segmenter = _get_labeler(result)[1]
    return {
        **dict(zip(SCAN_COLUMNS, get_scan_cells(result, groups), strict=True)),
        "sex": covariates.sex,
        "site": covariates.site,
        **{name: find_field(covariates.sidecar, key) for name, key in _SIDECAR_COLUMNS.items()},
        "plane_count": 1 + len(result.fused_with) if result.has_images else None,
        "is_fast": covariates.is_fast,
        "status": result.status,
        "flags": ", ".join(result.flags),
        "rating": result.rating,
        "left_out_because": ", ".join(run.exclusions),
        **{name: result.quality.get(name) for name in QUALITY_COLUMNS},
        "method": segmenter and ENHANCED,
        "segmenter": segmenter,
        **{_VOLUME_COLUMNS[region]: volume for region, volume in run.volumes_ml.items()},
    }
