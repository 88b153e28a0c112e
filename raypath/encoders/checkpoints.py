"""Loads weights whole or not at all. The libraries would leave what does not fit random, and only log it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from raypath.errors import InputError


@contextmanager
def loading(source: str) -> Iterator[None]:
    """Names the encoder in whatever a library raises about its files."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each library and file format has exceptions of its own.
        raise InputError(
            f"The encoder {source} could not be loaded ({type(error).__name__}: {' '.join(str(error).split())[:300]}). "
            "Download it again, or name its preset if it has one. Code that comes with a model is never run."
        ) from error


def require_all(source: str, missing: Iterable[str], unused: Iterable[str]) -> None:
    """Refuses weights that lack some of the network's tensors, or hold layers that it does not have."""
    causes = [
        f"{len(keys)} {what}, such as {keys[0]}"
        for what, keys in (("missing or of another shape", sorted(missing)), ("left over", sorted(unused)))
        if keys
    ]
    if causes:
        raise InputError(
            f"The weights of the encoder {source} do not fit its network. Tensors: {'; '.join(causes)}. Download "
            "them again, or name the preset that they belong to as `encoder` and give their path as `weights`."
        )


def fill(network: torch.nn.Module, tensors: dict[str, torch.Tensor], source: str) -> None:
    """Gives a network exactly its tensors."""
    wanted = network.state_dict()
    missing = [
        key
        for key, tensor in wanted.items()
        if not key.endswith("num_batches_tracked") and (key not in tensors or tensors[key].shape != tensor.shape)
    ]
    require_all(source, missing, tensors.keys() - wanted.keys())
    network.load_state_dict(tensors, strict=False)


def load_transformer(kind: Any, folder: Path, source: str) -> Any:
    """A transformers model without its task head. Its dense pooler may be random, so callers must not use that."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    model, found = kind.from_pretrained(
        str(folder),
        dtype=torch.float32,
        local_files_only=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,  # so that they are listed below
        output_loading_info=True,
    )
    parts = {name for name, _ in model.named_children()}
    unused = [key.removeprefix(f"{model.base_model_prefix}.") for key in found["unexpected_keys"]]
    require_all(
        source,
        filter(_shapes_features, [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]),
        (key for key in unused if key.partition(".")[0] in parts and _shapes_features(key)),
    )
    return model


def _shapes_features(key: str) -> bool:
    return not key.startswith("pooler.dense.") and not key.endswith(("mask_token", "position_ids"))
