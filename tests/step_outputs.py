"""Each step's output on fixed inputs, reduced to a sample of its values.

After incrementing a version in gambas_app/versions.py, record that step's new output:

    python tests/step_outputs.py
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from helpers import TINY
from released_study import extract_released_study
from scipy import ndimage, special

from gambas_app.anatomy.structures import PAPER_TISSUES
from gambas_app.anatomy.templates import STARTER
from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import resolve_model
from gambas_app.imaging.loading import load_volume, open_image
from gambas_app.imaging.scan import read_scan
from gambas_app.imaging.volume import Volume
from gambas_app.networks.generator import Generator
from gambas_app.processing.coregister import coregister_reference, resample_reference
from gambas_app.processing.enhance import enhance_as_stored, enhance_scan
from gambas_app.processing.geometry import ScanGeometry
from gambas_app.processing.metrics import compute_metrics
from gambas_app.processing.preprocess import preprocess_scan, resample_scans
from gambas_app.processing.resample import resample_to_scan
from gambas_app.processing.segment import segment_image
from gambas_app.processing.template import build_template
from gambas_app.processing.training_pair import prepare_training_pair
from gambas_app.segmentation.selection import resolve_segmenter
from gambas_app.segmentation.unet import build_segmentation
from gambas_app.versions import StepKind, get_step_version

RECORDED_OUTPUTS = Path(__file__).parent / "step_outputs.json"
_SAMPLE_SIZE = 120


def sample_values(data):
    """Return voxels at fixed relative positions near the centre of `data`."""
    positions = np.random.default_rng(0).uniform(0.3, 0.7, (3, _SAMPLE_SIZE))
    indices = (positions * np.array(data.shape)[:, None]).astype(int)
    return data[*indices].tolist()


class StepRunner:
    """Runs each step alone, on the files of the released study in `root`."""

    def __init__(self, root):
        self.root = extract_released_study(root).root
        record = next(self.root.glob("out/sub-01/records/*/register.stage.json"))
        self.geometry = ScanGeometry.from_json(json.loads(record.read_text())["values"])
        self.scan = self._read_scan("bids/sub-01/anat/*axi_T2w.nii.gz")
        self.reference = self._read_scan("other/*.nii.gz")

    def run_step(self, kind):
        """Return named lists of values from the output of the step of `kind`.

        A name starts with "registered" if its values depend on a registration in that step.
        """
        return getattr(self, f"_run_{kind.name.lower()}")()

    def _read_scan(self, pattern):
        return read_scan(open_image(next(self.root.glob(pattern))))

    def _load_derivative(self, name):
        return load_volume(next(self.root.glob(f"out/sub-01/anat/*aligned_{name}.nii.gz")))

    def _run_preprocess(self):
        path = next(self.root.glob("bids/sub-01/anat/*cor_T2w.nii.gz"))
        result = preprocess_scan(self.scan, STARTER, 0, other_planes={"coronal": path})
        planes = [
            volume.apply_transform(self.geometry.from_scan)
            for volume in (self.scan.volume, load_volume(path))
        ]
        return {
            "registered image": sample_values(result.image.data),
            "registered fit": [result.geometry.head.score],
            "interpolated": sample_values(
                resample_scans(planes[:1], self.geometry.grid, "cubic").data
            ),
            "fused": sample_values(resample_scans(planes, self.geometry.grid, "cubic").data),
        }

    def _run_enhance(self):
        starter = Enhancer.load(resolve_model("starter", None), device="cpu")
        result = enhance_scan(
            self.scan.volume, self._load_derivative("desc-preproc_T2w"), self.geometry, starter
        )
        # That head fits one patch, so a narrow model with normalisation also runs on two.
        torch.manual_seed(0)
        architecture = TINY.model_copy(update={"correction": False, "norm": "instance"})
        info = starter.info.model_copy(update={"architecture": architecture, "restoring": False})
        enhancer = Enhancer(Generator(architecture).eval(), info, torch.device("cpu"))
        noise = Volume(np.random.default_rng(0).random((176, 16, 16), np.float32), np.eye(4))
        blended = np.array(sample_values(enhance_as_stored(noise, enhancer, "auto").data))
        return {
            "starter": sample_values(result.image.data),
            "blended": (blended - blended.mean()).tolist(),
            "quality": [result.quality["mismatch"] * 10, result.quality["sharpness"]],
        }

    def _run_coregister(self):
        result = coregister_reference(
            self.reference, self._load_derivative("desc-preproc_T2w"), self.geometry
        )
        return {
            "registered image": sample_values(result.image.data),
            "registered fit": [result.agreement],
            "interpolated": sample_values(
                resample_reference(self.reference.volume, self.geometry.grid).data
            ),
        }

    def _run_segment(self):
        image = self._load_derivative("desc-highfield_T2w")
        result = segment_image(image, resolve_segmenter("atlas"), 0, self.geometry.head)
        # The network's weights are identified by their hash, so fixed probabilities stand for them.
        logits = np.random.default_rng(0).normal(0, 8, (16, 16, 16, 19))
        probabilities = special.softmax(ndimage.gaussian_filter(logits, (0.7, 0.7, 0.7, 0)), -1)
        volume = Volume(probabilities.astype(np.float32), np.diag([2.0, 2, 2, 1]))
        labeled = build_segmentation(volume, volume.grid.with_spacing(1.0)).get_volumes_mm3()
        return {
            **{f"registered {region}": [result.volumes_mm3[region]] for region in PAPER_TISSUES},
            "registered unet volumes": [labeled[region] for region in PAPER_TISSUES],
        }

    def _run_score(self):
        images, labels = (
            tuple(self._load_derivative(name.format(desc)) for desc in ("preproc", "highfield"))
            for name in ("desc-{}_T2w", "seg-atlas_desc-{}_dseg")
        )
        metrics = compute_metrics(self.geometry, self.geometry.source_grids[0], images, labels)
        return {
            metric: [scores[metric] for scores in list(table.values())[:8]]
            for table in metrics.values()
            for metric, value in next(iter(table.values())).items()
            if value is not None
        }

    def _run_resample(self):
        arguments = self.geometry.to_scan, self.scan.volume.grid
        image = resample_to_scan(self._load_derivative("desc-tiny_T2w"), *arguments)
        labels = resample_to_scan(
            self._load_derivative("seg-atlas_desc-tiny_dseg"), *arguments, is_label_map=True
        )
        return {"image": sample_values(image.data), "labels": sample_values(labels.data)}

    def _run_training_pair(self):
        arrays = prepare_training_pair(
            [self.scan.volume], self.reference.volume, STARTER, 0, "minmax", "linear"
        )
        return {
            "registered input": sample_values(arrays.images[0]),
            "registered target": sample_values(arrays.images[1]),
        }

    def _run_template(self):
        paths = [
            next(self.root.glob(pattern))
            for pattern in ("other/*.nii.gz", "bids/sub-01/anat/*axi_T2w.nii.gz")
        ]
        return {"registered image": sample_values(build_template(paths, 0).image.data)}


VERSIONED_KINDS = [kind for kind in StepKind if kind != StepKind.SUMMARIZE]


def main():
    """Record the output of each step whose version has none. A recorded output is never replaced."""
    recorded = json.loads(RECORDED_OUTPUTS.read_text()) if RECORDED_OUTPUTS.exists() else {}
    with tempfile.TemporaryDirectory() as directory:
        runner = StepRunner(Path(directory))
        for kind in VERSIONED_KINDS:
            if recorded.get(kind, {}).get("version", 0) < get_step_version(kind):
                values = {
                    name: [float(f"{value:.7g}") for value in each]
                    for name, each in runner.run_step(kind).items()
                }
                recorded[kind] = {"version": get_step_version(kind), "values": values}
    lines = (f"{json.dumps(kind)}: {json.dumps(entry)}" for kind, entry in recorded.items())
    RECORDED_OUTPUTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
