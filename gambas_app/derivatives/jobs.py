"""One scan's steps, with their cache keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gambas_app.anatomy.templates import STARTER
from gambas_app.bids.comparisons import find_comparisons
from gambas_app.bids.derivatives import DerivativePaths, read_dataset_links
from gambas_app.bids.index import Scan
from gambas_app.bids.plan import ScanInputs, SubjectOptions, get_scan_uri
from gambas_app.bids.results import ENHANCED, HIGH_FIELD, OWN_LABELS, SYNTHSEG_SUFFIX, UNENHANCED
from gambas_app.config import RunConfig
from gambas_app.derivatives.scan_records import get_image_step_name, open_scan_store
from gambas_app.derivatives.settings import Methods
from gambas_app.derivatives.store import (
    DerivativeStore,
    Step,
    StepRecord,
    collect_derivatives,
    compute_cache_key,
    get_step_name,
)
from gambas_app.derivatives.subjects import SubjectState
from gambas_app.errors import DataError
from gambas_app.evaluation.lpips_files import is_lpips_installed
from gambas_app.files import hash_file, hash_values
from gambas_app.segmentation.selection import (
    Segmenter,
    is_too_young_for_synthseg,
    resolve_segmenter,
)
from gambas_app.versions import StepKind

# Committed together, so that the previous result stays until there is a new enhanced image.
CORE_STEPS = (StepKind.PREPROCESS, StepKind.ENHANCE)


class ExternalImage(NamedTuple):
    """A reference scan, or another tool's image, in the dataset at `directory`."""

    directory: Path
    path: Path | None = None  # None: the dataset is not mounted, so the derivative stands for it
    uri: str = ""


