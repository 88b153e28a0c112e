"""From Amazon Textract's replies to pages of print, less their tables, tick boxes and handwriting."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_pascal

from raypath.errors import SourceError
from raypath.reports.document import Box, Line, Page

# Of a line's height, above and below. Textract's boxes hug the ink, and the layout rules expect some air around it.
_PADDING = 0.12
_SAVE_ALL = "Follow NextToken to the end, and save all the replies in one list"


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal, allow_inf_nan=False)


class _Point(_Part):
    x: float = Field(ge=-10, le=10)
    y: float = Field(ge=-10, le=10)


class _Geometry(_Part):
    polygon: list[_Point] = Field(min_length=4, max_length=4)  # clockwise from the text's own top left


class _Relationship(_Part):
    type: str
    ids: list[str] | None = None


class _Block(_Part):
    block_type: str = Field(pattern=r"^[A-Z_]+$")  # new kinds are passed over, but not a misspelt WORD
    id: str
    page: int | None = None
    relationships: list[_Relationship] | None = None

    def related(self, kind: str) -> list[str]:
        return [other for own in self.relationships or () if own.type == kind for other in own.ids or ()]


class _Text(_Block):
    text: str
    confidence: float = Field(ge=0, le=100)
    geometry: _Geometry
    text_type: str | None = None

    @property
    def corners(self) -> np.ndarray:
        return np.array([(point.x, point.y) for point in self.geometry.polygon])


class _Metadata(_Part):
    pages: int = Field(ge=1, le=3000)


class _Warning(_Part):
    pages: list[int] | None = None


class _Reply(_Part):
    job_status: Literal["SUCCEEDED", "PARTIAL_SUCCESS"] | None = None  # a synchronous call has none
    next_token: str | None = None
    document_metadata: _Metadata
    warnings: list[_Warning] | None = None
    blocks: list[dict[str, Any]] | None = None


def read_saved(data: bytes) -> list[Page]:
    """Read a JSON file that holds one reply, or a list of one report's replies.

    Raises:
        SourceError: It holds something else, or lacks part of the report.
    """
    try:
        saved = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"The file is not JSON ({error}). Save Textract's reply, or a list of them, again.") from None
    pages = read_replies(saved if isinstance(saved, list) else [saved])
    if lost := [str(number) for number, page in enumerate(pages, 1) if page is None]:
        raise SourceError(
            f"Textract's reply lacks page {', '.join(lost[:10])}{', …' * (len(lost) > 10)} of {len(pages)}. "
            f"{_SAVE_ALL}; if the job ended in PARTIAL_SUCCESS, run it again."
        )
    return [page for page in pages if page]


def read_replies(replies: Sequence[Any]) -> list[Page | None]:
    """Read the replies of one job, or of a synchronous call for each page. A page that was not read is None."""
    _refuse_unfinished(replies)
    try:
        parsed = [_Reply.model_validate(reply) for reply in replies]
        blocks = _Blocks(block for reply in parsed for block in reply.blocks or ())
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))  # never the value, which may be the report's text
        raise SourceError(f"Textract's reply has no usable {field}. Save it as it came, with every field.") from None
    if parsed[-1].next_token:
        raise SourceError(
            f"Textract's reply is cut short: it ends with a NextToken. {_SAVE_ALL}; if you have already joined "
            "their blocks, remove NextToken."
        )
    pages = _in_order(parsed, blocks.of_type("PAGE"))
    on_pages = {part for page in pages if page for part in page.related("CHILD")}
    if all(pages) and any(line.id not in on_pages for line in blocks.of_type("LINE")):
        raise SourceError("Textract's reply has lines that belong to no page. Save it as it came, with every field.")
    return [blocks.read_page(page) if page else None for page in pages]


def _refuse_unfinished(replies: Sequence[Any]) -> None:
    if not replies or not all(isinstance(own, dict) and own.keys() & {"Blocks", "JobStatus"} for own in replies):
        raise SourceError(
            "The JSON is no reply of Amazon Textract's: it has no Blocks. Name the report itself, or what "
            "AnalyzeDocument, DetectDocumentText or their Get… calls returned."
        )
    for reply in replies:
        if reply.get("JobStatus") == "FAILED":
            raise SourceError(f"The Textract job failed ({reply.get('StatusMessage') or 'no reason'}). Run it again.")
        if reply.get("JobStatus") == "IN_PROGRESS":
            raise SourceError("The Textract job was still in progress. Save its replies once it has succeeded.")


def _in_order(replies: list[_Reply], pages: list[_Block]) -> list[_Block | None]:
    is_job = any(reply.job_status or reply.document_metadata.pages > 1 for reply in replies)
    count = replies[0].document_metadata.pages if is_job else len(replies)
    numbered = {page.page if is_job and page.page else number: page for number, page in enumerate(pages, 1)}
    if len(numbered) < len(pages) or not all(1 <= number <= count for number in numbered):
        raise SourceError("The replies are of several Textract jobs. Keep one report's job in each file.")
    if any(reply.job_status == "PARTIAL_SUCCESS" for reply in replies):
        warned = {number for reply in replies for warning in reply.warnings or () for number in warning.pages or ()}
        numbered = {number: page for number, page in numbered.items() if number not in warned}
        if len(numbered) == count:
            raise SourceError("The Textract job ended in PARTIAL_SUCCESS and names no lost page. Run it again.")
    return [numbered.get(number) for number in range(1, count + 1)]


class _Blocks:
    """A report's blocks, which name each other by id, also from one reply to the next."""

    def __init__(self, given: Iterable[dict[str, Any]]) -> None:
        parsed = ((_Text if own.get("BlockType") in ("LINE", "WORD") else _Block).model_validate(own) for own in given)
        self._by_id = {block.id: block for block in parsed}

    def of_type(self, block_type: str) -> list[_Block]:
        return [block for block in self._by_id.values() if block.block_type == block_type]

    def read_page(self, page: _Block) -> Page:
        parts = self._related([page], "CHILD")
        unwanted = self._unwanted(parts)
        removed = Counter(unwanted.values())
        lines = [part for part in parts if isinstance(part, _Text)]
        printed = []
        for line in lines:
            words = [word for word in self._related([line], "CHILD") if isinstance(word, _Text)] or [line]
            words = [word for word in words if word.id not in unwanted]
            if kept := [word for word in words if word.text_type != "HANDWRITING"]:
                printed.append(kept)
            removed["handwriting"] += len(words) - len(kept)
        return Page(tuple(_placed(printed, lines)), "textract", dict(+removed))

    def _unwanted(self, parts: list[_Block]) -> dict[str, str]:
        """Why each tick box, word of its label or word of a table is left out, by id."""
        unwanted: dict[str, str] = {}
        for key in (part for part in parts if part.block_type == "KEY_VALUE_SET"):
            answer = self._related([key, *self._related([key], "VALUE")], "CHILD")
            if any(own.block_type == "SELECTION_ELEMENT" for own in answer):
                unwanted |= {own.id: "form" for own in answer}
        cells = self._related([part for part in parts if part.block_type == "TABLE"], "CHILD")
        for own in self._related(cells, "CHILD"):
            unwanted[own.id] = "form" if own.block_type == "SELECTION_ELEMENT" else "table"
        return unwanted

    def _related(self, blocks: Iterable[_Block], kind: str) -> list[_Block]:
        try:
            return [self._by_id[other] for block in blocks for other in block.related(kind)]
        except KeyError:
            raise SourceError(f"Textract's reply names blocks that it does not hold. {_SAVE_ALL}.") from None


