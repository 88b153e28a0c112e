import tracemalloc

import cv2
import numpy as np
import pytest
import tifffile
from openslide import OpenSlide

from raypath.errors import SourceError
from raypath.slides.names import slide_name
from raypath.slides.opening import open_slide
from raypath.slides.readers.companions import companion_files
from raypath.slides.scans import open_scan
from tests.slides.scan_files import NdpiWriter, centroid, expected, jpeg_with_restarts, spot, write_ndpi
from tests.slides.support import psnr, texture

SHARP = texture(512, 400)
CELLS = [(0, 100, 128, 128), (192, 100, 128, 128), (384, 100, 128, 128)]
DEPTHS_NM = (0, 1200, -1200)  # in the file's order


def focused_on(cell):
    plane = cv2.GaussianBlur(SHARP, (0, 0), 3)
    x, y, width, height = cell
    plane[y : y + height, x : x + width] = SHARP[y : y + height, x : x + width]
    return plane


PLANES = {depth_nm: focused_on(cell) for depth_nm, cell in zip(DEPTHS_NM, CELLS, strict=True)}


@pytest.fixture
def stack(tmp_path):
    return write_ndpi(tmp_path / "a.ndpi", PLANES)


def test_z_stack_reports_every_plane_and_each_cell_is_sharp_in_its_own(stack):
    with open_scan(stack) as scan:
        assert (scan.planes, scan.planes_um, scan.is_brightfield) == (3, (-1.2, 0, 1.2), True)
        assert (scan.size_px, scan.mpp, scan.bit_depth) == ((512, 400), 0.25, 8)
        contrast = [[scan.read(cell, plane)[..., 1].std() for plane in range(3)] for cell in CELLS]
    assert np.argmax(contrast, axis=1).tolist() == [1, 2, 0]
    with pytest.raises(SourceError, match=r"3 focal planes.*kind: scans"):
        open_slide(str(stack))


def test_z_stack_equals_tifffile_and_the_one_plane_that_openslide_shows(stack):
    with tifffile.TiffFile(stack) as tiff, OpenSlide(stack) as slide, open_scan(stack) as scan:
        assert (tiff.series[0].kind, slide.properties["openslide.vendor"]) == ("ndpi", "hamamatsu")
        assert np.array_equal(scan.overview(1, 1), np.asarray(slide.read_region((0, 0), 0, (512, 400)))[..., :3])
        for level, shrink in zip(tiff.series[0].levels, (1, 4, 16), strict=True):
            assert np.array_equal([scan.overview(plane, shrink) for plane in (1, 2, 0)], level.asarray())


@pytest.mark.parametrize("subsampling", [0, 2])
@pytest.mark.parametrize("shrink", [1, 2, 3, 6])
def test_box_across_segments_and_edges_is_the_area_average(tmp_path, shrink, subsampling):
    path, box = write_ndpi(tmp_path / "a.ndpi", {0: SHARP}, subsampling=subsampling), (114, -18, 420, 450)
    decoded = cv2.imdecode(np.frombuffer(path.read_bytes()[12:], np.uint8), cv2.IMREAD_COLOR_RGB)
    with open_scan(path) as scan:
        assert psnr(scan.read(box, 0, shrink), expected(decoded, box, shrink, 255)) > 46


@pytest.mark.parametrize("shrink", [2, 4, 8, 11, 16, 32, 35])
def test_position_is_kept_through_levels_and_reduced_decoding(tmp_path, shrink):
    plane = np.dstack([np.rint(250 * spot(512, 400, (261.3, 190.6), 30)).astype(np.uint8)] * 3)
    with open_scan(write_ndpi(tmp_path / "a.ndpi", {0: plane}, ("DAPI", 455))) as scan:
        assert centroid(scan.overview(0, shrink), shrink) == pytest.approx((261.3, 190.6), abs=0.5)


def test_planes_beyond_four_gigabytes_are_found(tmp_path, stack):
    far = write_ndpi(tmp_path / "far.ndpi", PLANES, gap_bytes=2**32 - 1000)  # a hole, which takes no space
    with open_scan(far) as scan, open_scan(stack) as near:
        assert all(np.array_equal(scan.overview(plane, 1), near.overview(plane, 1)) for plane in range(3))


