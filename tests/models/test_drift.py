import numpy as np
import pytest

from raypath.models.saving.drift import DriftReference
from raypath.storage import bags
from raypath.storage.bags import Bag
from raypath.training.patients import Patient
from tests.builders import held

RECIPES = {"x": {}}


def flags(drift_reference, patient, recipes=RECIPES):
    return drift_reference.flags(recipes, patient, {"x": patient.read("x")})


def drawn(rng, count, shift=0.0):
    """Features as a network gives them: never negative, correlated, and some nearly always zero."""
    mixing = np.random.default_rng(1).normal(size=(6, 128))
    features = rng.normal(size=(count, 6)) @ mixing + rng.normal(size=(count, 128)) + np.linspace(-9, 3, 128) + shift
    return [Patient(str(n), {"x": held(row[None].clip(0))}) for n, row in enumerate(features)]


@pytest.mark.parametrize("count", [40, 400])
def test_ordinary_patients_are_rarely_flagged_and_shifted_ones_are(count):
    rng = np.random.default_rng(0)
    drift_reference = DriftReference.of(RECIPES, drawn(rng, count))
    assert np.mean([bool(flags(drift_reference, patient)) for patient in drawn(rng, 500)]) < 0.03
    assert np.mean([bool(flags(drift_reference, patient)) for patient in drawn(rng, 100, shift=6)]) > 0.95


def test_among_many_independent_features_a_small_shift_stands_out():
    rng = np.random.default_rng(0)

    def wide(count, shift=0.0):
        return [Patient(str(n), {"x": held(rng.normal(shift, size=(1, 384)))}) for n in range(count)]

    drift_reference = DriftReference.of(RECIPES, wide(50))
    assert np.mean([bool(flags(drift_reference, patient)) for patient in wide(500)]) < 0.01
    assert np.mean([bool(flags(drift_reference, patient)) for patient in wide(100, shift=0.8)]) > 0.95


def test_each_modality_of_a_scan_has_its_own_pixel_size(tmp_path):
    def scanned(name, fluorescence_mpp):
        details = {"brightfield": {"mpp": 0.23}, "fluorescence": {"mpp": fluorescence_mpp}}
        return Patient(
            name, {"x": [bags.publish_single_part(str(tmp_path / name), name, Bag(np.ones((1, 2))), details)]}
        )

    drift_reference = DriftReference.of(RECIPES, [scanned("a", 0.34)])
    assert not flags(drift_reference, scanned("b", 0.35))
    assert list(flags(drift_reference, scanned("c", 0.68)).values()) == [
        "its fluorescence was scanned at 0.68 µm/px, and the training files at 0.34"
    ]


def test_another_scanner_and_pixel_size_are_named(tmp_path):
    def scanned(name, **details):
        return Patient(
            name, {"x": [bags.publish_single_part(str(tmp_path / name), name, Bag(np.ones((1, 2))), details)]}
        )

    drift_reference = DriftReference.of(
        RECIPES, [scanned("a", scanner="Aperio 1", mpp=0.25), scanned("b", scanner="", mpp=0.26)]
    )
    assert not flags(drift_reference, scanned("c", scanner="Aperio 1", mpp=0.2325))
    assert not flags(drift_reference, scanned("d", scanner=""))
    assert list(flags(drift_reference, scanned("e", scanner="Hamamatsu", mpp=0.5)).values()) == [
        "no training file came from the scanner Hamamatsu",
        "it was scanned at 0.5 µm/px, and the training files at 0.25 to 0.26",
    ]


@pytest.mark.parametrize("numeric", [[], ["constant", "empty", "rare"]])
def test_columns_that_taught_nothing_flag_nobody_and_keep_no_value(numeric):
    def row(*numbers):
        return Patient("", {"x": held([numbers[: len(numeric)]], levels=np.zeros((1, 0), np.int64))})

    recipes = {"x": {"numeric": numeric, "categorical": []}}
    drift_reference = DriftReference.of(recipes, [row(1, np.nan, 77), *[row(1, np.nan, np.nan)] * 11])
    assert not flags(drift_reference, row(2, 5, 3), recipes)
    assert 77 not in drift_reference.arrays["x/centre"]
