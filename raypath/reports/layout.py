"""Groups the lines on pages into rows of print, and drops headers, footers, stamps and handwriting."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from raypath.reports.cleaning.debris import is_review_stamp
from raypath.reports.cleaning.page_numbers import MARGIN_SHARE
from raypath.reports.cleaning.tables import is_result
from raypath.reports.document import TICKED, UNTICKED, Box, Line, Page
from raypath.reports.options import TextOptions
from raypath.reports.rows import Cell, Row, is_ruled, typed_row

_SAME_PLACE = 0.03  # of the page's height
_MIN_CONFIDENCE = 0.5
_CONFIDENCE_DROP = 0.04  # below the page's median: neat handwriting is read well, but not as well as print
_STEEP_DEG = 8
_MIN_WRAPPED_LINES = 2
_MIN_WRAPPED_SHARE = 1 / 3
_MIN_PROSE_WORDS = 4  # in a column's usual line
# In heights of the page's usual line:
_TALL = 1.5
_RAISED = 1.15
_PARAGRAPH_GAP = 0.5
_CELL_GAP = 1.5
_NARROW_CELL_GAP = 0.5
_SECTION_GAP = 2.5

_FIELD = re.compile(r"[^:]{1,40}: \S")
_FULL_STOP = re.compile(r"[^\W\d]{2}\)?\.(?: |$)")


class _Placed(NamedTuple):
    text: str
    box: Box
    confidence: float
    slant_deg: float


def rows_of(pages: Sequence[Page], options: TextOptions, removed: Counter[str]) -> Iterator[Row]:
    """Yields rows in reading order, with an empty row between paragraphs."""
    placed = [
        [_Placed(item.text, item.box, item.confidence, item.slant_deg) for item in page.lines if item.box]
        for page in pages
    ]
    running = _running_lines(placed)
    for number, (page, lines) in enumerate(zip(pages, placed, strict=True), start=1):
        unplaced = [typed_row(line.text) for line in page.lines if not line.box]
        if not lines:
            yield from unplaced
            continue
        height = median(line.box.height for line in lines)
        if options.is_legacy:
            furniture = running | _page_number(lines, number)
        else:
            furniture = {line for line in lines if line in running and not _is_finding(line, lines, running)}
        lines = _without(lines, furniture, "page_furniture", removed)
        if page.method != "direct":
            lines = _without(lines, _review_stamp(lines, height), "form", removed)
            if page.method == "ocr":  # Textract says itself which words are handwritten
                written = _handwriting(lines, height)
                if not options.is_legacy:
                    written = {line for line in written if line.text not in (TICKED, UNTICKED)}
                lines = _without(lines, written, "handwriting", removed)
            lines = _without(lines, set(filter(_is_unreadable, lines)), "unreadable", removed)
        if not options.is_legacy:
            rows = _by_column(_group_rows(lines), height)
        elif page.method == "direct":
            rows = [[line] for line in lines]
        else:
            rows = _by_column(_group_rows(lines), height, is_legacy=True)
        for index, row in enumerate(rows):
            if index and row[0].box.top - rows[index - 1][0].box.bottom > _PARAGRAPH_GAP * height:
                yield Row("")
            tables = [line for line in row if page.method == "textract" and options.keep_tables and _is_table(line)]
            if others := [line for line in row if line not in tables]:
                yield _row_of(others, height)
            for table in tables:
                yield from (Row(""), *map(typed_row, table.text.split("\n")), Row(""))
        if unplaced and not options.is_legacy:
            yield from (Row(""), *unplaced, Row(""))


def _is_table(line: _Placed) -> bool:
    """Whether a line is a whole table, as the Textract reader writes it."""
    return line.text.startswith("| ") and line.text.endswith(" |")


def _row_of(lines: list[_Placed], height: float) -> Row:
    """Joins lines that stand side by side into a row. `height` is that of the page's usual line."""
    text, cells = lines[0].text, [Cell(lines[0].text, lines[0].box.left, lines[0].box.right)]
    for before, line in pairwise(lines):
        gap = line.box.left - before.box.right
        text += ("\t" if gap > _CELL_GAP * height else " ") + line.text
        if gap > _NARROW_CELL_GAP * height:
            cells.append(Cell(line.text, line.box.left, line.box.right))
        else:
            cells[-1] = Cell(f"{cells[-1].text} {line.text}", cells[-1].left, line.box.right)
    return typed_row(text) if is_ruled(text) else Row(text, tuple(cells))


def confidence_of(lines: Sequence[Line]) -> float:
    """Averages the confidence over characters, so that specks read as one letter count for little."""
    weights = [len(line.text) + 1 for line in lines]
    return sum(weight * line.confidence for weight, line in zip(weights, lines, strict=True)) / sum(weights)


