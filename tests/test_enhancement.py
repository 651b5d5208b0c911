"""Tiling, blending, test-time flip augmentation, device fallback and the `enhance` interfaces."""

import math
from functools import lru_cache

import nibabel
import numpy as np
import pytest
import torch
from helpers import get_public_data, save_identity_model
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import gambas_app
from gambas_app.cli import tools
from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import resolve_model
from gambas_app.enhancement.tiling import CUBES, PatchLimits, pad_volume, plan_tiles
from gambas_app.imaging.loading import make_nifti_image, read_volume, save_volume
from gambas_app.imaging.volume import Grid, Volume
from gambas_app.networks.architecture import Architecture
from gambas_app.networks.model_info import read_model_info


@lru_cache(maxsize=1)
def draw_background(shape):
    """Return Rayleigh noise just above -1. Cached, because consecutive calls share `shape`."""
    return (np.random.default_rng(0).rayleigh(0.02, shape) - 1).astype(np.float32)


def make_head_phantom(shape, extent):
    """Return an ellipsoid of `extent` voxels on a noisy background in [-1, 1], and its mask."""
    axes = np.ogrid[tuple(slice(n) for n in shape)]
    head_mask = (
        sum(((axis - n / 2) / (e / 2)) ** 2 for axis, n, e in zip(axes, shape, extent, strict=True))
        < 1
    )
    return head_mask + draw_background(shape), head_mask


def test_plan_tiles_returns_expected_patch_counts():
    volume, _ = make_head_phantom((144, 256, 256), (135, 170, 160))
    assert len(plan_tiles(pad_volume(volume, "reference"), "reference")) == 50
    assert len(plan_tiles(volume, "auto")) == 8
    assert len(plan_tiles(volume, "auto", PatchLimits(64, 2_600_000))) == 2
    assert len(plan_tiles(make_head_phantom((144, 256, 256), (100, 115, 110))[0], "auto")) == 1


@pytest.mark.parametrize("limits", [CUBES, PatchLimits(128, 2_600_000), PatchLimits(64, 4_000_000)])
@settings(max_examples=6)
@given(st.tuples(*[st.integers(90, 240)] * 3))
def test_auto_tiles_cover_head_with_minimum_overlap(limits, extent):
    volume, head_mask = make_head_phantom((244, 244, 244), extent)
    tiles, weight_sum = plan_tiles(volume, "auto", limits), np.zeros_like(volume)
    for tile in tiles:
        weight_sum[tile.slices] += tile.compute_weights()
    assert weight_sum[head_mask].min() > 0.9
    (patch_shape,) = {volume[tile.slices].shape for tile in tiles}
    assert min(patch_shape) >= limits.min_size and math.prod(patch_shape) <= limits.max_voxel_count
    for axis, patch_size in enumerate(patch_shape):
        starts = sorted({tile.corner[axis] for tile in tiles})
        assert patch_size % 4 == 0 and (np.diff(starts) <= patch_size - 32).all()


@pytest.mark.parametrize(
    ("architecture", "expected_shapes"),
    [
        (Architecture(transformer=(2,)), [(128, 128, 128)] * 8),
        (Architecture(width=16), [(144, 128, 128)] * 4),
        (Architecture(width=16, norm="none"), [(144, 176, 148)]),
    ],
)
def test_patch_shape_follows_architecture(tiny_model, architecture, expected_shapes):
    shapes, network = [], torch.nn.Identity()
    network.register_forward_hook(lambda _, __, output: shapes.append(output.shape[2:]))
    info = read_model_info(tiny_model).model_copy(update={"architecture": architecture})
    volume, head_mask = make_head_phantom((160, 175, 160), (135, 172, 140))
    output = Enhancer(network, info, torch.device("cpu")).enhance_scaled(volume)
    assert np.allclose(output[head_mask], volume[head_mask], atol=1e-6)
    assert shapes == expected_shapes


def test_flip_augmentation_averages_opposite_orientations(tiny_model):
    class ShiftNetwork(torch.nn.Module):
        def forward(self, image):
            return image.roll((1, 2, 3), (2, 3, 4))

    info = read_model_info(tiny_model).model_copy(update={"mirrored": True})
    volume = make_head_phantom((128, 200, 128), (60, 200, 60))[0]
    output = Enhancer(ShiftNetwork(), info, torch.device("cpu")).enhance_scaled(volume)
    expected = sum(np.roll(volume, (n, 2 * n, 3 * n), (0, 1, 2)) for n in (1, -1)) / 2
    assert np.allclose(output[:, 10:70], expected[:, 10:70], atol=1e-6)
    assert np.allclose(output[:, 130:190], expected[:, 130:190], atol=1e-6)


class CallCountingNetwork(torch.nn.Module):
    """Returns a constant patch whose value increases by 1 with each call."""

    call_count = 0

    def forward(self, image):
        self.call_count += 1
        return torch.full_like(image, self.call_count)


def test_blending_is_continuous_across_patches(tiny_model):
    info = read_model_info(tiny_model).model_copy(update={"architecture": Architecture()})
    enhancer = Enhancer(CallCountingNetwork(), info, torch.device("cpu"))
    output = enhancer.enhance_scaled(make_head_phantom((128, 230, 128), (100, 210, 100))[0])[
        64, 15:215, 64
    ]
    assert output[-1] - output[0] == 1
    assert np.abs(np.diff(output)).max() < 0.06


