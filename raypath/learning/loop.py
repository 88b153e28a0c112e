"""The training loop. It runs alike in one process and in a team, and knows nothing of Ray."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raypath.errors import FitError
from raypath.evaluation.selection import merit, validation_scores
from raypath.learning.checkpoints import Checkpoints, Progress, set_weights, weights_of
from raypath.learning.context import Context, Team
from raypath.learning.optimizers import make_optimizer, start_epoch
from raypath.learning.patients import Feed, Patient
from raypath.storage.bags import Bag
from raypath.study.model_settings import NetworkSettings

_INSTANCES_PER_STEP, _MIN_STEPS_PER_EPOCH, _MAX_BATCH_SIZE = 1024, 10, 16
_MAX_PADDED_INSTANCES = 4096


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
    settings = _with_batch_size(settings, patients, feed, context.team)
    steps_per_epoch = math.ceil(len(patients) / (settings.batch_size or 1))
    optimizer = make_optimizer(network.parameters(), settings)
    checkpoints = Checkpoints(context.checkpoints, network, optimizer) if context.checkpoints else None
    progress = checkpoints.restore() if checkpoints else Progress()
    gradients = _one_gradient_buffer(network)
    val_labels = np.array([patient.label for patient in val])
    saved_at_s = time.monotonic()

    for epoch in range(len(progress.curves), settings.epochs):
        # In a small cohort ten epochs are few steps, and attention can take hundreds to find a rare kind of instance.
        if epoch - progress.best_epoch > settings.patience and epoch * steps_per_epoch >= settings.min_steps:
            break
        network.train()
        start_epoch(optimizer, settings, epoch)
        loss = torch.zeros((), device=network.device)
        for bags, labels, batch_size in _batches(patients, feed, settings, context, epoch):
            gradients.zero_()
            for group in _groups(bags):
                own_labels = torch.tensor([next(labels) for _ in group], device=network.device)
                group_loss = network(group, own_labels).loss
                (group_loss / batch_size).backward()
                loss += group_loss.detach()
            context.team.add_up(gradients)
            optimizer.step()
        context.team.add_up(loss)

        scores = {"train_loss": loss.item() / len(patients)}
        if val:
            scores |= validation_scores(val_labels, predict(network, val, feed, context.team))
        progress.curves.append(scores)
        if not all(map(math.isfinite, scores.values())):
            break
        if merit(scores, settings.select_by) >= merit(progress.curves[progress.best_epoch], settings.select_by):
            progress.best_epoch, progress.best_weights = epoch, weights_of(network)
        if checkpoints and context.team.rank == 0 and time.monotonic() - saved_at_s >= context.checkpoint_every_s:
            checkpoints.save(progress)
            saved_at_s = time.monotonic()
        context.on_epoch(epoch + 1, (epoch + 1) / settings.epochs, scores)

    if progress.best_epoch < 0:
        raise FitError("The loss became NaN or infinite in the first epoch. Lower `lr`.")
    set_weights(network, progress.best_weights)
    network.zero_grad()
    return progress.curves


@torch.no_grad()
def predict(network: BagNetwork, patients: Sequence[Patient], feed: Feed, team: Team) -> np.ndarray:
    """Class probabilities (patients, classes). Each member of the team scores its share, and all get every row."""
    network.eval()
    probabilities = torch.zeros(len(patients), network.classes, device=network.device)
    if own := patients[team.rank :: team.size]:
        logits = torch.cat([network(group).logits for group in _groups(feed(own))])
        probabilities[team.rank :: team.size] = logits.float().softmax(1)
    team.add_up(probabilities)
    return probabilities.double().numpy(force=True)


def _with_batch_size(settings: NetworkSettings, patients: Sequence[Patient], feed: Feed, team: Team) -> NetworkSettings:
    """Whole slides go one to a step, as published. Small bags go many to a step, at a rate raised to match."""
    if settings.batch_size is not None:
        return settings
    sample = patients[:: math.ceil(len(patients) / 8)]
    instances = sum(map(_instances, feed(sample))) / len(sample)
    fitting = min(_INSTANCES_PER_STEP // instances, len(patients) // _MIN_STEPS_PER_EPOCH, _MAX_BATCH_SIZE)
    is_costly = settings.finetune_tiles or "transmil" in map(settings.aggregator_of, settings.inputs)  # in any bag
    size = max(team.size, 1 if is_costly else int(fitting))
    return settings.model_copy(update={"batch_size": size, "lr": settings.lr * math.sqrt(size)})


def _instances(bags: dict[str, Bag]) -> int:
    return max(len(bag.features) for bag in bags.values())


def _groups(patients: Iterable[dict[str, Bag]]) -> Iterator[list[dict[str, Bag]]]:
    """Runs of patients that are small enough to pad to one length. A large bag goes alone."""
    group: list[dict[str, Bag]] = []
    longest = 0
    for bags in patients:
        if group and (len(group) + 1) * max(longest, _instances(bags)) > _MAX_PADDED_INSTANCES:
            yield group
            group, longest = [], 0
        group.append(bags)
        longest = max(longest, _instances(bags))
    if group:
        yield group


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
) -> Iterator[tuple[list[dict[str, Bag]], Iterator[int], int]]:
    """This member's bags and labels from each batch, and the whole batch's size.

    Batches depend only on the seed and epoch, and every member takes every step, even with no patient in it.
    """
    team = context.team
    rng = np.random.default_rng([context.seed, epoch])
    order = rng.permutation(len(patients))
    draws = rng.random((len(patients), len(settings.inputs)))
    torch.manual_seed(int(rng.integers(2**62)) + team.rank)
    size = settings.batch_size or 1
    batches = [order[first : first + size] for first in range(0, len(order), size)]
    stream = feed(patients[row] for batch in batches for row in batch[team.rank :: team.size])
    for batch in batches:
        rows = batch[team.rank :: team.size]
        bags = [
            _drop_inputs(own, draws[row], settings.input_dropout)
            for row, own in zip(rows, islice(stream, len(rows)), strict=True)
        ]
        yield bags, iter([patients[row].label for row in rows]), len(batch)


def _drop_inputs(bags: dict[str, Bag], draws: np.ndarray, rate: float) -> dict[str, Bag]:
    """Hides each input at the given rate, but never all of them."""
    draws = draws[: len(bags)]
    return {name: bag for (name, bag), draw in zip(bags.items(), draws, strict=True) if draw >= min(rate, draws.max())}
