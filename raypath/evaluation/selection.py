"""Scores validation patients, to choose between epochs and between trials."""

import numpy as np

from raypath.evaluation.metrics import Predictions, log_loss, scores

# Small enough only to break ties, which are common among a few validation patients.
_LOSS_WEIGHT = 1e-5


def validation_scores(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Returns the loss and the macro metrics. A metric that is undefined is left out, so that it cannot select."""
    metrics = scores(Predictions(labels, probabilities, np.zeros(len(labels))))
    validation = {"val_loss": log_loss(labels, probabilities)}
    for name in ("f1", "auc", "accuracy", "balanced_accuracy"):
        if np.isfinite(metrics[name][0]):
            validation[f"val_{name}"] = float(metrics[name][0])
    return validation


def selection_score(validation: dict[str, float], metric: str) -> float:
    """Returns the score to maximise. The loss breaks ties, and decides alone where the metric is undefined."""
    value = 0 if metric == "loss" else validation.get(f"val_{metric}", 0)
    return value - _LOSS_WEIGHT * validation.get("val_loss", 0)
