"""Encoders that users register: an `Encoder`, a torch module, or a function that returns either."""

import hashlib
from copy import deepcopy
from typing import Any

from raypath.encoders.spec import Encoder
from raypath.errors import InputError, reason_for
from raypath.fingerprint import fingerprint
from raypath.registry import ENCODERS


def plugin_encoder(name: str) -> Encoder | None:
    """Returns the description of the encoder that a user registered under this name, or None."""
    plugin = ENCODERS.find(name)
    if plugin is None or plugin.is_built_in:
        return None
    built = _build(name)
    if isinstance(built, Encoder):
        return built
    size_bytes = sum(tensor.nbytes for tensor in built.state_dict().values())
    return Encoder(
        name,
        revision=_weights_digest(built),
        layout="module",
        arguments=(("code", fingerprint(plugin)), ("bytes", size_bytes)),
        mean=(0.0, 0.0, 0.0),
        std=(1.0, 1.0, 1.0),
    )


def load_module(encoder: Encoder) -> Any:
    """Builds the torch module of an encoder whose layout is `module`, and checks that its weights are unchanged."""
    network = _build(encoder.source)
    if isinstance(network, Encoder) or _weights_digest(network) != encoder.revision:
        raise InputError(
            f"The encoder {encoder.source} has other weights than before, so its features would change. Have it load "
            "the same weights every time, and for a saved model those that it was trained with."
        )
    return deepcopy(network)  # fine-tuning must not change the user's object


def _build(name: str) -> Any:
    """Returns the `Encoder` or torch module that a plugin gives, calling the plugin if it is a function."""
    built = ENCODERS[name]
    if callable(built) and not _is_module(built):
        try:
            built = built()
        except Exception as error:  # A user's function can raise anything.
            raise InputError(f"The encoder {name} could not be built ({reason_for(error)}). Mend it.") from error
    if not (isinstance(built, Encoder) or _is_module(built)):
        raise InputError(
            f"The encoder {name} is of type {type(built).__name__}. Register a raypath.encoders.spec.Encoder, a torch "
            "module, or a function that returns one."
        )
    return built


def _is_module(value: Any) -> bool:
    """Whether a value is an instance of a torch module. It does not import torch."""
    return hasattr(type(value), "state_dict")


def _weights_digest(network: Any) -> str:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()[:32]
