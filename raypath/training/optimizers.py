"""The optimizers and schedules of the published methods."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from raypath.study.model_choice import Training


class LookaheadRAdam(torch.optim.RAdam):
    """RAdam that, every sixth step, goes back half way to where it was six steps before (Zhang et al. 2019)."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        # The slow weights start as the weights before the first step.
        starts = {} if self.state else {parameter: parameter.clone() for parameter in parameters}
        super().step(closure)
        for parameter in parameters:
            state = self.state[parameter]
            slow = state.setdefault("slow", starts.get(parameter))
            if state["step"] % 6 == 0:
                parameter.copy_(slow.lerp_(parameter, 0.5))


def make_optimizer(parameters: Iterable[torch.nn.Parameter], settings: Training) -> torch.optim.Optimizer:
    """Builds the optimizer that the settings name."""
    options: dict[str, Any] = {"lr": settings.lr, "betas": settings.betas, "weight_decay": settings.weight_decay}
    if settings.optimizer == "lookahead_radam":
        return LookaheadRAdam(parameters, **options, decoupled_weight_decay=True)
    return torch.optim.Adam(parameters, **options, decoupled_weight_decay=settings.optimizer == "adamw", fused=True)


def start_epoch(optimizer: torch.optim.Optimizer, settings: Training, epoch: int) -> None:
    """Sets an epoch's learning rate. It depends only on the epoch, so a resumed fit needs no scheduler's state."""
    remaining = (1 + math.cos(math.pi * epoch / settings.epochs)) / 2 if settings.schedule == "cosine" else 1
    for group in optimizer.param_groups:
        group["lr"] = settings.lr * (settings.final_lr_share + (1 - settings.final_lr_share) * remaining)
