import re
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypath.reports.cleaning.clean import clean
from raypath.reports.document import Box, Document, Line, Page
from raypath.reports.options import TextOptions
from raypath.reports.reading.files import read_report

FILLER = "The cut surface is tan and firm, and the margins are free of tumor. " * 3


def cleaned(text, **options):
    return clean(read_report("report.txt", text.encode()), TextOptions(**options))


def placed(text, left, top, *, height=0.015, confidence=0.99):
    return Line(text, Box(left, top, left + 0.009 * len(text), top + height), confidence)


def scanned(*pages):
    return clean(Document(tuple(Page(tuple(lines), "ocr") for lines in pages)))


def body(top=0.3):
    return [placed(f"Printed sentence number {row} here.", 0.1, top + 0.018 * row) for row in range(6)]


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ("TCGA-AB-1234", "identifier"),
        ("TCGA -AB-A12C-01A-PR", "identifier"),
        ("UUID:0123ABCD-12AB-34CD-56EF-0123456789AB", "identifier"),
        ("0123abcd-12ab-34cd-56ef-0123456789ab", "identifier"),
        ("MRN: 0012345", "identifier"),
        ("Accession #: S21-1234", "identifier"),
        ("SP19-004321", "identifier"),
        ("Patient Name: DOE, JANE", "identifier"),
        ("Patient: Jane Q. Doe DOB: 01/02/1950", "identifier"),
        ("Electronically signed by John Doe, M.D.", "identifier"),
        ("Dr. O'Doe", "identifier"),
        ("Address: 1 Example Street, Town 00000", "identifier"),
        ("3/14/2011 9:05 AM", "identifier"),
        ("2011-03-14", "identifier"),
        ("14.03.2011", "identifier"),
        ("March 14, 2011", "identifier"),
        ("(555) 555-0100", "identifier"),
        ("lab@example.org", "identifier"),
        ("III IIIIlIII1III II IIII", "barcode"),
        ("III^1 1111 1 II I", "barcode"),
        ("II I II I l III U II I li", "barcode"),
        ("Page: 3 of 6", "page_furniture"),
        ("█████", "redaction"),
        ("Page 2 of 3", "page_furniture"),
        ("☐ Yes ☒ No", "form"),
        ("[ ] Not seen [x] Seen", "form"),
        ("==========", "debris"),
    ],
)
@pytest.mark.parametrize("separator", ["\n", " "], ids=["own line", "one long line"])
def test_debris_goes_and_its_neighbours_stay(item, reason, separator):
    result = cleaned(separator.join([FILLER, item, FILLER]), keep_tables=reason != "form")
    assert result.text.split() == FILLER.split() * 2
    assert result.removed[reason] >= 1


@pytest.mark.parametrize(
    "text",
    [
        "Tumor size: 8.0 x 7.5 x 3 cm",
        "A mass of 7/6/10 cm, at 2:00.",
        "Nodes at levels 10/11/12: 0/14 positive",
        "Stage: pT3a N0 M0, grade III/IV, Gleason 3+4=7",
        "Ki-67: <5%; HER2 +++; HLA-DR positive; ~3 mm",
        "The patient: 64 years old, with a cough",
        "Test name: EGFR c.2573T>G (NM_0052285), verified by FISH",
        "Squamous Carcinoma, MD",
        "Blocks A1-A12 may hold 1000000 cells",
        "No prior malignancy history.",
        "Seen by [ ] and confirmed.",
        "Benign.",
        "pT1a",
        "3/12",
        "II",
        "Grade III",
        "Nuclear atypia: 0 I II III",
        "Levels II III IV I will fill",
        "Pieces 1 1 1 1 1 1 1 1",
        "Fuhrman grade 2 of 4, in 1 of 2 nodes",
        "Nierenzellkarzinom, größter Durchmesser 4 cm",
        "Почечноклеточный рак",
    ],
)
def test_content_stays(text):
    result = cleaned(text)
    assert (result.text, result.removed, result.excluded) == (text, {}, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It is tan.\n1 of 2\nIt is firm.\n- 2 -", "It is tan. It is firm."),
        ("It is tan.\n1/2\nIt is firm.\n2/2", "It is tan. It is firm."),
        ("It is tan.\n1\n\fIt is firm.\n2\n\f", "It is tan. It is firm."),
        ("Positive nodes:\n1 of 2\nFuhrman grade\n2 of 4", "Positive nodes: 1 of 2 Fuhrman grade 2 of 4"),
        ("Left axilla\n2 of 14\nCores with tumor\n3 of 12", "Left axilla 2 of 14 Cores with tumor 3 of 12"),
        ("Tumor is seen.\n1 of 2\nhilar nodes", "Tumor is seen. 1 of 2 hilar nodes"),
        ("Hilar\n1/2\nAortic\n3/12\nFoci\n1", "Hilar 1/2 Aortic 3/12 Foci 1"),
        ("Grade III II^1 1111 1 II I", "Grade III"),
    ],
)
def test_page_numbers_and_barcodes_are_told_from_findings(text, expected):
    assert cleaned(text).text == expected


