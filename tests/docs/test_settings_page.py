"""The settings reference has every key that a study or a prediction takes, with its true default."""

from typing import get_args

import pytest
import yaml
from pydantic import TypeAdapter

from raypath.encoders.presets import IMAGE_ENCODERS, TEXT_ENCODERS
from raypath.registry import AGGREGATORS
from raypath.strict import Strict
from raypath.study.input_choice import InputChoice, built_in_inputs
from raypath.study.model_choice import ModelChoice
from raypath.study.model_settings import ModelSettings, NetworkSettings, model_names, settings_class
from raypath.study.prediction_settings import PredictionSettings
from raypath.study.settings import Study
from tests.docs.manual import ROOT, in_code, sections, table_rows

SECTIONS = sections(ROOT / "docs/settings.md")
# Each class of models' settings, with one of its names.
MODEL_CLASSES = {settings_class(name): name for name in model_names()}
# The sections that have a class's keys. Other inputs and models have theirs under their own name.
PLACES = {
    "Study": ["study"],
    "Split": ["split"],
    "Compute": ["compute"],
    "Tune": ["tune"],
    "Range": ["ranges"],
    "PredictionSettings": ["predict"],
    "InputLocation": ["inputs-of-a-new-cohort"],
    "NetworkSettings": ["bag-networks"],
    "CellSettings": ["cell-networks"],
}
TRAINING_COLUMNS = {
    "NetworkSettings": "`mpath_net`",
    "FinetunedSettings": "`finetuned`",
    "CellSettings": "Cell networks",
}


def classes_in(annotation, found):
    if not (isinstance(annotation, type) and issubclass(annotation, Strict)):
        for part in get_args(annotation):
            classes_in(part, found)
    elif annotation is ModelChoice:
        found += [settings for settings in MODEL_CLASSES if settings not in found]
    elif annotation is InputChoice:
        found += [settings for settings in built_in_inputs().values() if settings not in found]
    elif annotation not in found:
        found.append(annotation)
        for field in annotation.model_fields.values():
            classes_in(field.annotation, found)
    return found


def defaults_under(anchor, column="Default", model=None):
    rows = [row for row in table_rows(SECTIONS.get(anchor, "")) if "Key" in row and row[column] != "–"]
    model_rows = [row for row in rows if "Model" not in row or model in in_code(row["Model"])]
    return {key: row[column] for row in model_rows for key in in_code(row["Key"])}


def documented(settings):
    fields, name = settings.model_fields, settings.__name__
    word = get_args(fields["kind"].annotation)[0] if "kind" in fields else MODEL_CLASSES.get(settings)
    defaults = {}
    if "kind" in fields:
        defaults = {"kind": "required"} | (defaults_under("encoded-inputs") if "encoder" in fields else {})
    elif word:
        defaults = defaults_under("models") | defaults_under("classical-learners", model=word)
    if name in TRAINING_COLUMNS:
        defaults |= defaults_under("training", TRAINING_COLUMNS[name])
    for anchor in PLACES.get(name, [word]):
        defaults |= defaults_under(anchor)
    return defaults


def value_of(cell, field):
    return TypeAdapter(field.annotation).validate_python(yaml.load(cell.strip("`"), yaml.BaseLoader))


@pytest.mark.parametrize("settings", classes_in(Study | PredictionSettings, []), ids=lambda cls: cls.__name__)
def test_every_key_is_there_with_its_default(settings):
    defaults = documented(settings)
    assert defaults.keys() == settings.model_fields.keys()
    for key, field in settings.model_fields.items():
        if field.is_required():
            assert defaults[key] == "required", key
        elif field.default in (None, "", (), {}) or isinstance(field.default, Strict):
            assert defaults[key] == "", key
        else:
            assert value_of(defaults[key], field) == field.default, key


def test_every_model_and_input_kind_is_listed():
    def listed(anchor, key):
        return {name for row in table_rows(SECTIONS[anchor]) for name in in_code(row.get(f"`{key}`", ""))}

    inputs = classes_in(Study.model_fields["inputs"].annotation, [])
    assert listed("inputs", "kind") == {get_args(settings.model_fields["kind"].annotation)[0] for settings in inputs}
    assert listed("models", "model") == set(model_names())


@pytest.mark.parametrize("name", [name for name in model_names() if name in AGGREGATORS])
def test_an_aggregator_trains_as_listed(name):
    (row,) = (row for row in table_rows(SECTIONS["training"]) if name in in_code(row.get("Model", "")))
    study = Study(name="a", cohort="a", patient="a", label="a", inputs={"a": {"kind": "features", "column": "a"}})
    model = TypeAdapter(ModelSettings).validate_python(name).completed(study.inputs)
    for key in ("optimizer", "lr", "weight_decay", "betas", "schedule"):
        field, cell = NetworkSettings.model_fields[key], row[f"`{key}`"]
        assert getattr(model, key) == (value_of(cell, field) if cell else field.default), key


def test_every_encoder_preset_is_listed_with_its_source():
    rows = [row for row in table_rows((ROOT / "docs/encoders.md").read_text()) if "Preset" in row]
    listed = {row["Preset"].strip("`"): "".join(in_code(row["Hugging Face id"])) for row in rows}
    assert listed == {name: preset.source for name, preset in (IMAGE_ENCODERS | TEXT_ENCODERS).items()}
