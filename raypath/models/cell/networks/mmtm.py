"""The multimodal transfer module (MMTM): after each stage, both streams' features gate the channels of each."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from raypath.models.cell.networks.backbones import Backbone
from raypath.models.cell.networks.layers import PairedStreams, pool


class Transfer(nn.Module):
    """Gates the channels of two feature maps by what both hold."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Linear(2 * width, width // 4), nn.ReLU(), nn.Linear(width // 4, 2 * width), nn.Sigmoid()
        )

    def forward(self, brightfield: Tensor, fluorescence: Tensor) -> tuple[Tensor, Tensor]:
        gates = self.gate(torch.cat([pool(brightfield), pool(fluorescence)], 1))[:, :, None, None].chunk(2, 1)
        return brightfield * gates[0], fluorescence * gates[1]


class Mmtm(PairedStreams):
    """Two streams with a transfer after every stage, classified by the sum of their pooled features."""

    def __init__(self, channels: Sequence[int], outputs: int, backbone: Backbone) -> None:
        super().__init__(channels, backbone)
        self.transfers = nn.ModuleList(Transfer(width) for width in self.widths[1:])
        self.head = nn.Sequential(_hidden_layer(self.widths[-1], 512), _hidden_layer(512, 128), nn.Linear(128, outputs))

    def forward(self, pixels: Tensor) -> Tensor:
        brightfield, fluorescence = self.stems(pixels)
        for index, transfer in enumerate(self.transfers):
            brightfield, fluorescence = transfer(*self.stage(index, brightfield, fluorescence))
        return self.head(pool(brightfield) + pool(fluorescence))


def _hidden_layer(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.SiLU(), nn.Dropout(0.3))
