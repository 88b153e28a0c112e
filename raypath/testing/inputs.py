"""Checks of what every input kind whose files one column lists must do."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from raypath.inputs.base import FileRecipe, Source
from raypath.inputs.executor import InProcess
from raypath.inputs.gathering import gather
from raypath.inputs.listing import FileListing
from raypath.inputs.recipes import file_recipe, saved_recipe
from raypath.storage.bags import StoredBag
from raypath.study.input_choice import InputSettings
from raypath.testing.assertions import require, require_close


def check_input(name: str, /, files: Sequence[str | os.PathLike[str]], **settings: Any) -> None:
    """Checks that files give bags of one width, which are the same in any order and from a saved model's recipe.

    Args:
        name: As a study's `kind`.
        files: Two or more local files that differ.
        settings: Its keys other than `column`.
    """
    require(len(files) > 1, "Give two or more files that differ.")
    entry = TypeAdapter(InputSettings).validate_python({"kind": name, "column": "file"} | settings)
    sources = [Source(str(number), str(Path(file).resolve())) for number, file in enumerate(files)]
    recipe = file_recipe(entry, ("a", "b")).completed(sources)
    restored = saved_recipe(json.loads(recipe.model_dump_json()))
    assert isinstance(restored, FileRecipe)
    require(restored.cache_key() == recipe.cache_key(), "A saved recipe must have the same cache key.")
    with tempfile.TemporaryDirectory() as scratch:
        bags = _make_bags(recipe, sources, f"{scratch}/first")
        again = _make_bags(restored, sources[::-1], f"{scratch}/second")[::-1]
        rule = "A file must give the same instances each time, in any order, and from a saved recipe."
        for bag, repeated in zip(bags, again, strict=True):
            require_close(repeated.read().features, bag.read().features, rule, atol=1e-6)
        contents = {bag.read().features.tobytes() for bag in bags}
    require(len(contents) > 1, "Different files must give different instances.")
    description = recipe.describe([bag.manifest for bag in bags])
    require(all(source.uri not in description for source in sources), "Its description must name no file.")


def _make_bags(recipe: FileRecipe, sources: list[Source], store: str) -> list[StoredBag]:
    patients = [source.patient for source in sources]
    ledger, _ = gather({"input": FileListing(recipe, sources)}, patients, store, InProcess())
    for entry in ledger:
        require(entry.status == "done", f"Each file must give a bag, but {entry.source} did not: {entry.reason}")
    return [entry.bag for entry in ledger if isinstance(entry.bag, StoredBag)]
