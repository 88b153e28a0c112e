"""No model gains from who has a file."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from raypath.models.base import fit_calibrated
from raypath.models.presence import equalised, label_revealing_inputs
from raypath.tasks import Classification
from raypath.training.context import Context
from raypath.training.patients import Patient, labels_of
from tests.builders import FEATURES, held, new_model

TWO_CLASSES = Classification(("a", "b"))


def noise(count, rng, second_share, lacking):
    """Everybody has a table, and each class lacks the file at its own rate."""
    patients = []
    for label in (rng.random(count) < second_share).astype(int):
        bags = {"table": held(rng.normal(size=(1, 4)))}
        if rng.random() >= lacking[label]:
            bags["file"] = held(rng.normal(size=(3, 64)))
        patients.append(Patient(str(rng.integers(2**60)), bags, label))
    return patients


@pytest.mark.parametrize(("second_share", "lacking"), [(0.5, (0.9, 0.05)), (0.2, (0.7, 0.05))])
@pytest.mark.parametrize(
    "entry",
    [
        "stack",
        "ensemble",
        "logistic",
        {"model": "xgboost", "trees": 10},
        {"model": "mpath_net", "epochs": 3},
        {"model": "logistic", "inputs": ["file"]},
        {"model": "abmil", "inputs": ["file"], "epochs": 15},
    ],
    ids=str,
)
def test_noise_scores_at_chance_however_much_its_absence_tells(entry, second_share, lacking):
    aucs = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        train, val, test = (noise(count, rng, second_share, lacking) for count in (170, 30, 300))
        assert roc_auc_score(labels_of(test), ["file" in patient.bags for patient in test]) > 0.75
        model = new_model(entry, 2, {"table": FEATURES, "file": FEATURES})
        fit_calibrated(model, train, val, Context(seed=seed))
        aucs.append(roc_auc_score(labels_of(test), model.predict(test)[:, 1]))
    assert np.mean(aucs) < 0.6


def test_files_that_are_missing_at_random_tell_nothing():
    rng = np.random.default_rng(0)
    cohorts = [noise(100, rng, 0.5, (0.3, 0.3)) for _ in range(40)]
    assert sum(bool(label_revealing_inputs(patients, ["table", "file"], TWO_CLASSES)) for patients in cohorts) <= 3


@given(st.integers(0, 999), st.floats(0, 0.8), st.floats(0, 0.8))
def test_hiding_evens_the_classes_out_and_takes_nobodys_last_input(seed, first, second):
    patients = noise(100, np.random.default_rng(seed), 0.4, (first, second))
    hidden, labels = equalised(patients, ["file"], ["table", "file"], TWO_CLASSES, seed), labels_of(patients)
    before, after = (np.array(["file" in patient.bags for patient in group]) for group in (patients, hidden))
    assert not (after & ~before).any()
    assert all("table" in patient.bags for patient in hidden)
    least = min(before[labels == label].mean() for label in (0, 1))
    assert [after[labels == label].mean() for label in (0, 1)] == pytest.approx([least, least], abs=0.04)
