"""What the default filters keep and drop, from planning to the last tile read."""

import hashlib

import cv2
import numpy as np
import pytest
import tifffile

from benchmarks.slides import tissue_filters
from benchmarks.slides.tissue_filters import FILTERS, STAINS, kept_masks, read_fields, read_picture
from raypath.models.saving.migration import migrated_card
from raypath.slides.opening import open_slide
from raypath.slides.options import Tiling
from raypath.slides.planning import plan_tiles
from raypath.slides.tiles import read_tiles
from tests.slides.support import PINK, cell_set, glass, plan_of
from tests.slides.tiff_files import write_slide

COARSE = Tiling(mpp=1, tile=128)
WHITE = (255, 255, 255)
INKS = {"green": (45, 140, 100), "blue": (30, 60, 190), "black": (45, 45, 50), "red": (215, 30, 50)}
STAIN_COLOURS = {
    "H&E": PINK,
    "marker-negative": (238, 238, 242),
    "grey": (240, 240, 240),
    "trichrome": (50, 100, 190),
    "Alcian blue": (60, 165, 200),
    "light green": (60, 150, 130),
    "toluidine blue": (35, 45, 150),
    "dark DAB": (70, 40, 22),
    "silver": (55, 55, 58),
    "blood": (200, 35, 50),
}


