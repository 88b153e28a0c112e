from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypath.errors import InputError
from raypath.study.cohort import read_cohort
from raypath.study.settings import Study
from raypath.study.splits import Fold, make_folds, thin_classes
from raypath.tables.table import Table
from tests.builders import FEATURES


def divide(ids, labels, split, seed=0, positive=None, **columns):
    site = "site" if "site" in columns else None
    study = Study(
        name="s",
        cohort="c",
        patient="id",
        label="label",
        inputs={"x": FEATURES},
        split=split,
        positive=positive,
        site=site,
    )
    table = Table("cohort.csv", {"id": list(ids), "label": list(labels), **columns}, list(range(2, len(ids) + 2)))
    cohort = read_cohort(study, table)
    return cohort, make_folds(cohort, study.split, seed)


def of_sizes(sizes):
    labels = [f"c{label}" for label, size in enumerate(sizes) for _ in range(size)]
    return [f"p{number}" for number in range(len(labels))], labels


@given(st.lists(st.integers(4, 60), min_size=2, max_size=5), st.integers(2, 6), st.integers(0, 99))
def test_folds_test_everybody_once_and_keep_class_shares(sizes, count, seed):
    cohort, folds = divide(*of_sizes(sizes), {"folds": count}, seed)
    assert sorted(patient for fold in folds for patient in fold.test) == sorted(cohort.labels)
    for fold in folds:
        assert sorted(fold.train + fold.val + fold.test) == sorted(cohort.labels)
        tested = Counter(cohort.labels[patient] for patient in fold.test)
        assert all(abs(tested[label] - size / count) < 1 for label, size in enumerate(sizes))
        assert {cohort.labels[patient] for patient in fold.train} == set(range(len(sizes)))


def test_one_split_has_the_stated_shares_in_every_class():
    cohort, [fold] = divide(*of_sizes([100, 50, 20]), {"train": 0.7, "val": 0.1, "test": 0.2})
    counts = [Counter(cohort.labels[patient] for patient in group) for group in (fold.train, fold.val, fold.test)]
    assert counts == [{0: 70, 1: 35, 2: 14}, {0: 10, 1: 5, 2: 2}, {0: 20, 1: 10, 2: 4}]


def test_folds_follow_the_seed_and_not_the_order_or_number_of_rows():
    ids, labels = of_sizes([10, 10])
    folds = divide(ids, labels, {})[1]
    assert divide(ids[::-1] * 3, labels[::-1] * 3, {})[1] == folds
    assert divide(ids, labels, {}, seed=1)[1] != folds


def test_ids_that_look_like_numbers_stay_apart_and_numeric_labels_are_classes():
    ids, roles = ["007", "7", "1e3", "NA", "1000"], ["train", "Train", "TEST", "test", "validation"]
    cohort, [fold] = divide(ids, ["0", "1", "0.0", "1", "1"], {"column": "part"}, positive="1", part=roles)
    assert (fold.train, fold.val, fold.test) == (("007", "7"), ("1000",), ("1e3", "NA"))
    assert (cohort.classes, cohort.positive, cohort.labels["1e3"]) == (("0", "1"), 1, 0)


def test_a_column_of_fold_names_tests_each_in_turn():
    ids, labels = of_sizes([6, 6])
    _, folds = divide(ids, labels, {"column": "fold"}, fold=["10", "2", "a/b"] * 4)
    assert [(fold.name, fold.test) for fold in folds] == [
        ("2", ("p1", "p10", "p4", "p7")),
        ("10", ("p0", "p3", "p6", "p9")),
        ("2_a_b", ("p11", "p2", "p5", "p8")),
    ]


def test_an_imported_split_with_a_patient_on_both_sides_is_refused():
    with pytest.raises(InputError, match="patient 'a' has both 'test' and 'train'"):
        divide("aabc", "xxyy", {"column": "part"}, part=["train", "test", "train", "test"])


