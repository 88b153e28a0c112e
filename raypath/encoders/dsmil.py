"""DSMIL's ResNet-18 with instance norm, from the checkpoint that its authors released."""

import re
from pathlib import Path

import timm
import torch
from torch import nn

from raypath.encoders.checkpoints import fill

# SimCLR saved the network's children as a sequence, so the checkpoint numbers them.
_CHILDREN = {"0": "conv1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
_HEADS = ("l1.", "l2.", "fc.")


def load_dsmil(checkpoint: Path) -> nn.Module:
    """Loads the network, which ends in a global average of 512 features."""
    saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
    tensors = {_timm_key(key): tensor for key, tensor in saved.items()}
    network = timm.create_model("resnet18", num_classes=0, norm_layer=nn.InstanceNorm2d)
    # Batch-norm checkpoints have the same 20 convolutions; their statistics are left over, which refuses them.
    fill(network, {key: tensor for key, tensor in tensors.items() if not key.startswith(_HEADS)}, str(checkpoint))
    return network


def _timm_key(key: str) -> str:
    """Returns timm's name for a tensor of the checkpoint."""
    key = key.removeprefix("module.").removeprefix("feature_extractor.")
    return re.sub(r"^features\.(\d)", lambda match: _CHILDREN.get(match[1], match[0]), key)
