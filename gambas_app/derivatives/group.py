"""Collect the results that `group` summarises, each checked against the dataset as it is now."""

import math
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from multiprocessing import get_context
from pathlib import Path

from gambas_app.bids.covariates import Covariates
from gambas_app.bids.derivatives import check_source_dataset, read_dataset_links
from gambas_app.bids.plan import FILTERED_MESSAGE, Planner
from gambas_app.bids.results import ScanResult, list_result_files
from gambas_app.bids.tables import make_id
from gambas_app.config import Selection
from gambas_app.derivatives.hash_cache import HashCache
from gambas_app.derivatives.scan_records import check_same_source, open_scan_store
from gambas_app.derivatives.settings import StudySettings, read_settings
from gambas_app.derivatives.staleness import find_staleness
from gambas_app.derivatives.subjects import REMOVED_MESSAGE, SubjectState, read_subject_state
from gambas_app.errors import NothingToDoError, UsageError
from gambas_app.processes import exit_with_parent
from gambas_app.versions import StepKind

_MIN_SUBJECTS_PER_WORKER = 100  # which take about as long as its imports
_RERUN = "Run `participant` again."


@dataclass
class GroupResults:
    """A result for every selected scan, with the status that it has now."""

    results: list[ScanResult] = field(default_factory=list)
    is_subset: bool = False  # the selection omits a result that has images
    covariates: dict[str, Covariates] = field(default_factory=dict)  # by source
    fingerprints: dict[str, str] = field(default_factory=dict)  # of each source's acquired images
    hashes: dict[str, str] = field(default_factory=dict)  # for `HashCache.save`


