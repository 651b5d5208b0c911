"""Interfaces of the steps that process one scan."""

from pathlib import Path

import numpy as np
from nipype.interfaces.base import File, TraitedSpec, traits

from gambas_app.anatomy import growth
from gambas_app.anatomy.templates import resolve_templates
from gambas_app.bids.results import OWN_LABELS
from gambas_app.enhancement.models import resolve_model
from gambas_app.errors import DataError
from gambas_app.files import write_text
from gambas_app.imaging.loading import load_volume, open_image, read_grid
from gambas_app.imaging.scan import CheckedScan, read_scan
from gambas_app.imaging.volume import Volume
from gambas_app.interfaces.base import (
    BaseStepInterface,
    StepInputSpec,
    StepInterface,
    StepOutputSpec,
    read_geometry,
    read_metadata,
)
from gambas_app.interfaces.devices import reserve_device
from gambas_app.segmentation.selection import SEGMENTER_NAMES, resolve_segmenter
from gambas_app.versions import StepKind

_GEOMETRY = "the `metadata_file` of `Preprocess`"
_MIN_VOLUME_FRACTION_FOR_YEARS = 0.8  # of the typical intracranial volume at the assumed age


def load_scan(path: str) -> CheckedScan:
    """Read and check the head scan at `path`."""
    return read_scan(open_image(Path(path)))


class _ImageOutputSpec(StepOutputSpec):
    out_file = File(exists=True)


class _NetworkInputSpec(StepInputSpec):
    engine = traits.Enum("fast", "plain", usedefault=True)
    devices = traits.List(traits.Str(), ["auto"], usedefault=True, desc="any one of these is used")
    lock_directory = traits.Str(nohash=True, desc="where concurrent nodes reserve `devices`")


class _PreprocessInputSpec(StepInputSpec):
    in_file = File(mandatory=True, desc="a low-field T2w scan")
    other_planes = traits.Dict(traits.Str(), File(), desc="scans to fuse, by name")
    age_months = traits.Float(desc="default: estimated from head size")
    template = traits.Str("auto", usedefault=True, desc="as --template")
    interpolation = traits.Enum("cubic", "linear", usedefault=True)


class _PreprocessOutputSpec(_ImageOutputSpec):
    mask_file = File(exists=True, desc="the atlas's intracranial space")
    transform_file = File(exists=True, desc="the rigid transform, for antsApplyTransforms")


class Preprocess(StepInterface):
    """`preprocess_scan`: register `in_file` to its template, and resample it to 1 mm."""

    kind = StepKind.PREPROCESS
    input_spec = _PreprocessInputSpec
    output_spec = _PreprocessOutputSpec

    def run_step(self) -> None:
        from nitransforms.io.itk import ITKLinearTransform

        from gambas_app.processing.preprocess import preprocess_scan

        image, geometry, flags = preprocess_scan(
            load_scan(self.inputs.in_file),
            resolve_templates(self.inputs.template),
            self.get_input("age_months"),
            self.inputs.interpolation,
            {name: Path(path) for name, path in (self.get_input("other_planes") or {}).items()},
        )
        self.save_image("out_file", image)
        brain_mask = geometry.head.make_brain_mask(geometry.grid)
        self.save_image("mask_file", image.with_data(brain_mask.astype(np.uint8)))
        transform = ITKLinearTransform.from_ras(geometry.to_scan)
        write_text(self.get_output_path("transform_file", ".txt"), transform.to_string())
        self.save_metadata(flags, **geometry.to_json())


class _CheckAgeUnitInputSpec(TraitedSpec):
    geometry_file = File(mandatory=True, desc=_GEOMETRY)
    age = traits.Any(mandatory=True, desc="an `Age` whose unit was assumed to be years")


class _CheckAgeUnitOutputSpec(TraitedSpec):
    geometry_file = File(exists=True, desc="the input, once it has passed")


