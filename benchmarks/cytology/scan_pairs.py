"""Writes pairs of scans with a known ground truth, and measures how near to it `kind: scans` comes.

    python -m benchmarks.cytology.scan_pairs drawn|oral|cervical FOLDER

`drawn` has synthetic cells. `oral` and `cervical` are real Pap fields, whose fluorescence and focal planes are made up.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from benchmarks.scores.real_cohorts import real_data
from raypath.demo.scans import ScanDistortions, ScanPair
from raypath.demo.smears import Smear, draw_cell, from_photograph, scatter
from raypath.inputs.base import Source
from raypath.inputs.executor import Executor, InProcess
from raypath.inputs.gathering import gather
from raypath.inputs.listing import FileListing
from raypath.inputs.recipes import file_recipe
from raypath.storage.bags import StoredBag
from raypath.study.input_settings import ScansInput

MPP = 0.23
FAULTS = ScanDistortions(angle_deg=143, mirrored=True, drift_px=8, jump_px=3, field_px=3000, planes=(5, 3))
_SAME_NUCLEUS_UM = 9
_GLASS_PX = 256


@dataclass(frozen=True)
class Accuracy:
    """How well a pair was prepared.

    `detected_kept` is a share of the detected nuclei, and `true_kept` of the true nuclei. The other shares are of the
    kept cells.
    """

    kept: int
    detected_kept: float
    true_kept: float
    within_1_px: float
    median_error_px: float
    right_planes: np.ndarray


def drawn(cells: int, side_px: int, mpp: float = MPP, seed: int = 0, filled: float = 0.5) -> Smear:
    """Returns a smear of synthetic cells, of which at most 200 are distinct."""
    rng = np.random.default_rng(seed)
    library = [draw_cell(mpp, rng, dark_nucleus=n % 3 == 0, halo=n % 4 == 0) for n in range(min(cells, 200))]
    return scatter([library[n % len(library)] for n in range(cells)], side_px, mpp, rng, filled)


def oral(data: Path) -> Smear:
    """Returns a smear of both oral fields (Lu et al. 2020), one above the other."""
    marks = pd.read_csv(data / "oralscreen-nuclei/nuclei.csv")
    images = []
    nuclei = []
    for name, image_marks in marks.groupby("image"):
        top = sum(len(image) for image in images)
        nuclei.append(image_marks[["x", "y"]].to_numpy() + np.array([0, top]))
        images.append(cv2.imread(str(data / "oralscreen-nuclei" / name), cv2.IMREAD_COLOR_RGB))
    return _on_glass(np.vstack(images), np.vstack(nuclei))


def cervical(data: Path) -> Smear:
    """Returns a smear of nine grey fields of the ISBI 2014 challenge (Lu, Carneiro and Bradley), enlarged twice."""
    names = [f"{data}/isbi2014-pap-edf/EDF{number:03d}" for number in (4, 5, 6, 8, 9, 11, 12, 13, 14)]

    def mosaic(ending: str) -> np.ndarray:
        fields = [cv2.imread(f"{name}{ending}.png", cv2.IMREAD_GRAYSCALE) for name in names]
        return np.block([fields[:3], fields[3:6], fields[6:]])

    nuclei = cv2.connectedComponentsWithStats((mosaic("_GT") > 127).view(np.uint8))[3][1:]
    enlarged = cv2.resize(mosaic(""), None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    return _on_glass(np.dstack([enlarged] * 3), 2 * nuclei + 0.5)


def _on_glass(rgb: np.ndarray, nuclei: np.ndarray) -> Smear:
    """Makes a smear of a photograph, with a border of bare glass."""
    padded = np.pad(rgb, ((_GLASS_PX,) * 2, (_GLASS_PX,) * 2, (0, 0)), constant_values=np.percentile(rgb[::8, ::8], 99))
    return from_photograph(padded, nuclei + _GLASS_PX)


def write_pair(
    smear: Smear, folder: Path, faults: ScanDistortions = FAULTS, mpp: float = MPP, seed: int = 1
) -> tuple[ScanPair, Source]:
    """Scans a smear into a folder, unless that was done already."""
    pair = ScanPair(smear, mpp, faults, np.random.default_rng(seed))
    paths = [folder / f"{name}.ome.tif" for name in ("bf", "fl")]
    folder.mkdir(parents=True, exist_ok=True)
    if not paths[1].exists():
        pair.write(*paths)
    return pair, Source("patient", str(paths[0]), fluorescence=str(paths[1]))


def prepare_pair(source: Source, store: Path, executor: Executor | None = None, **settings: object) -> StoredBag:
    """Prepares a pair of scans as an input of `kind: scans`, and returns its stored bag."""
    recipe = file_recipe(ScansInput(kind="scans", brightfield="bf", fluorescence="fl", **settings), ())
    (entry,), _ = gather(
        {"cells": FileListing(recipe, [source])}, [source.patient], str(store), executor or InProcess()
    )
    assert entry.status == "done", entry.reason
    return entry.bag


def accuracy(pair: ScanPair, bag: StoredBag) -> Accuracy:
    """Compares a bag's cells with the pair's ground truth."""
    cells = bag.read().records
    counts = bag.manifest.details["counts"]
    errors_px = np.hypot(*(pair.in_brightfield(cells["fluorescence_position"]) - cells["position"]).T)
    distances_px, nearest = KDTree(pair.smear.nuclei).query(cells["position"])
    is_true = distances_px * pair.mpp <= _SAME_NUCLEUS_UM
    return Accuracy(
        kept=counts["kept"],
        detected_kept=counts["kept"] / sum(counts.values()),
        true_kept=len(set(nearest[is_true])) / len(pair.smear.nuclei),
        within_1_px=float(np.mean(errors_px <= 1)),
        median_error_px=float(np.median(errors_px)),
        right_planes=(cells["planes"] == pair.sharpest[nearest])[is_true].mean(0),
    )


SMEARS = {
    "drawn": lambda: drawn(400, 9216),
    "oral": lambda: oral(real_data()),
    "cervical": lambda: cervical(real_data()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("smear", choices=SMEARS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--detector", help="a trained U-Net's folder")
    parser.add_argument("--seed", type=int, default=1, help="decides the drift, jumps, focus and noise")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve() / f"{arguments.smear}-{arguments.seed}"
    pair, source = write_pair(SMEARS[arguments.smear](), folder, seed=arguments.seed)
    bag = prepare_pair(source, folder / "out", detector=arguments.detector)
    result = accuracy(pair, bag)
    print(bag.manifest.details["counts"], f"of {len(pair.smear.nuclei)} true nuclei")
    print(f"Kept: {result.detected_kept:.1%} of the detected nuclei, and {result.true_kept:.1%} of the true ones")
    print(f"Within 1 px: {result.within_1_px:.1%}; the median error is {result.median_error_px:.2f} px")
    print("The right plane: {:.1%} in brightfield, {:.1%} in fluorescence".format(*result.right_planes))
    print(f"Picture: {folder}/out/{bag.manifest.details['picture']}")


if __name__ == "__main__":
    main()
