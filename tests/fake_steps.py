"""Run the real commands, graphs and sinks in this process, with instant steps and no ANTs."""

import json
from collections import Counter
from concurrent.futures import Future

import numpy as np
from helpers import LOW, add_scan

from gambas_app.anatomy.registration import AtlasRegistration
from gambas_app.anatomy.structures import PAPER_TISSUES, TOTAL_INTRACRANIAL
from gambas_app.imaging.volume import Grid, Volume
from gambas_app.processing.coregister import CoregisteredImage
from gambas_app.processing.enhance import EnhancedScan
from gambas_app.processing.geometry import ScanGeometry
from gambas_app.processing.preprocess import PreprocessedScan, _read_planes
from gambas_app.processing.segment import SegmentedImage
from gambas_app.processing.template import AverageTemplate
from gambas_app.processing.training_pair import TrainingArrays

ALIGNED_GRID = Grid.from_center(np.zeros(3), (12, 12, 12))
SPACINGS = {"axial": (4, 4, 8), "coronal": (4, 8, 4), "isotropic": (4, 4, 4)}
JPEG = b"\xff\xd8 a figure \xff\xd9"


def add_noise_scan(root, name, metadata=LOW, plane="axial", seed=0):
    """Write a small scan of noise that depends on `name` and `seed`, and return its path."""
    shape = [64 // spacing for spacing in SPACINGS[plane]]
    data = np.random.default_rng([seed, *name.encode()]).random(shape, np.float32)
    affine = np.diag([*SPACINGS[plane], 1.0])
    affine[:3, 3] = -30
    return add_scan(root, name, metadata, Volume(data, affine))


def update_json(path, **fields):
    """Set `fields` in the JSON file at `path`."""
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


class InlinePool:
    """Takes the place of `WorkerPool`."""

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future

    def shutdown(self):
        """There is no process to stop."""


class FakeSteps:
    """Replaces each step through `monkeypatch`. `calls` counts them, and `hooks` run before them."""

    def __init__(self, monkeypatch):
        self.calls, self.hooks, self.flags = Counter(), {}, {}
        targets = {
            "preprocess": "processing.preprocess.preprocess_scan",
            "enhance": "processing.enhance.enhance_scan",
            "coregister": "processing.coregister.coregister_reference",
            "segment": "processing.segment.segment_image",
            "figures": "derivatives.summary.render_figures",
            "template": "processing.template.build_template",
            "pair": "processing.training_pair.prepare_training_pair",
        }
        for name, target in targets.items():
            monkeypatch.setattr(f"gambas_app.{target}", self._wrap_step(name))
        for module in ("plugin", "runner"):
            monkeypatch.setattr(f"gambas_app.workflows.{module}.WorkerPool", InlinePool)
        monkeypatch.setattr("gambas_app.reports.group._plot_charts", lambda *_: _NO_CHARTS)

    def _wrap_step(self, name):
        def run_step(*arguments):
            self.calls[name] += 1
            self.hooks.get(name, lambda: None)()
            return getattr(self, f"_fake_{name}")(*arguments)

        return run_step

    def _fake_preprocess(self, scan, templates, age_months, _interpolation, other_planes):
        template = templates.select_for_age(age_months or 0).name
        planes, flags = _read_planes(other_planes)
        head = AtlasRegistration(0, np.eye(4), np.eye(4), 0.8)
        geometry = ScanGeometry(
            template, np.eye(4), ALIGNED_GRID, [ALIGNED_GRID], list(planes), head
        )
        return PreprocessedScan(
            _make_image(scan.volume), geometry, flags | self.flags.get("preprocess", {})
        )

    def _fake_enhance(self, scan, preprocessed, *_):
        image = preprocessed.with_data(preprocessed.data**2)
        return EnhancedScan(image, scan, {"mismatch": 0.01}, self.flags.get("enhance", {}))

    def _fake_coregister(self, reference, *_):
        return CoregisteredImage(_make_image(reference.volume), ALIGNED_GRID, 0.9, {})

    def _fake_segment(self, image, segmenter, *_):
        labels = image.with_data(
            np.where(image.data > np.median(image.data), 3, 2).astype(np.int16)
        )
        volumes = dict.fromkeys((TOTAL_INTRACRANIAL, *PAPER_TISSUES), float(image.data.sum()))
        return SegmentedImage(labels, segmenter.label, volumes, self.flags.get("segment", {}), [])

    def _fake_figures(self, *_):
        return dict.fromkeys(("image-unenhanced.jpg", "image-enhanced.jpg"), JPEG)

    def _fake_template(self, paths, _age_months):
        image = Volume(np.full((20, 20, 20), len(paths), np.float32), np.diag([4.0, 4, 4, 1]))
        return AverageTemplate(image, [path.name for path in paths], {})

    def _fake_pair(self, *_):
        return TrainingArrays(np.zeros((2, 8, 8, 8), np.float16), np.full((8, 8, 8), 2))


_NO_CHARTS = {"scores_by_age": None, "bland_altman": {}}


def _make_image(volume):
    return Volume(np.resize(volume.data, ALIGNED_GRID.shape), ALIGNED_GRID.affine)
