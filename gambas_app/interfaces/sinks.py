"""Sinks: the only nodes that write into the output directory."""

import gzip
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nipype.interfaces.base import DynamicTraitedSpec, File, TraitedSpec
from nipype.interfaces.io import add_traits

from gambas_app.bids.derivatives import get_sidecar_path
from gambas_app.bids.plan import SubjectOptions
from gambas_app.bids.results import HIGH_FIELD, find_result, get_result_path, write_result
from gambas_app.derivatives.jobs import ScanJob
from gambas_app.derivatives.outputs import OutputFile, describe_outputs, make_stored_metadata
from gambas_app.derivatives.scan_records import get_image_step_name
from gambas_app.derivatives.staleness import UNFINISHED_MESSAGE, hash_sidecars
from gambas_app.derivatives.store import (
    DerivativeStore,
    Step,
    StepMetadata,
    StepOutput,
    StepRecord,
    collect_derivatives,
    compute_cache_key,
    select_consistent_records,
)
from gambas_app.derivatives.subjects import read_subject_options
from gambas_app.errors import DataError
from gambas_app.files import format_json
from gambas_app.interfaces.base import BaseStepInterface, read_metadata
from gambas_app.versions import StepKind


def get_sink_field(step: Step, output_field: str) -> str:
    """Return the input of a `DerivativesSink` that takes `output_field` of `step`."""
    return f"{step.kind.name.lower()}_{output_field}"


class _SinkOutputSpec(TraitedSpec):
    record_file = File(desc="the record of the last step")


class DerivativesSink(BaseStepInterface):
    """Commit the outputs of `steps` to `store`, all together.

    `destinations` are the paths of the outputs, by field. The inputs are named by
    `get_sink_field`, and any `record_*` input only delays the sink until another has finished.
    """

    input_spec = DynamicTraitedSpec
    output_spec = _SinkOutputSpec
    _always_run = True

    def __init__(
        self,
        store: DerivativeStore,
        steps: Sequence[Step],
        destinations: Mapping[str, Path] | None = None,
    ) -> None:
        super().__init__()
        self.store, self.steps, self.destinations = store, steps, destinations or {}

    def add_input(self, name: str) -> str:
        """Add the input `name`, and return it."""
        add_traits(self.inputs, [name])
        return name

    def run_step(self) -> None:
        outputs = self.collect_outputs()
        with self.store.lock_directory():
            keys = {step.name: step.key for step in self.steps}
            for step in self.steps:
                self.store.check_inputs(step, keys)
            current = collect_derivatives(self.store, self.steps)  # another job may have been first
            self.commit_outputs([output for output in outputs if output.step.name not in current])
        self._results["record_file"] = str(self.store.get_record_path(self.steps[-1].name))

    def collect_outputs(self) -> list[StepOutput]:
        """Read each step's files from the work directory."""
        files = {field: OutputFile(path) for field, path in self.destinations.items()}
        return [
            StepOutput(step, self.read_metadata(step), self.read_files(step, files))
            for step in self.steps
        ]

    def commit_outputs(self, outputs: list[StepOutput]) -> None:
        """Store `outputs`. The lock is held."""
        self.store.commit_outputs(outputs)

    def read_metadata(self, step: Step) -> StepMetadata:
        """Return the metadata that `step` wrote."""
        return read_metadata(self.get_input(get_sink_field(step, "metadata_file")))

    def read_files(self, step: Step, files: Mapping[str, OutputFile]) -> dict[Path, bytes]:
        """Return the content of each of the `files` that `step` wrote, and of its sidecar."""
        contents = {}
        for field, (path, sidecar) in files.items():
            if source := self.get_input(get_sink_field(step, field)):
                content = Path(source).read_bytes()
                contents[path] = (
                    gzip.compress(content, 1, mtime=0) if path.suffix == ".gz" else content
                )
                if sidecar:
                    contents[get_sidecar_path(path)] = format_json(sidecar).encode()
        return contents


