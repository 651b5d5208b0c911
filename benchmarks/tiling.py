"""Compare the PSNR of `--tiling auto` and `reference`, with a narrow model like the published one.

GAMBAS_TEST_DATA=... python benchmarks/tiling.py RUN_DIRECTORY

The model has instance norm, the published read-out, min-max scaling and no correction path. It is
trained on simulated heads from label maps 01 to 08, and tested on others from maps 18 to 20.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from standard import compute_brain_psnr, make_brain_mask, simulate_subject
from synthetic_inputs import AUTHORS_GRID

from gambas_app.anatomy.tissues import INTRACRANIAL
from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.imaging.intensity import IntensityNormalizer
from gambas_app.imaging.volume import find_bounding_box
from gambas_app.networks.fast.engine import accelerate_generator
from gambas_app.networks.model_info import PUBLISHED_INFO
from gambas_app.simulation.scanner import (
    FIELD_OF_VIEW_MM,
    Acquisition,
    apply_bias_field,
    apply_low_field_contrast,
    simulate_acquisition,
)
from gambas_app.training.datasets import PatchDataset
from gambas_app.training.initialization import create_initial_generator
from gambas_app.training.loop import TrainingRun
from gambas_app.training.recipe import Recipe
from gambas_app.training.trainer import Trainer

CPU = torch.device("cpu")
RECIPE = Recipe().with_overrides(
    {
        "generator": {
            "width": 8,
            "bottlenecks": 2,
            "mamba": [1],
            "readout": "published",
            "stem": 3,
        },
        "loss": {"adversarial": 0, "l1": 0, "rmse": 1},
        "augmentation": {
            "rotation_degrees": 0,
            "deformation_mm": 0,
            "contrast": 0,
            "brightness": 0,
        },
    }
)
# (patch size, steps, learning rate). Small patches train quickly, but instance norm makes the
# result depend on the patch size, so the last phase uses that of inference.
PHASES = ((48, 2000, 6e-3), (128, 60, 2e-3))


def simulate_pair(number, age, rng):
    """Simulate label map `number` at `age` months: scan, reference and brain mask, on `AUTHORS_GRID`."""
    reference, tissues = simulate_subject(number, age, rng)
    acquisition = Acquisition.draw_typical(rng)
    low_field = apply_low_field_contrast(apply_bias_field(reference, rng, 0.04), rng)
    scan = simulate_acquisition(low_field, acquisition, FIELD_OF_VIEW_MM)
    scan = scan.apply_transform(
        np.linalg.inv(acquisition.get_pose(reference.grid.center))
    ).resample_to(AUTHORS_GRID)
    tissues = tissues.resample_to(AUTHORS_GRID, "nearest")
    brain = make_brain_mask(tissues.with_data(np.isin(tissues.data, INTRACRANIAL)))
    return scan, reference.resample_to(AUTHORS_GRID), brain


def train_enhancer(directory):
    """Train through `PHASES`, caching pairs and checkpoints in `directory`, and return an enhancer."""
    paths = [directory / f"{number}.npy" for number in range(1, 9)]
    for number, path in enumerate(paths, 1):
        if not path.exists():
            images = simulate_pair(number, (3, 6, 12)[number % 3], np.random.default_rng(number))[
                :2
            ]
            scaled = [
                IntensityNormalizer.fit(image.data, "minmax").normalize(image.data)
                for image in images
            ]
            np.save(path, np.stack(scaled)[:, *find_bounding_box(images[1].data > 0.1, 4)])
    generator = create_initial_generator(RECIPE, None)
    for size, steps, rate in PHASES:
        schedule = {"epochs": 1, "steps_per_epoch": steps, "patch_size": size}
        optimizer = {
            "kind": "muon",
            "rate": rate,
            "betas": [0.9, 0.99],
            "warmup_steps": 10,
            "decay_share": 0.8,
        }
        recipe = RECIPE.with_overrides({"schedule": schedule, "optimiser": optimizer})
        trainer, dataset = Trainer(generator, recipe, CPU), PatchDataset(recipe, paths, None)
        TrainingRun(trainer, dataset, lambda _: 0, directory / f"{size}.pt", {}).run_steps(
            lambda _: None
        )
    return Enhancer(accelerate_generator(generator, CPU), PUBLISHED_INFO, CPU)


def main(directory):
    directory.mkdir(exist_ok=True)
    enhancer = train_enhancer(directory)
    print("PSNR in the brain | unenhanced | reference | auto | loss | patches")
    for number, age in ((18, 3), (19, 6), (20, 12)):
        scan, reference, brain = simulate_pair(number, age, np.random.default_rng(number))
        patch_counts, scores = {}, [compute_brain_psnr(scan, reference, brain)]
        for tiling in ("reference", "auto"):
            image = enhancer.enhance_array(
                scan.data, tiling, lambda _, n, t=tiling, c=patch_counts: c.update({t: n})
            )
            scores.append(compute_brain_psnr(scan.with_data(image), reference, brain))
        cells = (f"{value:.2f}" for value in (*scores, scores[1] - scores[2]))
        print(f"map {number} at {age} months", *cells, patch_counts, sep=" | ", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
