"""PNG, JPEG and TIFF in strips as slides. Limits are lowered, so that small pictures take the large ones' path."""

# ruff: noqa: F811
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from raypath.errors import SourceError
from raypath.slides.opening import open_slide
from raypath.slides.readers import image_reader, raw_copies
from raypath.slides.readers.places import NeedsCopyError
from raypath.slides.readers.tiff import backends, segments
from raypath.slides.readers.vips import libvips
from raypath.slides.scans import open_scan
from tests.slides.on_s3 import cache, prefix, put, served  # noqa: F401
from tests.slides.support import UNFILTERED, all_tiles, psnr, read_stacked, texture

PIXELS = texture(803, 531)
TILES = PIXELS[:512, :768].reshape(2, 256, 3, 256, 3).swapaxes(1, 2).reshape(6, 256, 256, 3)
SCALE = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
WRITERS = {
    "a.png": lambda path: Image.fromarray(PIXELS).save(path, dpi=(50_800, 50_800)),
    "a.jpg": lambda path: Image.fromarray(PIXELS).save(path, dpi=(50_800, 50_800), quality=98),
    "lzw.tif": lambda path: tifffile.imwrite(path, PIXELS, compression="lzw", rowsperstrip=7, **SCALE),
    "one strip.tif": lambda path: tifffile.imwrite(path, PIXELS, compression="zlib", rowsperstrip=531, **SCALE),
    "16 bits.tif": lambda path: tifffile.imwrite(path, PIXELS * np.uint16(257), compression="lzw", **SCALE),
    "zstd.tif": lambda path: tifffile.imwrite(path, PIXELS, compression="zstd", rowsperstrip=7, **SCALE),
    "planes.tif": lambda path: tifffile.imwrite(
        path, np.moveaxis(PIXELS, -1, 0), photometric="rgb", compression="zlib", rowsperstrip=100, **SCALE
    ),
}


@pytest.fixture(autouse=True)
def low_limits(monkeypatch, cache):
    monkeypatch.setattr(image_reader, "MAX_PIXELS_IN_MEMORY", 10_000)
    monkeypatch.setattr(backends, "MAX_PIXELS_IN_MEMORY", 10_000)
    monkeypatch.setattr(segments, "MAX_STORED_TILE_PX", 512)


def written(folder, name):
    WRITERS[name](folder / name)
    return folder / name


@pytest.mark.parametrize("name", WRITERS)
def test_picture_is_decoded_once_however_many_blocks_open_it(tmp_path, cache, monkeypatch, name):
    path, make = written(tmp_path, name), Mock(wraps=raw_copies.RawCopy._make)
    monkeypatch.setattr(raw_copies.RawCopy, "_make", lambda *arguments: make(*arguments))
    with open_slide(str(path), headers_only=True) as slide:
        assert (slide.size_px, slide.mpp, cache.exists()) == ((803, 531), pytest.approx(0.5), False)
        cells = slide.grid(UNFILTERED).cells()
    for index in reversed(range(6)):
        with open_slide(str(path)) as slide:
            tile = read_stacked(slide, UNFILTERED, cells[[index]]).pixels[0]
        assert psnr(tile, TILES[index]) > (40 if name == "a.jpg" else 100)
    with open_scan(path) as scan:
        assert psnr(scan.overview(0, 1) * (255 / np.iinfo(scan.dtype).max), PIXELS) > 40
    assert make.call_count == 1


def test_replaced_picture_is_decoded_again(tmp_path):
    for pixels in PIXELS, PIXELS[::-1]:
        Image.fromarray(pixels).save(tmp_path / "a.png")
        with open_slide(str(tmp_path / "a.png"), mpp=0.5) as slide:
            assert np.array_equal(all_tiles(slide).pixels[0], pixels[:256, :256])


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_picture_is_refused_and_leaves_no_copy(tmp_path, cache, name):
    path = written(tmp_path, name)
    path.write_bytes(path.read_bytes()[: int(0.7 * path.stat().st_size)])
    with pytest.raises(SourceError, match="truncated"), open_slide(str(path)) as slide:
        all_tiles(slide)
    assert {file.name for file in cache.glob("*/*/*")} <= {"decoding.lock"}


def test_picture_too_large_for_the_cache_says_how_to_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYPATH_CACHE_GB", "0.001")
    with open_slide(str(written(tmp_path, "a.png"))) as slide, pytest.raises(SourceError, match="RAYPATH_CACHE_GB"):
        all_tiles(slide)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("options", [{}, {"dpi": (300, 300)}])
def test_pixel_size_is_never_taken_from_a_printers_resolution(tmp_path, name, options):
    Image.fromarray(PIXELS).save(tmp_path / name, **options)
    with pytest.raises(SourceError, match="no pixel size"):
        open_slide(str(tmp_path / name))


def test_jpeg_at_40x_does_not_get_the_highest_resolution_that_its_header_can_hold(tmp_path):
    image = libvips().Image.new_from_array(PIXELS, interpretation="srgb").copy(xres=4000, yres=4000)
    image.jpegsave(tmp_path / "exif.jpg")
    Image.fromarray(PIXELS).save(tmp_path / "clipped.jpg", dpi=(65_535, 65_535))
    with open_scan(tmp_path / "exif.jpg") as exif, open_scan(tmp_path / "clipped.jpg") as clipped:
        assert (exif.mpp, clipped.mpp) == (pytest.approx(0.25), None)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_is_turned_as_a_viewer_turns_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS[:150, :200]).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image, open_scan(tmp_path / "a.jpg") as scan:
        assert np.array_equal(scan.overview(0, 1), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_animation_is_refused(tmp_path, name):
    frames = [Image.fromarray(tile) for tile in TILES[:2]]
    frames[0].save(tmp_path / name, save_all=True, append_images=frames[1:])
    with pytest.raises(SourceError, match="animation"):
        open_slide(str(tmp_path / name), mpp=0.5)


def test_libvips_runs_on_one_thread_without_its_untrusted_loaders(tmp_path):
    libvips().Image.black(8, 8).write_to_file(tmp_path / "a.png")
    (tmp_path / "a.csv").write_text("1,2\n3,4\n")
    assert libvips().concurrency_get() == 1
    assert libvips().Image.new_from_file(tmp_path / "a.png").width == 8
    with pytest.raises(libvips().Error, match="blocked"):
        libvips().Image.csvload(tmp_path / "a.csv")


@pytest.mark.parametrize("name", ["a.png", "lzw.tif", "zstd.tif"])
def test_picture_on_s3_is_downloaded_once(tmp_path, put, served, name):
    uri = put(written(tmp_path, name))
    if name == "a.png":
        with pytest.raises(NeedsCopyError):
            open_slide(uri, headers_only=True)
    for _ in range(2):
        served.replies.clear()
        with open_slide(uri) as slide:
            assert np.array_equal(all_tiles(slide).pixels, TILES)
    assert served.sizes() == []