def test_giant_plane_opens_and_reads_in_little_memory(tmp_path):
    """Its JPEG header cannot hold the size, and its segment starts pass 4 GB. Only the last rows hold data."""
    columns, rows, real_rows = 33, 9000, 8
    pixels = np.tile(texture(2048, 8 * real_rows), (1, columns, 1))
    # Segments are coded alone, so a narrow picture of them gives the stream of a wide one.
    stream, starts = jpeg_with_restarts(
        pixels.reshape(real_rows, 8, columns, 2048, 3).swapaxes(1, 2).reshape(-1, 2048, 3), 2048
    )
    size = stream.index(b"\xff\xc0") + 5
    holes = np.arange(columns * (rows - real_rows)) * 16_000 + starts[0]
    with (tmp_path / "a.ndpi").open("wb") as file:
        ndpi = NdpiWriter(file)
        file.write(stream[:size] + bytes(4) + stream[size + 4 : starts[0]])
        file.seek(12 + (skipped := len(holes) * 16_000) + starts[0])
        file.write(stream[starts[0] :])
        for depth_nm in range(0, 4400, 400):
            ndpi.describe(
                12, skipped + len(stream), np.append(holes, np.add(starts, skipped)), (67_584, 72_000), 40, depth_nm
            )
    tracemalloc.start()
    with open_scan(tmp_path / "a.ndpi") as scan:
        assert (scan.size_px, scan.planes) == ((67_584, 72_000), 11)
        assert tracemalloc.get_traced_memory()[1] < 1e6
        tracemalloc.stop()
        assert psnr(scan.read((65_000, 71_936, 2000, 64), 10), pixels[:, 65_000:67_000]) > 35


@pytest.mark.parametrize("share", [0, 0.0001, 0.3, 0.9, 0.9999])
def test_truncated_stack_never_opens_with_fewer_planes(stack, share):
    stack.write_bytes(stack.read_bytes()[: int(share * stack.stat().st_size)])
    with pytest.raises(SourceError, match="truncated"):
        open_scan(stack)


def test_zeroed_sector_is_an_error_only_where_it_lies(stack):
    with stack.open("r+b") as file:
        file.seek(1024)
        file.write(bytes(512))
    with open_scan(stack) as scan:
        assert psnr(scan.read(CELLS[0], 1), expected(SHARP, CELLS[0])) > 35
        with pytest.raises(SourceError, match="damaged in plane 1"):
            scan.overview(1, 2)


def test_index_joins_one_file_for_each_channel(tmp_path):
    channels, grey = [("DAPI", 455, 2), ("FITC", 520, 1), ("Cy5", 670, 0)], cv2.GaussianBlur(SHARP[..., 1], (0, 0), 2)
    index = "[NanoZoomer Digital Pathology Image Set]\r\nNoImages=3\r\n"
    for number, (name, wavelength_nm, band) in enumerate(channels):
        plane = np.zeros_like(SHARP)
        plane[..., band] = grey // (number + 1)
        write_ndpi(tmp_path / f"a-{name}.ndpi", {0: plane // 2, 1000: plane}, (name, wavelength_nm))
        index += f"Image{number}=a-{name}.ndpi\r\n"
    (path := tmp_path / "a.ndpis").write_text(index)
    assert (slide_name(str(path)), companion_files(str(path))) == ("a", sorted(map(str, tmp_path.glob("*.ndpi"))))
    with open_scan(path) as scan:
        assert (scan.channels, scan.is_brightfield, scan.planes) == (("DAPI", "FITC", "Cy5"), False, 2)
        assert psnr(scan.overview(1, 1), np.dstack([grey, grey // 2, grey // 3])) > 38
    write_ndpi(tmp_path / "a-Cy5.ndpi", {0: SHARP}, ("Cy5", 670))
    with pytest.raises(SourceError, match="differ in size or depth"):
        open_scan(path)
    (tmp_path / "a-Cy5.ndpi").unlink()
    with pytest.raises(SourceError, match=r"a-Cy5\.ndpi, which must be in the same folder"):
        open_scan(path)


def test_real_fluorescence_is_one_channel_equal_to_openslide_and_tifffile(real_data):
    path = real_data / "slides/ndpi/test3-DAPI-2-(387).ndpi"
    with open_scan(path) as scan, OpenSlide(path) as slide, tifffile.TiffFile(path) as tiff:
        assert (scan.channels, scan.is_brightfield, scan.planes) == (("DAPI 2 (387)",), False, 1)
        assert scan.mpp == pytest.approx(float(slide.properties["openslide.mpp-x"]))
        for level, shrink in zip(tiff.series[0].levels, (1, 2, 4, 8), strict=True):
            assert np.array_equal(scan.overview(0, shrink), level.asarray()[..., 2:])
        region = np.asarray(slide.read_region((1501, 2003), 0, (900, 700)))
        assert np.array_equal(scan.read((1501, 2003, 900, 700), 0), region[..., 2:3])
        assert region[..., 2].mean() > 10 * region[..., :2].mean()
