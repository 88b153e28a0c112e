"""The settings reference has every key that a study or a prediction takes, with its true default."""

from typing import get_args

import pytest
import yaml
from pydantic import TypeAdapter

from raypath.encoders.presets import IMAGE_ENCODERS, TEXT_ENCODERS
from raypath.strict import Strict
from raypath.study.model_settings import Aggregator, ModelSettings, NetworkSettings
from raypath.study.prediction_settings import PredictionSettings
from raypath.study.settings import Study
from tests.docs.manual import ROOT, in_code, sections, table_rows

SECTIONS = sections(ROOT / "docs/settings.md")
# The sections that have a class's keys. Other inputs and models have theirs under their own name.
PLACES = {
    "Study": ["study"],
    "Split": ["split"],
    "Compute": ["compute"],
    "Tune": ["tune"],
    "Range": ["ranges"],
    "PredictionSettings": ["predict"],
    "Whereabouts": ["inputs-of-a-new-cohort"],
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
    elif annotation not in found:
        found.append(annotation)
        for field in annotation.model_fields.values():
            classes_in(field.annotation, found)
    return found


def defaults_under(anchor, column="Default", model=None):
    rows = [row for row in table_rows(SECTIONS.get(anchor, "")) if "Key" in row and row[column] != "–"]
    own = [row for row in rows if "Model" not in row or model in in_code(row["Model"])]
    return {key: row[column] for row in own for key in in_code(row["Key"])}


def documented(settings):
    fields, name = settings.model_fields, settings.__name__
    tag = fields.get("kind") or fields.get("model")
    word = get_args(tag.annotation)[0] if tag and name != "Tune" else None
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


@pytest.mark.parametrize("settings", classes_in(Study | PredictionSettings, []), ids=lambda own: own.__name__)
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
    for anchor, key in ("models", "model"), ("inputs", "kind"):
        listed = {name for row in table_rows(SECTIONS[anchor]) for name in in_code(row.get(f"`{key}`", ""))}
        classes = classes_in(Study.model_fields[anchor].annotation, [])
        assert listed == {name for own in classes for name in get_args(own.model_fields[key].annotation)}


@pytest.mark.parametrize("name", get_args(Aggregator))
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
    assert listed == {name: own.source for name, own in (IMAGE_ENCODERS | TEXT_ENCODERS).items()}
