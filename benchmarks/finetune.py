"""Fine-tune the starter on a simulated scanner outside its training ranges, and score held-out heads.

GAMBAS_TEST_DATA=... python benchmarks/finetune.py DIRECTORY [--epochs N] [--max-steps N]

Everything runs on one CPU thread, and times are CPU times. The directory keeps the study, the
model and the held-out images, and the same command resumes there.
"""

import argparse
import math
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from development import LESION_RADII_MM, LesionCase
from standard import load_training_label_map

from gambas_app.anatomy.tissues import INTRACRANIAL, make_tissue_indicator
from gambas_app.cli.bids import build_parser
from gambas_app.cli.train import create_run
from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import resolve_model
from gambas_app.evaluation.image_metrics import compute_psnr, match_intensity, score_image
from gambas_app.imaging.loading import load_volume, save_volume
from gambas_app.networks.architecture import PUBLISHED
from gambas_app.networks.weights import save_generator
from gambas_app.simulation.scanner import (
    FIELD_OF_VIEW_MM,
    Acquisition,
    apply_bias_field,
    simulate_acquisition,
)
from gambas_app.simulation.study import write_study
from gambas_app.simulation.subject import render_head
from gambas_app.training.assessment import compute_mean_psnr
from gambas_app.training.initialization import create_initial_generator
from gambas_app.training.recipe import load_recipe
from gambas_app.training.trainer import Trainer

# In `Acquisition.draw_varied`, the blur's sigma is at most 0.65 pixels and 0.43 slices (here 0.75 and
# 0.46), and the noise's 0.8 pixels. With much more blur and noise, `train` rejects the pairs' fit.
SCANNER = Acquisition(
    pixel_mm=1.6, pixel_blur_mm=1.2, slice_blur_mm=1.8, noise=0.03, noise_sigma_pixels=1.0
)
CONTRAST_EXPONENT = 1.4  # the starter's inputs have the contrast of their targets
# The label map, age in months and split of each subject. `train` requires a test split, which is not used.
STUDY = [
    (1, 0, "train"),
    (2, 1, "train"),
    (3, 2, "train"),
    (4, 3, "train"),
    (17, 1, "validation"),
    (5, 0, "test"),
]
HELD_OUT_AGES_MONTHS = {18: 0, 19: 1, 20: 2}  # by label map
CURVE_DEGREE = 5


def scan_head(head, rng):
    """Return a scan of `head` by `SCANNER`, and the transform from `head` to it, drawn with `rng`."""
    acquisition = SCANNER.draw_repeat(rng, "axial")
    image = apply_bias_field(head.with_data(head.data**CONTRAST_EXPONENT), rng, 0.04)
    scan = simulate_acquisition(image, acquisition, FIELD_OF_VIEW_MM)
    return scan, acquisition.get_pose(head.grid.center)


def write_scanner_study(root):
    """Write `STUDY` to `root` with low-field scans by `SCANNER`, and its split.tsv."""
    numbers, ages_months, splits = zip(*STUDY, strict=True)
    write_study(root, [load_training_label_map(number) for number in numbers], ages_months)
    for index, path in enumerate(sorted(root.glob("sub-*/anat/*acq-3T_T2w.nii.gz"))):
        scan, _ = scan_head(load_volume(path), np.random.default_rng(index))
        save_volume(scan, path.with_name(path.name.replace("acq-3T", "acq-axi")))
    table = pd.read_table(root / "participants.tsv").assign(split=splits)
    table.to_csv(root.parent / "split.tsv", sep="\t", index=False)


class StepLimitError(Exception):
    """Ends training at --max-steps."""


