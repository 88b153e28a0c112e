"""Scores detected nuclei against marked ones."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree


@dataclass(frozen=True)
class Matches:
    """How many nuclei were matched, detected and marked. The counts of several images can be added."""

    matched: int = 0
    found: int = 0
    marked: int = 0

    def __add__(self, other: "Matches") -> "Matches":
        return Matches(self.matched + other.matched, self.found + other.found, self.marked + other.marked)

    @property
    def f1(self) -> float:
        return 2 * self.matched / max(1, self.found + self.marked)


def match(detected: np.ndarray, marked: np.ndarray, within_px: float) -> Matches:
    """Pairs as many detected points with marked ones as possible, each at most once, and returns the counts."""
    near = KDTree(detected).sparse_distance_matrix(KDTree(marked), within_px, output_type="ndarray")
    graph = csr_array((np.ones(len(near), bool), (near["i"], near["j"])), shape=(len(detected), len(marked)))
    return Matches(int((maximum_bipartite_matching(graph) >= 0).sum()), len(detected), len(marked))
