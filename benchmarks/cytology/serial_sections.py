"""Measures `register` on made-up serial sections of real tissue: what it finds, what it refuses, and its error.

    RAYPATH_TEST_DATA=/path/to/data OMP_NUM_THREADS=1 python -m benchmarks.cytology.serial_sections

The fixed image is real. The next section keeps only its shapes: its stains are separated, blurred by 0.5 to 2% of the
side, mixed anew in other colours and given new grain, and brown patches are added. It is then bent by 0.5
to 2% of the side, loses a piece, and is put at any angle on another canvas with another pixel size. Pen stays on the
fixed image alone. An unrelated pair is an image with a second image of its kind, or with that second image's next
section, scaled to the same size.

Errors are in hundredths of the image's side. Thresholds were chosen on `--half 0` of the images. Nearly all
the time goes on looking for shared detail first; `--shapes-only` leaves that out, to try many more pairs.
"""

import argparse
import os
import time
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import tifffile

from raypath.cytology.registration.coarse_to_fine import image_side_px
from raypath.cytology.registration.edges import pixel_grid
from raypath.cytology.registration.geometry import MIRROR, fit_similarity, shift, turn
from raypath.cytology.registration.rigid import Aligner, Alignment, align_images
from raypath.cytology.registration.shapes import match_shapes

# Optical densities in red, green and blue.
HAEMATOXYLIN, EOSIN, DAB = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78)
OTHER_STAINS = np.array([HAEMATOXYLIN, DAB, (0.80, 0.59, 0.11), (0.18, 0.92, 0.35), (0.9, 0.3, 0.3)])


@dataclass(frozen=True)
class Section:
    """A made-up next section, with points of the fixed image's tissue and their positions in this section."""

    pixels: np.ndarray
    scale: float
    rigid: np.ndarray  # the planted 3×3 map, without the bending
    fixed_points: np.ndarray
    moving_points: np.ndarray

    def distances_px(self, matrix: np.ndarray) -> np.ndarray:
        """Returns how far each point of tissue is from where the matrix puts it, in fixed pixels."""
        return np.hypot(*(self.fixed_points @ matrix[:2].T - self.moving_points).T) / self.scale

    def error_px(self, matrix: np.ndarray) -> float:
        """Returns the mean distance, in fixed pixels, between where the matrix and the best rigid map put tissue."""
        planted = self.fixed_points @ self.rigid[:2].T
        best = fit_similarity(planted, self.moving_points, np.ones(len(planted)), zoom=1) @ self.rigid
        return float(np.hypot(*(self.fixed_points @ (matrix[:2] - best[:2]).T).T).mean() / self.scale)


def smooth_noise(shape: tuple[int, ...], sigma_px: float, rng: np.random.Generator) -> np.ndarray:
    """Returns noise that is blurred by `sigma_px`, with a mean of 0 and a standard deviation of 1."""
    step = max(1, sigma_px / 2)
    noise = rng.standard_normal((int(shape[0] / step) + 16, int(shape[1] / step) + 16), np.float32)
    smooth = cv2.resize(cv2.GaussianBlur(noise, (0, 0), sigma_px / step)[8:-8, 8:-8], shape[1::-1])
    return (smooth - smooth.mean()) / smooth.std()


def restained(image: np.ndarray, blur_px: float, rng: np.random.Generator) -> np.ndarray:
    """Returns optical densities (height, width, 3) that share the image's shapes and none of its fine detail."""
    density = -np.log((image + 1.0) / (np.quantile(image, 0.9, axis=(0, 1)) + 1)).clip(max=0)
    amounts = (density @ np.linalg.pinv([HAEMATOXYLIN, EOSIN])).clip(0).astype(np.float32)
    amounts = cv2.GaussianBlur(amounts, (0, 0), blur_px)
    amounts /= np.quantile(amounts.sum(2), 0.95)
    layers = [(amounts @ rng.dirichlet([1, 1])) ** rng.uniform(0.7, 1.3) * rng.uniform(0.3, 1) for _ in range(2)]
    brown_patches = (smooth_noise(image.shape, image_side_px(image) / 25, rng) - 0.7).clip(0, 1)
    layers.append(amounts.sum(2).clip(max=0.5) * brown_patches)
    grainy = [layer * (1 + 0.5 * smooth_noise(image.shape, 1.5, rng)).clip(0) for layer in layers]
    return (np.dstack(grainy) @ np.vstack([rng.permutation(OTHER_STAINS)[:2], DAB])).astype(np.float32)


def next_section(image: np.ndarray, rng: np.random.Generator, blur: float, bend: float) -> Section:
    """Makes up the section after an RGB image. `blur` and `bend` (its root mean square) are shares of the side."""
    side_px = image_side_px(image)
    size_px = np.array(image.shape[1::-1])
    density = restained(image, blur * side_px, rng)
    lost_at = rng.uniform(0.1, 0.9, 2) * size_px
    density[np.linalg.norm(pixel_grid(*image.shape[:2]) - lost_at, axis=2) < rng.uniform(0.1, 0.2) * side_px] = 0

    scale = rng.choice([0.5, 0.8, 1, 1.3])
    canvas_px = (scale * size_px.max() * rng.uniform(1, 1.5, 2)).astype(int)
    width, height = canvas_px
    rigid = shift(canvas_px * rng.uniform(0.4, 0.6, 2)) @ turn(rng.uniform(0, 2 * np.pi), scale)
    rigid = rigid @ (MIRROR if rng.random() < 0.25 else np.eye(3)) @ shift(-size_px / 2)
    bending = np.dstack([smooth_noise((height, width), scale * side_px / 6, rng) for _ in range(2)])
    sources = cv2.transform(pixel_grid(height, width), np.linalg.inv(rigid)[:2]) + bending * (bend * side_px / 2**0.5)
    density = cv2.remap(density, sources.astype(np.float32), None, cv2.INTER_LINEAR)
    pixels = rng.uniform(225, 250, 3) * np.exp(-density) + 2 * rng.standard_normal(density.shape, np.float32)

    rows, columns = rng.permutation(np.argwhere(density.sum(2) > 0.15))[:2000].T
    fixed_points = np.column_stack([sources[rows, columns], np.ones(len(rows))])
    return Section(pixels.clip(0, 255).astype(np.uint8), scale, rigid, fixed_points, np.column_stack([columns, rows]))


