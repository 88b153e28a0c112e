import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raypath
from raypath.cohorts.folders import is_kind
from raypath.errors import InputError, SourceError
from raypath.reports.cleaning.clean import clean
from raypath.reports.document import Document
from raypath.reports.options import TextOptions
from raypath.reports.reading.files import count_pages, read_report
from tests.textract_replies import PITCH, Sheet, job_reply, paged, single_reply

FIRST = ("The specimen holds a carci-", "noma that invades the fat.")
SECOND = ("Margins: free of tumor.",)
BOTH = "The specimen holds a carcinoma that invades the fat.\nMargins: free of tumor."
WHOLE_REAL_REPLIES = (
    *("form1005-response", "gib__90_degrees", "gib_multi_page_tables", "multi-page-forms-samples-2-page"),
    *("patient_intake_form_sample", "test-multicol-response", "test-response"),
)


def read(saved, **options):
    return read_report("reply.json", json.dumps(saved).encode(), TextOptions(**options))


def two_pages(**options):
    return job_reply(Sheet(*FIRST), Sheet(*SECOND), **options)


def real(real_data, name):
    return json.loads((real_data / "textract-json" / f"{name}.json").read_bytes())


def test_a_ticked_box_gives_its_label_under_its_question():
    sheet = Sheet("Histologic type")
    sheet.field(sheet.line("Clear cell", 0.1, 0.215), sheet.tick_box())
    sheet.field(sheet.line("Papillary", 0.1, 0.23), sheet.tick_box("SELECTED"))
    assert clean(read(single_reply(sheet))).text == "Histologic type: Papillary"


def test_without_keep_tables_they_are_dropped_and_counted_with_tick_boxes_and_handwriting():
    sheet = Sheet("The tumor is ~very ~firm tan and soft.", "~papillary")
    sheet.table(sheet.line("Left kidney", 0.1, 0.4), sheet.line("~7", 0.5, 0.4), sheet.tick_box())
    sheet.field(sheet.line("Clear cell", 0.1, 0.5), sheet.tick_box())
    sheet.field(sheet.line("Margins:", 0.1, 0.6), sheet.line("free", 0.2, 0.6))
    document = read(single_reply(sheet), keep_tables=False)
    assert Document.from_json(document.to_json()) == document
    cleaned = clean(document)
    assert cleaned.text == "The tumor is tan and soft.\nMargins: free"
    assert cleaned.removed == {"handwriting": 3, "table": 3, "form": 4}


def test_a_handwritten_page_is_illegible_and_an_empty_one_blank():
    cleaned = clean(read(job_reply(Sheet("~clear ~cell"), Sheet())))
    assert (cleaned.excluded, cleaned.removed) == ("illegible", {"blank_page": 1, "handwriting": 2})


@given(st.integers(1, 30))
def test_a_job_reads_the_same_however_it_was_paged(size):
    assert clean(read(paged(two_pages(), size))).text == BOTH


def test_a_list_may_hold_a_synchronous_reply_for_each_page():
    replies = [single_reply(Sheet(*FIRST)), single_reply(Sheet(*SECOND))]
    assert clean(read(replies)).text == BOTH
    assert count_pages("a.JSON", json.dumps(replies).encode("utf-16")) == 2


@given(st.floats(-180, 180), st.sampled_from([0.7, 1, 1.4]))
def test_a_page_reads_the_same_at_any_angle(angle_deg, aspect):
    cos, sin = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
    size = np.array([1, aspect])
    sheet = Sheet(turn=lambda corners: (corners - 0.5) * size @ [[cos, sin], [-sin, cos]] / size + 0.5)
    rows = [("Site:", "kidney"), ("Grade:", "three"), ("Margins:", "free")]
    for row in (2, 0, 1):
        sheet.line(rows[row][1], 0.7, 0.3 + PITCH * row)
        sheet.line(rows[row][0], 0.1, 0.3 + PITCH * row)
    assert clean(read(single_reply(sheet))).text == "Site: kidney\nGrade: three\nMargins: free"


@pytest.mark.parametrize("count", [2, 3])
def test_running_text_is_read_column_by_column(count):
    columns = [
        ("The left kidney has", "a firm mass that", "invades the renal", "sinus and vein."),
        ("The adrenal gland is", "free of tumor and", "of usual size."),
        ("Two lymph nodes are", "found in the hilar", "fat and are benign."),
    ][:count]
    title, end = "Gross description of the specimen as it came from the operating room.", "All margins " * 6 + "inked."
    sheet = Sheet(title)
    for number, column in enumerate(columns):
        for row, text in enumerate(column):
            sheet.line(text, 0.1 + 0.25 * number, 0.3 + PITCH * (row + 0.5 * number))
    sheet.line(end, 0.1, 0.5)
    assert clean(read(single_reply(sheet))).text.split() == " ".join([title, *sum(columns, ()), end]).split()


def test_labels_keep_their_values_even_if_those_are_phrases():
    rows = ["Site of the tumor|upper pole of kidney", "Extent of the tumor|into the renal vein"]
    rows += ["State of the margins|free of all tumor", "State of the nodes|none were found"]
    sheet = Sheet()
    for row, text in enumerate(rows):
        for left, cell in zip((0.1, 0.5), text.split("|"), strict=True):
            sheet.line(cell, left, 0.3 + PITCH * row)
    assert clean(read(single_reply(sheet))).text == "\n".join(rows).replace("|", " ")


def without(reply, kind):
    return reply | {"Blocks": [block for block in reply["Blocks"] if block["BlockType"] != kind]}


