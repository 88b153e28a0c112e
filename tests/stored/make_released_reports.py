"""Records what the first release read in some made-up reports.

Run it with that release on the path: `PYTHONPATH=RELEASE python -P tests/stored/make_released_reports.py`.
"""

import json
import runpy
from pathlib import Path

RECORD = Path(__file__).with_name("released-reports.json")
TABLE = [("Marker", "Result", "Cells"), ("ER", "Positive", "95%"), ("PR", "Negative", "0%")]
TEXT = """Lymphovascular invasion
[x] Present
[ ] Absent
___ Solid
_X_ Cystic
Marker | Result | Cells
ER | Positive | 95%
PR | Negative | 0%
1 of 2
\fIII^1 1111 1 II I Page: 2 of 2 The ﬁrm tumor is tan.
Patient name\tJane Doe
"""


def reports():
    # These helpers are loaded by their paths, because the release has a package called tests too.
    pdfs, replies = (
        runpy.run_path(Path(__file__).parents[1] / f"{name}.py") for name in ("typed_pdfs", "textract_replies")
    )
    pdf, grid, text = pdfs["pdf"], pdfs["grid"], pdfs["text"]
    fields = grid((60, 260), [("Margins:", "Negative"), ("Vascular invasion:", "Present"), ("Necrosis:", "Absent")])
    rows = [
        text(x, 500 - 14 * n, cell) for n, row in enumerate(TABLE) for x, cell in zip((60, 160, 260), row, strict=True)
    ]
    boxes = [text(60, 400, "Necrosis"), pdfs["square"](60, 386, crossed=True), text(74, 386, "Present")]
    sheet = replies["Sheet"]("The tumor is ~very firm.")
    sheet.grid(TABLE, top=0.4)
    sheet.field(sheet.line("Papillary", 0.1, 0.6), sheet.tick_box("SELECTED"))
    return {
        "fields.pdf": pdf(fields),
        "turned.pdf": pdf(fields + rows, rotate=90),
        "pages.pdf": pdf([*rows, *boxes, text(500, 30, "1 of 2")], [*fields, text(300, 30, "2")]),
        "text.txt": TEXT.encode(),
        "reply.json": json.dumps(replies["single_reply"](sheet)).encode(),
    }


if __name__ == "__main__":
    # These are the release's paths, and the tests import this file too.
    from raypath.reports.cleaning import clean
    from raypath.reports.reading import read_report

    found = {name: clean(read_report(name, data)) for name, data in reports().items()}
    record = {name: {"text": result.text, "removed": result.removed} for name, result in found.items()}
    RECORD.write_text(json.dumps(record, indent=1) + "\n")
