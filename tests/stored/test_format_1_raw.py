"""A study of raw files that the first release stored still opens, and its models prepare files as they did."""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import raypath
from tests.builders import in_process, read_csv
from tests.stored.archives import released_bag_key, unpack
from tests.stored.raw_files import TRAINED, write_raw_files

MODELS = ["network", "classical", "ensemble", "network-tuned", "on_cells", "on_scans"]
MODEL_OF_INPUT = {
    "slide": "classical",
    "slide.1": "network-tuned",  # the smaller tiles that won one fold of the sweep
    "image": "classical",
    "report": "classical",
    "cells": "on_cells",
    "scans": "on_scans",
}
PINK_TILES = [[0, 0], [0, 256], [256, 0], [256, 256]]
# Features are stored as float16, and another processor may round a few the other way.
TOLERANCE = 1e-3


class StoredStudy:
    """The study, its raw files and its output, as if the first release had just run in `folder`."""

    def __init__(self, folder):
        self.folder, self.file, self.out = folder, folder / "study.yaml", folder / "out"
        unpack(folder, "format-1-raw.tar.xz")
        write_raw_files(folder)
        self.expected = json.loads((folder / "expected.json").read_text())
        for bag in self.expected["bags"]:
            key = released_bag_key(bag["kind"], map(Path, bag["sources"]), bag["shaping"])
            bag["folder"] = (self.out / "bags" / bag["key"]).rename(self.out / "bags" / key)

    def bags(self, input_name):
        return {bag["patient"]: bag for bag in self.expected["bags"] if bag["input"] == input_name}

    def bag_folders(self):
        return {manifest.parent for manifest in self.out.glob("bags/*/manifest.json")}

    def probabilities(self, model):
        return pytest.approx(self.expected["probabilities"][model], abs=TOLERANCE, nan_ok=True)


def stored_arrays(bag):
    """A stored bag's features and records, read without raypath."""
    (part,) = bag["folder"].glob("part-*.safetensors")
    return {name: array for name, array in load_file(part).items() if not name.startswith("count/")}


def assert_same_values(now, before):
    if before.dtype.kind == "f":
        np.testing.assert_allclose(now, before, rtol=2 * TOLERANCE, atol=TOLERANCE)
    else:
        np.testing.assert_array_equal(now, before)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return StoredStudy(tmp_path_factory.mktemp("stored"))


@pytest.fixture
def untouched(tmp_path):
    """A copy for a test that may add bags to the output."""
    return StoredStudy(tmp_path / "study")


@pytest.fixture(scope="module")
def predict_new(stored, tmp_path_factory):
    """Gives a model's predictions for the new patients. No stored bag is within its reach."""
    folder, done = tmp_path_factory.mktemp("predicted"), {}

    def predict(model):
        if model not in done:
            arguments = stored.out / "models" / model, stored.folder / "new.csv", folder / model
            done[model] = raypath.predict(*arguments, f"bag_store={folder}/store", backend=in_process())
        return done[model]

    return predict


@pytest.fixture
def registry(stored, monkeypatch):
    """Makes the stored MLflow database the one in use."""
    import mlflow

    database = stored.out / "mlflow.db"
    if not database.exists():
        with closing(sqlite3.connect(database)) as connection:
            connection.executescript((stored.folder / "mlflow.sql").read_text())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    monkeypatch.setattr(sys, "path", sys.path.copy())  # loading a model adds to it
    monkeypatch.chdir(stored.folder)
    return mlflow


@pytest.mark.parametrize("model", MODELS)
def test_a_saved_model_predicts_from_raw_files_as_it_did(stored, predict_new, model):
    answers = predict_new(model).answers
    assert [answer.row("ab")["p_b"] for answer in answers] == stored.probabilities(model)
    of_cells = [cell[1] for answer in answers for cells in answer.finding.cells.values() for cell in cells]
    assert of_cells == pytest.approx(stored.expected["cell_probabilities"][model], abs=TOLERANCE)


@pytest.mark.parametrize("input_name", MODEL_OF_INPUT)
def test_a_saved_model_makes_the_bags_that_it_did(stored, predict_new, input_name):
    made = [entry for entry in predict_new(MODEL_OF_INPUT[input_name]).ledger if entry.input == input_name]
    assert made
    for entry in made:
        described, bag = stored.bags(input_name)[entry.patient], entry.bag.read()
        if input_name == "report":
            assert entry.bag.read_text() == (described["folder"] / "text.txt").read_text()
        arrays = {"features": bag.features, **bag.records}
        for name, before in stored_arrays(described).items():
            assert_same_values(arrays[name], before)


