import gc
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import tifffile

from raypath.errors import SourceError
from raypath.slides.opening import open_slide
from raypath.slides.options import Tiling
from raypath.slides.planning import plan_tiles
from tests.slides.support import all_tiles, texture, write_streams
from tests.slides.tiff_files import write_slide

PIXELS = texture(768, 512)


@pytest.mark.parametrize("name", ["a.svs", "a.tiff"])
def test_pixel_size_comes_from_the_header_unless_the_cohort_gives_one(tmp_path, name):
    write_slide(tmp_path / name, PIXELS, mpp=0.2527)
    with open_slide(str(tmp_path / name)) as slide:
        assert (slide.width_px, slide.height_px, slide.reader) == (768, 512, "tiff")
        assert (slide.mpp, slide.mpp_source) == (pytest.approx(0.2527), "header")
    with open_slide(str(tmp_path / name), mpp=0.5) as slide:
        assert (slide.mpp, slide.mpp_source) == (0.5, "cohort")


@pytest.mark.parametrize(
    "tags",
    [
        {},
        {"description": "Aperio Image Library\n|AppMag = 40"},
        {"description": "Aperio Image Library\n|MPP = 0.05"},
        {"resolution": (72, 72), "resolutionunit": "inch"},
        {"resolution": (10, 10), "resolutionunit": "centimeter"},
    ],
)
def test_missing_or_implausible_pixel_size_is_never_guessed(tmp_path, tags):
    write_slide(tmp_path / "a.tiff", PIXELS, mpp=None, **tags)
    with pytest.raises(SourceError, match="mpp column"):
        open_slide(str(tmp_path / "a.tiff"))
    open_slide(str(tmp_path / "a.tiff"), mpp=0.5).close()


@pytest.mark.parametrize("mpp", [0, -1, 40, float("nan")])
def test_implausible_pixel_size_in_the_cohort_is_refused(tmp_path, mpp):
    write_slide(tmp_path / "a.svs", PIXELS, mpp=0.5)
    with pytest.raises(SourceError, match="cohort gives"):
        open_slide(str(tmp_path / "a.svs"), mpp=mpp)


@pytest.mark.parametrize(("unit", "per_unit"), [("centimeter", 20_000), ("inch", 50_800)])
def test_resolution_units_agree(tmp_path, unit, per_unit):
    write_slide(tmp_path / "a.tiff", PIXELS, mpp=None, resolution=(per_unit, per_unit), resolutionunit=unit)
    with open_slide(str(tmp_path / "a.tiff")) as slide:
        assert slide.mpp == pytest.approx(0.5)


def test_ome_tiff_gives_its_pixel_size_and_nested_pyramid(tmp_path):
    size = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.25}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(PIXELS, tile=(256, 256), subifds=1, metadata=size)
        tiff.write(PIXELS[::2, ::2], tile=(256, 256), subfiletype=1)
    with open_slide(str(tmp_path / "a.ome.tif")) as slide:
        assert slide.mpp == 0.25
        assert np.array_equal(all_tiles(slide).pixels[0], PIXELS[:512:2, :512:2])


def test_slide_too_coarse_for_the_tiles_is_refused(tmp_path):
    write_slide(tmp_path / "a.svs", PIXELS, mpp=2)
    with open_slide(str(tmp_path / "a.svs")) as slide, pytest.raises(SourceError, match="too coarse"):
        plan_tiles(slide, Tiling())


@pytest.mark.parametrize("share", [0, 0.0001, 0.002, 0.5, 0.999])
def test_truncated_file_is_refused_on_opening(tmp_path, share):
    path = tmp_path / "a.svs"
    write_slide(path, PIXELS, mpp=0.5)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(SourceError, match="truncated"):
        open_slide(str(path))


def test_files_that_are_not_slides_are_refused(tmp_path):
    (tmp_path / "text.svs").write_text("<html>Not found</html>")
    for name, remedy in [("text.svs", "convert"), ("absent.svs", "path"), ("", "path")]:
        with pytest.raises(SourceError, match=remedy):
            open_slide(str(tmp_path / name), mpp=0.5)


def test_absurdly_large_slide_is_refused(tmp_path):
    shape = (3_000_000, 16, 3)
    tiles = iter([np.zeros((8192, 16, 3), np.uint8)] + [None] * 366)
    tifffile.imwrite(tmp_path / "a.tiff", tiles, shape=shape, dtype=np.uint8, tile=(8192, 16), compression="zlib")
    with pytest.raises(SourceError, match="more than any slide"):
        open_slide(str(tmp_path / "a.tiff"), mpp=0.5)


def test_damaged_header_gives_tiles_or_a_source_error(tmp_path):
    path = tmp_path / "a.tiff"
    write_slide(path, texture(96, 64), mpp=0.5, stored_tile_px=32, downsamples=(1, 2))
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.integers(4, 330)] = rng.integers(256)
        path.write_bytes(damaged)
        with suppress(SourceError), open_slide(str(path)) as slide:
            plan_tiles(slide, Tiling(tile=32))
            all_tiles(slide, Tiling(tile=32))


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (np.stack([PIXELS] * 3), "3 focal planes"),
        (PIXELS[..., 0], "not 8-bit colour"),
        (PIXELS.astype(np.uint16), "not 8-bit colour"),
    ],
)
def test_only_one_brightfield_plane_is_a_slide(tmp_path, pixels, cause):
    tifffile.imwrite(tmp_path / "a.tiff", pixels, tile=(256, 256))
    with pytest.raises(SourceError, match=cause):
        open_slide(str(tmp_path / "a.tiff"), mpp=0.5)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("svs/tcga-cr-7395-01a-01-ts1.svs", "no pixel size"),
        ("ndpi/test3-DAPI-2-(387).ndpi", "fluorescence"),
        ("qptiff/small_vectra.qptiff", "channels: DAPI, FITC, Cy3"),
        ("dicom/small_dicom.dcm", "convert it"),
        ("czi/tiles_z.czi", "2 focal planes"),
    ],
)
def test_real_files_that_cannot_be_tiled_say_why(real_data, name, cause):
    with pytest.raises(SourceError, match=cause):
        open_slide(str(real_data / "slides" / name))


def test_closed_slide_frees_its_tile_offsets_without_the_garbage_collector(tmp_path):
    path, tiles = tmp_path / "a.svs", 200 * 200
    write_streams(path, [b"\xff\xd8"] * tiles, (3200, 3200), tile=16, description="Aperio-style\n|MPP = 0.5")
    open_slide(str(path)).close()
    gc.disable()
    tracemalloc.start()
    try:
        with open_slide(str(path)) as slide:
            open_bytes = tracemalloc.get_traced_memory()[0]
        del slide
        closed_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert closed_bytes < 8 * tiles < open_bytes