def section(width, height, colour=PINK):
    """Cells and gaps of a few µm, drawn at 1 µm/px on white."""
    grain = np.random.default_rng(0).standard_normal((height // 3 + 1, width // 3 + 1), np.float32)
    thickness = (1 + 0.45 * cv2.resize(grain, (width, height), interpolation=cv2.INTER_CUBIC)).clip(0)
    return 255 * (np.float32(colour) / 255) ** thickness[..., None]


def lit(pixels, light=(242, 241, 243), noise=2):
    grain = np.random.default_rng(1).normal(0, noise, (*pixels.shape[:2], 1))
    return (pixels * np.divide(light, 255) + grain).clip(0, 255).astype(np.uint8)


def framed(pixels, margin=256):
    return np.pad(pixels, ((margin, margin), (margin, margin), (0, 0)), constant_values=255)


def cells(columns, rows):
    return {(column, row) for column in columns for row in rows}


def kept_cells(pixels, tiling=COARSE):
    [kept] = kept_masks(pixels, 1, [tiling])
    return {(column, row) for row, column in np.argwhere(kept[::128, ::128]).tolist()}


def planned(tmp_path, pixels):
    write_slide(tmp_path / "a.svs", pixels, mpp=1)
    return plan_of(tmp_path / "a.svs", mpp=1, tile=128)


@pytest.mark.parametrize("stain", ["H&E", "silver"])
def test_black_filler_is_unscanned_and_takes_no_tissue_with_it(tmp_path, stain):
    plan = planned(tmp_path, np.pad(lit(section(384, 384, STAIN_COLOURS[stain])), ((384, 384), (384, 384), (0, 0))))
    assert cell_set(plan) == cells(range(3, 6), range(3, 6))
    assert (plan.removed["unscanned"], plan.ink_fraction) == (72, 0)


@pytest.mark.parametrize("exposure", [0.55, 0.6, 0.7, 0.8])
def test_underexposed_tissue_is_no_pen(tmp_path, real_data, exposure):
    skin = tifffile.imread(real_data / "slides/svs/cmu-1-small-region.svs", key=0)[1024:2048, 768:1792]
    pixels = np.pad(skin, ((512, 512), (512, 512), (0, 0)), constant_values=240)
    write_slide(tmp_path / "a.svs", (pixels * exposure).astype(np.uint8), mpp=0.5)
    assert cell_set(plan_of(tmp_path / "a.svs")) == cells(range(2, 6), range(2, 6))


@pytest.mark.parametrize("colour", STAIN_COLOURS.values(), ids=STAIN_COLOURS)
def test_every_stain_is_kept_alone_as_a_core_and_as_a_band(colour):
    assert kept_cells(lit(section(384, 384, colour))) == cells(range(3), range(3))
    assert kept_cells(lit(framed(section(768, 128, colour), 128))) == cells(range(1, 7), [1])
    across_other_tissue = section(768, 384)
    across_other_tissue[128:256] = section(768, 128, colour)
    assert kept_cells(lit(across_other_tissue)) == cells(range(6), range(3))


def test_marker_negative_tissue_is_kept_beside_positive():
    halves = np.hstack([section(256, 256, STAIN_COLOURS[name]) for name in ("marker-negative", "dark DAB")])
    assert kept_cells(lit(framed(halves))) == cells(range(2, 6), range(2, 4))


@pytest.mark.parametrize("stain", ["H&E", "marker-negative", "grey"])
@pytest.mark.parametrize(
    ("light", "noise"), [(WHITE, 0), (WHITE, 2), ((223, 215, 213), 4), ((235, 225, 180), 2), ((190, 205, 230), 2)]
)
def test_glass_of_any_tint_is_not_even_read(tmp_path, stain, light, noise):
    plan = planned(tmp_path, lit(framed(section(256, 256, STAIN_COLOURS[stain])), light, noise))
    assert cell_set(plan) == cells((2, 3), (2, 3))


@pytest.mark.parametrize("unevenness", ["dark corners", "gradient", "drifting tint"])
def test_unevenly_lit_glass_is_not_tissue(tmp_path, unevenness):
    x, y = np.meshgrid(*[np.linspace(-1, 1, 1024)] * 2)
    light = {
        "dark corners": 245 - 25 * (x**2 + y**2)[..., None],
        "gradient": 220 + 25 * x[..., None],
        "drifting tint": 230 + y[..., None] * (10, 0, -10),
    }[unevenness]
    plan = planned(tmp_path, lit(framed(section(256, 256, STAIN_COLOURS["marker-negative"]), 384), light))
    assert cell_set(plan) == cells((3, 4), (3, 4))


@pytest.mark.parametrize("filler", [255, 240, 0])
def test_scanners_filler_is_neither_the_glass_nor_tissue(filler):
    scanned = lit(framed(section(256, 256, STAIN_COLOURS["marker-negative"]), 200), (226, 222, 216))
    pixels = np.pad(scanned, ((312, 312), (312, 312), (0, 0)), constant_values=filler)
    assert kept_cells(pixels) == cells((4, 5), (4, 5))


def test_pale_tissue_that_is_flat_in_the_overview_is_not_taken_for_glass(tmp_path):
    pixels = glass(512, 512, (228, 228, 232))
    pixels[1::4, 1::4] = pixels[2::4, 1::4] = (170, 170, 200)
    assert cell_set(planned(tmp_path, framed(pixels))) == cells(range(2, 6), range(2, 6))


@pytest.mark.parametrize("ink", INKS.values(), ids=INKS)
@pytest.mark.parametrize("stain", [PINK, (225, 225, 238)], ids=["H&E", "marker-negative"])
def test_pen_is_dropped_where_it_crosses_tissue_and_glass(ink, stain):
    pixels = np.vstack([section(640, 512, stain), glass(640, 256, WHITE)])
    pixels[:, 272:368] *= np.float32(ink) / 255
    assert kept_cells(lit(pixels)) == cells((0, 1, 3, 4), range(4))


def test_black_pen_is_dropped_from_a_blue_stain():
    pixels = section(640, 768, (110, 160, 210))
    pixels[:, 272:368] *= np.float32(INKS["black"]) / 255
    assert kept_cells(lit(pixels)) == cells((0, 1, 3, 4), range(6))


def test_dot_and_pale_stroke_on_glass_are_pen(tmp_path):
    pixels = glass(768, 512)
    cv2.circle(pixels, (192, 256), 140, INKS["blue"], cv2.FILLED)
    cv2.line(pixels, (600, 0), (640, 512), (140, 210, 190), thickness=80)
    plan = planned(tmp_path, pixels)
    assert (len(plan.cells), plan.removed["pen"] > 12) == (0, True)


def test_fine_stroke_beside_the_slides_edge_is_pen(tmp_path):
    pixels = glass(640, 512)
    cv2.line(pixels, (590, 50), (600, 460), INKS["black"], thickness=45)
    plan = planned(tmp_path, pixels)
    assert (len(plan.cells), plan.removed["pen"]) == (0, 4)


def test_released_recipe_gives_the_tiles_that_it_gave(tmp_path):
    """The expected boxes, counts and digest are what the released version gave for this slide and these settings."""
    pixels = glass(1536, 768)
    grain = np.random.RandomState(0).randint(-30, 31, (768, 1536, 1))
    for column, colour in enumerate([PINK, (50, 100, 190), PINK, (200, 200, 210), (60, 30, 105)]):
        part = np.s_[:512, 256 * column : 256 * (column + 1)]
        pixels[part] = (colour + grain[part] // (12 if column == 3 else 1)).clip(0, 255)
    pixels[256:, 1290:1500] = (223, 215, 205)
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(256, 256), compression="zlib")
    stored = {"kind": "slide", "mpp": 0.5, "tile": 128, "min_tissue": 0.1, "remove_pen": True, "edge_threshold": 15}
    card = migrated_card({"format": 1, "settings": {}, "recipes": {"slide": {"settings": stored}}})
    settings = card["recipes"]["slide"]["settings"]
    tiling = Tiling(**{key: settings[key] for key in Tiling.model_fields if key in settings})
    with open_slide(str(tmp_path / "a.tif"), mpp=0.5) as slide:
        plan = plan_tiles(slide, tiling)
        tiles = read_tiles(slide, tiling, plan.cells)
    removed = {name: count for name, count in (plan.removed | tiles.removed).items() if count}
    digest = hashlib.sha256(tiles.boxes.tobytes() + np.stack(tiles.pixels).tobytes()).hexdigest()[:16]
    assert (len(tiles.boxes), removed, digest) == (
        16,
        {"background": 20, "pen": 18, "edge_filter": 18},
        "6d9c28e337266e3b",
    )


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["alone", "on glass"])
@pytest.mark.parametrize("stain", ["H&E", "faded to a third", "turned blue"])
def test_real_fields_are_kept_and_their_glass_is_not(real_data, stain, layout):
    shares = tissue_filters.shares_kept(read_fields(real_data), STAINS[stain], layout, [Tiling()])
    tissue_kept, glass_kept = shares[:, 0].mean(axis=0)
    assert len(shares) == 44
    assert tissue_kept >= 0.98
    assert glass_kept <= 0.01


@pytest.mark.parametrize("name", tissue_filters.PEN_MPP)
def test_real_pen_is_dropped_and_the_tissue_beside_it_is_kept(real_data, name):
    dropped, lost = tissue_filters.pen_shares(real_data, name, FILTERS["default"])
    assert dropped >= {"pen_black": 0.95, "pen_green": 0.9, "pen_red": 0.5}[name]
    assert lost <= 0.01


def test_real_ihc_and_papanicolaou_are_kept(real_data):
    ihc_and_haematoxylin = read_picture(real_data / "ihc-fluorescence/Lung1.png")[:, :1024]
    pap_cells = read_picture(min((real_data / "oralscreen-cells/smear").glob("*.jpg")))
    grey_pap = read_picture(real_data / "isbi2015-pap-zstack/frame011.png")
    for pixels in (ihc_and_haematoxylin, pap_cells, grey_pap):
        assert kept_masks(pixels, 0.5, [Tiling()])[0].all()


@pytest.mark.parametrize("name", ["no-tissue-green-pen", "no-tissue-red-pen"])
def test_real_pen_on_glass_gives_no_tile(real_data, name):
    assert not kept_masks(read_picture(real_data / f"he-artefacts/pen-tiles/{name}.jpg"), 0.5, [Tiling()])[0].any()
