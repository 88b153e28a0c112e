"""Calibration. A temperature makes a model as confident as it is right, and offsets keep it from favouring a class."""

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax, softmax

from raypath.evaluation.metrics import balancing_weights

# About what float32 tells from certainty. A model that says exactly 0 must still be able to become less sure.
_LEAST_PROBABILITY = 1e-8
_LOG_BOUNDS = (-4, 4)
_LOG_DEVIATION_SURER, _LOG_DEVIATION_LESS_SURE = 1 / 3, 2
_OFFSET_DEVIATION = 2


def fit_temperature(labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | float = 1) -> float:
    """The likeliest temperature, given held-out patients' labels and probabilities (patients, classes).

    Its logarithm has a normal prior around 0, narrower on the side that makes a model surer. Without one, a few
    patients who are all called rightly would make every answer certain.
    """

    def loss(log_temperature: float) -> float:
        logs = _tempered_logs(probabilities, np.exp(log_temperature))
        deviation = _LOG_DEVIATION_SURER if log_temperature < 0 else _LOG_DEVIATION_LESS_SURE
        return (log_temperature / deviation) ** 2 / 2 - np.sum(weights * logs[np.arange(len(labels)), labels])

    return float(np.exp(minimize_scalar(loss, bounds=_LOG_BOUNDS).x)) if len(labels) else 1.0


def fit_offsets(labels: np.ndarray, probabilities: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """What to add to each class's log probability, so that the probabilities are right for classes of these shares.

    A class that none of the held-out patients has gets zero. A wide normal prior keeps the offsets finite.
    """
    offsets = np.zeros(probabilities.shape[1])
    present, positions, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(present) < 2:
        return offsets
    logs, is_label = _tempered_logs(probabilities, 1)[:, present], np.eye(len(present))[positions]
    weights = (len(labels) * shares[present] / shares[present].sum() / sizes)[positions]

    def loss_and_gradient(tried: np.ndarray) -> tuple[float, np.ndarray]:
        shifted_logs = log_softmax(logs + tried, axis=1)
        loss = np.sum((tried / _OFFSET_DEVIATION) ** 2) / 2 - weights @ (shifted_logs * is_label).sum(1)
        return loss, tried / _OFFSET_DEVIATION**2 + weights @ (np.exp(shifted_logs) - is_label)

    offsets[present] = minimize(loss_and_gradient, offsets[present], jac=True, method="L-BFGS-B").x
    return offsets


def middle_answer(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Probabilities that lie at the median of held-out patients' answers, with all their classes counting alike."""
    logs, weights = _tempered_logs(probabilities, 1), balancing_weights(labels)
    logs -= logs.mean(1, keepdims=True)
    # Where the classes are well apart, the two sides of the median are too, and the middle lies between them.
    sides = np.quantile(logs, [0.499, 0.501], axis=0, weights=weights, method="inverted_cdf")
    return softmax(sides.mean(0))


def shifted(probabilities: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Probabilities with offsets added to their logarithms."""
    return softmax(_tempered_logs(probabilities, 1) + offsets, axis=1) if offsets.any() else probabilities


def tempered(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    """Less sure above 1, and surer below."""
    return probabilities if temperature == 1 else np.exp(_tempered_logs(probabilities, temperature))


def _tempered_logs(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    return log_softmax(np.log(np.maximum(probabilities, _LEAST_PROBABILITY, dtype=float)) / temperature, axis=1)
