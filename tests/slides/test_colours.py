"""Colour spaces that a file's tags misstate, and colour that is stored as channels or in 16 bits."""

import imagecodecs
import numpy as np
import pytest
import tifffile

from raypath.errors import SourceError
from raypath.slides.opening import open_slide
from raypath.slides.overview import read_overview
from raypath.slides.scans import open_scan
from tests.slides.support import all_tiles, psnr, texture, write_streams

TILE = texture(256, 256)
PLANES = np.moveaxis(TILE, -1, 0)


def assert_true_colours(path):
    with open_slide(str(path), mpp=0.5) as slide, open_scan(path) as scan:
        assert psnr(tile := all_tiles(slide).pixels[0], TILE) > 35
        assert read_overview(slide).pixels.mean(axis=(0, 1)) == pytest.approx(TILE.mean(axis=(0, 1)), abs=2)
        assert scan.channels == ("red", "green", "blue")
        assert np.array_equal(scan.overview(0, 1), tile)


def retag(path, photometric):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages.first.tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC[photometric])


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize(("codecformat", "mct"), [("j2k", True), ("jp2", True), ("jp2", False)])
def test_jpeg_2000_that_says_it_is_rgb_overrules_aperios_ycbcr_code(tmp_path, metadata, codecformat, mct):
    stream = imagecodecs.jpeg2k_encode(TILE, codecformat=codecformat, mct=mct)
    path = tmp_path / ("a.tif" if metadata is None else "a.ome.tif")
    write_streams(path, [stream], (256, 256), compression=33003, metadata=metadata)
    assert_true_colours(path)


@pytest.mark.parametrize("tag", ["RGB", "YCBCR"])
@pytest.mark.parametrize(
    ("options", "keeps_marker"),
    [
        ({"subsampling": "420"}, False),
        ({"subsampling": "422"}, False),
        ({"subsampling": "444"}, True),
        ({"subsampling": "444", "outcolorspace": "rgb"}, True),
        ({"subsampling": "444", "outcolorspace": "rgb"}, False),
    ],
)
def test_jpeg_stream_overrules_the_tag(tmp_path, tag, options, keeps_marker):
    stream = bytes(imagecodecs.jpeg8_encode(TILE, 95, **options))
    if not keeps_marker:  # JFIF's or Adobe's, which comes first
        stream = stream[:2] + stream[4 + int.from_bytes(stream[4:6]) :]
    write_streams(tmp_path / "a.tif", [stream], (256, 256))
    retag(tmp_path / "a.tif", tag)
    assert_true_colours(tmp_path / "a.tif")


def test_separate_jpeg_planes_tagged_ycbcr_are_rgb_only_from_bio_formats(tmp_path):
    for name in "a.ome.tif", "a.tif":
        options = {"photometric": "rgb", "planarconfig": "separate", "compression": "jpeg"}
        tifffile.imwrite(tmp_path / name, PLANES, tile=(128, 128), **options)
        retag(tmp_path / name, "YCBCR")
    assert_true_colours(tmp_path / "a.ome.tif")
    with pytest.raises(SourceError, match="colour space cannot be known"):
        open_slide(str(tmp_path / "a.tif"), mpp=0.5)


def write_channels(path, order, **channel):
    metadata = {"axes": "CYX", "Channel": channel}
    tifffile.imwrite(path, PLANES[order], tile=(128, 128), photometric="minisblack", metadata=metadata)
    return path


SHOWN_AS_GBR = [0x00FF00FF, 0x0000FFFF, 0xFF0000FF - 2**32]


@pytest.mark.parametrize(
    ("order", "channel"),
    [
        ([0, 1, 2], {"Name": ["Red", "Green", "Blue"]}),
        ([2, 1, 0], {"Name": ["B", "G", "R"]}),
        ([1, 2, 0], {"Color": SHOWN_AS_GBR, "IlluminationType": ["Transmitted"] * 3}),
    ],
)
def test_channels_that_are_called_colours_are_put_in_order(tmp_path, order, channel):
    assert_true_colours(write_channels(tmp_path / "a.ome.tif", order, **channel))


@pytest.mark.parametrize(
    "channel", [{}, {"Color": SHOWN_AS_GBR}, {"Name": ["Red", "Green", "Blue"], "ContrastMethod": ["Fluorescence"] * 3}]
)
def test_other_channels_are_no_slide(tmp_path, channel):
    with pytest.raises(SourceError, match=r"fluorescence.*kind: scans"):
        open_slide(str(write_channels(tmp_path / "a.ome.tif", [0, 1, 2], **channel)), mpp=0.5)


def test_imagej_colour_is_read_whether_or_not_it_counts_as_three_images(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", TILE, imagej=True)
    description = "ImageJ=\nhyperstack=true\nimages=3\nchannels=3\nslices=1\nframes=1"
    tifffile.imwrite(tmp_path / "b.tif", TILE, tile=(128, 128), description=description, metadata=None)
    assert_true_colours(tmp_path / "a.tif")
    assert_true_colours(tmp_path / "b.tif")


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_deep_colour_is_scaled_by_its_stated_bits(tmp_path, bits):
    pixels = np.rint(TILE * ((2**bits - 1) / 255)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.ome.tif", pixels, metadata={"SignificantBits": bits})
    with open_slide(str(tmp_path / "a.ome.tif"), mpp=0.5) as slide:
        assert np.array_equal(all_tiles(slide).pixels[0], TILE)
