"""The words of a born-digital page, put together by where their letters stand and not by when they are drawn."""

import ctypes
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from raypath.reports.document import TICKED, UNTICKED, Box, Line

Rectangle = tuple[float, float, float, float]  # left, bottom, right and top in the PDF's own points

_SAME_DIRECTION_DEG = 4
# In heights of a letter:
_SAME_BASELINE = 0.45  # superscripts and subscripts stay in their line
_WORD_GAP = 0.13
_CELL_GAP = 0.72
_OVERPRINT = 0.08
_MIN_LETTERS_TO_JUDGE_SPACING = 6
_WINGDINGS = dict.fromkeys("opqr¨", UNTICKED) | dict.fromkeys("xýþ", TICKED) | {"ü": "✓"}
_DINGBATS = dict.fromkeys("opqr", UNTICKED) | dict.fromkeys("345678", "✓")


class Glyph(NamedTuple):
    """A character as the page draws it. `position` is its index in PDFium's text."""

    text: str
    position: int
    rectangle: Rectangle
    origin: tuple[float, float]
    angle_deg: int
    ends_word: bool


class Insert(NamedTuple):
    """What a page shows beside its characters: a form field's value, or a drawn tick box."""

    text: str
    rectangle: Rectangle


class _Letter(NamedTuple):
    """A glyph in the frame in which it runs to the right, with y going down."""

    glyph: Glyph
    left: float
    right: float
    baseline: float
    height: float


def read_glyphs(characters: pdfium.PdfTextPage, text: str) -> list[Glyph]:
    """Lists the characters that leave a mark. `text` has one for each of PDFium's."""
    glyphs = []
    matrix = pdfium_c.FS_MATRIX()
    x, y = ctypes.c_double(), ctypes.c_double()
    for index, character in enumerate(text):
        if character.isspace():
            continue
        pdfium_c.FPDFText_GetMatrix(characters, index, matrix)
        pdfium_c.FPDFText_GetCharOrigin(characters, index, x, y)
        sign = math.copysign(1, pdfium_c.FPDFText_GetFontSize(characters, index))
        angle = math.degrees(math.atan2(sign * matrix.b, sign * matrix.a))
        rectangle = characters.get_charbox(index, loose=True)
        if not math.isfinite(angle + x.value + y.value + sum(rectangle)):
            continue
        # PDFium adds spaces of its own, which follow the order of drawing.
        ends_word = text[index + 1 : index + 2].isspace() and not pdfium_c.FPDFText_IsGenerated(characters, index + 1)
        shown = _as_shown(characters, index, character)
        glyphs.append(Glyph(shown, index, rectangle, (x.value, y.value), round(angle) % 360, ends_word))
    return glyphs


def lines_of(
    glyphs: Sequence[Glyph], inserts: Sequence[Insert], page: Rectangle, shows: Callable[[list[int]], bool]
) -> tuple[Line, ...]:
    """Makes a line of each run of words, on the page turned so that most of its text is upright.

    Text in other directions, such as a note along the margin, follows without a place. `shows` tells whether the word
    with the given indices can be seen.
    """
    directions = list(_by_direction(glyphs)) or [(0, [])]
    main_deg = directions[0][0]
    page_box = _turned(page, main_deg)
    lines, heights = [], []
    for angle_deg, members in directions:
        for row in _rows([_letter(glyph, angle_deg) for glyph in members]):
            for words in _phrases(_at_their_pitch(row), shows):
                text = " ".join("".join(letter.glyph.text for letter in word) for word in words)
                text = with_whole_characters(text)
                box = _box_of([letter for word in words for letter in word])
                heights.append(box.height)
                lines.append(Line(text, _in_fractions(box, page_box) if angle_deg == main_deg else None))
    line_height = median(heights or [12])
    for insert in inserts:
        box = _first_line(_turned(insert.rectangle, main_deg), line_height)
        lines.append(Line(insert.text, _in_fractions(box, page_box)))
    return tuple(lines)


def _as_shown(characters: pdfium.PdfTextPage, index: int, character: str) -> str:
    """Returns a character as it is drawn. Symbol fonts have tick boxes under the codes of letters and digits."""
    if character in _WINGDINGS or character in _DINGBATS:
        font = ctypes.create_string_buffer(128)
        pdfium_c.FPDFText_GetFontInfo(characters, index, font, len(font), None)
        if b"wingdings" in font.value.lower():
            return _WINGDINGS.get(character, character)
        if b"dingbats" in font.value.lower():
            return _DINGBATS.get(character, character)
    return character


def _by_direction(glyphs: Sequence[Glyph]) -> Iterator[tuple[int, list[Glyph]]]:
    """Groups glyphs by the way that they run, the commonest first."""
    groups: dict[int, list[Glyph]] = {}
    group_of = {}
    for angle, _ in Counter(glyph.angle_deg for glyph in glyphs).most_common():
        near = [direction for direction in groups if abs((angle - direction + 180) % 360 - 180) <= _SAME_DIRECTION_DEG]
        group_of[angle] = groups.setdefault(near[0] if near else angle, [])
    for glyph in glyphs:
        group_of[glyph.angle_deg].append(glyph)
    yield from groups.items()


def _turned_point(x: float, y: float, angle_deg: int) -> tuple[float, float]:
    cos, sin = math.cos(math.radians(angle_deg)), math.sin(math.radians(angle_deg))
    return x * cos + y * sin, x * sin - y * cos


def _turned(rectangle: Rectangle, angle_deg: int) -> Box:
    """Returns the box around a rectangle, in the frame in which text at this angle runs to the right."""
    xs, ys = zip(*(_turned_point(x, y, angle_deg) for x in rectangle[::2] for y in rectangle[1::2]), strict=True)
    return Box(min(xs), min(ys), max(xs), max(ys))


