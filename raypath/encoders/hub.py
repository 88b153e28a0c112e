"""Finds a model's files in a folder or on the Hugging Face hub. A model that is already downloaded costs no request."""

import hashlib
from pathlib import Path

from raypath.errors import InputError
from raypath.storage.files import key_of

_CONFIG_PATTERNS = ["*.json", "*.txt", "*.model"]
# torch reads .bin files with weights_only, so neither format can run code.
_WEIGHT_PATTERNS = ["model*.safetensors", "pytorch_model*.bin"]


def fetch(source: str, revision: str | None = None) -> Path:
    """Returns the folder that holds a model's configuration and weights, downloading it if need be."""
    if Path(source).is_absolute():
        if not (Path(source, "config.json").is_file() and _has_any_file(Path(source), _WEIGHT_PATTERNS)):
            raise InputError(
                f"{source}: an encoder's folder needs config.json, and model.safetensors or pytorch_model.bin. "
                "Correct the path."
            )
        return Path(source)

    from huggingface_hub import errors

    try:
        return _snapshot(source, revision, cached=True) or _download(source, revision)
    except errors.GatedRepoError:
        raise InputError(
            f"The encoder {source} is gated. Ask for access at https://huggingface.co/{source}, then set HF_TOKEN "
            "or run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"The encoder {source} is neither a folder nor a public Hugging Face model. Correct the name, or set "
            "HF_TOKEN if it is private."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(
            f"The encoder {source} no longer has the revision {revision}. Copy it from the Hugging Face cache of the "
            "machine that trained the model, or train the model again."
        ) from None
    except OSError:
        raise InputError(
            f"The encoder {source} could not be downloaded. If it is gated, ask for access at "
            f"https://huggingface.co/{source} and set HF_TOKEN. Without a connection, run "
            f"`hf download {source} --local-dir DIR` elsewhere, and give that folder as `weights` for a preset or "
            "as `encoder` for any other model."
        ) from None


def model_files(path: Path) -> list[Path]:
    """Returns the files of a folder that make up its model, or the path itself if it is a checkpoint file."""
    if path.is_file():
        return [path]
    return sorted(file for pattern in _CONFIG_PATTERNS + _WEIGHT_PATTERNS for file in path.rglob(pattern))


def digest(path: Path) -> str:
    """Returns a hash of a local model's files, which tells its weights from any others under the same name."""
    digests = []
    for model_file in model_files(path):
        with model_file.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return key_of(digests)


def weights_file(folder: Path) -> Path:
    """Returns the weights file of a model that keeps its weights in one file."""
    candidates = [file for pattern in _WEIGHT_PATTERNS for file in sorted(folder.glob(pattern))]
    return candidates[0]


def _download(source: str, revision: str | None) -> Path:
    folder = _snapshot(source, revision, cached=False)
    if folder is None:
        raise InputError(f"The encoder {source} has no PyTorch weights. Name a model that has model.safetensors.")
    return folder


def _snapshot(source: str, revision: str | None, *, cached: bool) -> Path | None:
    """Returns the folder of a hub model with the first format of weights that it has, or None if it has neither.

    With `cached`, nothing is downloaded.
    """
    from huggingface_hub import snapshot_download

    for weights in _WEIGHT_PATTERNS:
        try:
            folder = snapshot_download(
                source,
                revision=revision,
                allow_patterns=[*_CONFIG_PATTERNS, weights, f"*_Dense/{weights}"],
                local_files_only=cached,
            )
        except OSError:
            if not cached:
                raise
        else:
            if _has_any_file(Path(folder), [weights]):
                return Path(folder)
    return None


def _has_any_file(folder: Path, patterns: list[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
