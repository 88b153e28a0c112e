"""XGBoost, kept in its own UBJSON format."""

from typing import Any

import numpy as np

from raypath.models.classical.learners.base import Examples
from raypath.storage.files import Arrays

_COLUMNS_PER_TREE = 64
_BINS = 64


def fit(examples: Examples, trees: int, depth: int, rate: float) -> Arrays:
    """Fits boosted trees. Each tree uses a sample of the columns, drawn equally from every input."""
    import xgboost

    rows, labels, weights = examples.flat()
    settings: dict[str, Any]
    if examples.classes == 2:
        settings = {"objective": "binary:logistic"}
    else:
        settings = {"objective": "multi:softprob", "num_class": examples.classes}
    settings |= {
        "max_depth": depth,
        "eta": rate,
        "max_bin": _BINS,
        "colsample_bytree": min(1, _COLUMNS_PER_TREE / rows.shape[1]),
        "seed": examples.seed,
        "nthread": examples.threads,
    }
    data = xgboost.DMatrix(
        rows, labels, weight=weights, feature_weights=examples.column_weights(), nthread=examples.threads
    )
    booster = xgboost.train(settings, data, trees)
    return {"booster": np.frombuffer(booster.save_raw("ubj"), np.uint8)}


def scores(fitted: Arrays, rows: np.ndarray) -> np.ndarray:
    """Returns each class's margin. With two classes XGBoost gives only the second's, and the first's is zero."""
    import xgboost

    booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(fitted["booster"]))
    margins = booster.inplace_predict(rows, predict_type="margin").reshape(len(rows), -1)
    if margins.shape[1] == 1:
        return np.pad(margins, ((0, 0), (1, 0)))
    return margins