def test_text_is_normalised_and_rejoined():
    text = "The ﬁrm   carci-\nnoma is well-\ndefined\u200b and\nsolid.\n\nKIDNEY, EXCISION-\nBENIGN\nSize: 2 cm"
    assert cleaned(text).text == "The firm carcinoma is well-defined and solid.\nKIDNEY, EXCISION- BENIGN\nSize: 2 cm"


def test_without_keep_tables_they_go_and_two_columns_stay():
    text = "Block | Site | Pieces\nA1 | tumor | 2\nA2 | margin | 1\nSize\t2 cm\nGrade\t3\nSide\tleft"
    result = cleaned(text, keep_tables=False)
    assert result.text == "Size 2 cm\nGrade 3\nSide left"
    assert result.removed == {"table": 3}


def test_a_misread_review_stamp_goes():
    assert cleaned("Benign.\nDiagnosis Discrepanry\nPrior Malignaicy Histcry\nHIPAA Disaepancy").text == "Benign."


@pytest.mark.parametrize("text", ["", " \n\n", "TCGA-AB-1234\nPage 1 of 1"])
def test_nothing_to_read(text):
    assert cleaned(text).excluded == "no_text"


@pytest.mark.parametrize("separator", ["\n", " "])
def test_noise_is_illegible(separator):
    rng = np.random.default_rng(0)
    rows = ("".join(rng.choice(list("abcdefgtrIJLW17~^;!'. "), 40)) for _ in range(30))
    assert cleaned(separator.join(rows)).excluded == "illegible"


def test_cells_are_read_along_their_row():
    lines = [placed("left", 0.5, 0.299), placed("Side:", 0.1, 0.301), placed("Grade: 2", 0.1, 0.32)]
    assert scanned(lines).text == "Side: left\nGrade: 2"


def test_handwriting_goes_with_the_scraps_beside_it():
    note = [placed("Carcinoria renal", 0.6, 0.3, height=0.03, confidence=0.87), placed("C64.9", 0.7, 0.335)]
    heading = placed("FINAL DIAGNOSIS", 0.1, 0.25, height=0.03)
    result = scanned([heading, *body(), *note])
    assert result.text == scanned([heading, *body()]).text
    assert result.text.startswith("FINAL DIAGNOSIS")
    assert result.removed == {"handwriting": 2}


def test_headers_and_page_numbers_go_but_repeated_findings_stay():
    result = scanned(*([placed("General Hospital", 0.1, 0.03), *body(), placed(str(n), 0.5, 0.95)] for n in (1, 2)))
    assert result.text.split() == " ".join(line.text for line in body() * 2).split()
    assert result.removed == {"page_furniture": 4}


def test_blank_and_illegible_pages_are_counted():
    smudge = [placed("wne rnu iiee", 0.1, 0.5, confidence=0.55)]
    result = scanned(body(), [], smudge)
    assert (result.removed, result.excluded) == ({"blank_page": 1, "illegible_page": 1}, None)
    assert scanned(smudge).excluded == "illegible"


@given(st.text() | st.text("ab1 -\n\t.:(|_I☐☒X"))
def test_any_text_gives_tidy_text(text):
    result = cleaned(text)
    assert not re.search(r"\s\s|^\s|\s$|[^\S \n]", result.text)
    assert result.text or result.excluded


@pytest.mark.parametrize(
    "unit", ["a", "A", "1", "I ", "1.", "-", " ", "Aa ", "Name: ", "[x] a ", "a-\n", "x@", "^", "a|b|1\n", "_", "a: ☐"]
)
def test_repetitive_text_takes_no_long_time(unit):
    start = time.process_time()
    cleaned(f"a {unit * (100_000 // len(unit))}?a")
    assert time.process_time() - start < 3


def test_real_reports_keep_their_content(real_texts):
    results = [cleaned(text) for text in real_texts]
    assert sum(result.excluded is not None for result in results) <= 0.01 * len(results)
    for content in (r"\d\.\d\s*[cm]m", r"(?i)carcinoma", r"(?i)negative", r"pT\d"):
        before = sum(len(re.findall(content, text)) for text in real_texts)
        assert sum(len(re.findall(content, result.text)) for result in results) >= 0.995 * before
    assert not any(re.search(r"TCGA-\w\w-\w{4}", result.text) for result in results)
