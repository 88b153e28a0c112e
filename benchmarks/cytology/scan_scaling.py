"""Time and peak memory of `kind: scans`, on a 30,000² pair and on one with a tenth of its area and cells.

    python -m benchmarks.cytology.scan_scaling FOLDER

One new process on one thread does every step for a pair, so its peak bounds that of any worker.
"""

import argparse
import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import torch

from benchmarks.cytology.scan_pairs import FAULTS, drawn, prepare_pair, write_pair
from benchmarks.memory import peak_memory_gb
from raypath.inputs.base import Source

CELLS_BY_SIDE_PX = {9_500: 200, 30_000: 2_000}


def write(side_px: int, folder: Path) -> Source:
    return write_pair(drawn(CELLS_BY_SIDE_PX[side_px], side_px), folder, replace(FAULTS, planes=(3, 3)))[1]


def measure(source: Source, store: Path) -> tuple[int, float, float]:
    """Prepares a pair from scratch, and returns the number of cells kept, CPU seconds and peak GB."""
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    shutil.rmtree(store, ignore_errors=True)
    started_s = time.process_time()
    kept = prepare_pair(source, store).manifest.instances
    return kept, time.process_time() - started_s, peak_memory_gb()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder.resolve()
    times_s = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for side_px, cells in CELLS_BY_SIDE_PX.items():
            folder = root / f"{side_px}px"
            source = pool.submit(write, side_px, folder).result()
            kept, time_s, peak_gb = pool.submit(measure, source, folder / "out").result()
            print(f"{side_px:,}² px, {kept:,} of {cells:,} cells kept: {time_s:.0f} CPU seconds, {peak_gb:.2f} GB")
            times_s.append(time_s)
    print(f"Ten times the cells took {times_s[1] / times_s[0]:.1f} times as long")


if __name__ == "__main__":
    main()
