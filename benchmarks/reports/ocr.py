"""OCR of real reports on one core: raypath against RapidOCR with its default settings.

`python -m benchmarks.reports.ocr` reads the first page of each PDF, and `--all` every page. Both get the same 200 dpi
pixels. RapidOCR's only changed setting is one thread, since idle threads would spin on its CPU time.

Nobody has transcribed these reports, so errors are counted against each PDF's own text. That is exact for born-digital
pages, which are read as drawn and as a poor scan. For scans it is a third engine's OCR, whose mistakes count against
both. Each run of four words is matched wherever it fits best, ignoring spaces, so that reading order does not count.
"""

import argparse
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import pypdfium2 as pdfium

from raypath.reports.reading import ocr, pdf

_WORDS_PER_RUN = 4


def pages(folder: Path, max_pages: int | None) -> Iterator[tuple[str, np.ndarray, str]]:
    """Yields each page's kind, its pixels and the text that the PDF holds for it."""
    for path in sorted(folder.glob("*.pdf")):
        for index, page in enumerate(list(pdfium.PdfDocument(path))[:max_pages]):
            grey = pdf.draw_page(path.read_bytes(), index)
            text = page.get_textpage().get_text_range()
            if any(isinstance(item, pdfium.PdfImage) for item in page.get_objects()):
                yield "scanned", grey, text
            else:
                yield "born digital", grey, text
                yield "born digital", poorly_scanned(grey), text


def poorly_scanned(grey: np.ndarray) -> np.ndarray:
    """Returns the page skewed, blurred, noisy and reduced to black and white."""
    height, width = grey.shape
    skewed = cv2.warpAffine(
        grey, cv2.getRotationMatrix2D((width / 2, height / 2), 0.7, 1), (width, height), borderValue=255
    )
    noisy = cv2.GaussianBlur(skewed, (0, 0), 1.1) + np.random.default_rng(0).normal(0, 18, grey.shape)
    return np.where(noisy > 160, 255, 0).astype(np.uint8)


def character_errors(reference: str, recognised: str) -> int:
    """Counts the edits needed to find each run of the reference's words in the recognised text."""
    letters = np.array([ord(letter) for letter in "".join(recognised.split())])
    errors = 0
    for line in reference.splitlines():
        words = line.split()
        for start in range(0, len(words), _WORDS_PER_RUN):
            errors += _fewest_edits("".join(words[start : start + _WORDS_PER_RUN]), letters)
    return errors


def _fewest_edits(run: str, letters: np.ndarray) -> int:
    """Returns the edit distance from `run` to the nearest substring of `letters`."""
    places = np.arange(len(letters) + 1)
    costs = np.zeros_like(places)
    for letter in run:
        costs = np.minimum(costs + 1, np.r_[costs[0] + 1, costs[:-1] + (letters != ord(letter))])
        costs = np.minimum.accumulate(costs - places) + places
    return int(costs.min())


def start_raypath() -> Callable[[np.ndarray], str]:
    return lambda grey: "\n".join(line.text for line in ocr.read_page(grey).lines)


def start_rapidocr() -> Callable[[np.ndarray], str]:
    import rapidocr

    threads = {f"EngineConfig.onnxruntime.{kind}_op_num_threads": 1 for kind in ("intra", "inter")}
    engine = rapidocr.RapidOCR(params={"Global.log_level": "error", **threads})
    return lambda grey: "\n".join(engine(cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR)).txts or ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    max_pages = None if parser.parse_args().all else 1
    chosen = list(pages(Path(os.environ["RAYPATH_TEST_DATA"], "tcga-report-pdfs"), max_pages))
    cv2.setNumThreads(1)
    readers = {}
    for name, start in {"raypath": start_raypath, "RapidOCR": start_rapidocr}.items():
        started_s = time.process_time()
        readers[name] = start()
        readers[name](chosen[0][1][:256, :256])
        print(f"{name} starts in {time.process_time() - started_s:.1f} s")

    seconds: dict[str, float] = defaultdict(float)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for kind, grey, reference in chosen:
        counts[kind].update(pages=1, characters=len("".join(reference.split())))
        for name, read in readers.items():
            started_s = time.process_time()
            recognised = read(grey)
            seconds[name] += time.process_time() - started_s
            counts[kind][name] += character_errors(reference, recognised)

    ours, theirs = (seconds[name] / len(chosen) for name in readers)
    print(f"{theirs / ours:.2f}× RapidOCR's defaults: {ours:.2f} against {theirs:.2f} CPU seconds a page")
    for kind, tally in counts.items():
        print(
            f"{tally['pages']} {kind} pages, {tally['characters']:,} characters: "
            f"{tally['raypath']} errors against RapidOCR's {tally['RapidOCR']}"
        )
    total = sum(counts.values(), Counter())
    if total["raypath"] > total["RapidOCR"]:
        raise SystemExit("raypath made more errors.")


if __name__ == "__main__":
    main()
