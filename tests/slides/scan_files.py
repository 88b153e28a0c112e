"""Writes small scans with the structure of real ones, and the independent reference for reading them."""

import io
import re
import struct

import cv2
import numpy as np
import tifffile
from PIL import Image
from pylibCZIrw import czi

SHORT, LONG, RATIONAL, SIGNED, FLOAT, TEXT = (3, "H"), (4, "I"), (5, "I"), (9, "i"), (11, "f"), (2, "B")


def noise(*shape, dtype=np.uint16, top=4096, seed=0):
    return np.random.default_rng(seed).integers(1, top, shape).astype(dtype)


def expected(pixels, box, shrink=1, background=0):
    """The mean of each square of a box that may overhang."""
    pixels = np.atleast_3d(pixels)
    x, y, width, height = box
    rows, columns = np.arange(y, y + height), np.arange(x, x + width)
    cut = pixels[rows.clip(0, len(pixels) - 1)][:, columns.clip(0, pixels.shape[1] - 1)].astype(np.float32)
    cut[(rows < 0) | (rows >= len(pixels))] = cut[:, (columns < 0) | (columns >= pixels.shape[1])] = background
    return cut.reshape(height // shrink, shrink, width // shrink, shrink, -1).mean(axis=(1, 3), dtype=float)


def shrunk(pixels, factor):
    height, width = (side // factor for side in pixels.shape[:2])
    return cv2.resize(pixels[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)


def spot(width, height, centre, sigma):
    x, y = (
        np.exp(-0.5 * ((np.arange(side) - at) / sigma) ** 2) for side, at in zip((width, height), centre, strict=True)
    )
    return np.outer(y, x)


def centroid(picture, shrink):
    """In level-0 pixels."""
    weights = picture.astype(float).sum(axis=2)
    return [
        (np.average(np.arange(len(sums)), weights=sums) + 0.5) * shrink - 0.5
        for sums in (weights.sum(0), weights.sum(1))
    ]


def write_ome(path, planes, factors=(), metadata=None, **options):
    """`planes` is (z, y, x, channels). Three uint8 channels are stored as colour."""
    is_colour = planes.shape[3] == 3 and planes.dtype == np.uint8
    options = {"tile": (64, 64), "photometric": "rgb" if is_colour else "minisblack"} | options
    metadata = {"axes": "ZYXS" if is_colour else "ZCYX"} | (metadata or {})
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for factor in (1, *factors):
            level = np.stack([np.atleast_3d(shrunk(plane, factor)) for plane in planes])
            role = {"subifds": len(factors), "metadata": metadata} if factor == 1 else {"subfiletype": 1}
            tiff.write(level if is_colour else level.transpose(0, 3, 1, 2), **role, **options)
    return path


def write_czi(path, tiles, compression=None, **metadata):
    """Each tile is (pixels, stage position, plane coordinates, scene)."""
    with czi.create_czi(str(path), compression_options=compression) as file:
        for pixels, position, plane, scene in tiles:
            file.write(pixels, position, plane, scene=scene)
        file.write_metadata(**metadata)
    return path


def stretch_czi_tile(path, position, stored_px, factor):
    """Makes a tile part of the pyramid, which pylibCZIrw's writer cannot: it then covers more than it stores."""
    data = path.read_bytes()
    for axis, start, side in zip((b"X", b"Y"), position, stored_px, strict=True):
        old, new = (struct.pack("<4siifi", axis, start, size, 0, side) for size in (side, side * factor))
        assert data.count(old) == 2  # in the tile's header and in the directory
        data = data.replace(old, new)
    path.write_bytes(data)


def jpeg_with_restarts(pixels, segment_px, subsampling=0):
    """The stream and where each of its segments starts."""
    buffer, block_px = io.BytesIO(), 16 if subsampling else 8
    options = {"quality": 90, "subsampling": subsampling, "restart_marker_blocks": segment_px // block_px}
    Image.fromarray(pixels).save(buffer, "JPEG", **options)
    stream = buffer.getvalue()
    first = stream.index(b"\xff\xda") + 14
    return stream, [first] + [marker.end() for marker in re.compile(rb"\xff[\xd0-\xd7]").finditer(stream, first)]


class NdpiWriter:
    """Directories hold 32-bit values, then a 64-bit link to the next, then the upper halves of the values."""

    def __init__(self, file):
        self.file, self.link = file, 4
        file.write(b"II*\0" + bytes(8))

    def add(self, stream, starts, size_px, magnification, depth_nm=0, channel=None):
        offset = self.file.tell()
        self.file.write(stream)
        self.describe(offset, len(stream), starts, size_px, magnification, depth_nm, channel)

    def describe(self, offset, length, starts, size_px, magnification, depth_nm=0, channel=None):
        per_cm = [int(abs(magnification) * 1000), 1]
        tags = {
            256: (LONG, size_px[:1]),
            257: (LONG, size_px[1:]),
            258: (SHORT, [8] * 3),
            259: (SHORT, [7]),
            262: (SHORT, [6]),
            271: (TEXT, b"Hamamatsu\0"),
            272: (TEXT, b"C13220\0"),
            273: (LONG, [offset]),
            277: (SHORT, [3]),
            278: (LONG, size_px[1:]),
            279: (LONG, [length]),
            282: (RATIONAL, per_cm),
            283: (RATIONAL, per_cm),
            296: (SHORT, [3]),
            305: (TEXT, b"NDP.scan\0"),
            530: (SHORT, [1, 1]),
            65420: (LONG, [1]),
            65421: (FLOAT, [magnification]),
            65424: (SIGNED, [depth_nm]),
            **({65426: (LONG, np.asarray(starts) % 2**32)} if len(starts) > 1 else {}),
            **({65434: (TEXT, channel[0].encode() + b"\0"), 65451: (FLOAT, [channel[1]])} if channel else {}),
        }
        entries, upper_halves = [], []
        for code, ((kind, letter), values) in tags.items():
            if code in (273, 279):
                value = values[0]
            elif len(data := np.array(list(values), f"<{letter}").tobytes()) <= 4:
                value = int.from_bytes(data, "little")
            else:
                value = self.file.tell()
                self.file.write(data)
            entries.append(struct.pack("<HHII", code, kind, len(values) // (2 if kind == 5 else 1), value % 2**32))
            upper_halves.append(struct.pack("<I", value >> 32))
        start = self.file.tell()
        self.file.write(struct.pack("<H", len(tags)) + b"".join(entries) + bytes(8) + b"".join(upper_halves))
        self.file.seek(self.link)
        self.file.write(struct.pack("<Q", start))
        self.file.seek(0, io.SEEK_END)
        self.link = start + 2 + 12 * len(tags)


def write_ndpi(path, planes_by_nm, channel=None, subsampling=0, gap_bytes=0):
    """A 40× scan at 0.25 µm/px. As from a scanner, the last level has no restart markers and a photograph follows."""
    with path.open("wb") as file:
        ndpi = NdpiWriter(file)
        file.seek(gap_bytes, io.SEEK_CUR)
        for factor, segment_px in [(1, 128), (4, 32), (16, 0)]:
            for depth_nm, plane in planes_by_nm.items():
                level = shrunk(plane, factor)
                ndpi.add(
                    *jpeg_with_restarts(level, segment_px, subsampling),
                    level.shape[1::-1],
                    40 / factor,
                    depth_nm,
                    channel,
                )
        ndpi.add(*jpeg_with_restarts(np.zeros((40, 120, 3), np.uint8), 0), (120, 40), -1)
    return path
