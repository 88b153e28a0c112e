"""An output of the first release is read back with the masking that it was trained with."""

import csv
import json

import pytest

from raypath.commands.explain import explain_cases
from raypath.errors import InputError
from raypath.experiment.saved_study import open_saved_study, read_predictions
from raypath.inputs.recipes import saved_recipe
from raypath.study.loading import load_study
from tests.builders import in_process, read_csv
from tests.stored.archives import unpack


def test_a_saved_recipe_keeps_its_version_and_the_key_of_its_bags(tmp_path):
    saved = json.loads((unpack(tmp_path) / "out/models/tfidf/model.json").read_text())["recipes"]["report"]
    recipe = saved_recipe(saved | {"terms": ["glassy"]})
    assert recipe.masking.version == 1
    assert recipe.cache_key()[0] == "1774e6c3f096ec0de3721b80"  # as commit 902eabf gives it


def test_cases_are_explained_unless_the_mask_terms_have_changed(tmp_path):
    study = unpack(tmp_path) / "study.yaml"
    saved_study = open_saved_study(study, patients=["p001"], backend=in_process())
    assert saved_study.plan.listings["report"].recipe.masking.version == 1
    assert list(explain_cases(study, patients=["p001"], backend=in_process())) == ["p001"]
    for change in ("mask_terms=[granite]", "mask=false"):
        with pytest.raises(InputError, match="the input 'report' had other settings"):
            open_saved_study(study, f"inputs.report.{change}", backend=in_process())


def test_only_the_answers_of_the_first_repeat_are_read(tmp_path):
    study = load_study(unpack(tmp_path) / "study.yaml")
    answers, rows = read_predictions(study), read_csv(tmp_path / "out/predictions.csv")
    with (tmp_path / "out/predictions.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "repeat"])
        writer.writeheader()
        writer.writerows([row | {"repeat": 0} for row in rows] + [row | {"repeat": 1, "fold": 9} for row in rows])
    assert read_predictions(study) == answers
