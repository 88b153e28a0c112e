import io
import tracemalloc

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from raypath.demo.slides import draw_slide
from raypath.errors import SourceError
from raypath.slides.opening import open_slide
from raypath.slides.options import Tiling
from raypath.slides.planning import plan_tiles
from raypath.slides.thumbnail import draw_thumbnail
from tests.slides.support import (
    PINK,
    READERS,
    area_averaged,
    cell_set,
    empty_stored_tiles,
    glass,
    open_with,
    plan_of,
    read_stacked,
    texture,
    write_bounded,
    write_streams,
    zero_stored_tile,
)
from tests.slides.tiff_files import write_slide

# Drawn at 2 µm/px, so that a 64 px tile covers the default 128 µm.
COARSE = {"mpp": 2, "tile": 64}
INKS = {"green": (45, 140, 100), "blue": (45, 90, 200), "black": (45, 45, 50)}


def square(column, row, side):
    return {(column + x, row + y) for x in range(side) for y in range(side)}


@pytest.fixture
def three_tissues(tmp_path):
    """A dark blob, a barely tinted one and a thin-walled honeycomb, on noisy and unevenly lit glass."""
    pixels = glass(1408, 512)
    pixels[128:384, 64:320] = (110, 50, 130)
    pixels[128:384, 512:768] = (240, 232, 239)
    for offset in range(0, 257, 64):
        pixels[128:384, 991 + offset] = pixels[127 + offset, 991:1248] = PINK
    noise = np.random.default_rng(0).normal(0, 3, pixels.shape) + np.linspace(-4, 4, 512)[:, None, None]
    write_slide(tmp_path / "a.svs", np.clip(pixels + noise, 0, 255).astype(np.uint8), mpp=2)
    return tmp_path / "a.svs"


def test_dark_faint_and_fatty_tissue_are_all_kept(three_tissues):
    fat = {(column, row) for column in range(15, 20) for row in range(2, 6)}
    under_top_wall = {(column, 1) for column in range(15, 20)}
    kept = cell_set(plan_of(three_tissues, **COARSE))
    assert kept - under_top_wall == square(1, 2, 4) | square(8, 2, 4) | fat


def test_fat_is_dropped_when_holes_are_not_filled(three_tissues):
    kept = cell_set(plan_of(three_tissues, **COARSE, fill_holes_um=0, min_tissue=0.5))
    assert kept == square(1, 2, 4) | square(8, 2, 4)


@pytest.mark.parametrize("ink", INKS.values(), ids=INKS)
def test_pen_is_removed_on_glass_and_on_tissue(tmp_path, ink):
    pixels = glass(512, 512)
    pixels[:256] = texture(512, 256)
    pixels[:, 136:184] = pixels[:, 136:184] / 255 * ink
    write_slide(tmp_path / "a.svs", pixels, mpp=2)
    plan = plan_of(tmp_path / "a.svs", **COARSE)
    assert cell_set(plan) == {(column, row) for column in range(8) for row in range(4) if column != 2}
    assert plan.removed["pen"] == 8
    assert plan.ink_fraction == pytest.approx(48 * 512 / (512 * 256 + 48 * 256), abs=0.04)
    assert plan_of(tmp_path / "a.svs", **COARSE, remove_pen=False).removed["pen"] == 0


@pytest.mark.parametrize(
    "colour",
    [(60, 30, 105), (80, 65, 150), (190, 35, 50), (75, 45, 25), (125, 135, 185)],
    ids=["dense nuclei", "blue nuclei", "blood", "DAB", "counterstain"],
)
def test_strong_stains_are_not_pen_even_with_no_glass_in_view(tmp_path, colour):
    write_slide(tmp_path / "a.svs", texture(256, 256, colour), mpp=2)
    plan = plan_of(tmp_path / "a.svs", **COARSE)
    assert (len(plan.cells), plan.ink_fraction) == (16, 0)