def finetune_starter(directory, epoch_count, max_steps):
    """Train in `directory` for `epoch_count` epochs or `max_steps`; return the models by name.

    The fine-tuned model has the last weights, so that a stopped run can be scored too.
    """
    arguments = [directory / "bids", directory / "out", "train", "--split", directory / "split.tsv"]
    arguments += ["--init", "starter", "--config", "finetune", "--epochs", epoch_count]
    arguments += ["--device", "cpu", "--nprocs", 1]
    run, times = create_run(build_parser().parse_args(map(str, arguments))), {}

    def record_step(report):
        times[report.step] = time.process_time()
        if report.step >= max_steps:
            raise StepLimitError

    with run.join_ranks(), suppress(StepLimitError):
        splits = run.prepare_splits(lambda *_: None)
        print({name: len(pairs) for name, pairs in splits.items()}, run.data.excluded, flush=True)
        run.train_model(splits, record_step)
    path, info = directory / "last.safetensors", run.describe_model(splits)
    save_generator(run.generator.state_dict(), info, path)
    if len(times) > 1:
        schedule, seconds = load_recipe("finetune").schedule, np.median(np.diff([*times.values()]))
        hours = seconds * schedule.epochs * schedule.steps_per_epoch / 3600
        print(f"Steps {min(times)} to {max(times)}: {seconds:.2f} s each, {hours:.1f} h in all")
    start_time = time.process_time()
    psnr = compute_mean_psnr(splits["validation"], Enhancer(run.generator.eval(), info, run.device))
    print(f"Validation: {psnr:.2f} dB in {time.process_time() - start_time:.0f} s", flush=True)
    return {"starter": run.initial_model, "finetuned": resolve_model(str(path), None)}


def score_held_out_head(number, enhancers, directory):
    """Yield the scores of the input and each of `enhancers` on label map `number`, with lesions."""
    label_map, rendered = load_training_label_map(number), []

    def render_and_keep(subject, grid):
        rendered.extend(render_head(label_map, subject, grid))
        return rendered

    case = LesionCase(SimpleNamespace(render=render_and_keep), HELD_OUT_AGES_MONTHS[number])
    reference, mask = case.reference, make_tissue_indicator(INTRACRANIAL)[rendered[1].data] > 0
    scan, pose = scan_head(reference, np.random.default_rng(number))
    scan = scan.apply_transform(np.linalg.inv(pose))
    cubic = scan.resample_to(reference.grid, "cubic")
    images = {"input": cubic} | {
        name: enhancer.postprocess_volume(enhancer.enhance_volume(cubic), scan)
        for name, enhancer in enhancers.items()
    }
    save_volume(reference, directory / f"{number}_reference.nii.gz")
    for name, image in images.items():
        save_volume(image, directory / f"{number}_{name}.nii.gz")
        scores = score_image(image.data, reference.data, {"brain": mask})["brain"]
        fitted, expected = map(image.with_data, match_intensity(image.data, reference.data, mask))
        # A curve fitted to the reference removes the part of a gain that is only contrast.
        curve = np.polynomial.Polynomial.fit(fitted.data[mask], expected.data[mask], CURVE_DEGREE)
        yield {
            "image": name,
            "label map": number,
            "PSNR": scores["psnr"],
            "SSIM": scores["ssim"],
            "PSNR after curve": compute_psnr(curve(fitted.data[mask]), expected.data[mask]),
            "lesions": sum(map(len, case.boxes.values())),
        } | {
            f"{2 * radius} mm retained": case.measure_contrast(fitted, radius)
            / case.measure_contrast(expected, radius)
            for radius in LESION_RADII_MM
        }


def report_held_out_scores(models, directory):
    """Print the scores of `models` on each held-out head and their means; save images in `directory`."""
    enhancers = {name: Enhancer.load(model, device="cpu") for name, model in models.items()}
    table = pd.DataFrame(
        row
        for number in HELD_OUT_AGES_MONTHS
        for row in score_held_out_head(number, enhancers, directory)
    ).set_index(["image", "label map"])
    for each in (table, table.groupby("image", sort=False).mean()):
        print(each.round(3).to_string(), flush=True)


def report_published_step():
    """Print the time of a step of the recipe with the published network's size and random weights."""
    recipe = load_recipe("finetune").with_overrides({"generator": PUBLISHED.model_dump()})
    trainer = Trainer(create_initial_generator(recipe, None), recipe, torch.device("cpu"))
    batch = torch.rand(recipe.schedule.batch, 2, *[recipe.schedule.patch_size] * 3)
    for _ in range(2):  # the first step compiles kernels
        start_time = time.process_time()
        trainer.train_batch(batch, np.random.default_rng(0))
    print(f"A step of the published network: {time.process_time() - start_time:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--epochs", type=int, default=load_recipe("finetune").schedule.epochs)
    parser.add_argument("--max-steps", type=int, default=math.inf)
    arguments = parser.parse_args()
    if not (arguments.directory / "split.tsv").exists():
        write_scanner_study(arguments.directory / "bids")
    models = finetune_starter(arguments.directory, arguments.epochs, arguments.max_steps)
    report_held_out_scores(models, arguments.directory)
    report_published_step()


if __name__ == "__main__":
    main()