@pytest.mark.parametrize(
    ("ids", "labels", "message"),
    [
        ("aab", "xyy", "patient 'a' has both 'x' and 'y'"),
        ("abc", ["x", "NA", ""], "1 distinct labels.* Left out: 2 patients with no label"),
        (["a", "", "c"], "xyy", "line 3: column 'id' is empty"),
        ("aAb", "xxy", "differ only in letter case"),
        (["7", "7.0", "8"], "xxy", "or a trailing .0"),
        (["José", "Jose\u0301", "8"], "xxy", "differ only in"),
        ("abc", "xxx", "1 distinct labels"),
        ("abcde", "xxxxy", "no training patient of fold . has the label 'y'"),
    ],
)
def test_a_cohort_that_cannot_be_studied_is_refused(ids, labels, message):
    with pytest.raises(InputError, match=message):
        divide(ids, labels, {"folds": 2})


def test_a_rare_class_is_always_trained_on_and_noted_where_it_is_not_tested():
    cohort, folds = divide(*of_sizes([20, 20, 2]), {"folds": 5})
    assert all(any(cohort.labels[patient] == 2 for patient in fold.train) for fold in folds)
    [note] = thin_classes(folds, cohort)
    assert "'c2' (2 patients) has no test patient in fold 2, 3, 4" in note


@given(st.integers(0, 999), st.sampled_from([{"folds": 2}, {"folds": 5}, {"test": 0.2}]))
def test_hospitals_are_never_on_both_sides(seed, split):
    rng = np.random.default_rng(seed)
    hospitals = rng.choice(12, 300, p=rng.dirichlet(np.full(12, 5)))
    ids, labels = [f"p{n}" for n in range(300)], [f"c{hospital % 3}" for hospital in hospitals]  # one label each
    cohort, folds = divide(ids, labels, split | {"by": "site"}, seed, site=[f"h{hospital}" for hospital in hospitals])
    for fold in folds:
        assert not {cohort.sites[p] for p in fold.test} & {cohort.sites[p] for p in fold.train + fold.val}
        assert 0.08 < len(fold.test) / 300 < 0.62
    assert sum(len(fold.test) for fold in folds) == 300 or "test" in split


@pytest.mark.parametrize(
    ("split", "sites", "message"),
    [
        ({"folds": 2}, "ababcccc", "every 'y' patient comes from 'c'"),
        ({"folds": 3}, "abababab", "2 hospitals cannot fill 3 folds"),
        ({"column": "part"}, "aabbccdd", "puts 'a', 'b', 'c', 'd' on both sides"),
    ],
)
def test_a_split_by_hospital_that_is_impossible_says_why(split, sites, message):
    with pytest.raises(InputError, match=message):
        divide("12345678", "xxxxyyyy", split | {"by": "site"}, site=list(sites), part=["train", "test"] * 4)


@pytest.mark.parametrize("values", [[f"p{n}" for n in range(12)], [f"MRN-77{n // 2}" for n in range(12)]])
def test_folds_are_numbered_if_their_names_could_be_ids(values):
    _, folds = divide([f"p{n}" for n in range(12)], list("ab" * 6), {"column": "fold"}, fold=values)
    assert [fold.name for fold in folds] == [str(number) for number in range(len(set(values)))]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12)), max_size=30), st.booleans())
def test_a_given_split_keeps_its_test_patients_and_no_content_is_on_two_sides(patients, has_given_val):
    sides = [tuple(f"p{n:02d}" for n, (side, _) in enumerate(patients) if side == wanted) for wanted in range(3)]
    content = {f"p{n:02d}": number for n, (_, number) in enumerate(patients)}
    group_ids = {patient: min(p for p in content if content[p] == content[patient]) for patient in content}
    fold = Fold("0", *sides, has_given_val=has_given_val).without_test_duplicates(group_ids)
    assert fold.test == sides[2]
    train, val, test = ({content[patient] for patient in side} for side in (fold.train, fold.val, fold.test))
    assert len(train) + len(val) + len(test) == len(train | val | test)
    assert train | val | test == set(content.values())
    if has_given_val:
        assert set(fold.val) <= set(sides[1])
