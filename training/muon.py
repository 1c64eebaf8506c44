"""The Muon optimiser."""

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Implements Muon (Jordan et al., 2024) in float32, since torch's bfloat16 is slow on CPUs."""

    def __init__(self, weights: list[Tensor], lr: float) -> None:
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
            update = _orthogonalised(update.flatten(1)).view(weight.shape)
            weight.mul_(1 - 0.02 * group["lr"]).sub_(update, alpha=group["lr"])


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Push every singular value of a matrix towards 1, by Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.T if tall else x
