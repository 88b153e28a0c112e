"""Other readers' tiles, for `tile_reading`. This runs in a peer's environment, where raypath is not installed.

Each line of input asks one way of reading for some boxes of a slide. The reply is the CPU time of all threads. A slide
stays open, with any cache that the library offers, and tiles are area averaged to 256 px.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import lru_cache

import cv2
import numpy as np

TILE_PX = 256
CACHE_BYTES = 64 << 20  # several rows of a block

Read = Callable[[int, int, int], np.ndarray]  # from x, y and side


def openslide_pillow(path: str) -> Read:
    from openslide import OpenSlide
    from PIL import Image

    slide = OpenSlide(path)

    def read(x: int, y: int, side_px: int) -> np.ndarray:
        region = slide.read_region((x, y), 0, (side_px, side_px)).convert("RGB")
        factor, remainder = divmod(side_px, TILE_PX)  # `reduce` is Pillow's fastest average.
        return np.asarray(region.resize((TILE_PX,) * 2, Image.Resampling.BOX) if remainder else region.reduce(factor))

    return read


def fastslide_cached(path: str) -> Read:
    import fastslide

    slide = fastslide.FastSlide.from_file_path(path, cache=CACHE_BYTES)
    return lambda x, y, side_px: _averaged(slide.read_region((x, y), 0, (side_px, side_px)).numpy())


def tiffslide_array(path: str) -> Read:
    import tiffslide

    slide = tiffslide.TiffSlide(path)
    return lambda x, y, side_px: _averaged(slide.read_region((x, y), 0, (side_px, side_px), as_array=True))


def pyvips_fetch(path: str, cached_tiles: int = 0) -> Read:
    """Returns a reader that uses `fetch`, which pyvips's author recommends for many small patches."""
    import pyvips

    image = pyvips.Image.tiffload(path)
    if cached_tiles:
        width_px, height_px = image.get("tile-width"), image.get("tile-height")
        image = image.tilecache(tile_width=width_px, tile_height=height_px, max_tiles=cached_tiles)
    region = pyvips.Region.new(image)
    return lambda x, y, side_px: _averaged(
        np.ndarray((side_px, side_px, 3), "u1", region.fetch(x, y, side_px, side_px))
    )


WAYS: dict[str, dict[str, Callable[[str], Read]]] = {
    "openslide": {"pillow": openslide_pillow},
    "fastslide": {"cached": fastslide_cached},
    "pyvips": {"fetch": pyvips_fetch, "tilecache": lambda path: pyvips_fetch(path, cached_tiles=256)},
    "tiffslide": {"array": tiffslide_array},
}


def _averaged(pixels: np.ndarray) -> np.ndarray:
    return pixels if len(pixels) == TILE_PX else cv2.resize(pixels, (TILE_PX, TILE_PX), interpolation=cv2.INTER_AREA)


def serve(peer: str) -> None:
    """Answers each request on standard input with its CPU seconds, and saves the first tiles for comparison."""
    cv2.setNumThreads(1)

    @lru_cache(len(WAYS[peer]))
    def opened(way: str, path: str) -> Read:
        return WAYS[peer][way](path)

    for line in sys.stdin:
        way, path, boxes, sample_path = json.loads(line)
        read = opened(way, path)
        started = time.process_time()
        tiles = np.empty((len(boxes), TILE_PX, TILE_PX, 3), np.uint8)  # as raypath does
        for index, (x, y, side_px, _) in enumerate(boxes):
            tiles[index] = read(x, y, side_px)
        seconds = time.process_time() - started
        np.save(sample_path, tiles[:16])
        del tiles
        print(seconds, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
