import numpy as np
import pytest
from scipy.special import ndtri

from raypath.models.saving.drift import DriftReference
from raypath.models.scaling import Scaler
from raypath.storage.bags import Bag, InMemoryRows
from raypath.study.input_settings import TableInput
from raypath.training.patients import Patient


def bag_of(rows):
    return Bag(np.array(rows, float), {"levels": np.zeros((len(rows), 0), np.int64)})


def scaler_of(rows, scaling="quantile"):
    return Scaler.fit([bag_of([row]) for row in rows], TableInput(kind="table", columns="*", scaling=scaling))


@pytest.mark.parametrize("patients", [7, 65, 600])
def test_numbers_are_ranked_by_interpolating_between_knots(patients):
    rng = np.random.default_rng(0)
    rows, new = rng.lognormal(size=(patients, 300)), rng.lognormal(size=(50, 300))
    rows[0, ::2] = np.nan
    scaler = scaler_of(rows)
    knots = scaler.fitted["knots"]
    places = np.column_stack([np.interp(new[:, n], knots[:, n], np.arange(len(knots))) for n in range(300)])
    scores = scaler(bag_of(new)).features * scaler.fitted["spread"] + scaler.fitted["centre"]
    np.testing.assert_allclose(scores, ndtri((places + 0.5) / len(knots)), atol=1e-5)
    np.testing.assert_allclose(scaler.fitted["median"], np.nanmedian(rows, 0))


def test_tiny_p_values_keep_their_order():
    rows = 10.0 ** -np.arange(60, 160)[:, None]
    scores = scaler_of(rows)(bag_of(rows[::10])).features[:, 0]
    assert (np.diff(scores) < 0).all()
    assert np.isfinite(scaler_of(rows, "standard")(bag_of(rows)).features).all()


def test_a_wide_row_gets_one_flag_and_only_if_much_of_it_is_unusual():
    rows = np.random.default_rng(0).lognormal(size=(61, 2000))
    patients = [Patient(str(n), {"t": [InMemoryRows(bag_of([row]))]}, 0) for n, row in enumerate(rows)]
    recipes = {"t": {"numeric": [f"G{n}" for n in range(2000)], "categorical": []}}
    drift_reference = DriftReference.of(recipes, patients[:60])
    assert not drift_reference.flags(recipes, patients[60], {"t": bag_of(rows[60:])})
    (flag,) = drift_reference.flags(recipes, patients[60], {"t": bag_of(100 * rows[60:])}).values()
    assert "of 2,000 columns" in flag
    assert len(flag) < 200
