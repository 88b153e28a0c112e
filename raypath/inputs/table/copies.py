"""Rows of a table that repeat, as if one patient had several ids."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import combinations

import numpy as np

_LEAST_REPEATS = 12
_MOST_COLUMNS_SET_ASIDE = 3


def row_digests(
    blocks: Callable[[], Iterable[np.ndarray]], varieties: np.ndarray, labels: Sequence[str]
) -> tuple[np.ndarray, bool]:
    """A number for each patient's row, and whether many rows seem to be copies.

    If they do, the numbers leave out up to three columns that vary among copies, such as those about an image.

    Args:
        blocks: Gives all columns in order, as arrays (columns, patients) with NaN where a value is missing.
        varieties: The number of distinct values of each column.
        labels: Each patient's.
    """
    most_varied = np.argsort(varieties, kind="stable")[::-1][: 2 * _MOST_COLUMNS_SET_ASIDE].tolist()
    whole, first = np.zeros(len(labels), np.uint64), 0
    candidates: dict[int, np.ndarray] = {}
    for block in blocks():
        hashes = _hashes(block, first)
        whole += hashes.sum(0)
        candidates |= {at: hashes[at - first].copy() for at in most_varied if first <= at < first + len(block)}
        first += len(block)

    @cache
    def all_log_shares() -> np.ndarray:
        return sum((_log_shares(column) for block in blocks() for column in block), np.zeros(len(labels)))

    for count in range(min(_MOST_COLUMNS_SET_ASIDE + 1, len(varieties))):
        for aside in combinations([candidates[column] for column in most_varied], count):
            digests = whole - sum(aside, np.zeros_like(whole))
            if len(labels) - len(np.unique(digests)) < _many(labels):
                continue
            expected_others = len(labels) * np.exp(all_log_shares() - sum(map(_log_shares, aside)))
            if _are_copies(digests, expected_others < 0.5, labels):
                return digests, True
    return whole, False


def _hashes(block: np.ndarray, first_column: int) -> np.ndarray:
    """A hash of each value and its column. A row's is their sum, so that a column can be taken out again."""
    hashes = np.where(np.isnan(block), np.inf, block + 0.0).view(np.uint64)  # adding 0 turns -0 into 0
    hashes += np.random.default_rng(first_column).integers(2**63, size=(len(block), 1), dtype=np.uint64)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # those of SplitMix64
        hashes ^= hashes >> np.uint64(30)
        hashes *= np.uint64(multiplier)
    return hashes


def _log_shares(column: np.ndarray) -> np.ndarray:
    """For each patient, the logarithm of the share of patients with the same value."""
    _, positions, counts = np.unique(column, return_inverse=True, return_counts=True)
    return np.log(counts / len(column))[positions]


def _many(labels: Sequence[str]) -> float:
    return max(_LEAST_REPEATS, len(labels) / 5)


def _are_copies(digests: np.ndarray, is_unusual: np.ndarray, labels: Sequence[str]) -> bool:
    """Whether many patients repeat a row that is too unusual for chance, and its label too."""
    groups: dict[int, Counter[str]] = defaultdict(Counter)
    for patient in np.flatnonzero(is_unusual).tolist():
        groups[int(digests[patient])][labels[patient]] += 1
    repeats = sum(group.total() - 1 for group in groups.values())
    dissenting = sum(group.total() - max(group.values()) for group in groups.values())
    by_chance = repeats * (1 - max(Counter(labels).values()) / len(labels))
    return repeats >= _many(labels) and dissenting < by_chance / 4
