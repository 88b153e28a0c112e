"""`kind: table`. A bag keeps raw numbers and hashed categories; each model encodes them from its training patients."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from raypath.errors import InputError, Problems
from raypath.storage.bags import Bag
from raypath.storage.files import hashed
from raypath.study.cohort import rows_by_patient
from raypath.study.input_settings import TableInput
from raypath.study.tables import Table, folded, is_missing, is_number

_FEW_CATEGORIES = 12
_MEASURE = re.compile(r"\d+([.,]\d+)*( ?(%|[mcµ]m|[mk]?g|ml)| [a-zµ/]+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Rows:
    """A patient's rows of a table. They are small, so they travel in memory."""

    bag: Bag

    @property
    def key(self) -> str:
        return hashlib.sha256(self.bag.features.tobytes() + self.bag.records["levels"].tobytes()).hexdigest()[:24]

    def read(self) -> Bag:
        return self.bag

    def read_text(self) -> str:
        return ""


class TableRecipe(BaseModel, frozen=True):
    """Which columns are numbers and which are categories."""

    settings: TableInput
    numeric: tuple[str, ...]
    categorical: tuple[str, ...]

    @classmethod
    def for_table(cls, settings: TableInput, table: Table, reserved: Collection[str]) -> "TableRecipe":
        """Chooses columns. `reserved` ones, such as the label, are refused by name and passed over by wildcards."""
        forbidden = {folded(name) for name in reserved}
        problems, chosen = Problems(), []
        for pattern in settings.columns:
            with problems.gathered():
                chosen += _columns(table, pattern, forbidden)
        forced = {column for pattern in settings.categorical for column in table.matching(pattern)}
        for pattern in settings.categorical:
            if not set(table.matching(pattern)) & set(chosen):
                problems.append(f"{table.uri}: '{pattern}' is under `categorical` but not among `columns`. Correct it.")
        problems.raise_any()
        excluded = {column for pattern in settings.exclude for column in table.matching(pattern)}
        columns = [column for column in dict.fromkeys(chosen) if column not in excluded]
        numeric = [column for column in columns if column not in forced and _mostly_numbers(table.cells(column))]
        categorical = [column for column in columns if column not in numeric]
        for column in categorical:
            if column not in forced and _mostly_distinct(table.cells(column)):
                problems.append(
                    f"{table.uri}: column '{column}' has other text in most rows, like an id, a date or a note, so "
                    "no model could learn from it. Turn it into numbers, or list it under `exclude`."
                )
        problems.raise_any()
        return cls(settings=settings, numeric=tuple(numeric), categorical=tuple(categorical))

    def bags(self, table: Table, id_column: str, patients: Collection[str]) -> dict[str, Rows]:
        """The distinct rows of each patient who has any value."""
        rows = rows_by_patient(table, id_column)
        _refuse_mismatched_ids(table, rows, patients)
        problems = Problems()
        numbers = np.empty((len(table.lines), len(self.numeric)))
        levels = np.empty((len(table.lines), len(self.categorical)), np.int64)
        filled = np.zeros(len(table.lines), bool)
        for position, column in enumerate(self.numeric):
            with problems.gathered():
                numbers[:, position] = table.numbers(column)
        for position, column in enumerate(self.categorical):
            with problems.gathered():
                cells = table.categories(column)
                levels[:, position] = [hashed(folded(f"{column}\0{cell}")) for cell in cells]
                filled |= np.array(cells) != ""
        problems.raise_any()
        filled |= ~np.isnan(numbers).all(1)

        found = {}
        for patient in patients:
            distinct = {
                numbers[row].tobytes() + levels[row].tobytes(): row for row in rows.get(patient, ()) if filled[row]
            }
            if own := [row for _, row in sorted(distinct.items())]:
                found[patient] = Rows(Bag(numbers[own], {"levels": levels[own]}))
        return found


def _columns(table: Table, pattern: str, forbidden: set[str]) -> list[str]:
    if "*" in pattern:
        columns = [column for column in table.matching(pattern) if folded(column) not in forbidden]
        if not columns:
            raise InputError(f"{table.uri}: no usable column matches '{pattern}'. Correct the pattern.")
        return columns
    if folded(pattern) in forbidden:
        raise InputError(
            f"{table.uri}: column '{pattern}' holds the study's ids, labels, sites, folds or files, so it cannot be a "
            "feature. Remove it from `columns`."
        )
    table.cells(pattern)
    return [table.find(pattern) or pattern]


def _mostly_numbers(cells: list[str]) -> bool:
    """One odd cell among numbers is a mistake to report, not a reason to make every number a category."""
    present = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(is_number(cell) or bool(_MEASURE.fullmatch(cell)) for cell in present) >= len(present)


def _mostly_distinct(cells: list[str]) -> bool:
    present = [cell for cell in cells if not is_missing(cell)]
    return len(set(present)) > max(_FEW_CATEGORIES, len(present) / 2)


def _refuse_mismatched_ids(table: Table, listed: Collection[str], patients: Collection[str]) -> None:
    """A patient may have no row, but not because a spreadsheet turned `007` into `7`."""

    def loosely(patient: str) -> str:
        return re.sub(r"^0+|\.0+$|\W", "", patient.casefold())

    spare = {loosely(other): other for other in set(listed) - set(patients)}
    near = [f"'{p}' and '{spare[loosely(p)]}'" for p in patients if p not in listed and loosely(p) in spare]
    if near:
        raise InputError(
            f"{table.uri}: {len(near)} ids differ from the cohort's only in spelling: {', '.join(near[:10])}. "
            "Ids are text, so write them the same way in both files."
        )
    if not any(patient in listed for patient in patients):
        raise InputError(f"{table.uri}: none of its ids is in the cohort. Write ids the same way in both files.")
