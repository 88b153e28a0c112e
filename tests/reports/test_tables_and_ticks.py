"""Tables and tick boxes become text that keeps each finding with its label."""

import io
import json
import random

import pytest
from PIL import Image, ImageDraw, ImageFont

from raypath.reports.cleaning.clean import clean
from raypath.reports.masking.mask import mask, plan_masking
from raypath.reports.options import TextOptions
from raypath.reports.reading.drawn_boxes import find_blanks, find_boxes
from raypath.reports.reading.files import read_report, read_text
from raypath.reports.reading.pdf import draw_page
from tests.textract_replies import Sheet, single_reply
from tests.typed_pdfs import grid, pdf

MARKERS = [
    ("Marker", "Result", "Cells"),
    ("ER", "Positive", "95%"),
    ("PR", "Negative", ""),
    ("HER2", "Equivocal", "2+"),
]
MARKERS_READ = (
    "Marker ER: Result Positive, Cells 95%\nMarker PR: Result Negative\nMarker HER2: Result Equivocal, Cells 2+"
)


def cleaned(text, **options):
    return clean(read_text(text), TextOptions(**options)).text


def with_strokes(rows):
    return "report.txt", "\n".join(f"| {' | '.join(row)} |" for row in rows).encode()


def with_tabs(rows):
    return "report.txt", "\n".join(map("\t".join, rows)).encode()


def with_spaces(rows):
    return "report.txt", "\n".join("".join(cell.ljust(26) for cell in row) for row in rows).encode()


def typeset(rows):
    return "report.pdf", pdf(grid(range(60, 60 + 140 * len(rows[0]), 140), rows))


def from_textract(rows):
    sheet = Sheet()
    sheet.grid(rows, top=0.3)
    return "report.json", json.dumps(single_reply(sheet)).encode()


@pytest.fixture(params=[with_strokes, with_tabs, with_spaces, typeset, from_textract])
def table_text(request):
    def table_text(rows, **options):
        return clean(read_report(*request.param(rows), TextOptions(**options)), TextOptions(**options)).text

    return table_text


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (MARKERS, MARKERS_READ),
        ([("ER", "Positive", "95%"), ("PR", "Negative", "0%")], "ER: Positive, 95%\nPR: Negative, 0%"),
        ([("", "ER", "PR", "HER2"), ("Result", "Positive", "Weak", "1+")], "Result: ER Positive, PR Weak, HER2 1+"),
        ([("Test", "Result"), ("ER", "Positive"), ("PR", "Negative")], "Test Result\nER Positive\nPR Negative"),
        ([("Site", "Positive", "Total"), ("Axilla", "3", "12")], "Site Axilla: Positive 3, Total 12"),
        ([("", "Present", "Absent"), ("LVI", "X", ""), ("Necrosis", "", "X")], "LVI: Present\nNecrosis: Absent"),
        ([("pT", "pN", "Stage"), ("2a", "0", "IB")], "pT 2a, pN 0, Stage IB"),
        ([("CK7", "CK20", "TTF-1"), ("+", "-", "+")], "CK7 (+), CK20 (-), TTF-1 (+)"),
        ([("ER", "PR"), ("Positive", "Negative")], "ER Positive, PR Negative"),
        (
            [("Name", "Result", "Pattern"), ("Melan-A", "Positive", "Diffuse"), ("S100", "Negative", "None")],
            "Melan-A: Result Positive, Pattern Diffuse\nS100: Result Negative, Pattern None",
        ),
        ([("Finding", "Yes", "No"), ("LVI", "[ ]", "[x]")], "Finding LVI: No"),
        (
            [("Site", "Kidney", "Procedure", "Excision"), ("Size", "4 cm", "Grade", "2")],
            "Site: Kidney, Procedure: Excision\nSize: 4 cm, Grade: 2",
        ),
    ],
)
def test_each_value_follows_its_labels(table_text, rows, expected):
    assert table_text(rows) == expected


@pytest.mark.parametrize("header", [("Site", "Positive", "Total"), ("Site", "Examined", "Involved")])
def test_a_second_table_has_its_own_headings(header):
    text = "\n".join("\t".join(row) for row in [*MARKERS, (), header, ("Axilla", "2", "1")])
    assert cleaned(text) == f"{MARKERS_READ}\nSite Axilla: {header[1]} 2, {header[2]} 1"


def test_tables_can_be_dropped(table_text):
    assert table_text([row for row in MARKERS if all(row)], keep_tables=False) == ""


