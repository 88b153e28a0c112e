"""Reads cells as numbers, whichever marks their file uses for decimals and thousands.

A cell such as `12,5` or `1.250.000` shows which mark is the decimal one. `1.250` does not, so it is read as the other
cells of its column show, or else those of the whole file.
"""

import re
import unicodedata
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypath.tables.cell_text import INVISIBLE, MISSING, folded, is_missing
from raypath.tables.columns import Block, Columns, marks_in, replaced

# A column with more distinct numbers than this holds measurements, whatever else is in it.
MANY_NUMBERS = 12
_FEW_NUMBERS = 3
# Among numbers these mean "no value", and elsewhere each is a category. Not `n.d.` or `none`, which may mean 0.
_PLACEHOLDER = re.compile(
    r"[-‐–—−_?/.]+|unk(nown)?|missing|pending|n\. ?a|not (available|applicable|known|done|tested|measured|assessed"
    r"|performed|recorded|evaluated|determined|collected)|no (data|result|value)"
)
_MEASURE = re.compile(
    r"[$€£~≈]? ?[-+]?\d+([.,' ]\d+)*( ?([%$€£]|[mcµ]m|[mk]?g|ml|[a-zµ]+/[a-zµ]+\d?)| [a-zµ/]+)?", re.IGNORECASE
)
_LONGEST_NUMBER = 400
_CELLS_TRIED_FIRST = 100
_ASCII_FORMS = str.maketrans("−–’ʼ．，＋－\xa0\u2007\u2009\u202f", "--''.,+-    ")
_USUAL_MISSING = sorted({*MISSING, *map(str.upper, MISSING), "NaN"})


def _number_pattern(decimal: str, thousands: str) -> str:
    """Returns a regular expression for a number with these marks. Spaces and apostrophes may group thousands too."""
    plain = rf"(\d+[{decimal}]?\d*|[{decimal}]\d+)([eE][+-]?\d{{1,3}})?"
    grouped = rf"[1-9]\d{{0,2}}(([{thousands}]\d{{3}})+|( \d{{3}})+|('\d{{3}})+)([{decimal}]\d*)?"
    return rf"^[+-]?({plain}|{grouped})$"


_WITH_DECIMAL_POINT = _number_pattern(decimal=".", thousands=",")
_WITH_DECIMAL_COMMA = _number_pattern(decimal=",", thousands=".")


class Kind(IntEnum):
    """What a cell holds. Those from `CERTAIN` on are numbers."""

    EMPTY = auto()
    PLACEHOLDER = auto()  # Unknown
    WORD = auto()  # positive, <0.1
    MEASURE = auto()  # 12 mm
    CERTAIN = auto()  # 980, or any number whose marks need no judging
    POINT = auto()  # 12.5, 1,250,000
    COMMA = auto()  # 12,5
    POINT_OR_THOUSANDS = auto()  # 1.250
    COMMA_OR_THOUSANDS = auto()  # 1,250


class Doubt(NamedTuple):
    """Why some rows of a column have no number."""

    reason: Literal["not_a_number", "either_mark", "both_marks"]
    rows: np.ndarray


@dataclass(frozen=True)
class Scan:
    """The kinds and values (columns, rows) of a block's cells. The mark of `1.250` or `1,250` counts as decimal."""

    block: Block
    kinds: np.ndarray
    values: np.ndarray

    def distinct_numbers(self) -> np.ndarray:
        """Returns how many distinct numbers each column has."""
        in_order = np.sort(self.values, axis=1)
        return (in_order[:, 1:] > in_order[:, :-1]).sum(1) + np.isfinite(in_order).any(1)

    def are_numeric(self) -> np.ndarray:
        """Whether each column is meant to hold numbers, so that its other cells are mistakes and not categories."""
        numbers = (self.kinds >= Kind.MEASURE).sum(1)
        is_word = self.kinds == Kind.WORD
        distinct = self.distinct_numbers()
        is_numeric = (numbers >= is_word.sum(1)) | (distinct > MANY_NUMBERS)
        # A column of only `1` and `-` holds the categories yes and no.
        has_measures = (self.kinds == Kind.MEASURE).any(1)
        is_numeric &= (distinct > 1) | has_measures | ~(self.kinds == Kind.PLACEHOLDER).any(1)
        # A column of mostly words, such as `<0.1`, is numeric if its numbers are more varied than its words.
        for column in np.flatnonzero(~is_numeric & ((distinct >= _FEW_NUMBERS) | has_measures)):
            cells = self.block.text_of(int(column))
            measures = len(cells.filter(self.kinds[column] == Kind.MEASURE).unique())
            words = len(cells.filter(is_word[column]).unique())
            is_numeric[column] = distinct[column] + measures >= max(_FEW_NUMBERS, words + 1)
        return is_numeric


