"""`gambas-bids BIDS OUT train`."""

from argparse import Namespace
from typing import Any

from gambas_app.anatomy.templates import resolve_templates
from gambas_app.cli.options import build_config
from gambas_app.cli.progress import ProgressBar, console, format_duration
from gambas_app.enhancement.models import Model, resolve_model
from gambas_app.errors import UsageError
from gambas_app.training.loop import StepReport
from gambas_app.training.recipe import Recipe, load_recipe
from gambas_app.workflows.train import TrainRun

# A model's name becomes the `desc-` of its outputs, which must differ from these.
_RESERVED_NAMES = ("gambas", "starter", "preproc", "highfield", "brain")
_FINETUNE_RECIPE = "finetune"
_LONG_RUN_SECONDS = 12 * 3600


def create_run(arguments: Namespace) -> TrainRun:
    """Plan the run that `arguments` describe, without writing anything."""
    templates = resolve_templates(arguments.template)
    readout = arguments.mamba_readout
    if readout and not arguments.init:
        raise UsageError("--mamba-readout describes the .pth given to --init. Omit it.")
    if arguments.config == _FINETUNE_RECIPE and not arguments.init:
        raise UsageError(
            f"--config {_FINETUNE_RECIPE}: is too short to train a new network. Add --init starter."
        )
    initial_model = resolve_model(arguments.init, templates, readout) if arguments.init else None
    recipe = _build_recipe(arguments, initial_model)
    return TrainRun(
        build_config(arguments),
        recipe,
        templates,
        initial_model,
        arguments.split,
        arguments.label_maps,
    )


def run_level(arguments: Namespace) -> int:
    """Train the model that `arguments` describe, and return the exit status."""
    run = create_run(arguments)
    console.quiet = run.context.rank > 0
    _print_plan(run, arguments.config)
    if arguments.dry_run:
        _print_excluded(run)
        return 0

    with run.join_ranks():
        with ProgressBar("Preparing pairs") as bar:
            splits = run.prepare_splits(bar.update)
        _print_excluded(run)
        with ProgressBar("Training") as bar:
            last_validation = ""

            def report_step(report: StepReport) -> None:
                nonlocal last_validation
                if (row := report.epoch) and "validation" in row:
                    last_validation = (
                        f"Validation PSNR {row['validation']:.2f} dB at epoch {row['epoch']}."
                    )
                bar.update(report.step, report.total_steps, last_validation)

            trained = run.train_model(splits, report_step)
    if trained:
        summary = run.evaluate_model(*trained, splits)
        console.print(
            f"{summary.verdict}\nModel: {summary.model_path}\nReport: {summary.page_path}"
        )
    return 0


def _print_plan(run: TrainRun, recipe_choice: str | None) -> None:
    pairs, seconds = run.data.pairs, run.estimate_seconds()
    kind = "pairs" if pairs[0].low_field else "high-field scans, from which pairs are simulated"
    console.print(
        f"Model {run.recipe.name}: {run.recipe.schedule.epochs} epochs, from {len(pairs)} {kind}."
    )
    if seen := run.data.seen_subjects & {pair.scan.subject for pair in pairs}:
        console.print(
            f"The --init model was trained on {len(seen)} of these children, so none of them is held out."
        )
    console.print(
        f"Expected time on {run.device}: about {format_duration(seconds)}, besides preparing and validating."
    )
    if (
        seconds > _LONG_RUN_SECONDS
        and run.initial_model
        and run.recipe.generator.family == "gambas"  # the others need larger patches
        and recipe_choice != _FINETUNE_RECIPE
    ):
        console.print(
            f"--config {_FINETUNE_RECIPE} is a short recipe, with which --init starter ends overnight "
            "on a laptop. Add --dry-run to see its time here."
        )


def _print_excluded(run: TrainRun) -> None:
    for name, reason in run.data.excluded.items():
        console.print(f"left out: {name}: {reason}")


def _build_recipe(arguments: Namespace, initial_model: Model | None) -> Recipe:
    recipe = inherited = Recipe()
    if initial_model:
        info = initial_model.info
        recipe = inherited = recipe.with_overrides(
            {
                "generator": info.architecture.model_dump(),
                "input": {"scaling": info.scaling, "interpolation": info.interpolation},
            }
        )
    if arguments.config:
        recipe = load_recipe(arguments.config, recipe)

    def get_overrides(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(arguments, name)) is not None}

    if recipe.name in _RESERVED_NAMES:
        recipe = recipe.with_overrides({"name": Recipe().name})
    recipe = recipe.with_overrides(
        {
            "schedule": get_overrides("epochs", "patch_size", "seed"),
            "generator": get_overrides("width"),
        }
        | get_overrides("name")
    )
    if recipe.name.lower() in _RESERVED_NAMES:
        raise UsageError(
            f"--name {recipe.name}: gambas-bids uses that name itself. Choose another."
        )
    if initial_model and (recipe.generator, recipe.input) != (inherited.generator, inherited.input):
        raise UsageError(
            f"{initial_model.path}: fixes the network and its input, but --width or the recipe changes "
            "them. Omit those settings, or --init."
        )
    return recipe