class ScanSink(DerivativesSink):
    """Commit `steps` of `job` as BIDS derivatives, with their sidecars."""

    def __init__(self, job: ScanJob, steps: Sequence[Step]) -> None:
        super().__init__(job.store, steps)
        self.job = job

    def collect_outputs(self) -> list[StepOutput]:
        metadata = {step.name: self.read_metadata(step) for step in self.steps}
        values = {
            name: each.values for name, each in (self.store.read_records() | metadata).items()
        }
        outputs = []
        for step in self.steps:
            files = describe_outputs(self.job, step, values)
            stored = make_stored_metadata(self.job, step, metadata[step.name], files)
            outputs.append(StepOutput(step, stored, self.read_files(step, files)))
        return outputs

    def commit_outputs(self, outputs: list[StepOutput]) -> None:
        directory, records = self.store.output_directory, self.store.read_records()
        result = find_result(get_result_path(directory, self.job.paths.source))
        for step, metadata, _ in outputs:
            error = metadata.flags.get("plane-unreadable")
            if (
                error
                and step.name in records
                and "plane-unreadable" not in records[step.name].flags
            ):
                raise DataError(
                    f"{error} The previous result is kept; to replace it, remove that file."
                )
        replaces_result = any(
            step.name in records and records[step.name].fingerprint != step.key
            for step, *_ in outputs
        )
        if result and result.has_images and replaces_result:
            write_result(result.with_suspension("stale", UNFINISHED_MESSAGE), directory)
        super().commit_outputs(outputs)


class ResultSink(DerivativesSink):
    """Write result.json, the figures and the subject's page from the stored derivatives of `job`."""

    def __init__(self, job: ScanJob) -> None:
        super().__init__(job.store, [])
        self.job = job

    def run_step(self) -> None:
        from gambas_app.reports.participant import write_participant_page

        with self.store.lock_directory():
            if not self._is_superseded():
                self._commit_result(self._select_records())
        write_participant_page(self.store.output_directory, self.job.inputs.scan.subject)
        self._results["record_file"] = str(self.store.get_record_path(StepKind.SUMMARIZE))

    def _is_superseded(self) -> bool:
        """Return whether a job that started later, with further options, has written the result."""
        options = read_subject_options(self.store.output_directory, self.job.inputs.scan.subject)
        summary = select_consistent_records(self.store.read_records()).get(StepKind.SUMMARIZE)
        return bool(
            options
            and summary
            and summary.values.get("options")
            == _dump_options(options)
            != _dump_options(self.job.options)
        )

    def _select_records(self) -> dict[str, StepRecord]:
        """Return the job's records and other jobs' extras, and remove those of replaced images."""
        keys = {name: step.key for name, step in self.job.steps.items()}
        self.store.check_inputs(Step(StepKind.SUMMARIZE, "", "", keys), {})
        stored = self.store.read_records()
        stored.pop(StepKind.SUMMARIZE, None)
        records = select_consistent_records(stored)
        for name in stored.keys() - records.keys():
            self.store.remove_step(name)
        # A reference that the scan has lost keeps its files, but is no part of the result.
        if HIGH_FIELD not in self.job.external_images:
            records.pop(get_image_step_name(HIGH_FIELD), None)
        records = select_consistent_records(records)
        return {name: records[name] for name in (*keys, *sorted(records))}

    def _commit_result(self, records: dict[str, StepRecord]) -> None:
        from gambas_app.derivatives.summary import build_result, render_figures

        job = self.job
        result, figures = build_result(job, records), render_figures(job, records)
        result.figures = list(figures)
        upstream: dict[str, str | None] = {
            name: record.fingerprint for name, record in records.items()
        }
        values = {
            "sidecars": hash_sidecars(job.inputs),
            "filtered": list(job.options.filtered),
            "options": _dump_options(job.options),
        }
        step = Step(StepKind.SUMMARIZE, "", compute_cache_key("", upstream), upstream)
        contents = {
            self.store.record_directory / name: content for name, content in figures.items()
        }
        result_path = get_result_path(self.store.output_directory, job.paths.source)
        contents[result_path] = result.to_text().encode()
        self.store.commit_outputs([StepOutput(step, StepMetadata(values=values), contents)])


def _dump_options(options: SubjectOptions) -> dict[str, Any]:
    return options.model_dump(mode="json", exclude={"filtered"})
