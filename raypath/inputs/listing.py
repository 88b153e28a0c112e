"""What a cohort lists for each input, found from tables alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from raypath.errors import InputError
from raypath.inputs.base import FileRecipe, Source
from raypath.inputs.table.recipe import TableRecipe
from raypath.storage import files
from raypath.storage.bags import HeldRows
from raypath.tables.table import Table


@dataclass(frozen=True)
class FileListing:
    """One input's files, each once. `layout` is what a saved model needs their bags to have."""

    recipe: FileRecipe
    sources: list[Source]
    layout: str = ""


@dataclass(frozen=True)
class TableListing:
    """One input's rows by patient, the table that they came from, and digests of those that identify a patient."""

    recipe: TableRecipe
    uri: str
    rows: dict[str, HeldRows]
    digests: dict[str, str] = field(default_factory=dict)


Listing = FileListing | TableListing


def list_files(recipe: FileRecipe, table: Table, patients: Sequence[str], layout: str = "") -> FileListing:
    """Lists the files that a table's rows name. A patient's report may stand on each of their slides' rows."""
    sources: dict[str, Source] = {}
    problems = []
    for row, source in enumerate(recipe.sources(table, patients)):
        if source is None:
            continue
        if not source.uris:  # it stands in the table itself
            sources[source.uri] = source
        for uri in source.uris:
            if (first := sources.setdefault(_behind_links(uri), source)).patient != source.patient:
                problems.append(
                    f"{table.at(row)}: {uri} is listed for both '{first.patient}' and '{source.patient}', so it "
                    "could be trained on and then tested. Keep it under one patient."
                )
            elif first != source:
                problems.append(f"{table.at(row)}: {uri} is listed twice with different details. Remove one row.")
    if problems:
        raise InputError(*problems)
    listed = sorted(set(sources.values()), key=lambda source: (source.patient, source.uri))
    return FileListing(recipe.completed(listed), listed, layout)


def _behind_links(uri: str) -> str:
    return uri if files.is_remote(uri) else str(Path(uri).resolve())
