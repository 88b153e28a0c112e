"""Cleans a report as it was read, and keeps only its clinical text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from raypath.reports.cleaning import debris
from raypath.reports.cleaning.barcodes import without_barcodes
from raypath.reports.cleaning.identifiers import IDENTIFIER
from raypath.reports.cleaning.page_numbers import without_page_numbers
from raypath.reports.cleaning.tables import with_tables_as_text
from raypath.reports.cleaning.ticks import with_plain_boxes, with_ticks_as_text
from raypath.reports.document import TICKED, UNTICKED, Document, Page
from raypath.reports.layout import confidence_of, rows_of
from raypath.reports.options import DEFAULT, TextOptions
from raypath.reports.rows import Row

_MIN_PAGE_CONFIDENCE = 0.75
_MIN_LEGIBLE_SHARE = 0.4
_MAX_ROW_CHARS = 160  # anything longer is running text, and is never dropped whole
_MIN_TABLE_ROWS = 3
_MIN_TABLE_COLUMNS = 3
_MAX_CELL_WORDS = 4

_INLINE = {
    "identifier": IDENTIFIER,
    "barcode": debris.BARCODE,
    "redaction": debris.REDACTION,
    "form": debris.FORM_IN_RUNNING_TEXT,
    "page_furniture": debris.PAGE_FURNITURE,
    "debris": debris.STRAY_MARKS,
}
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\xad\u200b-\u200f\u2060\ufeff]")
_STARTS_ITEM = re.compile(r"[A-Z][^:.,]{0,60}:|\(?[A-Z\d]\d?[.)] |- ")
_HEADING = re.compile(r"[A-Z][A-Z ]{3,30}")
_COMPOUND_START = re.compile(r"non|well|ill|poorly|high|low|left|right|tan|gr[ae]y|pink|red|yellow|white|brown")


@dataclass(frozen=True)
class CleanText:
    """What is left of a report.

    Attributes:
        text: One line for each paragraph, list item or labelled field.
        removed: How many pages, lines or items were left out, by reason.
        excluded: "illegible" or "no_text" if the report cannot be used.
    """

    text: str
    removed: dict[str, int]
    excluded: str | None


def clean(document: Document, options: TextOptions = DEFAULT) -> CleanText:
    """Keeps the clinical text, and counts what else there was. This is not certified de-identification."""
    removed: Counter[str] = Counter()
    pages = list(_legible_pages(document.pages, removed))
    if not options.is_legacy:
        pages = without_page_numbers(_with_plain_signs(pages), removed)
    rows = _without_review_stamp(list(rows_of(pages, options, removed)), options, removed)
    if options.keep_tables:
        rows = list(with_tables_as_text(rows, removed))
        prose = [row.text.strip() for row in with_ticks_as_text(rows, removed)]
    else:
        texts = [_normalised(row.text).strip() for row in rows]
        prose = list(_without_tables(_without_tick_boxes(texts, removed), removed))
    text = _join([kept for row in prose for kept in _clean_row(row, options, removed)])
    return CleanText(text, dict(sorted((+removed).items())), _reason_to_exclude(text, removed))


def _normalised(text: str) -> str:
    return _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))


def _with_plain_signs(pages: Sequence[Page]) -> list[Page]:
    """Normalises each line's characters and tick boxes."""
    texts = iter(with_plain_boxes([_normalised(line.text) for page in pages for line in page.lines]))
    return [replace(page, lines=tuple(replace(line, text=next(texts)) for line in page.lines)) for page in pages]


def _legible_pages(pages: Iterable[Page], removed: Counter[str]) -> Iterator[Page]:
    """Yields the pages that are not blank or illegible, and counts the rest."""
    for page in pages:
        removed.update(page.removed)
        if not page.lines:
            if not page.removed:
                removed["blank_page"] += 1
        elif confidence_of(page.lines) < _MIN_PAGE_CONFIDENCE:
            removed["illegible_page"] += 1
        else:
            yield page


def _reason_to_exclude(text: str, removed: Counter[str]) -> str | None:
    """Returns why a cleaned report cannot be used, or None if it can."""
    if not text:
        lost = ("illegible_page", "unreadable", "handwriting", "garbled")
        return "illegible" if any(removed[reason] for reason in lost) else "no_text"
    # A scrap that outlives many garbled rows, or an illegible page, is not the report.
    words = len(text.split())
    is_scrap = words < removed["garbled"] + 10 * removed["illegible_page"]
    return "illegible" if is_scrap or debris.legible_share(text) < _MIN_LEGIBLE_SHARE else None


