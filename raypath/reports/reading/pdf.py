"""Reads PDF pages: their embedded text where it can be trusted, and otherwise their pixels by OCR."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import pairwise

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from raypath.errors import SourceError
from raypath.reports.document import Box, Line, Page
from raypath.reports.options import TextOptions
from raypath.reports.reading import ocr
from raypath.reports.reading.drawn_boxes import find_boxes
from raypath.reports.reading.images import refuse_oversize
from raypath.reports.reading.pdf_fields import annotations_of, read_fields
from raypath.reports.reading.pdf_text import Glyph, Insert, Rectangle, lines_of, read_glyphs, with_whole_characters

_OCR_PX_PER_PT = 200 / 72
_MAX_PICTURE_SHARE = 0.2  # of the page; more than a logo takes, so the pictures may hold text
_MAX_UNMAPPED_SHARE = 0.1  # of the characters; a font without a Unicode map gives only these
_UNMAPPED = re.compile(r"[\x00\x01\x03-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_MIN_INK_CONTRAST = 16  # grey levels
_CELL_GAP = 1.5  # line heights
_HYPHEN_AT_BREAK = "\x02"  # PDFium's mark for a hyphen and the line break after it
_LINE = re.compile(rf"[^\r\n{_HYPHEN_AT_BREAK}]+{_HYPHEN_AT_BREAK}?")
_WORD = re.compile(r"\S+")
_PLACEHOLDERS = "_[]()☐□❏❑○\uf06f\uf071\uf0a8"


def count_pages(data: bytes) -> int:
    """Counts pages without reading them."""
    with _opened(data) as document:
        return len(document)


def read_pages(data: bytes, options: TextOptions, earlier: Mapping[int, Page]) -> Iterator[Page]:
    """Reads each page directly if it is born digital, and otherwise by OCR, unless it was read so `earlier`."""
    with _opened(data) as document:
        for index in range(len(document)):
            with closing(document[index]) as page:
                read_directly = _lines_as_drawn if options.is_legacy else _lines_by_position
                if not _looks_scanned(page) and (lines := read_directly(page)):
                    yield Page(lines, "direct")
                else:
                    yield ocr.read_scan(_render(page).to_numpy(), options, earlier.get(index))


def draw_page(data: bytes, index: int) -> np.ndarray:
    """Returns one page as uint8 grey levels."""
    with _opened(data) as document, closing(document[index]) as page:
        return _render(page).to_numpy().copy()


@contextmanager
def _opened(data: bytes) -> Iterator[pdfium.PdfDocument]:
    try:
        with closing(pdfium.PdfDocument(data)) as document:
            document.init_forms()  # or filled-in fields are not drawn
            yield document
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY):
            raise SourceError("The PDF is encrypted. Save a copy without the password.") from error
        raise SourceError("The file is damaged, has no pages or is not a PDF. Copy or export it again.") from error


def _render(page: pdfium.PdfPage) -> pdfium.PdfBitmap:
    for picture in page.get_objects([pdfium_c.FPDF_PAGEOBJ_IMAGE]):
        refuse_oversize(*picture.get_px_size())  # PDFium may unpack all of it, however small it is drawn
    scale = min(_OCR_PX_PER_PT, ocr.MAX_SIDE_PX / max(page.get_size()))
    return page.render(scale=scale, grayscale=True)


def _looks_scanned(page: pdfium.PdfPage) -> bool:
    """Whether the page may show text that its embedded characters miss or get wrong."""
    picture_area_pt2 = 0.0
    for item in page.get_objects():
        if item.type == pdfium_c.FPDF_PAGEOBJ_IMAGE:
            picture_area_pt2 += _area_pt2(item)
        elif item.type == pdfium_c.FPDF_PAGEOBJ_TEXT and _is_invisible(item):
            return True
    return picture_area_pt2 > _MAX_PICTURE_SHARE * math.prod(page.get_size())


def _is_invisible(text: pdfium.PdfObject) -> bool:
    return pdfium_c.FPDFTextObj_GetTextRenderMode(text) == pdfium_c.FPDF_TEXTRENDERMODE_INVISIBLE


def _area_pt2(picture: pdfium.PdfObject | None) -> float:
    """Returns a picture's area on the page: a unit square, scaled by its matrix and by those of its groups."""
    if picture is None:
        return 1.0
    matrix = picture.get_matrix()
    return abs(matrix.a * matrix.d - matrix.b * matrix.c) * _area_pt2(picture.container)


def _text_of(characters: pdfium.PdfTextPage) -> str:
    """Returns the page's characters, or none if its fonts do not say which they draw."""
    codes = (pdfium_c.FPDFText_GetUnicode(characters, index) for index in range(characters.count_chars()))
    text = "".join(chr(code) if code <= 0x10FFFF else "\ufffd" for code in codes)
    return "" if not text.strip() or len(_UNMAPPED.findall(text)) > _MAX_UNMAPPED_SHARE * len(text) else text


