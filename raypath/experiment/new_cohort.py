"""What a table lists for a saved model: its patients, their files and any labels."""

from dataclasses import dataclass

from raypath.errors import InputError, Problems
from raypath.inputs.listing import Listing
from raypath.inputs.saved_input import SavedInput
from raypath.models.saving.saved_model import Card
from raypath.strict import suggest
from raypath.study.cohort import one_per_patient, rows_by_patient
from raypath.study.prediction_settings import PredictionSettings, Whereabouts
from raypath.tables.patient_tables import read_joined
from raypath.tables.table import Table, folded


@dataclass(frozen=True)
class NewCohort:
    """Patients in the table's order with their labels, -1 where unknown, the inputs that it has, and their tables."""

    labels: dict[str, int]
    listings: dict[str, Listing]
    tables: list[Table]
    notes: list[str]


def read_new_cohort(card: Card, table: Table, settings: PredictionSettings) -> NewCohort:
    """Raises an InputError with all that is wrong in the table. An input of which it has no column is only noted."""
    id_column, problems = settings.patient or card.patient, Problems()
    rows = rows_by_patient(table, id_column)
    if not rows:
        raise InputError(f"{table.uri}: it lists no patient. Add a row for each under its header.")
    names = list(dict.fromkeys(map(card.given_name, card.recipes)))
    problems += [
        f"The model has no input '{name}'. {suggest(name, names)}" for name in settings.inputs if name not in names
    ]
    labels: dict[str, int] = {}
    with problems.gathered():
        labels = _labels(card, table, rows, settings.label)
    listings: dict[str, Listing] = {}
    tables: list[Table] = []
    notes: list[str] = []
    for name in card.recipes:
        with problems.gathered():
            where = settings.inputs.get(card.given_name(name), Whereabouts())
            tables.append(read_joined(where.file, id_column, set(rows), where.patient) if where.file else table)
            saved = SavedInput(card.given_name(name), card.recipes[name], card.layouts.get(name, ""))
            if listing := saved.listing(where, tables[-1], id_column, table.cells(id_column), notes):
                listings[name] = listing
    problems.raise_any()
    if not listings:
        raise InputError(*dict.fromkeys(notes))
    patients = {patient: labels.get(patient, -1) for patient in table.cells(id_column)}
    return NewCohort(patients, listings, tables, list(dict.fromkeys(notes)))


def _labels(card: Card, table: Table, rows: dict[str, list[int]], column: str | None) -> dict[str, int]:
    if column == "none" or not (column or table.find(card.label)):
        return {}
    column = column or card.label
    named = one_per_patient(table, rows, column, required=False)
    known = {folded(name).removesuffix("."): label for label, name in enumerate(card.classes)}
    labels = {patient: known.get(folded(name).removesuffix("."), -1) for patient, name in named.items()}
    strangers = {named[patient]: rows[patient][0] for patient in reversed(labels) if labels[patient] < 0}
    if strangers:
        raise InputError(
            *(
                f"{table.at(row)}: '{name}' in column '{column}' is none of the model's classes. "
                f"{suggest(name, list(card.classes))} Or empty such cells, or give label=none."
                for name, row in strangers.items()
            )
        )
    return labels
