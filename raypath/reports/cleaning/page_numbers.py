"""Removes page numbers that lack the word "page". A node count or a grade looks the same, so their place decides."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from raypath.reports.document import Box, Line, Page

MARGIN_SHARE = 0.12  # of the page's height, at the top and at the bottom

_NUMBER = re.compile(
    r"""(?ix) (?P<opening>[-–—~]\ ?|[\[(]\ ?|pg?\.?\ ?)? (?P<page>\d{1,3})
    (?: \ ?(?P<link>of|/|\|)\ ?(?P<total>\d{1,3}) )? (?P<closing>\ ?[-–—~\])])?"""
)
_AT_END_OF_FOOTER = re.compile(r"(?i)(?: [-–—|·•] | {2,})(\d{1,3} ?(?:of|/) ?\d{1,3})$")
_WANTS_A_VALUE = re.compile(
    r"""(?ix) (?: [:=(,] | \b(?:grade|fuhrman|nuclear|score|nodes?(?:\ \w+)?|positive|involved|cores?|level|in|is|of)\)?
    )\s*$"""
)
_COUNTED = re.compile(r"(?i)\W*(?:\w+ ){0,2}(?:lymph|nodes?|cores?|blocks?|positive|involved)\b")
_MAX_PAGES = 50


class _Candidate(NamedTuple):
    """A line that reads like a page number and is no label's value.

    Attributes:
        sheet: The place of its page in the file, from 1.
        line: Its index among that page's lines.
        at_edge: Whether it stands in the margin, or first or last in a text.
        is_plain: Whether its form leaves no doubt, as with "- 2 -".
        rest: What else the line says.
    """

    sheet: int
    line: int
    number: int
    total: int | None
    at_edge: bool
    is_plain: bool
    rest: str


def without_page_numbers(pages: Sequence[Page], removed: Counter[str]) -> list[Page]:
    """Removes the numbers that agree with their page's place, count up from page to page, or can be nothing else."""
    candidates = [candidate for sheet, page in enumerate(pages, 1) for candidate in _candidates(page, sheet)]
    at_edges = {(candidate.sheet, candidate.number, candidate.total) for candidate in candidates if candidate.at_edge}
    series = _series_in_one_text(candidates) if len(pages) == 1 else set()
    rests = {}
    for candidate in candidates:
        counts_up = any(
            (candidate.sheet + step, candidate.number + step, candidate.total) in at_edges for step in (-1, 1)
        )
        is_placed = len(pages) > 1 or pages[0].lines[candidate.line].box is not None
        agrees = is_placed and candidate.number == candidate.sheet and candidate.total in (None, len(pages))
        if candidate.is_plain or candidate in series or (candidate.at_edge and (agrees or counts_up)):
            rests[candidate.sheet, candidate.line] = candidate.rest
    removed["page_furniture"] += len(rests)
    kept = []
    for sheet, page in enumerate(pages, 1):
        lines = []
        for index, line in enumerate(page.lines):
            if (sheet, index) not in rests:
                lines.append(line)
            elif rests[sheet, index]:
                lines.append(replace(line, text=rests[sheet, index]))
        kept.append(replace(page, lines=tuple(lines)))
    return kept


def _candidates(page: Page, sheet: int) -> list[_Candidate]:
    """Returns the lines of a page that could be its number. `sheet` is the page's place in the file, from 1."""
    candidates = []
    filled = [index for index, line in enumerate(page.lines) if line.text.strip()]
    for position, index in enumerate(filled):
        line = page.lines[index]
        text, rest = line.text.strip(), ""
        if line.box and (ending := _AT_END_OF_FOOTER.search(text[-20:])):
            text, rest = ending[1], text.removesuffix(ending[0])
        number = _NUMBER.fullmatch(text)
        if not number:
            continue
        value, total = int(number["page"]), int(number["total"]) if number["total"] else None
        if not 1 <= value <= (total or value):
            continue
        is_decorated = (number["opening"] or "").strip() in tuple("-–—") and bool(number["closing"])
        is_plain = is_decorated or ((number["link"] or "").lower() == "of" and (total or 0) <= _MAX_PAGES)
        if line.box:
            if not _stands_apart(line.box, page.lines) or _WANTS_A_VALUE.search(rest):
                continue
            at_edge = True
            is_plain = is_plain and not MARGIN_SHARE < line.box.middle < 1 - MARGIN_SHARE
        else:
            before = page.lines[filled[position - 1]].text if position else ""
            after = page.lines[filled[position + 1]].text if position + 1 < len(filled) else ""
            if not is_decorated and (_WANTS_A_VALUE.search(before[-40:]) or _COUNTED.match(after[:60])):
                continue
            at_edge = not (before and after)
            # Under a label with no colon, "2 of 12" is a count. A page number that cuts a sentence must be in a series.
            if not is_decorated and before and not before.rstrip().endswith("."):
                is_plain = False
        candidates.append(_Candidate(sheet, index, value, total, at_edge, is_plain, rest))
    return candidates


def _stands_apart(box: Box, lines: Sequence[Line]) -> bool:
    """Whether a number is in a header or footer, or alone under all else, and has no label before it."""
    neighbours = [(line.text, line.box) for line in lines if line.box and line.box is not box]
    if not neighbours:
        return True
    height = median(neighbour.height for _, neighbour in neighbours)
    beside = [
        (neighbour.left, text) for text, neighbour in neighbours if abs(neighbour.middle - box.middle) < height / 2
    ]
    before = max(((left, text) for left, text in beside if left < box.left), default=(0, ""))[1]
    above = [(neighbour.bottom, text) for text, neighbour in neighbours if neighbour.middle <= box.middle - height / 2]
    below = [neighbour.top for _, neighbour in neighbours if neighbour.middle >= box.middle + height / 2]
    bottom_above, text_above = max(above, default=(-1, ""))
    is_near_above = box.top - bottom_above < height
    if _WANTS_A_VALUE.search(before[-40:]) or (is_near_above and _WANTS_A_VALUE.search(text_above[-40:])):
        return False
    if box.middle <= MARGIN_SHARE:
        return not (beside and min(below, default=2) - box.bottom < height and _is_in_column(box, neighbours))
    if box.middle >= 1 - MARGIN_SHARE:
        return not (beside and is_near_above and _is_in_column(box, neighbours))
    return not (beside or below) and box.top - bottom_above > 3 * height


def _is_in_column(box: Box, neighbours: Sequence[tuple[str, Box]]) -> bool:
    """Whether another cell starts right above or below a number, as in a table that reaches into the margin."""
    return any(
        abs(neighbour.left - box.left) < box.height
        and 0.5 < abs(neighbour.middle - box.middle) / (box.height or 1) < 2.5
        for _, neighbour in neighbours
    )


def _series_in_one_text(candidates: list[_Candidate]) -> set[_Candidate]:
    """Finds "1/3", "2/3" and "3/3", all of them and in order, in a text that does not mark where its pages end."""
    by_total: dict[int, list[_Candidate]] = {}
    for candidate in candidates:
        if candidate.total and candidate.total > 1:
            by_total.setdefault(candidate.total, []).append(candidate)
    whole = [
        group
        for total, group in by_total.items()
        if [candidate.number for candidate in group] == [*range(1, total + 1)]
    ]
    return {candidate for group in whole if group[0].at_edge or group[-1].at_edge for candidate in group}
