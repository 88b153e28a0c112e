"""Teaches a network whole patients, and scores them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raypath.evaluation.selection import merit, validation_scores
from raypath.learning.context import Context, Team
from raypath.learning.patients import Feed, Patient
from raypath.storage.bags import Bag
from raypath.study.model_choice import BagTraining

_INSTANCES_PER_STEP, _MIN_STEPS_PER_EPOCH, _MAX_BATCH_SIZE = 1024, 10, 16
MAX_PADDED_INSTANCES = 4096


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
    """A network that a `BagCourse` can teach."""

    classes: int
    scored_at_once: float = math.inf

    def forward(self, patients: Sequence[dict[str, Bag]], labels: Tensor | None = None) -> Verdict:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


class BagCourse:
    """Training patients' bags in shuffled batches. The best epoch on `val` is kept, or the last if there are none."""

    def __init__(
        self,
        network: BagNetwork,
        patients: Sequence[Patient],
        val: Sequence[Patient],
        feed: Feed,
        settings: BagTraining,
        context: Context,
    ) -> None:
        self.settings = _with_batch_size(settings, patients, feed, context.team)
        self._network, self._patients, self._val, self._feed, self._context = network, patients, val, feed, context

    def steps(self, epoch: int) -> Iterator[tuple[Iterable[Tensor], int]]:
        for bags, labels, batch_size in _batches(self._patients, self._feed, self.settings, self._context, epoch):
            yield self._losses(bags, labels), batch_size

    def validate(self) -> dict[str, float]:
        if not self._val:
            return {}
        labels = np.array([patient.label for patient in self._val])
        return validation_scores(labels, predict(self._network, self._val, self._feed, self._context.team))

    def merit(self, scores: dict[str, float]) -> float:
        return merit(scores, self.settings.select_by)

    def is_spent(self, epoch: int, best_epoch: int) -> bool:
        # In a small cohort ten epochs are few steps, and attention can take hundreds to find a rare kind of instance.
        steps = epoch * math.ceil(len(self._patients) / (self.settings.batch_size or 1))
        return epoch - best_epoch > self.settings.patience and steps >= self.settings.min_steps

    def _losses(self, bags: list[dict[str, Bag]], labels: Iterator[int]) -> Iterator[Tensor]:
        for group in _groups(bags):
            yield self._network(group, torch.tensor([next(labels) for _ in group], device=self._network.device)).loss


@torch.no_grad()
def predict(network: BagNetwork, patients: Sequence[Patient], feed: Feed, team: Team) -> np.ndarray:
    """Class probabilities (patients, classes). Each member of the team scores its share, and all get every row."""
    network.eval()
    probabilities = torch.zeros(len(patients), network.classes, device=network.device)
    if own := patients[team.rank :: team.size]:
        logits = torch.cat([network(group).logits for group in _groups(feed(own), network.scored_at_once)])
        probabilities[team.rank :: team.size] = logits.float().softmax(1)
    team.add_up(probabilities)
    return probabilities.double().numpy(force=True)


def _with_batch_size(settings: BagTraining, patients: Sequence[Patient], feed: Feed, team: Team) -> BagTraining:
    """Whole slides go one to a step, as published. Small bags go many to a step, at a rate raised to match."""
    if settings.batch_size is not None:
        return settings
    sample = patients[:: math.ceil(len(patients) / 8)]
    instances = sum(map(_instances, feed(sample))) / len(sample)
    fitting = min(_INSTANCES_PER_STEP // instances, len(patients) // _MIN_STEPS_PER_EPOCH, _MAX_BATCH_SIZE)
    size = max(team.size, 1 if settings.is_costly else int(fitting))
    return settings.model_copy(update={"batch_size": size, "lr": settings.lr * math.sqrt(size)})


def _instances(bags: dict[str, Bag]) -> int:
    return max(len(bag.features) for bag in bags.values())


def _groups(patients: Iterable[dict[str, Bag]], most: float = math.inf) -> Iterator[list[dict[str, Bag]]]:
    """Runs of patients that are small enough to pad to one length. A large bag goes alone."""
    group: list[dict[str, Bag]] = []
    longest = 0
    for bags in patients:
        is_full = len(group) >= most or (len(group) + 1) * max(longest, _instances(bags)) > MAX_PADDED_INSTANCES
        if group and is_full:
            yield group
            group, longest = [], 0
        group.append(bags)
        longest = max(longest, _instances(bags))
    if group:
        yield group


def _batches(
    patients: Sequence[Patient], feed: Feed, settings: BagTraining, context: Context, epoch: int
) -> Iterator[tuple[list[dict[str, Bag]], Iterator[int], int]]:
    """This member's bags and labels from each batch, and the whole batch's size."""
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
