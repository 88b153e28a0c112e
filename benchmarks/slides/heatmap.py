"""Time and peak memory of both kinds of heatmap on a 200,000 × 100,000 px slide, each in a new process.

python -m benchmarks.slides.heatmap
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.memory import peak_memory_gb
from raypath.explain.heatmaps import overlay_png, write_pyramid
from raypath.slides.coordinates import Grid, Level, fit_within

SIZE_PX = (200_000, 100_000)
TILE_PX = 256
OVERVIEW_PX = 3072


def measure(kind: str, tiles: int) -> str:
    rng = np.random.default_rng(0)
    grid = Grid(0, Level(SIZE_PX, (1, 1)), (TILE_PX, TILE_PX))
    boxes = grid.boxes(rng.permutation(grid.cells())[:tiles])
    weights = rng.lognormal(0, 2, tiles)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "heatmap")
        started_s = time.perf_counter()
        if kind == "TIFF":
            write_pyramid(str(path), boxes, weights, SIZE_PX, 0.5)
        else:
            path.write_bytes(overlay_png(boxes, weights, SIZE_PX, fit_within(SIZE_PX, OVERVIEW_PX)))
        seconds = time.perf_counter() - started_s
        size_mb = path.stat().st_size / 1e6
    return f"{kind:12} {tiles:7,} tiles {seconds:5.1f} s  peak {peak_memory_gb():.2f} GB  file {size_mb:.2f} MB"


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in product(("page overlay", "TIFF"), (10, 300_000)):
            print(pool.submit(measure, *case).result())
