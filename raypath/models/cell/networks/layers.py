"""Parts that several cell networks share.

Here and in the networks, a layer that feeds batch normalisation has no bias, since it would be subtracted again.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from raypath.models.cell.networks.backbones import Backbone, Trunk

_BRANCH_WIDTH = 128


def pool(maps: Tensor) -> Tensor:
    """Global average pooling, from (batch, channels, h, w) to (batch, channels)."""
    return maps.mean((2, 3))


def conv(inputs: int, outputs: int, side: int, stride: int = 1, *, bias: bool = True) -> nn.Conv2d:
    """Builds a convolution with "same" padding."""
    return nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=bias)


def normalised_conv(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Sequential:
    """Builds a convolution followed by batch normalisation."""
    return nn.Sequential(conv(inputs, outputs, side, stride, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    """Two 3×3 convolutions and a shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(
            normalised_conv(inputs, outputs, 3, stride), nn.ReLU(), normalised_conv(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if inputs == outputs and stride == 1 else conv(inputs, outputs, 1, stride)

    def forward(self, maps: Tensor) -> Tensor:
        return (self.body(maps) + self.shortcut(maps)).relu()


class BranchHead(nn.Module):
    """Pools and narrows each feature map on its own, then classifies them together."""

    def __init__(self, widths: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Linear(width, _BRANCH_WIDTH), nn.SiLU(), nn.Dropout(0.3)) for width in widths
        )
        self.classify = nn.Sequential(nn.Dropout(0.3), nn.Linear(_BRANCH_WIDTH * len(widths), outputs))

    def forward(self, *maps: Tensor) -> Tensor:
        vectors = [branch(pool(feature_map)) for branch, feature_map in zip(self.branches, maps, strict=True)]
        return self.classify(torch.cat(vectors, 1))


class PairedStreams(nn.Module):
    """A network with a ResNet for each of two modalities."""

    def __init__(self, channels: Sequence[int], backbone: Backbone) -> None:
        super().__init__()
        self.channels = list(channels)
        self.brightfield, self.fluorescence = (Trunk(backbone, count) for count in channels)
        self.widths = self.brightfield.widths

    def stems(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Splits the pixels by modality, and runs each ResNet's stem."""
        brightfield, fluorescence = pixels.split(self.channels, 1)
        return self.brightfield.stem(brightfield), self.fluorescence.stem(fluorescence)

    def stage(self, index: int, brightfield: Tensor, fluorescence: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the same stage of both ResNets."""
        return self.brightfield.stages[index](brightfield), self.fluorescence.stages[index](fluorescence)