def collect_results(
    selection: Selection, output_directory: Path, core_count: int = 1
) -> GroupResults:
    """Check the results in `output_directory` against `selection`, and add the missing scans.

    For a large study, up to `core_count` processes read and hash the subjects' inputs.
    """
    stored_subjects = {path.parents[2].name[4:] for path in list_result_files(output_directory)}
    requested = {label.removeprefix("sub-") for label in selection.subjects}
    settings = read_settings(output_directory)
    if not settings or not stored_subjects or (requested and not requested & stored_subjects):
        scope = f" for sub-{min(requested)}" if requested else ""
        raise NothingToDoError(
            f"{output_directory}: holds no results{scope}. Run `participant` into it first."
        )
    planner = Planner(selection)
    check_source_dataset(selection.root, output_directory)
    subjects = planner.subjects if requested else sorted({*planner.subjects, *stored_subjects})
    check_batch = partial(_check_subjects, selection, output_directory, settings)
    if (worker_count := min(core_count, len(subjects) // _MIN_SUBJECTS_PER_WORKER)) > 1:
        with ProcessPoolExecutor(worker_count, get_context("spawn"), exit_with_parent) as pool:
            batches = batched(subjects, math.ceil(len(subjects) / worker_count), strict=False)
            parts = list(pool.map(check_batch, batches))
    else:
        parts = [check_batch(subjects)]
    planner.check_session_labels({session for _, sessions in parts for session in sessions})

    collected = GroupResults(is_subset=bool(stored_subjects - set(subjects)))
    for part, _ in parts:
        collected.results += part.results
        collected.is_subset |= part.is_subset
        collected.covariates |= part.covariates
        collected.fingerprints |= part.fingerprints
        collected.hashes |= part.hashes
    with_images = [result for result in collected.results if result.has_images]
    if with_images and all(result.suspended_because == REMOVED_MESSAGE for result in with_images):
        raise UsageError(
            f"{selection.root}: has none of the scans whose results are in {output_directory}. "
            "Give the dataset that `participant` was run on."
        )
    if not collected.results:
        raise NothingToDoError(f"{selection.filter_file}: excludes every scan. Check its entities.")
    return collected


def _check_subjects(
    selection: Selection, output_directory: Path, settings: StudySettings, subjects: Sequence[str]
) -> tuple[GroupResults, set[str | None]]:
    """Return the results of `subjects` that `selection` includes, and all their sessions."""
    planner = Planner(selection, all_planes=settings.planes == "all", defer_errors=True)
    hash_cache, links = HashCache(output_directory), read_dataset_links(output_directory)
    checker = _ResultChecker(planner, output_directory, settings, links, hash_cache)
    collected, sessions = GroupResults(hashes=hash_cache.used), set()
    for subject in subjects:
        state, results = checker.check_subject(subject)
        scans = {scan.name: scan for scan in state.plan.scans if scan.root == selection.root}
        sessions |= {scan.session for scan in scans.values()}
        for result in results:
            source = result.source
            if not selection.includes_session(result.session) or state.is_filtered(source):
                collected.is_subset |= result.has_images
                continue
            collected.results.append(result)
            if source in scans:
                collected.covariates[source] = Covariates.from_scan(scans[source])
            if result.has_images:
                collected.fingerprints[source] = _read_fingerprint(output_directory, source)
    return collected, sessions


def _read_fingerprint(output_directory: Path, source: str) -> str:
    record = open_scan_store(output_directory, source).read_record(StepKind.PREPROCESS)
    # Release 0.1.0 recorded only a key, which covers the images too.
    return make_id(record and (list(record.inputs.values()) or record.fingerprint))[:12]


@dataclass(frozen=True)
class _ResultChecker:
    planner: Planner
    output_directory: Path
    settings: StudySettings
    dataset_links: dict[str, Path]
    hash_cache: HashCache

    def check_subject(self, subject: str) -> tuple[SubjectState, list[ScanResult]]:
        """Return the state of `subject`, and the current result of each of its scans."""
        state = read_subject_state(self.planner, subject, self.output_directory)
        return state, self._check_results(state)

    def _check_results(self, state: SubjectState) -> list[ScanResult]:
        """Return the current result of every scan that is in `state.plan` or has a stored one."""
        results = {
            source: self._check_result(state, result)
            if result.has_images
            else _mark_removed(result)
            for source, result in state.results.items()
        }
        unprocessed = self._list_unprocessed(state)
        results |= {
            r.source: r
            for r in unprocessed
            if not (r.source in results and results[r.source].has_images)
        }
        for inputs in state.plan.inputs:
            check_same_source(self.output_directory, inputs.scan)
        present = {scan.name for scan in state.plan.scans} - {r.source for r in unprocessed}
        results = {name: r for name, r in results.items() if r.has_images or name not in present}
        if not results:
            problems = ["It has no low-field T2w scan."]
            return [
                ScanResult(
                    source="",
                    subject=state.subject,
                    session=None,
                    status="missing",
                    problems=problems,
                )
            ]
        return [results[source] for source in sorted(results)]

    def _list_unprocessed(self, state: SubjectState) -> list[ScanResult]:
        """Return the result that each planned scan has if it has no images."""
        results = [
            ScanResult.from_scan(scan, "skipped", scan.skip_reason)
            if scan.skip_reason
            else ScanResult.from_scan(
                scan, "failed" if scan.name in state.results else "missing", scan.error or ""
            )
            for scan in state.select_excluded()
        ]
        for inputs in state.select_processable():
            scan, stored = inputs.scan, state.results.get(inputs.scan.name)
            if self.planner.get_uri(scan) in state.recorded_options.filtered:
                results.append(ScanResult.from_scan(scan, "skipped", FILTERED_MESSAGE))
            elif stored and stored.status == "failed":
                results.append(stored)
            else:
                results.append(ScanResult.from_scan(scan, "missing", f"It has no result. {_RERUN}"))
        return results

    def _check_result(self, state: SubjectState, result: ScanResult) -> ScanResult:
        # A result stands for the scans that its own run's filter file admitted.
        summary = open_scan_store(self.output_directory, result.source).read_record(
            StepKind.SUMMARIZE
        )
        filtered = (
            tuple(summary.values.get("filtered", state.recorded_options.filtered))
            if summary
            else ()
        )
        if result.status == "skipped":  # a later run, with its own filter, superseded it
            filtered = ()
        if filtered != state.plan.options.filtered:
            state = read_subject_state(self.planner, state.subject, self.output_directory, filtered)
        if conflict := state.find_conflict(result):
            return result.with_suspension(*conflict)
        inputs = state.find_inputs(result.source)
        assert inputs is not None
        reason = find_staleness(
            result,
            inputs,
            self.output_directory,
            self.settings,
            self.dataset_links,
            self.hash_cache,
        )
        if reason:
            return result.with_suspension("stale", f"{reason} {_RERUN}")
        return result.without_suspension()


def _mark_removed(result: ScanResult) -> ScanResult:
    return result.model_copy(update={"status": "skipped", "problems": [REMOVED_MESSAGE]})
