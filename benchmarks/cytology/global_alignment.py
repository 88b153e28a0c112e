"""Measures global alignment on real images: its error, what it refuses, and its CPU time against the published search.

    RAYPATH_TEST_DATA=/path/to/data OMP_NUM_THREADS=1 python -m benchmarks.cytology.global_alignment

The five H&E and second-harmonic pairs of Keikhosravi et al. (2020) were aligned by their authors. Each draw turns the
second image by any angle, mirrors half of them, and shifts it by up to a quarter of its side along each axis; what
leaves the frame is lost. The error is that of the H&E image's worst corner, and includes the authors' error.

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

GRID_ANGLES = 100
NEARBY_ANGLES = 32
MIN_OVERLAP = 0.5


class PublishedSearch:
    """The baseline: mutual information of two grey images at every shift, by 9 forward and 81 inverse FFTs an angle."""

    def __init__(self, fixed: np.ndarray, moving: np.ndarray) -> None:
        reference, self.floating = (Palette.fit(image[..., None])(image[..., None]) for image in (fixed, moving))
        self.pad_px = round((1 - MIN_OVERLAP) * len(moving))
        self.side_px = len(fixed) + 2 * self.pad_px
        self.shifts = self.side_px - len(moving) + 1
        self.reference = self.spectra(np.pad(reference, self.pad_px, constant_values=LABELS))
        self.product = np.empty((self.side_px, self.side_px), np.float32)

    def spectra(self, labels: np.ndarray) -> list[np.ndarray]:
        """Returns the Fourier transform of the image's mask, followed by that of each label's mask."""
        labels = np.pad(labels, (0, self.side_px - len(labels)), constant_values=LABELS)
        indicators = [labels < LABELS, *(labels == label for label in range(LABELS))]
        return [cv2.dft(indicator.astype(np.float32)) for indicator in indicators]

    def count(self, reference: np.ndarray, floating: np.ndarray) -> np.ndarray:
        """Returns the number of pixels that two masks share at every shift, from their spectra."""
        cv2.mulSpectrums(reference, floating, 0, self.product, conjB=True)
        return np.rint(cv2.idft(self.product, self.product, cv2.DFT_SCALE)[: self.shifts, : self.shifts])

    def best_at_angle(self, radians: float) -> tuple[float, float, np.ndarray]:
        """Returns the highest information at one angle, that angle, and the matrix from fixed to moving."""
        middle = (len(self.floating) - 1) / 2
        turning = shift(middle) @ turn(radians) @ shift(-middle)
        turned = cv2.warpAffine(self.floating, turning[:2], self.floating.shape, flags=0, borderValue=LABELS)
        floating = self.spectra(turned)
        overlap = np.maximum(self.count(self.reference[0], floating[0]), 1)
        information = np.zeros_like(overlap)
        # Index 0 is the whole mask, so a pair with one 0 gives a marginal share, and a pair with none a joint share.
        for reference_index, floating_index in np.ndindex(LABELS + 1, LABELS + 1):
            if reference_index == floating_index == 0:
                continue
            share = self.count(self.reference[reference_index], floating[floating_index])
            share /= overlap
            share *= np.log2(np.maximum(share, 1e-7))
            if reference_index and floating_index:
                information += share
            else:
                information -= share
        information[overlap < MIN_OVERLAP * overlap.max()] = -np.inf
        _, best, _, corner = cv2.minMaxLoc(information)
        return best, radians, np.linalg.inv(shift(np.subtract(corner, self.pad_px)) @ turning)

    def best_matrix(self) -> np.ndarray:
        """Searches the grid of angles and then random angles near the best, and returns the best matrix."""
        step = 2 * np.pi / GRID_ANGLES
        best = max(self.best_at_angle(index * step) for index in range(GRID_ANGLES))
        _, best_radians, _ = best
        nearby = best_radians + np.random.default_rng(0).uniform(-step, step, NEARBY_ANGLES)
        _, _, matrix = max(best, *map(self.best_at_angle, nearby))
        return matrix


def displaced(image: np.ndarray, rng: np.random.Generator, *, mirrored: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the image at a random angle and shift, and the true 3×3 map to it."""
    middle = (len(image) - 1) / 2
    truth = shift(middle + rng.uniform(-0.25, 0.25, 2) * len(image)) @ turn(rng.uniform(0, 2 * np.pi))
    truth = truth @ (MIRROR if mirrored else np.eye(3)) @ shift(-middle)
    return cv2.warpAffine(image, truth[:2], image.shape[:2]), truth


def worst_corner_px(matrix: np.ndarray, truth: np.ndarray, side_px: int) -> float:
    """Returns the largest distance between where the matrix and the true map put a corner of the image."""
    corners = np.array([(x, y, 1) for x in (0, side_px - 1) for y in (0, side_px - 1)])
    return np.hypot(*((matrix[:2] - truth[:2]) @ corners.T)).max()


