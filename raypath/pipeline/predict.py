"""Raw files to a saved model's predictions."""

import math
from collections import defaultdict
from typing import Any

from raypath.inputs.gathering import gather
from raypath.inputs.listing import Listing, TableListing, list_files
from raypath.inputs.recipes import saved_recipe
from raypath.inputs.spread import Spread
from raypath.inputs.table import TableRecipe
from raypath.learning.patients import Patient
from raypath.models.bundle import SavedModel
from raypath.study.tables import Table


def predict_table(model: SavedModel, table: Table, output: str, spread: Spread) -> list[dict[str, Any]]:
    """Prepares a cohort's files under `output` as the model's own were, and gives a row per patient.

    A patient with nothing usable has no prediction. `reason` says what became of each file that was not used.
    """
    card = model.card
    ids = table.cells(card.patient)
    listings: dict[str, Listing] = {}
    for name, saved in card.recipes.items():
        recipe = saved_recipe(saved)
        if isinstance(recipe, TableRecipe):
            listings[name] = TableListing(recipe, table.uri, recipe.bags(table, card.patient, set(ids)))
        else:
            listings[name] = list_files(recipe, table, ids)
    ledger, bags = gather(listings, dict.fromkeys(ids), output, spread)
    patients = [Patient(patient, own) for patient, own in bags.items()]
    reasons = defaultdict(list)
    for entry in ledger:
        if entry.status != "done":
            reasons[entry.patient].append(f"{entry.input}: {entry.reason}")
    return [
        {"patient": patient.id, "predicted": card.classes[probabilities.argmax()] if patient.bags else None}
        | {f"p_{name}": p if patient.bags else math.nan for name, p in zip(card.classes, probabilities, strict=True)}
        | {"reason": "; ".join(reasons[patient.id]) or ("" if patient.bags else "no input is listed")}
        for patient, probabilities in zip(patients, model.predict(patients), strict=True)
    ]
