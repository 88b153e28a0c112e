"""The fast path: tiled TIFF and SVS, read one stored tile at a time without OpenSlide."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffFile, TiffPage

from raypath.errors import SourceError
from raypath.slides.coordinates import Box, Grid, Level, overlapping_cells, window
from raypath.slides.decoding import MAX_REDUCTION, decode_jpeg, decode_jpeg2000, jpeg2000_max_reduction
from raypath.slides.reader import Patch
from raypath.slides.tiff_header import pyramid_pages, stated_mpp

_JPEG_2000 = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000)
_MAX_STORED_TILE_PX = 8192
_WHITE = 255


def has_plain_tiles(page: TiffPage) -> bool:
    """Whether `TiffReader` can decode the page."""
    return (
        page.is_tiled
        and page.planarconfig == PLANARCONFIG.CONTIG
        and page.compression in TIFF.DECOMPRESSORS
        and (page.photometric == PHOTOMETRIC.RGB or page.compression in (COMPRESSION.JPEG, *_JPEG_2000))
    )


class TiffReader:
    """Reads the pyramid of an open TIFF, which it then owns."""

    name = "tiff"

    def __init__(self, tiff: TiffFile) -> None:
        self._tiff = tiff
        self._pages = pyramid_pages(tiff)
        for page in self._pages:
            _require_whole(page, tiff.filehandle.size)
        sizes_px = [(page.imagewidth, page.imagelength) for page in self._pages]
        self.levels = [Level.of(size_px, sizes_px[0]) for size_px in sizes_px]
        self.bounds_px: Box = (0, 0, *sizes_px[0])
        self.mpp_xy = stated_mpp(tiff)

    def icc_profile(self) -> bytes | None:
        return self._pages[0].iccprofile

    def close(self) -> None:
        self._tiff.close()

    def read(self, grid: Grid, cells: np.ndarray, shrink: int, *, draft: bool = False) -> Iterator[Patch | None]:
        page = self._pages[grid.level_index]
        stored = Grid(grid.level_index, grid.level, (page.tilewidth, page.tilelength))
        reduction = math.gcd(shrink, *stored.cell_px, self._max_reduction(page, draft=draft))
        boxes = [grid.level_box(*cell) for cell in cells.tolist()]
        needs = [overlapping_cells(box, stored.cell_px) for box in boxes]
        # A stored tile is decoded for the first cell that needs it, and forgotten after the last.
        uses_left = Counter(key for keys in needs for key in keys)
        decoded: dict[tuple[int, int], Patch | None] = {}
        for box, keys in zip(boxes, needs, strict=True):
            pieces = {}
            for key in keys:
                if key not in decoded:
                    decoded[key] = self._stored_tile(stored, *key, reduction)
                uses_left[key] -= 1
                pieces[stored.level_box(*key)] = decoded[key] if uses_left[key] else decoded.pop(key)
            yield _assemble(box, pieces, reduction)

    def _max_reduction(self, page: TiffPage, *, draft: bool) -> int:
        if page.samplesperpixel != 3:
            return 1
        if page.compression in _JPEG_2000 and draft:
            return jpeg2000_max_reduction(self._fetch(page, int(np.argmax(page.databytecounts))))
        return MAX_REDUCTION if page.compression == COMPRESSION.JPEG else 1

    def _fetch(self, page: TiffPage, index: int) -> bytes:
        """The only place that reads pixel data from the file."""
        self._tiff.filehandle.seek(page.dataoffsets[index])
        return self._tiff.filehandle.read(page.databytecounts[index])

    def _stored_tile(self, stored: Grid, column: int, row: int, reduction: int) -> Patch | None:
        page = self._pages[stored.level_index]
        shape = (page.tilelength // reduction, page.tilewidth // reduction)
        rows, columns = page.chunked[:2]
        index = row * columns + column
        is_inside = column < columns and row < rows
        if not (is_inside and page.databytecounts[index]):
            # An empty tile is unscanned glass, unless level 0 has pixels there: then the pyramid has lost it.
            if is_inside and stored.level_index > 0 and self._was_scanned(stored.boxes(np.array([[column, row]]))[0]):
                return None
            return Patch(np.full((*shape, 3), _WHITE, np.uint8), np.ones(shape, bool))
        data = self._fetch(page, index)
        try:
            pixels = _decode(page, data, index, reduction)
        except (ValueError, RuntimeError):  # Each codec of imagecodecs has its own RuntimeError.
            return None
        if pixels.shape != (*shape, page.samplesperpixel):
            return None
        return Patch(pixels, np.zeros(shape, bool)) if page.samplesperpixel == 3 else _flatten(page, pixels)

    def _was_scanned(self, box: np.ndarray) -> bool:
        base = self._pages[0]
        rows, columns = base.chunked[:2]
        beneath = overlapping_cells(tuple(box.tolist()), (base.tilewidth, base.tilelength))
        return any(base.databytecounts[y * columns + x] for x, y in beneath if x < columns and y < rows)


def _require_whole(page: TiffPage, file_bytes: int) -> None:
    if max(page.tilewidth, page.tilelength) > _MAX_STORED_TILE_PX:
        raise SourceError(f"its stored tiles are over {_MAX_STORED_TILE_PX} px a side. Save it with smaller tiles.")
    is_listed = len(page.dataoffsets) == len(page.databytecounts) >= math.prod(page.chunked)
    if not is_listed or np.add(page.dataoffsets, page.databytecounts).max() > file_bytes:
        raise SourceError("it is truncated: some of its tiles are not in the file. Copy or download it again.")


def _decode(page: TiffPage, data: bytes, index: int, reduction: int) -> np.ndarray:
    if page.compression == COMPRESSION.JPEG and page.samplesperpixel == 3:
        return decode_jpeg(data, reduction, tables=page.jpegtables, is_rgb=page.photometric == PHOTOMETRIC.RGB)
    if page.compression in _JPEG_2000:
        return decode_jpeg2000(data, reduction, is_ycbcr=page.compression == COMPRESSION.APERIO_JP2000_YCBC)
    return np.asarray(page.decode(data, index, jpegtables=page.jpegtables)[0])[0]


def _flatten(page: TiffPage, pixels: np.ndarray) -> Patch:
    """Lays a tile with a fourth sample on white."""
    colour, alpha = pixels[..., :3].astype(np.uint16), pixels[..., 3:4]
    if EXTRASAMPLE.UNASSALPHA in page.extrasamples:
        colour = (colour * alpha + 127) // 255
    return Patch(np.minimum(colour + (_WHITE - alpha), _WHITE).astype(np.uint8), alpha[..., 0] < 128)


def _assemble(box: Box, pieces: dict[Box, Patch | None], reduction: int) -> Patch | None:
    shape = (box[3] // reduction, box[2] // reduction)
    patch = Patch(np.empty((*shape, 3), np.uint8), np.empty(shape, bool))
    for piece_box, piece in pieces.items():
        if piece is None:
            return None
        target, source = window(box, piece_box, reduction), window(piece_box, box, reduction)
        patch.pixels[target] = piece.pixels[source]
        patch.unscanned[target] = piece.unscanned[source]
    return patch
