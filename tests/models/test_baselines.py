import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from raypath.models.scaling import Scaler
from raypath.storage.bags import Bag
from raypath.study.input_settings import FeaturesInput, TableInput
from raypath.training.context import Context
from tests.builders import new_model, planted_patients


@pytest.mark.parametrize("classes", [2, 3])
def test_tfidf_equals_scikit_learns_with_a_plain_vocabulary(classes):
    train, test = ([p for p in planted_patients(40, classes, seed) if "report" in p.bags] for seed in (0, 1))
    model = new_model({"model": "tfidf", "c": 3}, classes)
    model.fit(train, [], Context())
    words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    reference = LogisticRegression(C=3, class_weight="balanced")
    reference.fit(words.fit_transform(p.read_text("report") for p in train), [p.label for p in train])
    expected = reference.predict_proba(words.transform(p.read_text("report") for p in test))
    np.testing.assert_allclose(model.predict(test), expected, atol=1e-5)


def test_logistic_equals_scikit_learns_on_scaled_columns():
    train, test = planted_patients(40, signal=1), planted_patients(10, seed=1, signal=1)
    inputs = {"clinical": {"kind": "features", "column": "file"}}
    model = new_model({"model": "logistic", "c": 2}, inputs=inputs)
    model.fit(train, [], Context())
    rows, test_rows = ([p.read("clinical").features[0] for p in group] for group in (train, test))
    scaler = StandardScaler().fit(rows)
    reference = LogisticRegression(C=2, class_weight="balanced").fit(
        scaler.transform(rows) / 8**0.5, [p.label for p in train]
    )
    np.testing.assert_allclose(
        model.predict(test), reference.predict_proba(scaler.transform(test_rows) / 8**0.5), atol=1e-4
    )


def row(numbers, level):
    return Bag(np.array([numbers], float), {"levels": np.array([[level]])})


def test_a_table_is_encoded_from_training_rows_alone():
    train = [
        row([1, 5, np.nan], 7),
        row([3, 5, np.nan], 7),
        row([np.nan, 5, np.nan], 8),
        row([2, 5, np.nan], 8),
        row([2, 5, np.nan], 9),
    ]
    scaler = Scaler.fit(train, TableInput(kind="table", columns=["a"], scaling="standard"))
    np.testing.assert_allclose(scaler(row([3, 6, 1], 8)).features, [[1 / 0.4**0.5, 0, 0, 0, 1]], rtol=1e-6)
    np.testing.assert_allclose(scaler(row([np.nan, 5, 1], 9)).features, [[0, 0, 0, 0, 0]], atol=1e-6)


def test_quantile_scaling_keeps_order_despite_an_outlier_and_stores_nobodys_value():
    ages = [*np.random.default_rng(0).uniform(0, 100, 199), 1e9]
    scaler = Scaler.fit([row([age], 0) for age in ages], TableInput(kind="table", columns=["a"]))
    scaled = [scaler(row([age], 0)).features[0, 0] for age in np.quantile(ages, [0.16, 0.5, 0.84])]
    assert scaled == pytest.approx([-1, 0, 1], abs=0.06)
    assert not np.isin(np.float32(ages), scaler.fitted["knots"]).any()


def test_features_that_are_not_standardised_pass_unchanged():
    bag = Bag(np.array([[20, -300]], np.float32))
    scaler = Scaler.fit([bag], FeaturesInput(kind="features", column="file"), standardize=False)
    assert scaler(bag).features.tolist() == [[20, -300]]
