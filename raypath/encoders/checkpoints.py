"""Loads weights whole or not at all. The libraries would leave tensors that do not fit random, and only log that."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from raypath.errors import InputError


@contextmanager
def loading(source: str) -> Iterator[None]:
    """Turns any error from loading an encoder's files into an InputError that names the encoder."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each library and file format has exceptions of its own.
        message = " ".join(str(error).split())[:300]
        raise InputError(
            f"The encoder {source} could not be loaded ({type(error).__name__}: {message}). "
            "Download it again, or name its preset if it has one. Code that comes with a model is never run."
        ) from error


def _require_exact_weights(source: str, missing: Iterable[str], unused: Iterable[str]) -> None:
    """Refuses weights that lack some of the network's tensors, or hold layers that it does not have."""
    causes = []
    for fault, keys in (("missing or of another shape", sorted(missing)), ("left over", sorted(unused))):
        if keys:
            causes.append(f"{len(keys)} {fault}, such as {keys[0]}")
    if causes:
        raise InputError(
            f"The weights of the encoder {source} do not fit its network. Tensors: {'; '.join(causes)}. Download "
            "them again, or name the preset that they belong to as `encoder` and give their path as `weights`."
        )


def fill(network: torch.nn.Module, tensors: dict[str, torch.Tensor], source: str) -> None:
    """Loads tensors into a network, or raises an InputError if any is missing, left over or of the wrong shape."""
    wanted = network.state_dict()
    missing = [
        key
        for key, tensor in wanted.items()
        if not key.endswith("num_batches_tracked") and (key not in tensors or tensors[key].shape != tensor.shape)
    ]
    _require_exact_weights(source, missing, tensors.keys() - wanted.keys())
    network.load_state_dict(tensors, strict=False)


def load_transformer(model_class: Any, folder: Path, source: str) -> Any:
    """Loads a transformers model without its task head.

    Its dense pooler may be random, so callers must not use that.
    """
    from transformers.utils import logging

    logging.disable_progress_bar()
    model, loading_info = model_class.from_pretrained(
        str(folder),
        dtype=torch.float32,
        local_files_only=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,  # so that they are listed below
        output_loading_info=True,
    )
    mismatched = [key for key, *_ in loading_info["mismatched_keys"]]
    missing = [*loading_info["missing_keys"], *mismatched]
    unexpected = [key.removeprefix(f"{model.base_model_prefix}.") for key in loading_info["unexpected_keys"]]
    # An unexpected tensor outside the model's own children belongs to a task head.
    children = {name for name, _ in model.named_children()}
    unused = [key for key in unexpected if key.partition(".")[0] in children]
    _require_exact_weights(source, filter(_affects_features, missing), filter(_affects_features, unused))
    return model


def _affects_features(key: str) -> bool:
    return not key.startswith("pooler.dense.") and not key.endswith(("mask_token", "position_ids"))
