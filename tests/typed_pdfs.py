"""Born-digital PDFs that draw exactly what a test says, in the order that it says."""

import math

SIZE, PITCH = 10, 14
COURIER_WIDTH = 0.6 * SIZE


def text(x, y, words, font="Helvetica", size=SIZE):
    escaped = words.replace("(", r"\(").replace(")", r"\)")
    return f"BT /{font} {size} Tf {x:.2f} {y:.2f} Td ({escaped}) Tj ET"


def column(x, lines, top=600, pitch=PITCH, **options):
    return [text(x, top - pitch * row, line, **options) for row, line in enumerate(lines) if line]


def grid(xs, rows, **options):
    """Draws a table column by column."""
    columns = zip(xs, zip(*rows, strict=True), strict=True)
    return [drawn for x, cells in columns for drawn in column(x, cells, **options)]


def square(x, y, *, crossed=False):
    cross = f"{x} {y} m {x + 8} {y + 8} l {x} {y + 8} m {x + 8} {y} l" if crossed else ""
    return f"0.7 w {x} {y} 8 8 re {cross} S"


def turned(drawings, degrees):
    """Turns drawings about the middle of the page."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return [
        f"q 1 0 0 1 400 400 cm {cos:.6f} {sin:.6f} {-sin:.6f} {cos:.6f} 0 0 cm 1 0 0 1 -400 -400 cm",
        *drawings,
        "Q",
    ]


def text_field(x, y, value, more=""):
    return f"/FT/Tx/V({value})/DA(/Helvetica 10 Tf 0 g)/Rect[{x} {y - 4} {x + 150} {y + 11}]{more}"


def check_box(x, y, *, checked):
    state = "Yes" if checked else "Off"
    return f"/FT/Btn/V/{state}/AS/{state}/AP<</N<</Yes 3 0 R/Off 3 0 R>>>>/Rect[{x} {y - 1} {x + 9} {y + 8}]"


def pdf(*pages, rotate=0, fields=()):
    """Each page is a list of drawings, on a sheet 800 pt a side. The form fields are on the first."""
    names = ("Helvetica", "Courier", "ZapfDingbats")
    fonts = "/Font<<" + "".join(f"/{name}<</Type/Font/Subtype/Type1/BaseFont/{name}>>" for name in names) + ">>"
    widgets = " ".join(f"{4 + number} 0 R" for number in range(len(fields)))
    first_page = 4 + len(fields)
    kids = " ".join(f"{first_page + 2 * number} 0 R" for number in range(len(pages)))
    form = f"/AcroForm<</Fields[{widgets}]/DR<<{fonts}>>>>" if fields else ""
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{form}>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        "<</Subtype/Form/BBox[0 0 9 9]/Length 0>>stream\n\nendstream",
        *(f"<</Type/Annot/Subtype/Widget/T(field{number}){field}>>" for number, field in enumerate(fields)),
    ]
    for number, drawings in enumerate(pages):
        content = "\n".join(drawings)
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 800 800]/Rotate {rotate}/Contents {len(objects) + 2} 0 R"
            f"/Resources<<{fonts}>>/Annots[{'' if number else widgets}]>>",
            f"<</Length {len(content)}>>stream\n{content}\nendstream",
        ]
    numbered = "".join(f"{number} 0 obj\n{item}\nendobj\n" for number, item in enumerate(objects, 1))
    return f"%PDF-1.4\n{numbered}trailer<</Root 1 0 R>>\n%%EOF".encode("latin-1")
