"""How validation patients choose between epochs and between trials."""

import numpy as np

from raypath.evaluation.metrics import Predictions, log_loss, scores

# Small enough only to break ties, which are common among a few validation patients.
_LOSS_WEIGHT = 1e-5


def validation_scores(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """The loss and macro metrics. One that is undefined for these labels is left out, so that it cannot select."""
    found = scores(Predictions(labels, probabilities, np.zeros(len(labels))))
    metrics = [metric for metric in ("f1", "auc", "accuracy", "balanced_accuracy") if np.isfinite(found[metric][0])]
    return {"val_loss": log_loss(labels, probabilities)} | {f"val_{name}": float(found[name][0]) for name in metrics}


def selection_score(validation: dict[str, float], metric: str) -> float:
    """Higher is better. The loss decides between equals, and decides alone where the metric is undefined."""
    value = 0 if metric == "loss" else validation.get(f"val_{metric}", 0)
    return value - _LOSS_WEIGHT * validation.get("val_loss", 0)
