"""`kind: table`. A bag keeps raw numbers and hashed categories; each model encodes them from its training patients."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from raypath.errors import InputError, Problems
from raypath.inputs.base import Audit, Recipe
from raypath.inputs.table.copies import row_digests
from raypath.inputs.table.leaks import Leak, LeakCheck, SortedColumns
from raypath.storage.bags import Bag, InMemoryRows, Manifest
from raypath.study.cohort import rows_by_patient
from raypath.study.input_settings import MOST_FINDINGS, TableInput
from raypath.tables.cell_text import folded, quoted
from raypath.tables.table import MOST_COLUMNS_REPORTED, Table, level_of, out_of_memory
from raypath.training.patients import Patient
from raypath.wording import series

_COLUMNS_AT_ONCE = 128


class TableRecipe(Recipe, frozen=True):
    """Which columns are numbers and which are categories.

    Attributes:
        thousands_points: Whether `1.250` is 1250 in a file with decimal commas. Older models learned it as 1.25.
    """

    settings: TableInput
    numeric: tuple[str, ...]
    categorical: tuple[str, ...]
    thousands_points: bool = False

    @classmethod
    def for_table(cls, settings: TableInput, table: Table, reserved: Collection[str]) -> "TableRecipe":
        """Chooses columns. `reserved` ones, such as the label, are refused by name and passed over by wildcards."""
        forbidden = {folded(name) for name in reserved}
        problems = Problems()
        chosen: dict[str, None] = {}
        with problems.gathered():
            table.require([name for name in settings.columns if "*" not in name and folded(name) not in forbidden])
        for pattern in settings.columns:
            with problems.gathered():
                chosen |= dict.fromkeys(_columns(table, pattern, forbidden))
        for pattern in settings.categorical:
            if not any(column in chosen for column in table.matching(pattern)):
                problems.append(f"{table.uri}: '{pattern}' is under `categorical` but not among `columns`. Correct it.")
        problems.raise_any()
        forced, excluded = _covered(table, settings.categorical), _covered(table, settings.exclude)
        columns = [column for column in chosen if column not in excluded]
        numeric = dict.fromkeys(table.numeric_columns([column for column in columns if column not in forced]))
        categorical = tuple(column for column in columns if column not in numeric)
        return cls(settings=settings, numeric=tuple(numeric), categorical=categorical, thousands_points=True)

    def as_trained(self, saved: "TableRecipe") -> "TableRecipe":
        """The recipe that reads cells as a saved model did, if that was given the same columns."""
        has_same_columns = {*self.numeric, *self.categorical} == {*saved.numeric, *saved.categorical}
        if has_same_columns and self.settings.categorical == saved.settings.categorical:
            return saved.model_copy(update={"settings": self.settings})
        return self

    def cache_key(self) -> list:
        return [self.numeric, self.categorical]

    def describe(self, manifests: Sequence[Manifest]) -> str:
        columns = f"{len(self.numeric):,} numeric and {len(self.categorical):,} categorical columns"
        return f"{columns}, encoded within each training fold."

    def audit(self, name: str, patients: Sequence[Patient], classes: Sequence[str]) -> Audit:
        """`refuse_leaks` has already passed, when the study was planned."""
        allowed = self.settings.allow
        exception = f", except for {series(allowed)}, which the study allows" if allowed else ""
        return Audit(safeguard=f"No column of “{name}” was found to give the label away{exception}.")

    def bags(self, table: Table, id_column: str, patients: Collection[str]) -> dict[str, InMemoryRows]:
        """The distinct rows of each patient who has any value."""
        table = rows_of(table, id_column, patients)
        table.require([*self.numeric, *self.categorical])
        try:
            numbers, levels, is_filled = self._encoded(table)
        except MemoryError:
            raise out_of_memory(table.uri) from None
        found = {}
        for patient, rows in rows_by_patient(table, id_column).items():
            filled = [row for row in rows if is_filled[row]]
            if not filled:
                continue
            chosen: slice | list[int] = slice(filled[0], filled[0] + 1)  # which copies nothing
            if len(filled) > 1:
                distinct = {numbers[row].tobytes() + levels[row].tobytes(): row for row in filled}
                chosen = [row for _, row in sorted(distinct.items())]
            found[patient] = InMemoryRows(Bag(numbers[chosen], {"levels": levels[chosen]}))
        return found

    def refuse_leaks(self, table: Table, bags: Mapping[str, InMemoryRows], labels: Mapping[str, str]) -> dict[str, str]:
        """Raises an InputError for columns that give away the label or the patient, and for copied patients.

        Args:
            table: The rows that `bags` were made of.
            bags: By patient.
            labels: Those of the same patients.

        Returns:
            With `identical_rows: same_patient`, a digest that the copies of one patient share.
        """
        if not labels:
            return {}
        classes = list(labels.values())
        profiles = _Profiles(self, [bags[patient].bag for patient in labels])
        check = LeakCheck(classes, len(self.numeric) + len(self.categorical))
        leaks: dict[str, Leak] = {}
        varieties = [np.zeros(0, int)]
        for names, values, is_numeric in profiles.blocks():
            columns = SortedColumns(values)
            leaks |= check.leaks(names, columns, None if is_numeric else [_category_names(table, n) for n in names])
            varieties.append(columns.distinct + ~columns.is_present[:, -1])
        self._refuse(table, leaks)

        digests, are_copies = row_digests(profiles.values, np.concatenate(varieties), classes)
        if are_copies and not self.settings.identical_rows:
            raise InputError(
                f"{table.uri}: {len(labels)} patients have only {len(set(digests))} distinct rows, give or take "
                "a column, as if each had several ids. Give each patient one id, or set the input's `identical_rows` "
                "to same_patient, which keeps them on one side of each split, or to coincidence."
            )
        if self.settings.identical_rows != "same_patient":
            return {}
        return {patient: f"{digest:016x}" for patient, digest in zip(labels, digests.tolist(), strict=True)}

    def _encoded(self, table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's numbers and hashed categories, and whether it has any."""
        problems = Problems()
        levels = np.empty((len(table.lines), len(self.categorical)), np.int64)
        is_filled = np.zeros(len(table.lines), bool)
        with problems.gathered():
            numbers = table.matrix(self.numeric, thousands_points=self.thousands_points)
        for position, column in enumerate(self.categorical):
            if len(problems) > 2 * MOST_COLUMNS_REPORTED:
                break
            with problems.gathered():
                codes, categories = table.coded_categories(column)
                levels[:, position] = np.array([level_of(column, name) for name in categories], np.int64)[codes]
                is_filled |= np.array([name != "" for name in categories], bool)[codes]
        problems.raise_any()
        return numbers, levels, is_filled | ~np.isnan(numbers).all(1)

    def _refuse(self, table: Table, leaks: Mapping[str, Leak]) -> None:
        """Raises an InputError for the leaks that are not allowed."""
        named = set(map(folded, self.settings.allow))
        # Hundreds of genes may truly tell one organ from another, which is too many to name.
        is_wide = len(self.numeric) > MOST_FINDINGS
        covered = _covered(table, self.settings.allow) if is_wide else set()
        refused = [
            column
            for column, leak in leaks.items()
            if folded(column) not in named and not (leak.is_measured and column in covered)
        ]
        refused.sort(key=lambda column: is_wide and leaks[column].is_measured)
        problems = Problems()
        for column in refused[:MOST_COLUMNS_REPORTED]:
            pattern = ", where a pattern such as '*' covers all such measurements"
            problems.append(
                f"{table.uri}: column '{column}' {leaks[column].reason}. Leave it out of `columns`, or list it under "
                "`exclude`. If it is a fair predictor, known before the diagnosis, name it under `allow`"
                f"{pattern if is_wide and leaks[column].is_measured else ''}."
            )
        if others := refused[MOST_COLUMNS_REPORTED:]:
            problems.append(f"{table.uri}: the columns {quoted(others, 30)} are refused too.")
        problems.raise_any()


