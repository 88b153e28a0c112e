"""Born-digital pages are read as a person sees them."""

import random

import pytest

from raypath.reports.cleaning.clean import clean
from raypath.reports.reading import ocr
from raypath.reports.reading.files import read_report
from tests.typed_pdfs import COURIER_WIDTH, PITCH, check_box, column, grid, pdf, square, text, text_field, turned

FIELDS = [("Margins:", "Negative"), ("Vascular invasion:", "Present, in a small vein"), ("Necrosis:", "Absent")]
FIELDS_READ = "\n".join(map(" ".join, FIELDS))
LEFT = ["The left kidney holds a firm", "mass that invades the renal", "sinus and the vein. It is tan."]
RIGHT = ["Sections show nests of large", "cells with a fine network of", "vessels. Mitoses are rare."]


@pytest.fixture(autouse=True)
def no_ocr(monkeypatch):
    monkeypatch.setattr(ocr, "read_page", lambda *arguments: pytest.fail("OCR was used"))


def read(*pages, **options):
    return clean(read_report("report.pdf", pdf(*pages, **options))).text


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270, 2, 30])
def test_labels_keep_their_values_however_the_page_and_its_text_are_turned(rotate, degrees):
    assert read(turned(grid((200, 400), FIELDS), degrees), rotate=rotate) == FIELDS_READ


@pytest.mark.parametrize("seed", range(12))
def test_words_and_letters_may_be_drawn_in_any_order(seed):
    rng = random.Random(seed)
    font, by_letter = [("Courier", False), ("Courier", True), ("Helvetica", True)][seed % 3]
    drawings = []
    for row, line in enumerate(LEFT):
        place = 0
        for piece in line if by_letter else [f"{word} " for word in line.split()]:
            if piece.strip():
                drawings.append(text(200 + COURIER_WIDTH * place, 600 - PITCH * row, piece.strip(), font, size=9))
            place += len(piece)
    rng.shuffle(drawings)
    assert read(turned(drawings, rng.choice([0, 90, 180, 270])), rotate=rng.choice([0, 90, 180])) == " ".join(LEFT)


@pytest.mark.parametrize("case", [str, str.upper])
@pytest.mark.parametrize("offset", [0, 5])
def test_columns_of_prose_are_not_interleaved(case, offset):
    title, end = "Findings in the kidney, as seen by eye and then under the microscope, in that order", FIELDS_READ
    left, right = column(100, map(case, LEFT)), column(300, map(case, RIGHT), top=600 - offset)
    across = [drawn for pair in zip(right, left, strict=True) for drawn in pair]
    found = read([*grid((100, 300), FIELDS, top=545), *across, text(100, 630, title)])
    assert found.split() == " ".join([title, *map(case, LEFT + RIGHT), end]).split()


def test_fields_beside_prose_do_not_break_its_sentences():
    side = ["Side: left", "Weight: 300 g", "Size: 4 cm"]
    assert read(column(400, side) + column(100, LEFT)) == "\n".join([" ".join(LEFT), *side])


def test_a_note_along_the_margin_follows_the_text():
    assert read(turned([text(560, 700, "Amended copy")], 90) + column(200, LEFT)) == " ".join(LEFT) + "\nAmended copy"


def test_doubled_spaced_and_raised_letters_stay_in_their_words():
    bold = [text(100, 600, "Diagnosis"), text(100, 500, "Size 4 cm"), text(143, 504, "2", size=6)]
    spaced = ["2 Tc", text(100, 550, "FINAL REPORT"), "0 Tc"]
    over_a_rule = [text(100, 450, "_" * 20), text(110, 451, "Benign tissue")]
    found = read([*bold, *spaced, *over_a_rule, text(100.3, 600, "Diagnosis")])
    assert found == "Diagnosis\nFINAL REPORT\nSize 4 cm2\nBenign tissue"


@pytest.mark.parametrize("pitch", [14, 26])
def test_a_table_keeps_its_headings_with_empty_and_wrapped_cells(pitch):
    rows = [("Marker", "Result", "Cells", "Note"), ("ER", "Positive", "95%", ""), ("PR", "Negative", "", "Controls")]
    drawings = grid((100, 170, 240, 310), rows, pitch=pitch) + column(310, ["are stained"], top=588 - 2 * pitch)
    assert read([*drawings, text(100, 450, "The margins are free.")]).splitlines() == [
        "Marker ER: Result Positive, Cells 95%",
        "Marker PR: Result Negative, Note Controls are stained",
        "The margins are free.",
    ]


@pytest.mark.parametrize("rotate", [0, 90])
@pytest.mark.parametrize(
    "tick",
    [square(100, 572, crossed=True), text(101, 573, "X", size=8), text(101, 573, "4", "ZapfDingbats", size=7)],
    ids=["lines", "letter", "dingbat"],
)
def test_boxes_that_are_drawn_as_lines_are_read(tick, rotate):
    boxes = [square(100, 586), square(100, 572), square(100, 558), tick]
    labels = column(114, ["Absent", "Present", "Indeterminate"], top=586)
    assert read([*boxes, *labels, text(100, 600, "Vascular invasion")], rotate=rotate) == "Vascular invasion: Present"


def test_a_digit_in_a_square_is_no_tick():
    assert read([text(100, 600, "Grade:"), "135 596 14 14 re S", text(139, 600, "3")]) == "Grade: 3"


@pytest.mark.parametrize("rotate", [0, 270])
def test_a_filled_form_gives_each_value_after_its_label(rotate):
    labels = [*column(100, ["Patient name", "Margins:", "Necrosis:", "Side:"], pitch=20)]
    labels += [text(215, 560, "Present"), text(315, 560, "Absent")]
    fields = [
        check_box(300, 560, checked=True),
        check_box(200, 560, checked=False),
        text_field(200, 580, "Free of tumor"),
        text_field(200, 600, "Jane Doe"),
        text_field(200, 500, "Hidden words", "/F 2"),
        "/FT/Ch/Ff 131072/Opt[[(1)(Left)][(2)(Right)]]/V(2)/Rect[200 536 300 551]",
    ]
    assert read(labels, fields=fields, rotate=rotate) == "Margins: Free of tumor\nNecrosis: Absent\nSide: Right"


@pytest.mark.parametrize("y", [30, 770])
@pytest.mark.parametrize("form", ["{} of 2", "{}/2", "{}", "- {} -", "[{}]", "p. {}", "1{}"])
def test_page_numbers_go(form, y):
    pages = [[text(100, 400, LEFT[number - 1]), text(600, y, form.format(number))] for number in (1, 2)]
    assert read(*pages) == " ".join(LEFT[:2])


def test_findings_in_the_margin_are_no_page_numbers_or_footers():
    first = grid((100, 300), [("Size", "4 cm"), ("Positive nodes", "1/2")], top=60)
    second = grid((100, 300), [("Tumor extent", "4 cm"), ("Tumor foci", "2")], top=60)
    assert read(first, second).splitlines() == ["Size 4 cm", "Positive nodes 1/2", "Tumor extent 4 cm", "Tumor foci 2"]
    assert read([text(100, 400, "Nodes"), text(100, 40, "3/12")]).split() == ["Nodes", "3/12"]
