"""Copies encoders and detectors that exist only as local files into a saved model's `files/` folder."""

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

CardJson = dict[str, Any]
ListFiles = Callable[[Path], list[Path]]


def pack(card: CardJson, folder: str) -> None:
    """Copies the local files that a card names into a model's folder."""

    def copy(source: Path, key: str, contents: ListFiles) -> str:
        for file in contents(source):
            files.upload(file, f"{folder}/{FOLDER}/{key}/{file.relative_to(source.parent)}")
        return str(source)

    _replace_local_paths(card, copy)


def unpacked(card: CardJson, folder: str) -> CardJson:
    """Returns the card of a model or of a fold, with the bundled copies' paths in place of the original paths."""

    def find(source: Path, key: str, contents: ListFiles) -> str:
        for home in (folder, folder.rpartition("/")[0]):
            copy = f"{home}/{FOLDER}/{key}"
            if not files.exists(copy):
                continue
            if not files.is_remote(copy):
                return f"{copy}/{source.name}"
            if not source.exists():
                return f"{_downloaded(copy).name}/{source.name}"
        return str(source)

    return _replace_local_paths(card, find)


def _replace_local_paths(card: CardJson, visit: Callable[[Path, str, ListFiles], str]) -> CardJson:
    """Returns a copy of the card with each local path replaced by what `visit` returns.

    `visit` gets the path, the key of its content, and a function that lists its files.
    """
    card = deepcopy(card)
    recipes = card["recipes"].values()
    encoders = [recipe["encoder"] for recipe in recipes if "encoder" in recipe]
    for encoder in (*encoders, *card["backbones"].values()):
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
