"""Score a generator on prepared pairs, with the tiling and metrics that `participant` uses."""

from collections.abc import Sequence

import numpy as np

from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.evaluation.image_metrics import Scores, compute_psnr, match_intensity, score_image
from gambas_app.evaluation.lpips_files import load_lpips
from gambas_app.imaging.volume import Volume
from gambas_app.processing.metrics import make_regions
from gambas_app.training.datasets import BACKGROUND
from gambas_app.training.pairs import TrainingPair

EvaluationArrays = tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]


def load_evaluation_arrays(pair: TrainingPair, enhancer: Enhancer | None) -> EvaluationArrays:
    """Return the output of `enhancer` for `pair` (with None, the input), the target and the regions."""
    image, target = np.load(pair.images_path).astype(np.float32)
    if enhancer:
        volume = Volume(image, np.eye(4)).reorient(enhancer.info.axis_order or "RAS")
        image = volume.with_data(enhancer.enhance_scaled(volume.data)).reorient().data
    with np.load(pair.regions_path) as file:
        regions = make_regions(file["regions"] > 0, file["regions"] == 2)
    return image - BACKGROUND, target - BACKGROUND, regions


def select_validation_pairs(pairs: Sequence[TrainingPair], max_count: int) -> list[TrainingPair]:
    """Return `max_count` of `pairs` at even intervals, or all of them if `max_count` is 0."""
    count = min(max_count or len(pairs), len(pairs))
    return [pairs[(2 * index + 1) * len(pairs) // (2 * count)] for index in range(count)]


def compute_mean_psnr(pairs: Sequence[TrainingPair], enhancer: Enhancer | None) -> float:
    """Return the PSNR of `enhancer` inside the brain, averaged over the subjects of `pairs`."""
    by_subject: dict[str, list[float]] = {}
    for pair in pairs:
        image, target, regions = load_evaluation_arrays(pair, enhancer)
        brain_mask = regions["brain"]
        image, target = match_intensity(image, target, brain_mask)
        psnr = compute_psnr(image[brain_mask], target[brain_mask])
        by_subject.setdefault(pair.scan.subject, []).append(psnr)
    return float(np.mean([np.mean(scores) for scores in by_subject.values()]))


def score_arrays(arrays: EvaluationArrays) -> dict[str, Scores]:
    """Return the image metrics of `arrays`, by region."""
    return score_image(*arrays, load_lpips())
