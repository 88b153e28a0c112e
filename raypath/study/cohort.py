"""Reads patients and their labels from the cohort table."""

from collections import defaultdict
from dataclasses import dataclass, field

from raypath.errors import InputError, Problems
from raypath.strict import suggest
from raypath.study.selection import LeftOut, select_rows
from raypath.study.settings import Study
from raypath.tables.cell_text import folded, id_key, quoted
from raypath.tables.table import Table
from raypath.tasks import Classification, Task

MAX_SUBGROUPS = 50


@dataclass(frozen=True)
class Cohort:
    """Patients in the order of their ids, so that the order of rows changes no result.

    Attributes:
        table: The file's rows that take part.
        labels: Each patient's position in `classes`.
        classes: The labels' names, sorted.
        positive: The position of the class that precision, recall and F1 describe, if the study names one.
        sites: Each patient's hospital, if the study names that column.
        assigned: Each patient's cell of the split column, if the study names one.
        subgroups: For each column of `subgroups`, the value of each patient who has one.
        left_out: Who is in the file, but not in the study.
    """

    table: Table
    labels: dict[str, int]
    classes: tuple[str, ...]
    positive: int | None
    sites: dict[str, str]
    assigned: dict[str, str]
    subgroups: dict[str, dict[str, str]] = field(default_factory=dict)
    left_out: LeftOut = field(default_factory=LeftOut)

    @property
    def task(self) -> Task:
        """What is predicted of its patients."""
        return Classification(self.classes, self.positive)


def read_cohort(study: Study, table: Table) -> Cohort:
    """Reads the study's cohort, or raises an InputError with all that is wrong in it."""
    table, left_out = select_rows(study, table)
    rows = rows_by_patient(table, study.patient)
    problems = Problems()
    values: dict[str, dict[str, str]] = defaultdict(dict)
    for role, column in {"label": study.label, "site": study.site, "split": study.split.column}.items():
        if column is not None:
            with problems.gathered():
                values[role] = one_per_patient(table, rows, column)
    subgroups = {}
    for column in study.subgroups:
        if folded(column) != folded(study.site or ""):  # hospitals are scored apart in any case
            with problems.gathered():
                subgroups[column] = _subgroups(table, rows, column)
    problems.raise_any()

    try:
        task = Classification.from_labels(values["label"].values(), f"{table.uri}: column '{study.label}'")
    except InputError as error:  # those who were left out may be why a class is missing
        raise InputError(f"{error} {left_out.describe()}".strip()) from None
    labels = {patient: task.parse_target(cell) for patient, cell in values["label"].items()}
    positive = _positive(study, task.classes)
    return Cohort(table, labels, task.classes, positive, values["site"], values["split"], subgroups, left_out)


def rows_by_patient(table: Table, column: str) -> dict[str, list[int]]:
    """Groups a table's rows by id. Ids are text: `007` is not `7`, and `NA` is a patient."""
    rows = defaultdict(list)
    for row, patient in enumerate(table.cells(column)):
        rows[patient].append(row)
    problems = [f"{table.at(row)}: column '{column}' is empty. Fill it or remove the row." for row in rows.pop("", [])]
    spellings: dict[str, str] = {}
    for patient in rows:
        if (first := spellings.setdefault(id_key(patient), patient)) != patient:
            problems.append(
                f"{table.at(rows[patient][0])}: the ids '{first}' and '{patient}' differ only in letter case, "
                "spaces or a trailing .0. Spell one patient's id the same way everywhere."
            )
    if problems:
        raise InputError(*problems)
    return dict(sorted(rows.items()))


def one_per_patient(table: Table, rows: dict[str, list[int]], column: str, *, required: bool = True) -> dict[str, str]:
    """Each patient's value in a column of categories, on which their rows must agree."""
    cells = table.categories(column)
    values, problems = {}, []
    for patient, patient_rows in rows.items():
        distinct = sorted({cells[row] for row in patient_rows} - {""})
        if len(distinct) == 1:
            values[patient] = distinct[0]
        elif distinct:
            both = " and ".join(quoted([value]) for value in distinct)
            problems.append(
                f"{table.at(patient_rows[0])}: patient '{patient}' has both {both} in column "
                f"'{column}'. All of a patient's rows must agree."
            )
        elif required:
            problems.append(
                f"{table.at(patient_rows[0])}: patient '{patient}' has nothing in column '{column}'. "
                "Fill it or remove the patient."
            )
    if problems:
        raise InputError(*problems)
    return values


def _subgroups(table: Table, rows: dict[str, list[int]], column: str) -> dict[str, str]:
    """Returns each patient's value in a column of `subgroups`, and refuses a column with too many values."""
    values = one_per_patient(table, rows, column, required=False)
    if (count := len(set(values.values()))) > MAX_SUBGROUPS:
        raise InputError(
            f"{table.uri}: column '{column}' has {count:,} distinct values, and a column of `subgroups` may have "
            f"{MAX_SUBGROUPS}. Add a column that puts them in bands, such as age groups, and name that one."
        )
    return values


def _positive(study: Study, classes: tuple[str, ...]) -> int | None:
    """Returns the position of the study's `positive` class, if it names one."""
    if study.positive is None:
        return None
    if len(classes) != 2:
        raise InputError(f"`positive` needs two classes, and {study.cohort} has {len(classes)}. Remove it.")
    folded_classes = [folded(name) for name in classes]
    if folded(study.positive) not in folded_classes:
        raise InputError(
            f"positive: '{study.positive}' is no label in {study.cohort}. {suggest(study.positive, list(classes))}"
        )
    return folded_classes.index(folded(study.positive))
