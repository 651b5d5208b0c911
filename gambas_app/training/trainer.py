"""One training step of the generator and the discriminator."""

import copy
import time
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from gambas_app.errors import UsageError
from gambas_app.networks.device import get_half_dtype, to_channels_last
from gambas_app.networks.discriminator import PatchDiscriminator
from gambas_app.networks.fast.gpu import swap_gpu_layers
from gambas_app.training.initialization import initialize_weights
from gambas_app.training.optimizers import OptimizerGroup
from gambas_app.training.recipe import Recipe

_SLOW_STEP_SECONDS = 30


class Trainer:
    """Holds `generator` on `device`, with the discriminator and optimisers that `recipe` specifies."""

    def __init__(self, generator: nn.Module, recipe: Recipe, device: torch.device) -> None:
        self.loss_settings, self.device = recipe.loss, device
        self.autocast_dtype = _select_autocast_dtype(recipe, device)
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True  # every step has the same shapes
            if self.autocast_dtype:
                swap_gpu_layers(generator)
        self.networks = {"generator": generator}
        if recipe.loss.adversarial:
            self.networks["discriminator"] = PatchDiscriminator(recipe.loss.discriminator_width)
            initialize_weights(self.networks["discriminator"], recipe.optimiser.initial_sd)
        self.optimizers, self.parallel_networks = {}, {}
        for name, network in self.networks.items():
            to_channels_last(network).to(device).train()
            self.optimizers[name] = OptimizerGroup(
                network, recipe.optimiser, self.autocast_dtype == torch.float16
            )
            is_distributed = distributed.is_initialized()
            self.parallel_networks[name] = (
                DistributedDataParallel(network) if is_distributed else network
            )
        self.image_pool: list[Tensor] = []

    def start_schedule(self, total_steps: int, start_step: int = 0) -> None:
        """Start the learning rate schedule of a run of `total_steps` at `start_step`."""
        for optimizer in self.optimizers.values():
            optimizer.start_schedule(total_steps, start_step)

    def train_batch(self, batch: Tensor, rng: np.random.Generator) -> dict[str, float]:
        """Update the generator, then the discriminator, and return each loss before the update.

        `batch` is (batch, channel, n, n, n), with the channels input, target and optionally loss
        weight. `rng` samples the image pool.
        """
        low_field, target, *weights = batch.split(1, 1)
        discriminator = self.networks.get("discriminator")
        with self._enable_autocast():
            fake = self.parallel_networks["generator"](low_field).float()
            error = (fake - target).flatten(1)
            # Spline interpolation in augmentation can make a weight negative.
            weight = weights[0].flatten(1).clamp(min=0) if weights else batch.new_ones(())
            losses = {
                "l1": (weight * error.abs()).mean(),
                "rmse": ((weight * error.square()).mean(1) + 1e-8).sqrt().mean(),
            }
            if discriminator is not None:
                losses["adversarial"] = _compute_adversarial_loss(
                    discriminator.requires_grad_(False)(low_field, fake), is_real=True
                )
        total = torch.stack(
            [getattr(self.loss_settings, name) * loss for name, loss in losses.items()]
        ).sum()
        self.optimizers["generator"].minimize_loss(total)

        if discriminator is not None:
            discriminator.requires_grad_(True)
            fakes = self._sample_image_pool(torch.cat([low_field, fake.detach()], 1), rng)
            with self._enable_autocast():
                inputs = torch.cat([batch[:, :2], fakes])
                logits = self.parallel_networks["discriminator"](*inputs.split(1, 1))
                real_logits, fake_logits = logits.chunk(2)
                loss = (
                    _compute_adversarial_loss(real_logits, is_real=True)
                    + _compute_adversarial_loss(fake_logits, is_real=False)
                ) / 2
            self.optimizers["discriminator"].minimize_loss(loss)
            losses["discriminator"] = loss
        return dict(zip(losses, torch.stack(list(losses.values())).tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        """Return each network's weights and optimiser state, under the checkpoint's keys."""
        return {
            name: {"weights": network.state_dict(), "stepper": self.optimizers[name].state_dict()}
            for name, network in self.networks.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` that `state_dict` returned."""
        for name, network in self.networks.items():
            network.load_state_dict(state[name]["weights"])
            self.optimizers[name].load_state_dict(state[name]["stepper"])

    def _enable_autocast(self) -> torch.autocast:
        return torch.autocast(
            self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None
        )

    def _sample_image_pool(self, fakes: Tensor, rng: np.random.Generator) -> Tensor:
        """Once the pool is full, swap each of `fakes` with a pooled image with probability 0.5."""
        sampled = []
        for fake in fakes:
            if len(self.image_pool) < self.loss_settings.pool:
                self.image_pool.append(fake.half())
            elif self.image_pool and rng.random() < 0.5:
                index = rng.integers(len(self.image_pool))
                fake, self.image_pool[index] = self.image_pool[index].to(fake), fake.half()
            sampled.append(fake)
        return torch.stack(sampled)


def measure_step_seconds(generator: nn.Module, recipe: Recipe, device: torch.device) -> float:
    """Time a step of `recipe` on a copy of `generator`. Raise `UsageError` if `device` lacks memory."""
    trainer, size = Trainer(copy.deepcopy(generator), recipe, device), recipe.schedule.patch_size
    batch, seconds = torch.rand(recipe.schedule.batch, 2, size, size, size, device=device), 0.0
    try:
        # Compiling the CPU's kernels can exceed _SLOW_STEP_SECONDS, so a small step does it untimed.
        trainer.train_batch(batch[:1, :, :64, :64, :64], np.random.default_rng(0))
        for _ in range(3):  # on a GPU, the first steps of each shape compile kernels
            start_time = time.monotonic()
            trainer.train_batch(batch, np.random.default_rng(0))
            if (seconds := time.monotonic() - start_time) > _SLOW_STEP_SECONDS:
                break
    except torch.OutOfMemoryError as error:
        raise UsageError(
            f"{device} has too little memory for a step with patch_size={size}, "
            f"batch={recipe.schedule.batch} and width={recipe.generator.width}. "
            "Lower --patch-size or --width."
        ) from error
    return seconds


def _select_autocast_dtype(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    # In bfloat16, oneDNN's gradients read uninitialised memory if a feature map is narrower than its kernel.
    min_patch_size = 32 if recipe.generator.family == "gambas" else 96
    is_unsafe = device.type == "cpu" and recipe.schedule.patch_size < min_patch_size
    return None if is_unsafe or recipe.schedule.precision == "float32" else get_half_dtype(device)


def _compute_adversarial_loss(logits: Tensor, *, is_real: bool) -> Tensor:
    """Return the binary cross-entropy of `logits` against all ones if `is_real`, else all zeros."""
    return F.softplus(-logits.float() if is_real else logits.float()).mean()
