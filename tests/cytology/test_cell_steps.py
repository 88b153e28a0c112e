"""Illumination, focus, grouping and the filters."""

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from raypath.cytology.cutting import plan_files
from raypath.cytology.filters import VERDICTS, cell_verdicts
from raypath.cytology.focus import best_focus, focus_scores
from raypath.cytology.illumination import Illumination
from raypath.cytology.views import Sheet, View
from raypath.slides.scans import open_scan
from raypath.storage.cells import CELLS_PER_FILE
from raypath.study.input_settings import ScansInput


def lit_unevenly(spacing_px):
    spots = np.zeros((512, 512))
    spots[spacing_px // 2 :: spacing_px, spacing_px // 2 :: spacing_px] = 1000
    spots = ndimage.maximum_filter(spots, 5)
    return (spots + np.linspace(200, 700, 512)).astype(np.uint16)[..., None], spots > 0


def test_illumination_is_the_published_formula():
    image, _ = lit_unevenly(16)
    plane = image[..., 0].astype(float)
    blurred, covered = (
        ndimage.gaussian_filter(values, 51.2, mode="constant") for values in (plane, np.ones_like(plane))
    )
    detail = plane - blurred / covered
    low = np.percentile(detail, 0.1)
    high = 4 * np.percentile(detail, 99)
    expected = 255 * np.clip((detail - low) / (high - low), 0, 1)
    corrected = Illumination.from_overview(image, (512, 512)).correct(image)[..., 0]
    assert np.abs(corrected - expected).max() < 1.5


def test_a_box_is_corrected_as_it_is_within_the_whole_scan():
    image, _ = lit_unevenly(16)
    light = Illumination.from_overview(image, (512, 512))
    part = light.correct(image[96:200, 304:400], origin=(304, 96))
    np.testing.assert_allclose(part, light.correct(image)[96:200, 304:400].astype(int), atol=1)


def test_cells_do_not_saturate_on_a_slide_that_is_nearly_all_glass():
    image, is_cell = lit_unevenly(128)
    cells = Illumination.from_overview(image, (512, 512)).correct(image)[is_cell]
    assert 40 < cells.min() <= cells.max() < 128


def test_the_focus_score_is_the_weighted_modified_laplacian():
    patch = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    grey = patch.mean(2)
    laplacian = sum(np.abs(2 * grey - np.roll(grey, 1, axis) - np.roll(grey, -1, axis)) for axis in (0, 1))
    weights = np.exp(-((np.indices(grey.shape) - 127.5) ** 2).sum(0) / (2 * 32**2))
    assert focus_scores(patch[None])[0] == pytest.approx(np.average(laplacian, weights=weights), rel=1e-4)


def test_each_cell_gets_its_own_plane_and_a_sharp_neighbour_does_not_decide():
    sharp = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    soft = cv2.GaussianBlur(sharp, (0, 0), 2)
    centre = soft.copy()
    surround = sharp.copy()
    centre[20:44, 20:44] = sharp[20:44, 20:44]
    surround[20:44, 20:44] = soft[20:44, 20:44]
    best = best_focus(np.array([[sharp, soft, surround], [soft, soft, centre], [soft, sharp, soft]]))
    assert best.planes.tolist() == [0, 2, 1]
    np.testing.assert_array_equal(best.pixels, [sharp, sharp, centre])


def test_a_patch_is_cut_through_a_turn_without_being_moved():
    pixels = np.random.default_rng(0).integers(256, size=(40, 40, 4), dtype=np.uint8)
    quarter_turn = np.array([[0.0, -1, 39], [1, 0, 0]])
    np.testing.assert_array_equal(
        Sheet(pixels, quarter_turn).cut(np.array([[5, 9]]), 16)[0], np.rot90(pixels)[9:25, 5:21]
    )


@given(count=st.integers(0, 3000), side_px=st.integers(10, 100_000))
def test_every_nucleus_is_in_exactly_one_small_region_of_one_file(count, side_px):
    nuclei = np.random.default_rng(count).uniform(0, side_px, (count, 2))
    planned = plan_files(nuclei, 256)
    regions = [region for file in planned for region in file]
    assert sorted(tuple(point) for region in regions for point in region) == sorted(map(tuple, nuclei))
    assert all(np.ptp(region, axis=0).max() <= 8 * 256 for region in regions)
    assert all(sum(map(len, file)) <= CELLS_PER_FILE for file in planned)


def test_each_dropped_cell_has_its_reason():
    position = np.mgrid[:10, :4].reshape(2, -1).T * 300.0
    cells = {"position": position, "shift": position / 500 + 30, "focus": np.full((40, 2), 9.0), "tear": np.zeros(40)}
    cells |= {"inside": np.arange(40) != 1, "matched": np.arange(40) != 2}
    cells["shift"][[13, 14], 0] += [9.5, 6]
    cells["tear"][4], cells["focus"][[1, 5], 1], cells["focus"][6, 0] = 2, 1, 0
    verdicts = cell_verdicts(cells, ScansInput(kind="scans", brightfield="a", fluorescence="b"))
    dropped = {cell: VERDICTS[verdict] for cell, verdict in enumerate(verdicts) if verdict}
    assert dropped == {1: "edge", 2: "no_match", 4: "torn", 5: "low_contrast", 13: "disagrees"}


@pytest.mark.parametrize(("glass", "expected"), [(200, [True, False]), (0, [True, True])])
def test_a_patch_over_an_unscanned_gap_is_told_from_one_on_black_glass(glass, expected, tmp_path):
    pixels = np.full((512, 512), glass, np.uint16)
    pixels[::16, ::16], pixels[:, 400:] = 3000, 0
    tifffile.imwrite(tmp_path / "scan.tif", cv2.GaussianBlur(pixels, (9, 9), 1) if glass == 0 else pixels)
    corners = np.array([[300.0, 100], [350, 200]])
    with open_scan(tmp_path / "scan.tif") as scan:
        sheet = View(scan, np.eye(2, 3), Illumination.of(scan)).load(0, corners, 64)
    assert sheet.covers(corners, 64).tolist() == expected
