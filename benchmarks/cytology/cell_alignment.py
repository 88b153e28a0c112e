"""Per-cell alignment against the published exhaustive search of a 768 px window, on the same cells and one thread.

    python -m benchmarks.cytology.cell_alignment drawn|oral|cervical FOLDER

By default the scans drift by up to 40 px, which is beyond a search near the global alignment. Both sides start from
pixels in memory, and the fast side pays for the wider searches that it falls back on.
"""

import argparse
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.cytology.scan_pairs import FAULTS, MPP, SMEARS, write_pair
from raypath.cytology.cutting import load_region, plan_files
from raypath.cytology.refinement import Refiner, Region
from raypath.cytology.survey import survey_pair
from raypath.slides.scans import open_scan

SIDE_PX = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("smear", choices=SMEARS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--drift", type=int, default=40, help="the most, in pixels")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    faults = replace(FAULTS, drift_px=arguments.drift, planes=(1, 1))
    pair, source = write_pair(
        SMEARS[arguments.smear](), arguments.folder / f"{arguments.smear}-drift-{arguments.drift}", faults
    )
    clock = time.process_time if arguments.device == "cpu" else time.perf_counter
    seconds = Counter()
    gaps_px = []
    fallbacks = 0
    with open_scan(source.uri) as brightfield, open_scan(source.fluorescence) as fluorescence:
        views = survey_pair(brightfield, fluorescence)[0].views(brightfield, fluorescence, MPP)
        for regions in plan_files(pair.smear.nuclei, SIDE_PX):
            refiner = Refiner()
            for nuclei in regions:
                pixels = load_region(*views, nuclei, SIDE_PX)
                started_s = clock()
                fast = refiner(Region(*pixels, arguments.device))[0]
                between_s = clock()
                reference = Region(*pixels, arguments.device).exhaustive(np.arange(len(nuclei)))
                seconds.update(fast=between_s - started_s, exhaustive=clock() - between_s)
                gaps_px += np.hypot(*(fast.shifts - reference.shifts).T).tolist()
            fallbacks += refiner.exhaustive_searches
    fast_ms, exhaustive_ms = (1000 * seconds[name] / len(gaps_px) for name in ("fast", "exhaustive"))
    print(f"{len(gaps_px)} cells: {fast_ms:.1f} against {exhaustive_ms:.0f} ms each = {exhaustive_ms / fast_ms:.0f}×")
    print(f"Within 1 px of each other: {np.mean(np.array(gaps_px) <= 1):.1%}. Fallbacks: {fallbacks}")


if __name__ == "__main__":
    main()
