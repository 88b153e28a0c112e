"""A random forest, kept as the arrays of all its trees' nodes."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from raypath.models.classical.learners.base import Examples
from raypath.storage.files import Arrays

_LEAST_SHARE = 0.01


def fit(examples: Examples, trees: int, min_leaf: int) -> Arrays:
    """Columns are drawn evenly, so a narrow input's are repeated until it is as wide as the others."""
    rows, labels, weights = examples.flat()
    columns = np.arange(rows.shape[1]).repeat(np.rint(examples.column_weights()).astype(int))
    forest = RandomForestClassifier(
        trees,
        min_samples_leaf=min_leaf,
        max_samples=len(examples.labels),  # as many draws as there are patients, not copies
        random_state=examples.seed,
        n_jobs=examples.threads,
    ).fit(rows[:, columns], labels, weights)
    grown = [estimator.tree_ for estimator in forest.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in grown[:-1])])
    children = [np.column_stack([tree.children_left, tree.children_right]) for tree in grown]
    return {
        "roots": roots,
        "children": np.vstack([np.where(own < 0, -1, own + root) for own, root in zip(children, roots, strict=True)]),
        "columns": columns[np.concatenate([tree.feature for tree in grown]).clip(0)],
        "thresholds": np.concatenate([tree.threshold for tree in grown]),
        "shares": np.vstack([tree.value[:, 0] for tree in grown]),
    }


def scores(fitted: Arrays, rows: np.ndarray) -> np.ndarray:
    """The logarithm of each class's mean share in the leaves that a row reaches."""
    nodes, values = np.tile(fitted["roots"], (len(rows), 1)), rows.astype(np.float32)
    while (forks := fitted["children"][nodes, 0] >= 0).any():
        goes_right = np.take_along_axis(values, fitted["columns"][nodes], 1) > fitted["thresholds"][nodes]
        nodes = np.where(forks, fitted["children"][nodes, goes_right.astype(int)], nodes)
    return np.log(fitted["shares"][nodes].mean(1) + _LEAST_SHARE)
