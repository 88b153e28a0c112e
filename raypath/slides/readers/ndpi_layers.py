"""Hamamatsu's NDPI: a TIFF with 64-bit offsets, in which each level of each focal plane is one giant JPEG.

Restart markers cut the JPEG into segments that are one row of blocks high, and a tag lists where they start. A
z-stack lists millions. tifffile would load them all on opening, so the tags are read here, and only when needed.
"""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

import numpy as np

from raypath.errors import SourceError
from raypath.slides.coordinates import Size
from raypath.slides.readers.base import TRUNCATED
from raypath.slides.readers.decoding import decode_jpeg
from raypath.slides.readers.stored_tiles import MAX_STORED_TILE_PX

_WIDTH, _HEIGHT, _COMPRESSION, _OFFSET, _BYTES, _RESOLUTIONS, _UNIT = 256, 257, 259, 273, 279, (282, 283), 296
_MAGNIFICATION, _DEPTH_NM, _SEGMENT_STARTS, _FILTER, _WAVELENGTH_NM = 65421, 65424, 65426, 65434, 65451
_JPEG, _CENTIMETRE = 7, 3
_TAG_TYPES = {3: "<u2", 4: "<u4", 5: "<2u4", 9: "<i4", 11: "<f4", 12: "<f8"}
_FRAME_HEADER = re.compile(rb"\xff\xc0\x00[\x0b\x11]\x08(....)..(.)", re.DOTALL)  # the size, and luma sampling
_RESTART_INTERVAL = re.compile(rb"\xff\xdd\x00\x04(..)", re.DOTALL)
_END = b"\xff\xd9"
_TILE_HEIGHT_PX = 64
_MAX_SEGMENT_BYTES = 2**24


def read_layers(file: BinaryIO) -> Iterator["Layer"]:
    """Every level of every plane, without the photographs of the slide."""
    return (Layer(file, tags) for tags in read_directories(file))


def read_directories(file: BinaryIO) -> Iterator["Tags"]:
    """The tags of each layer. Reads no pixels."""
    signature, offset = struct.unpack("<4sQ", _fetch(file, 0, 12))
    if signature != b"II*\0":
        raise ValueError("not an NDPI file")
    seen = set()
    while offset and offset not in seen:
        seen.add(offset)
        count = int.from_bytes(_fetch(file, offset, 2), "little")
        # The upper halves of the values follow the offset of the next directory.
        table = _fetch(file, offset + 2, 16 * count + 8)
        entries = zip(
            struct.iter_unpack("<HHII", table[: 12 * count]),
            struct.iter_unpack("<I", table[12 * count + 8 :]),
            strict=True,
        )
        tags = Tags(file, {code: (kind, size, low | high << 32) for (code, kind, size, low), (high,) in entries})
        if tags.number(_MAGNIFICATION) > 0:
            yield tags
        offset = int.from_bytes(table[12 * count : 12 * count + 8], "little")


@dataclass(frozen=True)
class Tags:
    """One directory. A missing tag reads as empty, or 0."""

    file: BinaryIO
    entries: dict[int, tuple[int, int, int]]  # the type, the count, and the value or its offset

    def values(self, code: int) -> np.ndarray:
        kind, count, value = self.entries.get(code, (0, 0, 0))
        dtype = np.dtype(_TAG_TYPES.get(kind, "u1"))
        size = count * dtype.itemsize
        return np.frombuffer(_fetch(self.file, value, size) if size > 4 else value.to_bytes(8, "little")[:size], dtype)

    def number(self, code: int) -> float:
        values = self.values(code).tolist() or [0]
        return values[0][0] / values[0][1] if isinstance(values[0], list) else values[0]

    @property
    def depth_um(self) -> float:
        return self.number(_DEPTH_NM) / 1000

    @property
    def fluorescence_filter(self) -> str:
        """Its name, or "" in brightfield."""
        name = self.values(_FILTER).tobytes().rstrip(b"\0").decode(errors="replace").strip()
        return name if self.number(_WAVELENGTH_NM) else ""


