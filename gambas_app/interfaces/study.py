"""Interfaces of the steps behind `train` and `template`."""

from pathlib import Path

import numpy as np
from nipype.interfaces.base import File, traits

from gambas_app.anatomy.templates import resolve_templates
from gambas_app.files import write_atomically, write_json
from gambas_app.interfaces.base import StepInputSpec, StepInterface, StepOutputSpec
from gambas_app.interfaces.scan import load_scan
from gambas_app.versions import StepKind


class _PrepareTrainingPairInputSpec(StepInputSpec):
    low_field_files = traits.List(File(), desc="planes; none: simulate one")
    high_field_file = File(mandatory=True)
    age_months = traits.Float(desc="default: estimated from head size")
    template = traits.Str("auto", usedefault=True, desc="as --template")
    scaling = traits.Enum("minmax", "percentile", usedefault=True)
    interpolation = traits.Enum("linear", "cubic", usedefault=True)
    seed = traits.Int(desc="of a simulated scan; default: 0")


class _PrepareTrainingPairOutputSpec(StepOutputSpec):
    images_file = File(exists=True, desc="the input and the target, as .npy")
    regions_file = File(exists=True, desc="the field of view and the brain, as .npz")


class PrepareTrainingPair(StepInterface):
    """`prepare_training_pair`: align `low_field_files` with `high_field_file`."""

    kind = StepKind.TRAINING_PAIR
    input_spec = _PrepareTrainingPairInputSpec
    output_spec = _PrepareTrainingPairOutputSpec

    def run_step(self) -> None:
        from gambas_app.processing.training_pair import prepare_training_pair

        inputs = self.inputs
        arrays = prepare_training_pair(
            [load_scan(path).volume for path in self.get_input("low_field_files") or []],
            load_scan(inputs.high_field_file).volume,
            resolve_templates(inputs.template),
            self.get_input("age_months"),
            inputs.scaling,
            inputs.interpolation,
            self.get_input("seed") or 0,
        )
        with write_atomically(self.get_output_path("images_file", ".npy")) as path:
            np.save(path, arrays.images)
        with write_atomically(self.get_output_path("regions_file", ".npz")) as path:
            np.savez_compressed(path, regions=arrays.regions)
        self.save_metadata({})


class _BuildTemplateInputSpec(StepInputSpec):
    in_files = traits.List(
        File(), mandatory=True, desc="high-field T2w scans, one for each subject"
    )
    age_months = traits.Float(mandatory=True, desc="their typical age")


class _BuildTemplateOutputSpec(StepOutputSpec):
    out_file = File(exists=True, desc="the template; undefined if no scan is usable")
    sidecar_file = File(exists=True, desc="JSON with the `Sources`, and the scans `LeftOut`")


class BuildTemplate(StepInterface):
    """`build_template`: average `in_files` into an unbiased template."""

    kind = StepKind.TEMPLATE
    input_spec = _BuildTemplateInputSpec
    output_spec = _BuildTemplateOutputSpec

    def run_step(self) -> None:
        from gambas_app.processing.template import build_template

        template = build_template(list(map(Path, self.inputs.in_files)), self.inputs.age_months)
        if template.image:
            self.save_image("out_file", template.image)
        sidecar = {"Sources": template.sources, "LeftOut": template.excluded}
        write_json(self.get_output_path("sidecar_file", ".json"), sidecar)
        self.save_metadata({})
