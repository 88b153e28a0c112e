"""The CSV files that a run leaves for people."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from raypath.storage import files

_FORMULA = re.compile(r"'*([=@\t\r]|[+-](?![+-]*$|[\d.]+$))")


def write_csv(uri: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes rows as `csv_bytes` spells them, or with no rows removes the file."""
    if rows:
        files.write_bytes(uri, csv_bytes(rows))
    else:
        files.remove_file(uri)


def csv_bytes(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Rows under a header of their keys. Text that a spreadsheet would run gets a leading apostrophe."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column, "")) for column in columns] for row in rows)
    return content.getvalue().encode()


def as_written(cell: str) -> str:
    """Takes back the apostrophe that `write_csv` added."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.7g}"
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"
    return value
