"""Muon with float32 orthogonalisation on a CPU, where bfloat16 is often emulated and slow."""

from typing import Any

import torch
from torch import Tensor


class Float32Muon(torch.optim.Muon):
    """`torch.optim.Muon`, always with Nesterov momentum and `adjust_lr_fn="match_rms_adamw"`."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every matrix from its gradient."""
        for group in self.param_groups:
            for matrix in group["params"]:
                average = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
                average.lerp_(matrix.grad, 1 - group["momentum"])
                update = _orthogonalize(matrix.grad.lerp(average, group["momentum"]), group)
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * 0.2 * max(matrix.shape) ** 0.5)


def _orthogonalize(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    """Apply the Newton-Schulz iteration with the settings of the parameter `group`."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T, group).T
    linear, cubic, quintic = group["ns_coefficients"]
    matrix = matrix.bfloat16() if matrix.is_cuda else matrix
    matrix = matrix / matrix.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
