"""What the default tile filters keep and drop, against the H&E finder with the published edge filter.

    RAYPATH_TEST_DATA=/path/to/data python -m benchmarks.slides.tissue_filters

Every picture is written as a JPEG slide, planned and read. The stains other than H&E are simulated, by unmixing real
H&E fields and colouring them again. The thresholds were chosen on the even-numbered fields, so the odd ones are
reported apart.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from raypath.slides.filters.focus import focus_score
from raypath.slides.opening import open_slide
from raypath.slides.options import Tiling
from raypath.slides.planning import plan_tiles
from raypath.slides.tiles import edge_score, read_tiles
from tests.slides.tiff_files import write_slide

Recolouring = Callable[[np.ndarray], np.ndarray]
Scene = tuple[np.ndarray, np.ndarray]  # a picture, and the mask of the tissue that is asked about

FILTERS = {"default": Tiling(), "h_and_e": Tiling(tissue="h_and_e", min_focus=0, edge_threshold=15)}
TILE_PX = 256
# Optical densities of red, green and blue, from Ruifrok and Johnston.
HAEMATOXYLIN = (0.65, 0.70, 0.29)
EOSIN = (0.07, 0.99, 0.11)
DAB = (0.27, 0.57, 0.78)
GLASSES = ((255, 255, 255), (242, 241, 243), (223, 215, 200), (205, 215, 232), (190, 190, 190))
# The pictures state no pixel size. These make their strokes 0.3 to 0.9 mm wide.
PEN_MPP = {"pen_black": 8, "pen_green": 16, "pen_red": 16}


def faded(pixels: np.ndarray) -> np.ndarray:
    """Returns the picture at a third of its optical density."""
    return np.rint(255 * (np.maximum(pixels, 1) / 255) ** (1 / 3)).astype(np.uint8)


def restained(nuclei: Sequence[float], cytoplasm: Sequence[float], pixels: np.ndarray) -> np.ndarray:
    """Returns an H&E picture with its two dyes replaced by dyes of these optical densities."""
    density = -np.log(np.maximum(pixels, 1) / np.float32(255))
    amounts = (density @ np.linalg.pinv(np.float32([HAEMATOXYLIN, EOSIN]))).clip(0)
    return np.rint(255 * np.exp(-amounts @ np.float32([nuclei, cytoplasm]))).astype(np.uint8)


STAINS: dict[str, Recolouring] = {
    "H&E": lambda pixels: pixels,
    "faded to a third": faded,
    "turned blue": partial(restained, (0.85, 0.55, 0.15), (0.9, 0.45, 0.08)),
    "red and blue swapped": lambda pixels: pixels[..., ::-1],
    "red and green swapped": lambda pixels: pixels[..., [1, 0, 2]],
    "trichrome": partial(restained, (0.5, 0.7, 0.5), (0.95, 0.55, 0.15)),
    "Alcian blue": partial(restained, (0.15, 0.5, 0.3), (0.95, 0.3, 0.1)),
    "Papanicolaou": partial(restained, HAEMATOXYLIN, (0.85, 0.3, 0.35)),
    "pale haematoxylin alone": partial(restained, (0.26, 0.24, 0.1), (0.03, 0.03, 0.02)),
    "dark DAB": partial(restained, HAEMATOXYLIN, tuple(3 * value for value in DAB)),
    "silver": partial(restained, (0.8, 0.8, 0.8), (0.6, 0.6, 0.6)),
}


def read_picture(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))


def read_fields(data: Path) -> list[np.ndarray]:
    return [read_picture(path) for path in sorted((data / "monuseg-stains").glob("*.jpg"))]


def mirrored(field: np.ndarray, columns: int, rows: int) -> np.ndarray:
    """Returns the field, continued by reflection to fill this many columns and rows of tiles."""
    height, width = rows * TILE_PX, columns * TILE_PX
    return np.pad(
        field[:height, :width], ((0, max(0, height - len(field))), (0, max(0, width - len(field))), (0, 0)), "reflect"
    )


def alone(field: np.ndarray, stain: Recolouring, _number: int) -> Scene:
    """Lays out a field with no glass around it."""
    pixels = mirrored(stain(field), 2, 2)
    return pixels, np.ones(pixels.shape[:2], bool)


def on_glass(field: np.ndarray, stain: Recolouring, number: int, columns: int = 2, rows: int = 2) -> Scene:
    """Lays out a field with a tile's width of glass around it, in one of five tints and with a camera's noise."""
    tissue = mirrored(stain(field), columns, rows)
    pixels = np.pad(tissue, ((TILE_PX, TILE_PX), (TILE_PX, TILE_PX), (0, 0)), constant_values=255)
    noise = 2 * np.random.default_rng(number).standard_normal((*pixels.shape[:2], 1), np.float32)
    lit = pixels * (np.float32(GLASSES[number % len(GLASSES)]) / 255) + noise
    return lit.clip(0, 255).astype(np.uint8), np.pad(np.ones(tissue.shape[:2], bool), TILE_PX)


def as_band(field: np.ndarray, stain: Recolouring, _number: int) -> Scene:
    """Lays out a field as a band across faded H&E, shaped like a pen's stroke, as a septum or epithelium may be."""
    pixels = mirrored(faded(field), 6, 3)
    is_band = np.zeros(pixels.shape[:2], bool)
    is_band[TILE_PX : 2 * TILE_PX] = True
    pixels[TILE_PX : 2 * TILE_PX] = mirrored(stain(field), 6, 1)
    return pixels, is_band


