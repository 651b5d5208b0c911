"""Write the files in 0.1.0/ that tests/test_released_training.py reads.

This script runs under release 0.1.0 (commit 079f2c2), whose API it uses, not under the current code:

    git worktree add ../release 079f2c2
    OMP_NUM_THREADS=1 PYTHONPATH=../release:tests python tests/released/write_training_files.py
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from gambas_app.training.learner import Learner
from gambas_app.training.optimisers import rate_at
from gambas_app.training.patches import Patches
from gambas_app.training.start import first_generator
from stub_simulator import StubSimulator, write_noise_pairs

from gambas_app.networks.model_info import ModelInfo
from gambas_app.networks.weights import load_generator, save_generator
from gambas_app.training.loop import TrainingRun
from gambas_app.training.recipe import Recipe

OUTPUT_DIRECTORY = Path(__file__).parent / "0.1.0"
CPU = torch.device("cpu")
CHECKPOINT_STEP = 4  # in the middle of the second epoch
RECIPE = {
    "generator": {
        "width": 1,
        "bottlenecks": 1,
        "mamba": [1],
        "directions": 1,
        "stem": 3,
        "norm": "none",
        "leak": 0.1,
        "skips": True,
    },
    "loss": {"l1": 10, "discriminator_width": 1, "pool": 1},
    "optimiser": {
        "kind": "muon",
        "rate": 0.003,
        "warmup_steps": 5,
        "decay_share": 0.4,
        "clip": 1,
        "initial_sd": 0,
    },
    "schedule": {
        "epochs": 3,
        "patch_size": 24,
        "validate_every": 1,
        "checkpoint_seconds": 0,
        "precision": "float32",
        "seed": 7,
    },
}
MIXED_RECIPE = {
    "loss": {"adversarial": 0},
    "schedule": {"batch": 2, "patch_size": 8, "seed": 5},
    "simulation": {"share": 0.6, "patches_per_block": 3, "patch_tries": 2, "live_blocks": 3},
}


class ReleasedStubSimulator(StubSimulator):
    block = StubSimulator.simulate_block


def train_networks(recipe, directory):
    """Train to the end, copy the checkpoint at `CHECKPOINT_STEP`, and return the final state."""
    path = directory / "checkpoint.pt"

    def copy_checkpoint(report):
        if report.step == CHECKPOINT_STEP:
            shutil.copy(path, OUTPUT_DIRECTORY / "checkpoint.pt")

    trainer = Learner(first_generator(recipe, None), recipe, CPU)
    dataset = Patches(recipe, write_noise_pairs(directory), None)
    # With a constant score the first epoch stays the best, which only the checkpoint records.
    return TrainingRun(trainer, dataset, lambda _: 1.5, path, {"--init": None}).run(copy_checkpoint)


def hash_mixed_batches(directory):
    """Return the SHA-256 of the batches of steps 3 to 19 for the second of two ranks."""
    dataset = Patches(
        Recipe().changed(MIXED_RECIPE),
        write_noise_pairs(directory),
        ReleasedStubSimulator(),
        axis_order="LSP",
        rank=1,
        ranks=2,
    )
    return hashlib.sha256(torch.stack(list(dataset.batches(range(3, 20), CPU))).numpy()).hexdigest()


def main():
    recipe = Recipe().changed(RECIPE)
    with tempfile.TemporaryDirectory() as directory:
        state = train_networks(recipe, Path(directory))
        batches_sha256 = hash_mixed_batches(Path(directory))
    info = ModelInfo(
        name="released",
        architecture=recipe.generator,
        scaling="percentile",
        interpolation="cubic",
        axis_order="LPS",
        age_range_months=(2.5, 30),
        fused_input=True,
        mirrored=True,
        restoring=True,
        trained_on="noise",
        seen_scans=("0123abcd", "4567ef01"),
    )
    # The model file holds the generator's final weights, and the .npz file the discriminator's.
    model_path = OUTPUT_DIRECTORY / "model.safetensors"
    save_generator(state.learner["generator"]["weights"], info, model_path)
    weights = state.learner["discriminator"]["weights"]
    np.savez(OUTPUT_DIRECTORY / "final_discriminator.npz", **weights)
    image = np.random.default_rng(0).uniform(-1, 1, (1, 1, 8, 8, 12)).astype(np.float32)
    with torch.no_grad():
        output = load_generator(model_path, info)(torch.from_numpy(image))
    np.savez(OUTPUT_DIRECTORY / "model_output.npz", input=image, output=output)
    record = {
        "recipe": RECIPE,
        "history": state.history,
        "learning_rates": [
            rate_at(step, state.step, recipe.optimiser) for step in range(state.step)
        ],
        "mixed_recipe": MIXED_RECIPE,
        "mixed_batches_sha256": batches_sha256,
    }
    (OUTPUT_DIRECTORY / "training_run.json").write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