class CheckAgeUnit(BaseStepInterface):
    """Fail if the head is clearly too small for an `age` with no unit to be in years."""

    input_spec = _CheckAgeUnitInputSpec
    output_spec = _CheckAgeUnitOutputSpec

    def run_step(self) -> None:
        age, volume_ml = self.inputs.age, read_geometry(self.inputs.geometry_file).head.volume_ml
        if volume_ml < _MIN_VOLUME_FRACTION_FOR_YEARS * growth.get_typical_icv_ml(age.months):
            raise DataError(
                f"{age.source}: the age {age.value} has no unit, and a head of {volume_ml:.0f} ml is "
                "too small for that many years. Give --age-unit, or add Units to the table's JSON file."
            )
        self._results["geometry_file"] = self.inputs.geometry_file


class _EnhanceInputSpec(_NetworkInputSpec):
    in_file = File(mandatory=True, desc="the preprocessed scan")
    scan_file = File(mandatory=True, desc="the scan as acquired")
    geometry_file = File(mandatory=True, desc=_GEOMETRY)
    model = traits.Str("auto", usedefault=True, desc="as --model")
    mamba_readout = traits.Enum("published", "full", desc="as --mamba-readout")
    template = traits.Str("auto", usedefault=True, desc="gives a .pth model its axis order")
    tiling = traits.Enum("auto", "reference", usedefault=True)


class _EnhanceOutputSpec(_ImageOutputSpec):
    mismatch_file = File(exists=True, desc="where the output fails to explain `scan_file`")


class Enhance(StepInterface):
    """`enhance_scan`: enhance `in_file`, and check the result against `scan_file`."""

    kind = StepKind.ENHANCE
    input_spec = _EnhanceInputSpec
    output_spec = _EnhanceOutputSpec

    def run_step(self) -> None:
        from gambas_app.enhancement.enhancer import Enhancer
        from gambas_app.processing.enhance import enhance_scan

        inputs = self.inputs
        readout = self.get_input("mamba_readout")
        model = resolve_model(inputs.model, resolve_templates(inputs.template), readout)
        scan, preprocessed = load_scan(inputs.scan_file).volume, load_volume(Path(inputs.in_file))
        geometry = read_geometry(inputs.geometry_file)
        with reserve_device(inputs.devices, self.get_input("lock_directory")) as device:
            enhancer = Enhancer.load(model, inputs.engine, device)
            result = enhance_scan(scan, preprocessed, geometry, enhancer, inputs.tiling)
            del enhancer  # so that its GPU memory is released with the device
        self.save_image("out_file", result.image)
        self.save_image("mismatch_file", result.mismatch_map)
        self.save_metadata(result.flags, quality=result.quality)


class _CoregisterInputSpec(StepInputSpec):
    in_file = File(mandatory=True, desc="a reference scan, or another tool's image")
    fixed_file = File(mandatory=True, desc="the preprocessed scan")
    geometry_file = File(mandatory=True, desc=_GEOMETRY)


class Coregister(StepInterface):
    """`coregister_reference`: register `in_file` rigidly to `fixed_file`."""

    kind = StepKind.COREGISTER
    input_spec = _CoregisterInputSpec
    output_spec = _ImageOutputSpec

    def run_step(self) -> None:
        from gambas_app.processing.coregister import coregister_reference
        from gambas_app.processing.geometry import serialize_grid

        result = coregister_reference(
            load_scan(self.inputs.in_file),
            load_volume(Path(self.inputs.fixed_file)),
            read_geometry(self.inputs.geometry_file),
        )
        self.save_image("out_file", result.image)
        self.save_metadata(
            result.flags,
            agreement=result.agreement,
            source_grids=[serialize_grid(result.source_grid)],
            suffix="T1w" if "_T1w.nii" in Path(self.inputs.in_file).name else "T2w",
        )


class _SegmentInputSpec(_NetworkInputSpec):
    in_file = File(mandatory=True, desc="an image in the aligned space")
    geometry_file = File(mandatory=True, desc=_GEOMETRY)
    age_months = traits.Float(desc="default: estimated from head size")
    segmenter = traits.Enum([name for name in SEGMENTER_NAMES if name != "none"], usedefault=True)
    weights_file = File(desc="SynthSeg's weights; default: the fetched ones")