LAYOUTS: dict[str, Callable[[np.ndarray, Recolouring, int], Scene]] = {
    "alone": alone,
    "on glass": on_glass,
    "as a core": partial(on_glass, columns=6, rows=1),
    "as a band": as_band,
}


def kept_masks(pixels: np.ndarray, mpp: float, tilings: Sequence[Tiling]) -> list[np.ndarray]:
    """Returns, for each tiling, a mask of the pixels that lie in a kept tile."""
    masks = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "slide.tif")
        write_slide(path, np.ascontiguousarray(pixels), mpp=mpp, quality=80)
        with open_slide(str(path)) as slide:
            for tiling in tilings:
                kept = np.zeros(pixels.shape[:2], bool)
                for x, y, width, height in read_tiles(slide, tiling, plan_tiles(slide, tiling).cells).boxes.tolist():
                    kept[y : y + height, x : x + width] = True
                masks.append(kept)
    return masks


def shares_kept(fields: Sequence[np.ndarray], stain: Recolouring, layout: str, tilings: Sequence[Tiling]) -> np.ndarray:
    """Returns the shares of the tissue and of the rest that are kept (fields, tilings, 2)."""
    shares = []
    for number, field in enumerate(fields):
        pixels, tissue = LAYOUTS[layout](field, stain, number)
        masks = kept_masks(pixels, 0.5, tilings)
        shares.append([(kept[tissue].mean(), kept[~tissue].sum() / max(1, (~tissue).sum())) for kept in masks])
    return np.array(shares)


