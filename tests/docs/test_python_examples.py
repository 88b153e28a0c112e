"""Every Python example in the manual runs, on tiny files and without Ray."""

import sys
from functools import partial

import cv2
import mlflow
import numpy as np
import pytest
import tifffile
from PIL import Image

import raypath
from raypath.inputs.spread import InProcess
from raypath.learning.context import Context
from raypath.models.aggregators.catalogue import AGGREGATORS
from raypath.models.base import ModelSetup
from raypath.study.settings import Study
from raypath.tasks import Classification
from tests import builders
from tests.docs.manual import PAGES, examples

EXAMPLES = {page.stem: codes for page in PAGES if (codes := examples(page, "python"))}


def run(page, number=0):
    exec(EXAMPLES[page][number], names := {"__name__": page})
    return names


@pytest.fixture(autouse=True)
def _in_this_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # MLflow puts a model's copy of the code on it
    here = {"spread": InProcess()}
    for name, options in {"prepare": here, "predict": here, "train": here | {"run_fits": builders.fit_here}}.items():
        monkeypatch.setattr(raypath, name, partial(getattr(raypath, name), **options))


def test_no_example_is_left_out_here():
    counts = {page: len(codes) for page, codes in EXAMPLES.items()}
    assert counts == {"architecture": 2, "cytology": 2, "files": 1, "predicting": 1, "results": 1}


def test_a_study_is_trained_and_its_model_predicts_in_three_ways(tmp_path, capsys):
    rows, model = builders.feature_rows(tmp_path, 12), {"model": "mpath_net", "epochs": 2}
    settings = {"name": "kidney", "models": [model], "controls": False, "case_pages": 0}
    builders.write_study(tmp_path, rows, {"slide": builders.FEATURES}, **settings)
    (tmp_path / "new.csv").write_text("id,file\nnew,0.npy\n")
    trained = run("results")["trained"]
    assert str(trained.results["mpath_net"].score("auc")) in capsys.readouterr().out
    try:
        names = run("predicting")
    finally:
        mlflow.set_tracking_uri(None)
    assert names["probabilities"].shape == (12, 2)
    (answer,) = names["answers"]
    assert names["predictions"]["p_a"][0] == pytest.approx(float(answer.row(("a", "b"))["p_a"]), abs=1e-5)


def test_a_scan_is_read():
    planes = np.arange(3, dtype=np.uint8)[:, None, None] * np.ones((512, 768), np.uint8)
    tifffile.imwrite("a.ome.tif", planes, photometric="minisblack", metadata={"axes": "ZYX"})
    names = run("files")
    assert (names["pixels"].shape, names["picture"].shape) == ((64, 128, 1), (8, 12, 1))
    assert (names["pixels"] == 2).all()


def test_two_images_are_aligned():
    noise = cv2.GaussianBlur(np.random.default_rng(0).standard_normal((160, 160)), (0, 0), 2)
    fixed = cv2.normalize(noise, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    cv2.imwrite("he.png", fixed)
    cv2.imwrite("shg.png", np.rot90(255 - fixed))
    assert np.abs(255 - run("cytology", 0)["on_fixed"][..., 0].astype(int) - fixed)[2:-2, 2:-2].mean() < 3


def test_a_stored_cell_is_read(tmp_path):
    builders.write_study(tmp_path, builders.cell_rows(tmp_path, 8), {"cells": builders.PAIRED_CELLS})
    drawn = np.dstack([Image.open(f"{modality}/0/0.png") for modality in ("bf", "fl")])
    assert np.array_equal(run("cytology", 1)["first"], drawn)


def test_the_new_aggregator_learns(monkeypatch):
    monkeypatch.setitem(AGGREGATORS, "abmil", run("architecture", 0)["LinearMil"])  # a name that the settings know
    model = builders.new_model({"model": "abmil", "inputs": ["slide"], "epochs": 6, "lr": 0.05, "batch_size": 6})
    model.fit(builders.planted_patients(36), [], Context())
    assert any("score.weight" in key for key in model.state())
    assert builders.accuracy(model, builders.planted_patients(30, seed=1)) > 0.9


def test_the_new_model_learns_and_is_restored():
    names, patients = run("architecture", 1), builders.planted_patients(30, seed=1)
    inputs = Study(name="test", cohort="c.csv", patient="id", label="label", inputs=builders.INPUTS).inputs
    settings = names["CentroidSettings"](model="centroid").completed(inputs)
    setup = ModelSetup(Classification(("a", "b", "c")), inputs)
    model, restored = (names["Centroid"](settings, setup) for _ in range(2))
    model.fit(builders.planted_patients(36), [], Context())
    restored.restore(model.state())
    assert builders.accuracy(model, patients) > 0.9
    assert np.array_equal(restored.predict(patients), model.predict(patients))
