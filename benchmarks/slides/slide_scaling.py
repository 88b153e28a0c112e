"""CPU time and peak memory of planning a slide and reading all its tiles, at 1 and 10 gigapixels.

    RAYPATH_TEST_DATA=/path/to/data python -m benchmarks.slides.slide_scaling

Both are 40× JPEG slides with the same share of tissue. Each is measured in a new process, which opens the slide again
for every block, as workers do.
"""

import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2

from benchmarks.memory import peak_memory_gb
from benchmarks.slides.scanner_slides import scanner_slide
from benchmarks.workspace import folder
from raypath.slides.opening import open_slide
from raypath.slides.options import Tiling
from raypath.slides.planning import plan_tiles
from raypath.slides.tiles import read_tiles

TILES_ACROSS = (62, 196)  # of 512 px each
TISSUE_SHARE = 0.25


@dataclass(frozen=True)
class Cost:
    """Tile counts, CPU seconds and peak memory for one slide."""

    planned: int
    kept: int
    planning_s: float
    opening_s: float
    reading_s: float
    peak_gb: float

    @property
    def total_s(self) -> float:
        return self.planning_s + self.opening_s + self.reading_s


def measure(path: Path) -> Cost:
    """Plans a slide and reads all its blocks, and returns what that cost."""
    cv2.setNumThreads(1)
    tiling = Tiling()
    started = time.process_time()
    with open_slide(str(path)) as slide:
        plan = plan_tiles(slide, tiling)
    planned_at = time.process_time()
    kept = 0
    reading_s = 0.0
    for block in range(plan.block.max() + 1):
        with open_slide(str(path)) as slide:
            opened_at = time.process_time()
            kept += len(read_tiles(slide, tiling, plan.cells[plan.block == block]).boxes)
            reading_s += time.process_time() - opened_at
    opening_s = time.process_time() - planned_at - reading_s
    return Cost(len(plan.cells), kept, planned_at - started, opening_s, reading_s, peak_memory_gb())


def main() -> None:
    costs = []
    for across in TILES_ACROSS:
        with TemporaryDirectory(dir=folder("slide_scaling")) as scratch:
            path = scanner_slide(
                Path(scratch, "slide.svs"),
                tiles_across=across,
                tiles_down=across,
                mpp=0.25,
                stored_px=240,
                codec="rgb",
                tissue_share=TISSUE_SHARE,
            )
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                cost = process.submit(measure, path).result()
            size = f"{(across * 512) ** 2 / 1e9:4.1f} gigapixels, {path.stat().st_size / 1e9:.2f} GB"
        if abs(cost.kept / across**2 / TISSUE_SHARE - 1) > 0.1:
            raise SystemExit(f"{cost.kept} of {across**2} tiles were kept, but {TISSUE_SHARE:.0%} are tissue.")
        print(
            f"{size}: {cost.planned} tiles planned in {cost.planning_s:.2f} s, opened in {cost.opening_s:.2f} s, "
            f"read in {cost.reading_s:.1f} s; {cost.kept} kept; peak {cost.peak_gb:.2f} GB"
        )
        costs.append(cost)
    small, large = costs
    print(
        f"{large.kept / small.kept:.1f}× the tiles take {large.total_s / small.total_s:.1f}× the time "
        f"and {large.peak_gb / small.peak_gb:.2f}× the memory"
    )


if __name__ == "__main__":
    main()
