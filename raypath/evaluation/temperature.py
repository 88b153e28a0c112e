"""Temperature scaling: one number that makes a model as confident as it is right, and changes none of its calls."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

# About what float32 tells from certainty. A model that says exactly 0 must still be able to become less sure.
_LEAST_PROBABILITY = 1e-8
_LOG_BOUNDS = (-4, 4)
_LOG_DEVIATION_SURER, _LOG_DEVIATION_LESS_SURE = 1 / 3, 1


def fit_temperature(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The likeliest temperature, given held-out patients' labels and probabilities (patients, classes).

    Its logarithm has a normal prior around 0, narrower on the side that makes a model surer. Without one, a few
    patients who are all called rightly would make every answer certain.
    """

    def loss(log_temperature: float) -> float:
        logs = _tempered_logs(probabilities, np.exp(log_temperature))
        deviation = _LOG_DEVIATION_SURER if log_temperature < 0 else _LOG_DEVIATION_LESS_SURE
        return (log_temperature / deviation) ** 2 / 2 - logs[np.arange(len(labels)), labels].sum()

    return float(np.exp(minimize_scalar(loss, bounds=_LOG_BOUNDS).x)) if len(labels) else 1.0


def tempered(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    """Less sure above 1, and surer below."""
    return probabilities if temperature == 1 else np.exp(_tempered_logs(probabilities, temperature))


def _tempered_logs(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    return log_softmax(np.log(np.maximum(probabilities, _LEAST_PROBABILITY, dtype=float)) / temperature, axis=1)
