"""Synthetic pathology reports that look scanned."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_DPI = 200
_FONT_PX = 24
_LINE_PX = 38
_MARGIN_PX = 40
_FOOTER_PX = 90

_SPECIMENS = ("Specimen: excision.", "Specimen: resection.", "Received in formalin.", "Received fresh.")
_APPEARANCES = ("A tan mass", "A firm nodule", "A grey lesion", "A yellow mass")
# One sentence is drawn from each group.
_INVASIVE_FINDINGS = (
    ("Tumor invades the fat and vessels.", "Tumor invades deep into muscle.", "Tumor infiltrates fat and nerves."),
    ("Metastases in many lymph nodes.", "Lymph nodes show metastases.", "Widespread nodal metastasis."),
)
_CONFINED_FINDINGS = (
    ("The capsule is smooth and intact.", "A thin intact capsule encloses it.", "It is round and encapsulated."),
    ("Margins are clean and healthy.", "Nearby tissue is normal.", "All margins are unremarkable."),
)


def draw_report(path: Path, *, invasive: bool, diagnosis: str, rng: np.random.Generator) -> None:
    """Writes a short scanned report. With its diagnosis masked, it shows only whether the tumour is invasive."""
    findings = _INVASIVE_FINDINGS if invasive else _CONFINED_FINDINGS
    lines = [
        "SYNTHETIC REPORT",
        f"MRN: {rng.integers(10**6, 10**7)}",
        str(rng.choice(_SPECIMENS)),
        f"{rng.choice(_APPEARANCES)}, {rng.uniform(1, 9):.1f} cm.",
        *(str(rng.choice(sentences)) for sentences in findings),
        f"Diagnosis: {diagnosis} ({rng.integers(8010, 8580)}/3)",
    ]
    write_scanned_pdf(path, lines, rng)


def write_scanned_pdf(path: Path, lines: Sequence[str], rng: np.random.Generator) -> None:
    """Writes the lines as a one-page, image-only PDF just large enough for them: skewed, grainy, part blacked out."""
    font = ImageFont.load_default(_FONT_PX)
    width = 2 * _MARGIN_PX + max([400, *(round(font.getlength(line)) for line in lines)])
    footer_top = _MARGIN_PX + _LINE_PX * len(lines) + 20
    page = Image.new("L", (width, footer_top + _FOOTER_PX), "white")
    draw = ImageDraw.Draw(page)
    for row, line in enumerate(lines):
        draw.text((_MARGIN_PX, _MARGIN_PX + row * _LINE_PX), line, font=font, fill=20)
    draw.rectangle((_MARGIN_PX, footer_top, _MARGIN_PX + int(rng.integers(100, 170)), footer_top + 30), fill=0)
    for left in range(width - _MARGIN_PX - 180, width - _MARGIN_PX, 6):
        draw.rectangle((left, footer_top, left + int(rng.integers(4)), footer_top + 55), fill=0)
    page = page.rotate(rng.uniform(-1, 1), Image.Resampling.BICUBIC, fillcolor="white")
    grainy = 0.96 * np.asarray(page) + rng.normal(0, 5, (page.height, page.width))
    # Without a title and dates, the same seed gives the same bytes.
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(
        path, "PDF", resolution=_DPI, title=None, creationDate=None, modDate=None
    )
