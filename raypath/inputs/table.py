"""`kind: table`. A bag keeps raw numbers and hashed categories; each model encodes them from its training patients."""

import math
import re
from collections.abc import Collection, Mapping

import numpy as np
from pydantic import BaseModel

from raypath.errors import InputError, Problems
from raypath.inputs.table_leaks import copied_rows, leak_in
from raypath.storage.bags import Bag, HeldRows
from raypath.storage.files import key_of
from raypath.study.cohort import rows_by_patient
from raypath.study.input_settings import TableInput
from raypath.study.tables import Table, folded, is_missing, is_number, level_of

_MEASURE = re.compile(r"\d+([.,]\d+)*( ?(%|[mcµ]m|[mk]?g|ml)| [a-zµ/]+)?", re.IGNORECASE)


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
        categorical = sorted(set(columns) - set(numeric), key={name: n for n, name in enumerate(columns)}.__getitem__)
        return cls(settings=settings, numeric=tuple(numeric), categorical=tuple(categorical))

    def refuse_leaks(self, table: Table, id_column: str, labels: Mapping[str, str]) -> dict[str, str]:
        """Raises an InputError for columns that give away the label or the patient, and for copied patients.

        Returns:
            With `identical_rows: same_patient`, a digest that the copies of one patient share.
        """
        rows = {patient: own for patient, own in rows_by_patient(table, id_column).items() if patient in labels}
        allowed, problems, by_column = set(map(folded, self.settings.allow)), [], []
        for position, column in enumerate((*self.numeric, *self.categorical)):
            is_numeric = position < len(self.numeric)
            cells: list = table.numbers(column) if is_numeric else table.categories(column)
            cells = [None if (math.isnan(cell) if is_numeric else not cell) else cell for cell in cells]
            by_column.append(
                [next((cells[row] for row in own if cells[row] is not None), None) for own in rows.values()]
            )
            leak = leak_in(column, by_column[-1], [labels[patient] for patient in rows], is_numeric=is_numeric)
            if leak and folded(column) not in allowed:
                problems.append(
                    f"{table.uri}: column '{column}' {leak}. Leave it out of `columns`, or list it under `exclude`. "
                    "If it is a fair predictor, known before the diagnosis, name it under `allow`."
                )
        if problems:
            raise InputError(*problems)
        profiles = dict(zip(rows, zip(*by_column, strict=True), strict=False))
        copied = copied_rows(profiles, labels)
        if copied and not self.settings.identical_rows:
            raise InputError(
                f"{table.uri}: {len(rows)} patients have only {len(set(copied.values()))} distinct rows, give or take "
                "a column, as if each had several ids. Give each patient one id, or set the input's `identical_rows` "
                "to same_patient, which keeps them on one side of each split, or to coincidence."
            )
        is_declared = self.settings.identical_rows == "same_patient"
        return {patient: key_of(row) for patient, row in (copied or profiles).items() if is_declared}

    def bags(self, table: Table, id_column: str, patients: Collection[str]) -> dict[str, HeldRows]:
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
                levels[:, position] = [level_of(column, cell) for cell in cells]
                filled |= np.array(cells) != ""
        problems.raise_any()
        filled |= ~np.isnan(numbers).all(1)

        found = {}
        for patient in patients:
            distinct = {
                numbers[row].tobytes() + levels[row].tobytes(): row for row in rows.get(patient, ()) if filled[row]
            }
            if own := [row for _, row in sorted(distinct.items())]:
                found[patient] = HeldRows(Bag(numbers[own], {"levels": levels[own]}))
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
