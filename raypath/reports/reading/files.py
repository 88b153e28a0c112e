"""Reads a report file into pages of text."""

import io
from pathlib import PurePath

from PIL import Image

from raypath.errors import SourceError
from raypath.reports.document import Document, Line, Page
from raypath.reports.options import DEFAULT, TextOptions
from raypath.reports.reading import images, pdf, textract

OCR_VERSION = 2  # raise it when OCR would read the same pixels differently
MAX_PAGES = 500
MAX_FILE_BYTES = 1_000_000_000
MAX_TEXT_BYTES = 10_000_000

_SCAN_SUFFIXES = (".pdf", ".png", ".jpg", ".jpeg", ".tif", ".tiff")
# What passes for a report by its name alone. Most JSON files are something else.
SUFFIXES = (*_SCAN_SUFFIXES, ".txt")


def may_need_ocr(name: str) -> bool:
    """Whether a file is a PDF or page image, and not text or a reply of Textract."""
    return name.lower().endswith(_SCAN_SUFFIXES)


def count_pages(name: str, data: bytes) -> int:
    """Counts a report's pages without OCR. A text file is one page.

    Raises:
        SourceError: The file is of an unknown type, damaged, encrypted or too large.
    """
    suffix = PurePath(name).suffix.lower()
    if suffix not in (*SUFFIXES, ".json"):
        raise SourceError(f"A report's name must end in {', '.join(SUFFIXES)} or .json. Convert or rename the file.")
    max_bytes = MAX_TEXT_BYTES if suffix == ".txt" else MAX_FILE_BYTES
    if len(data) > max_bytes:
        raise SourceError(f"The file has over {max_bytes:,} bytes. Keep one report in each file.")
    if suffix == ".txt":
        _decode(data)
        return 1
    if suffix == ".json":
        return len(textract.read_saved(data))
    pages = (pdf if suffix == ".pdf" else images).count_pages(data)
    if pages > MAX_PAGES:
        raise SourceError(f"The file has {pages:,} pages, and the limit is {MAX_PAGES}. Keep one report in each file.")
    return pages


def read_report(name: str, data: bytes, options: TextOptions = DEFAULT, earlier: Document | None = None) -> Document:
    """Reads every page of a PDF, page image, UTF-8 text or saved Textract reply, with OCR for the scanned ones.

    Args:
        name: The file's name, whose suffix gives its type.
        data: The file's contents.
        options: How it is read.
        earlier: The same file as an earlier version read it, which spares OCR of the pages that would not differ.

    Raises:
        SourceError: The file is of an unknown type, damaged, encrypted or too large.
    """
    suffix = PurePath(name).suffix.lower()
    if suffix == ".json":
        return Document(tuple(textract.read_saved(data, options)))
    count_pages(name, data)  # refuses a bad file before any OCR is spent on it
    if suffix == ".txt":
        return read_text(_decode(data), options)
    earlier_pages = dict(enumerate(earlier.pages)) if earlier else {}
    return Document(tuple((pdf if suffix == ".pdf" else images).read_pages(data, options, earlier_pages)))


def read_text(text: str, options: TextOptions = DEFAULT) -> Document:
    """Splits plain text into pages at its form feeds."""
    pages = [text] if options.is_legacy else [page for page in text.split("\f") if page.strip()] or [text]
    return Document(tuple(Page(tuple(map(Line, page.splitlines())), "direct") for page in pages))


def page_as_png(name: str, data: bytes, index: int) -> bytes:
    """Draws one page of a PDF or page image as the local OCR would see it."""
    grey = (pdf if name.lower().endswith(".pdf") else images).draw_page(data, index)
    Image.fromarray(grey).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def _decode(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SourceError(f"The text is not UTF-8 (at byte {error.start:,}). Save it as UTF-8.") from None
