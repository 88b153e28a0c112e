"""The co-attention fusion network (CAFNet). Each of stages 1–3 is followed by co-attention and attention fusion."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from raypath.models.cell.networks.attention import attend
from raypath.models.cell.networks.backbones import Backbone
from raypath.models.cell.networks.layers import BranchHead, PairedStreams, Residual, conv

CoAttentionForm = Literal["published", "conventional", "off"]


class Projections(nn.Module):
    """One modality's side of co-attention: its queries, keys and values, each (batch, positions, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width // 8)
        self.key = nn.Linear(width, width // 8, bias=False)  # the softmax would cancel it
        self.value = nn.Linear(width, width)
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        positions = maps.flatten(2).mT
        return self.query(positions), self.key(positions), self.value(positions)


class CoAttention(nn.Module):
    """Adds to each modality's maps its values, weighted by the other modality's attention."""

    def __init__(self, width: int, *, published: bool) -> None:
        super().__init__()
        self.published = published
        self.brightfield, self.fluorescence = Projections(width), Projections(width)

    def forward(self, brightfield: Tensor, fluorescence: Tensor) -> tuple[Tensor, Tensor]:
        query_b, key_b, value_b = self.brightfield(brightfield)
        query_f, key_f, value_f = self.fluorescence(fluorescence)
        for_b = attend(query_f, key_f, value_b, transposed=self.published).mT.reshape_as(brightfield)
        for_f = attend(query_b, key_b, value_f, transposed=self.published).mT.reshape_as(fluorescence)
        return brightfield + self.brightfield.gain * for_b, fluorescence + self.fluorescence.gain * for_f


class GatedMean(nn.Module):
    """A weighted mean of two feature maps, with weights chosen at each position."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score_first, self.score_second = _scorer(width), _scorer(width)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        share = (self.score_first(first) - self.score_second(second)).sigmoid()  # equals a softmax over both
        return second + share * (first - second)


class AttentionFusion(nn.Module):
    """Mixes the modalities, and then mixes in the fused map of the stage before."""

    def __init__(self, earlier_width: int, width: int) -> None:
        super().__init__()
        self.advance = nn.Sequential(Residual(earlier_width, width, 2), Residual(width, width))
        self.modalities, self.stages = GatedMean(width), GatedMean(width)

    def forward(self, brightfield: Tensor, fluorescence: Tensor, earlier: Tensor) -> Tensor:
        return self.stages(self.modalities(brightfield, fluorescence), self.advance(earlier))


class CafNet(PairedStreams):
    """Two streams linked by co-attention, and a third, fused stream. Co-attention and fusion are each optional."""

    def __init__(
        self,
        channels: Sequence[int],
        outputs: int,
        backbone: Backbone,
        co_attention: CoAttentionForm = "published",
        *,
        attention_fusion: bool = True,
    ) -> None:
        super().__init__(channels, backbone)
        _, *linked_widths, last_width = self.widths
        self.co_attentions, self.fusions = nn.ModuleList(), nn.ModuleList()
        if co_attention != "off":
            self.co_attentions.extend(
                CoAttention(width, published=co_attention == "published") for width in linked_widths
            )
        if attention_fusion:
            self.fusions.append(GatedMean(linked_widths[0]))
            self.fusions.extend(AttentionFusion(*widths) for widths in pairwise(linked_widths))
        self.head = BranchHead(
            [last_width, last_width, linked_widths[-1]] if attention_fusion else [last_width, last_width], outputs
        )

    def forward(self, pixels: Tensor) -> Tensor:
        streams = self.stems(pixels)
        fused: list[Tensor] = []  # the latest fused map, once there is one
        for index in range(3):
            streams = self.stage(index, *streams)
            if self.co_attentions:
                streams = self.co_attentions[index](*streams)
            if self.fusions:
                fused = [self.fusions[index](*streams, *fused)]
        return self.head(*self.stage(3, *streams), *fused)


def _scorer(width: int) -> nn.Sequential:
    """Builds the 1×1 convolutions that give each position one score."""
    return nn.Sequential(
        conv(width, width // 2, 1), nn.ReLU(), conv(width // 2, width // 4, 1), nn.ReLU(), conv(width // 4, 1, 1)
    )
