"""Reads CLAM's split files, which list slides, into columns that put each patient on one side: train, val or test."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePosixPath

from raypath.cohorts.account import Account
from raypath.errors import InputError, Problems
from raypath.tables.cell_text import folded
from raypath.tables.table import Table, is_number, read_table

_SIDES = ("train", "val", "test")  # ever further from training
_FLAGS = {"true": True, "false": False, "1": True, "0": False}


def read_splits(
    uris: Sequence[str],
    patients_of: Callable[[str], list[str]],
    known_names: Collection[str],
    account: Account,
    *,
    mend: bool,
) -> dict[str, dict[str, str]]:
    """Returns each patient's side, in a column named after the split file.

    Files of the same name, such as one for each project, share a column.

    Args:
        uris: The split files.
        patients_of: Returns the patients that a slide's name could belong to.
        known_names: The tables' names for slides and patients, to tell misspelled ids from absent ones.
        account: Records the slides that have no patient, and the patients who were moved.
        mend: Whether to give a patient on several sides to the one furthest from training, instead of refusing.
    """
    problems = Problems()
    # By column, patient and side: the first place in a split file that puts the patient on that side.
    places: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    unpadded = {_unpadded(name): name for name in known_names}
    for uri in uris:
        column = PurePosixPath(uri).stem.removesuffix("_bool")
        entries = [
            (name, side, place, patients_of(name.removesuffix(".0")))
            for name, side, place in _entries(read_table(uri, "train"))
        ]
        if not any(patients for *_, patients in entries):
            raise InputError(f"{uri}: none of its slides is in the tables. Give the cohort that it was drawn from.")
        for name, side, place, patients in entries:
            if len(patients) == 1:
                places[column][patients[0]].setdefault(side, place)
                continue
            candidates = list(patients)
            if not candidates and (similar_name := unpadded.get(_unpadded(name))):
                candidates.append(similar_name)
            if candidates:
                problems.append(
                    f"{place}: '{name}' could be {' or '.join(map(repr, candidates))}. Ids are text, so write it as "
                    "the tables do."
                )
            else:
                account.leave_out("orphan", f"{place} names it, but no table has its patient", source=name)

    columns: dict[str, dict[str, str]] = {}
    for column, by_patient in places.items():
        columns[column] = {patient: max(sides, key=_SIDES.index) for patient, sides in by_patient.items()}
        for patient, sides in by_patient.items():
            if len(sides) > 1:
                side = columns[column][patient]
                leak = f"{sides[side]}: patient '{patient}' has slides in {' and '.join(sides)}"
                if mend:
                    account.notes.append(f"{leak}, and is now in {side} alone.")
                else:
                    problems.append(f"{leak}, which flatters scores. Add --mend-splits to keep them in {side} alone.")
    problems.raise_any()
    return columns


def refuse_descriptor(table: Table) -> None:
    """Raises an InputError for the file in which CLAM counts each side's classes."""
    counts = [cell for cells in table.columns.values() for cell in cells]
    if all(map(is_number, counts)) and not all(map(is_number, table.row_names)) and not _are_flags(counts):
        raise InputError(
            f"{table.uri}: this is a split descriptor, which counts classes and names no patient. "
            "Give the splits_<k>.csv beside it as --splits, with its cohort."
        )


def _entries(table: Table) -> list[tuple[str, str, str]]:
    """Returns each slide's name, side and place in the file.

    The file has either an independent list of slides for each side, or a row of flags for each slide.
    """
    refuse_descriptor(table)
    sides = {side: table.cells(side) for side in _SIDES if side != "val" or table.find(side)}
    cells = []
    for side, side_cells in sides.items():
        cells += [(row, side, cell) for row, cell in enumerate(side_cells) if cell]
    if empty := [side for side in ("train", "test") if not any(sides[side])]:
        raise InputError(f"{table.uri}: column '{empty[0]}' is empty. A split needs slides to train on and to test.")
    if not _are_flags([cell for _, _, cell in cells]):
        return [(cell, side, table.at(row)) for row, side, cell in cells]
    names = _slide_names(table)
    if not names:
        raise InputError(f"{table.uri}: it marks sides, but names no slides. Put them in the first column.")
    return [(names[row], side, table.at(row)) for row, side, cell in cells if _FLAGS[folded(cell)]]


def _slide_names(table: Table) -> Sequence[str]:
    """Returns the slides of a table of flags: its row names, or else its first column that is not a side."""
    if table.row_names:
        return table.row_names
    for column, cells in table.columns.items():
        if folded(column) not in _SIDES:
            return cells
    return []


def _are_flags(cells: list[str]) -> bool:
    return all(folded(cell) in _FLAGS for cell in cells)


def _unpadded(name: str) -> str:
    """Returns a folded name without the leading zeros and final `.0` that a spreadsheet may drop or add."""
    return re.sub(r"^0+|\.0$", "", folded(name))