def stripped(reply, field):
    return reply | {"Blocks": [{key: block[key] for key in block if key != field} for block in reply["Blocks"]]}


@pytest.mark.parametrize(
    ("saved", "complaint"),
    [
        ({"JobStatus": "FAILED", "StatusMessage": "INVALID_IMAGE_TYPE"}, r"failed \(INVALID_IMAGE_TYPE"),
        ({"JobStatus": "IN_PROGRESS"}, "still in progress"),
        (paged(two_pages(), 13)[0], "cut short"),
        (paged(two_pages(), 13)[1:], "lacks page 1 of 2"),
        (paged(two_pages(), 7)[::2], "blocks that it does not hold"),
        (two_pages(lost=[2]), "lacks page 2 of 2"),
        (two_pages() | {"JobStatus": "PARTIAL_SUCCESS", "Warnings": [{"Pages": [1]}]}, "lacks page 1 of 2"),
        (two_pages() | {"JobStatus": "PARTIAL_SUCCESS"}, "names no lost page"),
        ([two_pages(), two_pages()], "several Textract jobs"),
        (without(two_pages(), "WORD"), "blocks that it does not hold"),
        (stripped(two_pages(), "Relationships"), "belong to no page"),
        (json.loads(json.dumps(two_pages()).replace('"WORD"', '"word"', 1)), "no usable BlockType"),
        (stripped(two_pages(), "Geometry"), "no usable Geometry"),
        *((other, "no reply of Amazon Textract's") for other in ([], {"JobId": "1"}, [{"file_id": 1}], "text", None)),
    ],
)
def test_a_reply_that_is_not_whole_is_refused(saved, complaint):
    with pytest.raises(SourceError, match=complaint):
        read(saved)


@given(st.data())
def test_a_damaged_reply_is_read_or_refused_without_quoting_it(data):
    reply = two_pages()
    part = data.draw(st.sampled_from(range(-1, len(reply["Blocks"]))))
    fields = reply if part < 0 else reply["Blocks"][part]
    fields[data.draw(st.sampled_from(sorted(fields)))] = data.draw(st.sampled_from([None, -1, "Doe", ["Doe"], {}]))
    try:
        outcome = len(read(reply).pages)
    except SourceError as error:
        outcome = "Doe" in str(error)
    assert outcome in (2, False)


def test_the_ocr_command_prints_a_reply_and_names_a_broken_one(tmp_path):
    (path := tmp_path / "reply.json").write_text(json.dumps(two_pages()))
    assert raypath.ocr(path).text == BOTH
    path.write_text(path.read_text()[:-9])
    with pytest.raises(InputError, match=r"reply\.json: The file is not JSON"):
        raypath.ocr(path)


def test_json_beside_reports_is_not_taken_for_one():
    assert [is_kind(name, "report") for name in ("p1.pdf", "p1.json", "metadata.cart.json")] == [True, False, False]


def middle(block):
    box = block["Geometry"]["BoundingBox"]
    return box["Left"] + box["Width"] / 2, box["Top"] + box["Height"] / 2


def lies_in(block, area):
    (x, y), box = middle(block), area["Geometry"]["BoundingBox"]
    is_inside = 0 <= x - box["Left"] <= box["Width"] and 0 <= y - box["Top"] <= box["Height"]
    return is_inside and block.get("Page") == area.get("Page")


@pytest.mark.parametrize("name", WHOLE_REAL_REPLIES)
def test_real_replies_keep_the_printed_words_that_lie_in_no_cell_or_tick_box_label(real_data, name):
    """The reference goes by where words lie, and the reader by how blocks name each other."""
    reply = real(real_data, name)
    blocks = reply["Blocks"]
    words, boxes, cells = ([b for b in blocks if b["BlockType"] == k] for k in ("WORD", "SELECTION_ELEMENT", "CELL"))
    values = {b["Id"] for b in blocks if b.get("EntityTypes") == ["VALUE"] and any(lies_in(box, b) for box in boxes)}
    labels = [b for b in blocks if b.get("EntityTypes") == ["KEY"] and b["Relationships"][0]["Ids"][0] in values]
    printed = [word for word in words if word["TextType"] == "PRINTED"]
    expected = Counter(word["Text"] for word in printed if not any(lies_in(word, area) for area in cells + labels))
    document = read(reply, keep_tables=False)
    kept = Counter(word for page in document.pages for line in page.lines for word in line.text.split())
    assert kept == expected
    assert kept.total() + sum(sum(page.removed.values()) for page in document.pages) == len(words) + len(boxes)
    assert len(document.pages) == reply["DocumentMetadata"]["Pages"]


def test_real_columns_and_a_real_sideways_page_are_read_in_order(real_data):
    text = " ".join(clean(read(real(real_data, "test-multicol-response"))).text.split())
    assert "has two columns, with the intention to read the left column fully before starting the right." in text
    marks = ("natural reading order", "within one paragraph", "A horizontally separate right column.", "A final footer")
    assert sorted(marks, key=text.index) == list(marks)
    # The same form, scanned upright and on its side
    pair = (real(real_data, name) | {"NextToken": None} for name in ("gib", "gib__90_degrees"))
    upright, sideways = (clean(read(reply)).text.splitlines() for reply in pair)
    assert [line for line in upright if "checked" in line] == [line for line in sideways if "checked" in line] != []


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("gib", "cut short"), ("test-failed-response", "job failed"), ("test-inprogress-response", "in progress")],
)
def test_real_unfinished_replies_are_refused(real_data, name, complaint):
    with pytest.raises(SourceError, match=complaint):
        read(real(real_data, name))