@dataclass(frozen=True)
class ScanJob:
    """Everything that decides one scan's derivatives."""

    inputs: ScanInputs
    methods: Methods
    options: SubjectOptions
    paths: DerivativePaths
    external_images: Mapping[str, ExternalImage]  # by method
    hashes: Mapping[Path, str]
    has_orig_space: bool = False
    seen_in_training: bool = False
    errors: Mapping[str, str] = field(default_factory=dict)  # of failed steps, by name

    @property
    def store(self) -> DerivativeStore:
        """The scan's records."""
        return open_scan_store(self.paths.output_directory, self.paths.source)

    @cached_property
    def segmenters(self) -> dict[str, Segmenter]:
        """The segmenter of each label map, by its step's label."""
        own, synthseg, age = self.methods.segmenter, self.methods.synthseg, self.inputs.age_months
        if age is not None and is_too_young_for_synthseg(age):
            synthseg = None
        segmenters: dict[str, Segmenter | None] = {}
        for method in (UNENHANCED, ENHANCED, *self.external_images) if own.choice != "none" else ():
            if not (own.uses_atlas and self.is_t1w(method)):
                segmenters[method] = own
                if self.methods.settings.segmenter == "auto":
                    segmenters[method + SYNTHSEG_SUFFIX] = synthseg
            elif method == HIGH_FIELD:
                segmenters[method] = synthseg
            elif own.choice == "atlas" or synthseg is None:  # the network labels only T2w images
                segmenters[method] = resolve_segmenter("atlas")
            else:
                segmenters[method] = synthseg
        return {label: segmenter for label, segmenter in segmenters.items() if segmenter}

    def is_t1w(self, method: str) -> bool:
        """Return whether the image of `method` is a T1w, which has no image scores."""
        if (image := self.external_images.get(method)) is None:
            return False
        if image.path:
            return "_T1w.nii" in image.path.name
        record = self.store.read_record(get_image_step_name(method))
        return record is not None and record.values["suffix"] == "T1w"

    def get_desc(self, method: str) -> str:
        """Return the `desc-` entity of the image of `method`."""
        return {UNENHANCED: "preproc", ENHANCED: self.methods.model.info.name}.get(method, method)

    def with_errors(self, errors: Mapping[str, str]) -> "ScanJob":
        """Return the job without the steps named in `errors`, or those that need them."""
        return replace(self, errors={**self.errors, **errors})

    def find_pending_steps(self) -> list[Step]:
        """Return the steps that have no current derivatives."""
        current = collect_derivatives(self.store, self.steps.values())
        return [step for name, step in self.steps.items() if name not in current]

    @cached_property
    def steps(self) -> dict[str, Step]:
        """The steps by name, each after those that it uses."""
        steps = _StepList(self.errors)
        self._add_image_steps(steps)
        self._add_segment_steps(steps)
        if HIGH_FIELD in self.external_images:
            methods = [UNENHANCED, ENHANCED, *self.external_images]
            for label in dict.fromkeys([*methods, *self.segmenters]):
                if label.removesuffix(SYNTHSEG_SUFFIX) != HIGH_FIELD:
                    self._add_score_step(steps, label)
        if self.has_orig_space:
            labels = [name for name in OWN_LABELS if name in self.segmenters]
            names = [get_step_name(StepKind.SEGMENT, label) for label in labels]
            steps.add_step(StepKind.RESAMPLE, "", "", [StepKind.ENHANCE], names)
        return steps.by_name

    def get_reference_label(self, label: str) -> str:
        """Return the label of the reference scan's label map that the map `label` is scored against."""
        further_label = HIGH_FIELD + SYNTHSEG_SUFFIX
        is_shared = self.segmenters.get(label) == self.segmenters.get(further_label)
        return further_label if is_shared and further_label in self.segmenters else HIGH_FIELD

    def _add_segment_steps(self, steps: "_StepList") -> None:
        for label, segmenter in self.segmenters.items():
            assert segmenter.path is not None
            digest = self.methods.get_weights_hash(segmenter)
            steps.add_step(
                StepKind.SEGMENT,
                label,
                hash_values(segmenter.choice, digest, self.inputs.age_months is None),
                required=[get_image_step_name(label.removesuffix(SYNTHSEG_SUFFIX))],
                input_hashes={} if segmenter.uses_atlas else {segmenter.path: digest},
            )
        # A T1w reference keeps its labels, and so its scores, on a machine that lacks SynthSeg.
        image_step = steps.by_name.get(get_image_step_name(HIGH_FIELD))
        if image_step and self.methods.synthseg is None and HIGH_FIELD not in self.segmenters:
            record = self.store.read_record(get_step_name(StepKind.SEGMENT, HIGH_FIELD))
            if record and record.upstream == {image_step.name: image_step.key}:
                step = Step(StepKind.SEGMENT, HIGH_FIELD, record.fingerprint, record.upstream)
                if collect_derivatives(self.store, [step]):
                    steps.by_name[step.name] = step

    def _add_image_steps(self, steps: "_StepList") -> None:
        age, settings = self.inputs.age_months, self.methods.settings
        # An age matters only through the templates that it selects, so a small correction of it
        # redoes no image.
        template_sets = (STARTER, self.methods.templates)
        templates = (
            None if age is None else [each.select_for_age(age).name for each in template_sets]
        )
        sources = {scan.path: self.hashes[scan.path] for scan in self.inputs.sources}
        parameters = hash_values(list(sources.values()), templates, settings.get_identity())
        steps.add_step(StepKind.PREPROCESS, "", parameters, input_hashes=sources)
        model_hash = {self.methods.model.path: settings.model_sha256}
        steps.add_step(StepKind.ENHANCE, "", "", [StepKind.PREPROCESS], input_hashes=model_hash)
        for method, image in self.external_images.items():
            name = get_image_step_name(method)
            if image.path:
                digest = self.hashes[image.path]
                parameters = hash_image_file(image.path, digest)
                steps.add_step(
                    StepKind.COREGISTER,
                    method,
                    parameters,
                    [StepKind.PREPROCESS],
                    input_hashes={image.path: digest},
                )
            elif name not in self.errors and (record := self.store.read_record(name)):
                steps.by_name[name] = Step(
                    StepKind.COREGISTER, method, record.fingerprint, record.upstream
                )

    def _add_score_step(self, steps: "_StepList", label: str) -> None:
        method = label.removesuffix(SYNTHSEG_SUFFIX)
        required = [get_image_step_name(each) for each in (method, HIGH_FIELD)]
        optional = [
            get_step_name(StepKind.SEGMENT, each)
            for each in (label, self.get_reference_label(label))
            if self.segmenters
        ]
        # Scores that include LPIPS stay current on a machine that lacks its weights.
        record = self.store.read_record(get_step_name(StepKind.SCORE, label))
        step = steps.add_step(StepKind.SCORE, label, hash_values(True), required, optional)
        if step and not (record and record.fingerprint == step.key):
            steps.add_step(
                StepKind.SCORE, label, hash_values(is_lpips_installed()), required, optional
            )


