"""Tick boxes found in a page's pixels. OCR seldom reads them, and a PDF may draw them as lines."""

from typing import NamedTuple

import cv2
import numpy as np

from raypath.reports.document import TICKED, UNTICKED

_MIN_SIDE_PX, _MAX_SIDE_PX = 15, 64  # 5 to 23 pt at 200 dpi
_STRAIGHT_PX = 11
_INK_SHARE_OF_PAPER = 0.78
_MIN_SIDE_COVERED = 0.94  # less would let a bold D or O pass
_MIN_TICK_SHARE = 0.06  # of the inside
_SOLID_SHARE = 0.95
_MIN_BLANK_PX, _MAX_BLANK_PX = 24, 110
_MAX_RULE_PX = 6
_LETTER_PX = 20


class DrawnBox(NamedTuple):
    """A square, or the room above a short rule, with its edges in pixels."""

    left: int
    top: int
    right: int
    bottom: int
    ink_share: float
    is_rule: bool = False

    @property
    def side(self) -> int:
        return self.right - self.left

    @property
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    @property
    def sign(self) -> str:
        """The text that stands for it. Whether a rule counts as a box depends on the rest of the report."""
        is_ticked = self.ink_share >= _MIN_TICK_SHARE
        if self.is_rule:
            return "_X_" if is_ticked else "___"
        return TICKED if is_ticked else UNTICKED


def find_boxes(grey: np.ndarray) -> list[DrawnBox]:
    """Finds the squares of a letter's size that stand free on a uint8 page."""
    ink = _ink(grey)
    level = cv2.morphologyEx(ink, cv2.MORPH_OPEN, np.ones((1, _STRAIGHT_PX), np.uint8))
    upright = cv2.morphologyEx(ink, cv2.MORPH_OPEN, np.ones((_STRAIGHT_PX, 1), np.uint8))
    boxes = []
    for left, top, width, height, _ in cv2.connectedComponentsWithStats(np.maximum(level, upright))[2][1:].tolist():
        if min(width, height) < _MIN_SIDE_PX or max(width, height) > 2 * _MAX_SIDE_PX:
            continue
        # A tick may stick out, so the box reaches only as far as its long strokes.
        area = np.s_[top : top + height, left : left + width]
        (first_row, height), (first_column, width) = _long_strokes(level[area]), _long_strokes(upright[area].T)
        top, left = top + first_row, left + first_column
        if not _MIN_SIDE_PX <= width <= _MAX_SIDE_PX or abs(width - height) > 0.15 * width:
            continue
        area = np.s_[top : top + height, left : left + width]
        if _has_two_sides(level[area]) and _has_two_sides(upright[area].T):
            margin = round(0.22 * width)
            inside = ink[area][margin:-margin, margin:-margin]
            box = DrawnBox(left, top, left + width, top + height, float(inside.mean()))
            if _stands_free(box, ink):
                boxes.append(box)
    # A solid square is a bullet or a redaction, unless there are empty boxes of its size.
    empty_sides = {box.side + slack for box in boxes if box.sign == UNTICKED for slack in range(-2, 3)}
    return [box for box in boxes if box.ink_share < _SOLID_SHARE or box.side in empty_sides]


def find_blanks(grey: np.ndarray) -> list[DrawnBox]:
    """Finds the short rules that start a line, as in "___ Absent", whichever way up the page lies. OCR skips them."""
    ink = _ink(grey)
    by_turn = []
    for turns in range(4):
        blanks = _upright_blanks(np.ascontiguousarray(np.rot90(ink, turns)))
        for done in range(turns, 0, -1):
            height = ink.shape[done % 2]
            blanks = [
                blank._replace(left=height - blank.bottom, top=blank.left, right=height - blank.top, bottom=blank.right)
                for blank in blanks
            ]
        by_turn.append(blanks)
    return max(by_turn, key=len)


