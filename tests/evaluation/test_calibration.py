import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from raypath.evaluation.calibration import fit_offsets, fit_temperature, tempered


@pytest.mark.parametrize("planted", [0.4, 1, 3])
def test_a_planted_temperature_is_found(planted):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    said = softmax(planted * logits, axis=1)
    temperature = fit_temperature(labels, said)
    assert temperature == pytest.approx(planted, rel=0.05)
    np.testing.assert_allclose(tempered(said, temperature), softmax(logits, axis=1), atol=0.02)


def test_a_few_right_answers_do_not_make_a_model_certain():
    said = np.array([[0.7, 0.3], [0.3, 0.7]] * 2)
    assert 0.7 < tempered(said, fit_temperature(np.array([0, 1, 0, 1]), said)).max() < 0.9


def test_a_certain_model_that_was_wrong_becomes_unsure():
    said = np.eye(2)[[0, 1, 0, 1, 0, 0]]
    assert tempered(said, fit_temperature(np.array([0, 1, 0, 1, 0, 1]), said)).max() < 0.95


@given(st.integers(0, 2**31), st.floats(0.02, 50))
def test_no_temperature_changes_a_call(seed, temperature):
    said = np.random.default_rng(seed).dirichlet(np.ones(4), 20)
    assert (tempered(said, temperature).argmax(1) == said.argmax(1)).all()
    np.testing.assert_allclose(tempered(said, temperature).sum(1), 1)


def test_a_planted_lean_to_one_class_is_taken_out_and_an_absent_class_is_left_alone():
    rng = np.random.default_rng(0)
    labels = (rng.random(5000) < 0.1).astype(int)
    log_odds = rng.normal(2 * labels - 1, np.sqrt(2))  # right for even classes
    said = softmax(np.column_stack([0 * log_odds, log_odds - 1.5, 0 * log_odds]), axis=1)
    assert fit_offsets(labels, said, np.ones(3)) == pytest.approx([-0.75, 0.75, 0], abs=0.05)