def _without(lines: list[_Placed], unwanted: set[_Placed], reason: str, removed: Counter[str]) -> list[_Placed]:
    kept = [line for line in lines if line not in unwanted]
    removed[reason] += len(lines) - len(kept)
    return kept


def _running_lines(pages: list[list[_Placed]]) -> set[_Placed]:
    """Finds headers and footers: the same words at the same place in the margin of most pages."""
    by_words: dict[str, list[tuple[int, _Placed]]] = {}
    for number, lines in enumerate(pages):
        for line in lines:
            words = re.sub(r"[\W_]", "", line.text.lower())
            if words and not MARGIN_SHARE < line.box.middle < 1 - MARGIN_SHARE:
                by_words.setdefault(words, []).append((number, line))
    running: set[_Placed] = set()
    for repeats in by_words.values():
        usual = median(line.box.middle for _, line in repeats)
        in_place = [(number, line) for number, line in repeats if abs(line.box.middle - usual) < _SAME_PLACE]
        if len({number for number, _ in in_place}) > max(1, len(pages) / 2):
            running.update(line for _, line in in_place)
    return running


def _is_finding(line: _Placed, lines: list[_Placed], running: set[_Placed]) -> bool:
    """Whether a repeated line is a box or a result, such as "Negative", in a row that does not repeat."""
    if not (is_result(line.text) or line.text.startswith((TICKED, UNTICKED))):
        return False
    return any(
        neighbour not in running and abs(neighbour.box.middle - line.box.middle) < line.box.height / 2
        for neighbour in lines
    )


def _page_number(lines: list[_Placed], number: int) -> set[_Placed]:
    """Finds a bare page number, alone at the foot of the page."""
    foot = [line for line in lines if line.box.middle > 1 - MARGIN_SHARE]
    return set(foot) if [line.text.strip("- ") for line in foot] == [str(number)] else set()


def _review_stamp(lines: list[_Placed], height: float) -> set[_Placed]:
    """Finds TCGA's stamped check list by its printed rows, with the ticks and initials around them."""
    rows = [line.box for line in lines if is_review_stamp(line.text)]
    if len(rows) < 3:
        return set()
    left, middle = median(row.left for row in rows), median(row.middle for row in rows)
    rows = [row for row in rows if abs(row.middle - middle) < 6 * height]
    return {
        line
        for line in lines
        if line.box.left > left - height
        and any(abs(line.box.middle - row.middle) < 1.5 * height for row in rows)
        and not _is_sure_phrase(line)
    }


def _handwriting(lines: list[_Placed], height: float) -> set[_Placed]:
    """Finds handwriting: lines that OCR doubted and that are oddly shaped, and the doubtful lines that touch them."""
    if not lines:
        return set()
    sure = median(line.confidence for line in lines) - _CONFIDENCE_DROP
    margins = [line.box.left for line in lines if _is_sure_phrase(line)]

    def may_be_written(line: _Placed) -> bool:
        starts_like_print = sum(abs(line.box.left - left) < height / 2 for left in margins) >= 2
        if starts_like_print and line.box.height < _TALL * height:
            return False
        return line.confidence < sure or line.box.height > _TALL * height or not re.search(r"[^\W\d]{4}", line.text)

    def is_written(line: _Placed) -> bool:
        size = _RAISED if line.confidence < sure - _CONFIDENCE_DROP and len(line.text) > 8 else _TALL
        return line.confidence < sure and (line.box.height > size * height or abs(line.slant_deg) > _STEEP_DEG)

    candidates = set(filter(may_be_written, lines))
    written: set[_Placed] = set()
    newest = set(filter(is_written, candidates))
    while newest:
        written |= newest
        newest = {line for line in candidates - written if any(_touch(line.box, seed.box, height) for seed in newest)}
    return written


def _is_sure_phrase(line: _Placed) -> bool:
    """Whether a line is several words of print that OCR read with high confidence."""
    return line.confidence >= 0.98 and len(line.text.split()) >= 3 and not is_review_stamp(line.text)


def _is_unreadable(line: _Placed) -> bool:
    return line.confidence < _MIN_CONFIDENCE or not line.text


def _touch(a: Box, b: Box, reach: float) -> bool:
    return max(a.left - b.right, b.left - a.right, a.top - b.bottom, b.top - a.bottom) < reach


def _group_rows(lines: list[_Placed]) -> list[list[_Placed]]:
    """Groups lines of equal height on the page into rows, from the top, each sorted from the left."""
    rows: list[list[_Placed]] = []
    for line in sorted(lines, key=lambda line: line.box.middle):
        if rows and line.box.middle - rows[-1][0].box.middle < 0.45 * min(line.box.height, rows[-1][0].box.height):
            rows[-1].append(line)
        else:
            rows.append([line])
    return [sorted(row, key=lambda line: line.box.left) for row in rows]