def without_pen(image: np.ndarray) -> np.ndarray:
    """Returns the image with pen marks replaced by the mean colour around them."""
    red, green, blue = np.moveaxis(image.astype(int), 2, 0)
    pen = (image.max(2) < 110) | (blue - red > 45) | (green - red > 20) | (red - blue > 90)
    pen = cv2.dilate(pen.astype(np.uint8), np.ones((9, 9), np.uint8)) > 0
    clean = (~pen).astype(np.float32)
    around = cv2.blur(image * clean[..., None], (61, 61)) + 0.001 * np.quantile(image, 0.9)
    around /= cv2.blur(clean, (61, 61))[..., None] + 0.001
    return np.where(pen[..., None], around, image).astype(np.uint8)


def real_images(folder: Path) -> dict[str, list[tuple[np.ndarray, np.ndarray]]]:
    """Reads the real images by kind. Each is a pair: the fixed image, and the source of its next section."""

    def read(*patterns: str) -> list[np.ndarray]:
        paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
        return [np.asarray(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)) for path in paths]

    marked = read("he-artefacts/pen-thumbnails/*.jpg", "he-artefacts/masked/pen_[gr]*.jpg")
    skin = tifffile.imread(folder / "slides/svs/cmu-1-small-region.svs", key=0)
    unmarked = [cv2.resize(skin, None, fx=0.3, fy=0.3, interpolation=cv2.INTER_AREA), *read("*/masked/*_he.jpg")]
    fields = [*read("monuseg-stains/*.jpg")[::3], read("ihc-fluorescence/Lung1.png")[0][:, :512]]
    return {
        "whole sections": [(image, without_pen(image)) for image in marked] + [(image, image) for image in unmarked],
        "round cores": [(image, image) for image in read("he-shg/he/*.tif")],
        "fields": [(image, image) for image in fields],
    }


def draw_section(image: np.ndarray, rng: np.random.Generator) -> Section:
    """Makes up a next section with a random amount of blur and bending."""
    return next_section(image, rng, blur=rng.uniform(0.005, 0.02), bend=rng.uniform(0.005, 0.02))


def by_shapes(fixed: np.ndarray, moving: np.ndarray, scale: float) -> Alignment:
    """Aligns by shapes alone, without the search for shared detail."""
    match = match_shapes(fixed, moving, scale)
    if match is None:
        return Alignment(np.eye(2, 3), 0, 0)
    return Alignment(match.pose[:2], 0, match.confidence, "shapes", match.error_px)


def report(
    kind: str, images: list[tuple[np.ndarray, np.ndarray]], pairs: int, align: Aligner, rng: np.random.Generator
) -> None:
    """Aligns `pairs` true pairs and as many unrelated pairs of one kind of image, and prints the results."""
    errors, covered, unrelated, seconds = [], [], [], []
    for index in range(pairs):
        fixed, source = images[index % len(images)]
        section = draw_section(source, rng)
        started = time.process_time()
        alignment = align(fixed, section.pixels, section.scale)
        seconds.append(time.process_time() - started)
        if alignment.ok:
            errors.append(100 * section.error_px(alignment.matrix) / image_side_px(fixed))
            covered.append(np.mean(section.distances_px(alignment.matrix) <= alignment.error_px))
        other_image = images[(index + rng.integers(1, len(images))) % len(images)][0]
        if index % 2:
            moving, scale = section.pixels, section.scale
        else:
            moving, scale = fixed, rng.uniform(0.95, 1.05)
        unrelated.append(align(other_image, moving, scale * image_side_px(fixed) / image_side_px(other_image)))
    print(f"{kind}: {len(errors)} of {pairs} found, in {np.mean(seconds):.1f} s each")
    if errors:
        print(f"  error: median {np.median(errors):.2f}, worst {max(errors):.2f}")
        print(f"  tissue within error_px: median {np.median(covered):.0%}, least {min(covered):.0%}")
    highest = max(alignment.confidence for alignment in unrelated)
    refused = sum(not alignment.ok for alignment in unrelated)
    print(f"  unrelated: {refused} of {pairs} refused, confidence up to {highest:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", type=int, choices=(0, 1), default=1, help="which half of the images to use")
    parser.add_argument("--pairs", type=int, default=10, help="true pairs of each kind, and as many unrelated ones")
    parser.add_argument("--shapes-only", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if "RAYPATH_TEST_DATA" not in os.environ:
        parser.error("set RAYPATH_TEST_DATA to the folder of real test files")
    cv2.setNumThreads(1)
    rng = np.random.default_rng([arguments.half, arguments.seed])
    align = by_shapes if arguments.shapes_only else align_images
    for kind, images in real_images(Path(os.environ["RAYPATH_TEST_DATA"])).items():
        report(kind, images[arguments.half :: 2], arguments.pairs, align, rng)


if __name__ == "__main__":
    main()
