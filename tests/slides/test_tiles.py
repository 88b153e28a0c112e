import base64
import struct
from unittest.mock import Mock

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from openslide import OpenSlide
from PIL import Image, ImageFilter

from raypath.slides.opening import open_slide
from raypath.slides.options import Tiling
from raypath.slides.planning import plan_tiles
from raypath.slides.readers.tiff import segments
from raypath.slides.resampling import resample
from raypath.slides.tiles import edge_score
from tests.slides.support import (
    READERS,
    UNFILTERED,
    all_tiles,
    area_averaged,
    glass,
    open_with,
    psnr,
    read_stacked,
    texture,
    write_streams,
    zero_stored_tile,
)
from tests.slides.tiff_files import write_slide

PIXELS = texture(2100, 2060)
JPEG_SVS, JPEG_2000_SVS = "slides/svs/cmu-1-small-region.svs", "slides/svs/tcga-cr-7395-01a-01-ts1.svs"
APERIO = "Aperio-style\n|MPP = 0.5"
RGB_JPEG = {"compressionargs": {"level": 85, "outcolorspace": "rgb"}, "subsampling": (1, 1)}


@pytest.fixture(scope="module")
def pyramid(tmp_path_factory):
    path = tmp_path_factory.mktemp("slides") / "a.svs"
    write_slide(path, PIXELS, mpp=0.25, stored_tile_px=240)
    return path


@given(seed=st.integers(0, 999), side=st.integers(3, 70), contrast=st.integers(1, 256))
def test_edge_score_equals_pillows(seed, side, contrast):
    tile = np.random.default_rng(seed).integers(256 - contrast, 256, (side, side + 5, 3), np.uint8)[:, :side]
    assert edge_score(tile) == np.asarray(Image.fromarray(tile).filter(ImageFilter.FIND_EDGES)).sum() / tile.size


def test_white_tile_has_the_published_score():
    noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    assert 15 < edge_score(noise, enough=15) < edge_score(noise)
    assert edge_score(glass(256, 256, 255)) == pytest.approx(3.9688, abs=1e-4)