@pytest.mark.parametrize("reader", READERS)
def test_transparent_area_is_unscanned_not_tissue(tmp_path, reader):
    rgba = np.zeros((320, 640, 4), np.uint8)
    rgba[:, :192] = (225, 224, 226, 255)
    rgba[64:128, 64:128, :3] = PINK
    tifffile.imwrite(tmp_path / "a.tiff", rgba, tile=(256, 256), photometric="rgb", extrasamples=["unassalpha"])
    with open_with(reader, tmp_path / "a.tiff", 2) as slide:
        plan = plan_tiles(slide, Tiling(**COARSE))
    assert cell_set(plan) == {(1, 1)}
    assert plan.removed == {"unscanned": 35, "background": 14, "pen": 0}


def test_boxes_of_a_bounded_slide_are_openslides_coordinates(tmp_path):
    write_bounded(tmp_path / "a.scn", texture(512, 512), (1280, 768), (2048, 2048))
    with open_slide(str(tmp_path / "a.scn")) as slide:
        assert (slide.reader, slide.mpp, slide.bounds_px) == ("openslide", 0.5, (1280, 768, 512, 512))
        plan = plan_tiles(slide, Tiling())
        tiles = read_stacked(slide, Tiling(), plan.cells)
    assert (cell_set(plan), plan.removed["unscanned"]) == (square(5, 3, 2), 60)
    assert np.array_equal(tiles.pixels, area_averaged(tmp_path / "a.scn", tiles.boxes))


def test_tiles_left_out_of_a_sparse_tiff_are_unscanned(tmp_path):
    write_slide(tmp_path / "a.svs", texture(1024, 512), mpp=0.5, stored_tile_px=64, downsamples=(1, 4))
    empty_stored_tiles(tmp_path / "a.svs", {row * 16 + column for column, row in square(0, 0, 4)})
    empty_stored_tiles(tmp_path / "a.svs", {0}, level=1)
    plan = plan_of(tmp_path / "a.svs")
    assert (len(plan.cells), plan.removed["unscanned"]) == (7, 1)


@pytest.mark.parametrize(
    "damage", [lambda path: zero_stored_tile(path, 0, 1), lambda path: empty_stored_tiles(path, {0}, 1)]
)
def test_damage_in_the_pyramid_loses_no_tissue(tmp_path, damage):
    write_slide(tmp_path / "a.svs", texture(2048, 512), mpp=0.5)
    damage(tmp_path / "a.svs")
    assert len(plan_of(tmp_path / "a.svs").cells) == 16


@pytest.mark.parametrize(
    ("pixels", "responsible"),
    [(glass(600, 600), "background"), (glass(600, 600, INKS["green"]), "pen"), (texture(200, 200), None)],
    ids=["blank", "all ink", "smaller than a tile"],
)
def test_empty_plan_is_a_result_that_names_the_filter(tmp_path, pixels, responsible):
    write_slide(tmp_path / "a.svs", pixels, mpp=0.5)
    with open_slide(str(tmp_path / "a.svs")) as slide:
        plan = plan_tiles(slide, Tiling())
        tiles = read_stacked(slide, Tiling(), plan.cells)
    assert (plan.cells.shape, plan.block.shape) == ((0, 2), (0,))
    assert (tiles.pixels.shape, tiles.boxes.shape) == ((0, 256, 256, 3), (0, 4))
    assert plan.removed.get(responsible, 0) == plan.grid_tiles
    assert draw_thumbnail(plan.overview, slide.size_px, tiles.boxes).startswith(b"\xff\xd8")


def test_blurred_slide_is_emptied_by_the_focus_filter_and_says_so(tmp_path):
    write_slide(tmp_path / "a.svs", cv2.GaussianBlur(texture(512, 512), None, 4), mpp=0.5)
    with open_slide(str(tmp_path / "a.svs")) as slide:
        assert read_stacked(slide, Tiling(), plan_tiles(slide, Tiling()).cells).removed["out_of_focus"] == 4


