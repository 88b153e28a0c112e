"""Global alignment on real images: its error, what it refuses, and its CPU time against the published search.

    RAYPATH_TEST_DATA=/path/to/data OMP_NUM_THREADS=1 python benchmarks/cytology/global_alignment.py

The five H&E and second-harmonic pairs of Keikhosravi et al. (2020) were aligned by their authors. Each draw turns the
second image by any angle, mirrors half of them, and shifts it by up to a quarter of its side along each axis; what
leaves the frame is lost. The error is that of the H&E image's worst corner, and includes the authors' own.

The published search tries 100 angles and then 32 near the best, at full size, and does not try the mirror image. It
uses the same FFT library as raypath. Every angle costs the same, so `--angles` can time a few and scale up.
"""

import argparse
import os
import time
from collections.abc import Iterable
from itertools import pairwise, permutations
from pathlib import Path

import cv2
import numpy as np

from raypath.cytology.palette import LABELS, Palette
from raypath.cytology.registration.geometry import MIRROR, shift, turn
from raypath.cytology.registration.rigid import Alignment, align_images

GRID_ANGLES, NEARBY_ANGLES = 100, 32
MIN_OVERLAP = 0.5


class PublishedSearch:
    """Cross-mutual information of two grey images at every shift: 9 forward and 81 inverse FFTs an angle."""

    def __init__(self, fixed: np.ndarray, moving: np.ndarray) -> None:
        reference, self.floating = (Palette.fit(image[..., None])(image[..., None]) for image in (fixed, moving))
        self.pad_px = round((1 - MIN_OVERLAP) * len(moving))
        self.side_px = len(fixed) + 2 * self.pad_px
        self.shifts = self.side_px - len(moving) + 1
        self.reference = self.spectra(np.pad(reference, self.pad_px, constant_values=LABELS))
        self.product = np.empty((self.side_px, self.side_px), np.float32)

    def spectra(self, labels: np.ndarray) -> list[np.ndarray]:
        """The mask's, then each label's."""
        labels = np.pad(labels, (0, self.side_px - len(labels)), constant_values=LABELS)
        indicators = [labels < LABELS, *(labels == label for label in range(LABELS))]
        return [cv2.dft(indicator.astype(np.float32)) for indicator in indicators]

    def count(self, reference: np.ndarray, floating: np.ndarray) -> np.ndarray:
        cv2.mulSpectrums(reference, floating, 0, self.product, conjB=True)
        return np.rint(cv2.idft(self.product, self.product, cv2.DFT_SCALE)[: self.shifts, : self.shifts])

    def at(self, radians: float) -> tuple[float, float, np.ndarray]:
        """The best information at one angle, that angle, and the matrix from fixed to moving."""
        middle = (len(self.floating) - 1) / 2
        turning = shift(middle) @ turn(radians) @ shift(-middle)
        turned = cv2.warpAffine(self.floating, turning[:2], self.floating.shape, flags=0, borderValue=LABELS)
        floating = self.spectra(turned)
        overlap = np.maximum(self.count(self.reference[0], floating[0]), 1)
        information = np.zeros_like(overlap)
        for a, b in list(np.ndindex(LABELS + 1, LABELS + 1))[1:]:
            share = self.count(self.reference[a], floating[b])
            share /= overlap
            share *= np.log2(np.maximum(share, 1e-7))
            (np.add if a and b else np.subtract)(information, share, out=information)
        information[overlap < MIN_OVERLAP * overlap.max()] = -np.inf
        _, best, _, corner = cv2.minMaxLoc(information)
        return best, radians, np.linalg.inv(shift(np.subtract(corner, self.pad_px)) @ turning)

    def whole(self) -> np.ndarray:
        step = 2 * np.pi / GRID_ANGLES
        best = max(self.at(index * step) for index in range(GRID_ANGLES))
        nearby = best[1] + np.random.default_rng(0).uniform(-step, step, NEARBY_ANGLES)
        return max(best, *map(self.at, nearby))[2]


def displaced(image: np.ndarray, rng: np.random.Generator, *, mirrored: bool) -> tuple[np.ndarray, np.ndarray]:
    middle = (len(image) - 1) / 2
    truth = shift(middle + rng.uniform(-0.25, 0.25, 2) * len(image)) @ turn(rng.uniform(0, 2 * np.pi))
    truth = truth @ (MIRROR if mirrored else np.eye(3)) @ shift(-middle)
    return cv2.warpAffine(image, truth[:2], image.shape[:2]), truth


def worst_corner_px(matrix: np.ndarray, truth: np.ndarray, side_px: int) -> float:
    corners = np.array([(x, y, 1) for x in (0, side_px - 1) for y in (0, side_px - 1)])
    return np.hypot(*((matrix[:2] - truth[:2]) @ corners.T)).max()


