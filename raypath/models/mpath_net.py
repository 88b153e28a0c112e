"""MPath-Net: DSMIL over tiles, a projection of the mean passage, and a head on both."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from raypath.learning.loop import BagNetwork, Verdict
from raypath.storage.bags import Bag

WIDTH = 512
_QUERY_WIDTH = 128


class Dsmil(nn.Module):
    """Weighs every instance by its likeness to the one that scores highest for each class."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.width = features
        self.score = nn.Linear(features, classes)
        self.query = nn.Sequential(
            nn.Linear(features, _QUERY_WIDTH), nn.ReLU(), nn.Linear(_QUERY_WIDTH, _QUERY_WIDTH), nn.Tanh()
        )
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, instances: Tensor, shares: Tensor, label: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        top_scores, critical = self.score(instances).max(0)
        queries = self.query(instances)
        attention = (queries @ queries[critical].T / math.sqrt(_QUERY_WIDTH)).float().softmax(0)
        loss = top_scores.new_zeros(())
        if label is not None:  # argmax passes no gradient, so the instance scores need a loss of their own
            target = functional.one_hot(label, len(top_scores)).float()
            loss = functional.binary_cross_entropy_with_logits(top_scores, target) / 2
        return (attention.T @ instances).mean(0), attention, loss


class Projection(nn.Module):
    """A two-layer network on the bag's mean."""

    width = WIDTH

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self._classes = classes
        self.layers = nn.Sequential(nn.Linear(features, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, instances: Tensor, shares: Tensor, label: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        return self.layers(shares @ instances), shares[:, None].expand(-1, self._classes), shares.new_zeros(())


class MPathNet(BagNetwork):
    """Concatenates a vector per input, with zeros for a missing one, and classifies the result."""

    def __init__(self, inputs: dict[str, tuple[str, int]], classes: int, dropout: float) -> None:
        super().__init__()
        self.classes, self._names = classes, list(inputs)
        self.branches = nn.ModuleList(
            (Dsmil if kind in ("slide", "features") else Projection)(features, classes)
            for kind, features in inputs.values()
        )
        widths = [sum(branch.width for branch in self.branches), WIDTH, 128, 64]
        self.head = nn.Sequential(nn.LayerNorm(widths[0], elementwise_affine=False))
        for before, after in pairwise(widths):
            self.head.extend([nn.Linear(before, after), nn.ReLU(), nn.Dropout(dropout)])
        self.head.append(nn.Linear(widths[-1], classes))

    def forward(self, patients: Sequence[dict[str, Bag]], labels: Tensor | None = None) -> Verdict:
        device = self.device
        loss, rows, attention = torch.zeros((), device=device), [], []
        for row, bags in enumerate(patients):
            vectors, own = [], {}
            for name, branch in zip(self._names, self.branches, strict=True):
                if name not in bags:
                    vectors.append(torch.zeros(branch.width, device=device))
                    continue
                vector, own[name], extra = branch(
                    torch.from_numpy(bags[name].features).to(device),
                    torch.from_numpy(bags[name].shares).to(device),
                    None if labels is None else labels[row],
                )
                vectors.append(vector)
                loss = loss + extra
            rows.append(torch.cat(vectors))
            attention.append(own)
        logits = self.head(torch.stack(rows))
        if labels is not None:
            loss = loss + functional.cross_entropy(logits, labels, reduction="sum")
        return Verdict(logits, loss, attention)