def _without_review_stamp(rows: list[Row], options: TextOptions, removed: Counter[str]) -> list[Row]:
    """Drops the rows of the check list that TCGA stamped on its reports."""
    texts = [_normalised(row.text).strip(f" \t|{TICKED}{UNTICKED}" if options.keep_tables else None) for row in rows]
    stamp = {text for text in set(texts) if len(text) <= _MAX_ROW_CHARS and debris.is_review_stamp(text)}
    if len(stamp) <= 1:  # one such row alone may be the pathologist's: "No prior malignancy history."
        return rows
    kept = [row for row, text in zip(rows, texts, strict=True) if text not in stamp]
    removed["form"] += len(rows) - len(kept)
    return kept


def _without_tick_boxes(rows: list[str], removed: Counter[str]) -> list[str]:
    kept = [row for row in rows if len(row) > _MAX_ROW_CHARS or not debris.TICK_BOX_ROW.search(row)]
    removed["form"] += len(rows) - len(kept)
    return kept


def _without_tables(rows: list[str], removed: Counter[str]) -> Iterator[str]:
    for is_grid, group in groupby(rows, _is_table_row):
        run = list(group)
        if is_grid and len(run) >= _MIN_TABLE_ROWS:
            removed["table"] += len(run)
        else:
            yield from run


def _is_table_row(row: str) -> bool:
    """Whether a row has three or more short cells. Two columns, or cells with labels, are a synoptic report."""
    cells = [cell.split() for cell in re.split(r"[\t|]| {3}", row) if cell.strip()]
    return len(cells) >= _MIN_TABLE_COLUMNS and ":" not in row and max(map(len, cells)) <= _MAX_CELL_WORDS


def _clean_row(row: str, options: TextOptions, removed: Counter[str]) -> list[str]:
    """Returns a row without identifiers and debris, as a list that is empty if nothing is left.

    An empty string before the row makes it start a new line.
    """
    if not row:
        return [row]
    has_columns = "\t" in row  # such as a label and its value
    items = 0
    row = " ".join(row.split())
    if not options.is_legacy:
        row, page_numbers = debris.MISREAD_PAGE_NUMBER.subn(" ", row)
        row, barcodes = without_barcodes(" ".join(row.split()))
        removed.update(page_furniture=page_numbers, barcode=barcodes)
        items = page_numbers + barcodes
    for reason, pattern in _INLINE.items():
        row, count = pattern.subn(" ", row)
        removed[reason] += count
        items += count
    if items:
        row = re.sub(r"\( ?\)|\($| (?=[,.;](?: |$))", "", " ".join(row.split())).strip()
    if not any(map(str.isalnum, row)):
        if re.fullmatch(r"\(?\+{1,4}\)?|\(-\)", row):  # a stain's result
            return [row]
        if not items:
            removed["debris"] += 1
        return []
    if len(row) <= _MAX_ROW_CHARS and _is_garbled(row):
        removed["garbled"] += 1
        return []
    row = " ".join(row.split())
    return ["", row] if has_columns else [row]


def _is_garbled(row: str) -> bool:
    """Whether a row is OCR noise: it has odd symbols, few plausible words and no measurement."""
    has_content = re.search(r"[A-Za-z][a-z]{4}|[A-HJ-Z]{5}|\d ?[cem]m|\d/\d|[TNM][\dXO]", row)
    return not has_content and bool(re.search(r"[~^!`$£_]|[^\w\s]{3}", row)) and debris.legible_share(row) < 0.5


def _join(rows: list[str]) -> str:
    """Joins rows into paragraphs, and mends words that were hyphenated at the end of a row."""
    words = Counter(re.findall(r"[^\W\d]+", " ".join(rows).lower()))
    parts: list[str] = []
    previous = ""
    for row in rows:
        if row and parts:
            broken = re.search(r"([^\W\d]{2,})-$", previous[-30:])
            rest = re.match(r"[^\W\d]{2,}", row)
            if broken and rest and _is_one_word(broken[1], rest[0], words):
                parts[-1] = previous[:-1]
            elif not (broken and row[0].islower()):
                parts.append("\n" if _starts_line(row, previous) else " ")
        if row:
            parts.append(row)
        previous = row
    return "".join(parts)


def _starts_line(row: str, previous: str) -> bool:
    """Whether a row starts a paragraph, a list item or a labelled field."""
    if not previous or _STARTS_ITEM.match(row):
        return True
    return previous.endswith(".") and bool(_HEADING.fullmatch(row))


def _is_one_word(start: str, rest: str, words: Counter[str]) -> bool:
    """Whether a hyphen splits one word ("carci-/noma", not "well-/defined"), judged by the report's other words."""
    if words[(start + rest).lower()]:
        return True
    if rest.isupper():  # in capitals, a dash often ends a specimen's title
        return len(rest) <= 6 and bool(re.search("(?:OMA|ION|OUS|IAL|ARY|ED|ING)$", rest)) and words[rest.lower()] == 1
    return rest.islower() and not _COMPOUND_START.fullmatch(start.lower()) and words[start.lower()] == 1
