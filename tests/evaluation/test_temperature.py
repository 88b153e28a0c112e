import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from raypath.evaluation.temperature import fit_temperature, tempered


@pytest.mark.parametrize("planted", [0.4, 1, 3])
def test_a_planted_temperature_is_found(planted):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    said = softmax(planted * logits, axis=1)
    found = fit_temperature(labels, said)
    assert found == pytest.approx(planted, rel=0.05)
    np.testing.assert_allclose(tempered(said, found), softmax(logits, axis=1), atol=0.02)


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
