"""Test a trained model, and write its scores, card and page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from gambas_app.bids.results import HIGH_FIELD, UNENHANCED
from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import Model
from gambas_app.evaluation.group import summarize_metric
from gambas_app.imaging.volume import Volume
from gambas_app.reports.dictionary import write_described_table
from gambas_app.reports.slices import render_comparison_figures
from gambas_app.reports.training import write_training_report
from gambas_app.training.assessment import (
    compute_mean_psnr,
    load_evaluation_arrays,
    score_arrays,
    select_validation_pairs,
)
from gambas_app.training.checkpoint import Checkpoint
from gambas_app.training.pairs import TrainingPair
from gambas_app.training.recipe import Recipe

INITIAL_MODEL, TRAINED_MODEL = "starting model", "trained model"  # in test_metrics.tsv


@dataclass(frozen=True)
class TrainingSummary:
    """The files of a finished run, and a `verdict` on whether training helped."""

    model_path: Path
    page_path: Path
    verdict: str


def evaluate_trained_model(
    model: Model,
    initial_model: Model | None,
    recipe: Recipe,
    checkpoint: Checkpoint,
    splits: Mapping[str, Sequence[TrainingPair]],
    excluded: Mapping[str, str],
    directory: Path,
    device: str,
) -> TrainingSummary:
    """Compare `model` with its input and `initial_model` on the test split, on `device`.

    The table and page go into `directory`. They also show the `recipe`, the history in
    `checkpoint`, the sizes of `splits`, and the reasons for the `excluded` scans.
    """
    models = {
        UNENHANCED: None,
        **({INITIAL_MODEL: initial_model} if initial_model else {}),
        TRAINED_MODEL: model,
    }
    table, figures = _score_test_pairs(splits["test"], models, device)
    write_described_table(directory / "test_metrics.tsv", table)
    subject_means = (
        table[table.region == "brain"]
        .dropna()
        .groupby(["method", "metric", "participant_id"])
        .value.mean()
    )
    summary = {
        key: summarize_metric(values.to_numpy(), key[1])
        for key, values in subject_means.groupby(["method", "metric"])
    }

    scored_pairs = select_validation_pairs(splits["validation"], recipe.schedule.validation_pairs)
    validation_text = "the validation children"
    if len(scored_pairs) < len(splits["validation"]):
        validation_text = f"{len(scored_pairs)} of the validation pairs"
    baselines = {"the unenhanced input": (UNENHANCED, compute_mean_psnr(scored_pairs, None))}
    if initial_model and checkpoint.starting_score is not None:
        baselines["its starting model"] = (INITIAL_MODEL, checkpoint.starting_score)
    sentences, is_improved = [], True
    for description, (method, validation_psnr) in baselines.items():
        validation_gain = (checkpoint.best_score or 0) - validation_psnr
        test_gain = summary[TRAINED_MODEL, "psnr"].mean - summary[method, "psnr"].mean
        is_better = min(validation_gain, test_gain) > 0
        is_improved &= is_better
        sentences.append(
            f"It {'beat' if is_better else 'did not beat'} {description}: PSNR changed by "
            f"{validation_gain:+.2f} dB on {validation_text} and {test_gain:+.2f} dB on the test children."
        )
    page_path = write_training_report(
        model.path,
        directory,
        history=pd.DataFrame(checkpoint.history),
        figures=figures,
        info=model.info,
        start=initial_model and initial_model.info.name,
        recipe=recipe.model_dump_json(indent=2),
        verdict=" ".join(sentences),
        improved=is_improved,
        best_epoch=checkpoint.best_epoch,
        summary=summary,
        methods=list(models),
        simulated=not splits["test"][0].low_field,
        counts={
            name: (len({pair.scan.subject for pair in pairs}), len(pairs))
            for name, pairs in splits.items()
        },
        excluded=excluded,
    )
    return TrainingSummary(model.path, page_path, " ".join(sentences))


def _score_test_pairs(
    pairs: Sequence[TrainingPair], models: Mapping[str, Model | None], device: str
) -> tuple[pd.DataFrame, dict[str, bytes]]:
    """Return the scores of each of `models` on `pairs`, and figures of the last pair."""
    rows, examples = [], {}
    for method, model in models.items():
        enhancer = Enhancer.load(model, device=device) if model else None
        for pair in pairs:
            examples[method], target, regions = arrays = load_evaluation_arrays(pair, enhancer)
            rows += [
                (f"sub-{pair.scan.subject}", pair.scan.name, method, region, metric, value)
                for region, scores in score_arrays(arrays).items()
                for metric, value in scores.items()
            ]
    examples[HIGH_FIELD] = target
    figures = render_comparison_figures(
        [Volume(data, np.eye(4)) for data in examples.values()], regions["brain"]
    )
    table = pd.DataFrame(
        rows, columns=["participant_id", "source", "method", "region", "metric", "value"]
    )
    return table.astype({"value": float}), dict(zip(examples, figures, strict=True))
