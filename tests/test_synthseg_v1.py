"""SynthSeg 1.0: its real weights, and the n/a of every figure that needs the CSF outside the brain."""

import json
import math
import re
from unittest import mock

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fake_steps import add_noise_scan
from helpers import HIGH, get_public_data, write_ages, write_file
from studies import Study

import gambas_app
from gambas_app.anatomy.structures import CONTRALATERAL_LABELS, TISSUE_GROUPS
from gambas_app.assets.published import SYNTHSEG_V1
from gambas_app.cli import tools
from gambas_app.config import RunConfig, Selection
from gambas_app.derivatives.settings import record_settings, resolve_methods
from gambas_app.evaluation.label_metrics import compute_dice
from gambas_app.imaging.loading import load_volume, save_volume
from gambas_app.imaging.volume import Grid, Volume
from gambas_app.processing.segment import SegmentedImage
from gambas_app.segmentation.plausibility import check_volume_plausibility
from gambas_app.segmentation.result import Segmentation
from gambas_app.segmentation.selection import resolve_segmenter
from gambas_app.segmentation.synthseg import VERSION_1_LABELS, SynthSegSegmenter

UNDEFINED_REGIONS = {"total intracranial", "all CSF", "other CSF", "csf"}


def make_volumes_mm3(cortex_mm3=250e3):
    structure_mm3 = dict.fromkeys(VERSION_1_LABELS[1:], 8e3)
    structure_mm3 |= {2: 200e3, 41: 200e3, 3: cortex_mm3, 42: cortex_mm3}
    return Segmentation(None, structure_mm3).get_volumes_mm3()


def test_real_weights_recover_every_structure(tmp_path, capsys):
    weights = get_public_data("synthseg/synthseg_1.0.h5")
    assert SYNTHSEG_V1.matches_checksum(weights)
    # Scaled to the size of an infant's, the brain fits the network's smallest input.
    label_map = load_volume(get_public_data("label_maps/training_seg_18.nii.gz"))
    label_map = label_map.apply_transform(np.diag([0.75, 0.75, 0.75, 1]))
    points = label_map.grid.to_world(np.argwhere(np.isin(label_map.data, TISSUE_GROUPS["cortex"])))
    grid = Grid.from_center((points.min(0) + points.max(0)) / 2, (128, 128, 128))
    reference = label_map.resample_to(grid, "nearest")
    rng = np.random.default_rng(0)
    intensities = rng.uniform(20, 255, int(reference.data.max()) + 1)
    for label, contralateral in CONTRALATERAL_LABELS.items():
        intensities[label] = intensities[contralateral]
    data = intensities[reference.data.astype(int)] + rng.normal(0, 3, grid.shape)
    save_volume(reference.with_data(data.astype(np.float32)), tmp_path / "in.nii.gz")

    paths = [str(tmp_path / name) for name in ("in.nii.gz", "labels.nii.gz", "volumes.tsv")]
    options = ["--segmenter", "synthseg", "--fast", "--synthseg-weights", str(weights.parent)]
    assert tools.main(["segment", *paths[:2], "--volumes", paths[2], *options]) == 0
    messages = capsys.readouterr().err
    assert "Segmenter: synthsegfastv1." in messages and "flagged" not in messages
    labels = load_volume(tmp_path / "labels.nii.gz").data
    dice = {n: compute_dice(labels == n, reference.data == n) for n in VERSION_1_LABELS[1:]}
    assert min(dice.values()) > 0.5 and np.median(list(dice.values())) > 0.8
    rows = [line.split("\t") for line in (tmp_path / "volumes.tsv").read_text().splitlines()[1:]]
    assert {row[0] for row in rows if row[1] == "n/a"} == UNDEFINED_REGIONS


def test_flip_averaging_swaps_sides_of_version_1_channels():
    def predict_left_accumbens(image):  # 26 is the first label after the missing 24
        posteriors = torch.zeros(1, len(VERSION_1_LABELS), *image.shape[2:])
        posteriors[:, VERSION_1_LABELS.index(26)] = 1
        return posteriors

    network = torch.nn.Module()
    network.forward = predict_left_accumbens
    segmenter = SynthSegSegmenter(
        network, torch.device("cpu"), False, False, labels=VERSION_1_LABELS
    )
    center = segmenter.predict_posteriors(torch.zeros(5, 5, 5))[:, 2, 2, 2].tolist()
    posteriors = {
        label: value for label, value in zip(VERSION_1_LABELS, center, strict=True) if value
    }
    assert posteriors == pytest.approx({26: 0.5, 58: 0.5})