def pen_shares(data: Path, name: str, tiling: Tiling) -> tuple[float, float]:
    """Returns the shares of a picture's marked pen that is dropped and of its clean tissue lost, in 16 px tiles.

    Clean tissue is what is clearly coloured, and over two tiles from any marked pen.
    """
    pixels = read_picture(data / f"he-artefacts/masked/{name}.jpg")
    pen = read_picture(data / f"he-artefacts/masked/{name}_mask.png")[..., 0] > 127
    whole_tiles = np.s_[: len(pen) // 16 * 16, : pen.shape[1] // 16 * 16]
    pixels = pixels[whole_tiles]
    pen = pen[whole_tiles]
    [kept] = kept_masks(pixels, PEN_MPP[name], [tiling.model_copy(update={"mpp": PEN_MPP[name], "tile": 16})])
    clean = (np.ptp(pixels, axis=2) > 20) & (cv2.dilate(pen.view(np.uint8), np.ones((65, 65), np.uint8)) == 0)
    return float((pen & ~kept).sum() / pen.sum()), float((clean & ~kept).sum() / max(1, clean.sum()))


def blurred(sigma_um: float, stain: Recolouring, pixels: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(np.ascontiguousarray(stain(pixels)), None, sigma_um / 0.5)


def cpu_ratio(ours: Callable[[], object], theirs: Callable[[], object]) -> float:
    """Returns the median ratio of the two functions' CPU times, over seven turns."""
    ratios = []
    for _ in range(7):
        started = time.process_time()
        ours()
        switched = time.process_time()
        theirs()
        ratios.append((switched - started) / (time.process_time() - switched))
    return statistics.median(ratios)


def print_costs(data: Path, fields: Sequence[np.ndarray]) -> None:
    tiles = [field[:TILE_PX, :TILE_PX].copy() for field in fields] * 10
    ratio = cpu_ratio(
        lambda: [focus_score(tile, 0.5) for tile in tiles], lambda: [edge_score(tile, 15) for tile in tiles]
    )
    print(f"The focus score takes {ratio:.2f} times the CPU time of the edge filter.")
    # Enlarged until its overview has the greatest size, and it has a level for close-ups.
    pixels = cv2.resize(read_picture(data / "he-artefacts/pen-thumbnails/161.jpg"), None, fx=9, fy=9)
    with tempfile.TemporaryDirectory() as folder:
        write_slide(Path(folder, "slide.tif"), pixels, mpp=2, downsamples=(1, 4))
        with open_slide(str(Path(folder, "slide.tif"))) as slide:
            plans = [
                partial(plan_tiles, slide, tiling.model_copy(update={"mpp": 2, "tile": 64}))
                for tiling in FILTERS.values()
            ]
            started = time.process_time()
            plans[0]()
            seconds = time.process_time() - started
            ratio = cpu_ratio(*plans)
    print(f"Planning a slide with pen takes {seconds:.2f} s, {ratio:.2f} times as long as with h_and_e.")


def main() -> None:
    cv2.setNumThreads(1)
    data = Path(os.environ["RAYPATH_TEST_DATA"])
    fields = read_fields(data)
    tilings = list(FILTERS.values())
    print("Tissue tiles kept: default, all fields (odd fields) / h_and_e")
    for name, stain in STAINS.items():
        shares = {layout: shares_kept(fields, stain, layout, tilings) for layout in LAYOUTS}
        cells = [
            f"{layout} {kept[:, 0, 0].mean():.1%} ({kept[1::2, 0, 0].mean():.1%}) / {kept[:, 1, 0].mean():.1%}"
            for layout, kept in shares.items()
        ]
        glass = shares["on glass"][..., 1].mean(axis=0)
        print(f"  {name}: {'; '.join(cells)}; glass tiles kept {glass[0]:.1%} / {glass[1]:.1%}", flush=True)
    print("Blurred tiles of the odd fields kept: default / h_and_e")
    for sigma_um in (0.5, 1, 1.5, 2, 4):
        for name in ("H&E", "faded to a third"):
            kept = shares_kept(fields[1::2], partial(blurred, sigma_um, STAINS[name]), "alone", tilings).mean(axis=0)
            print(f"  sigma {sigma_um} µm, {name}: {kept[0, 0]:.1%} / {kept[1, 0]:.1%}")
    for name in PEN_MPP:
        for label, tiling in FILTERS.items():
            dropped, lost = pen_shares(data, name, tiling)
            print(f"{name}, {label}: {dropped:.1%} of the pen is dropped, and {lost:.1%} of the clean tissue is lost")
    print_costs(data, fields)


if __name__ == "__main__":
    main()
