"""The `full` read-out at full size, and how the read-out of a .pth is chosen and recorded."""

import json
import shutil

import nibabel
import numpy as np
import pytest
import torch
from fake_steps import add_noise_scan
from helpers import REFERENCE, write_ages, write_file
from reference import seeded
from studies import Study

import gambas_app
from gambas_app.cli import tools
from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import resolve_model
from gambas_app.errors import UsageError
from gambas_app.networks.architecture import Architecture
from gambas_app.networks.device import disable_tf32
from gambas_app.networks.fast.mamba import ChunkedMambaLayer
from gambas_app.networks.mamba import MambaLayer
from gambas_app.networks.weights import load_generator

EXPECTED = np.load(REFERENCE / "full_readout_expected.npz")


def record_activations(bottlenecks):
    """Return a dict that receives the outputs of `bottlenecks`, named and sampled as in EXPECTED."""
    activations = {}
    for index in (1, 5, 9):
        for suffix, layer in (
            ("", bottlenecks[index - 1]),
            ("_context", bottlenecks[index - 1].context),
        ):
            layer.register_forward_hook(
                lambda _, __, output, name=f"bottleneck_{index}{suffix}": activations.update(
                    {name: output[0, ::16, ::3, ::3, ::3].cpu().numpy().copy()}
                )
            )
    return activations


def assert_activations_match(activations, expected_count):
    assert len(activations) == expected_count
    for name, features in activations.items():
        assert np.abs(features - EXPECTED[name]).max() < 2e-3, name


