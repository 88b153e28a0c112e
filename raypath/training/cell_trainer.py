"""Trains a network on single cells, each with its patient's label, and scores them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from raypath.errors import FitError
from raypath.hardware import mixed_precision
from raypath.study.cell_settings import CellSettings
from raypath.tasks import Task
from raypath.training.augmentation import Augmenter, mixup
from raypath.training.cell_sets import CellSet
from raypath.training.context import Context

# Batch normalisation needs two cells on every member, and evening out the batches may halve one.
_LEAST_BATCH_PER_MEMBER = 4


@dataclass(frozen=True)
class CellScorer:
    """A network and what stands in front of it."""

    network: nn.Module
    augmenter: Augmenter
    settings: CellSettings
    classes: int

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def batch_size(self) -> int:
        return self.settings.batch_size or (128 if self.settings.model == "cafnet" else 256)

    def to_device(self, pixels: np.ndarray) -> Tensor:
        """Pixels stay uint8 until they are there."""
        return torch.from_numpy(np.require(pixels, requirements="W")).to(self.device, non_blocking=True)

    def logits(self, images: Tensor, network: nn.Module | None = None) -> Tensor:
        """(cells, classes). With two classes the network has one output, which is the second's lead."""
        with mixed_precision(self.device, wanted=self.settings.precision == "auto"):
            logits = (network or self.network)(images).float()
        return functional.pad(logits, (self.classes - logits.shape[1], 0))

    @torch.no_grad()
    def __call__(self, cells: CellSet, context: Context) -> np.ndarray:
        """Probabilities (cells, classes). Each batch is scored by one member of the team, and all get every row."""
        self.network.eval()
        probabilities = torch.zeros(len(cells), self.classes, device=self.device)
        starts = range(0, len(cells), self.batch_size)[context.process_group.rank :: context.process_group.size]
        batches = [np.arange(start, min(start + self.batch_size, len(cells))) for start in starts]
        for start, pixels in zip(starts, cells.batches(batches, context.stream), strict=True):
            images = self.augmenter.evaluate(self.to_device(pixels), np.random.default_rng([context.seed, start]))
            probabilities[start : start + len(pixels)] = self.logits(images).softmax(1)
        context.process_group.all_reduce(probabilities)
        return probabilities.numpy(force=True)


class CellTrainer:
    """All training patients' cells, shuffled together. As published, the last epoch is kept."""

    def __init__(self, scorer: CellScorer, cells: CellSet, val: CellSet, task: Task, context: Context) -> None:
        if len(cells) < (least := _LEAST_BATCH_PER_MEMBER * context.process_group.size):
            raise FitError(f"There are {len(cells)} training cells, and it takes {least}. Add cells.")
        self._scorer, self._cells, self._val, self._context = scorer, cells, val, context
        self._task = task
        self._steps = math.ceil(len(cells) / max(scorer.batch_size, least))
        rarities = 1 / np.bincount(cells.labels, minlength=scorer.classes).clip(1)
        self._class_weights = torch.tensor(rarities / rarities.sum(), dtype=torch.float32, device=scorer.device)
        self._network: nn.Module = torch.compile(scorer.network) if scorer.settings.compile else scorer.network  # type: ignore[assignment]

    def steps(self, epoch: int) -> Iterator[tuple[Iterable[Tensor], int]]:
        scorer, context, process_group = self._scorer, self._context, self._context.process_group
        batches = np.array_split(
            np.random.default_rng([context.seed, epoch]).permutation(len(self._cells)), self._steps
        )
        shares = [batch[process_group.rank :: process_group.size] for batch in batches]
        rng = np.random.default_rng([context.seed, epoch, 1 + process_group.rank])
        torch.manual_seed(int(rng.integers(2**62)))
        augment = scorer.augmenter.flip if scorer.settings.augmentation == "flips" else scorer.augmenter.train
        for batch, own, pixels in zip(batches, shares, self._cells.batches(shares, context.stream), strict=True):
            labels = torch.as_tensor(self._cells.labels[own], device=scorer.device).long()
            images, partners, weight = mixup(augment(scorer.to_device(pixels), rng), rng, scorer.settings.mixup)
            logits = scorer.logits(images, self._network)
            yield (
                [weight * self._loss(logits, labels) + (1 - weight) * self._loss(logits, labels[partners])],
                len(batch),
            )

    def validate(self) -> dict[str, float]:
        if not len(self._val):
            return {}
        return self._task.validation_scores(self._val.labels, self._scorer(self._val, self._context))

    def selection_score(self, scores: dict[str, float]) -> float:
        return 0

    def should_stop(self, epoch: int, best_epoch: int) -> bool:
        return False

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, self._class_weights, reduction="sum")
