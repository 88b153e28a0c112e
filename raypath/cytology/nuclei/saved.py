"""A trained detector's folder: JSON and safetensors, so that loading one cannot run code."""

import hashlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveFloat, ValidationError

from raypath.errors import InputError
from raypath.storage import files
from raypath.storage.files import Arrays

DETECTOR_FORMAT = 1
_CARD, _WEIGHTS = "detector.json", "detector.safetensors"
_REMEDY = "Give a folder that `raypath train-detector` wrote."


class DetectorCard(BaseModel, frozen=True, allow_inf_nan=False):
    """The content of `detector.json`.

    Attributes:
        mpp: The pixel size that the network was trained at.
        channels: 1 if it was trained on grey images only, and so sees every scan in grey.
    """

    format: int = DETECTOR_FORMAT
    mpp: PositiveFloat
    channels: Literal[1, 3]


def read_card(folder: str) -> DetectorCard:
    """The folder's description."""
    try:
        saved = files.read_json(f"{folder}/{_CARD}")
        if isinstance(saved, dict) and isinstance(saved.get("format"), int) and saved["format"] > DETECTOR_FORMAT:
            raise InputError(f"{folder} was saved by a newer raypath (format {saved['format']}). Upgrade raypath.")
        return DetectorCard.model_validate(saved)
    except ValidationError:
        raise InputError(f"{folder} has no whole {_CARD}. {_REMEDY}") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be read ({error}). {_REMEDY}") from None


def read_weights(folder: str) -> Arrays:
    """The network's state."""
    weights = files.read_arrays(f"{folder}/{_WEIGHTS}")
    if not weights:
        raise InputError(f"{folder}/{_WEIGHTS} is missing or damaged. Copy the detector again, or train it again.")
    return weights


def detector_files(folder: Path) -> list[Path]:
    """All that a detector consists of."""
    return [folder / _CARD, folder / _WEIGHTS]


def content_key(folder: str) -> str:
    """A name for the detector that is the same wherever it is copied."""
    card, weights = read_card(folder), read_weights(folder)
    hashes = {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in weights.items()}
    return files.key_of(card.model_dump(), hashes)


def claim_folder(folder: str) -> None:
    """Makes sure, before any training, that a detector can be saved there without replacing anything."""
    try:
        if any(files.exists(f"{folder}/{name}") for name in (_CARD, _WEIGHTS)):
            raise InputError(f"{folder} already holds a detector. Choose another folder, or remove that one.")
        files.filesystem(folder).makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be made into a folder ({error}). Choose another.") from None


def save_detector(folder: str, card: DetectorCard, weights: Arrays) -> None:
    """Writes the card last, so that a folder with one is whole."""
    files.write_arrays(f"{folder}/{_WEIGHTS}", weights)
    files.write_json(f"{folder}/{_CARD}", card.model_dump())
