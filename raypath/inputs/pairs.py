"""Reads the paths of an input that has a brightfield and a fluorescence column."""

from collections.abc import Sequence

from raypath.errors import InputError
from raypath.tables.table import Table


def paired_paths(table: Table, brightfield: str, fluorescence: str) -> Sequence[tuple[str, str]]:
    """Returns each row's two paths. Raises InputError for rows that have only one."""
    pairs = list(zip(table.paths(brightfield), table.paths(fluorescence), strict=True))
    problems = [
        f"{table.at(row)}: only one of '{brightfield}' and '{fluorescence}' is filled. Fill both, or neither."
        for row, pair in enumerate(pairs)
        if any(pair) and not all(pair)
    ]
    if problems:
        raise InputError(*problems)
    return pairs
