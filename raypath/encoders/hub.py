"""Model files from a folder or the Hugging Face hub. A model that is already downloaded costs no request."""

import hashlib
from pathlib import Path

from raypath.errors import InputError
from raypath.storage.files import key_of

_DESCRIPTIONS = ["*.json", "*.txt", "*.model"]
# torch reads the second kind with weights_only, so neither can run code.
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]


def fetch(source: str, revision: str | None = None) -> Path:
    """The folder that holds a model's configuration and weights."""
    if Path(source).is_absolute():
        if not (Path(source, "config.json").is_file() and _has(Path(source), _WEIGHTS)):
            raise InputError(
                f"{source}: an encoder's folder needs config.json and model.safetensors. Correct the path."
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
    except OSError:
        raise InputError(
            f"The encoder {source} could not be downloaded. If it is gated, ask for access at "
            f"https://huggingface.co/{source} and set HF_TOKEN. Without a connection, run "
            f"`hf download {source} --local-dir DIR` elsewhere and name that folder as the encoder."
        ) from None


def revision_of(source: str) -> str:
    """What tells these weights from any others under the same name."""
    folder = fetch(source)
    if not Path(source).is_absolute():
        return folder.name
    digests = []
    for path in sorted(path for pattern in _DESCRIPTIONS + _WEIGHTS for path in folder.rglob(pattern)):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return key_of(digests)


def _download(source: str, revision: str | None) -> Path:
    folder = _snapshot(source, revision, cached=False)
    if folder is None:
        raise InputError(f"The encoder {source} has no PyTorch weights. Name a model that has model.safetensors.")
    return folder


def _snapshot(source: str, revision: str | None, *, cached: bool) -> Path | None:
    from huggingface_hub import snapshot_download

    for weights in _WEIGHTS:
        try:
            folder = snapshot_download(
                source,
                revision=revision,
                allow_patterns=[*_DESCRIPTIONS, weights, f"*_Dense/{weights}"],
                local_files_only=cached,
            )
        except OSError:
            if not cached:
                raise
        else:
            if _has(Path(folder), [weights]):
                return Path(folder)
    return None


def _has(folder: Path, patterns: list[str]) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in patterns)
