"""Drawings with planted truths, and the independent reference for pixels."""

from dataclasses import replace

import cv2
import numpy as np
import tifffile
from openslide import OpenSlide

from raypath.slides.opening import Slide, open_slide
from raypath.slides.options import Tiling
from raypath.slides.planning import plan_tiles
from raypath.slides.readers.openslide_reader import OpenSlideReader
from raypath.slides.tiles import read_tiles

GLASS = (242, 241, 243)
PINK = (220, 140, 185)
UNFILTERED = Tiling().unfiltered()
READERS = ["tiff", "openslide"]


def glass(width, height, colour=GLASS):
    return np.full((height, width, 3), colour, np.uint8)


def texture(width, height, colour=PINK, seed=0):
    grain = np.random.default_rng(seed).normal(0, 22, (height // 3 + 1, width // 3 + 1)).astype(np.float32)
    grain = cv2.resize(grain, (width, height), interpolation=cv2.INTER_CUBIC)
    return np.clip(grain[..., None] + np.float32(colour), 0, 255).astype(np.uint8)


def open_with(reader, path, mpp):
    """Lets a generated TIFF stand in for the vendor formats that only OpenSlide reads."""
    if reader == "openslide":
        return Slide(OpenSlideReader(str(path)), (mpp, mpp), "cohort")
    return open_slide(str(path), mpp=mpp)


def read_stacked(slide, tiling, cells):
    tiles = read_tiles(slide, tiling, cells)
    return replace(tiles, pixels=np.array(tiles.pixels, np.uint8).reshape(-1, tiling.tile, tiling.tile, 3))


def all_tiles(slide, tiling=UNFILTERED):
    return read_stacked(slide, tiling, slide.grid(tiling).cells())


def plan_of(path, mask_path=None, **settings):
    with open_slide(str(path)) as slide:
        plan = plan_tiles(slide, Tiling(**settings), mask_path=mask_path and str(mask_path))
    assert len(plan.cells) + sum(plan.removed.values()) == plan.grid_tiles
    return plan


def cell_set(plan):
    return set(map(tuple, plan.cells.tolist()))


def psnr(ours, theirs):
    return 10 * np.log10(255**2 / max(1e-9, np.mean((ours.astype(np.float32) - theirs) ** 2)))


def area_averaged(path, boxes, side=256):
    with OpenSlide(path) as slide:
        regions = [np.asarray(slide.read_region(box[:2], 0, box[2:]).convert("RGB")) for box in boxes.tolist()]
    return np.stack([cv2.resize(region, (side, side), interpolation=cv2.INTER_AREA) for region in regions])


def write_streams(path, streams, shape, tile=256, **options):
    """A one-level TIFF from tiles that are already encoded; None leaves a tile out."""
    options = {"compression": "jpeg", "photometric": "rgb", "metadata": None} | options
    tifffile.imwrite(path, iter(streams), shape=(*shape, 3), dtype=np.uint8, tile=(tile, tile), **options)


def write_bounded(path, pixels, corner_px, size_px):
    """A Leica slide of `size_px` at 0.5 µm/px, of which only these pixels, at `corner_px`, were scanned."""

    def image(name, shape, view_px, offset_px, ifd):
        return (
            f'<image name="{name}"><pixels><dimension sizeX="{shape[1]}" sizeY="{shape[0]}" r="0" ifd="{ifd}"/>'
            f'</pixels><view sizeX="{500 * view_px[0]}" sizeY="{500 * view_px[1]}" offsetX="{500 * offset_px[0]}" '
            f'offsetY="{500 * offset_px[1]}"/>'
            "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
            "<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image>"
        )

    leica = (
        '<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{500 * size_px[0]}" sizeY="{500 * size_px[1]}">'
        f"{image('macro', (256, 256), size_px, (0, 0), 0)}"
        f"{image('main', pixels.shape, pixels.shape[1::-1], corner_px, 1)}</collection></scn>"
    )
    options = {"tile": (256, 256), "compression": "jpeg", "metadata": None}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(glass(256, 256), description=leica, **options)
        tiff.write(pixels, resolution=(20_000, 20_000), resolutionunit="centimeter", **options)


def zero_stored_tile(path, index, level=0, part=(0, 1)):
    with tifffile.TiffFile(path) as tiff:
        offset, count = tiff.pages[level].dataoffsets[index], tiff.pages[level].databytecounts[index]
    with path.open("r+b") as file:
        file.seek(offset + int(count * part[0]))
        file.write(bytes(int(count * (part[1] - part[0]))))


def empty_stored_tiles(path, indices, level=0):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tag = tiff.pages[level].tags["TileByteCounts"]
        tag.overwrite([0 if index in indices else count for index, count in enumerate(tag.value)])
