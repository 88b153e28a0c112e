"""Tiles per CPU second from a gigapixel 40× JPEG slide: raypath against OpenSlide + Pillow, tile by tile.

    RAYPATH_TEST_DATA=/path/to/data python benchmarks/tile_reading.py

The slide repeats a square of real H&E. Decoding time follows the compressed size and the test data has no real 40×
scan, so two squares bracket one: "enlarged" is a 20× scan enlarged to 40×, smoother than the real thing, and "dense"
is a low-power scan taken pixel for pixel, far busier.

Both sides read the same boxes in the same order on one thread, taking turns block by block, so OpenSlide's cache
helps it and a busy machine slows both alike.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile
from openslide import OpenSlide
from PIL import Image, ImageFilter, ImageStat

from raypath.slides.opening import Slide, open_slide
from raypath.slides.options import Tiling
from raypath.slides.planning import plan_tiles
from raypath.slides.tiles import read_tiles

SIDE_PX = 32_640
STORED_TILE_PX = 240
SAMPLE_PX = 1920
# Stored colour space, the slide's µm/px, and settings.
CASES = [
    ("rgb", 0.25, {"edge_threshold": 0}),
    ("rgb", 0.25, {}),
    ("ycbcr", 0.25, {}),
    ("rgb", 0.2527, {}),
    ("rgb", 0.2527, {"mpp_tolerance": 0.02}),
]


def real_samples(folder: Path) -> dict[str, np.ndarray]:
    def square(name: str, corner: tuple[int, int], side_px: int) -> np.ndarray:
        with OpenSlide(folder / "slides/svs" / name) as slide:
            pixels = np.asarray(slide.read_region(corner, 0, (side_px, side_px)).convert("RGB"))
        return cv2.resize(pixels, (SAMPLE_PX, SAMPLE_PX), interpolation=cv2.INTER_CUBIC)

    return {
        "enlarged": square("cmu-1-small-region.svs", (720, 1920), SAMPLE_PX // 2),
        "dense": square("tcga-cr-7395-01a-01-ts1.svs", (900, 900), SAMPLE_PX),
    }


def stored_tiles(sample: np.ndarray, downsample: int, colour_space: str) -> Iterator[bytes]:
    """One level's JPEG streams. Only the distinct ones are encoded, so memory stays small."""
    shrunk = cv2.resize(sample, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA)
    period = max(1, len(shrunk) // STORED_TILE_PX)
    shrunk = np.tile(shrunk, (2, 2, 1))
    streams = {
        (row, column): imagecodecs.jpeg8_encode(
            shrunk[row * STORED_TILE_PX :, column * STORED_TILE_PX :][:STORED_TILE_PX, :STORED_TILE_PX].copy(),
            level=70,
            colorspace="rgb",
            outcolorspace=colour_space,
            subsampling="444" if colour_space == "rgb" else "420",
        )
        for row, column in np.ndindex(period, period)
    }
    across = -(-SIDE_PX // downsample // STORED_TILE_PX)
    return (streams[row % period, column % period] for row, column in np.ndindex(across, across))


def build_slide(path: Path, sample: np.ndarray, colour_space: str) -> None:
    with tifffile.TiffWriter(path) as tiff:
        for downsample in (1, 4, 16):
            tiff.write(
                stored_tiles(sample, downsample, colour_space),
                shape=(SIDE_PX // downsample, SIDE_PX // downsample, 3),
                dtype=np.uint8,
                tile=(STORED_TILE_PX, STORED_TILE_PX),
                photometric=colour_space,
                compression="jpeg",
                compressionargs={"outcolorspace": colour_space},
                subsampling=(1, 1) if colour_space == "rgb" else (2, 2),
                description="Aperio-style benchmark slide",
                metadata=None,
            )


def read_one_by_one(reference: OpenSlide, boxes: np.ndarray, tiling: Tiling) -> list[np.ndarray]:
    """The usual way, with Pillow's fastest averaging for the scale."""
    tiles = []
    for x, y, width, height in boxes.tolist():
        region = reference.read_region((x, y), 0, (width, height)).convert("RGB")
        factor, remainder = divmod(width, tiling.tile)
        tile = region.resize((tiling.tile,) * 2, Image.Resampling.BOX) if remainder else region.reduce(factor)
        threshold = tiling.edge_threshold
        if not threshold or np.mean(ImageStat.Stat(tile.filter(ImageFilter.FIND_EDGES)).mean) > threshold:
            tiles.append(np.asarray(tile))
    return tiles


def agreement_db(reference: OpenSlide, pixels: list[np.ndarray], boxes: np.ndarray) -> np.ndarray:
    """Each tile's PSNR against OpenSlide's level 0, area averaged by OpenCV."""
    regions = (np.asarray(reference.read_region(box[:2], 0, box[2:]).convert("RGB")) for box in boxes.tolist())
    expected = (cv2.resize(region, pixels[0].shape[:2], interpolation=cv2.INTER_AREA) for region in regions)
    return np.array([cv2.PSNR(ours, theirs) for ours, theirs in zip(pixels, expected, strict=True)])


def compare(slide: Slide, reference: OpenSlide, tiling: Tiling, blocks: int) -> str:
    started = time.process_time()
    plan = plan_tiles(slide, tiling)
    planning_s = time.process_time() - started
    count, ours_s, theirs_s = 0, 0.0, 0.0
    for block in range(min(blocks, plan.block.max() + 1)):
        cells = plan.cells[plan.block == block]
        started = time.process_time()
        tiles = read_tiles(slide, tiling, cells)
        between = time.process_time()
        read_one_by_one(reference, slide.grid(tiling).boxes(cells), tiling)
        theirs_s += time.process_time() - between
        ours_s += between - started
        count += len(cells)
    db = agreement_db(reference, tiles.pixels[::4], tiles.boxes[::4])
    return (
        f"{count / ours_s:5.0f} against {count / theirs_s:4.0f} tiles/s = {theirs_s / ours_s:4.1f}×, "
        f"{db.mean():.1f} dB (worst tile {db.min():.1f}); planning {len(plan.cells)} tiles took {planning_s:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=8, help="blocks of 256 tiles to time in each case")
    blocks = parser.parse_args().blocks
    if "RAYPATH_TEST_DATA" not in os.environ:
        parser.error("set RAYPATH_TEST_DATA to the folder of real test files")
    cv2.setNumThreads(1)
    print(f"{SIDE_PX:,} × {SIDE_PX:,} px, read as 256 px tiles at 0.5 µm/px")
    for name, sample in real_samples(Path(os.environ["RAYPATH_TEST_DATA"])).items():
        with tempfile.TemporaryDirectory() as folder:
            for colour_space, mpp, settings in CASES:
                path = Path(folder, f"{colour_space}.svs")
                if not path.exists():
                    build_slide(path, sample, colour_space)
                with open_slide(str(path), mpp=mpp) as slide, OpenSlide(path) as reference:
                    outcome = compare(slide, reference, Tiling(**settings), blocks)
                file = f"{name:8} {colour_space:5} {path.stat().st_size / 1e6:3.0f} MB {mpp:<6} µm/px"
                print(f"{file} {settings or 'defaults'!s:24}{outcome}")


if __name__ == "__main__":
    main()
