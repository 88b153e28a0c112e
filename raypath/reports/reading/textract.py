"""Turns Amazon Textract's replies into pages of print, without their handwriting."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_pascal

from raypath.errors import SourceError
from raypath.reports.document import TICKED, UNTICKED, Box, Line, Page
from raypath.reports.options import DEFAULT, TextOptions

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
    row_index: int | None = Field(None, ge=1)  # of a table's cell
    column_index: int | None = Field(None, ge=1, le=1000)
    selection_status: str | None = None  # of a tick box

    @property
    def sign(self) -> str:
        return TICKED if self.selection_status == "SELECTED" else UNTICKED

    def related(self, kind: str) -> list[str]:
        """Returns the ids of the blocks that have this kind of relationship to the block."""
        ids: list[str] = []
        for relationship in self.relationships or ():
            if relationship.type == kind:
                ids += relationship.ids or ()
        return ids


class _Text(_Block):
    text: str
    confidence: float = Field(ge=0, le=100)
    geometry: _Geometry
    text_type: str | None = None

    @property
    def corners(self) -> np.ndarray:
        return np.array([(point.x, point.y) for point in self.geometry.polygon])


class _TickBox(_Block):
    geometry: _Geometry | None = None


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


def read_saved(data: bytes, options: TextOptions = DEFAULT) -> list[Page]:
    """Reads a JSON file that holds one reply, or a list of one report's replies.

    Raises:
        SourceError: It holds something else, or lacks part of the report.
    """
    try:
        saved = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"The file is not JSON ({error}). Save Textract's reply, or a list of them, again.") from None
    pages = read_replies(saved if isinstance(saved, list) else [saved], options)
    if lost := [str(number) for number, page in enumerate(pages, 1) if page is None]:
        listed = [*lost[:10], "…"] if len(lost) > 10 else lost
        raise SourceError(
            f"Textract's reply lacks page {', '.join(listed)} of {len(pages)}. "
            f"{_SAVE_ALL}; if the job ended in PARTIAL_SUCCESS, run it again."
        )
    return [page for page in pages if page]


def read_replies(replies: Sequence[Any], options: TextOptions = DEFAULT) -> list[Page | None]:
    """Reads the replies of one job, or of a synchronous call for each page. A page that was not read is None."""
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
    return [blocks.read_page(page, keep_tables=options.keep_tables) if page else None for page in pages]


def _refuse_unfinished(replies: Sequence[Any]) -> None:
    if not replies or not all(isinstance(reply, dict) and reply.keys() & {"Blocks", "JobStatus"} for reply in replies):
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
    """Returns the PAGE blocks by page number, with None for each page that Textract did not read."""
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
        kinds: dict[str, type[_Block]] = {"LINE": _Text, "WORD": _Text, "SELECTION_ELEMENT": _TickBox}
        parsed = (kinds.get(str(block.get("BlockType")), _Block).model_validate(block) for block in given)
        self._by_id = {block.id: block for block in parsed}

    def of_type(self, block_type: str) -> list[_Block]:
        return [block for block in self._by_id.values() if block.block_type == block_type]

    def read_page(self, page: _Block, *, keep_tables: bool) -> Page:
        parts = self._related([page], "CHILD")
        lines = [part for part in parts if isinstance(part, _Text)]
        unwanted = {} if keep_tables else self._unwanted(parts)
        removed = Counter(unwanted.values())
        runs = []
        for line in lines:
            words = [word for word in self._related([line], "CHILD") if isinstance(word, _Text)] or [line]
            words = [word for word in words if word.id not in unwanted]
            if printed := [word for word in words if word.text_type != "HANDWRITING"]:
                runs.append(printed)
            removed["handwriting"] += len(words) - len(printed)
        if not runs:
            return Page((), "textract", dict(+removed))
        to_upright = _to_upright(np.array([line.corners for line in lines]))
        if keep_tables:
            placed = self._with_tables_and_boxes(parts, runs, to_upright)
        else:
            placed = [_placed(words, to_upright) for words in runs]
        return Page(tuple(placed), "textract", dict(+removed))

    def _with_tables_and_boxes(
        self, parts: list[_Block], runs: list[list[_Text]], to_upright: np.ndarray
    ) -> list[Line]:
        """Places the runs of words with the tick boxes written in, and each table as a whole."""
        words = {word.id: word for run in runs for word in run}
        free_boxes = []
        for box, label in self._tick_boxes(parts).values():
            if label and label[0].id in words:
                words[label[0].id] = words[label[0].id].model_copy(update={"text": f"{box.sign} {label[0].text}"})
            elif box.geometry:
                fields = {"BlockType": "WORD", "Id": box.id, "Text": box.sign, "Confidence": 100}
                words[box.id] = _Text.model_validate(fields | {"Geometry": box.geometry})
                free_boxes.append([words[box.id]])
        lines = []
        for table in (part for part in parts if part.block_type == "TABLE"):
            rows = [[[words.pop(part) for part in cell if part in words] for cell in row] for row in self._grid(table)]
            if rows := [row for row in rows if any(row)]:
                lines.append(_table_line(rows, to_upright))
        for run in (*runs, *free_boxes):
            if outside_tables := [words[word.id] for word in run if word.id in words]:
                lines.append(_placed(outside_tables, to_upright))
        return lines

    def _tick_boxes(self, parts: list[_Block]) -> dict[str, tuple[_TickBox, list[_Text]]]:
        """Each tick box by id, with the words of its label if Textract names one."""
        fields = [part for part in parts if part.block_type == "KEY_VALUE_SET"]
        cells = self._related([part for part in parts if part.block_type == "TABLE"], "CHILD")
        held = [*parts, *self._related([*fields, *cells], "CHILD")]
        boxes: dict[str, tuple[_TickBox, list[_Text]]] = {
            box.id: (box, []) for box in held if isinstance(box, _TickBox)
        }
        cell_of = {part: cell.id for cell in cells for part in cell.related("CHILD")}
        for key in fields:
            answer = self._related(self._related([key], "VALUE"), "CHILD")
            label = [word for word in self._related([key], "CHILD") if isinstance(word, _Text)]
            if len(answer) != 1 or not label:
                continue
            # A box alone in a cell belongs to its row and its column, not to one label.
            [box] = answer
            if isinstance(box, _TickBox) and cell_of.get(box.id) == cell_of.get(label[0].id):
                boxes[box.id] = box, label
        return boxes

    def _grid(self, table: _Block) -> list[list[list[str]]]:
        """A table's rows, as the ids of what each cell holds."""
        rows: dict[int, dict[int, list[str]]] = {}
        for cell in self._related([table], "CHILD"):
            if cell.row_index and cell.column_index:
                rows.setdefault(cell.row_index, {})[cell.column_index] = cell.related("CHILD")
        columns = sorted({column for row in rows.values() for column, held in row.items() if held})
        return [[row.get(column, []) for column in columns] for _, row in sorted(rows.items())]

    def _unwanted(self, parts: list[_Block]) -> dict[str, str]:
        """Why each tick box, word of its label or word of a table is left out, by id."""
        unwanted: dict[str, str] = {}
        for key in (part for part in parts if part.block_type == "KEY_VALUE_SET"):
            answer = self._related([key, *self._related([key], "VALUE")], "CHILD")
            if any(block.block_type == "SELECTION_ELEMENT" for block in answer):
                unwanted |= {block.id: "form" for block in answer}
        cells = self._related([part for part in parts if part.block_type == "TABLE"], "CHILD")
        for block in self._related(cells, "CHILD"):
            unwanted[block.id] = "form" if block.block_type == "SELECTION_ELEMENT" else "table"
        return unwanted

    def _related(self, blocks: Iterable[_Block], kind: str) -> list[_Block]:
        try:
            return [self._by_id[block_id] for block in blocks for block_id in block.related(kind)]
        except KeyError:
            raise SourceError(f"Textract's reply names blocks that it does not hold. {_SAVE_ALL}.") from None