@pytest.mark.parametrize(
    ("engine", "device"),
    [
        ("fast", "cpu"),
        pytest.param("fast", "cuda", marks=pytest.mark.gpu),
        pytest.param("plain", "cuda", marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_full_size_generator_matches_independent_implementation(authors_weights, engine, device):
    model = resolve_model(str(authors_weights), None, "full")
    generator = Enhancer.load(model, engine, device).network.to(device)
    activations, encoded = record_activations(generator.bottlenecks), []
    generator.encoder_3.register_forward_hook(
        lambda _, __, output: encoded.append(output.cpu().clone())
    )
    with disable_tf32():
        output = generator(torch.from_numpy(seeded.patch())[None, None].to(device)).cpu()
    assert_activations_match(activations, 6)
    assert np.abs(output[0, 0, ::3, ::3, ::3].numpy() - EXPECTED["patch"]).max() < 1e-3

    # Only the Mamba bottlenecks of the plain CPU engine depend on the read-out.
    bottlenecks = load_generator(model.path, model.info).bottlenecks
    activations = record_activations(bottlenecks)
    bottlenecks[0](encoded[0])
    assert_activations_match(activations, 2)


@pytest.mark.parametrize("chunk_tokens", [1, 7, 1000])
@pytest.mark.parametrize(
    "architecture", [Architecture(), Architecture(directions=1, order="raster")]
)
@torch.no_grad()
def test_chunked_layer_matches_plain_for_any_chunk_size(architecture, chunk_tokens, monkeypatch):
    monkeypatch.setattr("gambas_app.networks.fast.mamba._CHUNK_TOKENS", chunk_tokens)
    torch.manual_seed(0)
    layer, features = MambaLayer(72, architecture), torch.randn(2, 72, 3, 4, 5)
    torch.testing.assert_close(
        ChunkedMambaLayer(layer)(features), layer(features), atol=1e-6, rtol=0
    )


def test_only_fetched_checkpoint_has_known_readout(tmp_path, monkeypatch):
    monkeypatch.setenv("GAMBAS_HOME", str(tmp_path / "home"))
    release_path = write_file(tmp_path / "home/latest_net_G.pth", "release v1.0")
    other_path = write_file(tmp_path / "latest_net_G.pth", "a user's checkpoint")
    with pytest.raises(UsageError, match="does not record its Mamba read-out"):
        resolve_model(str(other_path), None)
    for readout in ("published", "full"):
        assert resolve_model(str(other_path), None, readout).info.architecture.readout == readout
    for path in (release_path, shutil.copy(release_path, tmp_path / "copy.pth")):
        assert resolve_model(str(path), None).info.architecture.readout == "published"
        with pytest.raises(UsageError, match="was trained with the published read-out"):
            resolve_model(str(path), None, "full")
    with pytest.raises(UsageError, match="was trained with the full read-out"):
        resolve_model("starter", None, "published")


@pytest.fixture
def loaded_readouts(monkeypatch):
    """The read-out of each generator that is loaded. The generator itself is the identity."""
    readouts = []

    def load_identity(_, info):
        readouts.append(info.architecture.readout)
        return torch.nn.Identity()

    for module in ("networks.weights", "enhancement.enhancer"):
        monkeypatch.setattr(f"gambas_app.{module}.load_generator", load_identity)
    return readouts


def test_enhance_command_requires_and_uses_readout(tmp_path, loaded_readouts, capsys):
    image = nibabel.Nifti1Image(seeded.volume((16, 16, 16)), np.eye(4))
    nibabel.save(image, tmp_path / "in.nii")
    model_path = write_file(tmp_path / "model.pth", "a user's checkpoint")
    arguments = ["enhance", str(tmp_path / "in.nii"), str(tmp_path / "out.nii"), "--as-is"]
    arguments += ["--model", str(model_path), "--device", "cpu", "--overwrite"]
    assert tools.main(arguments) == 64 and "--mamba-readout" in capsys.readouterr().err
    for readout in ("full", "published"):
        assert tools.main([*arguments, "--mamba-readout", readout]) == 0
    assert loaded_readouts == ["full", "published"]
    with pytest.raises(UsageError, match="mamba_readout is 'Full'"):
        gambas_app.enhance(image, model=model_path, mamba_readout="Full")


@pytest.mark.parametrize(
    ("readout", "other_readout"), [("full", "published"), ("published", "full")]
)
def test_output_directory_records_readout(
    tmp_path, fake_steps, loaded_readouts, capsys, readout, other_readout
):
    study = Study(tmp_path)
    template_path = add_noise_scan(tmp_path / "template", "sub-00", plane="isotropic")
    add_noise_scan(study.dataset, "sub-01")
    write_ages(study.dataset, **{"01": 6, "02": 6})
    options = ["--model", write_file(tmp_path / "model.pth", "a user's checkpoint")]
    options += ["--template", template_path, "--segmenter", "none"]
    assert study.run_level("participant", *options) == 64 and not study.output.exists()
    assert study.run_level("participant", *options, "--mamba-readout", readout) == 0
    if readout == "published":  # release 0.1.0 used this read-out, and did not record it
        settings = json.loads((path := study.output / "records/settings.json").read_text())
        assert settings.pop("mamba_readout") == "published"
        path.write_text(json.dumps(settings))

    add_noise_scan(study.dataset, "sub-02")
    assert study.run_level("participant") == 0
    assert fake_steps.calls["enhance"] == 2 and set(loaded_readouts) == {readout}
    sidecars = study.output.rglob("*_desc-gambas_T2w.json")
    assert [json.loads(path.read_text())["MambaReadout"] for path in sidecars] == [readout] * 2
    assert study.run_level("participant", "--mamba-readout", other_readout) == 64
    assert "was started with another --mamba-readout" in capsys.readouterr().err


def test_train_requires_readout_of_initial_checkpoint(tmp_path, monkeypatch, capsys):
    study = Study(tmp_path)
    template_path = add_noise_scan(study.dataset, "sub-01", plane="isotropic")
    options = ["--init", write_file(tmp_path / "model.pth", "a user's checkpoint")]
    options += ["--template", template_path]
    assert study.run_level("train", *options) == 64
    assert "does not record its Mamba read-out" in capsys.readouterr().err

    def stop_with_readout(_, recipe, *__):
        raise UsageError(f"readout={recipe.generator.readout}")

    monkeypatch.setattr("gambas_app.cli.train.TrainRun", stop_with_readout)
    for readout in ("published", "full"):
        study.run_level("train", *options, "--mamba-readout", readout)
        assert f"readout={readout}" in capsys.readouterr().err
