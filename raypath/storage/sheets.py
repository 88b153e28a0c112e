"""Writes the CSV files of results, which people open in spreadsheets."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from raypath.storage import files

# The start of text that a spreadsheet would run as a formula, after any apostrophes. A signed number is not one.
_FORMULA = re.compile(r"'*([=@\t\r]|[+-](?![+-]*$|[\d.]+$))")


def write_csv(uri: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes rows as a CSV file, or removes the file if there are no rows."""
    if rows:
        files.write_bytes(uri, csv_bytes(rows))
    else:
        files.remove_file(uri)


def csv_bytes(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Returns rows as CSV under a header of their keys. Text that a spreadsheet would run gets an apostrophe first."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    writer.writerow(map(_format_cell, columns))
    writer.writerows([_format_cell(row.get(column, "")) for column in columns] for row in rows)
    return content.getvalue().encode()


def unescape_cell(cell: str) -> str:
    """Returns a CSV cell without the apostrophe that `write_csv` put before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _format_cell(value: Any) -> Any:
    """Returns a value as it is written: a float to seven digits, NaN as nothing, a formula after an apostrophe."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.7g}"
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"
    return value