def _placed(printed: list[list[_Text]], lines: list[_Text]) -> Iterator[Line]:
    """Make a line of each run of words, with its box on the page turned upright and straightened."""
    if not printed:
        return
    to_upright = _to_upright(np.array([line.corners for line in lines]))
    for words in printed:
        corners = (np.concatenate([word.corners for word in words]) - 0.5) @ to_upright + 0.5
        (left, top), (right, bottom) = corners.min(axis=0).tolist(), corners.max(axis=0).tolist()
        air = _PADDING * (bottom - top)
        box = Box(*(round(edge, 4) for edge in (left, top - air, right, bottom + air)))
        confidence = np.average([word.confidence for word in words], weights=[len(word.text) + 1 for word in words])
        yield Line(" ".join(word.text for word in words), box, round(float(confidence) / 100, 3))


def _to_upright(corners: np.ndarray) -> np.ndarray:
    """Find the matrix that makes most of the text, given as (lines, 4, 2), run to the right and its lines go down.

    Both directions are measured: in fractions of a page that is not square, they are not at right angles.
    """
    along, down = corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 0]
    weights = np.linalg.norm(along, axis=1) + 1e-9
    axes = np.array([_usual_direction(along, weights), _usual_direction(down, weights)])
    return np.linalg.inv(axes) if np.linalg.det(axes) > 0.1 else np.eye(2)


def _usual_direction(vectors: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    turns = np.exp(1j * np.arctan2(vectors[:, 1], vectors[:, 0]))
    mean = np.angle(weights @ turns)  # the median is taken around it, where angles do not wrap
    angle = mean + np.quantile(np.angle(turns * np.exp(-1j * mean)), 0.5, weights=weights, method="inverted_cdf")
    return np.cos(angle), np.sin(angle)
