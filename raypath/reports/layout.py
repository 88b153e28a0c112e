"""From lines placed on pages to rows of print, leaving out what its place or look shows to be something else."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

from raypath.reports.debris import is_review_stamp
from raypath.reports.document import Box, Line, Page

_MARGIN_SHARE = 0.12  # of the page's height, at the top and at the bottom
_SAME_PLACE = 0.03  # of the page's height
_MIN_CONFIDENCE = 0.5
_CONFIDENCE_DROP = 0.04  # below the page's median: neat handwriting is read well, but not as well as print
_STEEP_DEG = 8
_MIN_WRAPPED_LINES = 2
_MIN_WRAPPED_SHARE = 1 / 3
# In heights of the page's usual line:
_TALL = 1.5
_RAISED = 1.15
_PARAGRAPH_GAP = 0.5
_CELL_GAP = 1.5


class _Placed(NamedTuple):
    text: str
    box: Box
    confidence: float
    slant_deg: float


def rows_of(pages: Sequence[Page], removed: Counter[str]) -> Iterator[str]:
    """Yield rows in reading order, with tabs between cells and an empty row between paragraphs."""
    placed = [[_Placed(n.text, n.box, n.confidence, n.slant_deg) for n in page.lines if n.box] for page in pages]
    running = _running_lines(placed)
    for number, (page, lines) in enumerate(zip(pages, placed, strict=True), start=1):
        if not lines:
            yield from (line.text for line in page.lines)
            continue
        height = median(line.box.height for line in lines)
        lines = _without(lines, running | _page_number(lines, number), "page_furniture", removed)
        if page.method == "direct":
            rows = [[line] for line in lines]
        else:
            lines = _without(lines, _review_stamp(lines, height), "form", removed)
            if page.method == "ocr":  # Textract says itself which words are handwritten
                lines = _without(lines, _handwriting(lines, height), "handwriting", removed)
            lines = _without(lines, set(filter(_is_unreadable, lines)), "unreadable", removed)
            rows = _by_column(_group_rows(lines), height)
        for index, row in enumerate(rows):
            if index and row[0].box.top - rows[index - 1][0].box.bottom > _PARAGRAPH_GAP * height:
                yield ""
            gaps = ("\t" if b.box.left - a.box.right > _CELL_GAP * height else " " for a, b in pairwise(row))
            yield row[0].text + "".join(gap + line.text for gap, line in zip(gaps, row[1:], strict=True))


def confidence_of(lines: Sequence[Line]) -> float:
    """Average the confidence over characters, so that specks read as one letter count for little."""
    weights = [len(line.text) + 1 for line in lines]
    return sum(weight * line.confidence for weight, line in zip(weights, lines, strict=True)) / sum(weights)


def _without(lines: list[_Placed], unwanted: set[_Placed], reason: str, removed: Counter[str]) -> list[_Placed]:
    kept = [line for line in lines if line not in unwanted]
    removed[reason] += len(lines) - len(kept)
    return kept


def _running_lines(pages: list[list[_Placed]]) -> set[_Placed]:
    """Find headers and footers: the same words at the same place in the margin of most pages."""
    by_words: dict[str, list[tuple[int, _Placed]]] = {}
    for number, lines in enumerate(pages):
        for line in lines:
            words = re.sub(r"[\W_]", "", line.text.lower())
            if words and not _MARGIN_SHARE < line.box.middle < 1 - _MARGIN_SHARE:
                by_words.setdefault(words, []).append((number, line))
    running: set[_Placed] = set()
    for repeats in by_words.values():
        usual = median(line.box.middle for _, line in repeats)
        in_place = [(number, line) for number, line in repeats if abs(line.box.middle - usual) < _SAME_PLACE]
        if len({number for number, _ in in_place}) > max(1, len(pages) / 2):
            running.update(line for _, line in in_place)
    return running


def _page_number(lines: list[_Placed], number: int) -> set[_Placed]:
    """Find a bare page number, alone at the foot of the page."""
    foot = [line for line in lines if line.box.middle > 1 - _MARGIN_SHARE]
    return set(foot) if [line.text.strip("- ") for line in foot] == [str(number)] else set()


def _review_stamp(lines: list[_Placed], height: float) -> set[_Placed]:
    """Find TCGA's stamped check list by its printed rows, with the ticks and initials around them."""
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
    """Start from lines that are both doubtful and oddly shaped, then add the doubtful ones that touch them."""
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
    found = set(filter(is_written, candidates))
    while found:
        written |= found
        found = {line for line in candidates - written if any(_touch(line.box, f.box, height) for f in found)}
    return written


def _is_sure_phrase(line: _Placed) -> bool:
    return line.confidence >= 0.98 and len(line.text.split()) >= 3 and not is_review_stamp(line.text)


def _is_unreadable(line: _Placed) -> bool:
    return line.confidence < _MIN_CONFIDENCE or not line.text


def _touch(a: Box, b: Box, reach: float) -> bool:
    return max(a.left - b.right, b.left - a.right, a.top - b.bottom, b.top - a.bottom) < reach


def _group_rows(lines: list[_Placed]) -> list[list[_Placed]]:
    rows: list[list[_Placed]] = []
    for line in sorted(lines, key=lambda line: line.box.middle):
        if rows and line.box.middle - rows[-1][0].box.middle < 0.45 * min(line.box.height, rows[-1][0].box.height):
            rows[-1].append(line)
        else:
            rows.append([line])
    return [sorted(row, key=lambda line: line.box.left) for row in rows]


def _by_column(rows: list[list[_Placed]], height: float) -> list[list[_Placed]]:
    """Where running text stands side by side, put the left column first. Labels and their values stay in one row."""
    for gutter in sorted({round(line.box.left - height / 2, 3) for row in rows for line in row if _goes_on(line)}):
        is_crossed = [any(line.box.left < gutter < line.box.right for line in row) for row in rows]
        for crossed, group in groupby(range(len(rows)), is_crossed.__getitem__):
            if crossed:
                continue
            band = list(group)
            left = [own for index in band if (own := [line for line in rows[index] if line.box.left < gutter])]
            right = [own for index in band if (own := [line for line in rows[index] if line.box.left >= gutter])]
            if _is_running_text(left) and _is_running_text(right) and _level_with(left, right):
                parts = rows[: band[0]], left, right, rows[band[-1] + 1 :]
                return [row for part in parts for row in _by_column(part, height)]
    return rows


def _goes_on(line: _Placed) -> bool:
    return line.text[:1].islower()


def _is_running_text(rows: list[list[_Placed]]) -> bool:
    """Tell whether sentences often break off at the end of one line and go on in the next."""
    wrapped = sum(
        len(above.text.split()) >= 3 and not above.text.endswith((":", ".")) and _goes_on(below)
        for above, below in pairwise(row[0] for row in rows)
    )
    return wrapped >= max(_MIN_WRAPPED_LINES, _MIN_WRAPPED_SHARE * len(rows))


def _level_with(left: list[list[_Placed]], right: list[list[_Placed]]) -> bool:
    return left[0][0].box.top < right[-1][0].box.top and right[0][0].box.top < left[-1][0].box.top
