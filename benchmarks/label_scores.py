"""Dice and volume errors of the five tissues by which the segmenters are judged."""

import numpy as np

from gambas_app.anatomy.structures import TISSUE_GROUPS
from gambas_app.evaluation.label_metrics import compute_dice

TISSUES = {
    **{name: TISSUE_GROUPS[name] for name in ("cortex", "white matter", "subcortical grey")},
    "lateral ventricles": (4, 5, 43, 44),
    "cerebellum": TISSUE_GROUPS["cerebellum"],
}


def score_tissues(prediction, reference):
    """Return rows of Dice and of volume error in %, over `TISSUES`, for two label arrays."""
    masks = [(np.isin(prediction, each), np.isin(reference, each)) for each in TISSUES.values()]
    return np.array([(compute_dice(a, b), 100 * (a.sum() / b.sum() - 1)) for a, b in masks]).T


def print_header(*names):
    """Print the head of a Markdown table whose first columns are `names`."""
    columns = [*names, *TISSUES, "mean Dice", "mean size of volume error (%)"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(names, scores, *extra_cells):
    """Print the mean of `scores`, results of `score_tissues`, as Dice with volume error in %."""
    dice, errors = np.mean(scores, axis=0)
    cells = [f"{each:.2f}, {error:+.0f}" for each, error in zip(dice, errors, strict=True)]
    summary = f"{dice.mean():.3f}", f"{np.abs(np.array(scores)[:, 1]).mean():.1f}"
    print(f"| {' | '.join([*names, *cells, *summary, *extra_cells])} |", flush=True)
