"""Replies in Textract's form, with planted content."""

import uuid

import numpy as np

LETTER, LINE_HEIGHT, PITCH = 0.009, 0.011, 0.015


class Sheet:
    """One page's blocks. Places are fractions of the upright page, which `turn` maps to those of the scan."""

    def __init__(self, *lines, turn=lambda corners: corners):
        self._turn, self.blocks = turn, []
        self._page = self._block("PAGE", [])
        for row, text in enumerate(lines):
            self.line(text, 0.1, 0.2 + PITCH * row)

    def line(self, text, left, top):
        """Words that start with ~ are handwritten. Returns the words' blocks."""
        words, start = [], left
        for word in text.split():
            kind = "HANDWRITING" if word[0] == "~" else "PRINTED"
            words.append(self._block("WORD", None, TextType=kind, **self._text(word.lstrip("~"), start, top)))
            start += LETTER * (len(word) + 1)
        self._on_page(self._block("LINE", words, **self._text(text.replace("~", ""), left, top)))
        return words

    def table(self, *cells):
        self._on_page(self._block("TABLE", [self._block("CELL", words) for words in cells]))

    def grid(self, rows, top):
        """A table with numbered cells."""
        cells = []
        for row, texts in enumerate(rows):
            for column, text in enumerate(texts):
                words = self.line(text, 0.05 + 0.22 * column, top + PITCH * row) if text else None
                cells.append(self._block("CELL", words, RowIndex=row + 1, ColumnIndex=column + 1))
        self._on_page(self._block("TABLE", cells))

    def field(self, label, answer):
        key, value = self._block("KEY_VALUE_SET", label), self._block("KEY_VALUE_SET", answer)
        key["Relationships"].append({"Type": "VALUE", "Ids": [value["Id"]]})
        self._on_page(key, value)

    def tick_box(self, status="NOT_SELECTED"):
        return [self._block("SELECTION_ELEMENT", None, SelectionStatus=status)]

    def _text(self, text, left, top):
        right, bottom = left + LETTER * len(text), top + LINE_HEIGHT
        corners = self._turn(np.array([(left, top), (right, top), (right, bottom), (left, bottom)]))
        return {"Text": text, "Confidence": 99.0, "Geometry": {"Polygon": [{"X": x, "Y": y} for x, y in corners]}}

    def _on_page(self, *blocks):
        self._page["Relationships"][0]["Ids"] += [block["Id"] for block in blocks]

    def _block(self, kind, children, **fields):
        block = {"BlockType": kind, "Id": str(uuid.uuid4()), **fields}
        if children is not None:
            block["Relationships"] = [{"Type": "CHILD", "Ids": [child["Id"] for child in children]}]
        self.blocks.append(block)
        return block


def single_reply(sheet):
    return {"DocumentMetadata": {"Pages": 1}, "Blocks": sheet.blocks}


def job_reply(*sheets, lost=()):
    """A job's whole result, less the pages numbered in `lost`."""
    numbered = [(number, sheet) for number, sheet in enumerate(sheets, 1) if number not in lost]
    blocks = [block | {"Page": number} for number, sheet in numbered for block in sheet.blocks]
    reply = {"JobStatus": "SUCCEEDED", "DocumentMetadata": {"Pages": len(sheets)}, "Blocks": blocks}
    warnings = [{"ErrorCode": "INTERNAL_SERVER_ERROR", "Pages": list(lost)}]
    return reply | ({"JobStatus": "PARTIAL_SUCCESS", "Warnings": warnings} if lost else {})


def paged(reply, size):
    """The same result in replies of `size` blocks. Each token is the position of the next reply."""
    blocks = reply.get("Blocks", [])
    starts = range(0, max(1, len(blocks)), size)
    return [
        reply | {"Blocks": blocks[start : start + size]} | ({"NextToken": str(n)} if n < len(starts) else {})
        for n, start in enumerate(starts, 1)
    ]
