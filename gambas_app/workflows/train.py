"""The train level: a Nipype graph prepares the pairs, and this process trains on them.

The loop runs here and not in a worker, so that `torchrun` and a scheduler's signals reach it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from torch import distributed, nn
from torch.utils.tensorboard import SummaryWriter

from gambas_app.anatomy.label_maps import load_label_map
from gambas_app.anatomy.templates import TemplateSet
from gambas_app.bids.derivatives import check_output_directory, describe_dataset
from gambas_app.config import RunConfig
from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import Model
from gambas_app.errors import UsageError
from gambas_app.files import hash_file, lock_file
from gambas_app.networks.model_info import ModelInfo
from gambas_app.networks.weights import save_generator
from gambas_app.reports.dictionary import write_described_table
from gambas_app.training.assessment import compute_mean_psnr, select_validation_pairs
from gambas_app.training.checkpoint import Checkpoint
from gambas_app.training.datasets import PatchDataset
from gambas_app.training.distributed import DistributedContext, join_process_group
from gambas_app.training.initialization import create_initial_generator
from gambas_app.training.loop import StepReport, TrainingRun
from gambas_app.training.pairs import TrainingPair
from gambas_app.training.recipe import Recipe
from gambas_app.training.simulated import Simulator
from gambas_app.training.split import SPLIT_FRACTIONS
from gambas_app.training.testing import TrainingSummary, evaluate_trained_model
from gambas_app.training.trainer import Trainer, measure_step_seconds
from gambas_app.workflows.training_data import Splits, TrainingData

StepCallback = Callable[[StepReport], None]


class TrainRun:
    """Plan training `recipe` on the dataset in `config`. Creating it writes nothing.

    Pairs are aligned to `templates`. `initial_model`, `split_file` and `label_map_directory` are
    --init, --split and --label-maps.
    """

    def __init__(
        self,
        config: RunConfig,
        recipe: Recipe,
        templates: TemplateSet,
        initial_model: Model | None = None,
        split_file: Path | None = None,
        label_map_directory: Path | None = None,
    ) -> None:
        check_output_directory(config.selection.root, config.output_directory)
        self.config, self.recipe, self.initial_model = config, recipe, initial_model
        self.label_map_paths = _list_label_maps(label_map_directory, recipe)
        self.context = DistributedContext.from_environment()
        self.device = self.context.select_device(config.device)
        core_count = max(config.resources.core_count // self.context.local_world_size, 1)
        self.resources = replace(config.resources, nprocs=core_count)
        self.directory = config.output_directory / "training" / recipe.name
        self.checkpoint_path = self.directory / "checkpoint.pt"
        resumed = (
            Checkpoint.load(self.checkpoint_path).identity if self.checkpoint_path.exists() else {}
        )
        self.data = TrainingData(
            config, recipe, templates, initial_model, split_file, resumed.get("pairs")
        )
        self.generator = create_initial_generator(recipe, initial_model)
        torch.set_num_threads(self.resources.omp_nthreads or core_count)

    def estimate_seconds(self) -> float:
        """Return the time that all training steps will take, from timing a few on this device."""
        schedule = self.recipe.schedule
        pair_count = SPLIT_FRACTIONS["train"] * len(self.data.pairs)
        epoch_steps = schedule.steps_per_epoch or math.ceil(
            pair_count / schedule.batch / self.context.world_size
        )
        return (
            schedule.epochs
            * epoch_steps
            * measure_step_seconds(self.generator, self.recipe, self.device)
        )

    @contextmanager
    def join_ranks(self) -> Iterator[None]:
        """Connect this process to the other ranks, for `prepare_splits` and `train_model`."""
        with (
            join_process_group(self.context, self.device),
            lock_file(self.directory / f"rank-{self.context.rank}"),
        ):
            yield

    def prepare_splits(self, progress: Callable[[int, int], None]) -> Splits:
        """Prepare this rank's part of the pairs, reporting `progress`, and return all the splits."""
        describe_dataset(self.config.output_directory, self.config.selection.root, {})
        rank, world_size = self.context.rank, self.context.world_size
        errors = self.data.prepare_pairs(
            self.data.pairs[rank::world_size], self.resources, progress
        )
        if world_size > 1:
            rank_errors: list[dict[str, str]] = [{}] * world_size
            distributed.all_gather_object(rank_errors, errors)
            errors = {name: error for each in rank_errors for name, error in each.items()}
        return self.data.split_pairs(errors)

    def train_model(
        self, splits: Splits, progress: StepCallback
    ) -> tuple[Model, Checkpoint] | None:
        """Train on `splits`, reporting `progress`. Rank 0 saves and returns the model and its state."""
        info = self.describe_model(splits)
        identity = {
            "pairs": {name: [pair.cache_name for pair in pairs] for name, pairs in splits.items()},
            "--init": self.initial_model and hash_file(self.initial_model.path),
            "--label-maps": [path.name for path in self.label_map_paths],
        }
        scored_pairs = select_validation_pairs(
            splits["validation"], self.recipe.schedule.validation_pairs
        )

        def validate_generator(generator: nn.Module) -> float:
            return compute_mean_psnr(scored_pairs, Enhancer(generator, info, self.device))

        torch.manual_seed(self.recipe.schedule.seed)  # for the discriminator
        run = TrainingRun(
            Trainer(self.generator, self.recipe, self.device),
            self._make_dataset(splits["train"], info),
            validate_generator,
            self.checkpoint_path,
            identity,
            self.resources.core_count,
        )
        if self.context.rank:
            run.run_steps(lambda _: None)
            return None
        rows = {
            (f"sub-{pair.scan.subject}", name) for name, pairs in splits.items() for pair in pairs
        }
        write_described_table(
            self.directory / "split.tsv",
            pd.DataFrame(sorted(rows), columns=["participant_id", "split"]),
        )
        checkpoint = self._run_with_tensorboard(run, progress)
        path = self.config.output_directory / "models" / f"{self.recipe.name}.safetensors"
        save_generator(checkpoint.best_weights, info, path)
        return Model(choice=str(path), path=path, info=info), checkpoint

    def evaluate_model(
        self, model: Model, checkpoint: Checkpoint, splits: Splits
    ) -> TrainingSummary:
        """Test `model`, which `checkpoint` gave, on `splits`, and write its card and page."""
        return evaluate_trained_model(
            model,
            self.initial_model,
            self.recipe,
            checkpoint,
            splits,
            self.data.excluded,
            self.directory,
            str(self.device),
        )

    def describe_model(self, splits: Splits) -> ModelInfo:
        """Return the metadata of a model that is trained on `splits`."""
        pairs, initial = splits["train"], self.initial_model.info if self.initial_model else None
        ages = [
            pair.scan.table_metadata.age.months for pair in pairs if pair.scan.table_metadata.age
        ]
        subjects = {pair.scan.subject for pair in (*pairs, *splits["validation"])}
        hashes = {scan.hash_voxels() for scan in self.data.plan.scans if scan.subject in subjects}
        if pairs[0].low_field:
            mixture = ", mixed with simulated ones" if self.recipe.simulation.share else ""
            trained_on = f"{len(pairs)} of the study's pairs{mixture}"
        else:
            trained_on = f"low-field scans simulated from {len(pairs)} high-field ones"
        return ModelInfo(
            name=self.recipe.name,
            architecture=self.recipe.generator,
            scaling=self.recipe.input.scaling,
            interpolation=self.recipe.input.interpolation,
            axis_order=initial.axis_order if initial else "RAS",
            age_range_months=(min(ages), max(ages)) if ages else None,
            fused_input=any(len(pair.low_field) > 1 for pair in pairs),
            mirrored=self.recipe.augmentation.is_symmetric,
            restoring=False,  # data consistency would undo the change to the targets' contrast
            trained_on=trained_on,
            seen_scans=tuple(
                sorted({*filter(None, hashes), *(initial.seen_scans if initial else ())})
            ),
        )

    def _run_with_tensorboard(self, run: TrainingRun, progress: StepCallback) -> Checkpoint:
        with SummaryWriter(
            self.directory / "tensorboard", purge_step=len(run.state.history) + 1
        ) as writer:

            def log_step(report: StepReport) -> None:
                row = report.epoch or {}
                for name in row.keys() - {"epoch"}:
                    writer.add_scalar(name, row[name], row["epoch"])
                progress(report)

            return run.run_steps(log_step)

    def _make_dataset(self, pairs: list[TrainingPair], info: ModelInfo) -> PatchDataset:
        label_maps = [load_label_map(path) for path in self.label_map_paths]
        return PatchDataset(
            self.recipe,
            [pair.images_path for pair in pairs if pair.low_field],
            Simulator(self.recipe, [*(pair.images_path for pair in pairs), *label_maps]),
            axis_order=info.axis_order or "RAS",
            rank=self.context.rank,
            world_size=self.context.world_size,
        )


def _list_label_maps(directory: Path | None, recipe: Recipe) -> list[Path]:
    paths = sorted(directory.glob("*.nii*")) if directory else []
    if directory and not (paths and recipe.simulation.share):
        raise UsageError(
            f"{directory}: --label-maps needs NIfTI files there, and a recipe whose simulation.share is above 0."
        )
    return paths
