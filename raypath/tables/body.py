"""Reads the rows below a table's header into columns, and refuses rows that do not fit it."""

from typing import IO

import numpy as np
import pyarrow as pa

from raypath.errors import InputError
from raypath.tables.cell_text import folded
from raypath.tables.columns import Column, Columns, TextBuilder
from raypath.tables.formats import Rows, StoredNumber, split_lines
from raypath.tables.headers import Header

_TOTALS = {"total", "totals", "grand total"}


def read_body(uri: str, header: Header, wide_text: IO[bytes] | None) -> tuple[list[Column], list[int]]:
    """Returns a column for each of the header's names, and the line of each row.

    Given the file of a wide text, it splits the lines as bytes if it can, which is far faster.
    """
    body = _split_as_bytes(header, wide_text) if wide_text else None
    columns, lines = body or _read_rows(uri, header)
    for position in {0, _first_named(header)}:
        cells = texts_of(columns[position], len(lines))
        if cells and folded(cells[-1]).removesuffix(":") in _TOTALS and cells[-1] not in cells[:-1]:
            raise InputError(f"{uri}, line {lines[-1]}: this row holds totals, not a patient. Remove it.")
    return columns, lines


def texts_of(column: Column, rows: int) -> list[str]:
    """Returns the text of each cell of a column that has so many rows."""
    return Columns({"": column}, np.arange(rows))[""]


def _first_named(header: Header) -> int:
    """Returns the position of the first column that has a name."""
    return [bool(name) for name in header.names].index(True)


def _split_as_bytes(header: Header, file: IO[bytes]) -> tuple[list[Column], list[int]] | None:
    """Returns the columns and lines of a text, or None if its rows must be read one by one."""
    body = split_lines(file, header.sheet.name, header.line, len(header.names))
    if body is None:
        return None
    columns, lines = body
    # A row may be the header again, or empty but for its quotes. Genes and patients may share numbers as names.
    names = [folded(name) for name in header.names if not name.isdigit()]
    cells = set(map(folded, texts_of(columns[_first_named(header)], len(lines))))
    if "" in cells or not cells.isdisjoint(names):
        return None
    return body


def _read_rows(uri: str, header: Header) -> tuple[list[Column], list[int]]:
    texts = TextBuilder()
    numbers, lines = [], []
    for line, cells in _data_rows(uri, header):
        lines.append(line)
        texts.add(cells)
        if not header.sheet.is_text:
            numbers.append(np.array([float(cell) if isinstance(cell, StoredNumber) else np.nan for cell in cells]))
    columns = texts.columns(len(header.names), is_raw=header.sheet.is_text)
    if numbers:
        by_column = zip(columns, np.transpose(numbers), strict=True)
        columns = [column._replace(numbers=pa.array(stored)) for column, stored in by_column]
    return columns, lines


def _data_rows(uri: str, header: Header) -> Rows:
    """Yields the rows below the header, each as wide as it, without empty rows and repeats of the header."""
    sheet, width = header.sheet, len(header.names)
    names = [folded(name) for name in header.names]
    name_set, first_named = set(names) - {""}, _first_named(header)
    for line, cells in sheet.rows(strict=True):
        if line <= header.line or not any(map(str.strip, cells)):
            continue
        # In a text, a short row may have lost any of its cells. In a workbook, only its last.
        if any(map(str.strip, cells[width:])) or (sheet.is_text and len(cells) < width):
            raise _wrong_width(uri, header, line, len(cells))
        row = cells if len(cells) == width else cells[:width] + [""] * (width - len(cells))
        if folded(sheet.cleaned(row[first_named])) in name_set:
            row_as_names = [folded(sheet.cleaned(cell)) for cell in row]
            if row_as_names == names:
                continue
            if sorted(row_as_names) == sorted(names):
                raise InputError(
                    f"{uri}, line {line}: this row repeats the header in another order, as if two tables had been "
                    "joined end to end. Put their columns in the same order."
                )
        yield line, row


def _wrong_width(uri: str, header: Header, line: int, cells: int) -> InputError:
    quoting = ""
    if header.sheet.is_text:
        separator = header.sheet.name
        quoting = f"quote a cell that holds {separator!r}, keep the {separator!r} of an empty cell, "
    return InputError(
        f"{uri}, line {line}: it has {cells} cells and the header {len(header.names)}. "
        f"Name every column, {quoting}and remove notes below the table."
    )
