"""Predicting a finished study's test patients again, from nothing but its raw files and saved models."""

import csv
import shutil

import numpy as np

import raypath
from tests.builders import read_csv


def assert_folds_reproduce_their_predictions(folder, models, backend=None):
    """Takes the study's folder apart: its models and raw files go to `moved` beside it, and the rest is deleted."""
    moved, expected = folder.with_name("moved"), read_csv(folder / "out/predictions.csv")
    shutil.move(folder / "out/models", moved)
    shutil.copytree(folder, moved / "raw", ignore=shutil.ignore_patterns("out", "encoder", "study.yaml"))
    shutil.rmtree(folder)
    cohort, worst = read_csv(moved / "raw/cohort.csv"), 0
    for model, fold in dict.fromkeys((row["model"], row["fold"]) for row in expected if row["model"] in models):
        tested = {row["patient"]: row for row in expected if (row["model"], row["fold"]) == (model, fold)}
        card = raypath.load_model(saved := moved / model / f"fold-{fold}").card
        id_column = card.patient
        with (table := moved / f"raw/fold-{fold}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(cohort[0]))
            writer.writeheader()
            writer.writerows(row for row in cohort if row[id_column] in tested)
        out = moved / f"out-{model}-{fold}"
        raypath.predict(saved, table, out, f"bag_store={moved}/bags", "case_pages=1", backend=backend)
        found = read_csv(out / "predictions.csv")
        assert sorted(row["patient"] for row in found) == sorted(tested)
        assert {row["trained_on"] for row in found} == {"False"}
        # Where a study gives the class shares to a patient with none of the model's inputs, `predict` gives a reason.
        blind = [row["patient"] for row in found if not row["predicted"]]
        assert blind == [row[id_column] for row in cohort if row[id_column] in tested and _has_no_file(row, card)]
        found = [row for row in found if row["predicted"]]
        gaps = [float(row[c]) - float(tested[row["patient"]][c]) for row in found for c in row if c.startswith("p_")]
        worst = max(worst, np.abs(gaps).max())
        flagged = sum(bool(row["flags"]) for row in found)
        print(f"{model}, fold {fold}: off by {np.abs(gaps).max():.1e}; {flagged} of {len(found)} flagged")
    assert set(models) <= {row["model"] for row in expected}
    assert worst < 1e-3


def _has_no_file(row, card):
    return all(row.get(recipe["settings"].get("column")) == "" for recipe in card.recipes.values())
