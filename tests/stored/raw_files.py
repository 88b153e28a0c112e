"""Writes the raw files of the study in `format-1-raw.tar.xz`, which does not store them.

The stored numbers depend on every pixel and word here, so a change needs a new archive. Each kind of file holds what
the first release prepared in a way of its own, so that a saved model that loses that way predicts differently.
"""

import numpy as np
import tifffile
from PIL import Image

TRAINED, NEW = range(16), range(16, 20)
WITH_SCANS = (0, 1, 2, 3, 16)
TILE_PX = 256
SCALE = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


def write_raw_files(folder):
    """Writes every patient's files under `folder/raw`, and returns the rows of a cohort that lies in `folder`."""
    (folder / "raw").mkdir(parents=True)
    rows = []
    for number in (*TRAINED, *NEW):
        rng, label, stem = np.random.default_rng(number), number % 2, f"raw/{number}"
        row = {"id": f"p{number:03d}", "label": "ab"[label], "fold": number // 2 % 2}
        row |= {"slide": f"{stem}.ome.tif", "image": f"{stem}.png", "cells": f"{stem}-cells"}
        row["report"] = f"{stem}.pdf" if number % 4 < 2 else f"{stem}.txt"
        write_slide(folder / row["slide"], label, rng, has_two_scenes=number % 3 == 1)
        write_image(folder / row["image"], label, rng, peak=(4095, 4096, 900, 30000, 250)[number % 5])
        write_cells(folder / row["cells"], label, rng)
        write_report = write_pdf_report if row["report"].endswith(".pdf") else write_text_report
        write_report(folder / row["report"], label, rng)
        if number in WITH_SCANS:
            row |= {"brightfield": f"{stem}-bf.ome.tif", "fluorescence": f"{stem}-fl.ome.tif"}
            write_scans(folder / row["brightfield"], folder / row["fluorescence"], label, rng)
        rows.append(row)
    return rows


def enlarged(pixels, factor):
    return pixels.repeat(factor, axis=0).repeat(factor, axis=1)


def tissue(colour, contrast, rng):
    """A tile of one colour, give or take a little, with a fine grain."""
    grain = enlarged(rng.integers(-contrast, contrast + 1, (TILE_PX // 2, TILE_PX // 2, 1)), 2)
    return (np.add(colour, rng.integers(-6, 7, 3)) + grain).astype(np.uint8)


def write_slide(path, label, rng, *, has_two_scenes):
    """The first release kept only the four pink tiles.

    Its edge filter dropped the faint ones, it took the blue ones for pen, and it never opened the second scene.
    """
    glass = np.full((TILE_PX, TILE_PX, 3), 243, np.uint8)
    pink = [tissue((195 - 15 * label, 120, 180), 40, rng) for _ in range(4)]
    faint = [tissue((205, 200, 228), 3, rng) for _ in range(2)]
    blue = [tissue((70, 130, 200), 20, rng) for _ in range(2)]
    rows = [[pink[0], pink[1], faint[0], glass, blue[0], glass], [pink[2], pink[3], faint[1], glass, blue[1], glass]]
    scenes = [np.vstack([np.hstack(row) for row in rows])]
    if has_two_scenes:
        purple = np.hstack([tissue((130, 70, 160), 40, rng), tissue((130, 70, 160), 40, rng), glass, glass])
        scenes.append(np.vstack([purple, purple[:, ::-1]]))
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for scene in scenes:
            tiff.write(scene, tile=(TILE_PX, TILE_PX), photometric="rgb", metadata=SCALE)


def write_image(path, label, rng, *, peak):
    """A 16-bit image. The first release scaled each by the fewest bits that hold its own peak."""
    pixels = rng.integers(peak // 4, size=(4, 4)) + label * peak // 2
    pixels[0, 0] = peak
    Image.fromarray(enlarged(pixels, 8).astype(np.uint16)).save(path)


def write_cells(folder, label, rng):
    folder.mkdir()
    for cell in range(3):
        pixels = rng.integers(120, size=(2, 2, 3)) + 100 * label
        Image.fromarray(enlarged(pixels, 16).astype(np.uint8)).save(folder / f"{cell}.png")


def write_scans(brightfield, fluorescence, label, rng):
    """Round cells on a smear, whose fluorescence scan is turned by a right angle and displaced."""
    y, x = np.indices((512, 512))
    light, glow = np.full((512, 512, 3), 240, np.uint8), np.full((512, 512), 200, np.uint16)
    for place in rng.permutation(16)[:7]:
        centre_y, centre_x = 100 * np.array(divmod(place, 4)) + rng.integers(85, 125, 2)
        squared_distance = (y - centre_y) ** 2 + (x - centre_x) ** 2
        body, nucleus = squared_distance < rng.integers(18, 27) ** 2, squared_distance < 9**2
        light[body], glow[body] = (170, 200 - 40 * label, 205), 1200
        light[nucleus], glow[nucleus] = (70, 60, 120 + rng.integers(20)), 3000
    tifffile.imwrite(brightfield, light, tile=(TILE_PX, TILE_PX), photometric="rgb", metadata=SCALE)
    turned = np.roll(np.rot90(glow), (9, -6), axis=(0, 1))
    tifffile.imwrite(fluorescence, turned, tile=(TILE_PX, TILE_PX), metadata=SCALE)


def description(label, rng):
    words = rng.choice(["firm", "tan", "soft", "round", "pale"], 2, replace=False)
    return f"The nodule is {words[0]}, {words[1]} and {('cystic', 'solid')[label]}, {rng.integers(5, 60)} mm across."


def write_text_report(path, label, rng):
    """The first release deleted the table and the tick boxes, and kept the page numbers and the barcode's debris."""
    lines = [
        description(label, rng),
        "Marker | Result | Intensity",
        "ER | Positive | Strong",
        "PR | Negative | None",
        "HER2 | Equivocal | Weak",
        "1 of 2",
        "\fLymphovascular invasion",
        "[x] Present",
        "[ ] Absent",
        "III^1 1111 1 II I",
        "The margins are free of tumor.",
        "2 of 2",
    ]
    path.write_text("\n".join(lines))


def write_pdf_report(path, label, rng):
    """A born-digital page, which the first release read in the order of drawing: all labels, and then all values."""
    names, values = ["Margins:", "Vascular invasion:", "Necrosis:"], ["Negative", "Present", "Absent"]
    texts = [(60, 680 - 15 * row, name) for row, name in enumerate(names)]
    texts += [(260, 680 - 15 * row, value) for row, value in enumerate(values)]
    texts += [(60, 720, description(label, rng)), (520, 30, "1 of 1")]
    drawing = "\n".join(f"BT /F1 11 Tf {x} {y} Td ({text}) Tj ET" for x, y, text in texts)
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Count 1 /Kids [3 0 R] >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources <</Font <</F1 4 0 R>>>> /Contents 5 0 R >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream",
    ]
    content, offsets = "%PDF-1.4\n", []
    for number, body in enumerate(objects, 1):
        offsets.append(len(content))
        content += f"{number} 0 obj\n{body}\nendobj\n"
    table = "xref\n0 6\n0000000000 65535 f \n" + "".join(f"{offset:010d} 00000 n \n" for offset in offsets)
    trailer = f"trailer\n<< /Size 6 /Root 1 0 R >>\nstartxref\n{len(content)}\n%%EOF\n"
    path.write_bytes((content + table + trailer).encode())