class _Profiles:
    """One value for each patient and column: the first that any of the patient's rows has."""

    def __init__(self, recipe: TableRecipe, bags: Sequence[Bag]) -> None:
        self._recipe = recipe
        self._missing_levels = np.array([level_of(column, "") for column in recipe.categorical], np.int64)
        self._numbers = [_first_present(bag.features, np.isnan(bag.features)) for bag in bags]
        all_levels = (bag.records["levels"] for bag in bags)
        self._levels = [_first_present(levels, levels == self._missing_levels) for levels in all_levels]

    def blocks(self) -> Iterator[tuple[Sequence[str], np.ndarray, bool]]:
        """Names, values (columns, patients) with NaN where one is missing, and whether those are numbers."""
        for first in range(0, len(self._recipe.numeric), _COLUMNS_AT_ONCE):
            part = slice(first, first + _COLUMNS_AT_ONCE)
            yield self._recipe.numeric[part], np.array([row[part] for row in self._numbers]).T.copy(), True
        for first in range(0, len(self._recipe.categorical), _COLUMNS_AT_ONCE):
            part = slice(first, first + _COLUMNS_AT_ONCE)
            levels = np.array([row[part] for row in self._levels])
            values = np.where(levels == self._missing_levels[part], np.nan, levels)
            yield self._recipe.categorical[part], values.T.copy(), False

    def values(self) -> Iterator[np.ndarray]:
        """The values of each block."""
        return (values for _, values, _ in self.blocks())


def _first_present(rows: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    return rows[0] if len(rows) == 1 else rows[is_missing.argmin(0), np.arange(rows.shape[1])]


def _category_names(table: Table, column: str) -> dict[float, str]:
    return {float(level_of(column, name)): name for name in table.coded_categories(column)[1]}


def rows_of(table: Table, id_column: str, patients: Collection[str], left_out: Collection[str] = ()) -> Table:
    """A table's rows about some patients. Those who are `left_out` are known to be other people."""
    ids, wanted = table.cells(id_column), set(patients)
    others = set(left_out)
    listed = rows_by_patient(table.among([row for row, patient in enumerate(ids) if patient not in others]), id_column)
    _refuse_mismatched_ids(table, listed, wanted)
    return table.among([row for row, patient in enumerate(ids) if patient in wanted])


def _covered(table: Table, patterns: Sequence[str]) -> set[str]:
    return {column for pattern in patterns for column in table.matching(pattern)}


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
    column = table.find(pattern)
    return [column] if column else []


def _refuse_mismatched_ids(table: Table, listed: Collection[str], patients: Collection[str]) -> None:
    """A patient may have no row, but not because a spreadsheet turned `007` into `7`."""

    def loosely(patient: str) -> str:
        return re.sub(r"^0+|\.0+$|\W", "", patient.casefold())

    spare = {loosely(other): other for other in set(listed) - set(patients)}
    near = [f"'{p}' and '{spare[loosely(p)]}'" for p in sorted(patients) if p not in listed and loosely(p) in spare]
    if near:
        raise InputError(
            f"{table.uri}: {len(near)} ids differ from the cohort's only in spelling: {', '.join(near[:10])}. "
            "Ids are text, so write them the same way in both files."
        )
    if not any(patient in listed for patient in patients):
        raise InputError(f"{table.uri}: none of its ids is in the cohort. Write ids the same way in both files.")
