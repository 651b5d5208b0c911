"""One page for each subject, self-contained but for the study's growth curves."""

import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gambas_app.anatomy.structures import STRUCTURES, TISSUE_GROUPS, TOTAL_INTRACRANIAL
from gambas_app.bids.results import ScanResult, find_result, list_result_files
from gambas_app.evaluation.exclusions import find_region_exclusions, list_exclusions
from gambas_app.evaluation.image_metrics import METRICS
from gambas_app.evaluation.quality_checks import describe_pair_check, list_quality_checks
from gambas_app.files import lock_file, update_text
from gambas_app.reports import stacks
from gambas_app.reports.methods import describe_methods
from gambas_app.reports.pages import CHART_DATA_FILENAME, encode_data_uri, render_page
from gambas_app.reports.slices import ERROR_RANGE, MISMATCH_RANGE, TISSUE_COLORS

_STATUSES_BY_SEVERITY = ("failed", "stale", "incomplete", "flagged", "done", "skipped")


class _ScanSection(NamedTuple):
    result: ScanResult
    figures: dict[str, str]  # data URIs, by file name


def write_participant_page(output_directory: Path, subject: str) -> None:
    """Bring the page of `subject` up to date with its results in `output_directory`."""
    with lock_file(output_directory / f"sub-{subject}" / "records" / "page"):
        scans = []
        for path in list_result_files(output_directory, subject):
            # A missing file is being replaced by another job, which then writes the page again.
            with suppress(OSError):
                if result := find_result(path):
                    names = [] if result.status == "skipped" else result.figures
                    figures = {
                        name: encode_data_uri(
                            path.with_name(name).read_bytes(),
                            "png" if name.endswith(".png") else "jpeg",
                        )
                        for name in names
                    }
                    scans.append(_ScanSection(result, figures))
        scans.sort(key=lambda scan: scan.result.age.months if scan.result.age else math.inf)
        statuses = (result.status for result, _ in scans)
        page = render_page(
            "participant.html",
            subject=subject,
            scans=scans,
            verdict=min(statuses, key=_STATUSES_BY_SEVERITY.index, default="skipped"),
            list_exclusions=list_exclusions,
            find_region_exclusions=find_region_exclusions,
            list_quality_checks=list_quality_checks,
            describe_pair_check=describe_pair_check,
            describe_methods=describe_methods,
            list_stacks=stacks.list_stacks,
            stack_column_count=stacks.COLUMN_COUNT,
            chart_data_filename=CHART_DATA_FILENAME,
            metrics=METRICS,
            tissues=[TOTAL_INTRACRANIAL, *TISSUE_GROUPS],
            structures=list(STRUCTURES.values()),
            colors=TISSUE_COLORS,
            error_range=ERROR_RANGE,
            mismatch_range=MISMATCH_RANGE,
        )
        update_text(output_directory / f"sub-{subject}.html", page)