@pytest.mark.parametrize("address", ["network/1", "classical/1", "ensemble/1", "network-tuned@best", "on_cells/1"])
def test_a_registered_model_predicts_from_raw_files_as_it_did(stored, registry, address):
    answers = registry.pyfunc.load_model(f"models:/test-{address}").predict(pd.read_csv("new.csv", dtype=str))
    assert answers["p_b"].tolist() == stored.probabilities(address.removesuffix("/1").removesuffix("@best"))


def test_predict_takes_the_address_of_a_registered_model(stored, registry, tmp_path):
    predicted = raypath.predict("models:/test-network-tuned@best", "new.csv", tmp_path, backend=in_process())
    assert [answer.row("ab")["p_b"] for answer in predicted.answers] == stored.probabilities("network-tuned")


@pytest.mark.parametrize("input_name", MODEL_OF_INPUT)
def test_a_saved_model_reuses_the_stored_bags_whole(untouched, tmp_path, input_name):
    arguments = untouched.out / "models" / MODEL_OF_INPUT[input_name], untouched.folder / "new.csv", tmp_path / "new"
    predicted = raypath.predict(*arguments, f"bag_store={untouched.out}", "case_pages=0", backend=in_process())
    entries = [entry for entry in predicted.ledger if entry.input == input_name]
    assert {entry.reused for entry in entries} == {True}
    for entry in entries:
        described, bag = untouched.bags(input_name)[entry.patient], entry.bag.read()
        assert list(bag.features.shape) == described["shape"]
        assert bag.features.sum(dtype=float) == pytest.approx(described["sum"])
        assert set(bag.records) >= set(described["records"])


def test_cases_are_explained_with_the_original_study_file(untouched):
    patients = ["p001", "p002"]  # one of each fold and of each kind of report
    pages = raypath.explain_cases(untouched.file, patients=patients, backend=in_process())
    assert list(pages) == patients
    for page in pages.values():
        html = Path(page).read_text()
        assert [model for model in MODELS if model not in html] == []
        assert "nodule" in html
        assert "could not be explained" not in html
        assert "No tiles can be shown" not in html


def test_explaining_cases_makes_no_bag_again(untouched):
    before = untouched.bag_folders()
    raypath.explain_cases(untouched.file, patients=["p001"], backend=in_process())
    made_again = [json.loads((bag / "manifest.json").read_text())["source"] for bag in untouched.bag_folders() - before]
    assert made_again == []


def export(study, tmp_path, **options):
    exported = raypath.export(study.file, out=str(tmp_path / "exported"), backend=in_process(), **options)
    assert exported.failures == 0
    return read_csv(tmp_path / "exported" / f"raypath-{options['format']}.csv")


def test_attention_is_exported_on_the_tiles_that_the_model_was_tested_on(untouched, tmp_path):
    rows = [row for row in export(untouched, tmp_path, format="qupath", model="network") if row["input"] == "slide"]
    assert len(rows) == len(TRAINED)
    for row in rows:
        shapes = json.loads((tmp_path / "exported" / row["file"]).read_text())["features"]
        tiles = [shape for shape in shapes if shape["properties"]["objectType"] == "tile"]
        assert sorted(tile["geometry"]["coordinates"][0][0] for tile in tiles) == PINK_TILES
        assert sum(tile["properties"]["measurements"]["attention"] for tile in tiles) == pytest.approx(1, abs=1e-4)


def test_exported_features_include_those_of_every_stored_tile(untouched, tmp_path):
    """No model is named, so today's defaults may add tiles and scenes."""
    rows = [row for row in export(untouched, tmp_path, format="trident") if row["scene"] == "0"]
    assert len(rows) == len(TRAINED)
    by_source = {bag["sources"][0]: bag for bag in untouched.bags("slide").values()}
    for row in rows:
        with h5py.File(tmp_path / "exported" / row["file"]) as file:
            exported = dict(zip(map(tuple, file["coords"]), file["features"], strict=True))
        before = stored_arrays(by_source[row["source"]])
        assert_same_values([exported[x, y] for x, y, _, _ in before["box"]], before["features"])
