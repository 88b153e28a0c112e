import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from raypath.demo.slides import draw_slide
from raypath.slides.coordinates import Level, tile_grid
from raypath.slides.opening import open_slide
from raypath.slides.options import Tiling
from raypath.slides.planning import plan_tiles
from tests.slides.support import READERS, UNFILTERED, all_tiles, glass, open_with, psnr, read_stacked
from tests.slides.tiff_files import write_slide


@given(
    size=st.tuples(st.integers(2000, 200_000), st.integers(2000, 200_000)),
    mpp=st.floats(0.1, 0.6),
    target=st.floats(0.5, 4),
    tile=st.sampled_from([224, 256, 512]),
    rounding=st.sampled_from([np.floor, np.ceil]),
)
def test_tiles_have_the_stated_size_abut_and_fill_the_slide(size, mpp, target, tile, rounding):
    levels = [Level.of(tuple(int(rounding(side / factor)) for side in size), size) for factor in (1, 4, 16)]
    assert [level.downsample for level in levels] == [(1, 1), (4, 4), (16, 16)]
    grid = tile_grid(levels, (mpp, mpp), Tiling(mpp=target, tile=tile))
    first, second, beyond = grid.boxes(np.array([(0, 0), (1, 1), grid.shape]))
    assert first[2:] * mpp == pytest.approx([tile * target] * 2, rel=0.00501)
    assert second[:2].tolist() == first[2:].tolist()
    assert (beyond[:2] < np.add(size, grid.level.downsample)).all()
    assert (beyond[:2] + beyond[2:] > size).all()


def test_level_with_an_uneven_factor_keeps_it():
    assert Level.of((4000, 2000), (10_000, 5000)).downsample == (2.5, 2.5)


def test_level_slightly_coarser_than_asked_for_still_serves():
    levels = [Level.of(size, (40_003, 30_001)) for size in [(40_003, 30_001), (10_000, 7500)]]
    assert tile_grid(levels, (0.2527, 0.2527), Tiling(mpp=1)).level_index == 1
    assert tile_grid(levels, (0.2527, 0.2527), Tiling(mpp=0.9)).level_index == 0


@pytest.mark.parametrize(
    "mpp_xy", [(0.234, 0.234), (0.265, 0.265), (0.33, 0.33), (0.5, 0.5), (0.55, 0.55), (0.25, 0.4)]
)
def test_100_micrometres_are_200_pixels_whatever_the_scanner(tmp_path, mpp_xy):
    pixels = glass(600, 600, 255)
    pixels[20 : 20 + round(100 / mpp_xy[1]), 20 : 20 + round(100 / mpp_xy[0])] = 0
    resolution = tuple(10_000 / mpp for mpp in mpp_xy)
    write_slide(tmp_path / "a.tiff", pixels, mpp=None, resolution=resolution, resolutionunit="centimeter")
    with open_slide(str(tmp_path / "a.tiff")) as slide:
        darkness = 1 - all_tiles(slide).pixels[0, ..., 1] / 255
    assert [darkness[128].sum(), darkness[:, 128].sum()] == pytest.approx([200, 200], abs=1)


@pytest.mark.parametrize("seed", range(3))
def test_same_tissue_at_20x_and_40x_gives_the_same_tiles(tmp_path, seed):
    draw_slide(tmp_path / "drawn.svs", crowded=True, rng=np.random.default_rng(seed), mpp=0.25)
    fine = tifffile.imread(tmp_path / "drawn.svs")
    coarse = cv2.resize(fine, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    write_slide(tmp_path / "40x.svs", fine, mpp=0.25, downsamples=(1, 4, 16), quality=98)
    write_slide(tmp_path / "20x.svs", coarse, mpp=0.5, quality=98, subsampling=(1, 1))
    with open_slide(str(tmp_path / "40x.svs")) as high, open_slide(str(tmp_path / "20x.svs")) as low:
        at_40x, at_20x = (read_stacked(slide, Tiling(), plan_tiles(slide, Tiling()).cells) for slide in (high, low))
    assert len(at_20x.boxes) >= 8
    assert np.array_equal(at_40x.boxes, 2 * at_20x.boxes)
    assert psnr(at_40x.pixels, at_20x.pixels) > 40


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("level_px", [1024, 1025])
def test_marker_in_the_far_corner_stays_put_on_a_rounded_level(tmp_path, reader, level_px):
    base = glass(4099, 4099, 255)
    base[4000:4016, 4040:4056] = 0
    level = cv2.resize(base, (level_px, level_px), interpolation=cv2.INTER_AREA)
    with tifffile.TiffWriter(tmp_path / "a.tiff") as tiff:
        tiff.write(base, tile=(256, 256), compression="jpeg", metadata=None)
        tiff.write(level, tile=(256, 256), compression="jpeg", metadata=None, subfiletype=1)
    tiling = UNFILTERED.model_copy(update={"mpp": 1.0})
    with open_with(reader, tmp_path / "a.tiff", 0.25) as slide:
        assert slide.grid(tiling).level_index == 1
        tiles = all_tiles(slide, tiling)
        alone = read_stacked(slide, tiling, np.array([[3, 3]]))
    assert tiles.boxes[-1].tolist() == [3072, 3072, 1024, 1024]
    assert np.array_equal(alone.pixels[0], tiles.pixels[-1])
    moments = cv2.moments(255 - tiles.pixels[-1, ..., 1])
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
    assert centre == pytest.approx((np.array([4048, 4008]) - 3072) / 4, abs=1)
