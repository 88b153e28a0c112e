"""CPU time to open a real NDPI scan and read a region: raypath against OpenSlide, which can show only one plane.

RAYPATH_TEST_DATA=/path/to/data python -m benchmarks.cytology.scan_reading
"""

import os
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from openslide import OpenSlide

from raypath.slides.scans import open_scan

BOX = (800, 1200, 2304, 2304)
REPEATS = 5


def with_raypath(path: Path, shrink: int) -> np.ndarray:
    with open_scan(path) as scan:
        return scan.read(BOX, 0, shrink)[..., 0]


def with_openslide(path: Path, shrink: int) -> np.ndarray:
    with OpenSlide(path) as slide:
        level = slide.level_downsamples.index(shrink)
        return np.asarray(slide.read_region(BOX[:2], level, (BOX[2] // shrink, BOX[3] // shrink)))[..., 2]


def best_ms(read: Callable[[Path, int], np.ndarray], path: Path, shrink: int) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        read(path, shrink)
        times.append(time.process_time() - start)
    return 1000 * min(times)


def main() -> None:
    cv2.setNumThreads(1)
    path = Path(os.environ["RAYPATH_TEST_DATA"]) / "slides/ndpi/test3-DAPI-2-(387).ndpi"
    for shrink in (1, 4):
        ours_ms, theirs_ms = best_ms(with_raypath, path, shrink), best_ms(with_openslide, path, shrink)
        is_equal = np.array_equal(with_raypath(path, shrink), with_openslide(path, shrink))
        times = f"{ours_ms:.1f} ms against {theirs_ms:.1f} ms, {theirs_ms / ours_ms:.1f}×"
        print(f"shrink {shrink}: {times}; same pixels: {is_equal}")


if __name__ == "__main__":
    main()