def _upright_blanks(ink: np.ndarray) -> list[DrawnBox]:
    """Finds the short rules that start a line, in the ink mask of an upright page."""
    level = cv2.morphologyEx(ink, cv2.MORPH_OPEN, np.ones((1, _STRAIGHT_PX), np.uint8))
    level = cv2.morphologyEx(level, cv2.MORPH_CLOSE, np.ones((1, 3), np.uint8))
    blanks = []
    for left, top, width, height, _ in cv2.connectedComponentsWithStats(level)[2][1:].tolist():
        if not (_MIN_BLANK_PX <= width <= _MAX_BLANK_PX and height <= _MAX_RULE_PX and top > _LETTER_PX):
            continue
        right, bottom, above = left + width, top + height, slice(top - _LETTER_PX, top - 1)
        starts_line = not ink[above, max(0, left - 2 * _LETTER_PX) : max(0, left - 4)].any()
        words = slice(right + 3, right + 4 * _LETTER_PX)
        # A dash stands at the middle of the words after it, and a blank at their foot.
        ink_above, ink_below = int(ink[above, words].sum()), int(ink[bottom : bottom + _LETTER_PX // 3, words].sum())
        if starts_line and ink_above > 5 * _LETTER_PX and ink_below < 0.12 * ink_above:
            share = float(ink[above, left:right].mean())
            blanks.append(DrawnBox(left, above.start, right, bottom, share, is_rule=True))
    # A rule with ink above it is an underlined word, unless it is in line with an empty one.
    empty = [blank for blank in blanks if blank.ink_share < 0.01]
    return [
        blank
        for blank in blanks
        if any(max(abs(blank.left - model.left), abs(blank.right - model.right)) <= 6 for model in empty)
    ]


def without_boxes(grey: np.ndarray, boxes: list[DrawnBox]) -> np.ndarray:
    """Paints over the boxes, and over the ends of ticks that stick out of them."""
    _, shapes, stats, _ = cv2.connectedComponentsWithStats(_ink(grey))
    covered = np.zeros(grey.shape, np.uint8)
    for box in boxes:
        area = np.s_[box.top : box.bottom, box.left : box.right]
        covered[area] = 1
        for shape in np.unique(shapes[area]):
            left, top, width, height, _ = stats[shape]
            if shape and max(width, height) < 2 * box.side:
                around = np.s_[top : top + height, left : left + width]
                covered[around] |= shapes[around] == shape
    return np.where(cv2.dilate(covered, np.ones((5, 5), np.uint8)), np.uint8(np.median(grey)), grey)


def _ink(grey: np.ndarray) -> np.ndarray:
    return (grey < _INK_SHARE_OF_PAPER * np.median(grey[::4, ::4])).astype(np.uint8)


def _long_strokes(strokes: np.ndarray) -> tuple[int, int]:
    """The first row with a long level stroke, and the number of rows from there to the last."""
    lengths = strokes.sum(axis=1)
    rows = np.flatnonzero(lengths >= 0.4 * lengths.max())
    return int(rows[0]), int(rows[-1] - rows[0] + 1)


def _has_two_sides(strokes: np.ndarray) -> bool:
    """Whether level strokes run along all of the top and all of the bottom."""
    band = max(2, round(0.12 * len(strokes)))
    return all(side.any(axis=0).mean() >= _MIN_SIDE_COVERED for side in (strokes[:band], strokes[-band:]))


def _stands_free(box: DrawnBox, ink: np.ndarray) -> bool:
    """Whether a box has little ink around it, unlike a blotted letter in a word. A tick may cross one side."""
    reach = round(0.25 * box.side)
    surroundings = ink[max(0, box.top - reach) : box.bottom + reach, max(0, box.left - reach) : box.right + reach]
    outside = int(surroundings.sum()) - int(ink[box.top : box.bottom, box.left : box.right].sum())
    return outside < 0.12 * box.side**2
