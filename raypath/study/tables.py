"""Tables as users save them, read with every cell as text."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice

from raypath.errors import InputError, RunError
from raypath.storage import files
from raypath.strict import suggest
from raypath.study.table_formats import Grid, parquet_columns, refuse_oversize, text_grids, workbook_grids

_WORKBOOK = re.compile(r"(?P<path>.*\.xls[xm])(#(?P<sheet>[^/]+))?", re.IGNORECASE)
_LINES_ABOVE_HEADER = 50
_MISSING = {
    *("", "na", "n/a", "#n/a", "<na>", "nan", "null", ".", "--", "'--", "not reported"),
    *("[not available]", "[not applicable]", "[not evaluated]", "[unknown]", "[discrepancy]", "[pending]"),
}
_SHEET_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}
_TOTALS = {"total", "totals", "grand total"}
_INVISIBLE = re.compile("[\\x00\\xad\\u200b-\\u200f\\u2060\\ufeff]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")


def folded(text: str) -> str:
    """Text without the differences of letter case and spacing that typing brings."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).casefold().split())


def level_of(column: str, category: str) -> int:
    """The number that stands for one category of a column."""
    return files.hashed(f"{folded(column)}\0{folded(category)}")


def is_missing(cell: str) -> bool:
    """Whether a cell is empty or holds a usual word for that. Never asked of an id."""
    return cell.casefold() in _MISSING


def is_number(cell: str) -> bool:
    """Whether a cell holds a number, with a decimal point or comma."""
    return _NUMBER.fullmatch(cell) is not None


