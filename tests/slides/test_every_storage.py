"""One image, written in every way that tifffile and pyvips can, gives the same tiles or a refusal with its cause."""

import re
from contextlib import suppress
from itertools import product

import cv2
import numpy as np
import pytest
import tifffile

from raypath.errors import SourceError
from raypath.slides.opening import open_slide
from raypath.slides.options import Tiling
from raypath.slides.readers.vips import libvips
from raypath.slides.scans import open_scan
from tests.slides.scan_files import shrunk
from tests.slides.support import all_tiles

TILE_PX = 32
CAUSE = re.compile("colour space|not 8-bit colour")

LAYOUTS = {"tiles": {"tile": (48, 32)}, "strips": {"rowsperstrip": 16}, "one strip": {"rowsperstrip": 4096}}
PYRAMIDS = ("none", "pages", "subifds")
HEADERS = ("plain", "tifffile", "ome")
LOSSLESS = {name: {"compression": name} for name in ("none", "zlib", "zstd", "packbits", "lzma", "png", "lerc")} | {
    "lzw": {"compression": "lzw", "predictor": True}
}
LOSSY = {
    "jpeg 4:2:0": {"compression": "jpeg"},
    "jpeg 4:2:2": {"compression": "jpeg", "subsampling": (2, 1)},
    "jpeg rgb": {"compression": "jpeg", "subsampling": (1, 1), "compressionargs": {"outcolorspace": "rgb"}},
    "jpeg 2000": {"compression": "jpeg2000"},
    **{f"jpeg 2000 as {code}": {"compression": code} for code in (33003, 33004, 33005)},
    "jpeg 2000 as 33003, untransformed": {"compression": 33003, "compressionargs": {"mct": False}},
    **{name: {"compression": name} for name in ("webp", "jpegxl", "jpegxr")},
}


def smooth_image(seed):
    """Few enough colours for a palette, smooth enough for subsampling, and unlike itself with its channels swapped."""
    rng = np.random.default_rng(seed)
    shade = cv2.resize(rng.uniform(0, 255, (5, 7)), (134, 70), interpolation=cv2.INTER_LINEAR).astype(np.uint8)
    palette = np.rint(np.linspace((250, 235, 245), (130, 40, 170), 256)).astype(np.uint8)
    return palette[shade], shade, palette


