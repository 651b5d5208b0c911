"""The participant level: plan each scan, and run the steps that have no current derivatives."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gambas_app.bids.derivatives import (
    check_output_directory,
    check_source_dataset,
    describe_dataset,
)
from gambas_app.bids.plan import Planner
from gambas_app.bids.results import (
    ENHANCED,
    HIGH_FIELD,
    UNENHANCED,
    ScanResult,
    Status,
    find_result,
    get_result_path,
)
from gambas_app.config import RunConfig
from gambas_app.derivatives.jobs import JobBuilder, ScanJob
from gambas_app.derivatives.scan_records import (
    check_same_source,
    discard_placeholder,
    record_suspension,
    record_unprocessed,
)
from gambas_app.derivatives.settings import record_settings, resolve_methods
from gambas_app.derivatives.staleness import find_blocking_error, is_summary_current
from gambas_app.derivatives.subjects import SubjectState, read_subject_state, record_subject_options
from gambas_app.errors import NothingToDoError, UsageError
from gambas_app.files import write_text
from gambas_app.interfaces.base import NodeFailure
from gambas_app.reports.participant import write_participant_page
from gambas_app.versions import StepKind
from gambas_app.workflows.costs import get_enhance_memory_gb, get_segment_memory_gb
from gambas_app.workflows.preflight import check_models
from gambas_app.workflows.runner import NodeId, WorkflowRunner, open_runner
from gambas_app.workflows.scan import RESULT_NODE, ComputeOptions, init_scan_wf

_MIN_SCANS_PER_GRAPH = 32  # Nipype's scheduler slows with the square of a graph's size

StepCallback = Callable[[ScanJob, str], None]  # receives the name of a step that has finished


class PendingJob(NamedTuple):
    """A `job` with the names of the steps that it still needs."""

    job: ScanJob
    step_names: list[str]


class ParticipantRun:
    """Plan the run that `config` describes. Only `run_jobs` writes to its output directory.

    With `dry_run`, inputs are hashed only if there are records to compare them with.
    """

    def __init__(self, config: RunConfig, *, dry_run: bool = False) -> None:
        self.config, self.output_directory = config, config.output_directory
        check_output_directory(config.selection.root, self.output_directory)
        self.methods = resolve_methods(config)
        self._check_comparison_names()
        planner = Planner(config.selection, all_planes=self.methods.settings.planes == "all")
        check_source_dataset(config.selection.root, self.output_directory)
        self.states = [
            read_subject_state(planner, each, self.output_directory) for each in planner.subjects
        ]
        self.plan = planner.merge_plans([state.plan for state in self.states])
        if not self.plan.inputs and not any(scan.error for scan in self.plan.excluded):
            reasons = "".join(
                f" {scan.name}: {scan.skip_reason}" for scan in self.plan.excluded[:3]
            )
            if self.plan.high_field and not reasons:
                reasons = " If one is taken for high field, name it under low_field in --bids-filter-file."
            raise NothingToDoError(
                f"{config.selection.root}: has no usable low-field T2w scan.{reasons}"
            )
        builder = JobBuilder(
            config, self.methods, hash_inputs=not dry_run or self.output_directory.exists()
        )
        self.jobs = [job for state in self.states for job in builder.make_jobs(state)]
        self.blocking_errors = {  # by scan name
            source: conflict[1]
            for state in self.states
            for source, result in state.results.items()
            if result.has_images
            and (conflict := state.find_conflict(result))
            and conflict[0] == "stale"
        }
        self.pending: list[PendingJob] = []
        for job in self.jobs:
            if error := find_blocking_error(job):
                self.blocking_errors[job.paths.source] = error
            elif (steps := job.find_pending_steps()) or not is_summary_current(job):
                self.pending.append(
                    PendingJob(job, [*(step.name for step in steps), StepKind.SUMMARIZE])
                )

    def run_jobs(self, on_step: StepCallback) -> list[ScanResult]:
        """Run the pending jobs, calling `on_step`, and return the result of every selected scan."""
        if self.pending:
            with open_runner(self.config.resources, self.output_directory) as runner:
                compute = self._choose_compute_options(runner)
                self._record_plan()
                jobs = [each.job for each in self.pending]
                batch_size = max(_MIN_SCANS_PER_GRAPH, 4 * self.config.resources.core_count)
                while jobs:
                    batch, jobs = jobs[:batch_size], jobs[batch_size:]
                    jobs = [*self._run_batch(runner, batch, compute, on_step), *jobs]
        else:
            self._record_plan()
        scans = [*(inputs.scan for inputs in self.plan.inputs), *self.plan.excluded]
        for subject in {scan.subject for scan in scans}:
            write_participant_page(self.output_directory, subject)
        paths = (get_result_path(self.output_directory, scan.name) for scan in scans)
        return list(filter(None, map(find_result, paths)))

    def _check_comparison_names(self) -> None:
        reserved = {
            UNENHANCED,
            ENHANCED,
            HIGH_FIELD,
            "preproc",
            "raw",
            self.methods.model.info.name.lower(),
        }
        for name in self.config.comparisons:
            if name.lower() in reserved:
                raise UsageError(
                    f"--compare {name}: gambas-bids uses that name itself. Choose another."
                )

    def _choose_compute_options(self, runner: WorkflowRunner) -> ComputeOptions:
        resources, methods = self.config.resources, self.methods
        devices = runner.call_in_worker(
            check_models, methods, self.config.device, resources.is_local
        )
        segmenters = {each.choice for job, _ in self.pending for each in job.segmenters.values()}
        memory_gb = max(
            [get_enhance_memory_gb(methods.model.info), *map(get_segment_memory_gb, segmenters)]
        )
        thread_count = resources.get_thread_count(len(self.pending), memory_gb)
        lock_directory = runner.directory if resources.is_local else None  # else a GPU for each job
        return ComputeOptions(self.config.engine, devices, lock_directory, thread_count)

    def _record_plan(self) -> None:
        """Store the run's methods and options, and the status of each scan that needs no step."""
        selection, directory = self.config.selection, self.output_directory
        for inputs in self.plan.inputs:
            check_same_source(directory, inputs.scan)
        record_settings(self.methods.settings, directory)
        links = {HIGH_FIELD: selection.high_field_root} if selection.high_field_root else {}
        describe_dataset(directory, selection.root, self.config.comparisons | links)
        for state in self.states:
            self._record_subject(state)
        pending = {each.job.paths.source for each in self.pending}
        for job in self.jobs:
            if error := self.blocking_errors.get(job.paths.source):
                record_unprocessed(directory, job.inputs.scan, "failed", error)
            elif job.paths.source not in pending:
                record_suspension(directory, job.paths.source, None)
            for source in job.inputs.sources[1:]:
                discard_placeholder(directory, source.name)

    def _record_subject(self, state: SubjectState) -> None:
        if state.plan.inputs or state.plan.excluded:
            record_subject_options(state, self.output_directory)
        for source in state.list_obsolete_placeholders():
            discard_placeholder(self.output_directory, source)
        for scan in state.select_excluded():
            if self.config.selection.includes_session(scan.session):
                status: Status = "skipped" if scan.skip_reason else "failed"
                record_unprocessed(
                    self.output_directory, scan, status, scan.skip_reason or scan.error or ""
                )
        for source, result in state.results.items():
            is_selected = self.config.selection.includes_session(
                result.session
            ) and not state.is_filtered(source)
            if result.has_images and is_selected and (conflict := state.find_conflict(result)):
                record_suspension(self.output_directory, source, conflict)

    def _run_batch(
        self,
        runner: WorkflowRunner,
        jobs: list[ScanJob],
        compute: ComputeOptions,
        on_step: StepCallback,
    ) -> list[ScanJob]:
        """Run `jobs`, and return those to finish without the optional steps that have failed."""
        scans = [init_scan_wf(job, compute, f"scan_{index:04}") for index, job in enumerate(jobs)]

        def report_node(node: NodeId) -> None:
            if node.name.endswith("_wf") or node.name == RESULT_NODE:
                on_step(jobs[node.workflow_index], scans[node.workflow_index].step_names[node.name])

        errors: dict[int, dict[str, str]] = {}
        failures = runner.run_workflows([scan.workflow for scan in scans], report_node)
        for (index, node_name), failure in sorted(failures.items(), key=lambda item: item[0]):
            step_name = scans[index].step_names[node_name]
            errors.setdefault(index, {})[step_name] = _describe_failure(
                jobs[index], step_name, failure
            )
        retries = []
        for job in (jobs[index].with_errors(each) for index, each in errors.items()):
            if error := find_blocking_error(job):
                record_unprocessed(self.output_directory, job.inputs.scan, "failed", error)
            else:
                retries.append(job)
        return retries


def _describe_failure(job: ScanJob, step_name: str, failure: NodeFailure) -> str:
    """Return a message that names the scan. A traceback goes into a log beside its records."""
    path = job.inputs.scan.path
    if failure.traceback:
        log_path = job.store.record_directory / f"{step_name}.log"
        write_text(log_path, failure.traceback)
        return (
            f"{path}: the step {step_name} raised an unexpected {failure.message}. "
            f"Check that the scan shows a head; if it does, please report {log_path}."
        )
    if Path(failure.message.partition(": ")[0]).is_absolute():
        return failure.message
    return f"{path} (step {step_name}): {failure.message}"
