"""Smears with planted nuclei, for the tests of nucleus detection."""

from itertools import product

import cv2
import numpy as np
import tifffile

from raypath.cytology.nuclei.regions import find_nuclei, read_field, working_mpp

GLASS = (236, 234, 238)
CYTOPLASM = (165, 195, 215)
NUCLEUS = (85, 65, 140)


def smear(side_um, mpp, seed=0, nucleus_um=(7, 11), spacing_um=45):
    """A picture of touching cells, and their nuclei."""
    rng = np.random.default_rng(seed)
    side_px = round(side_um / mpp)
    steps = np.arange(spacing_um / 2, side_um - spacing_um / 3, spacing_um)
    places_um = np.array(list(product(steps, steps)))
    nuclei = np.rint((places_um + rng.uniform(-7, 7, places_um.shape)) / mpp).astype(int)
    pixels = np.full((side_px, side_px, 3), GLASS, np.uint8)
    for centre in nuclei.tolist():
        cv2.circle(pixels, centre, round(rng.uniform(35, 60) / 2 / mpp), CYTOPLASM, cv2.FILLED)
    for centre in nuclei.tolist():
        axes = np.rint(rng.uniform(*nucleus_um, 2) / 2 / mpp).astype(int).tolist()
        cv2.ellipse(pixels, centre, axes, rng.uniform(0, 180), 0, 360, NUCLEUS, cv2.FILLED)
    return pixels, nuclei.astype(float)


def write(path, planes, mpp):
    """An OME-TIFF of grey (height, width) or RGB planes."""
    stack = np.array(planes)
    metadata = {"axes": "ZYXS"[: stack.ndim], "PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
    photometric = "rgb" if stack.ndim == 4 else "minisblack"
    tifffile.imwrite(path, stack, ome=True, tile=(128, 128), photometric=photometric, metadata=metadata)
    return path


def detect(scan, detector, columns=(), rows=(), seen_mpp=None):
    """Rows (x, y, score) in order, from the regions that cuts at these columns and rows make."""
    xs, ys = ([0, *sorted(cuts), side] for cuts, side in zip((columns, rows), scan.size_px, strict=True))
    boxes = [(xs[i], ys[j], xs[i + 1] - xs[i], ys[j + 1] - ys[j]) for i, j in np.ndindex(len(xs) - 1, len(ys) - 1)]
    fields = [read_field(scan, box, seen_mpp or working_mpp(None)) for box in boxes]
    detections = np.vstack([np.column_stack(find_nuclei(field, detector)) for field in fields])
    return detections[np.lexsort(detections.T[::-1])]
