"""What a table lists for a saved model: its patients, their files and any labels."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from raypath.errors import InputError, Problems
from raypath.inputs.listing import Listing, TableListing, list_files
from raypath.inputs.recipes import saved_recipe
from raypath.inputs.table.recipe import TableRecipe
from raypath.models.saving.saved_model import Card
from raypath.reports.reading.files import may_need_ocr
from raypath.strict import suggest
from raypath.study.cohort import one_per_patient, rows_by_patient
from raypath.study.prediction_settings import PredictionSettings, Whereabouts
from raypath.tables.patient_tables import read_joined
from raypath.tables.table import Table, folded

_NEVER_INHERITED = ("file", "patches", "staging")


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
            if listing := _listing(card, name, where, tables[-1], id_column, table.cells(id_column), notes):
                listings[name] = listing
    problems.raise_any()
    if not listings:
        raise InputError(*dict.fromkeys(notes))
    patients = {patient: labels.get(patient, -1) for patient in table.cells(id_column)}
    return NewCohort(patients, listings, tables, list(dict.fromkeys(notes)))


def _listing(
    card: Card, name: str, where: Whereabouts, table: Table, id_column: str, ids: list[str], notes: list[str]
) -> Listing | None:
    saved, moved, key = card.recipes[name], where.model_dump(exclude_none=True), f"inputs.{card.given_name(name)}"
    if strangers := [own for own in moved if own not in saved["settings"]]:
        raise InputError(f"{key}.{strangers[0]}: a {saved['settings']['kind']} input has no such key. Remove it.")
    # The study's own tables and folders are never read: their ids and names may be other people's.
    own = saved["settings"] | {role: None for role in _NEVER_INHERITED if role in saved["settings"]} | moved
    if "ocr" in own:
        own["ocr"] = where.ocr or "local"
    for role in ("mpp_column", "mask_column"):
        if own.get(role) and role not in moved and not table.find(own[role]):
            notes.append(f"{table.uri} has no column '{own[role]}', which the study had as {key}.{role}.")
            own[role] = None
    recipe = saved_recipe(saved | {"settings": own})
    if isinstance(recipe, TableRecipe):
        columns, remedy = [*recipe.numeric, *recipe.categorical], f"If another table has them, give {key}.file=FILE."
    else:
        roles = _roles(own)
        columns, remedy = [own[role] for role in roles], f"If it has another name, give {key}.{roles[0]}=NAME."
    if moved.keys() <= {"ocr", "staging"} and not any(map(table.find, columns)):
        notes.append(f"{table.uri} has no column {_some(columns)}, so nobody has '{card.given_name(name)}'. {remedy}")
        return None
    if isinstance(recipe, TableRecipe):
        return TableListing(recipe, table.uri, recipe.bags(table, id_column, set(ids)))
    listing = list_files(recipe, table, ids, card.layouts.get(name, ""))
    if own.get("ocr") != saved["settings"].get("ocr") and any(may_need_ocr(source.uri) for source in listing.sources):
        if not where.ocr:
            raise InputError(
                f"The model's training reports were read by Amazon Textract. To send yours to AWS too, at your cost, "
                f"give {key}.ocr=textract, and for local files {key}.staging=s3://BUCKET/PREFIX. To keep them here, "
                f"give {key}.ocr=local, or name their saved Textract replies."
            )
        notes.append(
            f"{key}.ocr is {where.ocr} and was {saved['settings']['ocr']} in training. The engines read and drop "
            "different text, which may change the answers."
        )
    return listing


def _roles(settings: dict[str, Any]) -> list[str]:
    return [role for role in ("column", "brightfield", "fluorescence") if settings.get(role)]


def _some(names: Collection[str]) -> str:
    return " or ".join(f"'{name}'" for name in list(names)[:5]) + " or …" * (len(names) > 5)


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
