"""Build a scan's result.json and figures from its step records."""

from collections.abc import Mapping

from gambas_app import __version__
from gambas_app.anatomy import growth
from gambas_app.anatomy.templates import render_age_template
from gambas_app.bids.results import (
    ENHANCED,
    HIGH_FIELD,
    SYNTHSEG_SUFFIX,
    UNENHANCED,
    MethodResult,
    ScanResult,
)
from gambas_app.derivatives.jobs import ScanJob
from gambas_app.derivatives.scan_records import get_image_step_name
from gambas_app.derivatives.store import StepRecord, get_step_name
from gambas_app.evaluation.lpips_files import LPIPS_UNAVAILABLE_NOTE
from gambas_app.imaging.loading import load_volume, open_image
from gambas_app.imaging.scan import Flags, read_scan
from gambas_app.imaging.volume import Volume, compute_fov_mask
from gambas_app.processing.geometry import ScanGeometry, parse_grid
from gambas_app.processing.preprocess import check_age
from gambas_app.processing.segment import check_segmenter_age
from gambas_app.reports.slices import render_scan_figures
from gambas_app.reports.stacks import render_acquired_stacks, render_enhanced_stacks
from gambas_app.segmentation import plausibility
from gambas_app.simulation.study import SIMULATOR
from gambas_app.versions import StepKind


def build_result(job: ScanJob, records: Mapping[str, StepRecord]) -> ScanResult:
    """Return the result of `job` from the `records` of its finished steps, without figures."""
    inputs, model = job.inputs, job.methods.model
    geometry = ScanGeometry.from_json(records[StepKind.PREPROCESS].values)
    volume_ml = geometry.head.volume_ml
    result = ScanResult.from_scan(inputs.scan, "done", *dict.fromkeys(job.errors.values()))
    result.age_by_size_months = growth.estimate_age_months(volume_ml)
    result.fused_with = list(geometry.fused_with)
    result.partner = inputs.pairing.reference.name if inputs.pairing.reference else None
    result.gap_days = inputs.pairing.gap_days
    result.seen_in_training = job.seen_in_training
    result.provenance = {
        "version": __version__,
        "model": model.info.name,
        "model_sha256": job.methods.settings.model_sha256,
        "trained_on": model.info.trained_on,
        "restoring": model.info.restoring,
        "tiling": job.methods.settings.tiling,
        "template": geometry.template,
        "has_large_ventricles": geometry.head.has_large_ventricles,
    }
    result.quality = {
        "template_fit": geometry.head.score,
        **records[StepKind.ENHANCE].values["quality"],
    }
    if reference := records.get(get_image_step_name(HIGH_FIELD)):
        result.quality["pair_fit"] = reference.values["agreement"]

    result.flags = check_age(volume_ml, inputs.age_months) | model.check_age_range(
        inputs.age_months
    )
    result.flags |= inputs.flags
    for record in records.values():
        result.flags |= record.flags
    result.methods = _collect_methods(records)
    for _, _, labels in result.list_labelings():
        result.flags |= check_segmenter_age(
            labels.segmenter, geometry.resolve_age(inputs.age_months)
        )
    if volumes_mm3 := result.methods[ENHANCED].volumes_mm3:
        result.flags |= plausibility.check_ventricles(volumes_mm3, geometry.head.age_months)
    result.flags |= _check_label_agreement(job, records, result)
    result.notes = _list_notes(job, result)
    return result.without_suspension()


def _collect_methods(records: Mapping[str, StepRecord]) -> dict[str, MethodResult]:
    values: dict[str, dict] = {UNENHANCED: {}, ENHANCED: {}}
    for name, record in records.items():
        kind, _, label = name.partition("-")
        if not label:
            continue
        measured = values.setdefault(label.removesuffix(SYNTHSEG_SUFFIX), {})
        if label.endswith(SYNTHSEG_SUFFIX):
            measured = measured.setdefault("synthseg", {})
        measured.update(record.values)
        if kind == StepKind.SCORE and "label_scores" in record.values:
            own, reference = (
                records[each].values["segmenter"]
                for each in record.upstream
                if each.startswith(StepKind.SEGMENT)
            )
            measured["reference_segmenter"] = None if reference == own else reference
    return {method: MethodResult.model_validate(each) for method, each in values.items()}


