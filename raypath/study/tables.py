"""Tables as users save them, read with every cell as text."""

import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice

from raypath.errors import InputError
from raypath.storage import files
from raypath.strict import suggest

MAX_TABLE_BYTES = 2**30
_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 50
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "--", "'--", "[not available]", "[unknown]", "[not evaluated]"}
_INVISIBLE = re.compile("[\\xad\\u200b-\\u200f\\u2060\\ufeff]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")


def folded(text: str) -> str:
    """Text without the differences of letter case and spacing that typing brings."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).casefold().split())


def is_missing(cell: str) -> bool:
    """Whether a cell is empty or holds a usual word for that. Never asked of an id."""
    return cell.casefold() in _MISSING


def is_number(cell: str) -> bool:
    """Whether a cell holds a number, with a decimal point or comma."""
    return _NUMBER.fullmatch(cell) is not None


@dataclass(frozen=True)
class Table:
    """Columns of text, with the line of the file that each row came from."""

    uri: str
    columns: dict[str, list[str]]
    lines: list[int]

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
        spelling: dict[str, str] = {}
        for cell, _ in Counter(cells).most_common():
            spelling.setdefault(folded(cell), cell)
        return [spelling[folded(cell)] for cell in cells]

    def paths(self, name: str) -> list[str]:
        """A column of files, made absolute from the table's folder, with "" where there is none."""
        folder = self.uri.rpartition("/")[0] or "/"
        return ["" if is_missing(cell) else files.resolve(cell.replace("\\", "/"), folder) for cell in self.cells(name)]

    def at(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"{self.uri}, line {self.lines[row]}"


def read_table(uri: str, id_column: str) -> Table:
    """Reads a CSV, TSV or Parquet file. The header is the first row that names `id_column`."""
    if uri.lower().endswith((".xlsx", ".xls", ".ods")):
        raise InputError(f"{uri}: workbooks are not read. Save the sheet as 'CSV UTF-8'.")
    try:
        if files.size_bytes(uri) > MAX_TABLE_BYTES:
            raise InputError(f"{uri}: a table may hold up to 1 GiB. Keep only the rows and columns of this study.")
        content = files.read_bytes(uri)
        if uri.lower().endswith((".parquet", ".pq")):
            return parquet_table(uri, content)
        return _text_table(uri, content.decode("utf-8-sig"), id_column)
    except FileNotFoundError:
        raise InputError(f"{uri}: no such file. Correct the path; a relative one starts at the study file.") from None
    except UnicodeDecodeError:
        raise InputError(f"{uri}: this is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (OSError, ValueError, NotImplementedError, csv.Error) as error:
        raise InputError(f"{uri}: cannot be read as a table ({error}). Save it again as CSV or Parquet.") from None


def parquet_table(uri: str, content: bytes) -> Table:
    """The table that the bytes of a Parquet file hold."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    stored = pq.ParquetFile(pa.BufferReader(content)).read()
    columns = {
        name.strip(): [(cell or "").strip() for cell in column.cast(pa.string()).to_pylist()]
        for name, column in zip(stored.column_names, stored.columns, strict=True)
        if not pa.types.is_nested(column.type)
    }
    return Table(uri, columns, list(range(1, stored.num_rows + 1)))


def _text_table(uri: str, text: str, id_column: str) -> Table:
    separator, header_row = _find_header(uri, text, id_column)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    header = [name.strip() for name in next(islice(reader, header_row, None))]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{uri}: the column '{repeated[0]}' appears twice. Rename or remove one.")
    named = max(position for position, name in enumerate(header) if name) + 1
    rows, lines = [], []
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells[named:]) or (any(cells) and len(cells) < named):
            raise InputError(
                f"{uri}, line {reader.line_num}: it has {len(cells)} cells and the header {named}. Quote a cell "
                f"that holds {separator!r}, keep the {separator!r} of an empty cell, and remove notes below the table."
            )
        if any(cells) and cells != header:
            rows.append(cells)
            lines.append(reader.line_num)
    return Table(uri, {name: [row[position] for row in rows] for position, name in enumerate(header) if name}, lines)


def _find_header(uri: str, text: str, id_column: str) -> tuple[str, int]:
    """The separator and row number that give the widest header with the id column in it."""
    top = "".join(islice(io.StringIO(text, newline=""), _LINES_ABOVE_HEADER))
    candidates = [
        (separator, number, [cell.strip() for cell in row if cell.strip()])
        for separator in _SEPARATORS
        for number, row in enumerate(
            csv.reader(io.StringIO(top, newline=""), delimiter=separator, skipinitialspace=True)
        )
    ]
    if not any(names for _, _, names in candidates):
        raise InputError(f"{uri}: the file is empty. It needs a header and a row per patient or slide.")
    separator, number, names = max(
        candidates, key=lambda found: (folded(id_column) in map(folded, found[2]), len(found[2]))
    )
    if folded(id_column) not in map(folded, names):
        raise InputError(f"{uri}: there is no column '{id_column}'. {suggest(id_column, names)}")
    return separator, number
