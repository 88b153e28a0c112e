"""Boxes, shrinks and levels, on OME-TIFF, other TIFFs, plain pictures and ordinary slides."""

import tracemalloc
from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from openslide import OpenSlide
from PIL import Image

from raypath.errors import SourceError
from raypath.slides.readers.openslide_reader import OpenSlideReader
from raypath.slides.scans import Scan, open_scan
from tests.slides.scan_files import centroid, expected, noise, shrunk, spot, write_ome
from tests.slides.support import empty_stored_tiles, psnr, texture, zero_stored_tile
from tests.slides.tiff_files import write_slide

STACK = noise(3, 150, 203, 5)
COLOUR = texture(203, 150)
STORAGES = {
    "tiles": {"compression": "zlib"},
    "strips": {"tile": None, "rowsperstrip": 7, "compression": "lzw", "predictor": True},
    "raw": {"tile": None},
}


def whole(path, plane=0, **options):
    with open_scan(path, **options) as scan:
        return scan.overview(plane, 1)


@pytest.fixture(scope="module", params=STORAGES)
def stack(request, tmp_path_factory):
    path = write_ome(tmp_path_factory.mktemp("ome") / "a.ome.tif", STACK, **STORAGES[request.param])
    with open_scan(path) as scan:
        scan.backend.max_cell_px = (90, 50)
        yield scan


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(-60, 230)] * 2, *[st.integers(1, 260)] * 2), st.integers(0, 2), st.integers(1, 13))
def test_any_box_is_the_area_average(stack, box, plane, shrink):
    box = tuple(-(-value // shrink) * shrink for value in box)
    pixels = stack.read(box, plane, shrink)
    assert pixels.dtype == np.uint16
    np.testing.assert_allclose(pixels, expected(STACK[plane], box, shrink), atol=0.51)


@pytest.mark.parametrize(
    ("box", "plane", "shrink"), [((1, 0, 4, 4), 0, 2), ((0, 0, 4, 4), -1, 1), ((0, 0, 4, 4), 0, 0)]
)
def test_box_off_the_grid_or_absent_plane_is_a_bug(stack, box, plane, shrink):
    with pytest.raises(ValueError, match=r"multiples|no plane"):
        stack.read(box, plane, shrink)


def test_ome_header_is_reported_and_planes_are_ordered_by_depth(tmp_path):
    metadata = {
        "PhysicalSizeX": 330,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeY": 0.33,
        "SignificantBits": 12,
        "Channel": {"Name": ["DAPI", "Cy5"]},
        "Plane": {"PositionZ": [2, 2, -1, -1, 0.5, 0.5], "PositionZUnit": ["µm"] * 6},
    }
    with open_scan(write_ome(tmp_path / "a.ome.tif", STACK[..., :2], metadata=metadata)) as scan:
        assert (scan.size_px, scan.mpp, scan.channels) == ((203, 150), pytest.approx(0.33), ("DAPI", "Cy5"))
        assert (scan.planes, scan.planes_um, scan.bit_depth, scan.is_brightfield) == (3, (-1, 0.5, 2), 12, False)
        assert np.array_equal([scan.overview(plane, 1) for plane in range(3)], STACK[[1, 2, 0], ..., :2])


@pytest.mark.parametrize("axes", ["TZCYX", "CTZYX", "ZCTYX"])
def test_any_axis_order_is_followed_and_time_must_be_chosen(tmp_path, axes):
    pixels, path = noise(2, 3, 4, 20, 30), tmp_path / "a.ome.tif"
    stored = pixels.transpose(["TZCYX".index(axis) for axis in axes])
    tifffile.imwrite(path, stored, photometric="minisblack", metadata={"axes": axes})
    assert np.array_equal(whole(path, 2, time=1), pixels[1, 2].transpose(1, 2, 0))
    with pytest.raises(SourceError, match=r"2 time points. Export one"):
        open_scan(path)


def test_imagej_hyperstack_gives_its_scale(tmp_path):
    pixels, metadata = STACK.transpose(0, 3, 1, 2), {"axes": "ZCYX", "unit": "um", "spacing": 1.5}
    tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True, byteorder=">", resolution=(4, 4), metadata=metadata)
    with open_scan(tmp_path / "a.tif") as scan:
        assert (scan.mpp, scan.planes_um) == (0.25, (0, 1.5, 3))
        assert np.array_equal(scan.overview(1, 1), STACK[1])


@pytest.mark.parametrize("shrink", [1, 2, 4, 6, 8, 16])
def test_jpeg_z_stack_is_brightfield_at_every_shrink(tmp_path, shrink):
    planes = np.stack([texture(403, 301, seed=seed) for seed in range(3)])
    options = {"compression": "jpeg", "compressionargs": {"level": 95}}
    path = write_ome(tmp_path / "a.ome.tif", planes, metadata={"PhysicalSizeZ": 0.5}, **options)
    with open_scan(path) as scan:
        assert (scan.is_brightfield, scan.channels, scan.mpp) == (True, ("red", "green", "blue"), None)
        assert scan.planes_um == (0, 0.5, 1)
        box = (-48, 96, 480, 240)
        assert psnr(scan.read(box, 2, shrink), expected(tifffile.imread(path)[2], box, shrink, 255)) > 48


@pytest.fixture(scope="module")
def pyramid(tmp_path_factory):
    plane = (60_000 * spot(1503, 1301, (900.3, 611.8), 70)).astype(np.uint16)
    planes = np.stack([np.zeros_like(plane), plane])[..., None]
    return write_ome(tmp_path_factory.mktemp("ome") / "a.ome.tif", planes, (2, 4, 16), tile=(256, 256))


@pytest.mark.parametrize("shrink", [2, 3, 4, 7, 10, 16, 23, 47, 64, 97])
def test_position_is_kept_through_stored_levels(pyramid, shrink):
    with open_scan(pyramid) as scan:
        assert centroid(scan.overview(1, shrink), shrink) == pytest.approx((900.3, 611.8), abs=0.25)
        part = scan.read((2 * shrink, -shrink, 1500 // shrink * shrink, 1400 // shrink * shrink), 1, shrink)
        assert centroid(part, shrink) == pytest.approx((900.3 - 2 * shrink, 611.8 + shrink), abs=0.25)


def test_stored_level_is_used_for_any_large_shrink(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
        tiff.write(np.full((512, 512), 10, np.uint8), tile=(64, 64), subifds=1)
        tiff.write(np.full((128, 128), 200, np.uint8), tile=(64, 64), subfiletype=1)
    with open_scan(path) as scan:
        assert [scan.overview(0, shrink)[0, 0, 0] for shrink in (2, 4, 7, 9, 13)] == [10, 200, 10, 200, 200]
        assert scan.overview(0, 5120).tolist() == [[[2]]]


@pytest.mark.parametrize("options", [{"tile": (256, 256)}, {"rowsperstrip": 16}, {"compression": None}])
def test_memory_does_not_grow_with_the_plane(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.full((7000, 7000), 9, np.uint8), **{"compression": "zstd"} | options)
    tracemalloc.start()
    with open_scan(tmp_path / "a.tif") as scan:
        overview = scan.overview(0, 50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(overview, np.full((140, 140, 1), 9))
    assert peak < 7000**2


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("samples", [1, 2, 3, 4])
def test_plain_picture_keeps_its_depth_and_lies_on_the_background(tmp_path, name, dtype, samples):
    top, colours = np.iinfo(dtype).max, 3 if samples > 2 else 1
    pixels = noise(30, 41, samples, dtype=dtype, top=top)
    truth = pixels[..., :colours].copy()
    if samples > colours:
        pixels[:10, :, -1], pixels[10:, :, -1], truth[:10] = 0, top, top if colours == 3 else 0
    if name == "a.png":
        (tmp_path / name).write_bytes(imagecodecs.png_encode(pixels))
    else:
        extra = ["unassalpha"] * (samples - colours)
        photometric = "rgb" if colours == 3 else "minisblack"
        tifffile.imwrite(tmp_path / name, pixels.squeeze(), photometric=photometric, extrasamples=extra, metadata=None)
    with open_scan(tmp_path / name) as scan:
        assert (scan.is_brightfield, scan.dtype, scan.planes, scan.mpp) == (colours == 3, dtype, 1, None)
        box = (-4, 0, 48, 32)
        np.testing.assert_allclose(scan.read(box, 0, 2), expected(truth, box, 2, top if colours == 3 else 0), atol=0.51)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *[("a.jpg", mode, {}) for mode in ("RGB", "L", "CMYK")],
        *[("a.tif", mode, {}) for mode in ("P", "1", "CMYK")],
        *[("a.tif", mode, {"compression": "jpeg"}) for mode in ("RGB", "L")],
        *[("a.png", mode, {}) for mode in ("P", "1")],
    ],
)
def test_picture_reads_as_pillow_shows_it(tmp_path, name, mode, options):
    Image.fromarray(COLOUR).convert(mode).save(tmp_path / name, **options)
    with Image.open(tmp_path / name) as image:
        assert np.array_equal(whole(tmp_path / name), np.atleast_3d(image.convert("L" if mode in "1L" else "RGB")))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("options", [{}, {"tile": (32, 32)}, {"rowsperstrip": 16, "compression": "zlib"}])
def test_channels_stored_as_colour_samples_stay_channels(tmp_path, dtype, options):
    pixels = STACK[0, ..., :4].astype(dtype)
    options |= {"photometric": "rgb", "planarconfig": "separate", "metadata": {"axes": "CYX"}}
    tifffile.imwrite(tmp_path / "a.tif", pixels.transpose(2, 0, 1), **options)
    with open_scan(tmp_path / "a.tif") as scan:
        assert (scan.is_brightfield, scan.dtype) == (False, dtype)
        np.testing.assert_allclose(scan.overview(0, 3), expected(pixels, (0, 0, 204, 150), 3), atol=0.51)


def test_scene_must_be_chosen_but_a_label_is_no_scene(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
        tiff.write(COLOUR[:20, :20], metadata={"Name": "label image"})
        for name, mpp in [("left", 0.5), ("right", 0.25)]:
            tiff.write(
                shrunk(COLOUR, int(mpp * 4)), metadata={"Name": name, "PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
            )
    for scene in (None, 2, -1):
        with pytest.raises(SourceError, match=r"2 scenes \(0: left 101 × 75 px; 1: right 203 × 150 px\). Set scene"):
            open_scan(path, scene=scene)
    with open_scan(path, scene=1) as scan:
        assert scan.mpp == 0.25
        assert np.array_equal(scan.overview(0, 1), COLOUR)


def test_absent_scene_and_unnamed_axis_are_refused(tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "a.png")
    with pytest.raises(SourceError, match="no scene 1"):
        open_scan(tmp_path / "a.png", scene=1)
    tifffile.imwrite(tmp_path / "a.tif", STACK[..., 0], photometric="minisblack", metadata=None)
    with pytest.raises(SourceError, match="which of its images are focal planes"):
        open_scan(tmp_path / "a.tif")


@pytest.mark.parametrize(("x_um", "y_um", "mpp"), [(0.5, 0.504, 0.502), (350, 350, None), (0.5, 0.51, "not square")])
def test_pixel_size_is_square_and_plausible_or_absent(tmp_path, x_um, y_um, mpp):
    path = write_ome(tmp_path / "a.ome.tif", STACK[:1], metadata={"PhysicalSizeX": x_um, "PhysicalSizeY": y_um})
    with open_scan(path, mpp=0.3) as scan:
        assert scan.mpp == 0.3
    if isinstance(mpp, str):
        with pytest.raises(SourceError, match=mpp):
            open_scan(path)
    else:
        with open_scan(path) as scan:
            assert scan.mpp == pytest.approx(mpp, abs=1e-4)


@pytest.mark.parametrize("share", [0, 0.001, 0.2, 0.4, 0.7, 0.95])
@pytest.mark.parametrize("name", [*STORAGES, "a.png", "a.jpg"])
def test_truncated_file_is_refused_on_opening(tmp_path, name, share):
    path = tmp_path / name
    if name in STORAGES:
        write_ome(path, STACK, **STORAGES[name])
    else:
        Image.fromarray(COLOUR).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(SourceError, match="truncated"):
        open_scan(path)


@pytest.mark.parametrize("compression", ["zlib", "jpeg"])
def test_damaged_tile_is_an_error_and_an_empty_one_is_unscanned(tmp_path, compression):
    path = write_ome(tmp_path / "a.ome.tif", COLOUR[None, ..., :2], compression=compression)
    empty_stored_tiles(path, [0])
    zero_stored_tile(path, 1, level=1, part=(0.3, 1))
    with open_scan(path) as scan:
        pixels = scan.read((0, 0, 64, 64), 0)
        assert not pixels[..., 0].any()
        assert psnr(pixels[..., 1], COLOUR[:64, :64, 1]) > 35
        with pytest.raises(SourceError, match="damaged in plane 0"):
            scan.read((0, 0, 65, 64), 0)


def test_damaged_header_gives_pixels_or_a_source_error(tmp_path):
    path = write_ome(tmp_path / "a.ome.tif", STACK[:2, :40, :40, :2], (2,), tile=(32, 32), compression="zlib")
    intact, rng = path.read_bytes(), np.random.default_rng(0)
    for _ in range(200):
        damaged = bytearray(intact)
        damaged[rng.integers(4, 330)] = rng.integers(256)
        path.write_bytes(damaged)
        with suppress(SourceError), open_scan(path) as scan:
            assert scan.read((0, 0, 40, 40), 0, 2).shape == (20, 20, len(scan.channels))


@pytest.mark.parametrize("name", ["a.svs", "a.tiff"])
def test_slide_is_a_scan_of_one_plane_by_either_backend(tmp_path, name):
    write_slide(tmp_path / name, texture(1400, 1200), mpp=0.5, downsamples=(1, 4))
    with OpenSlide(tmp_path / name) as slide:
        levels = [np.asarray(slide.read_region((0, 0), n, slide.level_dimensions[n]).convert("RGB")) for n in (0, 1)]
    for scan in (open_scan(tmp_path / name), Scan(OpenSlideReader(str(tmp_path / name)), 0.5)):
        with scan:
            assert (scan.planes, scan.is_brightfield, scan.mpp) == (1, True, 0.5)
            assert np.array_equal(scan.read((37, -5, 1400, 300), 0), expected(levels[0], (37, -5, 1400, 300), 1, 255))
            assert np.array_equal(scan.read((40, 80, 400, 400), 0, 4), levels[1][20:120, 10:110])


@pytest.mark.parametrize(
    "name", ["svs/cmu-1-small-region.svs", "svs/tcga-cr-7395-01a-01-ts1.svs", "dicom/highdicom/sm_image.dcm"]
)
def test_real_slide_equals_openslide(real_data, name):
    with OpenSlide(real_data / "slides" / name) as slide, open_scan(real_data / "slides" / name) as scan:
        assert (scan.size_px, scan.planes, scan.is_brightfield) == (slide.dimensions, 1, True)
        x, y = (side // 2 for side in scan.size_px)
        assert psnr(scan.read((x, y, 25, 25), 0), np.asarray(slide.read_region((x, y), 0, (25, 25)))[..., :3]) > 45


def test_real_qptiff_equals_tifffile(real_data):
    path = real_data / "slides/qptiff/small_vectra.qptiff"
    with open_scan(path) as scan:
        assert (scan.channels[0], len(set(scan.channels)), scan.is_brightfield) == ("DAPI", 3, False)
        assert (scan.planes, scan.mpp) == (1, pytest.approx(0.4965, abs=1e-4))
        assert np.array_equal(scan.overview(0, 1), tifffile.imread(path).transpose(1, 2, 0))


def test_qptiff_pyramid_keeps_its_channels_apart_from_its_photographs(tmp_path):
    pixels, names = STACK[0, :128, :192, :2], ["DAPI", "Opal 570"]
    options = {"software": "PerkinElmer-QPI", "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as tiff:
        for level in (pixels, shrunk(pixels, 2) + 1):
            for channel, name in enumerate(names):
                description = (
                    f"<PerkinElmer-QPI-ImageDescription><Name>{name}</Name></PerkinElmer-QPI-ImageDescription>"
                )
                tiff.write(level[..., channel], tile=(64, 64), description=description, **options)
            tiff.write(COLOUR[:40, :50], **options)  # first the thumbnail, then the macro photograph
    with open_scan(tmp_path / "a.qptiff") as scan:
        assert (scan.channels, scan.planes) == (tuple(names), 1)
        assert np.array_equal(scan.overview(0, 1), pixels)
        assert np.array_equal(scan.overview(0, 2), shrunk(pixels, 2) + 1)
