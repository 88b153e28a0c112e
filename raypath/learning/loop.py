"""The training loop. It runs alike in one process and in a team, and knows nothing of Ray."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from raypath.errors import FitError
from raypath.learning.checkpoints import Checkpoints, Progress, set_weights, weights_of
from raypath.learning.context import Context, Team
from raypath.learning.optimizers import make_optimizer, start_epoch
from raypath.study.model_choice import Training


class Course(Protocol):
    """What a network is taught, and how its epochs are judged."""

    def steps(self, epoch: int) -> Iterator[tuple[Iterable[Tensor], int]]:
        """For each step, this member's losses summed over its examples, and how many the whole team has.

        Steps depend only on the seed and epoch, and every member takes every step, even with no example in it.
        """

    def validate(self) -> dict[str, float]:
        """The same scores on every member."""

    def merit(self, scores: dict[str, float]) -> float:
        """The epoch with the highest is kept, and among equals the last."""

    def is_spent(self, epoch: int, best_epoch: int) -> bool:
        """Whether to stop before this epoch."""


@contextmanager
def cpu_settings(context: Context) -> Iterator[None]:
    """Tunes torch for a worker's share of the CPU, and puts the process back as it was afterwards."""
    if not context.threads:
        yield
        return
    threads_before = torch.get_num_threads()
    torch.set_num_threads(context.threads)
    torch.set_flush_denormal(True)  # Adam's averages for dead units decay into numbers that a CPU is slow with
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads_before)


def train(network: nn.Module, course: Course, settings: Training, context: Context) -> list[dict[str, float]]:
    """Fits a network, leaves it with the weights of its best epoch, and returns each epoch's scores."""
    optimizer = make_optimizer(network.parameters(), settings)
    checkpoints = Checkpoints(context.checkpoints, network, optimizer) if context.checkpoints else None
    progress = checkpoints.restore() if checkpoints else Progress()
    gradients = _one_gradient_buffer(network)
    saved_at_s = time.monotonic()

    for epoch in range(len(progress.curves), settings.epochs):
        if course.is_spent(epoch, progress.best_epoch):
            break
        network.train()
        start_epoch(optimizer, settings, epoch)
        total, examples = gradients.new_zeros(()), 0
        for losses, batch_size in course.steps(epoch):
            gradients.zero_()
            for loss in losses:
                (loss / batch_size).backward()
                total += loss.detach()
            context.team.add_up(gradients)
            optimizer.step()
            examples += batch_size
        context.team.add_up(total)
        _average_statistics(network, context.team)

        scores = {"train_loss": total.item() / examples} | course.validate()
        progress.curves.append(scores)
        if not all(map(math.isfinite, scores.values())):
            if progress.best_epoch == epoch - 1:  # otherwise validation had chosen an earlier epoch already
                raise FitError(f"The loss became NaN or infinite in epoch {epoch + 1}. Lower `lr`.")
            break
        if course.merit(scores) >= course.merit(progress.curves[progress.best_epoch]):
            progress.best_epoch, progress.best_weights = epoch, weights_of(network)
        if checkpoints and context.team.rank == 0 and time.monotonic() - saved_at_s >= context.checkpoint_every_s:
            checkpoints.save(progress)
            saved_at_s = time.monotonic()
        context.on_epoch(epoch + 1, (epoch + 1) / settings.epochs, scores)

    set_weights(network, progress.best_weights)
    network.zero_grad()
    return progress.curves


def _one_gradient_buffer(network: nn.Module) -> Tensor:
    """Makes every gradient a view of one tensor.

    A team then adds up one tensor a step, and a branch that a batch did not use has zeros there on every member.
    """
    parameters = list(network.parameters())
    buffer = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
    for parameter, view in zip(parameters, buffer.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = view.as_strided(parameter.shape, parameter.stride())
    return buffer


def _average_statistics(network: nn.Module, team: Team) -> None:
    """Each member's batch normalisation saw only its own examples, and all must score alike."""
    for layer in network.modules() if team.size > 1 else ():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.training:
            for statistic in layer.buffers():
                if torch.is_floating_point(statistic):
                    team.add_up(statistic.div_(team.size))
