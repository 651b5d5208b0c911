"""qc.html: the page on which a reviewer rates every scan, the worst first."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from gambas_app.bids.derivatives import DerivativePaths
from gambas_app.bids.ratings import RATINGS_FILENAME, Rating
from gambas_app.bids.results import ENHANCED, UNENHANCED, ScanResult
from gambas_app.evaluation.exclusions import list_automatic_exclusions
from gambas_app.evaluation.quality_checks import list_quality_checks
from gambas_app.reports.pages import format_number, write_page
from gambas_app.reports.slices import TISSUE_COLORS
from gambas_app.reports.stacks import list_stacks

REVIEW_FILENAME = "qc.html"


def write_review_page(
    directory: Path,
    results: Sequence[ScanResult],
    status_table: pd.DataFrame,
    ratings: Mapping[str, Rating],
    fingerprints: Mapping[str, str],
    link_prefix: str,
) -> None:
    """Write the page for the current `results`, whose rows are `status_table`, into `directory`.

    It links to their figures through `link_prefix`, so that it opens at once for any study.
    """
    rows = status_table.astype(object).fillna("").to_dict("records")
    scans = [
        _describe_scan(result, row) | {"fingerprint": fingerprints[result.source]}
        for result, row in zip(results, rows, strict=True)
        if result.has_images and not result.suspended_because
    ]
    scans.sort(key=lambda scan: scan.pop("severity"), reverse=True)
    write_page(
        directory / REVIEW_FILENAME,
        "qc.html",
        study={
            "scans": scans,
            "ratings": {source: asdict(rating) for source, rating in ratings.items()},
            "filename": RATINGS_FILENAME,
            "prefix": link_prefix,
        },
        colors=TISSUE_COLORS,
    )


def _describe_scan(result: ScanResult, row: Mapping[Any, Any]) -> dict[str, Any]:
    checks, exclusions = list_quality_checks(result), list_automatic_exclusions(result)
    outlying = [f"Unlike others of its age in: {row['outlying']}."] if row["outlying"] else []
    labels_name = f"labels-{ENHANCED}.jpg"
    return {
        "source": result.source,
        "subject": row["participant_id"],
        "age": result.age.describe() if result.age else "unknown",
        "group": row["group"] or "n/a",
        "flags": [*result.flags, *(["outlying"] if outlying else [])],
        "messages": [*result.messages, *outlying],
        "exclusions": exclusions,
        "checks": [
            (check.title, format_number(check.value), check.describe_threshold(), check.has_failed)
            for check in checks
        ],
        "directory": quote(DerivativePaths(Path(), result.source).record_directory.as_posix()),
        "figures": [
            f"image-{UNENHANCED}.jpg",
            f"image-{ENHANCED}.jpg",
            *([labels_name] if labels_name in result.figures else []),
        ],
        "stacks": [stack.name for stack in list_stacks(result.figures) if stack.kind == "acquired"],
        "severity": (
            bool(exclusions),
            bool(result.problems or outlying),
            bool(result.flags),
            max(check.severity for check in checks),
        ),
    }
