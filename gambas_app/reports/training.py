"""The HTML report and Markdown model card of a trained model."""

from pathlib import Path
from typing import Any

import pandas as pd

from gambas_app.evaluation.image_metrics import METRICS
from gambas_app.files import hash_file
from gambas_app.reports.pages import encode_data_uri, write_page
from gambas_app.reports.plots import plot_training_curves

_CURVE_TITLES = {
    "validation": "Validation PSNR (dB)",
    "l1": "L1 loss",
    "adversarial": "Adversarial loss",
    "discriminator": "Discriminator's loss",
}


def write_training_report(
    model_path: Path,
    output_directory: Path,
    history: pd.DataFrame,
    figures: dict[str, bytes],
    **context: Any,
) -> Path:
    """Write the card beside `model_path` and report.html in `output_directory`; return the latter.

    `history` has one row per epoch, `figures` maps methods to JPEG data, and `context` holds the
    other template variables.
    """
    context |= {"metrics": METRICS, "sha256": hash_file(model_path), "file": model_path.name}
    write_page(model_path.with_suffix(".md"), "card.md", **context)
    figure_uris = {name: encode_data_uri(figure) for name, figure in figures.items()}
    write_page(
        output_directory / "report.html",
        "training.html",
        curves=plot_training_curves(history, _CURVE_TITLES),
        figures=figure_uris,
        **context,
    )
    return output_directory / "report.html"
