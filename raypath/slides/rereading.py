"""Reads the pixels of a stored bag's tiles from its slide again."""

import numpy as np

from raypath.errors import SourceError
from raypath.slides.opening import Slide, open_slide
from raypath.slides.options import Tiling
from raypath.slides.tiles import read_tiles
from raypath.storage.bags import Manifest


def reopen(manifest: Manifest, scene: int) -> Slide:
    """Opens a scene of a bag's slide as it was opened to make the bag."""
    details = manifest.scenes[scene]
    slide = open_slide(manifest.source, mpp=details["mpp"] if details["mpp_source"] == "cohort" else None, scene=scene)
    if list(slide.size_px) != list(details["size_px"]):
        slide.close()
        raise SourceError("it has another size than when it was prepared. Prepare it again.")
    return slide


def reread(slide: Slide, tiling: Tiling, boxes: np.ndarray) -> list[np.ndarray]:
    """Reads the tiles that have these level-0 boxes, except damaged tiles. No filter is applied again."""
    return read_tiles(slide, tiling.unfiltered(), slide.grid(tiling).cells_at(boxes)).pixels
