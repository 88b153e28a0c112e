import contextlib
import io
import os
import subprocess
import sys

import numpy as np
import pypdfium2 as pdfium
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from raypath.demo.reports import draw_report, write_scanned_pdf
from raypath.errors import SourceError
from raypath.reports.cleaning.clean import clean
from raypath.reports.document import Box, Document, Line, Page
from raypath.reports.masking.mask import mask, mask_list
from raypath.reports.options import TextOptions
from raypath.reports.reading import files, images, ocr
from raypath.reports.reading.files import count_pages, read_report

LINES = ("The tumor measures 4.5 cm.", "All margins are free.")


def picture(lines=LINES):
    image = Image.new("L", (440, 150), 255)
    ImageDraw.Draw(image).text((30, 35), "\n".join(lines), font=ImageFont.load_default(26), spacing=10)
    return image


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def typed_pdf(content, *, page="", trailer=""):
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 300]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>{page}>>",
        f"<</Length {len(content)}>>stream\n{content}\nendstream",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    numbered = "".join(f"{number} 0 obj\n{item}\nendobj\n" for number, item in enumerate(objects, 1))
    return f"%PDF-1.4\n{numbered}trailer<</Root 1 0 R{trailer}>>\n%%EOF".encode()


def typed(text, x=30, y=200, mode=0):
    return f"BT /F 12 Tf {mode} Tr {x} {y} Td ({text}) Tj ET "


def joined(*pages):
    document = pdfium.PdfDocument.new()
    for data, index in pages:
        document.import_pages(pdfium.PdfDocument(data), [index])
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def words(name, data):
    return clean(read_report(name, data)).text.split()


@pytest.fixture
def no_ocr(monkeypatch):
    monkeypatch.setattr(ocr, "read_page", lambda *arguments: pytest.fail("OCR was used"))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270, 4])
def test_a_page_is_read_whichever_way_it_lies(degrees):
    page = picture().rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=255)
    assert words("page.PNG", saved(page, "PNG")) == " ".join(LINES).split()


def mirrored_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 2  # no turning of the page could undo this orientation
    return saved(picture().transpose(Image.Transpose.FLIP_LEFT_RIGHT).convert("RGB"), "JPEG", exif=exif)


def ink_on_transparent_black():
    image = Image.new("RGBA", picture().size)
    image.putalpha(picture().point(lambda value: 255 - value))
    return saved(image, "PNG")


def sixteen_bit_tiff():
    return saved(Image.fromarray(np.asarray(picture()).astype(np.uint16) * 200 + 3000), "TIFF")


@pytest.mark.parametrize(
    ("name", "make"), [("a.jpeg", mirrored_jpeg), ("a.png", ink_on_transparent_black), ("a.tif", sixteen_bit_tiff)]
)
def test_kinds_of_image(name, make):
    assert words(name, make()) == " ".join(LINES).split()


def test_every_page_of_a_tiff_is_accounted_for():
    data = saved(picture(LINES[:1]), "TIFF", save_all=True, append_images=[picture([]), picture(LINES[1:])])
    result = clean(read_report("a.tiff", data))
    assert count_pages("a.tiff", data) == 3
    assert (result.text, result.removed) == (" ".join(LINES), {"blank_page": 1})


