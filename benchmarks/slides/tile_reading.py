"""Tiles per CPU second, 256 px at 0.5 µm/px: raypath against OpenSlide + Pillow, fastslide, pyvips and tiffslide.

    RAYPATH_TEST_DATA=/path/to/data python -m benchmarks.slides.tile_reading

Every reader gives the same boxes of the same slide, in the same order, on one thread. They take turns block by block,
so a busy machine slows all alike, and the median over blocks is reported. raypath opens the slide again for each block,
as its workers do; `tile_peers` says how the others are used. Their times include no focus filter, so raypath's is
timed apart.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import cv2
import numpy as np
from tifffile import TiffFile

from benchmarks.slides import tile_peers
from benchmarks.slides.scanner_slides import Codec, scanner_slide
from benchmarks.workspace import folder, peer_python
from raypath.slides.filters.focus import focus_score
from raypath.slides.opening import open_slide
from raypath.slides.options import Tiling
from raypath.slides.planning import plan_tiles
from raypath.slides.readers.decoding import MAX_REDUCTION, decode_jpeg
from raypath.slides.readers.stored_tiles import BLOCK_SIDE
from raypath.slides.tiles import read_tiles

MIN_AGREEMENT_DB = 45  # with the closest peer
MIN_LIKENESS_DB = 30  # with all: fastslide filters chroma otherwise, and Pillow's BOX does not weigh cut pixels

ByName = dict[str, float]


class Case(NamedTuple):
    """A slide, and how many tiles a side each timed block has."""

    codec: Codec
    mpp: float
    stored_px: int
    jpeg_quality: int = 70
    block_side: int = BLOCK_SIDE


CASES = {
    "40× RGB JPEG, 240 px": Case("rgb", 0.25, 240),
    "40× RGB JPEG, 240 px, quality 30": Case("rgb", 0.25, 240, jpeg_quality=30),
    "40× YCbCr JPEG, 256 px": Case("ycbcr", 0.25, 256),
    "40× RGB JPEG, 240 px, 0.2527 µm/px": Case("rgb", 0.2527, 240),
    "20× RGB JPEG, 240 px": Case("rgb", 0.499, 240),
    "20× YCbCr JPEG, 256 px": Case("ycbcr", 0.499, 256),
    "40× JPEG 2000, 256 px": Case("jpeg2000", 0.25, 256, block_side=6),
    "20× JPEG 2000, 240 px": Case("jpeg2000", 0.499, 240),
}


class Peer:
    """One library, in a process of its own."""

    def __init__(self, name: str, stack: ExitStack) -> None:
        python = sys.executable if name == "openslide" else peer_python(name)
        self.name = name
        self._process = stack.enter_context(
            subprocess.Popen(
                [python, "-P", tile_peers.__file__, name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"VIPS_CONCURRENCY": "1", "OPENBLAS_NUM_THREADS": "1"},
                text=True,
            )
        )

    def ways(self, case: Case) -> list[str]:
        # The libvips on PyPI is built without JPEG 2000.
        return [] if (self.name, case.codec) == ("pyvips", "jpeg2000") else list(tile_peers.WAYS[self.name])

    def read(self, way: str, path: Path, boxes: np.ndarray) -> tuple[float, np.ndarray]:
        """Has the library read the boxes. Returns its CPU seconds, and the first few tiles."""
        assert self._process.stdin
        assert self._process.stdout
        sample_path = path.with_suffix(".npy")
        print(json.dumps([way, str(path), boxes.tolist(), str(sample_path)]), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise SystemExit(f"{self.name} could not read {path.name}.")
        return float(reply), np.load(sample_path)


def entropy_s(path: Path, case: Case, tiles: int) -> float:
    """Estimates the CPU seconds of entropy decoding for the stored tiles that lie under `tiles` tiles.

    It times decoding at an eighth of the size, where a decoder does little else.
    """
    with open_slide(str(path)) as slide, TiffFile(path) as tiff:
        count = round(tiles * (slide.grid(Tiling()).cell_px[0] / case.stored_px) ** 2)
        page = tiff.pages.first
        streams = [data for data, _ in tiff.filehandle.read_segments(page.dataoffsets[:144], page.databytecounts[:144])]
    started = time.process_time()
    for stream in streams:
        decode_jpeg(stream, MAX_REDUCTION, tables=None, is_rgb=case.codec == "rgb")
    return (time.process_time() - started) * count / len(streams)


def time_block(path: Path, case: Case, cells: np.ndarray, peers: list[Peer]) -> tuple[ByName, ByName]:
    """Returns every reader's CPU seconds on one block, and each peer's worst agreement with raypath in dB."""
    started = time.process_time()
    with open_slide(str(path)) as slide:
        tiles = read_tiles(slide, Tiling().unfiltered(), cells)
    read_at = time.process_time()
    for tile in tiles.pixels:
        focus_score(tile, Tiling().mpp)
    seconds = {"raypath": read_at - started, "filter": time.process_time() - read_at}
    if case.codec != "jpeg2000":
        seconds["entropy"] = entropy_s(path, case, len(cells))
    agreement_db = {}
    for peer in peers:
        for way in peer.ways(case):
            name = f"{peer.name} {way}"
            seconds[name], sample = peer.read(way, path, tiles.boxes)
            agreement_db[name] = min(map(cv2.PSNR, tiles.pixels, sample))
    if max(agreement_db.values()) < MIN_AGREEMENT_DB or min(agreement_db.values()) < MIN_LIKENESS_DB:
        raise SystemExit(f"Tiles of {path.name} disagree. The worst tiles, in dB: {agreement_db}")
    return seconds, agreement_db


def compare(path: Path, case: Case, peers: list[Peer], blocks: int) -> None:
    size = {"tiles_across": case.block_side * blocks, "tiles_down": case.block_side}
    scanner_slide(
        path, **size, mpp=case.mpp, stored_px=case.stored_px, codec=case.codec, jpeg_quality=case.jpeg_quality
    )
    started = time.process_time()
    with open_slide(str(path)) as slide:
        plan = plan_tiles(slide, Tiling(), block_side=case.block_side)
    planning_s = time.process_time() - started
    time_block(path, case, plan.cells[-2:], peers)  # pays for imports and opening
    per_tile_s, worst_db = defaultdict(list), defaultdict(list)
    for block in range(blocks):
        cells = plan.cells[plan.block == block]
        seconds, agreement_db = time_block(path, case, cells, peers)
        for name, spent in seconds.items():
            per_tile_s[name].append(spent / len(cells))
        for name, db in agreement_db.items():
            worst_db[name].append(db)
    times = {name: np.median(np.divide(spent, per_tile_s["raypath"])) for name, spent in per_tile_s.items()}
    entropy = f"entropy decoding is {times['entropy']:.0%} of that, " if "entropy" in times else ""
    print(
        f"  {'raypath':18}{1 / np.median(per_tile_s['raypath']):5.0f}/s; {entropy}"
        f"the focus filter adds {times['filter']:.0%}; planning took {planning_s:.2f} s"
    )
    for name, db in worst_db.items():
        rate = 1 / np.median(per_tile_s[name])
        print(f"  {name:18}{rate:5.0f}/s {times[name]:5.2f}×, worst tile {min(*db, 99):.0f} dB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=3, help="blocks of tiles to time in each case")
    parser.add_argument("--only", default="", help="run the cases whose name has this in it")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    with ExitStack() as stack:
        scratch = stack.enter_context(TemporaryDirectory(dir=folder("tile_reading")))
        peers = [Peer(name, stack) for name in tile_peers.WAYS]
        for index, (name, case) in enumerate(CASES.items()):
            if arguments.only in name:
                print(name)
                compare(Path(scratch, f"{index}.svs"), case, peers, arguments.blocks)


if __name__ == "__main__":
    main()
