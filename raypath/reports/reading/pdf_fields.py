"""The filled-in fields and the tick boxes of a PDF form."""

from collections.abc import Callable, Iterator

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from raypath.reports.document import TICKED, UNTICKED
from raypath.reports.reading.pdf_text import Insert

_BOXES = (pdfium_c.FPDF_FORMFIELD_CHECKBOX, pdfium_c.FPDF_FORMFIELD_RADIOBUTTON)
_TEXTS = (pdfium_c.FPDF_FORMFIELD_TEXTFIELD, pdfium_c.FPDF_FORMFIELD_COMBOBOX, pdfium_c.FPDF_FORMFIELD_LISTBOX)
_NOT_SHOWN = pdfium_c.FPDF_ANNOT_FLAG_HIDDEN | pdfium_c.FPDF_ANNOT_FLAG_NOVIEW


def annotations_of(page: pdfium.PdfPage) -> Iterator[pdfium_c.FPDF_ANNOTATION]:
    """Yields each annotation, which is open until the next is asked for."""
    for index in range(pdfium_c.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium_c.FPDFPage_GetAnnot(page, index)
        try:
            yield annotation
        finally:
            pdfium_c.FPDFPage_CloseAnnot(annotation)


def read_fields(page: pdfium.PdfPage) -> list[Insert] | None:
    """What each field shows, or None if the page has a typed note or a field that only OCR can read."""
    fields = []
    for annotation in annotations_of(page):
        subtype = pdfium_c.FPDFAnnot_GetSubtype(annotation)
        if subtype == pdfium_c.FPDF_ANNOT_FREETEXT:
            return None
        if subtype != pdfium_c.FPDF_ANNOT_WIDGET or pdfium_c.FPDFAnnot_GetFlags(annotation) & _NOT_SHOWN:
            continue
        kind = pdfium_c.FPDFAnnot_GetFormFieldType(page.formenv, annotation) if page.formenv else -1
        if kind < 0:
            return None
        if kind in _BOXES:
            text = TICKED if pdfium_c.FPDFAnnot_IsChecked(page.formenv, annotation) else UNTICKED
        elif kind in _TEXTS:
            text = " ".join(_value(page, annotation).split())
        else:
            continue
        place = pdfium_c.FS_RECTF()
        if text and pdfium_c.FPDFAnnot_GetRect(annotation, place):
            fields.append(Insert(text, (place.left, place.bottom, place.right, place.top)))
    return fields


def _value(page: pdfium.PdfPage, annotation: pdfium_c.FPDF_ANNOTATION) -> str:
    """A field's text. A list stores a code for its choice, and shows the choice's label."""
    options = range(pdfium_c.FPDFAnnot_GetOptionCount(page.formenv, annotation))
    chosen = [index for index in options if pdfium_c.FPDFAnnot_IsOptionSelected(page.formenv, annotation, index)]
    labels = [_text_from(pdfium_c.FPDFAnnot_GetOptionLabel, page.formenv, annotation, index) for index in chosen]
    return ", ".join(labels) or _text_from(pdfium_c.FPDFAnnot_GetFormFieldValue, page.formenv, annotation)


def _text_from(getter: Callable[..., int], *arguments: object) -> str:
    size_bytes = getter(*arguments, None, 0)
    buffer = (pdfium_c.FPDF_WCHAR * (size_bytes // 2))()
    getter(*arguments, buffer, size_bytes)
    return bytes(buffer)[:-2].decode("utf-16-le", "replace")