def test_enhancer_falls_back_to_cpu_when_out_of_memory(tiny_model):
    class OutOfMemoryNetwork(torch.nn.Identity):
        def to(self, device):
            raise torch.OutOfMemoryError

    enhancer, volume = (
        Enhancer(OutOfMemoryNetwork(), read_model_info(tiny_model), torch.device("cuda")),
        make_head_phantom((40,) * 3, (30,) * 3)[0],
    )
    assert np.allclose(enhancer.enhance_scaled(volume), volume)
    assert enhancer.device.type == "cpu"


@pytest.mark.gpu
def test_gpu_out_of_memory_fallback_matches_cpu_output():
    model, volume = resolve_model("starter", None), make_head_phantom((128,) * 3, (90,) * 3)[0]
    enhancer = Enhancer.load(model, device="cuda")
    torch.cuda.empty_cache()
    # Enough memory to start inference, but not to finish it.
    memory_limit = torch.cuda.memory_reserved() + 2**26
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    try:
        output = enhancer.enhance_scaled(volume)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert enhancer.device.type == "cpu"
    assert np.allclose(output, Enhancer.load(model, device="cpu").enhance_scaled(volume), atol=1e-3)


def test_enhance_volume_reorients_input_to_model_axis_order(tmp_path):
    network_inputs, network = [], torch.nn.Identity()
    network.register_forward_hook(lambda _, __, output: network_inputs.append(output[0, 0].numpy()))
    info = read_model_info(save_identity_model(tmp_path / "m.safetensors", axis_order="PIL"))
    volume = Volume(np.random.default_rng(0).random((20, 24, 28), np.float32), np.eye(4))
    result = Enhancer(network, info, torch.device("cpu")).enhance_volume(volume)
    expected = volume.data[::-1, ::-1, ::-1].transpose(1, 2, 0)
    assert np.corrcoef(network_inputs[0][:24, :28, :20].ravel(), expected.ravel())[0, 1] > 0.999
    assert np.allclose(result.data, volume.data, atol=1e-5)


def test_no_register_preserves_axes_and_origin(newborn, tiny_model, tmp_path):
    scan = newborn[1]["axial"].reorient("PSL")
    save_volume(scan, tmp_path / "in.nii.gz")
    paths = str(tmp_path / "in.nii.gz"), str(tmp_path / "out.nii")
    assert tools.main(["enhance", *paths, "--no-register", "--model", str(tiny_model)]) == 0
    result = read_volume(nibabel.load(tmp_path / "out.nii"))
    assert np.allclose(result.affine, scan.affine / [*scan.grid.spacing, 1])
    actual, acquired = result.data[::3, ::5, ::3], scan.data[::2, :, ::2]
    assert np.allclose(actual[acquired > 0.2], acquired[acquired > 0.2], atol=1e-4)


def test_as_is_rejects_thick_slices(newborn, tiny_model):
    with pytest.raises(gambas_app.GambasError, match="requires 1 mm voxels"):
        gambas_app.enhance(make_nifti_image(newborn[1]["axial"]), model=tiny_model, as_is=True)


@pytest.mark.filterwarnings("ignore::gambas_app.FlagWarning")
def test_starter_model_keeps_signal_of_real_adults_darkest_tissue():
    scan = read_volume(nibabel.load(get_public_data("paired_adults/sub-0046/64mT_T2w.nii.gz")))
    image = scan.resample_to(Grid.from_center(scan.grid.center, (128, 128, 128)), "cubic")
    enhanced = Enhancer.load(resolve_model("starter", None), device="cpu").enhance_volume(image)
    actual, expected = (
        volume.apply_gaussian(3).data[36:-36, 36:-36, 36:-36] for volume in (enhanced, image)
    )
    is_dark = expected < np.percentile(expected, 3)
    assert actual[is_dark].mean() == pytest.approx(expected[is_dark].mean(), rel=0.04)


def test_starter_model_sharpens_real_scan_and_preserves_laterality():
    scan = read_volume(nibabel.load(get_public_data("hyperfine/MS017_T2.nii.gz"))).reorient("LPS")
    marked = scan.data.copy()
    # In LPS order, high indices on axis 0 are on the subject's left.
    marked[82:88, 70:76, 21:23] = np.percentile(marked, 99.9)
    image = make_nifti_image(scan.with_data(marked))
    with pytest.warns(gambas_app.FlagWarning, match="No age is known"):
        result, aligned = gambas_app.enhance(image), gambas_app.register(image)
    enhanced, unenhanced = read_volume(result), read_volume(aligned)
    assert result.extra["flags"].keys() == {"no-age"}
    assert enhanced.grid.axis_order == "RAS"
    assert np.corrcoef(enhanced.data.ravel(), unenhanced.data.ravel())[0, 1] > 0.96
    gradient_percentiles = [
        np.percentile(np.abs(np.diff(volume.data, axis=2)), 99) for volume in (enhanced, unenhanced)
    ]
    assert gradient_percentiles[0] > 1.25 * gradient_percentiles[1]
    unmarked = scan.apply_transform(np.linalg.inv(result.extra["to_scan"])).resample_to(
        enhanced.grid
    )
    difference = ndimage.uniform_filter(enhanced.data - unmarked.data, 9)
    marker_index = np.array(np.unravel_index(difference.argmax(), difference.shape))
    assert enhanced.grid.to_world(marker_index)[0] < -25
