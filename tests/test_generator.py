"""The generator against the authors' implementation, and fast layers against their references."""

import copy
import os

import numpy as np
import pytest
import torch
from helpers import REFERENCE, TINY, save_identity_model, write_file
from hypothesis import given
from hypothesis import strategies as st
from reference import seeded

from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import resolve_model
from gambas_app.errors import DataError, UsageError
from gambas_app.networks.architecture import Architecture
from gambas_app.networks.curve import compute_scan_order
from gambas_app.networks.device import disable_tf32, resolve_device
from gambas_app.networks.fast.engine import accelerate_generator
from gambas_app.networks.fast.gpu import swap_gpu_layers
from gambas_app.networks.fast.winograd import WinogradConv
from gambas_app.networks.generator import Generator
from gambas_app.networks.mamba import MambaLayer
from gambas_app.networks.model_info import PUBLISHED_INFO, read_model_info
from gambas_app.networks.weights import load_generator

EXPECTED = np.load(REFERENCE / "expected.npz")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def published_generator(authors_weights):
    return load_generator(authors_weights, PUBLISHED_INFO)


def test_scan_order_readout_and_parameter_count_match_authors(published_generator):
    assert np.array_equal(compute_scan_order((32, 32, 32), "hilbert"), EXPECTED["scan_order"])
    assert published_generator.bottlenecks[0].context.read_tokens[1] == tuple(
        EXPECTED["reverse_readout"]
    )
    assert sum(parameter.numel() for parameter in published_generator.parameters()) == 53_454_337


@given(st.tuples(*[st.integers(1, 13)] * 3))
def test_scan_order_visits_every_voxel_once(shape):
    assert sorted(compute_scan_order(shape, "hilbert")) == list(range(np.prod(shape)))


@given(st.tuples(*[st.integers(1, 7).map(lambda n: 2 * n)] * 3))
def test_scan_order_takes_unit_steps_for_even_sides(shape):
    voxels = np.stack(np.unravel_index(compute_scan_order(shape, "hilbert"), shape), 1)
    assert (np.abs(np.diff(voxels, axis=0)).sum(1) == 1).all()


def test_mamba_block_matches_authors(published_generator):
    output = published_generator.bottlenecks[0].context.blocks[0](
        torch.from_numpy(seeded.noise("tokens", (1, 300, 256)))
    )
    assert np.abs(output[0].numpy() - EXPECTED["mamba_block"]).max() < 1e-4