class Segment(StepInterface):
    """`segment_image`: label `in_file`, and measure its volumes."""

    kind = StepKind.SEGMENT
    input_spec = _SegmentInputSpec
    output_spec = _ImageOutputSpec

    def run_step(self) -> None:
        from gambas_app.processing.segment import segment_image

        inputs, weights = self.inputs, self.get_input("weights_file")
        segmenter = resolve_segmenter(inputs.segmenter, weights and Path(weights))
        image, head = load_volume(Path(inputs.in_file)), read_geometry(inputs.geometry_file).head
        age_months = self.get_input("age_months")
        with reserve_device(inputs.devices, self.get_input("lock_directory")) as device:
            result = segment_image(image, segmenter, age_months, head, inputs.engine, device)
        self.save_image("out_file", result.labels.resample_to(image.grid, "nearest"))
        self.save_metadata(
            result.flags,
            segmenter=result.segmenter,
            volumes_mm3=result.volumes_mm3,
            doubtful_regions=result.doubtful_regions,
        )


class _ComputeMetricsInputSpec(StepInputSpec):
    in_file = File(desc="the image to score; a T1w, or one with a T1w reference, is not scored")
    in_metadata_file = File(desc="its `Coregister` metadata, if any")
    labels_file = File(desc="its labels")
    reference_file = File(mandatory=True, desc="the coregistered reference scan")
    reference_metadata_file = File(mandatory=True, desc="its `Coregister` metadata")
    reference_labels_file = File(desc="its labels")
    geometry_file = File(mandatory=True, desc=_GEOMETRY)


class ComputeMetrics(StepInterface):
    """`compute_metrics`: score `in_file` and its labels against the reference's."""

    kind = StepKind.SCORE
    input_spec = _ComputeMetricsInputSpec
    output_spec = StepOutputSpec

    def run_step(self) -> None:
        from gambas_app.processing.geometry import parse_grid
        from gambas_app.processing.metrics import compute_metrics

        metadata_file = self.get_input("in_metadata_file")
        reference = read_metadata(self.inputs.reference_metadata_file).values
        suffix = read_metadata(metadata_file).values["suffix"] if metadata_file else "T2w"
        is_t1w = "T1w" in (suffix, reference["suffix"])
        metrics = compute_metrics(
            read_geometry(self.inputs.geometry_file),
            parse_grid(reference["source_grids"][0]),
            None if is_t1w else self._load_pair("in_file", "reference_file"),
            self._load_pair("labels_file", "reference_labels_file"),
        )
        self.save_metadata({}, **metrics)

    def _load_pair(self, first: str, second: str) -> tuple[Volume, Volume] | None:
        paths = self.get_input(first), self.get_input(second)
        return (load_volume(Path(paths[0])), load_volume(Path(paths[1]))) if all(paths) else None


class _ResampleToScanInputSpec(StepInputSpec):
    in_file = File(mandatory=True, desc="the enhanced image")
    unenhanced_labels_file = File()
    enhanced_labels_file = File()
    unenhanced_synthseg_labels_file = File()
    enhanced_synthseg_labels_file = File()
    scan_file = File(mandatory=True, desc="the scan as acquired")
    geometry_file = File(mandatory=True, desc=_GEOMETRY)


class _ResampleToScanOutputSpec(_ImageOutputSpec):
    out_unenhanced_labels_file = File(exists=True)
    out_enhanced_labels_file = File(exists=True)
    out_unenhanced_synthseg_labels_file = File(exists=True)
    out_enhanced_synthseg_labels_file = File(exists=True)


class ResampleToScan(StepInterface):
    """`resample_to_scan`: make `in_file` and the label maps overlay `scan_file`."""

    kind = StepKind.RESAMPLE
    input_spec = _ResampleToScanInputSpec
    output_spec = _ResampleToScanOutputSpec

    def run_step(self) -> None:
        from gambas_app.processing.resample import resample_to_scan

        to_scan = read_geometry(self.inputs.geometry_file).to_scan
        grid = read_grid(open_image(Path(self.inputs.scan_file)))
        self.save_image(
            "out_file", resample_to_scan(load_volume(Path(self.inputs.in_file)), to_scan, grid)
        )
        for field in OWN_LABELS.values():
            if path := self.get_input(field):
                labels = resample_to_scan(load_volume(Path(path)), to_scan, grid, is_label_map=True)
                self.save_image(f"out_{field}", labels)
        self.save_metadata({})
