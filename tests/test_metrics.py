"""Each metric, compared with an analytic value or an independent implementation."""

import sys
import types
from importlib.util import find_spec
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from monai.metrics import SSIMMetric, compute_average_surface_distance
from scipy.stats import mannwhitneyu
from skimage import metrics as skimage_metrics

import gambas_app
from gambas_app.assets.published import LPIPS_LAYERS
from gambas_app.evaluation import statistics
from gambas_app.evaluation.image_metrics import match_intensity, score_image
from gambas_app.evaluation.label_metrics import score_labels
from gambas_app.evaluation.lpips import Lpips
from gambas_app.imaging.separable import draw_smooth_noise

RNG = np.random.default_rng(0)
REFERENCE = 5 + draw_smooth_noise(RNG, (40, 44, 36), 4)
PREDICTION = (REFERENCE + 0.4 * RNG.standard_normal(REFERENCE.shape)).astype(np.float32)
FULL_MASK, INNER_MASK = np.ones(REFERENCE.shape, bool), np.pad(np.ones((34, 38, 30), bool), 3)


def test_score_image_matches_skimage_and_monai():
    scores = score_image(PREDICTION, REFERENCE, {"whole": FULL_MASK, "inner": INNER_MASK})["inner"]
    peak = np.percentile(REFERENCE[INNER_MASK], 99.9)
    fitted = np.polyval(
        np.polyfit(PREDICTION[INNER_MASK], REFERENCE[INNER_MASK], 1), PREDICTION
    ).astype(np.float32)
    assert scores["nrmse"] == pytest.approx(
        skimage_metrics.normalized_root_mse(REFERENCE[INNER_MASK], fitted[INNER_MASK]), rel=1e-4
    )
    assert scores["psnr"] == pytest.approx(
        skimage_metrics.peak_signal_noise_ratio(
            REFERENCE[INNER_MASK], fitted[INNER_MASK], data_range=peak
        ),
        rel=1e-4,
    )
    ssim = SSIMMetric(3, 1.0, "uniform", 7)(
        *(torch.from_numpy(data / peak)[None, None] for data in (fitted, REFERENCE))
    )
    assert scores["ssim"] == pytest.approx(ssim.item(), abs=1e-3)
    assert scores["lpips"] is None


def test_score_image_ignores_intensity_scale_and_voxels_outside_region():
    outside_changed = np.where(INNER_MASK, 700 * PREDICTION + 30, 1e5).astype(np.float32)
    assert score_image(outside_changed, REFERENCE, {"": INNER_MASK})[""] == pytest.approx(
        score_image(PREDICTION, REFERENCE, {"": INNER_MASK})[""], abs=1e-4
    )
    assert np.ptp(match_intensity(-PREDICTION, REFERENCE, FULL_MASK)[0]) == 0


def test_score_labels_matches_analytic_values_and_monai():
    prediction, reference = np.zeros((2, 20, 20, 20), np.int16)
    prediction[2:12, 2:12, 2:12], reference[4:14, 2:12, 2:12], reference[16, 16, 16] = 3, 42, 16
    scores = score_labels(prediction, reference, np.array([2.0, 1, 1]))
    expected_distance = compute_average_surface_distance(
        *(torch.from_numpy(np.isin(data, (3, 42)))[None, None] for data in (prediction, reference)),
        True,
        True,
        spacing=[2.0, 1.0, 1.0],
    )
    assert scores["cortex"] == pytest.approx(
        {"dice": 0.8, "surface_distance_mm": expected_distance.item(), "hausdorff95_mm": 4}
    )
    assert scores["left cerebral cortex"]["dice"] == 0
    assert scores["brainstem"] == {"dice": 0, "surface_distance_mm": None, "hausdorff95_mm": None}
    assert "cerebellum" not in scores