@pytest.mark.parametrize("engine", ["plain", "fast"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generator_output_and_activations_match_authors(published_generator, engine, device):
    generator = (
        accelerate_generator(published_generator, torch.device(device))
        if engine == "fast"
        else published_generator
    ).to(device)
    layers = {
        "encoder_3": generator.encoder_3,
        **{f"bottleneck_{n}": generator.bottlenecks[n - 1] for n in (1, 5, 9)},
    }
    layers["bottleneck_1_context"] = generator.bottlenecks[0].context
    activations = {}
    hooks = [
        layer.register_forward_hook(
            lambda _, __, output, name=name: activations.update(
                {name: output[0].cpu().numpy().copy()}
            )
        )
        for name, layer in layers.items()
    ]
    with disable_tf32():
        output = generator(torch.from_numpy(seeded.patch())[None, None].to(device)).cpu()
    for hook in hooks:
        hook.remove()
    published_generator.cpu()
    assert (
        np.abs(
            activations.pop("bottleneck_1_context").ravel() - EXPECTED["bottleneck_1_context"]
        ).max()
        < 1e-3
    )
    for name, features in activations.items():
        assert np.abs(features[::16, ::3, ::3, ::3] - EXPECTED[name]).max() < 2e-3, name
    assert np.abs(output[0, 0, ::3, ::3, ::3].numpy() - EXPECTED["patch"]).max() < 1e-3


def test_reference_tiling_matches_authors_inference(authors_weights):
    enhancer = Enhancer.load(resolve_model(str(authors_weights), None, "published"), device="cpu")
    output = enhancer.enhance_array(seeded.volume((140, 120, 131)), "reference")
    assert np.abs(output[::3, ::3, ::3] - EXPECTED["volume"]).max() < 0.1


@pytest.mark.parametrize(
    ("architecture", "shape"),
    [
        (Architecture(width=32, bottlenecks=2, mamba=(1,), readout="published"), (2, 1, 20, 8, 28)),
        (
            Architecture(width=24, bottlenecks=2, mamba=(2,), directions=1, order="raster"),
            (1, 1, 12, 36, 20),
        ),
        (
            Architecture(width=32, bottlenecks=1, mamba=(1,), norm="none", half_scale_blocks=1),
            (2, 1, 12, 20, 8),
        ),
        (
            Architecture(width=4, bottlenecks=1, mamba=(1,), stem=5, padding="zeros", leak=0.2),
            (3, 1, 4, 4, 8),
        ),
        (
            Architecture(
                width=16,
                bottlenecks=1,
                mamba=(),
                stem=3,
                padding="zeros",
                norm="none",
                half_scale_blocks=1,
            ),
            (2, 1, 20, 12, 16),
        ),
        (
            Architecture(
                width=4,
                bottlenecks=1,
                mamba=(1,),
                readout="published",
                norm="none",
                half_scale_blocks=1,
                skips=True,
            ),
            (1, 1, 4, 4, 4),
        ),
    ],
)
def test_fast_engine_matches_plain_for_any_shape_and_batch_size(architecture, shape, monkeypatch):
    monkeypatch.setattr("gambas_app.networks.fast.slabs._SLAB_BYTES", 2**14)  # force many slabs
    generator, images = Generator(architecture), torch.randn(shape)
    expected = generator(images)
    assert expected.shape == shape
    torch.testing.assert_close(
        accelerate_generator(generator, CPU)(images), expected, atol=1e-3, rtol=0
    )
    torch.testing.assert_close(generator(images[-1:]), expected[-1:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("padding", ["zeros", "replicate"])
@pytest.mark.parametrize("stem", [3, 5, 7])
def test_gpu_layers_match_plain_outputs_and_gradients(stem, padding):
    plain = Generator(Architecture(width=4, bottlenecks=1, mamba=(), stem=stem, padding=padding))
    swap_gpu_layers(fast := copy.deepcopy(plain))
    assert fast.state_dict().keys() == plain.state_dict().keys()
    images = torch.randn(2, 1, 8, 12, 16)
    with torch.enable_grad():
        actual, expected = (
            [
                output := generator(images),
                *torch.autograd.grad(output.square().mean(), generator.parameters()),
            ]
            for generator in (fast, plain)
        )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("choice", ["published", "full", "starter"])
def test_gpu_float16_exceeds_50_db_psnr_against_float32(choice, authors_weights, newborn):
    model = (
        resolve_model(choice, None)
        if choice == "starter"
        else resolve_model(str(authors_weights), None, choice)
    )
    data = newborn[1]["axial"].resample_to(newborn[0].grid).data
    fast, plain = (
        Enhancer.load(model, engine, "cuda").enhance_array(data) for engine in ("fast", "plain")
    )
    peak = np.percentile(plain, 99.9) - plain.min()
    rms_error = np.sqrt(np.mean((fast - plain)[data > data.mean()] ** 2))
    assert 20 * np.log10(peak / rms_error) > 50


@pytest.mark.parametrize(("offset", "uses_float16"), [(0, True), (500, False), (1e5, False)])
def test_enhancer_uses_float16_only_if_accurate(offset, uses_float16, monkeypatch):
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, dtype: autocast("cpu", dtype))
    # Adding and then subtracting a large offset loses float16 precision or overflows.
    network = torch.nn.Sequential(torch.nn.Conv3d(1, 1, 1), torch.nn.Conv3d(1, 1, 1))
    for layer, bias in zip(network, (offset, -offset), strict=True):
        layer.weight.fill_(1)
        layer.bias.fill_(bias)
    scaled = np.random.default_rng(0).random((128, 128, 128), np.float32)
    expected, actual = (
        Enhancer(network, PUBLISHED_INFO, CPU, tries_float16=enabled).enhance_scaled(scaled)
        for enabled in (False, True)
    )
    assert np.abs(actual - expected).max() < 1e-3 and (actual != expected).any() == uses_float16


@pytest.mark.parametrize("has_onednn", [False, True])
@pytest.mark.parametrize("channels", [(32, 64), (48, 33)])
def test_winograd_conv_matches_conv3d(monkeypatch, has_onednn, channels):
    if not has_onednn:
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    conv = torch.nn.Conv3d(*channels, 3, padding=1, bias=False)
    features = torch.randn(1, channels[0], 5, 8, 3)
    torch.testing.assert_close(
        WinogradConv(conv.weight, replicate=False)(features), conv(features), atol=2e-4, rtol=0
    )


def test_full_readout_maps_each_token_to_its_voxel():
    layer, features = MambaLayer(8, Architecture()), torch.randn(2, 8, 4, 6, 5)
    layer.blocks = torch.nn.ModuleList([torch.nn.Identity(), torch.nn.Identity()])
    layer.norm = layer.merge = torch.nn.Identity()
    assert torch.equal(layer(features), torch.cat([features, features], 1))


@pytest.mark.parametrize("directions", [1, 2])
def test_mamba_layer_propagates_perturbation_along_scan_order(directions):
    layer, features = MambaLayer(8, Architecture(directions=directions)), torch.randn(1, 8, 4, 4, 4)
    order, changed = compute_scan_order((4, 4, 4), "hilbert"), features.clone()
    changed.view(8, -1)[:, order[32]] += 3 * torch.randn(8)
    effect = (layer(changed) - layer(features)).abs().sum(1).flatten()[order]
    assert (effect[40:48] > 0).all()  # outside the receptive field of the causal convolution
    assert (effect[16:24] > 0).all() if directions == 2 else (effect[:32] == 0).all()


class DirectoryCreatingPickle:
    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return os.mkdir, (str(self.marker_path),)


def test_load_generator_does_not_execute_pickled_code(tmp_path):
    torch.save(
        {"encoder_1.1.weight": DirectoryCreatingPickle(tmp_path / "executed")}, tmp_path / "bad.pth"
    )
    with pytest.raises(DataError, match="objects other than tensors"):
        load_generator(tmp_path / "bad.pth", PUBLISHED_INFO)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("corrupt_weights", "expected_message"),
    [
        (lambda weights: weights.pop("decoder_3.conv.bias"), "lacks decoder_3"),
        (lambda weights: weights.update(extra=torch.ones(1)), "unexpected key extra"),
        (
            lambda weights: weights.update({"decoder_3.conv.bias": torch.ones(2)}),
            r"\(2,\), expected \(1,\)",
        ),
        (lambda weights: weights["decoder_3.conv.bias"].fill_(torch.nan), "NaN"),
    ],
)
def test_load_generator_rejects_invalid_weights(tmp_path, corrupt_weights, expected_message):
    weights = Generator(TINY).state_dict()
    corrupt_weights(weights)
    torch.save(weights, tmp_path / "model.pth")
    with pytest.raises(DataError, match=expected_message):
        load_generator(
            tmp_path / "model.pth", PUBLISHED_INFO.model_copy(update={"architecture": TINY})
        )


def test_read_model_info_returns_metadata_and_rejects_invalid_files(tmp_path):
    path = save_identity_model(tmp_path / "m.safetensors", axis_order="LIA")
    info = read_model_info(path)
    assert (info.architecture, info.axis_order, info.age_range_months, info.format_version) == (
        TINY,
        "LIA",
        (0, 36),
        1,
    )
    for content, expected_message in [
        (path.read_bytes()[:-50], "truncated or invalid"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ]:
        with pytest.raises(DataError, match=expected_message):
            read_model_info(write_file(path, content))
    with pytest.raises(DataError, match="Upgrade"):
        read_model_info(save_identity_model(path, format_version=2))


@pytest.mark.parametrize("name", ["cuda:99", "gpu"])
def test_resolve_device_rejects_unavailable_device(name):
    with pytest.raises(UsageError, match="--device"):
        resolve_device(name)
