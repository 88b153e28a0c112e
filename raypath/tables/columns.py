"""Keeps a table's cells in Arrow arrays. With 20,000 genes, a Python object for each cell would not fit in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypath.storage.sheets import unescape_cell

_CELLS_PER_BLOCK = 125_000
_BYTES_AT_ONCE = 2**18
_TEXT = pa.large_string()
# The last three bytes begin the other spaces of Unicode in UTF-8.
_SPACES_AND_APOSTROPHE = b" \t\r\n'\xc2\xe2\xe3"


class Column(NamedTuple):
    """Where one column's cells are.

    Attributes:
        text: Every cell, or None for a Parquet column of numbers. It may hold a whole table, row after row.
        numbers: The cells that a workbook or Parquet file stores as numbers, which have no separators to judge.
        position: The column's place in a row of `text`.
        width: The length of such a row.
        is_raw: Whether the cells are as a text file has them, to be `cleaned` when they are asked for.
    """

    text: pa.Array | None
    numbers: pa.Array | None = None
    position: int = 0
    width: int = 1
    is_raw: bool = False


@dataclass(frozen=True)
class Block:
    """Some columns, to be worked on at once.

    Attributes:
        names: The columns.
        text: Their cells, row after row, with null for those that are stored as numbers.
        stored: Those numbers (columns, rows), with NaN elsewhere.
    """

    names: Sequence[str]
    text: pa.Array
    stored: np.ndarray

    @cached_property
    def marks(self) -> str:
        """Which of the point and the comma occur in the cells."""
        return marks_in(self.text)

    def by_column(self, values: np.ndarray) -> np.ndarray:
        """Arranges one value for each cell of `text` as (columns, rows)."""
        return values.reshape(self.stored.shape, order="F")

    def text_of(self, column: int) -> pa.Array:
        """Returns the cells of the column at a position."""
        return self.text.take(np.arange(column, len(self.text), len(self.names)))


class Columns(Mapping[str, list[str]]):
    """Columns by name. Looking one up gives the text of its cells in `rows`, which are positions in the file."""

    def __init__(self, stored: Mapping[str, Column], rows: np.ndarray) -> None:
        self.stored = stored
        self.rows = rows

    @classmethod
    def of_texts(cls, columns: Mapping[str, Sequence[str]], count: int) -> "Columns":
        """Makes columns from lists of `count` cells each."""
        stored = {name: Column(pa.array(cells, pa.string())) for name, cells in columns.items()}
        return cls(stored, np.arange(count))

    def __getitem__(self, name: str) -> list[str]:
        codes, texts = self.coded(name)
        return [texts[code] for code in codes.tolist()]

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def coded(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Returns a code for each row of a column, and the texts that the codes index, in order of appearance."""
        column = self.stored[name]
        source = column.numbers if column.text is None else column.text
        cells = pc.take(source, self.rows * column.width + column.position)
        if column.text is None:
            cells = cells.cast(pa.string())
        coded = cells.dictionary_encode(null_encoding="encode")
        texts = [cell or "" for cell in coded.dictionary.to_pylist()]
        if column.is_raw:
            texts = [cleaned(text) for text in texts]
        return coded.indices.to_numpy(), texts

    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        """Yields the named columns in order, a few at a time."""
        step = max(1, _CELLS_PER_BLOCK // max(1, len(self.rows)))
        for first in range(0, len(names), step):
            yield self._block(names[first : first + step])

    def _block(self, names: Sequence[str]) -> Block:
        columns = [self.stored[name] for name in names]
        cells = self._cells_by_row(columns)
        if any(column.is_raw for column in columns):
            cells = _all_cleaned(cells)
        stored = np.full((len(names), len(self.rows)), np.nan, order="F")
        for position, column in enumerate(columns):
            if column.numbers is not None:
                stored[position] = column.numbers.to_numpy(zero_copy_only=False)[self.rows]
        if any(column.numbers is not None and column.text is not None for column in columns):
            cells = pc.if_else(np.isnan(stored).T.ravel(), cells, None)
        return Block(names, cells, stored)

    def _cells_by_row(self, columns: Sequence[Column]) -> pa.Array:
        """Returns the columns' cells row after row, which is the fastest order to fetch from a text file."""
        parts, places_in_parts = [], []
        fetched = 0
        for _, group in groupby(columns, key=lambda column: id(column.text)):
            together = list(group)
            text = together[0].text
            places = self.rows[:, None] * together[0].width + np.array([column.position for column in together])
            part = pa.nulls(places.size, _TEXT) if text is None else text.take(places.ravel()).cast(_TEXT)
            if len(together) == len(columns):
                return part
            parts.append(part)
            places_in_parts.append(fetched + np.arange(places.size).reshape(places.shape))
            fetched += places.size
        return pa.concat_arrays(parts).take(np.hstack(places_in_parts).ravel())


class TextBuilder:
    """Collects cells, row after row, into one Arrow array."""

    def __init__(self) -> None:
        self._characters = bytearray()
        self._offsets = bytearray(8)  # int64s, of which the first is 0

    def add(self, cells: Sequence[str]) -> None:
        """Appends cells."""
        array = pa.array(cells, _TEXT)
        _, offsets, characters = array.buffers()
        ends = np.frombuffer(offsets, np.int64)[1 : len(array) + 1]
        self.add_joined(memoryview(characters)[: ends[-1]], ends)

    def add_joined(self, characters: bytes | memoryview, ends: np.ndarray) -> None:
        """Appends cells that are given as one piece of UTF-8, and the place in it where each ends."""
        self._offsets += (ends + len(self._characters)).astype(np.int64, copy=False).tobytes()
        self._characters += characters

    def columns(self, width: int, *, is_raw: bool) -> list[Column]:
        """Returns the collected cells as columns, given that each row has `width` cells."""
        buffers = [None, pa.py_buffer(self._offsets), pa.py_buffer(self._characters)]
        text = pa.Array.from_buffers(_TEXT, len(self._offsets) // 8 - 1, buffers)
        return [Column(text, None, position, width, is_raw) for position in range(width)]


def marks_in(cells: pa.Array) -> str:
    """Returns which of the point and the comma occur in the cells."""
    return "".join(mark for mark in ".," if _has_any(cells, mark.encode()))


def cleaned(cell: str) -> str:
    """Returns a text file's cell without the spaces around it, or the apostrophe that `write_csv` may have added."""
    return unescape_cell(cell.strip())


def _all_cleaned(cells: pa.Array) -> pa.Array:
    """Does what `cleaned` does to all cells at once."""
    if not _has_any(cells, _SPACES_AND_APOSTROPHE):
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    has_apostrophe = pc.starts_with(cells, "'")
    return replaced(cells, has_apostrophe, map(unescape_cell, cells.filter(has_apostrophe).to_pylist()))


def _has_any(cells: pa.Array, wanted: bytes) -> bool:
    """Whether the cells have one of these bytes. It is far quicker to search all at once than cell by cell."""
    characters = memoryview(cells.buffers()[2] or b"")
    for first in range(0, len(characters), _BYTES_AT_ONCE):
        part = bytes(characters[first : first + _BYTES_AT_ONCE])
        if any(byte in part for byte in wanted):
            return True
    return False


def replaced(cells: pa.Array, where: pa.Array, texts: Iterable[str]) -> pa.Array:
    """Returns the cells with `texts` in the places that `where` marks."""
    return pc.replace_with_mask(cells, where, pa.array(texts, cells.type)) if where.true_count else cells
