"""Turns tables into text: a line for each row, in which every value follows its column's heading."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from raypath.reports.cleaning.table_identifiers import (
    is_clinical,
    is_identifier_label,
    names_tests,
    starts_clinical,
    without_identifiers,
)
from raypath.reports.cleaning.ticks import BOX, ticked_in
from raypath.reports.document import TICKED, UNTICKED
from raypath.reports.rows import Cell, Row, is_ruled, lone_row

_MIN_COLUMNS = 3  # two are labels and their values, which read well as they stand
_MAX_COLUMNS = 40
_MAX_HEADING_WORDS = 7
_MAX_UNALIGNED_WORDS = 4
_RULE_ROW = re.compile(r"[\s|+:=_\u2500-\u257f-]*")
_SIGNS = re.compile(r"\+{1,4}|-")
_RESULT = re.compile(
    r"""(?ix) (?:pos|neg|positive|negative|equivocal|present|absent|yes|no|none|not|strong|moderate|weak|intact|lost
    | (?:un)?involved|free|benign|left|right|n/a|(?:i{1,3}|iv)[a-c]?|[ypc]{0,2}[tnm][0-4x][a-d]?)\b
    | [<>≤≥~]?\ ?\d | [+-]+$"""
)
_SCALE = re.compile(r"(?i)\b(?:stag(?:e|ing)|grade|gleason|fuhrman|figo|tnm)\b|^[ypc]{0,2}[tnm]$|\([ypc]{0,2}[tnm]\)")
_USUAL_HEADING = re.compile(
    r"""(?ix) (?:bio)?markers? | tests? | antibody | stain | gene | specimen
    | results? | status | interpretation | intensity | score | percent\w*"""
)
_SENTENCE_END = re.compile(r"(?:\w{5}\.|[,;])$")
_LIST_MARK = re.compile(r"\(?[A-Za-z\d]\d?[.)]|[-•*·]")
_LABELLED = re.compile(r"[^\W\d][^:]*: *\S")
_TICKS = (TICKED, "X", "x")


def is_result(text: str) -> bool:
    """Whether a cell starts like a value, such as "Negative" or "3/12", and not like a label."""
    return bool(_RESULT.match(text))


@dataclass
class _Table:
    """Rows whose cells stand under one another. `rows` has them as they were read, with any empty rows and rules."""

    columns: list[Cell]
    grid: list[list[str]]
    rows: list[Row]

    def add(self, row: Row) -> bool:
        """Adds a row if its cells fit the columns, and returns whether it did."""
        cells = row.cells
        has_corner = len(self.grid) == 1 and len(cells) > 1 and cells[0].right <= self.columns[0].left
        columns = [cells[0], *self.columns] if has_corner else list(self.columns)
        places = _places(cells, columns)
        if places is None or self._starts_anew(row):
            return False
        if has_corner:
            self.grid[0].insert(0, "")
        texts = [""] * len(columns)
        for place, cell in zip(places, cells, strict=True):
            texts[place] = cell.text
            columns[place] = Cell("", min(columns[place].left, cell.left), max(columns[place].right, cell.right))
        if self._is_wrapped(texts):
            self.grid[-1] = [f"{above} {below}".strip() for above, below in zip(self.grid[-1], texts, strict=True)]
        elif len(cells) == 1 and not BOX.search(row.text):
            return False
        else:
            self.grid.append(texts)
        self.columns = columns
        self.rows.append(row)
        return True

    def _starts_anew(self, row: Row) -> bool:
        """Whether a row that fits is the header of another table, or labelled fields."""
        if is_ruled(row.text) != is_ruled(self.rows[0].text):
            return True
        if len(self.grid) > 1 and BOX.search(self.grid[-1][0]) and not BOX.search(row.text):
            return True
        texts = [cell.text for cell in row.cells]
        if _are_fields(texts) or (len(texts) > 1 and texts[0].endswith(":") and len(texts) < len(self.columns)):
            return True
        if len(texts) > 1 and all(map(is_identifier_label, texts)):
            return True
        is_first_gap = len(self.grid) > 1 and not self.rows[-1].cells and bool(self.rows[1].cells)
        if any(map(is_result, texts)):
            return is_first_gap and self._has_heading_under_results(texts)
        return is_first_gap or sum(bool(_USUAL_HEADING.fullmatch(text)) for text in texts) > 1

    def _has_heading_under_results(self, texts: list[str]) -> bool:
        """Whether a row such as "Nodes | Positive | Total" has no numbers, and a plain word under a result."""
        if len(texts) != len(self.columns) or any(text[0].isdigit() for text in texts):
            return False
        pairs = zip(self.grid[-1][1:], texts[1:], strict=True)
        return any(is_result(above) and not is_result(text) for above, text in pairs)

    def is_regular(self) -> bool:
        """Whether this is a table, and not text with chance gaps: its columns keep apart, or hold short results."""
        if all(left.right <= right.left for left, right in pairwise(self.columns)):
            return True
        are_short = all(len(cell.split()) <= _MAX_UNALIGNED_WORDS for row in self.grid for cell in row)
        return are_short and _holds_results(self.grid)

    def _is_wrapped(self, texts: list[str]) -> bool:
        """Whether a row holds only the second lines of the cells above it."""
        filled = [text for text in texts if text]
        if not self.rows[-1].cells or _is_rule(self.rows[-1]) or BOX.search("".join(filled)):
            return False
        if not texts[0]:
            return len(filled) == 1 or not any(map(is_result, filled))
        if len(texts) < _MIN_COLUMNS or self.grid[-1][0].endswith(":"):
            return False  # a value that is too long for its row goes on under its label
        starts_small = texts[0][0].islower() and self.grid[-1][0][:1].isupper() and texts[0].isalpha()
        return (starts_small or texts[0][0] == "(") and not any(map(is_result, filled))


def with_tables_as_text(rows: Sequence[Row], removed: Counter[str]) -> Iterator[Row]:
    """Replaces each row of a table with one line, such as "Marker ER: Result Positive, Cells 95%"."""
    table = None
    rows = [_with_list_mark_joined(row) for row in rows]
    for position, row in enumerate(rows):
        if table and _is_rule(row):
            table.rows.append(row)
            continue
        if table and (table.add(row) or _add_subheading(table, row, rows[position + 1 : position + 2])):
            continue
        if table:
            yield from _written(table, removed)
        texts = [cell.text for cell in row.cells]
        if 1 < len(texts) <= _MAX_COLUMNS and not _are_fields(texts) and not _is_rule(row):
            table = _Table(list(row.cells), [texts], [row])
        else:
            table = None
            [kept] = without_identifiers([""] * len(texts), [texts], removed)
            yield row if kept == texts and not is_ruled(row.text) else _with_tabs(kept, row.cells)
    if table:
        yield from _written(table, removed)


def _with_list_mark_joined(row: Row) -> Row:
    """Joins a list mark such as "A." to the item after it, since the mark is not a column."""
    if len(row.cells) < 2 or is_ruled(row.text) or not _LIST_MARK.fullmatch(row.cells[0].text):
        return row
    mark, first, *others = row.cells
    return Row(row.text, (Cell(f"{mark.text} {first.text}", mark.left, first.right), *others))


def _with_tabs(texts: list[str], cells: tuple[Cell, ...] = ()) -> Row:
    return Row("\t".join(filter(None, texts)), cells)


def _is_rule(row: Row) -> bool:
    """Whether a row is empty or only draws a line. Cells that each hold a stain's "+" or "-" are results."""
    if len(row.cells) > 1 and all(_SIGNS.fullmatch(cell.text) for cell in row.cells):
        return False
    return bool(_RULE_ROW.fullmatch(row.text))


