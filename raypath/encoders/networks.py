"""Builds an image encoder's network, with its pooling, and says how its tiles are to be prepared."""

import json
import sys
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import SwiGLUPacked
from torch import nn

from raypath.encoders import hub, yolo
from raypath.encoders.checkpoints import fill, load_transformer, loading
from raypath.encoders.dsmil import load_dsmil
from raypath.encoders.plugins import load_module
from raypath.encoders.pooling import PooledConvNext, PooledTimm, PooledTransformer
from raypath.encoders.preprocessing import declared_preprocessing, processor_preprocessing
from raypath.encoders.spec import Encoder

_LAYERS = {"SwiGLUPacked": SwiGLUPacked, "SiLU": nn.SiLU}


def load_network(encoder: Encoder) -> tuple[nn.Module, dict[str, Any]]:
    """A network from normalised images (n, 3, h, w) to features (n, width), and its preprocessing in timm's terms."""
    declared = declared_preprocessing(encoder)
    if encoder.layout == "module":
        return load_module(encoder).eval(), declared
    path = encoder.fetch()
    own: dict[str, Any]
    with loading(encoder.source):
        if encoder.layout == "dsmil":
            network, own = load_dsmil(path), {}
        elif encoder.layout == "yolo":
            network, own = yolo.load_yolo(path), dict(yolo.PREPROCESSING)
        elif "architecture" in json.loads((path / "config.json").read_bytes()):
            network, own = _from_timm(encoder, path)
        else:
            network, own = _from_transformers(encoder, path)
    return network.eval(), own | declared


def timm_arguments(encoder: Encoder) -> dict[str, Any]:
    """The encoder's arguments with layers in place of their names."""
    return {name: _LAYERS[str(value)] if name.endswith("_layer") else value for name, value in encoder.arguments}


def _from_timm(encoder: Encoder, folder: Path) -> tuple[nn.Module, dict[str, Any]]:
    # timm's own loading is not strict once the classifier is dropped.
    network: Any = timm.create_model(f"local-dir:{folder}", num_classes=0, **timm_arguments(encoder))
    tensors = timm.models.load_state_dict(str(hub.weights_file(folder)), weights_only=True)
    rename = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
    if rename and not tensors.keys() >= network.state_dict().keys():  # saved by an older timm
        tensors = rename(tensors, network)
    fill(network, _without_classifier(tensors, network), encoder.source)
    if encoder.pooling == "normed_mean":
        return PooledConvNext(network), dict(network.pretrained_cfg)
    gives_tokens = encoder.pooling != "own" or getattr(network, "global_pool", None) == ""
    return PooledTimm(network, encoder.pooling) if gives_tokens else network, dict(network.pretrained_cfg)


def _without_classifier(tensors: dict[str, torch.Tensor], network: Any) -> dict[str, torch.Tensor]:
    named = network.pretrained_cfg.get("classifier") or "head"
    heads = tuple(name.partition(".")[0] + "." for name in ([named] if isinstance(named, str) else named))
    wanted = network.state_dict()
    return {key: tensor for key, tensor in tensors.items() if key in wanted or not key.startswith(heads)}


def _from_transformers(encoder: Encoder, folder: Path) -> tuple[nn.Module, dict[str, Any]]:
    from transformers import AutoModel

    model = load_transformer(AutoModel, folder, encoder.source)
    # A preset needs no processor's file, but takes the interpolation from it unless it declares that too.
    unneeded = encoder.mean and (encoder.interpolation or not (folder / "preprocessor_config.json").exists())
    own = {} if unneeded else processor_preprocessing(folder, encoder.source)
    return PooledTransformer(getattr(model, "vision_model", model), encoder.pooling), own
