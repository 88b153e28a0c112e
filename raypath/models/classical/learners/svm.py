"""Support vector machines with a Gaussian kernel, one for each class against the rest."""

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from raypath.models.classical.learners.base import Examples
from raypath.storage.files import Arrays


def fit(examples: Examples, c: float, gamma: float) -> Arrays:
    """`gamma` is relative to the rows' total variance, which is one for each input."""
    (rows, labels, weights), gamma = examples.flat(), gamma / len(examples.widths)
    coefficients, bias = np.zeros((len(rows), examples.classes)), np.zeros(examples.classes)
    for label in range(examples.classes == 2, examples.classes):  # of two, the first would only mirror the second
        solved = SVC(C=c, gamma=gamma).fit(rows, labels == label, weights)
        coefficients[solved.support_, label], bias[label] = solved.dual_coef_[0], solved.intercept_[0]
    used = coefficients.any(1)
    return {"rows": rows[used], "coefficients": coefficients[used], "bias": bias, "gamma": np.array(gamma)}


def scores(fitted: Arrays, rows: np.ndarray) -> np.ndarray:
    """Decision values."""
    return rbf_kernel(rows, fitted["rows"], float(fitted["gamma"])) @ fitted["coefficients"] + fitted["bias"]
