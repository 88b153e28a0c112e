import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openslide import OpenSlide
from PIL import Image

from raypath.explain.heatmaps import Scale, overlay_png, write_pyramid


def overlay(*arguments):
    return np.asarray(Image.open(io.BytesIO(overlay_png(*arguments))).convert("RGBA")).astype(int)


def pixel(slide, x, y, level=0):
    return slide.read_region((int(x), int(y)), level, (1, 1)).getpixel((0, 0))


def test_the_scale_runs_from_blue_to_red_and_leaves_nearly_even_attention_pale():
    sharp, nearly_even = np.array([0, 0.01, 0.24, 0.75]), np.array([0.245, 0.25, 0.25, 0.255])
    red, _, blue = Scale.of(sharp).colours(sharp).astype(int).T
    assert blue[0] > red[0] + 100
    assert red[-1] > blue[-1] + 100
    assert np.ptp(Scale.of(nearly_even).colours(nearly_even), axis=0).max() < 15


@given(st.integers(3000, 200_000), st.floats(0.3, 3), st.floats(0, 1), st.floats(0, 1))
def test_a_tile_is_painted_where_it_lies_to_within_a_pixel(width_px, aspect, x, y):
    size_px, side_px = np.array([width_px, round(width_px * aspect)]), width_px // 23
    corner = ((size_px - side_px) * (x, y)).astype(int)
    picture_px = 200, round(200 * aspect)
    painted = np.argwhere(overlay(np.array([[*corner, side_px, side_px]]), np.ones(1), size_px, picture_px)[..., 3])
    expected = np.array([corner, corner + side_px]) * picture_px / size_px
    assert np.abs([painted.min(0)[::-1], painted.max(0)[::-1] + 1] - expected).max() <= 0.51


def test_a_hot_tile_shows_through_overlap_and_tiles_off_the_slide_are_left_out():
    boxes = np.array([[10, 10, 20, 20], [0, 0, 20, 20], [20, 20, 20, 20], [-30, 0, 20, 20], [70, 0, 20, 20]])
    picture = overlay(boxes, np.array([0.9, 0.01, 0.01, 0.04, 0.04]), (60, 50), (60, 50))
    assert np.array_equal(np.argwhere(picture[..., 0] > picture[..., 2])[[0, -1]], [[10, 10], [29, 29]])
    assert np.count_nonzero(picture[..., 3]) == 3 * 400 - 2 * 100


def test_openslide_finds_the_hot_corners_on_every_level(tmp_path):
    size_px = 2307, 1111
    boxes = np.array([[x, y, 150, 150] for y in range(0, 962, 120) for x in range(0, 2158, 120)])
    weights = np.full(len(boxes), 0.001)
    weights[[0, -1]] = 0.4
    assert write_pyramid(f"{tmp_path}/map.tif", boxes, weights, size_px, 0.25) == 1
    with OpenSlide(tmp_path / "map.tif") as slide:
        assert (slide.dimensions, slide.level_count) == (size_px, 4)
        assert float(slide.properties["openslide.mpp-x"]) == pytest.approx(0.25)
        for level in range(slide.level_count):
            for row, box in enumerate(boxes[:: len(boxes) - 1]):
                assert pixel(slide, *box[:2] + 75, level) == (205, 15, 30, 255), row
            assert pixel(slide, 1100, 500, level)[2] > 200
            assert pixel(slide, 2280, 500, level)[3] == 0


def test_ten_scores_on_a_huge_slide_take_little_memory(tmp_path):
    size_px = 200_000, 100_000
    boxes = np.array([[n * 22_160, n * 11_050, 512, 512] for n in range(10)])
    weights = np.arange(1.0, 11) ** 4
    tracemalloc.start()
    overlay_png(boxes, weights, size_px, (3072, 1536))
    downsample = write_pyramid(f"{tmp_path}/map.tif", boxes, weights, size_px, 0.25)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50e6
    with OpenSlide(tmp_path / "map.tif") as slide:
        assert tuple(np.multiply(slide.dimensions, downsample)) == size_px
        assert float(slide.properties["openslide.mpp-x"]) == pytest.approx(0.25 * downsample)
        assert pixel(slide, *(boxes[-1, :2] + 256) / downsample) == (205, 15, 30, 255)


def test_no_tiles_and_no_pixel_size_give_a_clear_picture(tmp_path):
    write_pyramid(f"{tmp_path}/map.tif", np.zeros((0, 4), int), np.zeros(0), (300, 200), None)
    with OpenSlide(tmp_path / "map.tif") as slide:
        assert "openslide.mpp-x" not in slide.properties
        assert not np.asarray(slide.read_region((0, 0), 0, (300, 200)))[..., 3].any()
