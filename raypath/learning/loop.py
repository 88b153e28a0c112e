"""The training loop. It runs alike in one process and in a team, and knows nothing of Ray."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raypath.errors import RunError
from raypath.evaluation.metrics import log_loss, macro_f1
from raypath.learning.checkpoints import Checkpoints, Progress, set_weights, weights_of
from raypath.learning.context import Context, Team
from raypath.learning.patients import Feed, Patient
from raypath.storage.bags import Bag
from raypath.study.model_settings import NetworkSettings


class Verdict(NamedTuple):
    """What a network makes of a batch of patients.

    Attributes:
        logits: (patients, classes).
        loss: Summed over the patients; zero when no labels were given.
        attention: For each patient and input, a weight per instance and class (instances, classes).
    """

    logits: Tensor
    loss: Tensor
    attention: list[dict[str, Tensor]]


class BagNetwork(nn.Module):
    """A network that `train` can fit."""

    classes: int

    def forward(self, patients: Sequence[dict[str, Bag]], labels: Tensor | None = None) -> Verdict:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def train(
    network: BagNetwork,
    patients: Sequence[Patient],
    val: Sequence[Patient],
    feed: Feed,
    settings: NetworkSettings,
    context: Context,
) -> list[dict[str, float]]:
    """Fits a network and leaves it with the weights of its best epoch on `val`, or of the last if `val` is empty.

    Returns:
        Each epoch's scores.
    """
    optimizer = torch.optim.Adam(network.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True)
    checkpoints = Checkpoints(context.checkpoints, network, optimizer) if context.checkpoints else None
    progress = checkpoints.restore() if checkpoints else Progress()
    gradients = _one_gradient_buffer(network)
    val_labels = np.array([patient.label for patient in val])
    saved_at_s = time.monotonic()

    for epoch in range(len(progress.curves), settings.epochs):
        if epoch - progress.best_epoch > settings.patience:
            break
        network.train()
        loss = torch.zeros((), device=network.device)
        for bags, labels, batch_size in _batches(patients, feed, settings, context, epoch):
            gradients.zero_()
            if bags:
                batch_loss = network(bags, torch.tensor(labels, device=network.device)).loss
                (batch_loss / batch_size).backward()
                loss += batch_loss.detach()
            context.team.add_up(gradients)
            optimizer.step()
        context.team.add_up(loss)

        scores = {"train_loss": loss.item() / len(patients)}
        if val:
            probabilities = predict(network, val, feed, context.team)
            scores |= {"val_loss": log_loss(val_labels, probabilities), "val_f1": macro_f1(val_labels, probabilities)}
        progress.curves.append(scores)
        if not all(map(math.isfinite, scores.values())):
            break
        if progress.best_epoch < 0 or _merit(scores) >= _merit(progress.curves[progress.best_epoch]):
            progress.best_epoch, progress.best_weights = epoch, weights_of(network)
        if checkpoints and context.team.rank == 0 and time.monotonic() - saved_at_s >= context.checkpoint_every_s:
            checkpoints.save(progress)
            saved_at_s = time.monotonic()
        context.on_epoch((epoch + 1) / settings.epochs)

    if progress.best_epoch < 0:
        raise RunError("The loss became NaN or infinite in the first epoch. Lower `lr`.")
    set_weights(network, progress.best_weights)
    network.zero_grad()
    return progress.curves


@torch.no_grad()
def predict(network: BagNetwork, patients: Sequence[Patient], feed: Feed, team: Team) -> np.ndarray:
    """Class probabilities (patients, classes). Each member of the team scores its share, and all get every row."""
    network.eval()
    probabilities = torch.zeros(len(patients), network.classes, device=network.device)
    rows = range(team.rank, len(patients), team.size)
    for row, bags in zip(rows, feed(patients[row] for row in rows), strict=True):
        probabilities[row] = network([bags]).logits[0].float().softmax(0)
    team.add_up(probabilities)
    return probabilities.double().numpy(force=True)


def _merit(scores: dict[str, float]) -> tuple[float, float]:
    """F1 on a few patients often ties, so the loss decides then."""
    return scores.get("val_f1", 0), -scores.get("val_loss", 0)


def _one_gradient_buffer(network: BagNetwork) -> Tensor:
    """Makes every gradient a view of one tensor.

    A team then adds up one tensor a step, and a branch that a batch did not use has zeros there on every member.
    """
    parameters = list(network.parameters())
    buffer = torch.zeros(sum(parameter.numel() for parameter in parameters), device=network.device)
    for parameter, view in zip(parameters, buffer.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = view.view_as(parameter)
    return buffer


def _batches(
    patients: Sequence[Patient], feed: Feed, settings: NetworkSettings, context: Context, epoch: int
) -> Iterator[tuple[list[dict[str, Bag]], list[int], int]]:
    """This member's bags and labels from each batch, and the whole batch's size.

    Batches depend only on the seed and epoch, and every member takes every step, even with no patient in it.
    """
    team = context.team
    rng = np.random.default_rng([context.seed, epoch])
    order = rng.permutation(len(patients))
    draws = rng.random((len(patients), len(settings.inputs)))
    torch.manual_seed(int(rng.integers(2**62)) + team.rank)
    size = settings.batch_size or team.size
    batches = [order[first : first + size] for first in range(0, len(order), size)]
    stream = feed(patients[row] for batch in batches for row in batch[team.rank :: team.size])
    for batch in batches:
        rows = batch[team.rank :: team.size]
        bags = [
            _drop_inputs(own, draws[row], settings.input_dropout)
            for row, own in zip(rows, islice(stream, len(rows)), strict=True)
        ]
        yield bags, [patients[row].label for row in rows], len(batch)


def _drop_inputs(bags: dict[str, Bag], draws: np.ndarray, rate: float) -> dict[str, Bag]:
    """Hides each input at the given rate, but never all of them."""
    draws = draws[: len(bags)]
    return {name: bag for (name, bag), draw in zip(bags.items(), draws, strict=True) if draw >= min(rate, draws.max())}
