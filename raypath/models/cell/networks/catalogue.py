"""The cell networks by name."""

from collections.abc import Callable, Sequence

from torch import nn

from raypath.errors import InputError
from raypath.models.cell.networks.backbones import Backbone
from raypath.models.cell.networks.cafnet import CafNet, CoAttentionForm
from raypath.models.cell.networks.hccnn import HcCnn
from raypath.models.cell.networks.mmtm import Mmtm
from raypath.models.cell.networks.streams import LateFusion, SingleStream, TwoStream

# Each network, and how many modalities it reads.
NETWORKS: dict[str, tuple[Callable[[Sequence[int], int, Backbone], nn.Module], int]] = {
    "single_stream": (SingleStream, 1),
    "two_stream": (TwoStream, 1),
    "early_fusion": (SingleStream, 2),
    "late_fusion": (LateFusion, 2),
    "mmtm": (Mmtm, 2),
    "hccnn": (HcCnn, 2),
    "cafnet": (CafNet, 2),
}


def build_network(
    architecture: str,
    channels: Sequence[int],
    outputs: int,
    backbone: Backbone,
    *,
    co_attention: CoAttentionForm = "published",
    attention_fusion: bool = True,
) -> nn.Module:
    """Builds a network from pixels (batch, sum(channels), h, w) to logits (batch, outputs).

    Batch normalisation needs at least two cells in a training batch. In evaluation one will do.

    Args:
        architecture: A name in NETWORKS.
        channels: The number of channels of each modality, in the order of the pixels.
        outputs: How many logits a cell gets.
        backbone: Gives a new timm ResNet at each call.
        co_attention: Its form in CAFNet. `published` sums over the axis that the softmax did not normalise.
        attention_fusion: Whether CAFNet has its fused stream.
    """
    network, modalities = NETWORKS[architecture]
    if len(channels) != modalities:
        raise InputError(
            f"{architecture} reads {'one modality' if modalities == 1 else 'two modalities'}, but was given "
            f"{len(channels)}. Give it other inputs, or choose another model."
        )
    if network is CafNet:
        return CafNet(channels, outputs, backbone, co_attention, attention_fusion=attention_fusion)
    return network(channels, outputs, backbone)
