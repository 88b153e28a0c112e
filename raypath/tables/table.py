"""Tables as users save them. Every cell is text until it is asked for as a number, a category or a path."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice
from typing import IO

import numpy as np
import pyarrow as pa

from raypath.errors import InputError, RunError
from raypath.storage import files
from raypath.strict import suggest
from raypath.tables.cell_text import category_key, category_name, folded, is_missing, quoted, shortened
from raypath.tables.columns import Column, Columns, TextBuilder
from raypath.tables.formats import (
    LINES_ABOVE_HEADER,
    Rows,
    Sheet,
    StoredNumber,
    parquet_columns,
    refuse_oversize,
    refuse_repeated_columns,
    split_lines,
    text_grids,
    workbook_grids,
)
from raypath.tables.numbers import MANY_NUMBERS, Doubt, NumberFormat

MOST_COLUMNS_REPORTED = 10
WIDE_TEXT_COLUMNS = 200
_WORKBOOK = re.compile(r"(?P<path>.*\.xls[xm])(#(?P<sheet>[^/]+))?", re.IGNORECASE)
_SHEET_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}
_TOTALS = {"total", "totals", "grand total"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,3})?")
_LONGEST_ID_COLUMN = 1000
_ROWS_SAMPLED = 40


def level_of(column: str, category: str) -> int:
    """The number that stands for one category of a column."""
    return files.hashed(f"{folded(column)}\0{folded(category)}")


def is_number(cell: str) -> bool:
    """Whether a cell holds a number, with a decimal point or comma."""
    return _NUMBER.fullmatch(cell) is not None


class Table:
    """Columns of text, with the line of the file that each row came from.

    Attributes:
        row_names: The cells of a first column that has no name, as pandas and R write it.
        number_format: That of the whole file, also where the table has only some of its rows.
    """

    def __init__(
        self,
        uri: str,
        columns: Mapping[str, Sequence[str]],
        lines: list[int],
        row_names: Sequence[str] = (),
        number_format: NumberFormat | None = None,
    ) -> None:
        self.uri, self.lines, self.row_names = uri, lines, list(row_names)
        self.columns = columns if isinstance(columns, Columns) else Columns.of_texts(columns, len(lines))
        self.number_format = number_format or NumberFormat(self.columns)

    def among(self, rows: Sequence[int]) -> "Table":
        """The table with only these rows."""
        columns = Columns(self.columns.stored, self.columns.rows[list(rows)])
        row_names = [self.row_names[row] for row in rows] if self.row_names else []
        return Table(self.uri, columns, [self.lines[row] for row in rows], row_names, self.number_format)

    def with_columns(self, sources: Mapping[str, str]) -> "Table":
        """The table with only some columns. `sources` has the present name of each new one."""
        columns = Columns({name: self.columns.stored[source] for name, source in sources.items()}, self.columns.rows)
        return Table(self.uri, columns, self.lines, self.row_names, self.number_format)

    def find(self, name: str) -> str | None:
        """The column of that name, whatever its letter case."""
        if name in self.columns:
            return name
        found = self._by_folded_name.get(folded(name), [])
        if len(found) > 1:
            raise InputError(f"{self.uri}: the columns {found} could each be '{name}'. Rename or remove one.")
        return found[0] if found else None

    def require(self, names: Sequence[str]) -> list[str]:
        """The columns of these names, which must all exist."""
        found = [self.find(name) for name in names]
        absent = [name for name, column in zip(names, found, strict=True) if column is None]
        if absent:
            others = f" Also absent: {quoted(absent[1:])}." if len(absent) > 1 else ""
            hint = suggest(absent[0], [shortened(column) for column in self.columns])
            raise InputError(f"{self.uri}: there is no column '{absent[0]}'. {hint}{others}")
        return [column for column in found if column is not None]

    def cells(self, name: str) -> list[str]:
        """The text of a column that must exist."""
        return self.columns[self.require([name])[0]]

    def matching(self, pattern: str) -> list[str]:
        """The columns that a name with `*` wildcards covers."""
        if "*" not in pattern:
            return list(self._by_folded_name.get(folded(pattern), []))
        literal = folded(pattern).replace("[", "[[]").replace("?", "[?]")
        names = {name for name in self._by_folded_name if fnmatchcase(name, literal)}
        return [column for column, name in self._folded_names.items() if name in names]

    def numeric_columns(self, names: Sequence[str]) -> list[str]:
        """Those of some columns that are meant to hold numbers, though other cells may be most of them."""
        numeric = set()
        # The first rows settle most columns of a wide table.
        for block in self.among(range(min(_ROWS_SAMPLED, len(self.lines)))).columns.blocks(names):
            counts = self.number_format.scan(block).distinct_numbers()
            numeric |= {name for name, count in zip(block.names, counts, strict=True) if count > MANY_NUMBERS}
        for block in self.columns.blocks([name for name in names if name not in numeric]):
            flags = self.number_format.scan(block).are_numeric()
            numeric |= {name for name, is_numeric in zip(block.names, flags, strict=True) if is_numeric}
        return [name for name in names if name in numeric]

    def numbers(self, name: str) -> list[float]:
        """A column of numbers, with NaN where one is missing."""
        return self.matrix([name])[:, 0].tolist()

    def matrix(self, names: Sequence[str], *, thousands_points: bool = True, strict: bool = True) -> np.ndarray:
        """Columns of numbers (rows, columns), with NaN where one is missing.

        Args:
            names: The columns.
            thousands_points: Whether `1.250` is 1250 in a file with decimal commas.
            strict: Whether a cell that is not clearly a number raises an InputError. Otherwise it is NaN too.
        """
        numbers, done = np.empty((len(self.lines), len(names))), 0
        doubts: dict[str, Doubt] = {}
        for block in self.columns.blocks(self.require(names)):
            values, found = self.number_format.read(block, thousands_points=thousands_points)
            numbers[:, done : done + len(values)] = values.T
            doubts |= found
            done += len(values)
        if strict and doubts:
            columns = list(doubts)
            problems = [self._explain(column, doubts[column]) for column in columns[:MOST_COLUMNS_REPORTED]]
            if others := columns[MOST_COLUMNS_REPORTED:]:
                problems.append(f"{self.uri}: the columns {quoted(others)} have such cells too.")
            raise InputError(*problems)
        return numbers

    def categories(self, name: str) -> list[str]:
        """A column of names, each in its commonest spelling, with "" where one is missing."""
        codes, categories = self.coded_categories(name)
        return [categories[code] for code in codes.tolist()]

    def coded_categories(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Each row's position among the distinct values of `categories`, and those values."""
        codes, texts = self.columns.coded(self.require([name])[0])
        counts: dict[str, int] = defaultdict(int)
        for code, (text, count) in enumerate(
            zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True)
        ):
            if text in _SHEET_ERRORS:
                place = self.at(int(np.argmax(codes == code)))
                raise InputError(f"{place}: '{text}' in column '{name}' is a formula's error. Mend or empty it.")
            counts[category_name(text)] += count
        spellings: dict[str, str] = {}
        for spelling in sorted(counts, key=counts.__getitem__, reverse=True):
            spellings.setdefault(category_key(spelling), spelling)
        positions = {key: position for position, key in enumerate(spellings)}
        return np.array([positions[category_key(text)] for text in texts], int)[codes], list(spellings.values())

    def paths(self, name: str) -> list[str]:
        """A column of files, made absolute from the table's folder, with "" where there is none."""
        folder = self.uri.rpartition("/")[0] or "/"
        return ["" if is_missing(cell) else files.resolve(cell.replace("\\", "/"), folder) for cell in self.cells(name)]

    def at(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"{self.uri}, line {self.lines[row]}"

    @cached_property
    def _folded_names(self) -> dict[str, str]:
        return {column: folded(column) for column in self.columns}

    @cached_property
    def _by_folded_name(self) -> dict[str, list[str]]:
        columns = defaultdict(list)
        for column, name in self._folded_names.items():
            columns[name].append(column)
        return dict(columns)

    def _explain(self, column: str, doubt: Doubt) -> str:
        cells = self.among(doubt.rows.tolist()).cells(column)
        place, first = self.at(doubt.rows[0]), shortened(cells[0])
        if doubt.reason == "both_marks":
            return (
                f"{place}: column '{column}' has both '{first}' and '{shortened(cells[1])}' (line "
                f"{self.lines[doubt.rows[1]]}). Save numbers with a decimal point and no thousands separator."
            )
        if doubt.reason == "either_mark":
            return (
                f"{place}: the {'comma' if ',' in first else 'point'} of '{first}' in column '{column}' could mark "
                "decimals or thousands, and the rest of the file does not tell which. Save numbers without a "
                f"thousands separator, as '{re.sub('[.,]', '', first)}', or give one a fourth decimal, as '{first}0'."
            )
        count = f" ({len(cells):,} such cells: {quoted(list(dict.fromkeys(cells)))})" if len(cells) > 1 else ""
        return (
            f"{place}: '{first}' in column '{column}' is not a number{count}. Write numbers without units, < or >, "
            "and empty the cells that have no value. Or for a table input list the column under `categorical`."
        )


def read_table(uri: str, *id_columns: str) -> Table:
    """Reads a CSV, TSV, Excel or Parquet file. `book.xlsx#name` chooses a sheet.

    The header is the widest of the top rows that name one of `id_columns`.
    """
    workbook = _WORKBOOK.fullmatch(uri)
    path = workbook["path"] if workbook else uri
    if uri.lower().endswith((".xls", ".xlsb", ".ods")):
        raise InputError(f"{uri}: this kind of workbook is not read. Save it as .xlsx or as 'CSV UTF-8'.")
    try:
        size_bytes = files.size_bytes(path)
        refuse_oversize(uri, size_bytes=size_bytes)
        if workbook:
            with workbook_grids(uri, files.read_bytes(path)) as sheets:
                return _sheet_table(uri, sheets, workbook["sheet"], id_columns)
        # From S3, one request is far quicker than one for each column or buffer.
        with io.BytesIO(files.read_bytes(path)) if files.is_remote(path) else open(path, "rb", 2**20) as file:  # noqa: PTH123
            if uri.lower().endswith((".parquet", ".pq")):
                return _numbered(uri, parquet_columns(uri, file))
            headers = [_header(grid, id_columns) for grid in text_grids(uri, file, size_bytes)]
            header = max(headers, key=lambda header: header.rank)
            return _below(uri, header, id_columns, file if len(header.names) >= WIDE_TEXT_COLUMNS else None)
    except FileNotFoundError:
        raise InputError(f"{uri}: no such file. Correct the path; in a study, it starts at the study file.") from None
    except UnicodeDecodeError:
        raise InputError(f"{uri}: this is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except MemoryError:
        raise out_of_memory(uri) from None
    except RunError as error:
        raise InputError(str(error)) from None
    except (OSError, ValueError, OverflowError, NotImplementedError, csv.Error) as error:
        raise InputError(f"{uri}: cannot be read as a table ({error}). Save it again as CSV or .xlsx.") from None


def out_of_memory(uri: str) -> InputError:
    """The error for a table that is within the limits, but too large for this machine."""
    return InputError(
        f"{uri}: there is not enough memory for this table, which needs up to 40 bytes a cell. Use a larger machine, "
        "or keep only the rows and columns of this study."
    )


def parquet_table(uri: str, content: bytes) -> Table:
    """The table that the bytes of a Parquet file hold."""
    return _numbered(uri, parquet_columns(uri, io.BytesIO(content)))


def _numbered(uri: str, columns: Columns) -> Table:
    return Table(uri, columns, list(range(1, len(columns.rows) + 1)))


@dataclass(frozen=True)
class _Header:
    grid: Sheet
    line: int
    names: list[str]
    has_id: bool

    @property
    def rank(self) -> tuple[bool, int]:
        return self.has_id, len(self.names)


def _header(grid: Sheet, id_columns: Sequence[str]) -> _Header:
    wanted = set(map(folded, id_columns))
    best = _Header(grid, 0, [], has_id=False)
    for line, cells in islice(grid.rows(strict=False), LINES_ABOVE_HEADER):
        while cells and not cells[-1].strip():
            cells.pop()
        if (True, len(cells)) <= best.rank:
            continue
        names = [str(grid.cleaned(cell)) for cell in cells]
        has_id = any(len(name) <= _LONGEST_ID_COLUMN and folded(name) in wanted for name in names)
        best = max(best, _Header(grid, line, names, has_id), key=lambda header: header.rank)
    return best


def _sheet_table(uri: str, sheets: list[Sheet], chosen: str | None, id_columns: Sequence[str]) -> Table:
    headers = [_header(sheet, id_columns) for sheet in sheets if not chosen or folded(sheet.name) == folded(chosen)]
    if not headers:
        raise InputError(f"{uri}: there is no such sheet. {suggest(chosen or '', [sheet.name for sheet in sheets])}")
    if len(fitting := [header.grid.name for header in headers if header.has_id]) > 1:
        raise InputError(
            f"{uri}: the sheets {', '.join(map(repr, fitting))} each have an id column. "
            f"Name one, as in '{uri.rpartition('/')[2]}#{fitting[0]}'."
        )
    return _below(uri, max(headers, key=lambda header: header.rank), id_columns)


def _below(uri: str, header: _Header, id_columns: Sequence[str], wide_text: IO[bytes] | None = None) -> Table:
    """The table under a header. Given its file, a text is read the fast way if it can be."""
    grid, names = header.grid, header.names
    if not names:
        raise InputError(f"{uri}: the file is empty. It needs a header and a row per patient or slide.")
    if not header.has_id:
        raise no_id_column(uri, id_columns, list(filter(None, names)))
    refuse_repeated_columns(uri, names)
    split = _columns_of_lines(header, wide_text) if wide_text else None
    found, lines = split or _columns_of_rows(uri, header)
    first_cells = _texts(found[0], len(lines))
    if lines and folded(first_cells[-1]) in _TOTALS and first_cells[-1] not in first_cells[:-1]:
        raise InputError(f"{uri}, line {lines[-1]}: this row holds totals, not a patient. Remove it.")
    columns = Columns({name: column for name, column in zip(names, found, strict=True) if name}, np.arange(len(lines)))
    number_format = NumberFormat(columns, has_semicolons=grid.is_text and grid.name == ";")
    return Table(uri, columns, lines, [] if names[0] else first_cells, number_format)


def _columns_of_lines(header: _Header, file: IO[bytes]) -> tuple[list[Column], list[int]] | None:
    split = split_lines(file, header.grid.name, header.line, len(header.names))
    if split is None:
        return None
    columns, lines = split
    name, column = next((name, column) for name, column in zip(header.names, columns, strict=True) if name)
    # A row may be the header again, or empty but for its quotes.
    return split if {name, ""}.isdisjoint(_texts(column, len(lines))) else None


def _columns_of_rows(uri: str, header: _Header) -> tuple[list[Column], list[int]]:
    texts, numbers, lines = TextBuilder(), [], []
    for line, cells in _data_rows(uri, header):
        lines.append(line)
        texts.add(cells)
        if not header.grid.is_text:
            numbers.append(np.array([float(cell) if isinstance(cell, StoredNumber) else np.nan for cell in cells]))
    columns = texts.columns(len(header.names), is_raw=header.grid.is_text)
    if numbers:
        by_column = zip(columns, np.transpose(numbers), strict=True)
        columns = [column._replace(numbers=pa.array(stored)) for column, stored in by_column]
    return columns, lines


def _texts(column: Column, rows: int) -> list[str]:
    return Columns({"": column}, np.arange(rows))[""]


def _data_rows(uri: str, header: _Header) -> Rows:
    """Rows as wide as the header. In text, a short row may have lost any of its cells; in a sheet, only its last."""
    grid, width = header.grid, len(header.names)
    for line, cells in grid.rows(strict=True):
        if line <= header.line or not any(map(str.strip, cells)):
            continue
        if any(map(str.strip, cells[width:])) or (grid.is_text and len(cells) < width):
            quoting = f"quote a cell that holds {grid.name!r}, keep the {grid.name!r} of an empty cell, "
            raise InputError(
                f"{uri}, line {line}: it has {len(cells)} cells and the header {width}. "
                f"Name every column, {quoting if grid.is_text else ''}and remove notes below the table."
            )
        row = cells if len(cells) == width else cells[:width] + [""] * (width - len(cells))
        if any(grid.cleaned(cell) != name for cell, name in zip(row, header.names, strict=True)):
            yield line, row


def no_id_column(uri: str, wanted: Sequence[str], found: list[str]) -> InputError:
    """The error for a table that has none of the wanted columns."""
    found = [shortened(name) for name in found]
    if len(wanted) == 1:
        return InputError(f"{uri}: there is no column '{wanted[0]}'. {suggest(wanted[0], found)}")
    return InputError(
        f"{uri}: there is no id column called {', '.join(map(repr, wanted))}. Name or rename yours. "
        f"{suggest(wanted[0], found)}"
    )