def _add_subheading(table: _Table, row: Row, following: Sequence[Row]) -> bool:
    """Adds a row that has only its first cell if the table goes on under it, and returns whether it did."""
    if len(row.cells) != 1 or len(table.columns) < _MIN_COLUMNS or not following or not table.rows[-1].cells:
        return False
    below = following[0].cells
    goes_on = len(below) == len(table.columns) and any(is_result(cell.text) for cell in below)
    if not goes_on or row.cells[0].left >= table.columns[0].right or _places(below, table.columns) is None:
        return False
    table.grid.append([row.cells[0].text] + [""] * (len(table.columns) - 1))
    table.rows.append(row)
    return True


def _are_fields(texts: list[str]) -> bool:
    """Whether a row brings its own labels, as in "Size: 2 cm   Grade: 3"."""
    labels = sum(text.endswith(":") for text in texts)
    return bool(texts and _LABELLED.match(texts[0])) or 1 < labels < len(texts)


def _places(cells: Sequence[Cell], columns: Sequence[Cell]) -> list[int] | None:
    """The column of each cell, or None if two share a column or one runs across several."""
    if len(cells) > len(columns):
        return None
    places = []
    for position, cell in enumerate(cells):
        distances = [max(column.left - cell.right, cell.left - column.right) for column in columns]
        if len(cells) == len(columns):
            # Tabs and centring shift a cell, and a full row leaves no doubt.
            places.append(position)
        elif len(overlapped := [place for place, distance in enumerate(distances) if distance < 0]) > 1:
            if len(cells) == 1 or len(overlapped) > 2:
                return None
            places.append(overlapped[0])
        else:
            places.append(distances.index(min(distances)))
    return places if len(set(places)) == len(places) else None


