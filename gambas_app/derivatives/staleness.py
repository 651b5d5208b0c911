"""Compare a stored result with its inputs as they are now."""

from collections.abc import Mapping
from pathlib import Path

from gambas_app.bids.flags import PLANNING_FLAGS
from gambas_app.bids.plan import ScanInputs, get_scan_uri
from gambas_app.bids.results import HIGH_FIELD, ScanResult, find_result, get_result_path
from gambas_app.derivatives import migration
from gambas_app.derivatives.hash_cache import HashCache
from gambas_app.derivatives.jobs import (
    CORE_STEPS,
    ScanJob,
    find_recorded_comparisons,
    hash_image_file,
)
from gambas_app.derivatives.scan_records import get_image_step_name, open_scan_store
from gambas_app.derivatives.settings import StudySettings
from gambas_app.derivatives.store import (
    DerivativeStore,
    StepRecord,
    collect_derivatives,
    compute_cache_key,
    select_consistent_records,
)
from gambas_app.errors import DataError
from gambas_app.files import hash_values
from gambas_app.versions import StepKind, get_step_version

UNFINISHED_MESSAGE = "Its derivatives are being replaced, or a run was interrupted."
_SELECTION_FLAGS = {"not-axial", "pair-tie"}  # 0.1.0 raised none of the other planning flags


def hash_sidecars(inputs: ScanInputs) -> dict[str, str]:
    """Return a hash of the sidecar metadata of each indexed scan in `inputs`, by URI."""
    scans = filter(None, (*inputs.sources, inputs.pairing.reference))
    return {
        get_scan_uri(scan, inputs.scan.root): hash_values(scan.metadata)
        for scan in scans
        if scan.grid
    }


def find_metadata_change(result: ScanResult, summary: StepRecord, inputs: ScanInputs) -> str | None:
    """Return how the age, pairing or sidecars in `inputs` differ from `result` and its `summary`."""
    ages = (result.age.months if result.age else None, inputs.age_months)
    if ages[0] != ages[1]:
        old, new = ("unknown" if months is None else f"{months:.6g} months" for months in ages)
        return f"Its age has changed from {old} to {new}."
    reference = inputs.pairing.reference.name if inputs.pairing.reference else None
    if reference != result.partner:
        return f"Its reference scan has changed from {result.partner or 'none'} to {reference or 'none'}."
    if inputs.pairing.gap_days != result.gap_days:
        return "The time between it and its reference scan has changed."
    if (inputs.flags.keys() ^ result.flags.keys()) & _SELECTION_FLAGS:
        return "The other scans of its subject have changed."
    recorded = summary.values.get("sidecars", {})
    for uri, digest in hash_sidecars(inputs).items():
        if recorded.get(uri, digest) != digest:
            return f"The sidecar of {uri.split(':')[-1]} has changed."
    return None


def find_incomplete_derivative(
    store: DerivativeStore, records: Mapping[str, StepRecord]
) -> str | None:
    """Return why the result in `store` no longer describes `records` and their files."""
    summary = select_consistent_records(records).get(StepKind.SUMMARIZE)
    if summary is None:
        return UNFINISHED_MESSAGE
    for record in (summary, *(records[name] for name, key in summary.upstream.items() if key)):
        if path := store.find_damaged_file(record):
            return f"{path}: is missing or truncated."
    return None


def find_staleness(
    result: ScanResult,
    inputs: ScanInputs,
    output_directory: Path,
    settings: StudySettings,
    dataset_links: Mapping[str, Path],
    hash_cache: HashCache,
) -> str | None:
    """Return why `result` does not stand for `inputs`; None if it does.

    It reads no model or template, and compares no algorithm version, so that it serves any
    machine and any release's results.
    """
    store = open_scan_store(output_directory, result.source)
    records = store.read_records()
    if reason := find_incomplete_derivative(store, records):
        return reason
    summary = records[StepKind.SUMMARIZE]
    if reason := find_metadata_change(result, summary, inputs):
        return reason
    comparisons = find_recorded_comparisons(inputs.scan, records, dataset_links)
    paths = {method: image.path for method, image in comparisons.items()}
    if (reference := inputs.pairing.reference) and reference.grid:
        paths[HIGH_FIELD] = reference.path
    try:
        record = records[StepKind.PREPROCESS]
        hashes = [hash_cache.hash_file(scan.path) for scan in inputs.sources]
        if list(record.inputs.values()) != hashes and not migration.matches_preprocess_key(
            record, hashes, settings
        ):
            return "The scan, or the planes to fuse with it, have changed."
        for method, path in paths.items():
            if path and summary.upstream.get(name := get_image_step_name(method)):
                key = compute_cache_key(
                    hash_image_file(path, hash_cache.hash_file(path)), records[name].upstream
                )
                if key != records[name].fingerprint:
                    return f"{path}: has changed."
    except DataError as error:
        return str(error)
    return None


def is_summary_current(job: ScanJob) -> bool:
    """Return whether result.json describes the steps and inputs of `job`."""
    records = job.store.read_records()
    result = find_result(get_result_path(job.paths.output_directory, job.paths.source))
    if not (result and result.has_images) or find_incomplete_derivative(job.store, records):
        return False
    summary = records[StepKind.SUMMARIZE]
    return (
        summary.version == get_step_version(StepKind.SUMMARIZE)
        and all(summary.upstream.get(name) == step.key for name, step in job.steps.items())
        and set(job.options.filtered) <= set(summary.values.get("filtered", job.options.filtered))
        and not find_metadata_change(result, summary, job.inputs)
        and (result.age, result.site) == (job.inputs.scan.table_metadata.age, job.inputs.scan.site)
        and not (job.inputs.flags.keys() ^ result.flags.keys()) & PLANNING_FLAGS
        and result.seen_in_training == job.seen_in_training
        and set(result.problems) == set(job.errors.values())
    )


def find_blocking_error(job: ScanJob) -> str | None:
    """Return why `job` cannot go on without losing a derivative, or make an enhanced image."""
    records = select_consistent_records(job.store.read_records())
    for name, error in job.errors.items():
        if name in (*CORE_STEPS, StepKind.SUMMARIZE) or name in records:
            return error
    preprocess_key = {StepKind.PREPROCESS: job.steps[StepKind.PREPROCESS].key}
    for method, image in job.external_images.items():
        step = job.steps.get(get_image_step_name(method))
        if not step or image.path:
            continue
        if step.upstream != preprocess_key or not collect_derivatives(job.store, [step]):
            option = "--high-field-dir" if method == HIGH_FIELD else f"--compare {method}=DIR"
            return (
                f"{image.directory}: lacks the {method} image of {job.inputs.scan.path.name}, which "
                f"must be registered again. Give {option} or, to drop that image, delete "
                f"{job.store.get_record_path(step.name)}."
            )
    return None
