"""Text, workbook and Parquet files to cells of text. Sizes are checked before anything is unpacked."""

import csv
import datetime
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from raypath.errors import InputError
from raypath.storage.sheets import as_written

MAX_BYTES = 2**30
MAX_CELLS = 50_000_000
_SEPARATORS = ",\t;|"
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')

Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Grid:
    """One sheet of a workbook, or a text split at one separator.

    Attributes:
        name: The sheet's name, or the separator.
        rows: Gives each row with its line number. Only with `strict=True` does it refuse doubtful cells.
    """

    name: str
    rows: Callable[..., Rows]


def refuse_oversize(uri: str, *, size_bytes: int = 0, cells: int = 0) -> None:
    """Raises an InputError for a table beyond the limits."""
    if size_bytes > MAX_BYTES or cells > MAX_CELLS:
        raise InputError(
            f"{uri}: a table may hold up to {MAX_CELLS:,} cells and {MAX_BYTES / 2**30:g} GiB, unpacked. "
            "Keep only the rows and columns of this study."
        )


def text_grids(uri: str, content: bytes) -> list[Grid]:
    """The text as each usual separator would split it."""
    refuse_oversize(uri, cells=content.count(b"\n") + max(content.count(mark.encode()) for mark in _SEPARATORS))
    text = content.decode("utf-8-sig")
    csv.field_size_limit(MAX_BYTES)  # with the wrong separator, a whole line is one field
    return [Grid(separator, partial(_text_rows, text, separator)) for separator in _SEPARATORS]


def _text_rows(text: str, separator: str, *, strict: bool) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)
    for row in reader:
        yield reader.line_num, [as_written(cell.strip()) for cell in row]


def parquet_columns(uri: str, content: bytes) -> dict[str, list[str]]:
    """The columns that hold one value a row."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    about = pq.read_metadata(pa.BufferReader(content))
    size_bytes = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    refuse_oversize(uri, size_bytes=size_bytes, cells=about.num_rows * about.num_columns)
    flat = [field.name for field in about.schema.to_arrow_schema() if not pa.types.is_nested(field.type)]
    # Text that repeats is stored once, and must stay so: spelled out, it could pass any limit.
    stored = pq.ParquetFile(pa.BufferReader(content), read_dictionary=flat).read(flat)
    columns: dict[str, list[str]] = {}
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        cells = columns[name.strip()] = []
        for chunk in column.chunks:
            coded = chunk if pa.types.is_dictionary(chunk.type) else chunk.cast(pa.string()).dictionary_encode()
            texts = [(text or "").strip() for text in coded.dictionary.cast(pa.string()).to_pylist()]
            cells += ["" if code is None else texts[code] for code in coded.indices.to_pylist()]
    return columns


@contextmanager
def workbook_grids(uri: str, content: bytes) -> Iterator[list[Grid]]:
    """The sheets of an Excel workbook."""
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            refuse_oversize(uri, size_bytes=sum(part.file_size for part in archive.infolist()))
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it would not save
            # Programs that cannot calculate store 0 as a formula's value, and ask Excel to mend that.
            zeros_stand_in = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only, keep_links=False)
                for data_only in (True, False)
            )
            yield [
                Grid(
                    sheet.title, partial(_sheet_rows, uri, sheet, formulas[sheet.title], zeros_stand_in=zeros_stand_in)
                )
                for sheet in values.worksheets
            ]
    except (zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError) as error:
        raise InputError(
            f"{uri}: this workbook is damaged, has a password or is of an older kind ({error}). Save it again as .xlsx."
        ) from None


def _sheet_rows(uri: str, values: Any, formulas: Any, *, zeros_stand_in: bool, strict: bool) -> Rows:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs state them wrongly
    merged_until, carried = _merged_down(values), {}
    count = 0
    for line, (row, sources) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        refuse_oversize(uri, cells=(count := count + max(len(row), 1)))
        cells = [_shown(cell) for cell in row]
        for position, (cell, source) in enumerate(zip(row, sources, strict=True)):
            stored = cell.data_type == "str" if cell.value is None else not (zeros_stand_in and cell.value == 0)
            if strict and source.data_type == "f" and not stored:
                raise InputError(
                    f"{uri}: cell {source.coordinate} of sheet '{values.title}' is a formula whose result was not "
                    "saved. Open the workbook in a spreadsheet program and save it again."
                )
            if (line, position) in merged_until:
                carried[position] = cells[position], merged_until[line, position]
        for position, (text, last_line) in carried.items():
            if line <= last_line:
                cells += [""] * (position + 1 - len(cells))
                cells[position] = text
        yield line, cells


def _merged_down(sheet: Any) -> dict[tuple[int, int], int]:
    """The last line that each merged cell spans, by its first line and position. Streamed sheets do not tell."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:
        ranges = [range_boundaries(found.decode()) for found in _MERGED.findall(source.read())]
    return {(top, left - 1): bottom for left, top, _, bottom in ranges}


def _shown(cell: Any) -> str:
    """A cell's value as text: 7 is `7`, or `007` if its format pads it so."""
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float() if value == int(value):
            digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format or "") else 1
            return f"{int(value):0{digits}d}"
        case float():
            return f"{value:.15g}"  # Excel's own precision
        case datetime.datetime():
            return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value).strip()
