"""Loads Ultralytics' YOLO classifiers without their last layer. That package is AGPL, so it is an optional extra."""

import os
import re
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import torch
from PIL import Image
from torch import nn

from raypath.encoders.checkpoints import fill
from raypath.errors import InputError

PREPROCESSING = {"mean": (0, 0, 0), "std": (1, 1, 1), "input_size": (3, 224, 224)}
# Ultralytics reads these on import. Offline, it neither looks up hosts nor reports use or errors.
_OFFLINE_ENVIRONMENT = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}


def load_yolo(path: Path) -> nn.Module:
    """Builds the architecture that the file's name gives, and fills it with the file's tensors."""
    match = re.match(r"yolo(v8|11)[nsmlx]-cls", path.name.lower())
    if match is None:
        raise InputError(f"{path}: a .pt encoder must be a YOLO classifier, named as released, such as yolo11n-cls.pt.")
    layers: Any = classification_model()(f"{match[0]}.yaml", verbose=False).model
    head = layers[-1]
    head.linear = nn.Identity()
    fill(layers, {name: tensor for name, tensor in _read_tensors(path) if ".linear." not in name}, str(path))
    return nn.Sequential(*layers[:-1], head.conv, head.pool, nn.Flatten())


def classification_model() -> type:
    """Imports Ultralytics' class. Its import replaces functions of other libraries, which are put back."""
    threads = cv2.getNumThreads()
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, _OFFLINE_ENVIRONMENT, YOLO_CONFIG_DIR=scratch),
        mock.patch.object(Image, "open", Image.open),
        mock.patch.object(torch, "save", torch.save),
    ):
        try:
            from ultralytics.nn.tasks import ClassificationModel
        except ImportError:
            raise InputError(
                "YOLO needs ultralytics, which is licensed under AGPL-3.0. If that suits you, run "
                "pip install '.[yolo]' in raypath's folder, on every node."
            ) from None
    cv2.setNumThreads(threads)
    return ClassificationModel


class _Inert:
    """Stands in for every class and function that a checkpoint names, so that none of them runs."""

    def __init__(self, *arguments: object) -> None:
        pass


def _read_tensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Reads the tensors of a released file, which is a pickle of a whole network, without running any of its code."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [(type("Inert", (_Inert,), {}), name) for name in names]
    with torch.serialization.safe_globals(stand_ins):
        saved = torch.load(path, map_location="cpu", weights_only=True)
    network = saved.get("ema") or saved["model"]
    return _named_tensors(vars(network)["_modules"]["model"], "")


def _named_tensors(module: object, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the parameters and buffers of an unpickled module and of its children, named as in a state dict."""
    parts: dict[str, OrderedDict] = vars(module)
    for name, tensor in (parts["_parameters"] | parts["_buffers"]).items():
        if tensor is not None:
            yield prefix + name, tensor
    for name, child in parts["_modules"].items():
        yield from _named_tensors(child, f"{prefix}{name}.")
