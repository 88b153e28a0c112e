"""A report as it was read, before any cleaning."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple, Self

# How every kind of tick box is written once it has been found.
TICKED, UNTICKED = "☒", "☐"


class Box(NamedTuple):
    """A place on the upright, straightened page, in fractions of its width and height."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2


@dataclass(frozen=True)
class Line:
    """A run of text. OCR gives one for each cell of a row, and for each side of a redaction bar.

    Attributes:
        text: The characters, as read.
        box: Where they are, or None in a text file.
        confidence: From 0 to 1. Text that needed no OCR has 1.
        slant_deg: The angle to the page's other lines, which tells handwriting and stamps from print.
    """

    text: str
    box: Box | None = None
    confidence: float = 1.0
    slant_deg: float = 0.0


@dataclass(frozen=True)
class Page:
    """The lines of one page, and how they were read. A blank page has none.

    `removed` counts, by reason, the words and tick boxes that Textract's own labels ruled out.
    """

    lines: tuple[Line, ...]
    method: Literal["ocr", "textract", "direct"]
    removed: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Document:
    """Every page of a report. It holds identifiers, so it must be kept as safely as the report itself."""

    pages: tuple[Page, ...]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(tuple(map(_page_from, json.loads(text)["pages"])))


def _page_from(fields: dict) -> Page:
    return Page(tuple(map(_line_from, fields["lines"])), fields["method"], fields["removed"])


def _line_from(fields: dict) -> Line:
    box = Box(*fields["box"]) if fields["box"] else None
    return Line(fields["text"], box, fields["confidence"], fields["slant_deg"])
