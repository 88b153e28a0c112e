"""Networks whose streams exchange nothing before the head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from raypath.models.cell.networks.backbones import Backbone, Trunk
from raypath.models.cell.networks.layers import PairedStreams, pool


class SingleStream(nn.Module):
    """One ResNet on all channels. With two modalities, this is early fusion."""

    def __init__(self, channels: Sequence[int], outputs: int, backbone: Backbone) -> None:
        super().__init__()
        self.trunk = Trunk(backbone, sum(channels))
        self.head = nn.Linear(self.trunk.widths[-1], outputs)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(pool(self.trunk(pixels)))


class LateFusion(PairedStreams):
    """Joins the streams' pooled features."""

    def __init__(self, channels: Sequence[int], outputs: int, backbone: Backbone) -> None:
        super().__init__(channels, backbone)
        self.head = nn.Sequential(
            nn.Linear(2 * self.widths[-1], 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, outputs)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        brightfield, fluorescence = pixels.split(self.channels, 1)
        return self.head(torch.cat([pool(self.brightfield(brightfield)), pool(self.fluorescence(fluorescence))], 1))


class TwoStream(LateFusion):
    """One modality in both streams: late fusion's capacity without its second modality."""

    def __init__(self, channels: Sequence[int], outputs: int, backbone: Backbone) -> None:
        super().__init__([*channels, *channels], outputs, backbone)

    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward(torch.cat([pixels, pixels], 1))
