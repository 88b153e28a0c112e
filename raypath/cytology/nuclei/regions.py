"""Finds the nuclei in one region of a scan. Regions that tile a scan give exactly what the whole scan would."""

from typing import Protocol

import numpy as np

from raypath.cytology.nuclei.blobs import BlobDetector
from raypath.cytology.nuclei.fields import Field, dark_spots, is_inside, read_field
from raypath.cytology.nuclei.peaks import is_highest_nearby
from raypath.cytology.nuclei.saved import content_key, read_card
from raypath.storage import files

__all__ = [
    "DETECTION_VERSION",
    "NUCLEUS_UM",
    "Detector",
    "Field",
    "detector_key",
    "find_nuclei",
    "load_detector",
    "read_field",
    "working_mpp",
]

DETECTION_VERSION = 1
NUCLEUS_UM = 9.0
_PUBLISHED_MPP = 4 * 0.23


class Detector(Protocol):
    """Finds nuclei on one plane, looking no further than `fields.REACH_PX` from each."""

    def __call__(self, plane: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns points (n, 2) on the plane, each at an allowed pixel, and their scores (n,)."""


def working_mpp(folder: str | None, nucleus_um: float = NUCLEUS_UM) -> float:
    """Returns a detector's pixel size. A trained detector keeps that of its training, whatever `nucleus_um` is."""
    return _PUBLISHED_MPP * (nucleus_um / NUCLEUS_UM) if folder is None else read_card(folder).mpp


def detector_key(folder: str | None) -> str:
    """Returns a cache key that changes when a detector would find other nuclei at the same working pixel size."""
    return files.key_of(DETECTION_VERSION, None if folder is None else content_key(folder))


def load_detector(folder: str | None, device: str = "cpu", nucleus_um: float = NUCLEUS_UM) -> Detector:
    """Loads the U-Net in a folder or, given None, the detector that needs no training, which runs on the CPU.

    `nucleus_um` acts only through `working_mpp`, which scales fields so that a nucleus always spans the same pixels.
    """
    if folder is None:
        return BlobDetector()
    from raypath.cytology.nuclei.unet import load_unet

    return load_unet(folder, device)


def find_nuclei(field: Field, detector: Detector) -> tuple[np.ndarray, np.ndarray]:
    """Returns the nuclei in the field's box, merged over its planes: level-0 points (n, 2) and scores (n,)."""
    if not field.planes:
        return np.empty((0, 2)), np.empty(0, np.float32)
    allowed = dark_spots(field.planes[0])
    by_plane = [detector(plane, allowed) for plane in field.planes]
    points, scores = (np.concatenate(parts) for parts in zip(*by_plane, strict=True))
    on_scan = field.to_scan(points)
    kept = is_highest_nearby(points, scores) & is_inside(on_scan, field.box)
    return on_scan[kept], scores[kept]
