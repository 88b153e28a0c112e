from dataclasses import replace

import numpy as np
import pytest

from raypath.evaluation.metrics import log_loss
from raypath.models.base import labels_of
from raypath.training.context import Context
from tests.builders import new_model, planted_patients

MEMORISING = {"model": "knn", "inputs": ["slide"], "neighbours": 1}


@pytest.mark.parametrize(
    "entry",
    [
        {"model": "logistic", "c": 1e4},
        {"model": "tfidf", "c": 1000},
        {"model": "ensemble", "members": [MEMORISING, "logistic"]},
    ],
)
def test_a_model_that_trains_on_validation_patients_is_calibrated_on_what_it_said_before(entry):
    train, val = planted_patients(30, signal=8), planted_patients(12, seed=1, signal=8)
    mislabelled = [replace(patient, label=(patient.label + 1) % 3) for patient in val]
    model = new_model(entry)
    model.fit(train, mislabelled, Context())
    held_out, readable = model.held_out(mislabelled, Context()), list(map(model.reads, val))
    assert (held_out.argmax(1) == labels_of(val))[readable].all()
    model.calibrate(mislabelled, held_out)
    assert model.calibrator.temperature > 2


def test_a_learner_with_inner_folds_is_calibrated_on_those_and_not_on_a_few_validation_patients():
    model, val = new_model(MEMORISING), planted_patients(6, seed=1)
    model.fit(planted_patients(30), val, Context())
    model.calibrate([], model.held_out([], Context()))
    without_them = model.predict(val)
    model.calibrate(val, model.held_out(val, Context()))
    assert (model.predict(val) == without_them).all()


def test_calibration_lowers_an_overconfident_networks_loss_on_new_patients():
    train, val, test = (planted_patients(n, seed=seed, signal=0.3) for seed, n in enumerate((30, 60, 150)))
    model = new_model({"model": "abmil", "inputs": ["slide"], "lr": 1e-2, "epochs": 10})
    model.fit(train, [], Context())
    before = model.predict(test)
    model.calibrate(val, model.held_out(val, Context()))
    after = model.predict(test)
    assert log_loss(labels_of(test), after) < 0.8 * log_loss(labels_of(test), before)
    assert (after.argmax(1) == before.argmax(1)).all()
    assert abs(after.max(1).mean() - np.mean(after.argmax(1) == labels_of(test))) < 0.1
