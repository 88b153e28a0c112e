import numpy as np
import pytest
from pylibCZIrw import czi

from raypath.errors import SourceError
from raypath.slides.scans import open_scan
from tests.slides.scan_files import centroid, expected, noise, shrunk, spot, stretch_czi_tile, write_czi

SCENES = [noise(2, 90, 120, 4), noise(3, 70, 50, 4, seed=1)]
CORNERS = [(-138_240, -4001), (52_003, 9000)]
ZSTD = "zstd1:ExplicitLevel=1"


@pytest.fixture
def two_scenes(tmp_path):
    tiles = [
        (planes[z, ..., channel], corner, {"Z": z, "C": channel}, scene)
        for scene, (planes, corner) in enumerate(zip(SCENES, CORNERS, strict=True))
        for z, channel in np.ndindex(len(planes), 4)
    ]
    names = dict(enumerate(["465", "517", "568", "668"]))
    return write_czi(
        tmp_path / "a.czi", tiles, ZSTD, channel_names=names, scale_x=0.33e-6, scale_y=0.33e-6, scale_z=1e-6
    )


def test_scenes_are_listed_and_never_chosen_silently(two_scenes):
    with pytest.raises(SourceError, match=r"2 scenes \(0: 120 × 90 px; 1: 50 × 70 px\). Set scene"):
        open_scan(two_scenes)


@pytest.mark.parametrize("scene", [0, 1])
def test_each_scene_starts_at_zero_and_keeps_its_channels_planes_and_depth(two_scenes, scene):
    planes = SCENES[scene]
    with open_scan(two_scenes, scene=scene) as scan:
        assert (scan.size_px, scan.mpp, scan.planes_um) == (planes.shape[2:0:-1], 0.33, (0, 1, 2)[: len(planes)])
        assert (scan.channels, scan.dtype, scan.bit_depth) == (("465", "517", "568", "668"), np.uint16, 16)
        assert np.array_equal([scan.overview(plane, 1) for plane in range(scan.planes)], planes)
        box = (-9, 12, 150, 90)
        np.testing.assert_allclose(scan.read(box, 1, 3), expected(planes[1], box, 3), atol=0.51)


@pytest.mark.parametrize(("bands", "dtype", "fill"), [(1, np.uint16, 0), (3, np.uint8, 255), (3, np.uint16, 65_535)])
def test_mosaic_gap_is_the_same_constant_before_and_after_tissue(tmp_path, bands, dtype, fill):
    tile = noise(64, 64, bands, dtype=dtype, top=250)
    with open_scan(write_czi(tmp_path / "a.czi", [(tile, at, None, 0) for at in [(-70, -30), (130, 70)]])) as scan:
        gap, tissue, gap_again = (scan.read((x, 0, 64, 64), 0) for x in (100, 0, 100))
        assert (scan.is_brightfield, scan.mpp, scan.planes_um) == (bands == 3, None, None)
    assert np.array_equal(tissue, tile[..., ::-1])
    assert np.unique([gap, gap_again]).tolist() == [fill]


@pytest.mark.parametrize("factor", [2, 3, 4])
@pytest.mark.parametrize("lead_px", [(0, 0), (7, 13)])
def test_position_is_kept_through_a_pyramid_on_its_own_grid(tmp_path, factor, lead_px):
    """The level is half as bright as level 0, which shows that it was used."""
    corner, centre = (-1001, 333), (500.3, 411.8)
    start = (corner[0] - lead_px[0], corner[1] - lead_px[1])
    full = (60_000 * spot(900, 800, centre, 50)).astype(np.uint16)
    level = shrunk((30_000 * spot(960, 840, np.add(centre, lead_px), 50)).astype(np.uint16), factor)
    path = write_czi(tmp_path / "a.czi", [(full, corner, None, 0), (level, start, None, 0)])
    stretch_czi_tile(path, start, level.shape[::-1], factor)
    with open_scan(path) as scan:
        assert scan.size_px == (900, 800)
        assert np.array_equal(scan.overview(0, 1)[..., 0], full)
        scan.backend.max_cell_px = (101, 77)
        for shrink in (12, 17, 32):
            overview = scan.overview(0, shrink)
            assert centroid(overview, shrink) == pytest.approx(centre, abs=0.25)
            assert overview.sum() * shrink**2 == pytest.approx(full.sum() / 2, rel=0.01)


@pytest.mark.parametrize("factors", [(2, 4, 8), (3, 9)])
def test_level_on_the_scenes_grid_is_copied_exactly(tmp_path, factors):
    levels = {factor: noise(72 // factor + 1, 12_024 // factor + 1, seed=factor) for factor in factors}
    tiles = [(level, (-1001 - factor, 5 - factor), None, 0) for factor, level in levels.items()]
    path = write_czi(tmp_path / "a.czi", [(noise(72, 12_024), (-1001, 5), None, 0), *tiles])
    for factor, (level, corner, _, _) in zip(factors, tiles, strict=True):
        stretch_czi_tile(path, corner, level.shape[::-1], factor)
    with open_scan(path) as scan:
        assert all(np.array_equal(scan.overview(0, factor)[..., 0], levels[factor][1:, 1:]) for factor in factors)


@pytest.mark.parametrize("share", [0.001, 0.3, 0.9, 0.99])
def test_truncated_file_is_refused_on_opening(two_scenes, share):
    two_scenes.write_bytes(two_scenes.read_bytes()[: int(share * two_scenes.stat().st_size)])
    with pytest.raises(SourceError, match="truncated"):
        open_scan(two_scenes, scene=0)


def test_damaged_tile_is_an_error(two_scenes):
    data = bytearray(two_scenes.read_bytes())
    start = data.index(b"\x28\xb5\x2f\xfd")  # the first zstd frame
    data[start : start + 4096] = bytes(4096)
    two_scenes.write_bytes(data)
    with open_scan(two_scenes, scene=0) as scan, pytest.raises(SourceError, match="damaged in plane 0"):
        scan.overview(0, 1)


def test_other_axes_are_refused(tmp_path):
    path = write_czi(tmp_path / "a.czi", [(noise(8, 8), (0, 0), {"T": time}, 0) for time in range(2)])
    with pytest.raises(SourceError, match="2 time points"):
        open_scan(path)
    path.write_bytes(path.read_bytes().replace(b"T\0\0\0", b"H\0\0\0"))
    with pytest.raises(SourceError, match="axis H"):
        open_scan(path)


@pytest.mark.parametrize(
    ("name", "channels", "bit_depth", "planes_um", "times"),
    [
        ("CD_s_1_t_3_c_2_z_5", ("LED555", "LED470"), 14, (0, 0.32, 0.64, 0.96, 1.28), 3),
        ("RGB-8bit", ("red", "green", "blue"), 8, None, 1),
        ("mosaic_test", ("EGFP",), 16, (0,), 1),
        ("tiles_z", ("Ch1", "T PMT"), 8, (0, 4), 1),
    ],
)
def test_real_file_equals_its_library(real_data, name, channels, bit_depth, planes_um, times):
    path = str(real_data / f"slides/czi/{name}.czi")
    for time in range(times):
        with czi.open_czi(path) as file, open_scan(path, time=time) as scan:
            assert (scan.channels, scan.bit_depth, scan.is_brightfield) == (channels, bit_depth, name == "RGB-8bit")
            assert scan.planes_um == pytest.approx(planes_um)
            for z in range(scan.planes):
                parts = [file.read(plane={"Z": z, "C": channel, "T": time})[..., ::-1] for channel in file.pixel_types]
                assert np.array_equal(scan.overview(z, 1), np.dstack(parts))
