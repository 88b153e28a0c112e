"""XGBoost, kept in its own UBJSON format."""

import numpy as np

from raypath.models.classical.learners.base import Examples
from raypath.storage.files import Arrays

_COLUMNS_PER_TREE, _BINS = 64, 64


def fit(examples: Examples, trees: int, depth: int, rate: float) -> Arrays:
    """Each tree sees a sample of the columns, drawn alike from every input."""
    import xgboost

    rows, labels, weights = examples.flat()
    is_binary = examples.classes == 2
    settings = (
        {"objective": "binary:logistic"}
        if is_binary
        else {"objective": "multi:softprob", "num_class": examples.classes}
    )
    shape = {
        "max_depth": depth,
        "eta": rate,
        "max_bin": _BINS,
        "colsample_bytree": min(1, _COLUMNS_PER_TREE / rows.shape[1]),
    }
    data = xgboost.DMatrix(
        rows, labels, weight=weights, feature_weights=examples.column_weights(), nthread=examples.threads
    )
    booster = xgboost.train(settings | shape | {"seed": examples.seed, "nthread": examples.threads}, data, trees)
    return {"booster": np.frombuffer(booster.save_raw("ubj"), np.uint8)}


def scores(fitted: Arrays, rows: np.ndarray) -> np.ndarray:
    """Margins. With two classes there is one, which is the second's lead."""
    import xgboost

    booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(fitted["booster"]))
    margins = booster.inplace_predict(rows, predict_type="margin").reshape(len(rows), -1)
    return np.pad(margins, ((0, 0), (int(margins.shape[1] == 1), 0)))
