"""`gambas-bids BIDS OUT participant`."""

import os
from argparse import Namespace
from pathlib import Path

from gambas_app.bids.plan import ScanInputs
from gambas_app.bids.results import ScanResult
from gambas_app.cli.options import build_config
from gambas_app.cli.progress import ProgressBar, console, format_duration
from gambas_app.cli.statuses import format_status_counts
from gambas_app.derivatives.jobs import ScanJob
from gambas_app.derivatives.scan_records import check_same_source
from gambas_app.derivatives.settings import Methods, StudySettings
from gambas_app.enhancement.models import STARTER_ADVICE
from gambas_app.errors import DataError, WriteError
from gambas_app.workflows.costs import estimate_core_seconds
from gambas_app.workflows.participant import ParticipantRun

_STARTUP_SECONDS = 10
_MAX_CORES_PER_SCAN = 3
_UNSUCCESSFUL_STATUSES = ("failed", "incomplete", "stale")


def run_level(arguments: Namespace) -> int:
    """Process the scans that `arguments` select, and return the exit status."""
    config = build_config(arguments)
    _check_creatable(config.output_directory)
    run = ParticipantRun(config, dry_run=arguments.dry_run)
    _print_methods(run.methods.settings)
    total_cost = sum(
        estimate_core_seconds(job, name) for job, names in run.pending for name in names
    )
    core_count = min(run.config.resources.core_count, _MAX_CORES_PER_SCAN * len(run.pending))
    expected_seconds = _STARTUP_SECONDS + total_cost / core_count if run.pending else 0
    if arguments.dry_run:
        for inputs in run.plan.inputs:
            check_same_source(run.output_directory, inputs.scan)
        return DataError.exit_code if _print_plan(run, expected_seconds) else 0

    estimate = f": about {format_duration(expected_seconds)}" if run.pending else ""
    console.print(f"{len(run.pending)} of {len(run.plan.inputs)} scans need work{estimate}.")
    finished_cost = 0.0
    with ProgressBar("Processing", expected_seconds) as bar:

        def report_step(job: ScanJob, step_name: str) -> None:
            nonlocal finished_cost
            finished_cost += estimate_core_seconds(job, step_name)
            bar.update(
                min(finished_cost, total_cost),
                total_cost,
                f"{job.paths.stem}: {step_name} finished",
            )

        results = run.run_jobs(report_step)
    _print_results(run, results)
    return DataError.exit_code if any(r.status in _UNSUCCESSFUL_STATUSES for r in results) else 0


def _print_methods(settings: StudySettings) -> None:
    segmenter = (
        "unet, and SynthSeg as well over 3 months"
        if settings.segmenter == "auto"
        else settings.segmenter
    )
    console.print(
        f"Model: {settings.model}. Templates: {settings.template}. Segmenter: {segmenter}. Planes: {settings.planes}."
    )
    if settings.model == "starter":
        console.print(STARTER_ADVICE)


def _print_results(run: ParticipantRun, results: list[ScanResult]) -> None:
    for result in results:
        for message in result.messages if result.status != "skipped" else ():
            console.print(f"{result.status}: {result.source}: {message}")
    subjects = sorted({result.subject for result in results})
    page = run.output_directory / f"sub-{subjects[0] if len(subjects) == 1 else '*'}.html"
    console.print(f"{format_status_counts(results)}. Reports: {page}")
    if unfinished := {job.paths.source for job in run.jobs} - {result.source for result in results}:
        raise DataError(f"{min(unfinished)}: has no result yet. Run the same command again.")


def _print_plan(run: ParticipantRun, expected_seconds: float) -> bool:
    """Print what `run` would do, and return whether it would leave a scan unsuccessful."""
    pending = {job.paths.source for job, _ in run.pending}
    jobs = {job.paths.source: job for job in run.jobs}
    has_failure = False
    for inputs in run.plan.inputs:
        name = inputs.scan.name
        if error := run.blocking_errors.get(name):
            print(f"fail: {name}: {error}")
            has_failure = True
        elif name in jobs:
            errors = [f"incomplete: {error}" for error in _list_step_errors(jobs[name])]
            print(f"{'process' if name in pending else 'up to date'}: {name}")
            for line in (*_describe_inputs(inputs, run.methods), *errors):
                print(f"    {line}")
            has_failure |= bool(errors)
    for scan in run.plan.excluded:
        error = run.blocking_errors.get(scan.name) or (None if scan.skip_reason else scan.error)
        print(f"{'fail' if error else 'skip'}: {scan.name}: {error or scan.skip_reason}")
        has_failure |= bool(error)
    _print_unused_scans(run)
    paired_count = sum(inputs.pairing.reference is not None for inputs in run.plan.inputs)
    print(
        f"{len(run.plan.inputs)} scans ({paired_count} with a reference scan), {len(run.plan.excluded)} excluded. "
        f"Expected time: about {format_duration(expected_seconds)} on {run.config.resources.core_count} CPU cores."
    )
    return has_failure


def _check_creatable(directory: Path) -> None:
    """Raise `WriteError`, without writing, if `directory` cannot be created or written."""
    existing = next(path for path in (directory, *directory.resolve().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise WriteError(
            f"{directory}: cannot be written, because {existing} is not a writable directory. Give another output directory."
        )


def _list_step_errors(job: ScanJob) -> list[str]:
    """Return the errors of optional steps that are known before `job` runs."""
    errors, reference = list(job.errors.values()), job.inputs.pairing.reference
    if reference and reference.error and reference.grid is None:
        errors.append(reference.error)
    return errors


def _print_unused_scans(run: ParticipantRun) -> None:
    """Print each T2w that is neither a source, nor a reference, nor excluded."""
    listed = set(run.plan.excluded)
    for inputs in run.plan.inputs:
        listed |= {*inputs.sources, *filter(None, [inputs.pairing.reference])}
    for scan in run.plan.scans:
        is_selected = run.config.selection.includes_session(scan.session)
        if scan.contrast == "T2w" and is_selected and scan not in listed:
            reason = f"It is {scan.field_class} field, and no scan's reference."
            print(f"unused: {scan.name}: {scan.skip_reason or scan.error or reason}")


def _describe_inputs(inputs: ScanInputs, methods: Methods) -> list[str]:
    age, pairing = inputs.scan.table_metadata.age, inputs.pairing
    lines = [f"fused with: {scan.name}" for scan in inputs.sources[1:]]
    if age:
        lines.append(f"age: {age.describe()}")
    lines.append(
        f"template: {methods.templates.select_for_age(age.months).name if age else 'by head size'}"
    )
    if pairing.reference:
        gap = "gap unknown" if pairing.gap_days is None else f"{pairing.gap_days:.0f} days apart"
        usage = "; a T1w, so label scores only" if pairing.reference.contrast == "T1w" else ""
        lines.append(f"reference: {pairing.reference.name} ({gap}{usage})")
    else:
        note = None if pairing.flag_code else pairing.note
        lines.append(f"reference: none. {note or ''}".strip())
    flags = methods.model.check_age_range(age.months) if age else {"no-age": "No age is known."}
    return lines + [f"flag: {message}" for message in (flags | inputs.flags).values()]
