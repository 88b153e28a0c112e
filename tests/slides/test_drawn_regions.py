import json

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from raypath.errors import SourceError
from raypath.interop import qupath_export
from raypath.slides.drawn_regions import Regions, read_regions
from raypath.slides.readers.scanner import read_scanner, scanner_in
from tests.slides.support import cell_set, glass, plan_of
from tests.slides.tiff_files import write_slide

BOUNDS = (32_752, 109_084, 40_000, 60_000)


def ring(column, row, columns=1, rows=1):
    corners = [(0, 0), (columns, 0), (columns, rows), (0, rows), (0, 0)]
    return [[256 * (column + x), 256 * (row + y)] for x, y in corners]


def feature(*rings, kind="Polygon", top=None, **properties):
    geometry = {"type": kind, "coordinates": list(rings)}
    return {"type": "Feature", "geometry": geometry, "properties": properties} | (top or {})


def collection(*features, **members):
    return {"type": "FeatureCollection", "features": list(features)} | members


@pytest.fixture
def saved(tmp_path):
    def saved(content, encoding="utf-8"):
        (tmp_path / "a.GeoJSON").write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return str(tmp_path / "a.GeoJSON")

    return saved


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    """Bare glass, on which only a mask can keep a tile."""
    path = tmp_path_factory.mktemp("glass") / "a.svs"
    write_slide(path, glass(1400, 900), mpp=0.5)
    return path


RIM = {(column, row) for column in range(3) for row in range(3)} - {(1, 1)}
WHOLE, CENTRE, APART = ring(0, 0, 3, 3), ring(1, 1), ring(4, 0)


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        (collection(feature(WHOLE, CENTRE, objectType="annotation")), RIM),
        (collection(feature(WHOLE, CENTRE, tissue_id=0), crs={"type": "name"}), RIM),
        (feature([WHOLE, CENTRE[::-1]], [APART], kind="MultiPolygon"), RIM | {(4, 0)}),
        ({"type": "Polygon", "coordinates": [[[*point, 0] for point in APART[:-1]]]}, {(4, 0)}),
        ([feature(WHOLE, CENTRE), feature(CENTRE), feature(CENTRE), feature(ring(0, 0))], RIM | {(1, 1)}),
        ([feature(CENTRE, classification={"name": "Ignore*"}), feature(WHOLE, classification="Region*")], RIM),
        ([feature(WHOLE, childObjects=[feature(CENTRE, classification={"names": ["Fold", "Ignore*"]})])], RIM),
        ([feature(CENTRE, object_type="annotation"), feature(APART, object_type="detection")], {(1, 1)}),
        ([feature(CENTRE, top={"id": "PathAnnotationObject"}), feature(APART, top={"id": "PathTileObject"})], {(1, 1)}),
        ([feature(ring(4, 2, 9, 9)), feature([9, 9], [600, 600], kind="LineString")], {(4, 2)}),
    ],
)
def test_drawn_regions_choose_the_tiles(slide, saved, content, cells):
    plan = plan_of(slide, saved(content, "utf-8-sig"), min_tissue=0)
    assert (cell_set(plan), plan.removed["mask"]) == (cells, 15 - len(cells))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (json.dumps(collection(feature(WHOLE)))[:-9], "is not whole GeoJSON"),
        ([feature(WHOLE), feature(APART, kind="polygon")], "'polygon' is not one of its types"),
        ({"regions": []}, "an object lacks 'type'"),
        ("null", "is not whole GeoJSON"),
        ([feature([[0, 0], [1e300, 0], [0, 9]])], "not a pair of numbers"),
        ([feature([[0, 0], ["NaN", 0], [0, 9]])], "not a pair of numbers"),
        (collection(), "has no region"),
        ([feature(WHOLE, classification={"name": "Ignore*"}), feature(5, 5, kind="Point")], "has no region"),
        ([feature(WHOLE), feature(ring(6, 0))], r"1 of the 2 regions .* at \(1536, 0\) px, .* to \(1400, 900\)"),
    ],
)
def test_an_unusable_drawing_is_named_with_its_fault(slide, saved, content, reason):
    with pytest.raises(SourceError, match=reason) as error:
        plan_of(slide, path := saved(content))
    assert f"its mask {path} " in str(error.value)


def test_qupath_counts_from_the_scanned_bounds_both_ways(saved):
    box = np.array([[32_752 + 512, 109_084 + 256, 256, 256]])
    for origin_px, corner in (BOUNDS[:2], [512, 256]), ((0, 0), [33_264, 109_340]):
        written = json.loads(
            qupath_export.collection(qupath_export.tissue(box, origin_px), is_uncropped=origin_px == (0, 0))
        )
        assert np.min(written["features"][0]["geometry"]["coordinates"][0], 0).tolist() == corner
        ((outline,),) = read_regions(saved(written), BOUNDS).wanted
        assert [*outline.min(0), *np.ptp(outline, axis=0)] == box[0].tolist()


def test_uncropped_regions_miss_the_bounds_until_the_file_or_the_setting_says_so(saved):
    square = ring(130, 430)
    with pytest.raises(SourceError, match="set mask_origin: image"):
        read_regions(saved([feature(square)]), BOUNDS)
    assert read_regions(saved([feature(square)]), BOUNDS, "image").wanted[0][0].tolist() == square
    assert read_regions(saved(collection(feature(square, tissue_id=0))), BOUNDS).wanted[0][0].tolist() == square


@given(st.integers(3, 12), st.integers(0, 2**31))
def test_a_mask_marks_the_pixels_whose_centres_shapely_finds_inside(corners, seed):
    points = np.random.default_rng(seed).uniform(-100, 500, (corners, 2))
    x, y = np.meshgrid(np.arange(40) * 10 + 5, np.arange(30) * 10 + 5)
    inside = shapely.contains_xy(shapely.make_valid(shapely.Polygon(points)), x, y)
    assert np.array_equal(Regions([[points]], []).mask((400, 300), (40, 30)), inside)


@given(st.integers(0, 2**31), st.floats(20, 600))
def test_outlines_are_valid_and_cover_just_their_tiles(seed, side_px):
    kept = np.random.default_rng(seed).random((9, 7)) < 0.6
    corners = np.argwhere(np.ones_like(kept)) * side_px
    boxes = np.rint(np.hstack([corners, np.full_like(corners, side_px)])).astype(int)
    polygons = [
        shapely.geometry.shape(outline["geometry"]) for outline in qupath_export.tissue(boxes[kept.ravel()], (0, 0))
    ]
    assert shapely.is_valid(polygons).all()
    assert np.array_equal(shapely.contains_xy(shapely.union_all(polygons), corners + side_px / 2), kept.ravel())
    assert shapely.area(polygons).sum() == pytest.approx(kept.sum() * side_px**2, rel=2 / side_px)


def test_a_scanner_is_named_only_by_what_the_header_holds(slide, tmp_path):
    write_slide(tmp_path / "a.tif", glass(256, 256), mpp=0.5)
    assert (read_scanner(str(slide)), read_scanner(str(tmp_path / "a.tif"))) == ("aperio", "")
    generic = {"openslide.vendor": "generic-tiff", "tiff.Make": "Maker ", "tiff.Model": "One"}
    assert scanner_in(generic) == "Maker One"


def test_real_scanners_are_named(real_data):
    names = ("svs/cmu-1-small-region.svs", "ndpi/test3-DAPI-2-(387).ndpi")
    found = [read_scanner(str(real_data / "slides" / name)) for name in names]
    assert found == ["aperio CPAPERIOCS", "hamamatsu C9600-12 950291"]
