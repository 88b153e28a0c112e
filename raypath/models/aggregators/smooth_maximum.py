"""The smooth maximum that trains DSMIL's and max-MIL's instance scores, unless `max_pooling` is `published`.

A true maximum passes its gradient to one instance a bag. Whichever kind of instance starts on top is then the only kind
that is trained, and a rare kind that decides the label may never be found.
"""

import torch
from torch import Tensor, nn

from raypath.models.aggregators.base import Bags

_MIN_DEVIATION = 1e-12


def start_at_zero(scorer: nn.Linear) -> None:
    """Sets a layer's parameters to zero, so that it starts by favouring no instance and no class."""
    nn.init.zeros_(scorer.weight)
    nn.init.zeros_(scorer.bias)


def smooth_maximum(scores: Tensor, bags: Bags) -> Tensor:
    """Returns each bag's mean score (bags, classes), weighted by the softmax of scores (bags, instances, classes).

    The softmax takes scores in standard deviations of their own bag. At a fixed temperature, the small scores of early
    training would all weigh the same, and a rare instance would be lost in the mean.
    """
    is_padding = bags.shares[..., None] == 0
    scores = scores.float().masked_fill(is_padding, 0)
    with torch.no_grad():
        sizes = bags.sizes[:, None, None]
        centred = (scores - scores.sum(1, keepdim=True) / sizes).masked_fill(is_padding, 0)
        deviation = (centred.square().sum(1, keepdim=True) / sizes).sqrt()
        weights = bags.hide_padding(centred / deviation.clamp(min=_MIN_DEVIATION)).softmax(1)
    return (weights * scores).sum(1)
