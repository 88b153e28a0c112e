"""Nucleus F1 of both detectors on real Pap images that neither was tuned or trained on, and their speed.

    python -m benchmarks.cytology.nuclei [--seed 0] [--only isbi|oral|speed]

ISBI 2014 (Lu, Carneiro and Bradley): 004-010 against 011-015, within 12 px. OralScreen (Lu et al. 2020): field 000024
against 000057, within 40 px. Each set gets a U-Net of its own, and the default detector has the same settings on both.
The files state no pixel size. The sizes below make the training images' nuclei about 9 µm across.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from scipy import ndimage

from benchmarks.scores.real_cohorts import real_data
from raypath.commands.train_detector import train_detector
from raypath.cytology.nuclei.matching import Matches, match
from raypath.cytology.nuclei.regions import find_nuclei, load_detector, read_field, working_mpp
from raypath.cytology.nuclei.unet import UNet, UNetDetector
from raypath.slides.scans import open_scan

Marked = dict[Path, np.ndarray]


@dataclass(frozen=True)
class Protocol:
    """The images of one set, and how they are used."""

    training: Marked
    test: Marked
    mpp: float
    within_px: float
    epochs: int


def isbi(data: Path) -> Protocol:
    """Returns the ISBI 2014 protocol, whose marks are the centroids of its nucleus masks."""

    def marked(numbers: range) -> Marked:
        centres = {}
        for number in numbers:
            image = data / f"isbi2014-pap-edf/EDF{number:03}.png"
            mask = cv2.imread(image.with_stem(f"{image.stem}_GT"), cv2.IMREAD_GRAYSCALE)
            *_, centroids = cv2.connectedComponentsWithStats(ndimage.binary_fill_holes(mask).view(np.uint8))
            centres[image] = centroids[1:]  # the first is the background's
        return centres

    return Protocol(marked(range(4, 11)), marked(range(11, 16)), mpp=0.4, within_px=12, epochs=200)


def oral(data: Path) -> Protocol:
    """Returns the OralScreen protocol: one field to train on and one to test on."""
    folder = data / "oralscreen-nuclei"
    table = pd.read_csv(folder / "nuclei.csv").set_index("image")[["x", "y"]]
    training, test = ({folder / name: table.loc[name].to_numpy(float)} for name in ("000024.jpg", "000057.jpg"))
    return Protocol(training, test, mpp=0.23, within_px=40, epochs=80)


def score(marked: Marked, protocol: Protocol, folder: str | None) -> Matches:
    """Matches a detector's nuclei to the marks, summed over the images."""
    detector = load_detector(folder)
    total = Matches()
    for image, points in marked.items():
        with open_scan(image, protocol.mpp) as scan:
            field = read_field(scan, (0, 0, *scan.size_px), working_mpp(folder))
        total += match(find_nuclei(field, detector)[0], points, protocol.within_px)
    return total


def compare(name: str, protocol: Protocol, seed: int) -> None:
    """Trains a U-Net, and prints its F1 and the default detector's on the test images."""
    with tempfile.TemporaryDirectory() as folder:
        rows = [(image, *point) for image, points in protocol.training.items() for point in points]
        pd.DataFrame(rows, columns=["image", "x", "y"]).to_csv(f"{folder}/points.csv", index=False)
        start_s = time.process_time()
        train_detector(f"{folder}/points.csv", folder, mpp=protocol.mpp, epochs=protocol.epochs, seed=seed, hold_out=0)
        print(f"{name}: trained on {len(rows)} marks in {time.process_time() - start_s:.0f} CPU s")
        for title, detector_folder in ("default", None), ("U-Net", folder):
            matches = score(protocol.test, protocol, detector_folder)
            print(f"{name} {title:8} F1 {matches.f1:.3f}  {matches}", flush=True)


def cpu_ms(work: Callable[[], object], repeats: int = 5) -> float:
    work()
    start_s = time.process_time()
    for _ in range(repeats):
        work()
    return 1000 * (time.process_time() - start_s) / repeats


def speed(data: Path) -> None:
    """Times one plane of a 4,096 × 3,360 px region, against a two-scale Laplacian of Gaussian from SciPy."""
    with open_scan(data / "oralscreen-nuclei/000024.jpg", 0.23) as scan:
        field = read_field(scan, (2400, 0, 4096, 3360), working_mpp(None))
    grey = field.planes[0][..., 1].astype(np.float32)
    default = load_detector(None)
    unet = UNetDetector(UNet(3), "cpu")
    plain_ms = cpu_ms(lambda: [ndimage.maximum_filter(ndimage.gaussian_laplace(grey, sigma), 3) for sigma in (3.8, 6)])
    default_ms = cpu_ms(lambda: find_nuclei(field, default))
    print(f"default {default_ms:.0f} ms, SciPy {plain_ms:.0f} ms: {plain_ms / default_ms:.1f}x")
    print(f"U-Net {cpu_ms(lambda: find_nuclei(field, unet), repeats=1):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["isbi", "oral", "speed"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    for protocol in isbi, oral:
        if arguments.only in (None, protocol.__name__):
            compare(protocol.__name__, protocol(real_data()), arguments.seed)
    if arguments.only in (None, "speed"):
        speed(real_data())


if __name__ == "__main__":
    main()