@dataclass(frozen=True)
class Table:
    """Columns of text, with the line of the file that each row came from.

    `row_names` are the cells of a first column that has no name, as pandas and R write it.
    """

    uri: str
    columns: dict[str, list[str]]
    lines: list[int]
    row_names: list[str] = field(default_factory=list)

    def find(self, name: str) -> str | None:
        """The column of that name, whatever its letter case."""
        if name in self.columns:
            return name
        found = [column for column in self.columns if folded(column) == folded(name)]
        if len(found) > 1:
            raise InputError(f"{self.uri}: the columns {found} could each be '{name}'. Rename or remove one.")
        return found[0] if found else None

    def cells(self, name: str) -> list[str]:
        """A column that must exist."""
        column = self.find(name)
        if column is None:
            raise InputError(f"{self.uri}: there is no column '{name}'. {suggest(name, list(self.columns))}")
        return self.columns[column]

    def matching(self, pattern: str) -> list[str]:
        """The columns that a name with `*` wildcards covers."""
        literal = folded(pattern).replace("[", "[[]").replace("?", "[?]")
        return [column for column in self.columns if fnmatchcase(folded(column), literal)]

    def numbers(self, name: str) -> list[float]:
        """A column of numbers, with NaN where one is missing."""
        cells = self.cells(name)
        present = [(row, cell) for row, cell in enumerate(cells) if not is_missing(cell)]
        if odd := [(row, cell) for row, cell in present if not is_number(cell)]:
            row, cell = odd[0]
            raise InputError(
                f"{self.at(row)}: '{cell}' in column '{name}' is not a number ({len(odd)} such cells). "
                "Write numbers without units, or for a table input list the column under `categorical`."
            )
        commas = [(row, cell) for row, cell in present if "," in cell]
        if commas and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for _, cell in commas):
            row, cell = commas[0]
            raise InputError(
                f"{self.at(row)}: the comma of '{cell}' in column '{name}' could mark decimals or thousands. "
                "Save numbers with a decimal point and no thousands separator."
            )
        if commas and (points := [(row, cell) for row, cell in present if "." in cell]):
            raise InputError(
                f"{self.at(commas[0][0])}: column '{name}' has both '{commas[0][1]}' and '{points[0][1]}'. "
                "Save numbers with a decimal point and no thousands separator."
            )
        return [float("nan") if is_missing(cell) else float(cell.replace(",", ".")) for cell in cells]

    def categories(self, name: str) -> list[str]:
        """A column of names, each in its commonest spelling, with "" where one is missing."""
        cells = ["" if is_missing(cell) else re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell) for cell in self.cells(name)]
        if broken := [row for row, cell in enumerate(cells) if cell in _SHEET_ERRORS]:
            raise InputError(
                f"{self.at(broken[0])}: '{cells[broken[0]]}' in column '{name}' is a formula's error. Mend or empty it."
            )
        spelling: dict[str, str] = {}
        for cell, _ in Counter(cells).most_common():
            spelling.setdefault(folded(cell).removesuffix("."), cell)
        return [spelling[folded(cell).removesuffix(".")] for cell in cells]

    def paths(self, name: str) -> list[str]:
        """A column of files, made absolute from the table's folder, with "" where there is none."""
        folder = self.uri.rpartition("/")[0] or "/"
        return ["" if is_missing(cell) else files.resolve(cell.replace("\\", "/"), folder) for cell in self.cells(name)]

    def at(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"{self.uri}, line {self.lines[row]}"


def read_table(uri: str, *id_columns: str) -> Table:
    """Reads a CSV, TSV, Excel or Parquet file. `book.xlsx#name` chooses a sheet.

    The header is the widest of the top rows that name one of `id_columns`.
    """
    workbook = _WORKBOOK.fullmatch(uri)
    path = workbook["path"] if workbook else uri
    if uri.lower().endswith((".xls", ".xlsb", ".ods")):
        raise InputError(f"{uri}: this kind of workbook is not read. Save it as .xlsx or as 'CSV UTF-8'.")
    try:
        refuse_oversize(uri, size_bytes=files.size_bytes(path))
        content = files.read_bytes(path)
        if uri.lower().endswith((".parquet", ".pq")):
            return parquet_table(uri, content)
        if workbook:
            with workbook_grids(uri, content) as sheets:
                return _sheet_table(uri, sheets, workbook["sheet"], id_columns)
        best = max((_header(grid, id_columns) for grid in text_grids(uri, content)), key=lambda header: header.rank)
        return _below(uri, best, id_columns, separator=best.grid.name)
    except FileNotFoundError:
        raise InputError(f"{uri}: no such file. Correct the path; in a study, it starts at the study file.") from None
    except UnicodeDecodeError:
        raise InputError(f"{uri}: this is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except RunError as error:
        raise InputError(str(error)) from None
    except (OSError, ValueError, OverflowError, NotImplementedError, csv.Error) as error:
        raise InputError(f"{uri}: cannot be read as a table ({error}). Save it again as CSV or .xlsx.") from None


def parquet_table(uri: str, content: bytes) -> Table:
    """The table that the bytes of a Parquet file hold."""
    columns = parquet_columns(uri, content)
    return Table(uri, columns, list(range(1, max(map(len, columns.values()), default=0) + 1)))


@dataclass(frozen=True)
class _Header:
    grid: Grid
    line: int
    names: list[str]
    has_id: bool

    @property
    def rank(self) -> tuple[bool, int]:
        return self.has_id, len(self.names)


def _header(grid: Grid, id_columns: Sequence[str]) -> _Header:
    wanted = set(map(folded, id_columns))
    candidates = [_Header(grid, 0, [], has_id=False)]
    for line, cells in islice(grid.rows(strict=False), _LINES_ABOVE_HEADER):
        names = _without_empty_end(cells)
        candidates.append(_Header(grid, line, names, has_id=not wanted.isdisjoint(map(folded, names))))
    return max(candidates, key=lambda header: header.rank)


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max((position + 1 for position, cell in enumerate(cells) if cell), default=0)]


def _sheet_table(uri: str, sheets: list[Grid], chosen: str | None, id_columns: Sequence[str]) -> Table:
    headers = [_header(sheet, id_columns) for sheet in sheets if not chosen or folded(sheet.name) == folded(chosen)]
    if not headers:
        raise InputError(f"{uri}: there is no such sheet. {suggest(chosen or '', [sheet.name for sheet in sheets])}")
    if len(fitting := [header.grid.name for header in headers if header.has_id]) > 1:
        raise InputError(
            f"{uri}: the sheets {', '.join(map(repr, fitting))} each have an id column. "
            f"Name one, as in '{uri.rpartition('/')[2]}#{fitting[0]}'."
        )
    return _below(uri, max(headers, key=lambda header: header.rank), id_columns, separator=None)


def _below(uri: str, header: _Header, id_columns: Sequence[str], separator: str | None) -> Table:
    """The rows under a header. In text, a short row may have lost any of its cells; in a sheet, only its last."""
    names, width = header.names, len(header.names)
    if not names:
        raise InputError(f"{uri}: the file is empty. It needs a header and a row per patient or slide.")
    if not header.has_id:
        raise no_id_column(uri, id_columns, list(filter(None, names)))
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{uri}: the column '{repeated[0]}' appears twice. Rename or remove one.")
    rows, lines = [], []
    for line, cells in header.grid.rows(strict=True):
        if line <= header.line or not any(cells):
            continue
        if any(cells[width:]) or (separator and len(cells) < width):
            quoting = f"quote a cell that holds {separator!r}, keep the {separator!r} of an empty cell, "
            raise InputError(
                f"{uri}, line {line}: it has {len(cells)} cells and the header {width}. "
                f"Name every column, {quoting if separator else ''}and remove notes below the table."
            )
        if cells[:width] != names:
            rows.append(cells[:width] + [""] * (width - len(cells)))
            lines.append(line)
            refuse_oversize(uri, cells=len(rows) * width)
    if rows and folded(rows[-1][0]) in _TOTALS and rows[-1][0] not in (row[0] for row in rows[:-1]):
        raise InputError(f"{uri}, line {lines[-1]}: this row holds totals, not a patient. Remove it.")
    columns = {name: [row[position] for row in rows] for position, name in enumerate(names) if name}
    return Table(uri, columns, lines, row_names=[] if names[0] else [row[0] for row in rows])


def no_id_column(uri: str, wanted: Sequence[str], found: list[str]) -> InputError:
    """The error for a table that has none of the wanted columns."""
    if len(wanted) == 1:
        return InputError(f"{uri}: there is no column '{wanted[0]}'. {suggest(wanted[0], found)}")
    return InputError(
        f"{uri}: there is no id column called {', '.join(map(repr, wanted))}. Name or rename yours. "
        f"{suggest(wanted[0], found)}"
    )