def timed(fixed: np.ndarray, moving: np.ndarray) -> tuple[Alignment, float]:
    """Aligns two images, and returns the alignment and the CPU seconds that it took."""
    started = time.process_time()
    return align_images(fixed, moving), time.process_time() - started


def report(name: str, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> list[tuple[Alignment, float]]:
    """Aligns each pair and prints a line of summary. Returns each alignment with its CPU seconds."""
    results = [timed(*pair) for pair in pairs]
    confidences = [alignment.confidence for alignment, _ in results]
    seconds = [taken for _, taken in results]
    print(
        f"{name:34} {sum(alignment.ok for alignment, _ in results):2} of {len(results):2} accepted, "
        f"confidence {min(confidences):4.1f} to {max(confidences):4.1f}, "
        f"{np.mean(seconds):.2f} s (slowest {max(seconds):.2f})"
    )
    return results


def true_pairs(cores: dict[str, list[np.ndarray]], draws: int, rng: np.random.Generator) -> float:
    """Aligns each core's two images in `draws` random poses and prints the errors. Returns the mean CPU seconds."""
    seconds = []
    for name, (he, shg) in cores.items():
        moved = [displaced(shg, rng, mirrored=draw % 2 == 1) for draw in range(draws)]
        results = report(name, ((he, image) for image, _ in moved))
        errors = []
        for (alignment, _), (_, truth) in zip(results, moved, strict=True):
            errors.append(worst_corner_px(alignment.matrix, truth, len(he)))
        print(f"{'':34} error: median {np.median(errors):.2f} px, worst {max(errors):.2f}")
        seconds += [taken for _, taken in results]
    return float(np.mean(seconds))


def sparse_pairs(cores: dict[str, list[np.ndarray]], draws: int, rng: np.random.Generator) -> None:
    """Prints the results when only the brightest hundredth of each second-harmonic image is left."""
    pairs, truths = [], []
    for he, shg in cores.values():
        sparse = (shg - np.quantile(shg, 0.99)).clip(0).astype(np.uint8)
        for draw in range(draws):
            moving, truth = displaced(sparse, rng, mirrored=draw % 2 == 1)
            pairs.append((he, moving))
            truths.append(truth)
    results = report("1% of the signal", pairs)
    errors = []
    for (alignment, _), (he, _), truth in zip(results, pairs, truths, strict=True):
        if alignment.ok:
            errors.append(worst_corner_px(alignment.matrix, truth, len(he)))
    print(f"{'':34} error of those: worst {max(errors, default=np.nan):.2f} px")


def other_pairs(folder: Path, cores: dict[str, list[np.ndarray]], rng: np.random.Generator) -> None:
    """Prints the results for unrelated pairs, which should be refused, and for true pairs of other modalities."""
    report("different cores", ((he, shg) for (he, _), (_, shg) in permutations(cores.values(), 2)))
    ihc, *panels = np.hsplit(cv2.imread(str(folder / "ihc-fluorescence/Lung1.png")), 6)[:4]
    report("IHC and its other stains", ((ihc, displaced(panel, rng, mirrored=True)[0]) for panel in panels))
    fields = [cv2.imread(str(folder / f"isbi2014-pap-edf/EDF{number:03}.png"), 0) for number in range(7)]
    report("a Pap field and its negative", ((field, displaced(~field, rng, mirrored=False)[0]) for field in fields))
    report("different Pap fields", pairwise(fields))


def published_seconds(he: np.ndarray, shg: np.ndarray, angles: int, rng: np.random.Generator) -> float:
    """Returns the published search's CPU seconds for one pair, scaled up if `angles` is fewer than it tries."""
    moving, truth = displaced(shg, rng, mirrored=False)
    search = PublishedSearch(he, moving)
    started = time.process_time()
    if angles < GRID_ANGLES + NEARBY_ANGLES:
        for angle in range(angles):
            search.best_at_angle(angle)
        print(f"published search: scaled up from {angles} angles")
        return (time.process_time() - started) * (GRID_ANGLES + NEARBY_ANGLES) / angles
    print(f"published search: error {worst_corner_px(search.best_matrix(), truth, len(he)):.2f} px on the first pair")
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
    folder = Path(os.environ["RAYPATH_TEST_DATA"])
    rng = np.random.default_rng(arguments.seed)
    cores = {
        path.stem: [cv2.imread(str(folder / "he-shg" / kind / path.name), 0) for kind in ("he", "shg")]
        for path in sorted((folder / "he-shg/he").iterdir())
    }
    raypath_s = true_pairs(cores, arguments.draws, rng)
    other_pairs(folder, cores, rng)
    sparse_pairs(cores, 2, np.random.default_rng(arguments.seed + 2))
    first_he, first_shg = next(iter(cores.values()))
    published_s = published_seconds(first_he, first_shg, arguments.angles, rng)
    print(f"{raypath_s:.2f} s a pair against {published_s:.0f} s = {published_s / raypath_s:.0f}×")


if __name__ == "__main__":
    main()