def _has_header(grid: list[list[str]]) -> bool:
    """Whether a table's first row holds the headings of its columns."""
    first, *body = grid
    if not body or BOX.search("".join(first)):
        return False
    headings = [heading for heading in first if heading]
    if any(len(heading.split()) > _MAX_HEADING_WORDS or _SENTENCE_END.search(heading) for heading in headings):
        return False
    if 0 < sum(heading.endswith(":") for heading in headings) < len(headings):
        return False
    if len(first) < _MIN_COLUMNS:
        are_questions = all(any(BOX.match(row[place]) for row in body) for place in range(len(first)))
        if any(map(is_identifier_label, first)):
            has_labels_below = all(starts_clinical(row[0]) or is_identifier_label(row[0]) for row in body)
            if has_labels_below and not starts_clinical(first[-1]):
                return False  # labels beside their values, of which the first is a name
            return all(is_identifier_label(cell) or (is_clinical(cell) and not is_result(cell)) for cell in first)
        if len(body) == 1 and _are_markers_over_results(first, body[0]):
            return True
        return are_questions or all(_SCALE.search(cell) and len(cell.split()) == 1 for cell in first)
    for place, heading in enumerate(first):
        below = [row[place] for row in body if row[place]]
        # "Positive" may head a column of counts or of ticks, but not one of other such words.
        if is_result(heading) and (not heading[0].isalpha() or any(_is_result_word(cell) for cell in below)):
            return False
        if heading in below:
            return False
    return not _are_pairs(grid)


def _are_markers_over_results(first: list[str], second: list[str]) -> bool:
    """Whether two rows read like "ER | PR" above "Positive | Negative"."""
    are_markers = all(is_clinical(cell) and not is_result(cell) for cell in first)
    return are_markers and all(is_result(cell) and " " not in cell for cell in second)


def _are_pairs(grid: list[list[str]]) -> bool:
    """Whether labels and values take turns along each row, as in "Size | 4 cm | Grade | 2"."""
    first = grid[0]
    if len(first) % 2 or len(first) < _MIN_COLUMNS:
        return False
    if any(_USUAL_HEADING.fullmatch(cell) or is_identifier_label(cell) for cell in first[1::2]):
        return False
    later_labels = [cell for row in grid[1:] for cell in row[2::2] if cell]
    recognised = sum(is_clinical(cell) or is_identifier_label(cell) for cell in later_labels)
    return not any(map(is_result, later_labels)) and 0 < len(later_labels) <= 2 * recognised


def _is_result_word(cell: str) -> bool:
    return is_result(cell) and cell[0].isalpha()


def _written(table: _Table, removed: Counter[str]) -> Iterator[Row]:
    """Yields a finished table as lines of text without identifiers, or its rows unchanged if it is no real table."""
    is_about_people = any(map(is_identifier_label, table.grid[0]))
    is_regular = table.is_regular()
    has_header = (is_regular or is_about_people) and _has_header(table.grid)
    header = [heading.rstrip(": ") for heading in table.grid[0]] if has_header else [""] * len(table.columns)
    given = table.grid[1:] if has_header else table.grid
    if len(given) > 1 and names_tests(header):
        header[0] = ""
    body = without_identifiers(header, given, removed)
    has_boxes = any(BOX.search(row.text) for row in table.rows)
    holds_findings = is_regular and len(body) > 1 and _holds_results(body) and not has_boxes
    if not has_boxes and _are_pairs(table.grid):
        for row in body:
            pairs = zip(row[::2], row[1::2], strict=True)
            yield from lone_row(", ".join(": ".join(filter(None, pair)) for pair in pairs if any(pair)))
    elif has_header or (holds_findings and len(header) >= _MIN_COLUMNS):
        label = ""
        for row, given_row in zip(body, given, strict=True):
            if given_row[0] or BOX.search(label):  # or else the label above spans this row too
                label = row[0]
            yield from lone_row(_line(header, [label, *row[1:]], removed))
    elif holds_findings or body != given or is_ruled(table.rows[0].text):
        yield from map(_with_tabs, body)
        yield Row("")
    else:
        yield from table.rows


def _holds_results(body: list[list[str]]) -> bool:
    return any(is_result(cell) for row in body for cell in row[1:])


def _line(header: list[str], row: list[str], removed: Counter[str]) -> str:
    """Writes one row of a table, with each value after its heading."""
    label, *values = row
    # Masking finds a stage or a grade by the word before it, so nothing may come between the two.
    if any(header[1:]) and _SCALE.search(label) and not is_result(label) and any(values):
        header = ["", *(f"{heading} {label.rstrip(':')}:".strip() for heading in header[1:])]
        label = ""
    findings = [_finding(heading, value, removed) for heading, value in zip(header[1:], values, strict=True)]
    rest = ", ".join(filter(None, findings))
    first = _finding("" if is_identifier_label(header[0]) else header[0], label.rstrip(": "), removed)
    separator = ", " if BOX.search(label) or is_result(label) else ": "
    return separator.join(filter(None, [first, rest]))


def _finding(heading: str, value: str, removed: Counter[str]) -> str:
    """Writes one value after its heading. A tick gives the heading alone, and an empty box gives nothing."""
    if value == UNTICKED:
        removed["form"] += 1
        return ""
    if value in _TICKS and heading and not _SCALE.search(heading):
        return heading
    if BOX.search(value):
        value = ticked_in(value, removed)
    if value in ("-", "+"):
        return f"{heading} ({value})".strip()
    return f"{heading} {value}" if heading and value else value
