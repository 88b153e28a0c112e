import json

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.cytology.serial_sections import EOSIN, HAEMATOXYLIN, next_section, smooth_noise
from raypath.commands.register import register
from raypath.cytology.registration.edges import pixel_grid
from raypath.cytology.registration.geometry import distances, fit_similarity, shift, turn
from raypath.cytology.registration.overviews import Overview
from raypath.cytology.registration.rigid import MIN_CONFIDENCE, align_images, align_overviews
from raypath.cytology.registration.shapes import match_shapes


def tissue(seed, side_px=240, lobes=0.2):
    """H&E-like tissue on glass, with lumens and nests of nuclei. Without `lobes` it is a round core."""
    rng, shape = np.random.default_rng(seed), (side_px, side_px)
    radii = np.linalg.norm(pixel_grid(*shape) - side_px / 2, axis=2) / (0.38 * side_px)
    inside = (radii < 1 + lobes * smooth_noise(shape, side_px / 12, rng)) & (smooth_noise(shape, side_px / 40, rng) < 1)
    nuclei = (smooth_noise(shape, 1, rng) + smooth_noise(shape, side_px / 30, rng)).clip(0, 2) / 2
    density = inside[..., None] * (nuclei[..., None] * HAEMATOXYLIN + 0.5 * np.array(EOSIN))
    return (242 * np.exp(-density)).astype(np.uint8)


def section_after(image, seed, bend=0.01):
    return next_section(image, np.random.default_rng(seed), blur=0.015, bend=bend)


@given(st.floats(-3, 3), st.floats(0.5, 2), st.integers(0, 99))
def test_a_similarity_is_recovered_from_the_points_that_have_weight(radians, zoom, seed):
    rng, truth = np.random.default_rng(seed), shift((40, -7)) @ turn(radians, zoom)
    sources, weights = rng.uniform(0, 99, (9, 2)), rng.uniform(0.1, 1, 9)
    targets = cv2.transform(sources[None], truth[:2])[0]
    targets[0], weights[0] = targets[0] + (3, 4), 0
    assert fit_similarity(sources, targets, weights) == pytest.approx(truth)
    assert fit_similarity(sources, targets, weights, zoom=1)[:2, :2] == pytest.approx(turn(radians)[:2, :2])
    assert distances(truth, sources, targets) == pytest.approx([5] + [0] * 8, abs=1e-6)


@pytest.mark.parametrize(("seed", "lobes"), [(0, 0.2), (1, 0.2), (2, 0), (3, 0)])
def test_the_next_section_is_placed_within_the_stated_error(seed, lobes):
    fixed = tissue(seed, lobes=lobes)
    section = section_after(fixed, seed)
    found = match_shapes(fixed, section.pixels, section.scale)
    assert found.confidence >= MIN_CONFIDENCE
    assert section.error_px(found.pose) < 2.4
    nine_tenths_px = np.quantile(section.distances_px(found.pose), 0.9)
    assert nine_tenths_px < found.error_px < 3 * nine_tenths_px
    assert np.hypot(*found.pose[:2, 0]) == pytest.approx(section.scale)


def test_a_dark_field_section_is_found_in_the_corner_of_a_wide_canvas():
    fixed = tissue(4)
    section = section_after(fixed, 4)
    glow = (250 - section.pixels.mean(2, keepdims=True)).clip(0)
    moving = np.pad(glow, ((0, 500), (0, 900), (0, 0)), constant_values=np.median(glow))
    found = match_shapes(fixed, moving, section.scale)
    assert found.confidence >= MIN_CONFIDENCE
    assert section.error_px(found.pose) < 2.4


def test_a_section_that_shrank_gets_its_true_scale():
    fixed = tissue(5)
    section = section_after(fixed, 5, bend=0.003)
    found = match_shapes(fixed, section.pixels, 1.06 * section.scale)
    assert found.confidence >= MIN_CONFIDENCE
    assert np.hypot(*found.pose[:2, 0]) == pytest.approx(section.scale, rel=0.02)


@pytest.mark.parametrize("lobes", [0.2, 0], ids=["sections", "round cores"])
@pytest.mark.parametrize("seed", [6, 7])
def test_the_shapes_of_other_tissue_do_not_match(seed, lobes):
    section = section_after(tissue(seed, lobes=lobes), seed)
    assert match_shapes(tissue(seed + 10, lobes=lobes), section.pixels, section.scale).confidence < MIN_CONFIDENCE


def test_the_error_tells_how_much_one_section_is_bent():
    fixed = tissue(8)
    bending = np.dstack([smooth_noise(fixed.shape, 40, np.random.default_rng(axis)) for axis in range(2)])
    errors_px = []
    for amount_px in (0, 3):
        moving = cv2.remap(fixed, pixel_grid(240, 240) + amount_px * bending, None, cv2.INTER_LINEAR)
        found = align_images(fixed, moving)
        assert found.ok
        errors_px.append(found.error_px)
    assert errors_px[0] < 4 < errors_px[1] < 12


def test_slides_of_serial_sections_are_registered_but_do_not_pass_for_scans_of_the_same_cells(tmp_path):
    fixed = tissue(9, side_px=320)
    section = next_section(fixed, np.random.default_rng(9), blur=0.025, bend=0.025)
    paths = str(tmp_path / "he.ome.tif"), str(tmp_path / "ihc.ome.tif")
    for path, pixels, mpp in zip(paths, (fixed, section.pixels), (8 * section.scale, 8), strict=True):
        tifffile.imwrite(path, pixels, photometric="rgb", metadata={"PhysicalSizeX": mpp, "PhysicalSizeY": mpp})
    register(*paths, str(tmp_path))
    record = json.loads((tmp_path / "transform.json").read_text())
    assert (record["ok"], record["matched_by"], record["scale_source"]) == (True, "shapes", "pixel sizes")
    assert section.error_px(np.array(record["matrix"])) < 4
    assert np.quantile(section.distances_px(np.array(record["matrix"])), 0.9) < record["error_px"] < 25
    assert not align_overviews(Overview(fixed, 0, 1), Overview(section.pixels, 0, 1), section.scale).ok