@dataclass(frozen=True)
class NumberFormat:
    """How one file writes its numbers.

    Attributes:
        columns: All of the file's columns and rows.
        has_semicolons: Whether semicolons separate its cells, as they do where the comma marks decimals.
    """

    columns: Columns
    has_semicolons: bool = False

    @cached_property
    def decimal_mark(self) -> str:
        """The mark that the file's numeric columns show to be the decimal one, or "" if they show both or neither."""
        of_text = {name: column.text for name, column in self.columns.stored.items() if column.text is not None}
        arrays = {id(text): text for text in of_text.values()}
        occurring = set("".join(map(marks_in, arrays.values())))
        shown: set[str] = set()
        for block in self.columns.blocks(list(of_text)):
            if shown == occurring:
                break
            if not shown.issuperset(block.marks):
                scan = _scan_any(block)
                kinds = scan.kinds[scan.are_numeric()]
                if (kinds == Kind.POINT).any():
                    shown.add(".")
                if (kinds == Kind.COMMA).any():
                    shown.add(",")
        return shown.pop() if len(shown) == 1 else ""

    def scan(self, block: Block) -> Scan:
        """Finds what each cell holds. Most blocks of a wide table need only a cast."""
        if block.marks and block.marks != self.decimal_mark:
            return _scan_any(block)
        try:
            _plain_numbers(block.text[:_CELLS_TRIED_FIRST], block.marks)  # a cast is slow to fail on many cells
            values = _plain_numbers(block.text, block.marks)
        except pa.ArrowInvalid:
            return _scan_any(block)
        values = np.fmax(block.by_column(values), block.stored)
        if np.isinf(values).any():
            return _scan_any(block)
        return Scan(block, np.where(np.isnan(values), np.uint8(Kind.EMPTY), np.uint8(Kind.CERTAIN)), values)

    def read(
        self, block: Block, *, thousands_points: bool, expects_decimal_commas: bool
    ) -> tuple[np.ndarray, dict[str, Doubt]]:
        """Returns the numbers (columns, rows), with NaN where one is missing or in doubt, and the doubts by column.

        `Table.matrix` describes the options. Without `thousands_points`, `1.250` is 1.25 in any file.
        """
        scan = self.scan(block)
        doubts = {}
        if not thousands_points:
            scan.kinds[scan.kinds == Kind.POINT_OR_THOUSANDS] = Kind.POINT
        is_not_number = (scan.kinds == Kind.WORD) | (scan.kinds == Kind.MEASURE)
        for column in np.flatnonzero((scan.kinds > Kind.CERTAIN).any(1)).tolist():
            kinds, values = scan.kinds[column], scan.values[column]
            if doubt := self._resolve_marks(kinds, values, expects_decimal_commas=expects_decimal_commas):
                doubts[block.names[column]] = doubt
                values[kinds >= Kind.POINT_OR_THOUSANDS] = np.nan
        for column in np.flatnonzero(is_not_number.any(1)).tolist():
            doubts[block.names[column]] = Doubt("not_a_number", np.flatnonzero(is_not_number[column]))
        return scan.values, doubts

    def _resolve_marks(self, kinds: np.ndarray, values: np.ndarray, *, expects_decimal_commas: bool) -> Doubt | None:
        """Multiplies in place a column's values whose mark separates thousands, or returns why that is in doubt."""
        points = np.flatnonzero(kinds == Kind.POINT)
        commas = np.flatnonzero(kinds == Kind.COMMA)
        if len(points) and len(commas):
            return Doubt("both_marks", np.array([commas[0], points[0]]))
        undecided = np.flatnonzero(kinds >= Kind.POINT_OR_THOUSANDS)
        if not len(undecided):
            return None
        largest_certain = np.abs(values[(kinds >= Kind.CERTAIN) & (kinds <= Kind.COMMA)]).max(initial=0)
        if len(points):
            mark = "."
        elif len(commas):
            mark = ","
        else:
            mark = self.decimal_mark
        if not mark:
            # A point is taken for a decimal one unless something speaks against it, as 980 beside 1.250 does.
            has_commas = (kinds == Kind.COMMA_OR_THOUSANDS).any()
            is_doubtful = self.has_semicolons or expects_decimal_commas or largest_certain >= 10 or has_commas
            return Doubt("either_mark", undecided) if is_doubtful else None
        grouped = np.flatnonzero(kinds == (Kind.COMMA_OR_THOUSANDS if mark == "." else Kind.POINT_OR_THOUSANDS))
        decimals = points if mark == "." else commas
        if len(grouped) and len(decimals) and largest_certain < 100:  # 1.234 beside 1,5 is as likely a typing error
            return Doubt("both_marks", np.array([decimals[0], grouped[0]]))
        values[grouped] = np.round(1000 * values[grouped])
        return None


