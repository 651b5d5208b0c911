"""The optimisers of one network, with their learning rate schedulers and gradient scaler."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from gambas_app.training.recipe import OptimizerSettings


class OptimizerGroup:
    """Updates `network`, which must already be channels-last and on its device.

    The learning rate is `settings.rate` until `start_schedule` is called. `scale_loss` enables the
    loss scaling that float16 needs. Another `muon_class` would change how a checkpoint resumes.
    """

    def __init__(
        self,
        network: nn.Module,
        settings: OptimizerSettings,
        scale_loss: bool,
        muon_class: type[torch.optim.Muon] = torch.optim.Muon,
    ) -> None:
        self.parameters, self.settings = list(network.parameters()), settings
        self.scaler = torch.GradScaler(self.parameters[0].device.type, enabled=scale_loss)
        if scale_loss:
            # The scaler skips an update that overflows, but the schedule must follow the step.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
        kernels = [
            parameter
            for parameter in self.parameters
            if settings.kind == "muon" and parameter.ndim == 5 and min(parameter.shape[:2]) > 2
        ]
        adam_parameters = [p for p in self.parameters if not any(p is kernel for kernel in kernels)]
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.Adam(adam_parameters, settings.rate, settings.betas, fused=True)
        ]
        # Muon takes only matrices, so it gets 2-D views that share the kernels' memory.
        self.matrix_views = [(kernel, _view_as_matrix(kernel.detach())) for kernel in kernels]
        if kernels:
            matrices = [matrix for _, matrix in self.matrix_views]
            self.optimizers.append(
                muon_class(
                    matrices, settings.rate, weight_decay=0.3, adjust_lr_fn="match_rms_adamw"
                )
            )
        self.schedulers: list[LambdaLR] = []

    def start_schedule(self, total_steps: int, start_step: int = 0) -> None:
        """Schedule a linear warm-up and decay over `total_steps`, starting at `start_step`.

        Call this after `load_state_dict`. The rate depends only on the step, so checkpoints hold no
        scheduler state.
        """
        settings = self.settings

        def compute_factor(step: int) -> float:
            warmup = (step + 1) / (settings.warmup_steps + 1)
            decay = (total_steps - step) / max(settings.decay_share * total_steps, 1)
            return min(1, warmup, decay)

        for optimizer in self.optimizers:
            optimizer.param_groups[0]["initial_lr"] = settings.rate  # 0.1.0 did not store it
        self.schedulers = [
            LambdaLR(optimizer, compute_factor, last_epoch=start_step - 1)
            for optimizer in self.optimizers
        ]

    def minimize_loss(self, loss: Tensor) -> None:
        """Backpropagate `loss`, clip the gradients, update the weights and advance the schedule."""
        self.scaler.scale(loss).backward()
        for kernel, matrix in self.matrix_views:
            assert kernel.grad is not None
            matrix.grad = _view_as_matrix(kernel.grad)
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.settings.clip)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        for scheduler in self.schedulers:
            scheduler.step()
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the optimisers and the scaler, under the checkpoint's keys."""
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"optimisers": states, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` that `state_dict` returned."""
        for optimizer, optimizer_state in zip(self.optimizers, state["optimisers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def _view_as_matrix(kernel: Tensor) -> Tensor:
    return kernel.movedim(1, -1).view(len(kernel), -1)
