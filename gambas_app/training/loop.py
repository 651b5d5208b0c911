"""The training loop: steps, validation, checkpoints and graceful shutdown."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from gambas_app.errors import GambasError, InterruptedRunError
from gambas_app.networks.fast.buffers import retain_freed_memory
from gambas_app.training.augmentation import augment_batch
from gambas_app.training.checkpoint import Checkpoint
from gambas_app.training.datasets import STEP_STREAM, PatchDataset
from gambas_app.training.loading import STOP_SIGNALS, open_batch_loader
from gambas_app.training.trainer import Trainer

# Of width * batch * voxels. With larger tensors, heap fragmentation could exhaust a laptop's memory.
_MAX_SIZE_TO_RETAIN_MEMORY = 2**25


@dataclass(frozen=True)
class StepReport:
    """The progress and timing of a run after `step` of its `total_steps`."""

    step: int
    total_steps: int
    seconds: float
    waiting_seconds: float  # the part of `seconds` spent loading the batch
    epoch: dict[str, float] | None  # the row of the history, if this step ended an epoch


@dataclass
class TrainingRun:
    """Trains `trainer` on `dataset`, resuming from `checkpoint_path` if that file exists.

    `validate` scores a generator, and higher is better. `identity` describes the data, which a
    resumed run must match. `worker_count` limits the data loading processes. Only rank 0 validates
    and saves.
    """

    trainer: Trainer
    dataset: PatchDataset
    validate: Callable[[nn.Module], float]
    checkpoint_path: Path
    identity: dict[str, Any]
    worker_count: int = 1

    def __post_init__(self) -> None:
        self.recipe = self.dataset.recipe
        schedule = self.recipe.schedule
        patches_per_step = schedule.batch * self.dataset.world_size
        self.steps_per_epoch = schedule.steps_per_epoch or math.ceil(
            self.dataset.source_count / patches_per_step
        )
        self.total_steps = schedule.epochs * self.steps_per_epoch
        recipe = self.recipe.model_dump(
            mode="json", exclude={"description": True, "schedule": {"checkpoint_seconds"}}
        )
        identity = {**recipe, **self.identity, "steps in an epoch": self.steps_per_epoch}
        self.state = Checkpoint.load_or_create(self.checkpoint_path, identity)
        if self.state.trainer_state:
            self.trainer.load_state_dict(self.state.trainer_state)
            pools = self.state.image_pools
            self.trainer.image_pool = pools[self.dataset.rank % len(pools)]
        self.trainer.start_schedule(self.total_steps, self.state.step)

    def run_steps(self, on_step: Callable[[StepReport], None]) -> Checkpoint:
        """Run the remaining steps, calling `on_step` after each, and return the final state.

        SIGTERM or SIGINT saves a checkpoint and raises `InterruptedRunError`. A loss that is not
        finite raises `GambasError` without saving.
        """
        state, schedule = self.state, self.recipe.schedule
        steps = range(state.step, self.total_steps)
        size = self.recipe.generator.width * schedule.batch * schedule.patch_size**3
        with (
            _catch_stop_signals() as stop_event,
            open_batch_loader(
                self.dataset, steps, self.trainer.device, self.worker_count
            ) as batches,
            retain_freed_memory(size <= _MAX_SIZE_TO_RETAIN_MEMORY),
        ):
            if state.starting_score is None and self.dataset.rank == 0:
                state.starting_score = self._validate_generator()
            save_time = start_time = time.monotonic()
            for batch in batches:
                waiting_seconds = time.monotonic() - start_time
                losses = self._train_batch(batch)
                has_diverged, is_stopping, is_due = self._reduce_any(
                    not all(map(math.isfinite, losses.values())),
                    stop_event.is_set(),
                    time.monotonic() - save_time >= schedule.checkpoint_seconds,
                )
                if has_diverged:
                    raise self._make_divergence_error()
                seconds = time.monotonic() - start_time
                epoch = self._record_losses(losses)
                if is_stopping or is_due or state.step == self.total_steps:
                    self._save_checkpoint()
                    save_time = time.monotonic()
                on_step(StepReport(state.step, self.total_steps, seconds, waiting_seconds, epoch))
                if is_stopping:
                    raise InterruptedRunError(
                        f"Stopped at step {state.step} and saved {self.checkpoint_path}. "
                        "The same command resumes."
                    )
                start_time = time.monotonic()
        return state

    def _train_batch(self, batch: Tensor) -> dict[str, float]:
        key = [self.recipe.schedule.seed, STEP_STREAM, self.dataset.rank, self.state.step]
        rng = np.random.default_rng(key)
        torch.manual_seed(rng.integers(2**31))
        images = augment_batch(batch, self.recipe.augmentation, self.dataset.axis_order, rng)
        return self.trainer.train_batch(images, rng)

    def _record_losses(self, losses: dict[str, float]) -> dict[str, float] | None:
        state = self.state
        state.step += 1
        for name, loss in losses.items():
            state.epoch_losses[name] = state.epoch_losses.get(name, 0) + loss / self.steps_per_epoch
        epoch, step_in_epoch = divmod(state.step, self.steps_per_epoch)
        if step_in_epoch:
            return None
        row, state.epoch_losses = {"epoch": epoch, **state.epoch_losses}, {}
        is_due = epoch % self.recipe.schedule.validate_every == 0 or state.step == self.total_steps
        if is_due and self.dataset.rank == 0:
            row["validation"] = score = self._validate_generator()
            if math.isfinite(score) and (state.best_score is None or score > state.best_score):
                weights = self.trainer.networks["generator"].state_dict()
                state.best_weights = {k: v.to("cpu", copy=True) for k, v in weights.items()}
                state.best_score, state.best_epoch = score, epoch
        state.history.append(row)
        return row

    def _validate_generator(self) -> float:
        generator = self.trainer.networks["generator"]
        score = self.validate(generator.eval())
        generator.train()
        return score

    def _save_checkpoint(self) -> None:
        networks = self.trainer.networks.values()
        if not all(p.isfinite().all() for network in networks for p in network.parameters()):
            raise self._make_divergence_error()
        pools: list[Any] = [
            [fake.cpu() for fake in self.trainer.image_pool]
        ] * self.dataset.world_size
        if distributed.is_initialized():
            distributed.gather_object(pools[0], pools if self.dataset.rank == 0 else None)
        if self.dataset.rank == 0:
            self.state.trainer_state, self.state.image_pools = self.trainer.state_dict(), pools
            self.state.save(self.checkpoint_path)

    def _reduce_any(self, *conditions: bool) -> list[bool]:
        """Return, for each of `conditions`, whether it holds on any rank."""
        if not distributed.is_initialized():
            return list(conditions)
        counts = torch.tensor(conditions, dtype=torch.int32, device=self.trainer.device)
        distributed.all_reduce(counts)
        return counts.bool().tolist()

    def _make_divergence_error(self) -> GambasError:
        has_checkpoint = self.checkpoint_path.exists()
        return GambasError(
            f"The loss became NaN or infinite at step {self.state.step + 1}. "
            + (f"{self.checkpoint_path} holds the last finite state. " if has_checkpoint else "")
            + 'Train under another --name, with a lower optimiser.rate or precision = "float32".'
        )


@contextmanager
def _catch_stop_signals() -> Iterator[Event]:
    """Provide an event that SIGTERM and SIGINT set, instead of ending the process."""
    stop_event = Event()
    previous_handlers = [
        signal.signal(signal_number, lambda *_: stop_event.set()) for signal_number in STOP_SIGNALS
    ]
    try:
        yield stop_event
    finally:
        for signal_number, handler in zip(STOP_SIGNALS, previous_handlers, strict=True):
            signal.signal(signal_number, handler)