def _by_column(rows: list[list[_Placed]], height: float, *, is_legacy: bool = False) -> list[list[_Placed]]:
    """Reorders rows so that, of two columns of running text, the left comes first. Labels keep their values."""
    starts = [line for row in rows for line in row if _goes_on(line) or (not is_legacy and _is_long(line))]
    for gutter in sorted({round(line.box.left - height / 2, 3) for line in starts}):
        for band in _bands(rows, gutter, height, is_legacy=is_legacy):
            left = [part for index in band if (part := [line for line in rows[index] if line.box.left < gutter])]
            right = [part for index in band if (part := [line for line in rows[index] if line.box.left >= gutter])]
            are_columns = _is_running_text(left) and _is_running_text(right)
            if not is_legacy and not are_columns:
                are_columns = _are_columns(left, right)
            if are_columns and _level_with(left, right):
                parts = rows[: band[0]], left, right, rows[band[-1] + 1 :]
                return [row for part in parts for row in _by_column(part, height, is_legacy=is_legacy)]
    return rows


def _bands(rows: list[list[_Placed]], gutter: float, height: float, *, is_legacy: bool) -> Iterator[list[int]]:
    """Yields the runs of rows that leave a gutter free. A wide gap ends one, and so does a label with its value."""
    band: list[int] = []
    for index, row in enumerate(rows):
        is_crossed = any(line.box.left < gutter < line.box.right for line in row)
        is_field = not is_legacy and _is_label_and_value(row, gutter)
        is_apart = not is_legacy and index and row[0].box.top - rows[index - 1][0].box.bottom > _SECTION_GAP * height
        if band and (is_crossed or is_field or is_apart):
            yield band
            band = []
        if not (is_crossed or is_field):
            band.append(index)
    if band:
        yield band


def _is_label_and_value(row: list[_Placed], gutter: float) -> bool:
    is_pair = len(row) == 2 and row[0].box.left < gutter <= row[1].box.left
    return is_pair and row[0].text.endswith(":") and not row[1].text.endswith(":") and len(row[1].text.split()) < 3


def _is_long(line: _Placed) -> bool:
    return len(line.text.split()) >= _MIN_PROSE_WORDS or bool(_FIELD.match(line.text))


def _are_columns(left: list[list[_Placed]], right: list[list[_Placed]]) -> bool:
    """Whether sentences stand beside other sentences, or beside fields that have their own labels."""
    if _is_prose(left):
        return _is_prose(right) or _is_running_text(right) or _are_mostly_fields(right)
    return _is_prose(right) and _are_mostly_fields(left)


def _is_prose(rows: list[list[_Placed]]) -> bool:
    """Whether rows are sentences, judged by length and full stops, since capitals hide where they run on."""
    texts = [row[0].text for row in rows]
    if len(texts) < 2 or median(len(text.split()) for text in texts) < _MIN_PROSE_WORDS:
        return False
    is_tabular = 2 * sum(any(not _is_long(line) for line in row[1:]) for row in rows) > len(rows)
    are_labels = 3 * sum(text.endswith((":", "?")) for text in texts) > len(texts)
    all_run_on = texts[0][:1].isupper() and all(_goes_on(row[0]) for row in rows[1:])
    has_sentences = any(map(_FULL_STOP.search, texts)) or all_run_on or _is_running_text(rows)
    return has_sentences and not (is_tabular or are_labels)


def _are_mostly_fields(rows: list[list[_Placed]]) -> bool:
    """Whether at least two rows, and two thirds of all, read as `label: value`."""
    fields = sum(bool(_FIELD.match(" ".join(line.text for line in row))) for row in rows)
    return fields >= max(2, 2 * len(rows) / 3)


def _goes_on(line: _Placed) -> bool:
    """Whether a line continues a sentence, as its small first letter shows."""
    return line.text[:1].islower()


def _is_running_text(rows: list[list[_Placed]]) -> bool:
    """Whether sentences often break off at the end of one line and go on in the next."""
    wrapped = sum(
        len(above.text.split()) >= 3 and not above.text.endswith((":", ".")) and _goes_on(below)
        for above, below in pairwise(row[0] for row in rows)
    )
    return wrapped >= max(_MIN_WRAPPED_LINES, _MIN_WRAPPED_SHARE * len(rows))


def _level_with(left: list[list[_Placed]], right: list[list[_Placed]]) -> bool:
    """Whether two columns overlap in height."""
    return left[0][0].box.top < right[-1][0].box.top and right[0][0].box.top < left[-1][0].box.top
