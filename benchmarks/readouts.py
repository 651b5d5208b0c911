"""Compare no Mamba, the published read-out and the full one after equal steps on simulated scans.

GAMBAS_TEST_DATA=... python benchmarks/readouts.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from standard import load_training_label_map

from gambas_app.training.datasets import PatchDataset
from gambas_app.training.initialization import create_initial_generator
from gambas_app.training.loop import TrainingRun
from gambas_app.training.recipe import load_recipe
from gambas_app.training.simulated import Simulator
from gambas_app.training.trainer import Trainer

SEEDS = range(3)
VARIANTS = {
    "no Mamba": {"mamba": []},
    "published": {"readout": "published"},
    "full": {"readout": "full"},
}
RECIPE = load_recipe("starter").with_overrides(
    {
        "generator": {"width": 8, "bottlenecks": 2, "mamba": [1], "half_scale_blocks": 0},
        "optimiser": {"rate": 2e-3, "warmup_steps": 20},
        "schedule": {"epochs": 1, "steps_per_epoch": 600, "batch": 2, "patch_size": 32},
        "simulation": {"share": 0, "fused_share": 0},
    }
)


def simulate_blocks(map_numbers, count):
    """Simulate `count` blocks from the label maps numbered `map_numbers`."""
    heads = [load_training_label_map(number) for number in map_numbers]
    simulator, rng = Simulator(RECIPE, heads), np.random.default_rng(0)
    return [simulator.simulate_block(rng) for _ in range(count)]


@torch.no_grad()
def compute_psnr_gain(generator, test_blocks):
    """Return the mean PSNR gain of `generator` over its input on `test_blocks`, in dB."""
    ratios = [
        (scan - target).square().mean() / (generator(scan[None, None]) - target).square().mean()
        for scan, target in map(torch.from_numpy, test_blocks)
    ]
    return float(10 * torch.stack(ratios).log10().mean())


def main():
    test_blocks = simulate_blocks([18, 19, 20], 9)
    with tempfile.TemporaryDirectory() as directory:
        pairs = [Path(directory, f"{index}.npy") for index in range(40)]
        for path, block in zip(pairs, simulate_blocks([1, 2, 3, 4], len(pairs)), strict=True):
            np.save(path, block)
        for name, overrides in VARIANTS.items():
            gains = []
            for seed in SEEDS:
                recipe = RECIPE.with_overrides({"generator": overrides, "schedule": {"seed": seed}})
                generator = create_initial_generator(recipe, None)
                trainer = Trainer(generator, recipe, torch.device("cpu"))
                dataset, checkpoint_path = (
                    PatchDataset(recipe, pairs, None),
                    Path(directory, f"{name}{seed}"),
                )
                TrainingRun(trainer, dataset, lambda _: 0, checkpoint_path, {}).run_steps(
                    lambda _: None
                )
                # The final weights are scored, so the test set selects nothing.
                gains.append(compute_psnr_gain(generator, test_blocks))
            print(
                f"{name}: {np.mean(gains):.2f} dB; by seed",
                *(f"{gain:.2f}" for gain in gains),
                flush=True,
            )


if __name__ == "__main__":
    main()
