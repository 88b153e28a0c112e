"""A row of print, and the cells in it."""

import re
from typing import NamedTuple

_RULE = re.compile(r"[|│┃║]")
# Typists put two spaces after a sentence.
_WORDS_BETWEEN_GAPS = re.compile(r"\S+(?:(?: |(?<=[.,;?])  )\S+)*")


class Cell(NamedTuple):
    """Words between wide gaps. Its edges are in any unit that its neighbours above and below share."""

    text: str
    left: float
    right: float


class Row(NamedTuple):
    """A row's text, with tabs at its wide gaps, and its cells. An empty row parts paragraphs."""

    text: str
    cells: tuple[Cell, ...] = ()


def is_ruled(text: str) -> bool:
    """Whether a row parts its cells with upright strokes."""
    return bool(_RULE.search(text))


def typed_row(text: str) -> Row:
    """Cuts a row of plain text at its upright strokes, else at its tabs, else at two or more spaces."""
    if is_ruled(text):
        parts = _RULE.split(text)
        if not parts[0].strip() and not parts[-1].strip() and len(parts) > 2:
            parts = parts[1:-1]
    elif "\t" in text:
        parts = text.split("\t")
    else:
        return Row(text, tuple(Cell(cell[0], *cell.span()) for cell in _WORDS_BETWEEN_GAPS.finditer(text)))
    return Row(text, tuple(Cell(part.strip(), place, place + 1) for place, part in enumerate(parts) if part.strip()))


def lone_row(text: str) -> list[Row]:
    """Returns a text as a row between two empty rows, so that it becomes a separate line."""
    return [Row(""), Row(text), Row("")]