@given(width=st.integers(32, 200), height=st.integers(32, 200))
def test_resampling_is_the_exact_area_average(width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    rows = pixels.repeat(32, axis=0).reshape(32, height, width, 3).mean(axis=1)
    exact = rows.repeat(32, axis=1).reshape(32, 32, width, 3).mean(axis=2)
    assert np.abs(resample(pixels, 32) - exact).max() < 2
    assert psnr(resample(pixels, 32), exact) > 50


def test_edge_filter_drops_and_counts_smooth_tiles(tmp_path):
    write_slide(tmp_path / "a.svs", np.hstack([glass(256, 256), texture(256, 256)]), mpp=0.5)
    with open_slide(str(tmp_path / "a.svs")) as slide:
        tiles = all_tiles(slide, Tiling(edge_threshold=15, min_focus=0))
        assert len(all_tiles(slide, UNFILTERED).boxes) == 2
    assert tiles.boxes.tolist() == [[256, 0, 256, 256]]
    assert tiles.removed == {"out_of_focus": 0, "edge_filter": 1, "corrupt": 0}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("mpp", [0.25, 0.2527, 0.2465, 0.499])
def test_tiles_match_openslide_with_area_averaging(pyramid, reader, mpp):
    with open_with(reader, pyramid, mpp) as slide:
        tiles = all_tiles(slide)
    assert psnr(tiles.pixels, area_averaged(pyramid, tiles.boxes)) >= 40


@pytest.mark.parametrize(
    "storage",
    [
        RGB_JPEG,
        {"subsampling": (2, 1)},
        {"compression": "lzw", "predictor": True},
        {"compression": None},
        {"compression": "zlib", "tile": (64, 48)},
    ],
)
def test_every_storage_matches_openslide(tmp_path, storage):
    write_slide(tmp_path / "a.tiff", PIXELS[:600, :1100], mpp=0.25, **storage)
    with open_slide(str(tmp_path / "a.tiff")) as slide:
        tiles = all_tiles(slide)
    assert psnr(tiles.pixels, area_averaged(tmp_path / "a.tiff", tiles.boxes)) >= 40


@pytest.mark.parametrize("compression", [33003, 33005])
def test_jpeg_2000_colour_space_is_honoured(tmp_path, compression):
    tile = PIXELS[:256, :256]
    stored = np.asarray(Image.fromarray(tile).convert("YCbCr")) if compression == 33003 else tile.copy()
    stream = imagecodecs.jpeg2k_encode(stored, codecformat="j2k", mct=False)
    write_streams(tmp_path / "a.svs", [stream] * 4, (512, 512), compression=compression, description=APERIO)
    with open_slide(str(tmp_path / "a.svs")) as slide:
        tiles, overview = all_tiles(slide), plan_tiles(slide, Tiling()).overview
    assert psnr(tiles.pixels, area_averaged(tmp_path / "a.svs", tiles.boxes)) >= 45
    assert overview.mean(axis=(0, 1)) == pytest.approx(tile.mean(axis=(0, 1)), abs=2)


def test_jpeg_2000_with_subsampled_chroma_is_converted_once(tmp_path):
    # A 32 px pink ramp in YCbCr 4:2:2, Aperio's layout, made with opj_compress: no Python encoder can subsample.
    stream = base64.b64decode(
        "/0//UQAvAAAAAAAgAAAAIAAAAAAAAAAAAAAAIAAAACAAAAAAAAAAAAADBwEBBwIBBwIB/1IADAAAAAEAAwQEAAH/XAANQEBISFBISFBISFD/"
        "ZAAFAAF4/5AACgAAAAAAUAAB/5PH1BoRYEeFZXB49Jp3tqvHwPhDE/9fx9QGFAAfwfOEACIaE5uAgMD5AwA2oZm8bx+AgMB8JQBfp8eIfEoz"
        "wUTDgID/2Q=="
    )
    write_streams(tmp_path / "a.svs", [stream] * 64, (256, 256), tile=32, compression=33003, description=APERIO)
    with open_slide(str(tmp_path / "a.svs")) as slide:
        tiles, overview = all_tiles(slide), plan_tiles(slide, Tiling()).overview
    assert psnr(tiles.pixels, area_averaged(tmp_path / "a.svs", tiles.boxes)) >= 45
    assert overview.mean(axis=(0, 1)) == pytest.approx(tiles.pixels.mean(axis=(0, 1, 2)), abs=6)


@pytest.mark.parametrize("name", [JPEG_SVS, JPEG_2000_SVS])
@pytest.mark.parametrize("scale", [1, 1.979, 2, 4, 8])
def test_real_slides_match_openslide_with_area_averaging(real_data, name, scale):
    tiling = Tiling(mpp=0.5 * scale, tile=128, use_pyramid=False)
    with open_slide(str(real_data / name), mpp=0.5) as slide:
        cells = slide.grid(tiling).cells()
        middle = np.argsort(np.abs(cells - cells.mean(axis=0)).sum(axis=1))[: max(2, int(24 / scale**2))]
        tiles = read_stacked(slide, tiling, cells[middle])
        assert slide.reader == "tiff"
    assert min(map(psnr, tiles.pixels, area_averaged(real_data / name, tiles.boxes, 128))) >= 40


@pytest.mark.parametrize("subsampling", [(1, 1), (2, 1), (2, 2)])
def test_real_pixels_saved_as_a_40x_ycbcr_slide_match_openslide(real_data, tmp_path, subsampling):
    pixels = tifffile.imread(real_data / JPEG_SVS)[1920:2944, 720:1744]
    write_slide(tmp_path / "a.svs", pixels, mpp=0.25, quality=70, subsampling=subsampling)
    with open_slide(str(tmp_path / "a.svs")) as slide:
        tiles = all_tiles(slide)
    assert min(map(psnr, tiles.pixels, area_averaged(tmp_path / "a.svs", tiles.boxes))) >= 40


def test_real_pyramid_level_matches_the_same_level_in_openslide(real_data):
    with open_slide(str(real_data / JPEG_2000_SVS), mpp=0.25) as slide:
        tiles = read_stacked(slide, Tiling(), np.array([[2, 2], [4, 3]]))
    with OpenSlide(real_data / JPEG_2000_SVS) as reference:
        level = np.asarray(reference.read_region((0, 0), 1, (1280, 1024)).convert("RGB"))
    assert np.array_equal(tiles.pixels, [level[512:768, 512:768], level[768:, 1024:]])


def test_real_dicom_is_read_through_openslide(real_data):
    path = real_data / "slides/dicom/highdicom/sm_image.dcm"
    with open_slide(str(path)) as slide:
        assert (slide.reader, slide.mpp) == ("openslide", pytest.approx(0.499))
        assert plan_tiles(slide, Tiling()).grid_tiles == 0
        tiles = all_tiles(slide, Tiling(tile=16).unfiltered())
    assert np.array_equal(tiles.pixels, area_averaged(path, tiles.boxes, 16))


def test_real_ndpi_pixels_match_across_levels(real_data):
    path = real_data / "slides/ndpi/test3-DAPI-2-(387).ndpi"
    with open_with("openslide", path, 0.228) as slide:
        tiles = read_stacked(slide, UNFILTERED, np.array([[3, 3], [4, 3], [3, 4]]))
        assert slide.grid(UNFILTERED).level_index == 1
    assert psnr(tiles.pixels, area_averaged(path, tiles.boxes)) >= 40


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("mpp", [0.5, 0.37, 1.1])
def test_pixels_do_not_depend_on_the_block(pyramid, reader, mpp):
    tiling = Tiling(mpp=mpp, tile=96).unfiltered()
    with open_with(reader, pyramid, 0.25) as slide:
        cells, together = slide.grid(tiling).cells(), all_tiles(slide, tiling)
        for chosen in np.split(np.random.default_rng(0).permutation(len(cells))[:6], [1]):
            assert np.array_equal(read_stacked(slide, tiling, cells[chosen]).pixels, together.pixels[chosen])


def test_each_stored_tile_is_decoded_once_at_half_size(pyramid, monkeypatch):
    decode, sides = segments.decode_jpeg, []

    def noting_side(*args, **options):
        sides.append(len(pixels := decode(*args, **options)))
        return pixels

    monkeypatch.setattr(segments, "decode_jpeg", noting_side)
    with open_slide(str(pyramid)) as slide:
        all_tiles(slide)
    assert sides == [120] * 81


@pytest.mark.parametrize("stored_px", [240, 256])
def test_no_stored_tile_is_decoded_for_two_blocks(tmp_path, monkeypatch, stored_px):
    write_slide(tmp_path / "a.svs", np.tile(PIXELS[:256, :256], (1, 18, 1)), mpp=0.5, stored_tile_px=stored_px)
    with open_slide(str(tmp_path / "a.svs")) as slide:
        plan = plan_tiles(slide, Tiling())
        monkeypatch.setattr(segments, "decode_jpeg", decode := Mock(wraps=segments.decode_jpeg))
        for block in (0, 1):
            read_stacked(slide, UNFILTERED, plan.cells[plan.block == block])
    assert decode.call_count == {240: 20 * 2, 256: 18}[stored_px]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("zeroed", [(0, 1), (0.5, 1), (0.4, 0.6)])
def test_corrupt_tile_is_dropped_and_its_neighbours_are_untouched(tmp_path, reader, zeroed):
    write_slide(tmp_path / "a.svs", PIXELS[:768, :768], mpp=0.5)
    with open_with(reader, tmp_path / "a.svs", 0.5) as slide:
        whole = all_tiles(slide)
    zero_stored_tile(tmp_path / "a.svs", 4, part=zeroed)
    with open_with(reader, tmp_path / "a.svs", 0.5) as slide:
        tiles = all_tiles(slide)
    assert tiles.removed["corrupt"] == 1
    assert np.array_equal(tiles.boxes, np.delete(whole.boxes, 4, axis=0))
    assert np.array_equal(tiles.pixels, np.delete(whole.pixels, 4, axis=0))


@pytest.mark.parametrize("compression", [33005, "zlib"])
def test_corrupt_tile_in_other_codecs_is_planned_then_counted(tmp_path, compression):
    write_slide(tmp_path / "a.tiff", PIXELS[:256, :512], mpp=0.5, downsamples=(1,), compression=compression)
    zero_stored_tile(tmp_path / "a.tiff", 1)
    with open_slide(str(tmp_path / "a.tiff")) as slide:
        tiles = read_stacked(slide, Tiling(), plan_tiles(slide, Tiling()).cells)
    assert (len(tiles.boxes), tiles.removed["corrupt"]) == (1, 1)


def test_blank_tile_whose_stream_is_all_zeros_is_not_corrupt(tmp_path):
    stream = imagecodecs.jpeg8_encode(glass(256, 256), outcolorspace="rgb", subsampling="444", optimize=True)
    assert bytes(700) in stream
    write_streams(tmp_path / "a.svs", [stream], (256, 256), description=APERIO, **RGB_JPEG)
    with open_slide(str(tmp_path / "a.svs")) as slide:
        assert len(all_tiles(slide).boxes) == 1


def linear_light_profile():
    """An RGB profile with sRGB's primaries and a gamma of 1."""
    profile = bytearray(imagecodecs.cms_profile("srgb"))
    for entry in range(132, 132 + 12 * struct.unpack_from(">I", profile, 128)[0], 12):
        if profile[entry + 1 : entry + 4] == b"TRC":
            struct.pack_into(">4sII", profile, struct.unpack_from(">I", profile, entry + 4)[0], b"curv", 0, 0)
    return bytes(profile)


@pytest.mark.parametrize("reader", READERS)
def test_colour_profile_is_applied_once_and_only_on_request(tmp_path, reader):
    def grey_read(icc, **tags):
        write_slide(tmp_path / "a.tiff", glass(256, 256, 55), mpp=0.5, **tags)
        with open_with(reader, tmp_path / "a.tiff", 0.5) as slide:
            return all_tiles(slide, Tiling(icc=icc).unfiltered()).pixels.mean()

    assert grey_read("ignore", iccprofile=linear_light_profile()) == grey_read("apply") == 55
    in_srgb = 255 * (1.055 * (55 / 255) ** (1 / 2.4) - 0.055)
    assert grey_read("apply", iccprofile=linear_light_profile()) == pytest.approx(in_srgb, abs=1)


@pytest.mark.parametrize("reader", READERS)
def test_transparent_pixels_are_white(tmp_path, reader):
    rgba = cv2.cvtColor(PIXELS[:256, :256], cv2.COLOR_RGB2RGBA)
    rgba[:, :100] = 0
    tifffile.imwrite(tmp_path / "a.tiff", rgba, tile=(256, 256), photometric="rgb", extrasamples=["unassalpha"])
    with open_with(reader, tmp_path / "a.tiff", 0.5) as slide:
        tile = all_tiles(slide).pixels[0]
    assert (tile[:, :100] == 255).all()
    assert np.array_equal(tile[:, 100:], PIXELS[:256, 100:256])
