"""Files written by release 0.1.0 still load and resume. released/write_training_files.py made them."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from stub_simulator import StubSimulator, write_noise_pairs

from gambas_app.networks.model_info import read_model_info
from gambas_app.networks.weights import load_generator
from gambas_app.training.checkpoint import Checkpoint
from gambas_app.training.datasets import PatchDataset
from gambas_app.training.initialization import create_initial_generator
from gambas_app.training.loading import open_batch_loader
from gambas_app.training.loop import TrainingRun
from gambas_app.training.recipe import Recipe
from gambas_app.training.trainer import Trainer

CPU = torch.device("cpu")
RELEASE = Path(__file__).parent / "released/0.1.0"
MODEL_PATH, CHECKPOINT_PATH = RELEASE / "model.safetensors", RELEASE / "checkpoint.pt"
RECORD = json.loads((RELEASE / "training_run.json").read_text())
# Of the weights' change since the checkpoint. Muon computes in bfloat16, whose rounding varies by CPU.
MAX_RELATIVE_ERROR = 0.02
# Instance norm cancels these biases, so their gradients, which Adam normalises, are rounding noise.
UNCONSTRAINED_KEYS = {"layers.2.bias", "layers.5.bias", "layers.8.bias"}


def flatten_weights(weights):
    keys = sorted(weights.keys() - UNCONSTRAINED_KEYS)
    return torch.cat([torch.as_tensor(weights[key]).flatten() for key in keys])


def test_released_model_keeps_every_field():
    with safe_open(MODEL_PATH, "numpy") as file:
        expected = json.loads(file.metadata()["gambas-bids"])
    actual = read_model_info(MODEL_PATH).model_dump(mode="json")
    # Later releases may add fields.
    actual["architecture"] = {key: actual["architecture"][key] for key in expected["architecture"]}
    assert {key: actual[key] for key in expected} == expected
    assert (expected["name"], expected["seen_scans"]) == ("released", ["0123abcd", "4567ef01"])


def test_released_model_keeps_every_tensor_and_its_output():
    generator = load_generator(MODEL_PATH, read_model_info(MODEL_PATH))
    expected = safetensors.torch.load_file(MODEL_PATH)
    torch.testing.assert_close(dict(generator.state_dict()), expected, rtol=0, atol=0)
    with np.load(RELEASE / "model_output.npz") as arrays, torch.no_grad():
        output = generator(torch.from_numpy(arrays["input"]))
        np.testing.assert_allclose(output, arrays["output"], rtol=0, atol=1e-5)


def test_released_checkpoint_resumes_to_released_weights(tmp_path):
    recipe = Recipe().with_overrides(RECORD["recipe"])
    trainer = Trainer(create_initial_generator(recipe, None), recipe, CPU)
    dataset = PatchDataset(recipe, write_noise_pairs(tmp_path), None)
    path = Path(shutil.copy(CHECKPOINT_PATH, tmp_path))
    run = TrainingRun(trainer, dataset, lambda _: 1.5, path, {"--init": None})
    optimizers = [each for group in trainer.optimizers.values() for each in group.optimizers]
    learning_rates = []

    def record_learning_rates(_report=None):
        learning_rates.append({optimizer.param_groups[0]["lr"] for optimizer in optimizers})

    record_learning_rates()
    final = run.run_steps(record_learning_rates)

    initial = Checkpoint.load(CHECKPOINT_PATH)
    assert (initial.step, final.step) == (4, 9)
    assert learning_rates == [{rate} for rate in (*RECORD["learning_rates"][4:], 0)]
    assert final.history == [pytest.approx(row, rel=1e-3) for row in RECORD["history"]]
    assert (final.starting_score, final.best_score, final.best_epoch) == (1.5, 1.5, 1)
    torch.testing.assert_close(final.best_weights, initial.best_weights, rtol=0, atol=0)
    released_weights = {
        "generator": safetensors.torch.load_file(MODEL_PATH),
        "discriminator": dict(np.load(RELEASE / "final_discriminator.npz")),
    }
    for name, weights in released_weights.items():
        expected = flatten_weights(weights)
        start, actual = (
            flatten_weights(state.trainer_state[name]["weights"]) for state in (initial, final)
        )
        assert (actual - expected).norm() / (expected - start).norm() < MAX_RELATIVE_ERROR, name
    saved, released = (torch.load(each, weights_only=True) for each in (path, CHECKPOINT_PATH))
    assert saved.keys() >= released.keys()


@pytest.mark.parametrize("worker_count", [1, 2])
def test_batches_equal_released_batches(worker_count, tmp_path):
    recipe = Recipe().with_overrides(RECORD["mixed_recipe"])
    dataset = PatchDataset(
        recipe, write_noise_pairs(tmp_path), StubSimulator(), axis_order="LSP", rank=1, world_size=2
    )
    with open_batch_loader(dataset, range(3, 20), CPU, worker_count) as batches:
        digest = hashlib.sha256(torch.stack(list(batches)).numpy()).hexdigest()
    assert digest == RECORD["mixed_batches_sha256"]
