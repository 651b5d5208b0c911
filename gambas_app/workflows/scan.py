"""The workflow of one scan: its pending steps, their sinks, and its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nipype.pipeline.engine import Node, Workflow

from gambas_app.bids.results import ENHANCED, HIGH_FIELD, OWN_LABELS, UNENHANCED
from gambas_app.derivatives.jobs import CORE_STEPS, ScanJob
from gambas_app.derivatives.scan_records import get_image_step_name
from gambas_app.derivatives.store import Step, collect_derivatives, get_step_name
from gambas_app.interfaces.scan import CheckAgeUnit
from gambas_app.interfaces.sinks import ResultSink, ScanSink
from gambas_app.versions import StepKind
from gambas_app.workflows import steps as factories
from gambas_app.workflows.steps import connect_sink, set_inputs

RESULT_NODE = "result_sink"


@dataclass(frozen=True)
class ComputeOptions:
    """Where and how the networks run. The fields are parameters of `init_enhance_wf`."""

    engine: str = "fast"
    devices: tuple[str, ...] = ("cpu",)
    lock_directory: Path | None = None
    omp_nthreads: int = 1


class ScanWorkflow(NamedTuple):
    """A scan's `workflow`, with the name of the step that each of its children belongs to."""

    workflow: Workflow
    step_names: dict[str, str]


class _Port(NamedTuple):
    """The output `field` of a `node` in the graph."""

    node: Node | Workflow
    field: str


def init_scan_wf(job: ScanJob, compute: ComputeOptions, name: str = "scan_wf") -> ScanWorkflow:
    """Build the workflow of `job`, whose networks run as `compute` says.

    A step with current derivatives is omitted, and its stored files feed the steps after it.
    """
    return _ScanWorkflowBuilder(job, compute, name).build_workflow()


