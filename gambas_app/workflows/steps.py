"""A workflow for each step, to connect into ours or into a lab's own.

Each has an `inputnode` and an `outputnode`, writes only to Nipype's work directory, and has a
`metadata_file` output: JSON with the step's QC `flags` and other `values`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nipype.interfaces.utility import IdentityInterface
from nipype.pipeline.engine import Node, Workflow

from gambas_app.anatomy.templates import resolve_templates
from gambas_app.bids.results import OWN_LABELS
from gambas_app.derivatives.store import Step
from gambas_app.enhancement.models import resolve_model
from gambas_app.interfaces.base import StepInterface
from gambas_app.interfaces.scan import (
    ComputeMetrics,
    Coregister,
    Enhance,
    Preprocess,
    ResampleToScan,
    Segment,
)
from gambas_app.interfaces.sinks import get_sink_field
from gambas_app.interfaces.study import BuildTemplate, PrepareTrainingPair
from gambas_app.networks.architecture import Readout
from gambas_app.workflows.costs import get_enhance_memory_gb, get_segment_memory_gb


def init_preprocess_wf(
    *,
    model: str = "auto",
    template: str = "auto",
    interpolation: str | None = None,
    name: str = "preprocess_wf",
) -> Workflow:
    """Register a scan to the `template` for its age, and resample it with `interpolation`.

    By default, both are those that `model` was trained with.

    Inputs: `in_file`; optionally `age_months`, and `other_planes` (files to fuse, by name).
    Outputs: `out_file`, `mask_file`, `transform_file` and `metadata_file`. The last is the
    `geometry_file` of the other workflows.
    """
    if template == "auto" or interpolation is None:
        resolved = resolve_model(model, None)
        template = resolve_templates(template, resolved.choice).name
        interpolation = interpolation or resolved.info.interpolation
    interface = Preprocess(template=template, interpolation=interpolation)
    return _wrap_interface(name, interface, ["in_file", "other_planes", "age_months"], 1.0)


def init_enhance_wf(
    *,
    model: str = "auto",
    mamba_readout: Readout | None = None,
    template: str = "auto",
    tiling: str = "auto",
    engine: str = "fast",
    devices: Sequence[str] = ("auto",),
    lock_directory: Path | None = None,
    omp_nthreads: int = 1,
    name: str = "enhance_wf",
) -> Workflow:
    """Enhance a preprocessed scan with `model`, and check it against the acquired one.

    The parameters from `model` to `engine` are the command's options. The node runs on one of
    `devices`, which it reserves in `lock_directory` if that is given, with `omp_nthreads` threads.

    Inputs: `in_file` and `geometry_file` from `init_preprocess_wf`, and the acquired `scan_file`.
    Outputs: `out_file`, `mismatch_file` and `metadata_file`.
    """
    resolved = resolve_model(model, resolve_templates(template), mamba_readout)
    interface = Enhance(model=resolved.choice, template=template, tiling=tiling, engine=engine)
    interface.inputs.mamba_readout = resolved.info.architecture.readout
    _set_compute_inputs(interface, devices, lock_directory, omp_nthreads)
    fields = ["in_file", "scan_file", "geometry_file"]
    return _wrap_interface(name, interface, fields, get_enhance_memory_gb(resolved.info))


def init_coregister_wf(*, name: str = "coregister_wf") -> Workflow:
    """Register a reference scan rigidly to a preprocessed scan.

    Inputs: `in_file`, and `fixed_file` and `geometry_file` from `init_preprocess_wf`.
    Outputs: `out_file` and `metadata_file`.
    """
    return _wrap_interface(name, Coregister(), ["in_file", "fixed_file", "geometry_file"], 2.0)


def init_segment_wf(
    *,
    segmenter: str = "auto",
    synthseg_weights: Path | None = None,
    engine: str = "fast",
    devices: Sequence[str] = ("auto",),
    lock_directory: Path | None = None,
    omp_nthreads: int = 1,
    name: str = "segment_wf",
) -> Workflow:
    """Label an image in the aligned space with `segmenter`, and measure its volumes.

    `synthseg_weights` is the command's option; the other parameters are as in `init_enhance_wf`.

    Inputs: `in_file` and `geometry_file`; optionally `age_months`.
    Outputs: `out_file` and `metadata_file`, whose values include `volumes_mm3`.
    """
    interface = Segment(segmenter=segmenter, engine=engine)
    if synthseg_weights:
        interface.inputs.weights_file = str(synthseg_weights)
    if segmenter != "atlas":  # which uses one CPU thread
        _set_compute_inputs(interface, devices, lock_directory, omp_nthreads)
    fields = ["in_file", "geometry_file", "age_months"]
    return _wrap_interface(name, interface, fields, get_segment_memory_gb(segmenter))


def init_evaluate_wf(*, name: str = "evaluate_wf") -> Workflow:
    """Score an image, and its labels, against a reference scan.

    Inputs: `geometry_file`, and `reference_file` and `reference_metadata_file` from
    `init_coregister_wf`; `in_file` for image scores, with `in_metadata_file` if it was
    coregistered too; `labels_file` and `reference_labels_file` for label scores.
    Outputs: `metadata_file`, whose values are `image_scores` and `label_scores`.
    """
    fields = ["in_file", "in_metadata_file", "labels_file", "geometry_file"]
    fields += ["reference_file", "reference_metadata_file", "reference_labels_file"]
    return _wrap_interface(name, ComputeMetrics(), fields, 1.0)


def init_resample_wf(*, name: str = "resample_wf") -> Workflow:
    """Resample an enhanced image and label maps to 1 mm, so that they overlay the acquired scan.

    Inputs: `in_file`, `scan_file` and `geometry_file`; optionally `unenhanced_labels_file`,
    `enhanced_labels_file`, and the same with `_synthseg` before `_labels`.
    Outputs: `out_file`, and each label file's name with the prefix `out_`.
    """
    fields = ["in_file", "scan_file", "geometry_file", *OWN_LABELS.values()]
    return _wrap_interface(name, ResampleToScan(), fields, 1.0)


def init_training_data_wf(
    *,
    template: str = "auto",
    scaling: str = "minmax",
    interpolation: str = "linear",
    name: str = "training_data_wf",
) -> Workflow:
    """Align one training pair to `template`, with a recipe's `scaling` and `interpolation`.

    Inputs: `high_field_file`; optionally `age_months`, and `low_field_files` or else the `seed`
    of a simulated scan.
    Outputs: `images_file`, `regions_file` and `metadata_file`.
    """
    interface = PrepareTrainingPair(template=template, scaling=scaling, interpolation=interpolation)
    return _wrap_interface(
        name, interface, ["low_field_files", "high_field_file", "age_months", "seed"], 2.0
    )


def init_template_wf(*, name: str = "template_wf") -> Workflow:
    """Average high-field scans into an unbiased template.

    Inputs: `in_files` and their typical `age_months`.
    Outputs: `out_file`, `sidecar_file` and `metadata_file`.
    """
    return _wrap_interface(name, BuildTemplate(), ["in_files", "age_months"], 3.0)


def set_inputs(workflow: Workflow, values: Mapping[str, Any]) -> None:
    """Set the `values` that are not None on the `inputnode` of `workflow`. Paths become strings."""
    inputs = workflow.get_node("inputnode").inputs
    for field, value in values.items():
        if value is not None:
            setattr(inputs, field, str(value) if isinstance(value, Path) else value)


def connect_sink(parent: Workflow, workflow: Workflow, sink: Node, step: Step) -> None:
    """In `parent`, connect every output of `workflow`, which computes `step`, to `sink`."""
    for field in workflow.get_node("outputnode").outputs.get():
        sink_field = sink.interface.add_input(get_sink_field(step, field))
        parent.connect(workflow, f"outputnode.{field}", sink, sink_field)


def _set_compute_inputs(
    interface: StepInterface, devices: Sequence[str], lock_directory: Path | None, thread_count: int
) -> None:
    interface.inputs.trait_set(devices=list(devices), num_threads=thread_count)
    if lock_directory:
        interface.inputs.lock_directory = str(lock_directory)


def _wrap_interface(
    name: str, interface: StepInterface, input_fields: list[str], memory_gb: float
) -> Workflow:
    output_fields = sorted(interface.output_spec().get())
    inputnode = Node(IdentityInterface(input_fields, mandatory_inputs=False), "inputnode")
    outputnode = Node(IdentityInterface(output_fields, mandatory_inputs=False), "outputnode")
    node = Node(
        interface,
        interface.kind.name.lower(),
        n_procs=interface.inputs.num_threads,
        mem_gb=memory_gb,
    )
    workflow = Workflow(name)
    workflow.connect(
        [
            (inputnode, node, [(field, field) for field in input_fields]),
            (node, outputnode, [(field, field) for field in output_fields]),
        ]
    )
    return workflow
