"""An aggregator per input, a fusion and a head. MPath-Net is one choice of them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from raypath.models.aggregators.base import Bags
from raypath.models.aggregators.catalogue import build_aggregator
from raypath.models.fusion.fusions import Branch, Shape
from raypath.models.fusion.large_bags import LargeBag, RoundedBag
from raypath.registry import AGGREGATORS, FUSIONS
from raypath.storage.bags import Bag
from raypath.study.model_settings import NetworkSettings
from raypath.tasks import Task
from raypath.training.bag_trainer import BagNetwork, ForwardPass

_HEAD_WIDTHS = (512, 128, 64)


class FusionNetwork(BagNetwork):
    """A network with an aggregator for each input, a fusion and a head.

    A model named after an aggregator and given one input is that aggregator alone, with its own classifier.

    Args:
        settings: Which aggregators and fusion.
        features: The width of each input's instances.
        outputs: The width of its last layer.
    """

    # This applies only to aggregators of large bags. Weights, losses and all scoring stay in float32.
    trains_in_bf16 = False

    def __init__(self, settings: NetworkSettings, features: Mapping[str, int], outputs: int) -> None:
        super().__init__()
        self._outputs, self._names = outputs, list(features)
        aggregators = [
            build_aggregator(settings.aggregator_of(name), width, outputs, settings.max_pooling)
            for name, width in features.items()
        ]
        self.aggregators: Any = nn.ModuleList(aggregators)
        self._stands_alone = settings.model in AGGREGATORS and len(features) == 1
        if not self._stands_alone:
            shapes = [
                Shape(width, aggregator.width) for width, aggregator in zip(features.values(), aggregators, strict=True)
            ]
            self.fusion = FUSIONS[settings.fusion](shapes)
            self.head = nn.Sequential(nn.LayerNorm(self.fusion.width, elementwise_affine=False))
            for before, after in pairwise((self.fusion.width, *_HEAD_WIDTHS)):
                self.head.extend([nn.Linear(before, after), nn.ReLU(), nn.Dropout(0.2)])
            self.head.append(nn.Linear(_HEAD_WIDTHS[-1], outputs))
        for layer in self.modules():
            if isinstance(layer, nn.Dropout) and settings.dropout is not None:
                layer.p = settings.dropout

    def forward(self, patients: Sequence[dict[str, Bag]], targets: Tensor | None = None) -> ForwardPass:
        device = self.device
        auxiliary_losses = torch.zeros(len(patients), device=device)
        attention: list[dict[str, Tensor]] = [{} for _ in patients]
        branches = []
        for name, aggregator in zip(self._names, self.aggregators, strict=True):
            rows = [row for row, inputs in enumerate(patients) if name in inputs]
            present = torch.tensor([name in inputs for inputs in patients], device=device)
            vector = torch.zeros(len(patients), aggregator.width, device=device)
            bags = None
            if rows:
                features, shares = zip(*(self.instances(name, patients[row][name]) for row in rows), strict=True)
                bags = Bags.padded(features, shares)
                with torch.autocast(device.type, torch.bfloat16, enabled=bags.features.dtype == torch.bfloat16):
                    summary = aggregator(bags, None if targets is None else targets[present])
                vector[present] = summary.vector.float()
                auxiliary_losses[present] += summary.auxiliary_loss
                for row, weights, bag_shares in zip(rows, summary.attention.detach(), shares, strict=True):
                    attention[row][name] = weights[: len(bag_shares)].expand(-1, self._outputs)
            branches.append(Branch(present, vector, bags))

        outputs = summary.logits.float() if self._stands_alone else self.head(self.fusion(branches))
        return ForwardPass(outputs, auxiliary_losses, attention)

    def set_task(self, task: Task) -> None:
        super().set_task(task)
        for aggregator in self.aggregators:
            aggregator.task_losses = task.losses

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self._stands_alone:
            return self.aggregators[0].bag_loss(outputs, targets)
        return super().losses(outputs, targets)

    def instances(self, name: str, bag: Bag) -> tuple[Tensor, Tensor]:
        """A bag's features and shares, on the device."""
        shares = torch.from_numpy(bag.shares).to(self.device)
        if isinstance(bag, LargeBag):
            dtype = torch.bfloat16 if self.training and self._takes_bf16(name) else torch.float32
            return bag.scaled(self.device, dtype), shares
        features = torch.from_numpy(bag.features).to(self.device)
        if isinstance(bag, RoundedBag):
            features = features.view(torch.bfloat16)
        return features, shares

    def for_training(self, bags: dict[str, Bag]) -> dict[str, Bag]:
        """Returns a training patient's bags in the form that is best cached.

        On a CPU, large bags that train in bfloat16 are scaled once here: doing so at each step is a tenth of the work.
        """
        on_cpu = self.device.type == "cpu"
        return {
            name: bag.rounded() if on_cpu and isinstance(bag, LargeBag) and self._takes_bf16(name) else bag
            for name, bag in bags.items()
        }

    def _takes_bf16(self, name: str) -> bool:
        return self.trains_in_bf16 and self.aggregators[self._names.index(name)].bears_bf16
