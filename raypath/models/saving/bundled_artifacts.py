"""Encoders and detectors that exist only as local files travel in a saved model's `files/` folder."""

import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from raypath.cytology.nuclei.saved import detector_files
from raypath.encoders import hub
from raypath.storage import files

FOLDER = "files"

Described = dict[str, Any]
Contents = Callable[[Path], list[Path]]


def pack(card: Described, folder: str) -> None:
    """Copies the local files that a card names into a model's folder."""

    def copy(source: Path, key: str, contents: Contents) -> str:
        for file in contents(source):
            files.upload(file, f"{folder}/{FOLDER}/{key}/{file.relative_to(source.parent)}")
        return str(source)

    _each_local(card, copy)


def unpacked(card: Described, folder: str) -> Described:
    """The card of a model or one of its folds, naming the copies in place of the files that it was trained with."""

    def find(source: Path, key: str, contents: Contents) -> str:
        for home in (folder, folder.rpartition("/")[0]):
            if files.exists(copy := f"{home}/{FOLDER}/{key}") and not (files.is_remote(copy) and source.exists()):
                return f"{_downloaded(copy).name if files.is_remote(copy) else copy}/{source.name}"
        return str(source)

    return _each_local(card, find)


def _each_local(card: Described, visit: Callable[[Path, str, Contents], str]) -> Described:
    """A copy of the card with each local path replaced by what `visit` makes of it, its content's key and its files."""
    card = deepcopy(card)
    recipes = card["recipes"].values()
    for encoder in (*(own["encoder"] for own in recipes if "encoder" in own), *card["backbones"].values()):
        if (source := Path(encoder["source"])).is_absolute():
            key = files.key_of(encoder["revision"], source.name)
            encoder["source"] = visit(source, key, hub.model_files)
    for recipe in recipes:
        if "detector_key" in recipe and (detector := recipe["settings"].get("detector")):
            key = files.key_of(recipe["detector_key"], Path(detector).name)
            recipe["settings"]["detector"] = visit(Path(detector), key, detector_files)
    return card


@cache
def _downloaded(folder: str) -> tempfile.TemporaryDirectory[str]:
    """A local copy, which lasts as long as the process."""
    scratch = tempfile.TemporaryDirectory()
    files.copy_folder(folder, scratch.name)
    return scratch
