"""Barcodes that OCR read as letters, such as "III^1 1111 1 II I"."""

import re
from itertools import groupby

_BARS = "Il1i|!^"
_BAR_LETTERS = "Ili|"
_NUMERAL = re.compile(r"I{1,3}|i{1,3}|IV|VI{0,3}|1{1,2}")
_TAKES_NUMERAL = re.compile(
    r"(?i)(?:grades?|stage|levels?|types?|class|group|fuhrman|clark|figo|who|zone|station|part|factor|of|to|and|or):?"
)
_WORD = re.compile(r"(?i)[bfhkmnprstw]ill\W*|[bv]?ili\w*|[xv]+i{1,3}[abc]?\W*|i{1,3}[abcv]\d?\W*|i{1,3}[.,;:)]+")
_NUMBER_OR_RANGE = re.compile(r"\(?(?:[\d.,/%x-]+|I{1,3}[/-]I{0,3}V?)[).,;:]*")
_MIN_BARS = 7
_MIN_PLAIN_TOKENS = 5


def without_barcodes(row: str) -> tuple[str, int]:
    """Removes the runs of bars from a row whose words have one space between them, and counts the runs."""
    tokens = row.split(" ")
    is_bars = [_is_bars(token) for token in tokens]
    # A thick bar is read as a stray letter or two.
    in_run = [
        bars or (0 < index < len(tokens) - 1 and is_bars[index - 1] and is_bars[index + 1] and _may_be_bars(token))
        for index, (token, bars) in enumerate(zip(tokens, is_bars, strict=True))
    ]
    kept: list[str] = []
    count = 0
    for is_run, group in groupby(zip(in_run, tokens, strict=True), key=lambda pair: pair[0]):
        run = [token for _, token in group]
        if is_run and kept and _TAKES_NUMERAL.fullmatch(kept[-1]) and _NUMERAL.fullmatch(run[0]):
            kept.append(run.pop(0))
        if is_run and _is_barcode(run, is_whole_row=len(run) == len(tokens)):
            count += 1
        else:
            kept += run
    return " ".join(kept), count


def _bars_in(token: str) -> int:
    return sum(map(token.count, _BARS))


def _is_bars(token: str) -> bool:
    """Whether a token consists mostly of upright strokes, and is no word or number."""
    bars = _bars_in(token)
    if bars == len(token):
        return bars > 0
    is_something_else = _WORD.fullmatch(token) or _NUMBER_OR_RANGE.fullmatch(token)
    return bars >= 3 and bars >= 0.6 * len(token) and not is_something_else and not re.search("[a-hm-z]{3}", token)


def _may_be_bars(token: str) -> bool:
    """Whether a token between two runs of bars could be a misread thick bar."""
    if token in ("to", "or", "of", "and", "vs", "x", "cm", "mm", "-", "/", "IV"):
        return False
    return bool(re.fullmatch(r"[^\W\d]{1,2}|[IlJUHNMVitl10]{1,5}|[^\w\s,;:.]", token))


def _is_barcode(run: list[str], *, is_whole_row: bool) -> bool:
    """Whether a run of bar-like tokens is a barcode, and not a row of numerals."""
    letters = sum(token.count(letter) for token in run for letter in _BAR_LETTERS)
    if letters < 3 or sum(map(_bars_in, run)) < _MIN_BARS:
        return False
    if any(_bars_in(token) > 3 for token in run):
        return len(run) > 1 or is_whole_row
    if all(map(_NUMERAL.fullmatch, run)) and run == sorted(set(run)):
        return False  # the steps of a scale
    return letters >= _MIN_BARS and (is_whole_row or len(run) >= _MIN_PLAIN_TOKENS)
