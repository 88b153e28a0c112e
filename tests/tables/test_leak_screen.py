"""The quick screen of a wide table's columns loses no leak."""

import numpy as np
import pytest

from raypath.inputs.table.leaks import LeakCheck, SortedColumns


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.93, 0.07), (0.6, 0.3, 0.1)])
def test_the_same_columns_are_refused_with_and_without_the_screen(monkeypatch, shares):
    rng = np.random.default_rng(0)
    labels = rng.choice(len(shares), 200, p=shares)
    shifts = rng.uniform(-6, 6, (600, 1)) * (labels == rng.integers(len(shares), size=(600, 1)))
    values = rng.normal(shifts)
    values[::3] = values[::3].round()
    values[rng.random(values.shape) < rng.choice([0, 0.3, 1], (600, 1), p=[0.5, 0.45, 0.05])] = np.nan
    names = [f"g{number}" for number in range(600)]
    check = LeakCheck([f"class {label}" for label in labels], len(names))

    leaks = check.leaks(names, SortedColumns(values))
    monkeypatch.setattr(check, "_may_separate", lambda columns: np.ones(len(names), bool))
    assert leaks == check.leaks(names, SortedColumns(values))
    assert 50 < len(leaks) < 400