@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("center", [(45, 66, 50), (20, 115, 80)])
def test_cropping_to_brain_keeps_labels_of_pooling_network(is_fast, center):
    def predict_bright_blocks(image):
        shapes.append(image.shape[2:])
        is_bright = F.interpolate(F.avg_pool3d(image, 16), scale_factor=16)[:, 0] > 0.3
        posteriors = torch.zeros(1, 2, *image.shape[2:])
        posteriors[:, 0], posteriors[:, 1] = ~is_bright, is_bright
        return posteriors

    network, shapes = torch.nn.Module(), []
    network.forward = predict_bright_blocks
    segmenter = SynthSegSegmenter(network, torch.device("cpu"), False, is_fast, labels=(0, 16))
    grid = Grid((91, 137, 100), np.eye(4))
    image = Volume(np.float32(np.linalg.norm(grid.get_points() - center, axis=-1) < 19), np.eye(4))
    brain_points, image = np.argwhere(image.data), image.reorient("PIL")
    with mock.patch("gambas_app.segmentation.synthseg._keep_largest_components"):
        whole, cropped = (segmenter.segment(image, points) for points in (None, brain_points))
    assert math.prod(shapes[-1]) < math.prod(shapes[0]) / 4 and whole.labels.data.any()
    assert (cropped.labels.data == whole.labels.data).all()
    assert cropped.structure_mm3 == pytest.approx(whole.structure_mm3)


def test_resolve_segmenter_prefers_version_2(tmp_path, monkeypatch):
    monkeypatch.setenv("GAMBAS_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FREESURFER_HOME", str(tmp_path))
    version_1 = write_file(tmp_path / "home/synthseg_1.0.h5", "")
    assert resolve_segmenter("synthseg").path == version_1
    with pytest.raises(gambas_app.GambasError, match=r"robust_2\.0\.h5: has not been"):
        resolve_segmenter("synthseg-robust")
    version_2 = write_file(tmp_path / "models/synthseg_2.0.h5", "")
    assert resolve_segmenter("synthseg").path == version_2
    assert resolve_segmenter("synthseg", version_1.parent).path == version_1


def test_plausibility_is_checked_without_total():
    assert check_volume_plausibility(make_volumes_mm3()) == {}
    assert "cortex is" in check_volume_plausibility(make_volumes_mm3(40e3))["odd-volumes"]


@pytest.mark.parametrize("reference_label", [0, 24])
def test_score_is_undefined_if_either_map_lacks_other_csf(reference_label):
    prediction = np.repeat(np.array([2, 41, 4, 0], np.int16), 128).reshape(8, 8, 8)
    reference = np.where(prediction, prediction, reference_label).astype(np.int16)
    images = [nibabel.Nifti1Image(data, np.eye(4)) for data in (prediction, reference)]
    scores = gambas_app.score(*images, labels=True)["labels"]
    assert scores["ventricles"]["dice"] == 1
    undefined_regions = {name for name, values in scores.items() if values["dice"] is None}
    assert undefined_regions == UNDEFINED_REGIONS - {"total intracranial"}


def test_study_keeps_version_1_after_version_2_is_fetched(tmp_path, monkeypatch):
    monkeypatch.setenv("GAMBAS_HOME", str(tmp_path / "home"))
    version_1 = write_file(tmp_path / "home/synthseg_1.0.h5", "1.0")
    config = RunConfig(Selection(tmp_path / "bids"), tmp_path / "out")
    record_settings(resolve_methods(config).settings, config.output_directory)
    write_file(tmp_path / "home/synthseg_2.0.h5", "2.0")
    assert resolve_methods(config).synthseg.path == version_1


def test_study_reports_undefined_figures_as_missing(tmp_path, fake_steps, monkeypatch):
    def segment_image(image, *_):
        labels = image.with_data(
            np.where(image.data > np.median(image.data), 3, 4).astype(np.int16)
        )
        return SegmentedImage(labels, "synthsegv1", make_volumes_mm3(), {}, [])

    monkeypatch.setattr("gambas_app.processing.segment.segment_image", segment_image)
    study = Study(tmp_path)
    add_noise_scan(study.dataset, "sub-01_acq-axi")
    add_noise_scan(study.dataset, "sub-01_acq-ref", HIGH, "isotropic")
    write_ages(study.dataset, **{"01": 6})
    assert study.run_level("participant") == 0
    study.run_group()

    volumes, metrics = study.read_table("volumes"), study.read_table("metrics")
    assert set(volumes.region[volumes.volume_ml.isna()]) == UNDEFINED_REGIONS
    dice = metrics[metrics.metric == "dice"].groupby("region").value.count()
    assert dice["all CSF"] == 0 and dice["ventricles"] == 2
    for name in ("summary", "tests", "agreement"):
        regions = set(study.read_table(name).region)
        assert "ventricles" in regions and not regions & UNDEFINED_REGIONS
    sidecar = next(study.output.rglob("*_seg-synthsegv1_*_dseg.json"))
    assert "synthsegv1" in json.loads(sidecar.read_text())["Description"]
    page = (study.output / "sub-01.html").read_text()
    assert "SynthSeg 1.0" in page
    for region in UNDEFINED_REGIONS:
        rows = "".join(re.findall(rf"<tr><td>{region}</td>(.*?)</tr>", page, re.DOTALL))
        assert set(re.findall("<td[^>]*>(.*?)</td>", rows)) == {"n/a"}