def test_a_tiff_cut_short_is_refused_rather_than_shortened():
    data = saved(picture(), "TIFF", save_all=True, append_images=[picture()] * 2, compression="tiff_lzw")
    with pytest.raises(SourceError, match="damaged"):
        count_pages("a.tif", data[: len(data) // 2])


def test_a_blurred_page_is_illegible_and_a_white_one_is_empty():
    blurred = picture().filter(ImageFilter.GaussianBlur(6))
    assert clean(read_report("a.png", saved(blurred, "PNG"))).excluded == "illegible"
    assert clean(read_report("a.png", saved(Image.new("L", (1, 900), 255), "PNG"))).excluded == "no_text"


def test_each_pdf_page_is_read_its_own_way(tmp_path):
    write_scanned_pdf(tmp_path / "scan.pdf", LINES, np.random.default_rng(0))
    data = joined((typed_pdf(typed("Typed page.")), 0), ((tmp_path / "scan.pdf").read_bytes(), 0))
    document = read_report("a.pdf", data)
    assert [page.method for page in document.pages] == ["direct", "ocr"]
    assert clean(document).text.split() == " ".join(["Typed page.", *LINES]).split()


def test_an_oversized_picture_in_a_pdf_is_refused_before_it_is_drawn(monkeypatch, no_ocr):
    monkeypatch.setattr(images, "MAX_PAGE_PIXELS", 100)
    monkeypatch.delattr(pdfium.PdfPage, "render")
    with pytest.raises(SourceError, match="pixels"):
        read_report("report.pdf", saved(picture(), "PDF"))


def test_a_hidden_text_layer_is_ignored():
    data = typed_pdf(typed("Shown on paper.") + typed("Hidden", y=100, mode=3))
    assert " ".join(words("a.pdf", data)) == "Shown on paper."


@pytest.mark.parametrize("page", ["", "/Rotate 90", "/CropBox[20 100 250 280]"])
def test_typed_words_under_a_bar_stay_hidden(page, no_ocr):
    content = typed("Secret") + typed("Grade I - 2 cm .", x=90) + "25 195 50 18 re f"
    assert " ".join(words("a.pdf", typed_pdf(content, page=page))) == "Grade I - 2 cm ."


def test_typed_hyphens_and_tables(no_ocr):
    table = "".join(typed(f"A{row}{x}", x, 150 - 14 * row) for row in range(3) for x in (30, 120, 210))
    document = read_report("a.pdf", typed_pdf(typed("A small carci-") + typed("noma is seen.", y=186) + table))
    result = clean(document, TextOptions(keep_tables=False))
    assert (result.text, result.removed) == ("A small carcinoma is seen.", {"table": 3})


def test_text_is_read_as_it_is(no_ocr):
    document = read_report("a.TXT", "\ufeff5 µm\r\nthick".encode())
    assert [line.text for line in document.pages[0].lines] == ["5 µm", "thick"]


ENCRYPTION = f"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>"


@pytest.mark.parametrize("read", [count_pages, read_report])
@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.docx", b"text", "must end in"),
        ("a.pdf", b"", "damaged"),
        ("a.pdf", b"%PDF-1.4 and no more", "damaged"),
        ("a.pdf", typed_pdf("", trailer=ENCRYPTION), "encrypted"),
        ("a.png", b"\x89PNG", "damaged"),
        ("a.png", saved(picture(), "GIF"), "not a PNG"),
        ("a.txt", "5 µm".encode("latin-1"), "not UTF-8"),
        ("a.txt", "5 mm".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(read, name, data, cause):
    with pytest.raises(SourceError, match=cause):
        read(name, data)


@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [(files, "MAX_PAGES", "pages"), (files, "MAX_FILE_BYTES", "bytes"), (images, "MAX_PAGE_PIXELS", "pixels")],
)
def test_limits(module, limit, cause, monkeypatch, no_ocr):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(SourceError, match=cause):
        read_report("a.tif", saved(picture(), "TIFF", save_all=True, append_images=[picture()]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["PDF", "PNG", "JPEG", "TIFF"])
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused(kind, data):
    content = bytearray(typed_pdf(typed("Benign.")) if kind == "PDF" else saved(picture(), kind))
    for place in data.draw(st.lists(st.integers(0, min(400, len(content) - 1)), max_size=4)):
        content[place] = data.draw(st.integers(0, 255))
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SourceError):
        patch.setattr(ocr, "read_page", lambda *arguments: Page((), "ocr"))
        assert read_report(f"a.{kind}", bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])).pages


SHARES = st.floats(0, 1)
ANY_LINE = st.builds(Line, st.text(), st.none() | st.builds(Box, SHARES, SHARES, SHARES, SHARES), SHARES, SHARES)


@given(st.lists(st.builds(Page, st.lists(ANY_LINE).map(tuple), st.sampled_from(["ocr", "direct"]))).map(tuple))
def test_a_document_survives_json(pages):
    restored = Document.from_json(Document(pages).to_json())
    assert restored == Document(pages)
    assert clean(restored) == clean(Document(pages))


def test_the_engine_loads_late_and_stays_silent_and_offline(tmp_path):
    picture().save(tmp_path / "a.png")
    script = """
import os, pathlib, sys
def watch(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert event not in ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(watch)
from raypath.reports.cleaning import clean
from raypath.reports.masking import mask
from raypath.reports.reading import files
files.read_report("a.txt", b"Benign.")
assert not {"rapidocr", "onnxruntime", "torch"} & set(sys.modules)
assert files.read_report("a.png", pathlib.Path(sys.argv[1]).read_bytes()).pages[0].lines
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    run = subprocess.run([sys.executable, "-c", script, tmp_path / "a.png"], env=environment, capture_output=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")


@pytest.mark.parametrize("invasive", [False, True])
def test_a_demo_report_keeps_only_its_findings(invasive, tmp_path):
    for name in ("a.pdf", "b.pdf"):
        draw_report(tmp_path / name, invasive=invasive, diagnosis="papillary", rng=np.random.default_rng(1))
    data = (tmp_path / "a.pdf").read_bytes()
    assert data == (tmp_path / "b.pdf").read_bytes()
    text = mask(clean(read_report("a.pdf", data)).text, ["papillary"]).text
    assert text.startswith("SYNTHETIC REPORT")
    assert text.endswith("Diagnosis:")
    assert "MRN" not in text
    assert ("metastas" in text.lower()) == invasive


@pytest.fixture
def first_page(real_data):
    return lambda name: clean(read_report(name, joined(((real_data / "tcga-report-pdfs" / name).read_bytes(), 0))))


def test_real_scan_is_read_better_than_its_hidden_layer(first_page):
    text = first_page("Kidney-1.pdf").text
    assert "(8.0 CM MAXIMUM DIMENSION)" in text
    assert "TCGA" not in text


def test_real_handwriting_does_not_give_the_label_away(first_page):
    result = first_page("kidney-3.pdf")
    assert result.text.lower().count("chromophobe") == 2  # as printed; a third is in the margin
    text = mask(result.text, mask_list(["KICH"], [])).text
    assert not [trace for trace in ("chromo", "phob", "8317", "icd", "c64", "uuid") if trace in text.lower()]
    assert "Greatest dimension: 8.0 cm" in text


def test_real_born_digital_page_needs_no_ocr(first_page, no_ocr):
    assert "labeling index of <0.1%" in first_page("brain-2.pdf").text