class _ScanWorkflowBuilder:
    def __init__(self, job: ScanJob, compute: ComputeOptions, name: str) -> None:
        self.job, self.compute = job, compute
        self.workflow = Workflow(name)
        self.stored = collect_derivatives(job.store, job.steps.values())
        self.step_workflows: dict[str, Workflow] = {}
        self.sinks: dict[str, Node] = {}
        self.step_names: dict[str, str] = {RESULT_NODE: StepKind.SUMMARIZE}
        self.age_check: Node | None = None

    def build_workflow(self) -> ScanWorkflow:
        pending = [step for name, step in self.job.steps.items() if name not in self.stored]
        for step in self.job.steps.values():
            if step in pending:
                self._add_step(step)
            if step.kind == StepKind.PREPROCESS:
                self._add_age_check()
        if core := [step for step in pending if step.kind in CORE_STEPS]:
            self._add_sink(core)
        for step in pending:
            if step.kind not in CORE_STEPS:
                self._add_sink([step])

        result_sink = Node(ResultSink(self.job), RESULT_NODE, mem_gb=1)
        self.workflow.add_nodes([result_sink])
        self._wait_for_sinks(result_sink, list(self.sinks))
        if self.age_check:
            field = result_sink.interface.add_input("geometry_file")
            self.workflow.connect(self.age_check, "geometry_file", result_sink, field)
        return ScanWorkflow(self.workflow, self.step_names)

    def _add_step(self, step: Step) -> None:
        workflow, inputs = self._make_step_workflow(step, f"{_get_node_prefix(step)}_wf")
        self.workflow.add_nodes([workflow])
        self.step_workflows[step.name], self.step_names[workflow.name] = workflow, step.name
        if step.kind != StepKind.PREPROCESS:
            inputs["geometry_file"] = self._get_geometry()
        for field, source in inputs.items():
            if isinstance(source, _Port):
                self.workflow.connect(*source, workflow, f"inputnode.{field}")
            else:
                set_inputs(workflow, {field: source})

    def _make_step_workflow(self, step: Step, name: str) -> tuple[Workflow, dict[str, Any]]:
        """Return the workflow of `step`, and the value or `_Port` of each of its inputs."""
        job, method = self.job, step.method
        methods, scan, age_months = job.methods, job.inputs.scan, job.inputs.age_months
        match step.kind:
            case StepKind.PREPROCESS:
                workflow = factories.init_preprocess_wf(
                    template=methods.templates.name,
                    interpolation=methods.model.info.interpolation,
                    name=name,
                )
                planes = {source.name: str(source.path) for source in job.inputs.sources[1:]}
                return workflow, {
                    "in_file": scan.path,
                    "other_planes": planes,
                    "age_months": age_months,
                }
            case StepKind.ENHANCE:
                workflow = factories.init_enhance_wf(
                    model=methods.model.choice,
                    mamba_readout=methods.settings.mamba_readout,
                    template=methods.templates.name,
                    tiling=methods.settings.tiling,
                    name=name,
                    **vars(self.compute),
                )
                return workflow, {"in_file": self._get_image(UNENHANCED), "scan_file": scan.path}
            case StepKind.COREGISTER:
                return factories.init_coregister_wf(name=name), {
                    "in_file": job.external_images[method].path,
                    "fixed_file": self._get_image(UNENHANCED),
                }
            case StepKind.SEGMENT:
                segmenter = job.segmenters[step.label]
                is_synthseg = segmenter.choice.startswith("synthseg")
                workflow = factories.init_segment_wf(
                    segmenter=segmenter.choice,
                    synthseg_weights=segmenter.path if is_synthseg else None,
                    name=name,
                    **vars(self.compute),
                )
                return workflow, {"in_file": self._get_image(method), "age_months": age_months}
            case StepKind.SCORE:
                is_external = method in job.external_images
                return factories.init_evaluate_wf(name=name), {
                    "in_file": self._get_image(method) if step.label == method else None,
                    "in_metadata_file": self._get_metadata(method) if is_external else None,
                    "labels_file": self._get_labels(step.label),
                    "reference_file": self._get_image(HIGH_FIELD),
                    "reference_metadata_file": self._get_metadata(HIGH_FIELD),
                    "reference_labels_file": self._get_labels(job.get_reference_label(step.label)),
                }
            case _:
                return factories.init_resample_wf(name=name), {
                    "in_file": self._get_image(ENHANCED),
                    "scan_file": scan.path,
                    **{field: self._get_labels(label) for label, field in OWN_LABELS.items()},
                }

    def _add_age_check(self) -> None:
        age, geometry = self.job.inputs.scan.table_metadata.age, self._get_geometry()
        if not (age and age.unit_assumed):
            return
        self.age_check = Node(CheckAgeUnit(age=age), "check_age_unit")
        self.step_names[self.age_check.name] = StepKind.PREPROCESS
        self.workflow.add_nodes([self.age_check])
        if isinstance(geometry, _Port):
            self.workflow.connect(*geometry, self.age_check, "geometry_file")
        else:
            self.age_check.inputs.geometry_file = str(geometry)

    def _add_sink(self, steps: Sequence[Step]) -> None:
        sink = Node(ScanSink(self.job, steps), f"{_get_node_prefix(steps[-1])}_sink")
        for step in steps:
            connect_sink(self.workflow, self.step_workflows[step.name], sink, step)
        # Every derivative is stored after those that it was made from.
        self._wait_for_sinks(
            sink, [*CORE_STEPS, *(name for step in steps for name in step.upstream)]
        )
        self.sinks |= {step.name: sink for step in steps}
        self.step_names[sink.name] = steps[-1].name

    def _wait_for_sinks(self, node: Node, step_names: Sequence[str]) -> None:
        for sink in dict.fromkeys(self.sinks[name] for name in step_names if name in self.sinks):
            self.workflow.connect(
                sink, "record_file", node, node.interface.add_input(f"record_{sink.name}")
            )

    def _get_geometry(self) -> _Port | Path:
        return (
            _Port(self.age_check, "geometry_file")
            if self.age_check
            else self._get_metadata(UNENHANCED)
        )

    def _get_metadata(self, method: str) -> _Port | Path:
        name = get_image_step_name(method)
        if name in self.stored:
            return self.job.store.get_record_path(name)
        return _Port(self.step_workflows[name], "outputnode.metadata_file")

    def _get_image(self, method: str) -> _Port | Path | None:
        return self._get_out_file(get_image_step_name(method))

    def _get_labels(self, label: str) -> _Port | Path | None:
        return self._get_out_file(get_step_name(StepKind.SEGMENT, label))

    def _get_out_file(self, step_name: str) -> _Port | Path | None:
        if step_name in self.stored:
            return self.job.paths.output_directory / self.stored[step_name].values["image"]
        workflow = self.step_workflows.get(step_name)
        return _Port(workflow, "outputnode.out_file") if workflow else None


def _get_node_prefix(step: Step) -> str:
    return "_".join(filter(None, (step.kind.name.lower(), step.label))).replace("-", "_")
