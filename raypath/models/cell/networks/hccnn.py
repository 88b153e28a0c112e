"""The hyper-connected CNN (HcCNN): a third stream reads the other two at every depth, and never alters them."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from raypath.models.cell.networks.backbones import Backbone
from raypath.models.cell.networks.layers import BranchHead, PairedStreams, Residual, conv, normalised_conv, pool


class MultiScaleAttention(nn.Module):
    """Gates a feature map by its overall mean and by each position's neighbourhood."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.overall = nn.Sequential(
            nn.Linear(width, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, width)
        )
        self.local = nn.Sequential(
            normalised_conv(width, width, 1),
            nn.ReLU(),
            normalised_conv(width, width, 3),
            nn.ReLU(),
            normalised_conv(width, width, 1),
        )

    def forward(self, maps: Tensor) -> Tensor:
        return maps * ((maps + self.local(maps)).relu() + self.overall(pool(maps))[:, :, None, None]).sigmoid()


class HyperConnection(nn.Module):
    """Merges feature maps of one width into the fused map of the next stage."""

    def __init__(self, sources: int, width: int, next_width: int, stride: int) -> None:
        super().__init__()
        self.merge = conv(sources * width, width, 3)
        self.refine = nn.Sequential(conv(width, width // 4, 3), nn.ReLU(), conv(width // 4, width, 3))
        self.advance = nn.Sequential(Residual(width, width // 4), Residual(width // 4, next_width, stride))
        self.attend = MultiScaleAttention(next_width)

    def forward(self, *maps: Tensor) -> Tensor:
        merged = self.merge(torch.cat(maps, 1)).relu()
        return self.attend(self.advance(merged + self.refine(merged)))


class HcCnn(PairedStreams):
    """Two streams, and a fused one that reads the stem and stages 1–3."""

    def __init__(self, channels: Sequence[int], outputs: int, backbone: Backbone) -> None:
        super().__init__(channels, backbone)
        first, *later = pairwise(self.widths)
        self.connections = nn.ModuleList([HyperConnection(2, *first, stride=1)])
        self.connections.extend(HyperConnection(3, *widths, stride=2) for widths in later)
        self.head = BranchHead([self.widths[-1]] * 3, outputs)

    def forward(self, pixels: Tensor) -> Tensor:
        maps: Sequence[Tensor] = self.stems(pixels)
        for index, connection in enumerate(self.connections):
            maps = [*self.stage(index, maps[0], maps[1]), connection(*maps)]
        return self.head(*maps)