def _check_label_agreement(
    job: ScanJob, records: Mapping[str, StepRecord], result: ScanResult
) -> Flags:
    """Flag labels that enhancement has changed much, and mark their regions in `result`."""
    names = [get_step_name(StepKind.SEGMENT, method) for method in (UNENHANCED, ENHANCED)]
    # SynthSeg's labels of a 5 mm scan are too poor to check anything against.
    if not (job.methods.segmenter.uses_atlas and records.keys() >= set(names)):
        return {}
    doubts = plausibility.find_disagreements(
        *(_load_derivative(job, records[name]).data for name in names)
    )
    for measured in (result.methods[UNENHANCED], result.methods[ENHANCED]):
        measured.doubtful_regions = list(dict.fromkeys([*measured.doubtful_regions, *doubts]))
    message = f"Enhancement changed the labels. {plausibility.describe_doubts(doubts)}"
    return {"labels-disagree": message} if doubts else {}


def _load_derivative(job: ScanJob, record: StepRecord, key: str = "image") -> Volume:
    return load_volume(job.paths.output_directory / record.values[key])


def _list_notes(job: ScanJob, result: ScanResult) -> list[str]:
    pairing, notes = job.inputs.pairing, []
    if job.inputs.scan.metadata.get("Manufacturer") == SIMULATOR:
        notes.append("Simulated scans: their figures say nothing about accuracy on real ones.")
    if pairing.note and not pairing.flag_code:
        notes.append(pairing.note)
    if job.is_t1w(HIGH_FIELD):
        notes.append("The reference scan is a T1w, so there are no image scores.")
        if job.segmenters and not result.methods.get(HIGH_FIELD, MethodResult()).segmenter:
            notes.append(
                "Its labels need SynthSeg (`gambas-tools fetch`) and an age over 3 months, so "
                "there are no label scores either."
            )
    image_scores = result.methods[ENHANCED].image_scores.values()
    if image_scores and all(scores["lpips"] is None for scores in image_scores):
        notes.append(LPIPS_UNAVAILABLE_NOTE)
    if job.seen_in_training:
        notes.append("The model was trained on this subject, so accuracy summaries exclude it.")
    return notes


def render_figures(job: ScanJob, records: Mapping[str, StepRecord]) -> dict[str, bytes]:
    """Return the figures of the derivatives that `records` list, by file name."""
    geometry = ScanGeometry.from_json(records[StepKind.PREPROCESS].values)
    methods = _collect_methods(records)
    images = {
        method: _load_derivative(job, records[get_image_step_name(method)]) for method in methods
    }
    label_steps = {method: get_step_name(StepKind.SEGMENT, method) for method in methods}
    labels = {
        method: _load_derivative(job, records[name])
        for method, name in label_steps.items()
        if name in records
    }
    brain_mask = whole_brain_mask = geometry.head.make_brain_mask(geometry.grid)
    if reference := records.get(get_image_step_name(HIGH_FIELD)):
        brain_mask = brain_mask & compute_fov_mask(
            parse_grid(reference.values["source_grids"][0]), geometry.grid
        )
    path = job.methods.templates.get_space_path(geometry.resolve_age(job.inputs.age_months))
    template = load_volume(path) if path else render_age_template(geometry.head.age_months).image
    mismatch = _load_derivative(job, records[StepKind.ENHANCE], "mismatch")
    mismatch = mismatch.apply_transform(geometry.from_scan)
    shows_errors = HIGH_FIELD in images and not job.is_t1w(HIGH_FIELD)
    acquired = {
        scan.plane: read_scan(open_image(scan.path)).volume
        for scan in job.inputs.sources
        if scan is job.inputs.scan or scan.name in geometry.fused_with
    }
    return {
        **render_scan_figures(images, labels, brain_mask, template, mismatch, shows_errors),
        **render_acquired_stacks(acquired),
        **render_enhanced_stacks(images[ENHANCED], labels.get(ENHANCED), whole_brain_mask),
    }
