"""The group level: check every result against the dataset, then summarise the study."""

from pathlib import Path
from typing import NamedTuple

from gambas_app.bids.covariates import check_group_name
from gambas_app.bids.derivatives import update_bidsignore
from gambas_app.bids.ratings import Rating, bind_ratings, read_ratings
from gambas_app.config import Selection
from gambas_app.derivatives.group import GroupResults
from gambas_app.derivatives.hash_cache import HashCache
from gambas_app.evaluation.study import analyze_study
from gambas_app.files import hash_file, hash_values, lock_file, read_json, write_json
from gambas_app.reports.group import write_group_report
from gambas_app.reports.review import write_review_page


class GroupReport(NamedTuple):
    """The `page` that was written, and what became of the ratings."""

    page: Path
    rated_count: int
    lapsed_sources: list[str]


def read_group_inputs(
    collected: GroupResults, selection: Selection, output_directory: Path, group_by: str | None
) -> dict[str, Rating]:
    """Check `group_by` against `collected`, and return the ratings in `output_directory`."""
    if group_by:
        check_group_name(collected.covariates, group_by)
    sources = {result.source for result in collected.results}
    return read_ratings(output_directory, sources, not _describe_selection(selection))


def summarize_study(
    collected: GroupResults, selection: Selection, output_directory: Path, group_by: str | None
) -> GroupReport:
    """Write the report on `collected`, grouped by the column or sidecar field `group_by`.

    It goes at the top of `output_directory`, unless that would put a `selection` of the study in
    place of the whole study's tables. It then goes into a directory named after the selection.
    """
    ratings = read_group_inputs(collected, selection, output_directory, group_by)
    subset = _describe_selection(selection) if collected.is_subset else None
    marker_path = output_directory / "records" / "group.json"
    with lock_file(marker_path):
        directory = output_directory
        top_is_subset = marker_path.exists() and read_json(marker_path).get("subset")
        if subset and (output_directory / "group_status.tsv").exists() and not top_is_subset:
            filter_hash = selection.filter_file and hash_file(selection.filter_file)
            directory /= f"group_subset-{hash_values(subset, filter_hash)[:8]}"
        else:
            write_json(marker_path, {"subset": subset})
        HashCache(output_directory).save(collected.hashes)
        update_bidsignore(output_directory)
        fingerprints = collected.fingerprints
        ratings = bind_ratings(ratings, fingerprints, marker_path.with_name("ratings.json"))
        rated = {s: each for s, each in ratings.items() if each.rating and s in fingerprints}
        valid = {s: each.rating for s, each in rated.items() if each.fingerprint == fingerprints[s]}
        results = [r.model_copy(update={"rating": valid.get(r.source)}) for r in collected.results]
        analysis = analyze_study(results, collected.covariates, group_by or "site")
        link_prefix = "" if directory == output_directory else "../"
        lapsed = sorted(rated.keys() - valid.keys())
        write_review_page(
            directory, results, analysis.tables["status"], ratings, fingerprints, link_prefix
        )
        page = write_group_report(
            analysis, directory, subset=subset, lapsed_count=len(lapsed), link_prefix=link_prefix
        )
    return GroupReport(page, len(valid), lapsed)


def _describe_selection(selection: Selection) -> str:
    options = {
        "--participant-label": sorted({label.removeprefix("sub-") for label in selection.subjects}),
        "--session-label": sorted(selection.session_labels),
        "--bids-filter-file": [selection.filter_file.name] if selection.filter_file else [],
    }
    return " ".join(" ".join([option, *values]) for option, values in options.items() if values)