class Layer:
    """One level of one focal plane, as a grid of tiles that are one segment wide."""

    def __init__(self, file: BinaryIO, tags: Tags) -> None:
        if tags.number(_COMPRESSION) != _JPEG:
            raise SourceError("it is an NDPI file that is not compressed as JPEG. Convert it to an OME-TIFF.")
        self._file, self._tags = file, tags
        self._offset, self._bytes = tags.entries[_OFFSET][2], tags.entries[_BYTES][2]
        _fetch(file, self._offset + self._bytes - 1, 1)
        self.size_px = int(tags.number(_WIDTH)), int(tags.number(_HEIGHT))
        self.depth_um = tags.depth_um
        self.wavelength_nm = tags.number(_WAVELENGTH_NM)
        self.fluorescence_filter = tags.fluorescence_filter
        x_per_cm, y_per_cm = (tags.number(code) for code in _RESOLUTIONS)
        has_scale = tags.number(_UNIT) == _CENTIMETRE and x_per_cm and y_per_cm
        self.mpp_xy = (10_000 / x_per_cm, 10_000 / y_per_cm) if has_scale else None
        self._segment_px = self._find_segments()
        self.tile_px = (self._segment_px[0], _TILE_HEIGHT_PX) if self._segment_px else self.size_px
        self.is_readable = self.tile_px[0] * self.tile_px[1] <= MAX_STORED_TILE_PX**2

    def _find_segments(self) -> Size | None:
        """The size of a segment, if the segments are listed and form a grid. Small levels may have none."""
        _, count, offset = self._tags.entries.get(_SEGMENT_STARTS, (0, 0, 0))
        if count < 2:
            return None
        self._header = _fetch(self._file, self._offset, int.from_bytes(_fetch(self._file, offset, 4), "little"))
        frame, interval = _FRAME_HEADER.search(self._header), _RESTART_INTERVAL.search(self._header)
        if not (frame and interval):
            raise ValueError("a JPEG header is damaged")
        self._size_field = frame.span(1)
        block_width_px, height_px = (8 * factor for factor in divmod(frame[2][0], 16))
        width_px = block_width_px * int.from_bytes(interval[1])
        self._columns, self._rows = -(-self.size_px[0] // width_px), -(-self.size_px[1] // height_px)
        is_grid = self._columns * width_px - self.size_px[0] < block_width_px and count == self._columns * self._rows
        return (width_px, height_px) if is_grid else None

    @cached_property
    def _starts(self) -> np.ndarray:
        """The file offset of each segment, and of the end.

        Past 4 GB the listed starts wrap around, but the steps between them are still right.
        """
        steps = np.diff(self._tags.values(_SEGMENT_STARTS), prepend=np.uint32(0))
        return self._offset + np.append(np.cumsum(steps, dtype=np.int64), self._bytes)

    def tile(self, column: int, row: int, reduction: int) -> np.ndarray:
        """Decodes a tile that starts inside the level to RGB. Damaged data raises ValueError."""
        stream = (
            self._stream(column, row, *self._segment_px)
            if self._segment_px
            else _fetch(self._file, self._offset, self._bytes)
        )
        pixels = decode_jpeg(stream, reduction, tables=None, is_rgb=False)
        missing_rows = self.tile_px[1] // reduction - len(pixels)
        if pixels.shape[1] != self.tile_px[0] // reduction:
            raise ValueError("a JPEG has the wrong size")
        return np.pad(pixels, [(0, missing_rows), (0, 0), (0, 0)]) if missing_rows else pixels

    def _stream(self, column: int, row: int, width_px: int, height_px: int) -> bytes:
        """Builds a complete JPEG for a tile, from segments that lie one above the other."""
        per_tile = _TILE_HEIGHT_PX // height_px
        rows = range(row * per_tile, min((row + 1) * per_tile, self._rows))
        start, stop = self._size_field
        parts = [self._header[:start], struct.pack(">HH", len(rows) * height_px, width_px), self._header[stop:]]
        for position, index in enumerate(segment_row * self._columns + column for segment_row in rows):
            first, end = self._starts[index : index + 2].tolist()
            segment = os.pread(self._file.fileno(), min(max(end - first, 0), _MAX_SEGMENT_BYTES), first)
            is_last = index == self._columns * self._rows - 1
            data, marker, rest = segment.rpartition(_END if is_last else _restart_marker(index))
            if not marker or (rest and not is_last):
                raise ValueError("a segment does not end in its marker")
            parts += [data, _END if position == len(rows) - 1 else _restart_marker(position)]
        return b"".join(parts)


def _restart_marker(index: int) -> bytes:
    return bytes([0xFF, 0xD0 + index % 8])


def _fetch(file: BinaryIO, offset: int, size: int) -> bytes:
    if offset + size > os.fstat(file.fileno()).st_size:
        raise SourceError(TRUNCATED)
    return os.pread(file.fileno(), size, offset)