class _View:
    """Where a page's words lie, and whether a reader can see them. Words are given by their characters' indices."""

    def __init__(self, page: pdfium.PdfPage, characters: pdfium.PdfTextPage) -> None:
        bitmap = _render(page)
        self._grey = bitmap.to_numpy()
        self._converter = bitmap.get_posconv(page)
        self._characters = characters

    def box(self, word: Iterable[int]) -> Box:
        height, width = self._grey.shape
        return Box(*(self._edges_px(word, loose=True) / (width, height, width, height)).round(4).tolist())

    def shows(self, word: Iterable[int]) -> bool:
        """Whether a word can be seen on the page. A bar drawn over a name leaves the name in the file."""
        left, top, right, bottom = (self._edges_px(word, loose=False) + np.array([-1, -1, 1, 1])).clip(min=0)
        pixels = self._grey[top:bottom, left:right]
        return bool(pixels.size and np.ptp(pixels) >= _MIN_INK_CONTRAST)

    def tick_boxes(self) -> Iterator[Insert]:
        for box in find_boxes(self._grey):
            corners = [self._converter.to_page(box.left, box.top), self._converter.to_page(box.right, box.bottom)]
            yield Insert(box.sign, tuple(np.sort(corners, axis=0).ravel().tolist()))

    def _edges_px(self, word: Iterable[int], *, loose: bool) -> np.ndarray:
        boxes = np.array([self._characters.get_charbox(index, loose=loose) for index in word])
        to_pixel = self._converter.to_bitmap
        return np.sort([to_pixel(*boxes[:, :2].min(axis=0)), to_pixel(*boxes[:, 2:].max(axis=0))], axis=0).ravel()


def _lines_by_position(page: pdfium.PdfPage) -> tuple[Line, ...]:
    """Returns the page's own lines, form fields and tick boxes, or nothing if it takes OCR to read them."""
    with closing(page.get_textpage()) as characters:
        text, fields = _text_of(characters), read_fields(page)
        if not text or fields is None:
            return ()
        view = _View(page, characters)
        glyphs = read_glyphs(characters, text.replace(_HYPHEN_AT_BREAK, "-"))
        boxes = []
        for box in view.tick_boxes():
            is_field = any(_centre_is_in(box.rectangle, field.rectangle) for field in fields)
            inside = {glyph for glyph in glyphs if _centre_is_in(glyph.rectangle, box.rectangle)}
            if not is_field and not any(map(_is_boxed_value, inside)):
                boxes.append(box)
                glyphs = [glyph for glyph in glyphs if glyph not in inside]
        # A field may lie over a box or a rule that was typed for those who fill the form in by hand.
        glyphs = [
            glyph
            for glyph in glyphs
            if glyph.text not in _PLACEHOLDERS
            or not any(_centre_is_in(glyph.rectangle, field.rectangle) for field in fields)
        ]
        return lines_of(glyphs, [*fields, *boxes], page.get_bbox(), view.shows)


def _centre_is_in(inner: Rectangle, outer: Rectangle) -> bool:
    left, bottom, right, top = outer
    return left <= (inner[0] + inner[2]) / 2 <= right and bottom <= (inner[1] + inner[3]) / 2 <= top


def _is_boxed_value(glyph: Glyph) -> bool:
    """Whether a square holds a digit or a letter, and so is no tick box."""
    return glyph.text.isascii() and glyph.text.isalnum() and glyph.text not in "xX"


def _lines_as_drawn(page: pdfium.PdfPage) -> tuple[Line, ...]:
    """Returns the page's own lines in the order of drawing, or nothing if it has form fields or typed notes."""
    subtypes = set(map(pdfium_c.FPDFAnnot_GetSubtype, annotations_of(page)))
    if subtypes & {pdfium_c.FPDF_ANNOT_WIDGET, pdfium_c.FPDF_ANNOT_FREETEXT}:
        return ()
    with closing(page.get_textpage()) as characters:
        if not (text := _text_of(characters)):
            return ()
        view = _View(page, characters)
        lines = []
        for line in _LINE.finditer(text):
            words = [word for word in _WORD.finditer(text, *line.span()) if view.shows(range(*word.span()))]
            if words:
                lines.append(_line_of([word[0] for word in words], [view.box(range(*word.span())) for word in words]))
    return tuple(lines)


def _line_of(words: list[str], boxes: list[Box]) -> Line:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    gaps = ("\t" if b.left - a.right > _CELL_GAP * a.height else " " for a, b in pairwise(boxes))
    text = words[0] + "".join(gap + word for gap, word in zip(gaps, words[1:], strict=True))
    text = with_whole_characters(text)
    return Line(text.replace(_HYPHEN_AT_BREAK, "-"), Box(min(lefts), min(tops), max(rights), max(bottoms)))
