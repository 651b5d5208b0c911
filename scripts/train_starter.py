"""Train the starter model, as models/starter.md describes. The same command resumes."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

from gambas_app.anatomy.head import TissueMap
from gambas_app.anatomy.label_maps import load_label_map
from gambas_app.errors import GambasError
from gambas_app.networks.generator import Generator
from gambas_app.networks.model_info import ModelInfo, read_model_info
from gambas_app.networks.weights import load_generator, save_generator
from gambas_app.simulation.contrast_synthesis import ContrastSource
from gambas_app.training.datasets import PatchDataset
from gambas_app.training.distributed import DistributedContext, join_process_group
from gambas_app.training.loop import StepReport, TrainingRun
from gambas_app.training.recipe import load_recipe
from gambas_app.training.simulated import Simulator
from gambas_app.training.trainer import Trainer

TRAINING_MAPS, VALIDATION_MAP = range(1, 17), 17  # 18 to 20 are held out for testing
VALIDATION_BLOCKS = 12
MAPS_PER_BRAIN = 6  # the sampling weight of a real brain, relative to a label map


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("label_maps", type=Path, help="SynthSeg's data/training_label_maps")
    parser.add_argument("run_directory", type=Path)
    parser.add_argument("--config", default="starter", help="a recipe that overrides the starter's")
    parser.add_argument("--init", type=Path, help="a model file to fine-tune")
    parser.add_argument(
        "--init-share", type=float, default=0, help="the fraction of --init in the final weights"
    )
    parser.add_argument("--brains", type=Path, nargs="*", default=[], help="real T1w brains")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    recipe = load_recipe(arguments.config, base=load_recipe("starter"))
    context = DistributedContext.from_environment()
    device = context.select_device(arguments.device)

    def load_head(number: int) -> TissueMap:
        return load_label_map(arguments.label_maps / f"training_seg_{number:02}.nii.gz")

    core_count = torch.get_num_threads()
    with ThreadPoolExecutor(core_count) as executor:
        brains, heads = (
            executor.map(ContrastSource.load, arguments.brains),
            executor.map(load_head, TRAINING_MAPS),
        )
        validation = Simulator(recipe, [load_head(VALIDATION_MAP)])
        validation.sources[0].precompute_properties()
        rngs = np.random.default_rng(0).spawn(VALIDATION_BLOCKS)
        blocks = [
            torch.from_numpy(block[:2]).to(device)
            for block in executor.map(validation.simulate_block, rngs)
        ]
        dataset = PatchDataset(
            recipe,
            [],
            Simulator(recipe, [*heads, *[*brains] * MAPS_PER_BRAIN]),
            rank=context.rank,
            world_size=context.world_size,
        )

    @torch.no_grad()
    def compute_psnr_gain(generator: nn.Module) -> float:
        ratios = [
            (scan - target).square().mean() / (generator(scan[None, None]) - target).square().mean()
            for scan, target in blocks
        ]
        return float(10 * torch.stack(ratios).log10().mean())

    times: Counter[str] = Counter()

    def print_progress(report: StepReport) -> None:
        times.update(seconds=report.seconds, waiting=report.waiting_seconds)
        if report.epoch and context.rank == 0:
            print(
                *(f"{name} {value:.4g}" for name, value in (report.epoch | times).items()),
                flush=True,
            )
            times.clear()

    torch.manual_seed(recipe.schedule.seed)
    generator: nn.Module = Generator(recipe.generator)
    if arguments.init:
        generator = load_generator(arguments.init, read_model_info(arguments.init))
    initial_weights = {name: weights.clone() for name, weights in generator.state_dict().items()}
    # On a GPU, two cores are reserved for the training process.
    worker_count = max(core_count - 2, 1) if device.type == "cuda" else core_count
    checkpoint_path = arguments.run_directory / "checkpoint.pt"
    with join_process_group(context, device):
        trainer = Trainer(generator, recipe, device)
        state = TrainingRun(
            trainer, dataset, compute_psnr_gain, checkpoint_path, {}, worker_count
        ).run_steps(print_progress)
    if context.rank:
        return
    info = ModelInfo(
        name=recipe.name,
        architecture=recipe.generator,
        scaling=recipe.input.scaling,
        interpolation=recipe.input.interpolation,
        axis_order="RAS",
        age_range_months=(0, 36),
        fused_input=recipe.simulation.fused_share > 0,
        restoring=recipe.simulation.keep_contrast and recipe.input.scaling == "percentile",
        trained_on="heads simulated from adult label maps and T1w brains, and no low-field scan",
    )
    float16_weights = {
        name: weights.cpu().lerp(initial_weights[name], arguments.init_share).half()
        for name, weights in state.best_weights.items()
    }
    save_generator(float16_weights, info, arguments.run_directory / "starter.safetensors")


if __name__ == "__main__":
    try:
        main()
    except GambasError as error:
        sys.exit(str(error))
