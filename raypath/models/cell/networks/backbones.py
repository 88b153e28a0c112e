"""The ResNets that cell networks are made of."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from timm.models.resnet import ResNet
from torch import Tensor, nn

from raypath.encoders.checkpoints import loading
from raypath.encoders.networks import load_network
from raypath.encoders.spec import Encoder
from raypath.errors import InputError

Backbone = Callable[[], nn.Module]


class Trunk(nn.Module):
    """A ResNet without its classifier, and with a new first convolution that takes `channels` channels.

    Attributes:
        widths: The channels after the stem and after each of the four stages.
    """

    def __init__(self, backbone: Backbone, channels: int) -> None:
        super().__init__()
        resnet: Any = backbone()
        if not isinstance(resnet, ResNet):
            raise _not_a_resnet(type(resnet).__name__)
        stem_layers: Any = resnet.conv1 if isinstance(resnet.conv1, nn.Sequential) else [resnet.conv1]
        first, *rest = stem_layers
        new_first = nn.Conv2d(channels, first.out_channels, first.kernel_size, first.stride, first.padding, bias=False)
        if getattr(resnet, "keeps_first_layer", False):  # repeat the RGB filters over the channels
            new_first.weight.data = first.weight.data[:, torch.arange(channels) % 3] * (3 / channels)
        self.stem = nn.Sequential(new_first, *rest, resnet.bn1, resnet.act1, resnet.maxpool)
        self.stages = nn.Sequential(resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4)
        self.widths: list[int] = [feature["num_chs"] for feature in resnet.feature_info]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.stages(self.stem(pixels))


def pretrained_backbone(encoder: Encoder, *, keeps_first_layer: bool = False) -> Backbone:
    """Returns a function that makes ResNets with the encoder's weights, for training.

    As published, the first layer gets new random weights, unless `keeps_first_layer` is set.
    """
    architecture_of(encoder)  # refuses an unsuitable encoder before any training

    def make() -> nn.Module:
        resnet: Any = load_network(encoder)[0].train()
        resnet.keeps_first_layer = keeps_first_layer
        return resnet

    return make


def weightless_backbone(architecture: str) -> Backbone:
    """Returns a function that makes ResNets with random weights and no download, for a saved model to fill."""
    if architecture not in timm.list_models():
        raise _not_a_resnet(architecture)
    backbone = partial(timm.create_model, architecture, num_classes=0)
    with torch.device("meta"):
        if not isinstance(backbone(), ResNet):
            raise _not_a_resnet(architecture)
    return backbone


def architecture_of(encoder: Encoder) -> str:
    """Returns the name from which `weightless_backbone` rebuilds the encoder. Refuses any but a timm ResNet."""
    with loading(encoder.source):
        config = json.loads((encoder.fetch() / "config.json").read_bytes()) if encoder.layout == "hub" else {}
    if "architecture" not in config:
        raise _not_a_resnet(encoder.source or encoder.layout)
    weightless_backbone(config["architecture"])
    if config.get("model_args"):
        raise InputError(
            f"The backbone {encoder.source} alters {config['architecture']} through `model_args` in its config.json, "
            "so a saved model could not rebuild it. Name an unaltered ResNet."
        )
    return str(config["architecture"])


def _not_a_resnet(name: str) -> InputError:
    return InputError(
        f"The backbone {name} is not one of timm's ResNets, whose stages the cell networks join. "
        "Name one such as resnet18 or resnet50.tv_in1k."
    )
