"""The data behind the report's charts. The templates turn it into SVG, which costs far less than matplotlib."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

_MOST_STEPS = 5
_LEAST_RANGE = 1e-3


class Span(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def is_defined(self) -> bool:
        return all(map(math.isfinite, self))


@dataclass(frozen=True)
class Axis:
    """A range from one round tick to another."""

    ticks: tuple[float, ...]

    @classmethod
    def around(cls, values: Iterable[float]) -> "Axis":
        """Returns the tightest axis that holds the finite values."""
        defined = [value for value in values if math.isfinite(value)] or [0, 1]
        low, high = min(defined), max(defined)
        if high - low < _LEAST_RANGE:
            low = high - 1
        unit = 10.0 ** math.floor(math.log10((high - low) / _MOST_STEPS))
        for step in (unit * factor for factor in (1, 2, 2.5, 5, 10, 20)):
            first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
            if last - first <= _MOST_STEPS:
                break
        return cls(tuple(round(number * step, 12) for number in range(first, last + 1)))

    def percent(self, value: float) -> float:
        """Returns a value's position, as a percentage of the axis's length."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


@dataclass(frozen=True)
class Row:
    """A line of a table or a forest plot.

    Attributes:
        spans: A span for each column.
        style: A CSS class, which colours its marks.
        p: The p-value, if the row is a difference.
    """

    name: str
    detail: str
    spans: Sequence[Span]
    style: str = ""
    p: float | None = None


@dataclass(frozen=True)
class Forest:
    """A forest plot or table: rows of spans, with a heading for each column.

    Attributes:
        of_differences: Whether spans are signed, and read against 0. Otherwise they are scores, and 1 is perfect.
        left_out: How many more rows there were.
    """

    headings: Sequence[str]
    rows: Sequence[Row]
    of_differences: bool = False
    left_out: int = 0

    @cached_property
    def axes(self) -> list[Axis]:
        """An axis for each column."""
        anchor = 0 if self.of_differences else 1
        return [
            Axis.around([anchor, *(end for row in self.rows for end in row.spans[column])])
            for column in range(len(self.headings))
        ]


def polyline(x: Sequence[float] | np.ndarray, y: Sequence[float] | np.ndarray) -> str:
    """Returns points of the unit square as SVG `points`, in a square of side 100.

    Points within a straight stretch are dropped.
    """
    points = np.column_stack([100 * np.asarray(x), 100 - 100 * np.asarray(y)])
    turns = np.ones(len(points), bool)
    turns[1:-1] = np.abs(np.diff(points, 2, axis=0)).max(1) > 1e-6
    return " ".join(f"{across:.1f},{down:.1f}" for across, down in points[turns])