def _letter(glyph: Glyph, angle_deg: int) -> _Letter:
    left, baseline = _turned_point(*glyph.origin, angle_deg)
    box = _turned(glyph.rectangle, angle_deg)
    # The rectangle around a slanting letter is too wide, but has the right centre.
    right = max(left, box.left + box.right - left) if angle_deg % 90 else box.right
    return _Letter(glyph, left, right, baseline, box.height)


def _rows(letters: list[_Letter]) -> Iterator[list[_Letter]]:
    """Groups letters by their baselines, from the top."""
    row: list[_Letter] = []
    for letter in sorted(letters, key=lambda letter: letter.baseline):
        if row and letter.baseline - row[0].baseline > _SAME_BASELINE * min(letter.height, 1.5 * row[0].height):
            yield _from_left_to_right(row)
            row = []
        row.append(letter)
    if row:
        yield _from_left_to_right(row)


def _from_left_to_right(row: list[_Letter]) -> list[_Letter]:
    """Sorts a row, keeping letters that were drawn side by side together: a value may be typed over a rule."""
    row = sorted(row, key=lambda letter: letter.glyph.position)
    if 2 * sum(unicodedata.bidirectional(letter.glyph.text) in ("R", "AL") for letter in row) > len(row):
        return row  # PDFium has put Hebrew or Arabic in the order in which it is read
    runs = [[row[0]]]
    for before, letter in pairwise(row):
        if before.left <= letter.left <= before.right + _WORD_GAP * letter.height:
            runs[-1].append(letter)
        else:
            runs.append([letter])
    runs.sort(key=lambda run: run[0].left)
    kept = [runs[0], *(run for before, run in pairwise(runs) if not _is_overprint(before, run))]
    return [letter for run in kept for letter in run]


def _is_overprint(first: list[_Letter], second: list[_Letter]) -> bool:
    """Whether a run of letters repeats another in the same place. Some programs make bold type so."""
    is_same_text = [letter.glyph.text for letter in first] == [letter.glyph.text for letter in second]
    return is_same_text and second[0].left - first[0].left < _OVERPRINT * first[0].height


def _gap(before: _Letter, after: _Letter) -> float:
    """Returns the space between two letters, in letter heights."""
    return max(after.left - before.right, before.left - after.right) / max(before.height, after.height, 1e-3)


def _split(letters: list[_Letter], breaks: Iterable[bool]) -> list[list[_Letter]]:
    parts = [[letters[0]]]
    for letter, is_break in zip(letters[1:], breaks, strict=True):
        if is_break:
            parts.append([])
        parts[-1].append(letter)
    return parts


def _phrases(row: list[_Letter], shows: Callable[[list[int]], bool]) -> Iterator[list[list[_Letter]]]:
    """Cuts a row at its wide gaps, and gives the visible words of each part."""
    for phrase in _split(row, (_gap(*pair) > _CELL_GAP for pair in pairwise(row))):
        words = _split(phrase, _word_breaks(phrase))
        if visible := [word for word in words if shows([letter.glyph.position for letter in word])]:
            yield visible


def _at_their_pitch(row: list[_Letter]) -> list[_Letter]:
    """Where letters of different widths are set on a typewriter's grid, give each the width of its place."""
    steps = [(after.left - before.left, before) for before, after in pairwise(row) if before.glyph.text.isalpha()]
    if len(steps) < _MIN_LETTERS_TO_JUDGE_SPACING:
        return row
    pitch = median(step for step, _ in steps)
    on_grid = [
        letter for step, letter in steps if step > 0.9 * pitch > 0 and abs(math.remainder(step, pitch)) < 0.02 * pitch
    ]
    widths = [letter.right - letter.left for letter in on_grid]
    if len(on_grid) < 0.9 * len(steps) or min(widths) > 0.7 * max(widths):
        return row
    return [letter._replace(right=letter.left + pitch) for letter in row]


def _word_breaks(phrase: list[_Letter]) -> list[bool]:
    """Tells for each pair of neighbours whether a space lies between them, also where all letters are set apart."""
    gaps = [_gap(*pair) for pair in pairwise(phrase)]
    letter_spacing = 0.0
    if sum(letter.glyph.text.isalpha() for letter in phrase) >= _MIN_LETTERS_TO_JUDGE_SPACING:
        letter_spacing = max(0, sorted(gaps)[len(gaps) // 4])
    return [
        gap > letter_spacing + _WORD_GAP or before.glyph.ends_word for gap, before in zip(gaps, phrase, strict=False)
    ]


def _box_of(letters: list[_Letter]) -> Box:
    """Places a run by its baseline, since fonts differ in the room that they claim above and below it."""
    baseline, height = median(letter.baseline for letter in letters), median(letter.height for letter in letters)
    left, right = min(letter.left for letter in letters), max(letter.right for letter in letters)
    return Box(left, baseline - 0.8 * height, right, baseline + 0.2 * height)


def _first_line(box: Box, line_height: float) -> Box:
    """Returns where a form field's first line lies: in the middle of a low field, and at the top of a tall field."""
    top = box.middle - line_height / 2 if box.height < 2.5 * line_height else box.top
    return Box(box.left, top, box.right, top + line_height)


def _in_fractions(box: Box, page: Box) -> Box:
    width, height = page.right - page.left, page.height
    xs = [round((x - page.left) / width, 4) for x in (box.left, box.right)]
    ys = [round((y - page.top) / height, 4) for y in (box.top, box.bottom)]
    return Box(xs[0], ys[0], xs[1], ys[1])


def with_whole_characters(text: str) -> str:
    """Joins the two halves in which PDFium, counting in UTF-16 units, may give a rare character."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