def _placed(words: list[_Text], to_upright: np.ndarray) -> Line:
    """Makes a line of a run of words, with its box on the page turned upright and straightened."""
    confidence = np.average([word.confidence for word in words], weights=[len(word.text) + 1 for word in words])
    return Line(" ".join(word.text for word in words), _box_of(words, to_upright), round(float(confidence) / 100, 3))


def _box_of(words: list[_Text], to_upright: np.ndarray) -> Box:
    corners = (np.concatenate([word.corners for word in words]) - 0.5) @ to_upright + 0.5
    (left, top), (right, bottom) = corners.min(axis=0).tolist(), corners.max(axis=0).tolist()
    air = _PADDING * (bottom - top)
    return Box(*(round(edge, 4) for edge in (left, top - air, right, bottom + air)))


def _table_line(rows: list[list[list[_Text]]], to_upright: np.ndarray) -> Line:
    """Writes each row as "| ER | Positive |". All stand at the height of the first, so that nothing comes between."""
    words = [word for row in rows for cell in row for word in cell]
    first = _box_of(words[:1], to_upright)
    box = _box_of(words, to_upright)._replace(top=first.top, bottom=first.bottom)
    texts = (" | ".join(_cell_text(cell, to_upright) for cell in row) for row in rows)
    return Line("\n".join(f"| {text} |" for text in texts), box, _placed(words, to_upright).confidence)


def _cell_text(words: list[_Text], to_upright: np.ndarray) -> str:
    if any(word.text in (TICKED, UNTICKED) for word in words):  # Textract lists a cell's boxes before its words
        boxes = {word.id: _box_of([word], to_upright) for word in words}
        top, height = min(box.middle for box in boxes.values()), max(box.height for box in boxes.values()) or 1
        words = sorted(words, key=lambda word: (round((boxes[word.id].middle - top) / height), boxes[word.id].left))
    return " ".join(word.text for word in words).replace("|", " ")


def _to_upright(corners: np.ndarray) -> np.ndarray:
    """Finds the matrix that makes most of the text, given as (lines, 4, 2), run to the right and its lines go down.

    Both directions are measured: in fractions of a page that is not square, they are not at right angles.
    """
    along, down = corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 0]
    weights = np.linalg.norm(along, axis=1) + 1e-9
    axes = np.array([_usual_direction(along, weights), _usual_direction(down, weights)])
    return np.linalg.inv(axes) if np.linalg.det(axes) > 0.1 else np.eye(2)


def _usual_direction(vectors: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Returns the weighted median direction of vectors, as a unit vector."""
    turns = np.exp(1j * np.arctan2(vectors[:, 1], vectors[:, 0]))
    mean = np.angle(weights @ turns)  # the median is taken around it, where angles do not wrap
    angle = mean + np.quantile(np.angle(turns * np.exp(-1j * mean)), 0.5, weights=weights, method="inverted_cdf")
    return np.cos(angle), np.sin(angle)