@pytest.mark.parametrize(("scale", "mode"), [(1, "L"), (50, "1"), (300, "RGBA")])
def test_users_mask_replaces_tissue_finding(tmp_path, scale, mode):
    write_slide(tmp_path / "a.svs", np.hstack([texture(256, 128), glass(256, 128)]), mpp=2)
    mask = np.zeros((2, 8), np.uint8)
    mask[0, 1] = mask[1, 6] = 255 if mode == "1" else 1
    Image.fromarray(mask.repeat(scale, axis=0).repeat(scale, axis=1)).convert(mode).save(tmp_path / "mask.png")
    plan = plan_of(tmp_path / "a.svs", tmp_path / "mask.png", **COARSE)
    assert (cell_set(plan), plan.removed["mask"]) == ({(1, 0), (6, 1)}, 14)


def test_unusable_mask_is_refused(tmp_path):
    write_slide(tmp_path / "a.svs", texture(512, 256), mpp=0.5)
    Image.new("L", (50, 100)).save(tmp_path / "turned.png")
    for name, cause in [("turned.png", "not the shape"), ("absent.png", "cannot be read")]:
        with pytest.raises(SourceError, match=cause):
            plan_of(tmp_path / "a.svs", tmp_path / name)


def test_blocks_are_numbered_squares_of_neighbours(three_tissues):
    with open_slide(str(three_tissues)) as slide:
        plan = plan_tiles(slide, Tiling(**COARSE), block_side=3)
    assert plan.cells.dtype == plan.block.dtype == np.int32
    assert len(set(plan.block)) == plan.block.max() + 1 == len({(x // 3, y // 3) for x, y in cell_set(plan)})
    assert all((np.ptp(plan.cells[plan.block == block], axis=0) < 3).all() for block in set(plan.block))


def test_gigapixel_slide_without_a_pyramid_is_planned_in_bounded_memory(tmp_path):
    blank, pink = (imagecodecs.jpeg8_encode(glass(1024, 1024, colour)) for colour in ((242, 242, 242), PINK))
    streams = [blank] * (32 * 32 - 1) + [pink]
    write_streams(tmp_path / "a.svs", streams, (32_768, 32_768), tile=1024, description="Aperio-style\n|MPP = 0.25")
    tracemalloc.start()
    plan = plan_of(tmp_path / "a.svs")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 150e6
    assert plan.overview.shape == (2048, 2048, 3)
    assert cell_set(plan) == square(62, 62, 2)


@pytest.mark.parametrize("name", ["cmu-1-small-region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
def test_planning_keeps_what_the_edge_filter_alone_would_on_real_slides(real_data, name):
    with open_slide(str(real_data / "slides/svs" / name), mpp=0.5) as slide:
        plan = plan_tiles(slide, Tiling())
        skipped = np.array(sorted(set(map(tuple, slide.grid(Tiling()).cells().tolist())) - cell_set(plan)))
        missed = read_stacked(slide, Tiling(edge_threshold=15, min_focus=0), skipped)
    assert len(skipped) > 0.2 * plan.grid_tiles
    assert (len(missed.boxes), plan.removed["pen"]) == (0, 0)


def test_thumbnail_dims_all_but_the_kept_tiles():
    jpeg = draw_thumbnail(glass(300, 100), (30_000, 10_000), np.array([[27_000, 7000, 2000, 2000]]))
    brightness = np.asarray(Image.open(io.BytesIO(jpeg)).convert("L"))
    rows, columns = np.nonzero(brightness > 220)
    assert (columns.min(), columns.max(), rows.min(), rows.max()) == pytest.approx((270, 289, 70, 89), abs=1)


@pytest.mark.parametrize("seed", range(8))
def test_demo_slide_has_crowded_tiles_only_when_asked(tmp_path, seed):
    crowded, mpp = bool(seed % 2), 0.5 if seed < 6 else 0.25
    draw_slide(tmp_path / "a.svs", crowded=crowded, rng=np.random.default_rng(seed), mpp=mpp)
    with open_slide(str(tmp_path / "a.svs")) as slide:
        tiles = read_stacked(slide, Tiling(), plan_tiles(slide, Tiling()).cells).pixels
    crowded_share = ((tiles[..., 0] < 110).mean(axis=(1, 2)) > 0.2).mean()
    assert 8 <= len(tiles) <= 12
    assert 1 / 3 <= crowded_share <= 1 / 2 if crowded else crowded_share == 0