@pytest.mark.parametrize(
    "rows",
    [
        [("Name", "Date of birth", "Record number"), ("Jane Doe", "1 Feb 50", "4711"), ("Al Roe", "1950", "A-4711")],
        [("Surname", "Forename", "Born", "Hospital No."), ("Doe", "Jane", "1950", "4711")],
        [("Name:", "DOB:", "MRN:"), ("Doe, Jane", "01/02/1950", "4711")],
        [("Patient name", "Jane Doe"), ("D.O.B.", "1.2.50"), ("Chart #", "4711")],
        [("Name", "Age"), ("Jane Doe", "64")],
        [("Patient", "Jane Doe", "Sex", "F"), ("MRN", "4711", "Physician", "Roe")],
        [("Name:", "Jane Doe", "Sex:", "F"), ("Record number:", "4711", "Born:", "1950")],
        [("Jane Doe", "01/02/1950", "47110"), ("Al Roe", "03/04/1950", "47111"), ("Jo Doe", "05/06/1950", "47112")],
        [("Specimen ID", "Site", "Result"), ("AB471100", "Kidney", "Positive")],
        [("Patient", "Jane Stainton"), ("Sex", "F")],
        [("Name", "Age", "Result"), ("Jane Doe", "64", "Positive"), ("Al Roe", "61", "Negative")],
        [("Person", "Seen", "Reference"), ("Jane Doe", "01/02/1950", "47110")],
    ],
)
def test_a_table_of_identifiers_gives_none_away(table_text, rows):
    found = table_text(rows)
    assert not [part for part in ("Jane", "Doe", "Roe", "50", "4711") if part in found]


def test_a_name_that_ends_in_a_clinical_word_is_removed(table_text):
    text = table_text([("Patient name", "Mary Ann Left"), ("Margins", "Negative")])
    assert "Mary" not in text
    assert "Negative" in text


def test_findings_beside_identifiers_stay(table_text):
    rows = [("Name", "Test", "Result", "Date"), ("Jane Doe", "Estrogen Receptor", "Positive", "01/02/2020")]
    assert table_text(rows) == "Test Estrogen Receptor, Result Positive"


@pytest.mark.parametrize(
    "rows",
    [
        [("T", "N", "M", "Stage"), ("2", "0", "0", "IB")],
        [("Specimen", "pT", "Stage"), ("Lung", "pT2", "IB")],
        [("Category", "Clinical", "Pathologic"), ("T", "T2", "T2"), ("Stage", "IB", "IB")],
        [("Site", "Lung", "Stage", "IB"), ("Side", "Left", "Tumor", "pT2")],
    ],
)
def test_a_staging_table_is_masked(table_text, rows):
    before = table_text(rows)
    after = mask(before, *plan_masking("stage", ["I", "II"], [])).text
    assert "IB" in before
    assert not [part for part in ("IB", "2", "0") if part in after]


def test_a_ticked_diagnosis_is_masked_and_the_others_leave_no_trace():
    options = ["Clear cell renal cell carcinoma", "Papillary renal cell carcinoma"]
    texts = set()
    for ticked in options:
        boxes = "\n".join(f"{'_X_' if option == ticked else '___'} {option}" for option in options)
        texts.add(mask(cleaned(f"Histologic type\n{boxes}"), *plan_masking("type", ["KIRC", "KIRP"], [])).text)
    assert len(texts) == 1


SPELLINGS = [
    *(("[x]", "[ ]"), ("[X]", "[]"), ("[✓]", "[  ]"), ("_X_", "___"), ("__x__", "_____"), ("(X)", "( )")),
    ("(*)", "( )"),
    *(("☒", "☐"), ("☑", "☐"), ("■", "□"), ("●", "○"), ("✔", "❑"), ("\uf0fe", "\uf0a8")),
]
LAYOUTS = {
    "under": lambda question, options: "\n".join([question, *(f"{box} {text}" for box, text in options)]),
    "spaced": lambda question, options: "\n\n".join([f"{question}:", *(f"  {box} {text}" for box, text in options)]),
    "beside": lambda question, options: f"{question}: " + " ".join(f"{box} {text}" for box, text in options),
    "cells": lambda question, options: f"{question}\t" + "\t".join(f"{box} {text}" for box, text in options),
    "hanging": lambda question, options: question + "\n".join(f"\t{box} {text}" for box, text in options),
    "behind": lambda question, options: f"{question}: " + "  ".join(f"{text} {box}" for box, text in options),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("ticked", "empty"), SPELLINGS)
