"""Train the segmentation network, as models/unet.md describes. The same command resumes."""

import argparse
import time
import tomllib
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from gambas_app.networks.device import resolve_device
from gambas_app.networks.segmenter import SegmenterNetwork
from gambas_app.training.segmenter_samples import LabeledHeadDataset
from gambas_app.training.segmenter_trainer import Stage, train_stage

RECIPE = Path(__file__).with_name("unet.toml")
TRAINING_MAPS = range(1, 18)  # 18 to 20 are held out for testing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("label_maps", type=Path, help="SynthSeg's data/training_label_maps")
    parser.add_argument("newborn_map", type=Path, help="written by scripts/build_newborn.py")
    parser.add_argument("run_directory", type=Path)
    parser.add_argument("--recipe", type=Path, default=RECIPE)
    parser.add_argument(
        "--init", type=Path, help="weights; the stages that they record are skipped"
    )
    parser.add_argument("--workers", type=int, default=1, help="processes that simulate heads")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    stages = [Stage(**table) for table in tomllib.loads(arguments.recipe.read_text())["stages"]]
    paths = [arguments.label_maps / f"training_seg_{number:02}.nii.gz" for number in TRAINING_MAPS]
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    network, finished_count = SegmenterNetwork(), 0
    if arguments.init:
        safetensors.torch.load_model(network, arguments.init)
        with safetensors.safe_open(arguments.init, "pt") as file:
            finished_count = int(file.metadata()["stages"])
    network.to(resolve_device(arguments.device))
    arguments.run_directory.mkdir(parents=True, exist_ok=True)

    def print_progress(step: int, loss: float) -> None:
        print(f"{time.strftime('%X')} step {step} loss {loss:.4f}", flush=True)

    for number, stage in enumerate(stages[finished_count:], finished_count + 1):
        dataset = LabeledHeadDataset(paths, arguments.newborn_map, number, stage.enhanced_fraction)
        checkpoint_path = arguments.run_directory / f"stage-{number}.pt"
        train_stage(network, stage, dataset, checkpoint_path, arguments.workers, print_progress)
        safetensors.torch.save_file(
            {name: value.half().contiguous() for name, value in network.state_dict().items()},
            arguments.run_directory / "unet.safetensors",
            {"stages": str(number)},
        )


if __name__ == "__main__":
    main()