def test_lpips_matches_reference_implementation(tmp_path, monkeypatch):
    """Use the `lpips` package's linear layers, with a random AlexNet instead of torchvision's."""
    if not (spec := find_spec("lpips")):
        pytest.skip("pip install --no-deps lpips tqdm")
    torch.manual_seed(0)
    nn = torch.nn
    convs = [
        nn.Conv2d(*sizes)
        for sizes in [
            (3, 64, 11, 4, 2),
            (64, 192, 5, 1, 2),
            (192, 384, 3, 1, 1),
            (384, 256, 3, 1, 1),
            (256, 256, 3, 1, 1),
        ]
    ]
    alexnet = nn.Module()
    alexnet.features = nn.Sequential(
        *(
            layer
            for n, conv in enumerate(convs)
            for layer in (conv, nn.ReLU(), *[nn.MaxPool2d(3, 2)] * (n < 2))
        )
    )
    monkeypatch.setitem(
        sys.modules,
        "torchvision",
        types.SimpleNamespace(models=types.SimpleNamespace(alexnet=lambda **_: alexnet)),
    )
    import lpips

    layers_path = Path(spec.origin).parent / "weights/v0.1/alex.pth"
    assert LPIPS_LAYERS.matches_checksum(layers_path)
    torch.save(alexnet.state_dict(), tmp_path / "alexnet.pth")
    metric, predictions, references = (
        Lpips(tmp_path / "alexnet.pth", layers_path),
        *torch.rand(2, 3, 50, 61),
    )
    # The package loads its own layers, whose old format PyTorch's safe loader refuses.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    expected = lpips.LPIPS(verbose=False)(
        *(data[:, None].expand(-1, 3, -1, -1) for data in (predictions, references)), normalize=True
    )
    torch.testing.assert_close(metric(predictions, references), expected.flatten().detach())
    assert (
        metric.score_volumes(REFERENCE / 8, REFERENCE / 8, FULL_MASK)
        == 0
        < metric.score_volumes(PREDICTION / 8, REFERENCE / 8, FULL_MASK)
    )


def test_score_reorients_by_affine_and_rejects_different_grid():
    reference = nibabel.Nifti1Image(REFERENCE, np.eye(4))
    scores = gambas_app.score(
        nibabel.Nifti1Image(PREDICTION, np.eye(4)).as_reoriented([[1, -1], [0, 1], [2, 1]]),
        reference,
    )
    assert scores["psnr"] == pytest.approx(
        score_image(PREDICTION, REFERENCE, {"": FULL_MASK})[""]["psnr"]
    )
    assert scores["lpips"] is None and "fetch" in scores["note"]
    with pytest.raises(gambas_app.GambasError, match="not on the grid"):
        gambas_app.score(nibabel.Nifti1Image(PREDICTION, np.diag([2, 1, 1, 1])), reference)


def test_statistics_match_analytic_values():
    values = np.array([1.0, 2, 3, 4, 5])
    assert statistics.summarize_values(values) == pytest.approx(
        (5, 3, 2.5**0.5, 3 - 2.776 * 0.5**0.5, 3 + 2.776 * 0.5**0.5), abs=1e-3
    )
    assert statistics.compute_wilcoxon_p(values) == pytest.approx(2 / 2**5)
    assert statistics.compute_mann_whitney_p(values[:2], values[2:]) == pytest.approx(2 / 10)
    assert statistics.compute_agreement(values + 1, values) == pytest.approx(
        (5, 2 * 2 / (2 + 2 + 1), 1, 1, 1)
    )


def test_find_outliers_accounts_for_age_trend():
    ages = np.linspace(0, 36, 30)
    values = np.log(ages + 3) + np.random.default_rng(0).uniform(-0.05, 0.05, 30)
    values[3] = values[20]
    assert np.flatnonzero(statistics.find_outliers(values, ages)).tolist() == [3]


@pytest.mark.parametrize("decimals", [-1, 0, 6])
@pytest.mark.parametrize("shift", [0, 1, 5])
def test_mann_whitney_equals_scipy(decimals, shift):
    rng = np.random.default_rng(shift)
    first, second = rng.normal(0, 1, 9).round(decimals), rng.normal(shift, 1, 30).round(decimals)
    expected = np.nan_to_num(mannwhitneyu(first, second).pvalue, nan=1)
    assert statistics.compute_mann_whitney_p(first, second) == pytest.approx(expected)