def test_each_question_gets_its_ticked_option_and_no_other(ticked, empty, layout):
    rng = random.Random(ticked + layout)
    parts, expected = [], []
    for question in ("Lymphovascular invasion", "Necrosis", "Tumor in margins"):
        options = rng.sample(["Present", "Not identified", "Cannot be determined"], rng.choice([2, 3]))
        answer = rng.choice(options)
        parts.append(LAYOUTS[layout](question, [(ticked if text == answer else empty, text) for text in options]))
        expected.append(f"{question}: {answer}")
    form = "\n".join(["The tumor is tan.", *parts, "It is firm."])
    assert cleaned(form).splitlines() == ["The tumor is tan.", *expected, "It is firm."]
    assert not [word for word in ("Present", "identified", "determined") if word in cleaned(form, keep_tables=False)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Necrosis\n[ ] Present\n[ ] Absent\nIt is tan.", "It is tan."),
        ("Site\n[x] Upper   [ ] Middle\n[ ] Lower   [x] Hilum", "Site: Upper, Hilum"),
        ("LVI: [ ] Absent [x] Present Necrosis: [x] Absent [ ] Present", "LVI: Present\nNecrosis: Absent"),
        ("Extent\n___ Tumor extends into the fat but not into\n    Gerota fascia\n_X_ Confined", "Extent: Confined"),
        ("Type\n___ Solid\n_X_ Other (specify): cystic", "Type: Other (specify): cystic"),
        ("LVI\tNecrosis\n[x] Present\t[ ] Present\n[ ] Absent\t[x] Absent", "LVI Present\nNecrosis Absent"),
        ("It is 2.5 x_0.5 cm.", "It is 2.5 x_0.5 cm."),
        ("H3    one node;    H4    one node;\nH5    fat.", "H3 one node; H4 one node; H5 fat."),
        ("___ year old man.\n___ is seen.", "year old man. is seen."),
        ("Karyotype der(X)t(X;3), keratin ( ) stain", "Karyotype der(X)t(X;3), keratin ( ) stain"),
        (
            "It is tan.  It is firm.  It is\nsmall.  No nodes.  No fat.",
            "It is tan. It is firm. It is small. No nodes. No fat.",
        ),
        ("Necrosis:  Not\nspecified\nGrade:  2", "Necrosis: Not specified\nGrade: 2"),
        ("A.  Kidney, left:  Tumor\nB.  Node, hilar:  Benign", "A. Kidney, left: Tumor\nB. Node, hilar: Benign"),
    ],
)
def test_forms_and_what_only_looks_like_one(text, expected):
    assert cleaned(text) == expected


def test_a_whole_report_in_one_row_loses_only_its_unticked_options():
    prose = "The cut surface is tan and firm, and the margins are free of tumor. " * 3
    assert cleaned(f"{prose}Necrosis: ☒ Yes ☐ Not seen {prose}").split() == f"{prose}Necrosis: Yes {prose}".split()


@pytest.mark.parametrize("degrees", [1, 90])
def test_boxes_and_blanks_on_a_scan_are_read(degrees):
    page = Image.new("L", (520, 330), 240)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(26)
    words = {(30, 30): "Necrosis:", (200, 30): "Present", (360, 30): "Absent", (30, 100): "Margins"}
    for place, word in (words | {(90, 145): "Involved", (90, 190): "Free of tumor", (30, 270): "It is tan."}).items():
        draw.text(place, word, font=font)
    for left in (165, 325):
        draw.rectangle((left, 34, left + 22, 56), outline=0, width=2)
    draw.line([(329, 44), (335, 52), (352, 27)], width=3)
    for y in (172, 217):
        draw.line([(32, y), (78, y)], width=2)
    draw.text((46, 188), "X", font=font)
    page.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=240).save(png := io.BytesIO(), "PNG")
    assert clean(read_report("a.png", png.getvalue())).text == "Necrosis: Absent\nMargins: Free of tumor\nIt is tan."


def test_no_box_is_imagined_on_real_scans(real_data):
    for name in ("Kidney-1.pdf", "kidney-3.pdf", "lung-2.pdf"):
        page = draw_page((real_data / "tcga-report-pdfs" / name).read_bytes(), 0)
        assert find_boxes(page) + find_blanks(page) == []


def test_real_textract_forms_give_the_ticked_answers(real_data):
    data = (real_data / "textract-json" / "multi-page-forms-samples-2-page.json").read_bytes()
    text = clean(read_report("a.json", data)).text
    answers = {"Did you feel fever or feverish lately? Yes", "Do you have a cough? No"}
    assert answers | {"How did you hear about this position? Job fair"} <= set(text.splitlines())
    assert "Position Held Assistant baker" in text
    assert not [part for part in ("Website", "Jane", "2009") if part in text]