def _plain_numbers(text: pa.Array, marks: str) -> np.ndarray:
    """Casts cells to floats. Raises ArrowInvalid unless each is missing, or a number with at most a decimal mark."""
    if text.null_count == len(text):
        return np.full(len(text), np.nan)
    is_missing_cell = pc.is_in(text, pa.array(_USUAL_MISSING))
    if text.null_count or text.offset:
        text = pc.if_else(is_missing_cell, None, text)
    else:  # the same, without copying the characters
        validity = pc.invert(is_missing_cell).buffers()[1]
        text = pa.Array.from_buffers(text.type, len(text), [validity, *text.buffers()[1:]])
    return _floats(pc.replace_substring(text, ",", ".") if marks == "," else text)


def _scan_any(block: Block) -> Scan:
    """Scans cells of any kind, each distinct text once."""
    coded = block.text.fill_null("").dictionary_encode()
    codes = block.by_column(coded.indices.to_numpy())
    distinct_kinds, distinct_values = _kinds_and_values(coded.dictionary)
    kinds = distinct_kinds[codes]
    values = np.fmax(distinct_values[codes], block.stored)
    kinds[~np.isnan(block.stored)] = Kind.CERTAIN
    is_infinite = np.isinf(values)
    kinds[is_infinite] = Kind.MEASURE
    values[is_infinite] = np.nan
    return Scan(block, kinds, values)


def _kinds_and_values(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kind of each cell, and its value or NaN."""
    needs_ascii = pc.and_not(pc.less(pc.binary_length(text), _LONGEST_NUMBER), pc.string_is_ascii(text))
    text = replaced(text, needs_ascii, map(_in_ascii, text.filter(needs_ascii).to_pylist()))
    fits_point = _flags(pc.match_substring_regex(text, _WITH_DECIMAL_POINT))
    fits_comma = _flags(pc.match_substring_regex(text, _WITH_DECIMAL_COMMA))
    kinds = np.full(len(text), Kind.WORD, np.uint8)
    kinds[fits_point] = Kind.POINT
    kinds[fits_comma] = Kind.COMMA
    either = np.flatnonzero(fits_point & fits_comma)
    kinds[either] = Kind.CERTAIN
    for mark, kind in ((".", Kind.POINT_OR_THOUSANDS), (",", Kind.COMMA_OR_THOUSANDS)):
        kinds[either[_flags(pc.match_substring(text.take(either), mark))]] = kind

    values = np.full(len(text), np.nan)
    has_decimal_comma = (kinds == Kind.COMMA) | (kinds == Kind.COMMA_OR_THOUSANDS)
    for chosen, thousands in ((fits_point & ~has_decimal_comma, ","), (has_decimal_comma, ".")):
        digits = pc.replace_substring_regex(text.filter(chosen), f"[{thousands} '+]", "")
        values[chosen] = _floats(pc.replace_substring(digits, ",", "."))

    is_other = kinds == Kind.WORD
    kinds[is_other] = [_kind_of(cell) for cell in text.filter(is_other).to_pylist()]
    return kinds, values


def _in_ascii(cell: str) -> str:
    """Replaces other forms of digits, signs and spaces with the plain ones. NFKC would also turn 10³ into 103."""
    plain = INVISIBLE.sub("", cell).translate(_ASCII_FORMS).strip()
    return re.sub(r"[^\D0-9]", lambda digit: str(unicodedata.decimal(digit[0])), plain)


def _kind_of(cell: str) -> Kind:
    """Returns the kind of a cell that is not a number."""
    if is_missing(cell):
        return Kind.EMPTY
    if len(cell) > _LONGEST_NUMBER:
        return Kind.WORD
    words = folded(cell).strip("[]().").replace("not_", "not ")
    if not words or _PLACEHOLDER.fullmatch(words):
        return Kind.PLACEHOLDER
    return Kind.MEASURE if _MEASURE.fullmatch(cell) else Kind.WORD


def _floats(text: pa.Array) -> np.ndarray:
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _flags(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)