class _StepList:
    def __init__(self, errors: Mapping[str, str]) -> None:
        self.errors = errors
        self.by_name: dict[str, Step] = {}

    def add_step(
        self,
        kind: StepKind,
        label: str,
        parameters: str,
        required: Sequence[str] = (),
        optional: Sequence[str] = (),
        input_hashes: Mapping[Path, str] | None = None,
    ) -> Step | None:
        """Add the step, unless it or one of the `required` steps has failed."""
        if get_step_name(kind, label) in self.errors or not self.by_name.keys() >= set(required):
            return None
        upstream = {
            str(name): self.by_name[name].key if name in self.by_name else None
            for name in (*required, *optional)
        }
        step = Step(
            kind, label, compute_cache_key(parameters, upstream), upstream, input_hashes or {}
        )
        self.by_name[step.name] = step
        return step


class JobBuilder:
    """Makes the jobs of one run. Without `hash_inputs`, they only tell how long it would take."""

    def __init__(self, config: RunConfig, methods: Methods, *, hash_inputs: bool = True) -> None:
        self.config, self.methods, self.hash_inputs = config, methods, hash_inputs
        self.dataset_links = read_dataset_links(config.output_directory)

    def make_jobs(self, state: SubjectState) -> list[ScanJob]:
        """Return a job for each processable scan of the selected sessions in `state`."""
        seen_hashes = set(self.methods.model.info.seen_scans)
        is_seen = bool(seen_hashes and self.hash_inputs) and any(
            scan.hash_voxels() in seen_hashes for scan in state.plan.scans
        )
        return [
            self._make_job(inputs, state, is_seen)
            for inputs in state.select_processable()
            if self.config.selection.includes_session(inputs.scan.session)
        ]

    def _make_job(self, inputs: ScanInputs, state: SubjectState, is_seen: bool) -> ScanJob:
        scan, output_directory = inputs.scan, self.config.output_directory
        store = open_scan_store(output_directory, scan.name)
        images, errors, hashes = {}, {}, {}
        if reference := inputs.pairing.reference:
            path = None if scan.name in state.offline_pairings else reference.path
            images[HIGH_FIELD] = ExternalImage(
                reference.root, path, get_scan_uri(reference, scan.root)
            )
        images |= find_recorded_comparisons(scan, store.read_records(), self.dataset_links)
        for method, directory in self.config.comparisons.items():
            try:
                images[method] = find_comparison(scan, method, directory)
            except DataError as error:
                images[method], errors[get_image_step_name(method)] = (
                    ExternalImage(directory),
                    str(error),
                )

        files = [(str(StepKind.PREPROCESS), source.path) for source in inputs.sources]
        files += [
            (get_image_step_name(method), image.path)
            for method, image in images.items()
            if image.path
        ]
        for step_name, path in files:
            try:
                hashes[path] = hash_file(path) if self.hash_inputs else ""
            except DataError as error:
                hashes[path], errors[step_name] = "", str(error)
        return ScanJob(
            inputs,
            self.methods,
            state.plan.options,
            DerivativePaths(output_directory, scan.name),
            images,
            hashes,
            "orig" in self.config.output_spaces or store.read_record(StepKind.RESAMPLE) is not None,
            is_seen,
            errors,
        )


def hash_image_file(path: Path, digest: str) -> str:
    """Return the parameters of the step that coregisters `path`, whose SHA-256 is `digest`."""
    return hash_values([(path.name, digest)])


def find_comparison(scan: Scan, method: str, directory: Path) -> ExternalImage:
    """Return the image of `scan` that the tool `method` wrote into `directory`."""
    matches = find_comparisons(directory, scan)
    if len(matches) != 1:
        names = " and ".join(match.name for match in matches) or "no T1w or T2w file"
        raise DataError(
            f"{directory}: has {names} for {scan.path.name}. "
            "Keep exactly one, named with the scan's entities."
        )
    return ExternalImage(
        directory, matches[0], f"bids:{method}:{matches[0].relative_to(directory).as_posix()}"
    )


def find_recorded_comparisons(
    scan: Scan, records: Mapping[str, StepRecord], dataset_links: Mapping[str, Path]
) -> dict[str, ExternalImage]:
    """Return the images that earlier runs compared with `scan`, according to its `records`."""
    images = {}
    for name, record in records.items():
        kind, _, method = name.partition("-")
        if kind == StepKind.COREGISTER and method != HIGH_FIELD:
            directory = Path(record.values.get("directory") or dataset_links.get(method, method))
            try:
                images[method] = find_comparison(scan, method, directory)
            except DataError:
                images[method] = ExternalImage(directory)
    return images
