"""The names, sidecars and stored values of each participant step's derivatives."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gambas_app.bids.derivatives import GENERATED_BY
from gambas_app.bids.plan import get_scan_uri
from gambas_app.bids.results import ENHANCED, OWN_LABELS, SYNTHSEG_SUFFIX, UNENHANCED
from gambas_app.derivatives.jobs import ScanJob
from gambas_app.derivatives.store import Step, StepMetadata, get_step_name
from gambas_app.versions import StepKind

# The summary computes these once for the scan. Most follow the exact age, which no step's key holds.
_SUMMARY_FLAGS = {"head-size", "no-age", "too-young", "large-ventricles"}

StepValues = Mapping[str, Mapping[str, Any]]  # each finished step's values, by step name


class OutputFile(NamedTuple):
    """The destination of one of a step's files."""

    path: Path
    sidecar: dict[str, Any] | None = None


def describe_outputs(job: ScanJob, step: Step, values: StepValues) -> dict[str, OutputFile]:
    """Return the destination of each file of `step`, by its interface's output field."""
    describe = {
        StepKind.PREPROCESS: _describe_preprocess,
        StepKind.ENHANCE: _describe_enhance,
        StepKind.COREGISTER: _describe_coregister,
        StepKind.SEGMENT: _describe_segment,
        StepKind.RESAMPLE: _describe_resample,
    }.get(step.kind)
    files = describe(job, step, values) if describe else {}
    for path, sidecar in files.values():
        if sidecar:
            is_aligned = "_space-aligned_" in path.name
            sidecar |= {
                "SkullStripped": False,
                "SpatialReference": _get_image_uri(job, UNENHANCED)
                if is_aligned
                else _get_source_uri(job),
                "Template": values[StepKind.PREPROCESS]["template"],
                "GeneratedBy": GENERATED_BY,
            }
    return files


def make_stored_metadata(
    job: ScanJob, step: Step, metadata: StepMetadata, files: Mapping[str, OutputFile]
) -> StepMetadata:
    """Return the `metadata` of `step` for its record: with the paths of `files`, and flags by method."""
    values = dict(metadata.values)
    for field, key in (("out_file", "image"), ("mismatch_file", "mismatch")):
        if field in files:
            values[key] = job.paths.to_relative(files[field].path)
    flags = {code: text for code, text in metadata.flags.items() if code not in _SUMMARY_FLAGS}
    if step.kind == StepKind.PREPROCESS:
        values["source"] = str(job.inputs.scan.path)
    if step.label:
        subject = f"{step.method.capitalize()} image" + (
            " (SynthSeg)" if step.label != step.method else ""
        )
        if step.kind == StepKind.COREGISTER:
            values["directory"] = str(job.external_images[step.label].directory)
            subject = next(iter(step.input_hashes)).name
        flags = {f"{step.label}-{code}": f"{subject}: {text}" for code, text in flags.items()}
    return StepMetadata(flags=flags, values=values)


def _describe_preprocess(job: ScanJob, _: Step, values: StepValues) -> dict[str, OutputFile]:
    fused_with = values[StepKind.PREPROCESS]["fused_with"]
    sources = [
        get_scan_uri(scan, scan.root)
        for scan in job.inputs.sources
        if scan is job.inputs.scan or scan.name in fused_with
    ]
    interpolation = job.methods.model.info.interpolation
    return {
        "out_file": _describe_image(
            job.paths.build_image_path(job.get_desc(UNENHANCED)),
            "The low-field scan, rigidly aligned and resampled to 1 mm",
            sources,
            Interpolation="fused through the slice profiles" if fused_with else interpolation,
            SourceSHA256=job.hashes[job.inputs.scan.path],
        ),
        "mask_file": _describe_image(
            job.paths.build_image_path("brain", "mask"),
            "The atlas's intracranial space, fitted affinely",
            sources,
            Type="Brain",
        ),
        "transform_file": OutputFile(job.paths.transform),
    }


def _describe_enhance(job: ScanJob, _: Step, __: StepValues) -> dict[str, OutputFile]:
    name, settings = job.get_desc(ENHANCED), job.methods.settings
    return {
        "out_file": _describe_image(
            job.paths.build_image_path(name),
            f"A synthetic image: the low-field scan enhanced by the {name} model",
            [_get_image_uri(job, UNENHANCED)],
            Model=name,
            ModelSHA256=settings.model_sha256,
            Tiling=settings.tiling,
            **({"MambaReadout": settings.mamba_readout} if settings.mamba_readout else {}),
        ),
        "mismatch_file": _describe_image(
            job.paths.build_image_path(f"{name}mismatch", space="orig"),
            "The network's output through the slice profile, minus the acquired scan, relative to "
            "local intensity and contrast",
            [_get_image_uri(job, ENHANCED), _get_source_uri(job)],
        ),
    }


def _describe_coregister(job: ScanJob, step: Step, values: StepValues) -> dict[str, OutputFile]:
    path = job.paths.build_image_path(step.label, values[step.name]["suffix"])
    sources = [job.external_images[step.label].uri]
    return {"out_file": _describe_image(path, "Rigidly aligned to the low-field scan", sources)}


def _describe_segment(job: ScanJob, step: Step, values: StepValues) -> dict[str, OutputFile]:
    segmenter = values[step.name]["segmenter"]
    return {
        "out_file": _describe_image(
            job.paths.build_image_path(job.get_desc(step.method), "dseg", seg=segmenter),
            f"Labels from the {segmenter} segmenter, with FreeSurfer's numbers",
            [f"bids::{values[name]['image']}" for name in step.upstream],
        )
    }


def _describe_resample(job: ScanJob, step: Step, values: StepValues) -> dict[str, OutputFile]:
    description = "Resampled to overlay the scan as acquired"
    path = job.paths.build_image_path(job.get_desc(ENHANCED), space="orig")
    files = {"out_file": _describe_image(path, description, [_get_image_uri(job, ENHANCED)])}
    for label, field in OWN_LABELS.items():
        if step.upstream.get(name := get_step_name(StepKind.SEGMENT, label)):
            method = label.removesuffix(SYNTHSEG_SUFFIX)
            path = job.paths.build_image_path(
                job.get_desc(method), "dseg", space="orig", seg=values[name]["segmenter"]
            )
            sources = [f"bids::{values[name]['image']}"]
            files[f"out_{field}"] = _describe_image(path, description, sources)
    return files


def _describe_image(path: Path, description: str, sources: list[str], **fields: Any) -> OutputFile:
    return OutputFile(path, {"Description": description, "Sources": sources, **fields})


def _get_image_uri(job: ScanJob, method: str) -> str:
    return f"bids::{job.paths.to_relative(job.paths.build_image_path(job.get_desc(method)))}"


def _get_source_uri(job: ScanJob) -> str:
    return get_scan_uri(job.inputs.scan, job.inputs.scan.root)