def timed(fixed: np.ndarray, moving: np.ndarray) -> tuple[Alignment, float]:
    started = time.process_time()
    return align_images(fixed, moving), time.process_time() - started


def report(name: str, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> list[tuple[Alignment, float]]:
    results = [timed(*pair) for pair in pairs]
    confidences, seconds = [found.confidence for found, _ in results], [taken for _, taken in results]
    print(
        f"{name:34} {sum(found.ok for found, _ in results):2} of {len(results):2} accepted, "
        f"confidence {min(confidences):4.1f} to {max(confidences):4.1f}, "
        f"{np.mean(seconds):.2f} s (slowest {max(seconds):.2f})"
    )
    return results


def true_pairs(cores: dict[str, list[np.ndarray]], draws: int, rng: np.random.Generator) -> float:
    """Prints the errors, and gives the mean time."""
    seconds = []
    for name, (he, shg) in cores.items():
        moved = [displaced(shg, rng, mirrored=draw % 2 == 1) for draw in range(draws)]
        results = report(name, ((he, image) for image, _ in moved))
        errors = [worst_corner_px(r[0].matrix, m[1], len(he)) for r, m in zip(results, moved, strict=True)]
        print(f"{'':34} error: median {np.median(errors):.2f} px, worst {max(errors):.2f}")
        seconds += [taken for _, taken in results]
    return float(np.mean(seconds))


def sparse_pairs(cores: dict[str, list[np.ndarray]], draws: int, rng: np.random.Generator) -> None:
    """Only the brightest hundredth of each second-harmonic image is left."""
    pairs, truths = [], []
    for he, shg in cores.values():
        sparse = (shg - np.quantile(shg, 0.99)).clip(0).astype(np.uint8)
        for draw in range(draws):
            moving, truth = displaced(sparse, rng, mirrored=draw % 2 == 1)
            pairs.append((he, moving))
            truths.append(truth)
    results = zip(report("1% of the signal", pairs), pairs, truths, strict=True)
    errors = [worst_corner_px(found.matrix, truth, len(he)) for (found, _), (he, _), truth in results if found.ok]
    print(f"{'':34} error of those: worst {max(errors, default=np.nan):.2f} px")


def other_pairs(folder: Path, cores: dict[str, list[np.ndarray]], rng: np.random.Generator) -> None:
    report("different cores", ((a[0], b[1]) for a, b in permutations(cores.values(), 2)))
    ihc, *panels = np.hsplit(cv2.imread(str(folder / "ihc-fluorescence/Lung1.png")), 6)[:4]
    report("IHC and its other stains", ((ihc, displaced(panel, rng, mirrored=True)[0]) for panel in panels))
    fields = [cv2.imread(str(folder / f"isbi2014-pap-edf/EDF{number:03}.png"), 0) for number in range(7)]
    report("a Pap field and its negative", ((field, displaced(~field, rng, mirrored=False)[0]) for field in fields))
    report("different Pap fields", pairwise(fields))


def published_seconds(he: np.ndarray, shg: np.ndarray, angles: int, rng: np.random.Generator) -> float:
    moving, truth = displaced(shg, rng, mirrored=False)
    search, started = PublishedSearch(he, moving), time.process_time()
    if angles < GRID_ANGLES + NEARBY_ANGLES:
        print(f"published search: scaled up from {len([search.at(angle) for angle in range(angles)])} angles")
        return (time.process_time() - started) * (GRID_ANGLES + NEARBY_ANGLES) / angles
    print(f"published search: error {worst_corner_px(search.whole(), truth, len(he)):.2f} px on the first pair")
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20, help="poses of each true pair")
    parser.add_argument("--angles", type=int, default=GRID_ANGLES + NEARBY_ANGLES, help="published angles to time")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if "RAYPATH_TEST_DATA" not in os.environ:
        parser.error("set RAYPATH_TEST_DATA to the folder of real test files")
    cv2.setNumThreads(1)
    folder, rng = Path(os.environ["RAYPATH_TEST_DATA"]), np.random.default_rng(arguments.seed)
    cores = {
        path.stem: [cv2.imread(str(folder / "he-shg" / kind / path.name), 0) for kind in ("he", "shg")]
        for path in sorted((folder / "he-shg/he").iterdir())
    }
    ours_s = true_pairs(cores, arguments.draws, rng)
    other_pairs(folder, cores, rng)
    sparse_pairs(cores, 2, np.random.default_rng(arguments.seed + 2))
    theirs_s = published_seconds(*next(iter(cores.values())), arguments.angles, rng)
    print(f"{ours_s:.2f} s a pair against {theirs_s:.0f} s = {theirs_s / ours_s:.0f}×")


if __name__ == "__main__":
    main()