RGB, SHADE, PALETTE = smooth_image(seed=0)
OPAQUE, CLEAR = np.full_like(SHADE, 255), np.zeros_like(SHADE)
COLOURS = {
    "rgb": (RGB, {"photometric": "rgb"}),
    "rgb, 16 bits": (RGB * np.uint16(257), {"photometric": "rgb"}),
    "rgb, 12 bits in 16": (RGB * np.uint16(16), {"photometric": "rgb"}),
    "rgb, float": (RGB / np.float32(255), {"photometric": "rgb"}),
    "alpha": (np.dstack([RGB, OPAQUE]), {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
    "premultiplied": (np.dstack([RGB, OPAQUE]), {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
    "padding": (np.dstack([RGB, CLEAR]), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
    "ycbcr": (cv2.cvtColor(RGB, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]], {"photometric": "ycbcr", "subsampling": (1, 1)}),
    "cmyk": (np.dstack([255 - RGB, CLEAR]), {"photometric": "separated"}),
    "palette": (SHADE, {"photometric": "palette", "colormap": PALETTE.T * np.uint16(257)}),
    "grey": (SHADE, {"photometric": "minisblack"}),
    "inverted grey": (255 - SHADE, {"photometric": "miniswhite"}),
}
ORDINARY_COLOURS = ("rgb", "rgb, 16 bits", "alpha", "premultiplied")
QUICK_COLOURS = ("rgb", "ycbcr", "palette", "grey")


def write_with_tifffile(path, pixels, options, pyramid, header):
    is_planar = options.get("planarconfig") == "separate"
    with tifffile.TiffWriter(path, ome=header == "ome") as tiff:
        for factor in (1,) if pyramid == "none" else (1, 2):
            level = pixels[::factor, ::factor] if "colormap" in options else shrunk(pixels, factor)
            role = {"subfiletype": 1} if factor > 1 else {"subifds": int(pyramid == "subifds") or None}
            scale = {"resolution": (20_000 / factor,) * 2, "resolutionunit": "centimeter"}
            metadata = None if header == "plain" else {}
            tiff.write(np.moveaxis(level, -1, 0) if is_planar else level, metadata=metadata, **role, **scale, **options)


def outcome(path, case, tolerance, truth=RGB, mpp=None):
    """None if the tiles are right, else the refusal. Wrong pixels fail the test."""
    try:
        with open_slide(str(path), mpp=mpp) as slide:
            assert (slide.size_px, slide.mpp, slide.scene_count) == ((134, 70), pytest.approx(0.5), 1)
            tiles = {n: all_tiles(slide, Tiling(mpp=0.5 * n, tile=TILE_PX).unfiltered()) for n in (1, 2)}
    except SourceError as error:
        with suppress(SourceError), open_scan(path) as scan:
            assert not scan.is_brightfield or scan.dtype != np.uint8
        assert CAUSE.search(str(error)), case  # noqa: PT017
        return str(error)
    with open_scan(path, mpp) as scan:
        assert (scan.size_px, scan.mpp, scan.is_brightfield) == (slide.size_px, slide.mpp, True)
        assert scan.backend.levels == slide.backend.levels
        as_scan = scan.overview(0, 1) * (255 / (2**scan.bit_depth - 1))
    assert [len(each.boxes) for each in tiles.values()] == [8, 2]
    for factor, each in tiles.items():
        for tile, (x, y, width, height) in zip(each.pixels, each.boxes, strict=True):
            error = np.abs(tile.astype(float) - shrunk(truth[y : y + height, x : x + width], factor)).mean()
            assert error <= tolerance + (factor - 1), case
            assert factor > 1 or np.abs(tile - as_scan[y : y + height, x : x + width]).max() <= 0.5, case
    return None


@pytest.mark.parametrize(
    "colour", [name if name in QUICK_COLOURS else pytest.param(name, marks=pytest.mark.slow) for name in COLOURS]
)
def test_whatever_tifffile_writes_gives_the_same_tiles_or_a_cause(tmp_path, colour):
    pixels, colour_options = COLOURS[colour]
    codecs = LOSSLESS if colour == "palette" else LOSSLESS | LOSSY
    planar_configs = ("contig", "separate") if pixels.ndim == 3 else (None,)
    rng, written = np.random.default_rng(0), 0
    for layout, planar, codec, pyramid in product(LAYOUTS, planar_configs, codecs, PYRAMIDS):
        header, path = rng.choice(HEADERS), tmp_path / "a.tif"
        case = f"{layout}, {planar}, {codec}, pyramid: {pyramid}, header: {header}"
        options = LAYOUTS[layout] | {"planarconfig": planar} | colour_options | codecs[codec]
        if codec == "jpeg rgb" and (colour != "rgb" or planar != "contig"):
            continue  # It would store something other than the image.
        if codec.startswith("jpeg 4") and colour == "rgb, 16 bits":
            continue  # So would JPEG, which has 12 bits at most.
        try:
            write_with_tifffile(path, pixels, options, pyramid, header)
        except (ValueError, RuntimeError, NotImplementedError, tifffile.OmeXmlError):
            continue
        written += 1
        refusal = outcome(path, case, tolerance=0.7 if codec in LOSSLESS else 3)
        is_ordinary = colour in ORDINARY_COLOURS and "untransformed" not in codec
        assert not (refusal and is_ordinary), case
    assert written >= 60


VIPS_COLOURS = {
    "rgb": lambda image: image,
    "rgb, 16 bits": lambda image: image.colourspace("rgb16"),
    "alpha": lambda image: image.addalpha(),
    "lab": lambda image: image.colourspace("labs"),
    "cmyk": lambda image: image.icc_transform("cmyk", input_profile="srgb"),
    "grey": lambda image: image.colourspace("b-w"),
}
VIPS_CODECS = [
    *({"compression": name} for name in ("none", "deflate", "lzw", "packbits", "zstd", "jp2k", "webp", "jpeg")),
    {"compression": "webp", "lossless": True},
    {"compression": "jpeg", "Q": 95},
    {"compression": "jpeg", "Q": 85, "rgbjpeg": True},
]
VIPS_TILES = {"tile": True, "tile_width": 32, "tile_height": 32}
VIPS_LAYOUTS = [{}, VIPS_TILES, VIPS_TILES | {"pyramid": True}, VIPS_TILES | {"pyramid": True, "subifd": True}]
VIPS_PICTURES = [
    ("png", {}),
    ("png", {"interlace": True}),
    ("jpg", {"Q": 85}),
    ("jpg", {"Q": 95, "interlace": True}),
    ("webp", {"lossless": True}),
]


@pytest.mark.parametrize("colour", VIPS_COLOURS)
def test_whatever_pyvips_writes_gives_the_same_tiles_or_a_cause(tmp_path, colour):
    image = VIPS_COLOURS[colour](libvips().Image.new_from_array(RGB, interpretation="srgb")).copy(xres=2000, yres=2000)
    truth = RGB
    if colour == "cmyk":  # Inks cannot make every colour of the image.
        truth = image.icc_transform("srgb", embedded=True).numpy()
    elif colour == "grey":  # WebP stores it as colour.
        truth = np.dstack([image.numpy()] * 3)
    tiffs = [("tif", codec | layout) for codec, layout in product(VIPS_CODECS, VIPS_LAYOUTS)]
    written = 0
    for suffix, options in [*tiffs, *VIPS_PICTURES]:
        try:
            image.write_to_file(path := tmp_path / f"a.{suffix}", **options)
        except libvips().Error:
            continue
        written += 1
        case = f"{suffix}, {options}"
        refusal = outcome(path, case, tolerance=4, truth=truth, mpp=0.5 if suffix == "webp" else None)
        assert not (refusal and colour in ORDINARY_COLOURS), case
    assert written >= 20
