"""The segmentation network: its labels on real and simulated scans, and its training."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from helpers import get_public_data

from gambas_app.anatomy.registration import register_to_atlas
from gambas_app.anatomy.structures import CONTRALATERAL_LABELS, STRUCTURES, TISSUE_GROUPS
from gambas_app.anatomy.tissues import Tissue
from gambas_app.assets.files import UNET_WEIGHTS
from gambas_app.evaluation.label_metrics import compute_dice
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.volume import Volume
from gambas_app.networks.fast.segmenter import accelerate_segmenter
from gambas_app.networks.segmenter import (
    CLASS_COUNT,
    GRID_SHAPE,
    SegmenterNetwork,
    compute_overviews,
)
from gambas_app.processing.segment import segment_image
from gambas_app.segmentation.selection import resolve_segmenter
from gambas_app.segmentation.unet import UnetSegmenter, build_segmentation, choose_unbiased_classes
from gambas_app.segmentation.unet_input import get_maturity
from gambas_app.training.segmenter_samples import LabeledHeadDataset
from gambas_app.training.segmenter_trainer import Stage, train_stage

RECIPE = tomllib.loads((Path(__file__).parents[1] / "scripts/unet.toml").read_text())


@pytest.fixture(scope="module")
def neonatal_average():
    """The average of real 64 mT newborns, its registration, its segmentation and its tissues."""
    image = load_volume(get_public_data("neonatal_64mT/average_T2w.nii.gz"))
    registration = register_to_atlas(image, 0)
    segmentation = UnetSegmenter.load(UNET_WEIGHTS, device="cpu").segment(image, registration, 0)
    tissues = load_volume(get_public_data("neonatal_64mT/average_tissue.nii.gz"))
    return image, registration, segmentation, tissues.resample_to(image.grid, "nearest").data


def test_real_newborn_average_has_small_cerebellum(neonatal_average):
    *_, segmentation, tissues = neonatal_average
    expected = np.isin(tissues, (12, 13, 14))
    actual = np.isin(segmentation.labels.data, TISSUE_GROUPS["cerebellum"])
    assert actual.sum() == pytest.approx(expected.sum(), rel=0.15)
    assert compute_dice(actual, expected) > 0.85


def test_volumes_are_counts_of_labels(neonatal_average):
    segmentation = neonatal_average[2]
    volumes_mm3, labels = segmentation.get_volumes_mm3(), segmentation.labels
    for label in STRUCTURES.keys() - {5, 44}:
        expected = (labels.data == label).sum() * labels.grid.voxel_mm3
        assert volumes_mm3[STRUCTURES[label]] == pytest.approx(expected) and expected > 0


def test_mirrored_image_gives_contralateral_labels(neonatal_average):
    image, registration, segmentation, _ = neonatal_average
    mirror = registration.affine @ np.diag([-1.0, 1, 1, 1]) @ np.linalg.inv(registration.affine)
    mirrored = UnetSegmenter.load(UNET_WEIGHTS, device="cpu").segment(
        image.apply_transform(mirror), registration, 0
    )
    lookup_table = np.array([CONTRALATERAL_LABELS.get(label, label) for label in range(61)])
    labels = segmentation.labels
    assert (lookup_table[mirrored.labels.data] == labels.data)[labels.data > 0].mean() > 0.99
    left, right = (labels.grid.to_world(np.argwhere(labels.data == n)).mean(0)[0] for n in (2, 41))
    assert left + 20 < right


def test_network_takes_exact_age_not_that_of_template(neonatal_average, monkeypatch):
    image, registration, *_ = neonatal_average

    def raise_maturity(_segmenter, _normalized, maturity):
        raise ValueError(maturity)

    monkeypatch.setattr(UnetSegmenter, "compute_probabilities", raise_maturity)
    with pytest.raises(ValueError) as caught:
        segment_image(image, resolve_segmenter("unet"), 0.45, registration)
    assert caught.value.args[0] == get_maturity(0.45) > get_maturity(registration.age_months)


def test_fast_engine_matches_plain():
    network = UnetSegmenter.load(UNET_WEIGHTS, "plain", "cpu").network
    images = torch.randn(1, *GRID_SHAPE, generator=torch.Generator().manual_seed(0)) / 3
    box = (slice(40, 72), slice(64, 104), slice(56, 80))
    arguments = compute_overviews(images), torch.tensor([0.3]), network.compute_positions(), [box]
    expected, actual = (
        each(images[(..., *box)], *arguments).features
        for each in (network, accelerate_segmenter(network))
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max())


def test_skipping_background_blocks_keeps_labels(neonatal_average, monkeypatch):
    image, registration, segmentation, _ = neonatal_average
    monkeypatch.setattr(
        UnetSegmenter, "_find_brain_blocks", lambda _, features: torch.ones(features.shape[:3])
    )
    expected = UnetSegmenter.load(UNET_WEIGHTS, device="cpu").segment(image, registration, 0).labels
    assert (segmentation.labels.data == expected.data)[expected.data > 0].mean() > 0.999


def test_unbiased_classes_keep_volume_of_uncertain_structure():
    probability = np.random.default_rng(0).beta(1, 3, 20_000).astype(np.float32)
    classes = choose_unbiased_classes(np.column_stack([1 - probability, probability]))
    assert (probability > 0.5).sum() < 0.6 * probability.sum()
    assert classes.sum() == pytest.approx(probability.sum(), rel=0.02)
    assert probability[classes == 1].min() > probability[classes == 0].max()


def test_stray_voxels_are_relabelled_or_removed():
    tissues = np.zeros((30, 30, 30), int)
    tissues[2:22, 2:22, 2:22], tissues[4:10, 4:10, 4:10] = Tissue.WHITE, Tissue.THALAMUS
    tissues[18, 18, 18], tissues[27, 27, 27] = Tissue.THALAMUS, Tissue.CORTEX
    probabilities = np.eye(CLASS_COUNT + 1, dtype=np.float32)[tissues]
    probabilities[18, 18, 18, [Tissue.THALAMUS, Tissue.WHITE]] = 0.8, 0.2
    volume = Volume(probabilities, np.eye(4))
    labels = build_segmentation(volume, volume.grid).labels.data
    assert (labels[18, 18, 18], labels[27, 27, 27], (labels == 10).sum()) == (2, 0, 216)


def test_shipped_weights_record_every_stage_of_recipe():
    with safetensors.safe_open(UNET_WEIGHTS, "pt") as file:
        assert int(file.metadata()["stages"]) == len([Stage(**each) for each in RECIPE["stages"]])
    assert UNET_WEIGHTS.stat().st_size < 15e6


def test_training_lowers_loss_and_resumes(tmp_path, monkeypatch):
    paths = [get_public_data("label_maps/training_seg_01.nii.gz")]
    head = LabeledHeadDataset(paths, tmp_path / "unused.npz", seed=2, enhanced_fraction=0)[1]
    is_white, x = head.classes == Tissue.WHITE, torch.arange(GRID_SHAPE[0])[:, None, None]
    assert (head.is_right == (x >= GRID_SHAPE[0] / 2))[is_white].float().mean() > 0.9
    assert (
        head.images[1][head.classes == Tissue.LATERAL_VENTRICLE].mean()
        > head.images[1][is_white].mean()
    )

    sizes = {"steps": 6, "crop_size": 16, "initial_heads": 1, "pooled_heads": 1}
    stage = Stage(**RECIPE["stages"][0] | sizes | {"optimiser": {"kind": "muon", "rate": 3e-3}})
    monkeypatch.setattr("gambas_app.training.segmenter_trainer._CHECKPOINT_SECONDS", 0)

    def train_network(name, stop_step=None):
        def record_loss(step, loss):
            losses.append(loss)
            if step == stop_step:
                raise KeyboardInterrupt

        torch.manual_seed(0)
        network, losses = SegmenterNetwork(), []
        train_stage(network, stage, [head] * 3, tmp_path / name, 0, record_loss)
        return losses

    losses = train_network("whole.pt")
    with pytest.raises(KeyboardInterrupt):
        train_network("interrupted.pt", stop_step=4)
    assert train_network("interrupted.pt") == pytest.approx(losses[4:]) and losses[-1] < losses[0]
