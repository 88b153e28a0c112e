"""Saves and reads a trained detector's folder. It holds JSON and safetensors, so loading it cannot run code."""

import hashlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveFloat, ValidationError

from raypath.errors import InputError
from raypath.storage import files
from raypath.storage.files import Arrays

DETECTOR_FORMAT = 1
_CARD = "detector.json"
_WEIGHTS = "detector.safetensors"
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
    """Reads and validates the folder's `detector.json`."""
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
    """Reads the network's weights."""
    weights = files.read_arrays(f"{folder}/{_WEIGHTS}")
    if not weights:
        raise InputError(f"{folder}/{_WEIGHTS} is missing or damaged. Copy the detector again, or train it again.")
    return weights


def detector_files(folder: Path) -> list[Path]:
    """Returns the paths of all of a detector's files."""
    return [folder / _CARD, folder / _WEIGHTS]


def content_key(folder: str) -> str:
    """Returns a hash of the detector's card and weights, which is the same wherever the folder is copied."""
    card = read_card(folder)
    weights = read_weights(folder)
    hashes = {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in weights.items()}
    return files.key_of(card.model_dump(), hashes)


def create_detector_folder(folder: str) -> None:
    """Creates the folder, or refuses one that holds a detector, so that saving after training replaces nothing."""
    try:
        if any(files.exists(f"{folder}/{name}") for name in (_CARD, _WEIGHTS)):
            raise InputError(f"{folder} already holds a detector. Choose another folder, or remove that one.")
        files.filesystem(folder).makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be made into a folder ({error}). Choose another.") from None


def save_detector(folder: str, card: DetectorCard, weights: Arrays) -> None:
    """Saves a detector. The card is written last, so that a folder with a card is complete."""
    files.write_arrays(f"{folder}/{_WEIGHTS}", weights)
    files.write_json(f"{folder}/{_CARD}", card.model_dump())
