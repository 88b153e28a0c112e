"""Per-cell alignment, against scikit-learn's mutual information and planted shifts."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mutual_info_score

from raypath.cytology.palette import Palette
from raypath.cytology.refinement import Refiner, Region
from raypath.cytology.shifts import coarse_shifts, information_by_shift, seam_scores, search_exhaustively
from raypath.cytology.views import Sheet

SIDE = 64


def texture(side, seed=0):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(side, side)), (0, 0), 2.5)
    return (128 + 45 * noise / noise.std()).clip(0, 255).astype(np.uint8)


LABELS = torch.from_numpy(texture(3 * SIDE) // 32)
RELABELLED = torch.tensor([5, 2, 7, 0, 3, 6, 1, 4], dtype=torch.uint8)[LABELS.long()]


def patch_at(x, y):
    return LABELS[None, SIDE + y : 2 * SIDE + y, SIDE + x : 2 * SIDE + x]


@pytest.mark.parametrize(("patch_px", "window_px"), [(9, 14), (20, 24), (21, 25)])
def test_the_information_at_every_shift_is_scikit_learns(patch_px, window_px):
    rng = np.random.default_rng(0)
    patches, windows = (rng.integers(8, size=(2, side, side), dtype=np.uint8) for side in (patch_px, window_px))
    information = information_by_shift(torch.from_numpy(patches), torch.from_numpy(windows))
    assert information.shape == (2, *[window_px - patch_px + 1] * 2)
    for (cell, y, x), bits in np.ndenumerate(information.numpy()):
        nats = mutual_info_score(patches[cell].ravel(), windows[cell, y : y + patch_px, x : x + patch_px].ravel())
        assert bits == pytest.approx(nats / np.log(2), abs=1e-4)


@given(x=st.integers(2 - SIDE, SIDE - 2), y=st.integers(2 - SIDE, SIDE - 2))
def test_a_planted_shift_is_found_whatever_the_labels_are_called(x, y):
    np.testing.assert_allclose(coarse_shifts(patch_at(x, y), RELABELLED[None, ::4, ::4])[0], (x, y), atol=2)
    match = search_exhaustively(patch_at(x, y), RELABELLED[None])
    np.testing.assert_allclose(match.shifts[0], (x, y), atol=0.1)
    assert match.sharpness[0] > 0.2


@given(st.integers(1, 16))
def test_each_pixel_gets_its_nearest_centre(channels):
    pixels = np.random.default_rng(channels).integers(256, size=(90, 100, channels), dtype=np.uint8)
    palette = Palette.fit(pixels)
    squares = ((pixels[:, :, None] - np.rint(palette.centres)) ** 2).sum(3)
    assert (np.take_along_axis(squares, palette(pixels)[..., None], 2)[..., 0] - squares.min(2)).max() <= 1


def test_a_best_shift_on_the_windows_rim_is_not_trusted():
    assert search_exhaustively(patch_at(SIDE, 0), RELABELLED[None]).sharpness[0] == 0


def test_a_seam_through_a_cell_is_told_from_a_cell_of_one_piece():
    whole = patch_at(0, 0)
    seamed = torch.cat([patch_at(-1, 0)[:, : SIDE // 2], patch_at(1, 0)[:, SIDE // 2 :]], 1)
    tear_scores = seam_scores(whole.repeat(2, 1, 1), torch.cat([whole, seamed]))
    assert tear_scores[0] == 0
    assert tear_scores[1] > 1


def region(shifts_of, unrelated=(), device="cpu"):
    """Six by six cells whose fluorescence is the inverted brightfield, each cut at its own shift."""
    glass = texture(12 * SIDE)
    corners = np.mgrid[3:9, 3:9].reshape(2, -1).T * SIDE
    shifts = shifts_of(corners)
    patches = np.stack([glass[y : y + SIDE, x : x + SIDE] for x, y in corners + shifts])
    for cell in unrelated:
        patches[cell] = np.random.default_rng(cell).integers(256, size=(SIDE, SIDE))
    fluorescence = Sheet(255 - glass[..., None], np.eye(2, 3))
    return Region(corners.astype(float), patches[..., None], fluorescence, device), shifts


def drift_and_a_jump(corners):
    jump = np.where(corners[:, :1] >= 6 * SIDE, [-45, 30], 0)
    return corners // 80 + [20, -40] + jump


def test_neighbours_spare_nearly_every_exhaustive_search_also_across_a_jump():
    cells, shifts = region(drift_and_a_jump)
    refine = Refiner()
    best, matched = refine(cells)
    assert matched.all()
    np.testing.assert_allclose(best.shifts, shifts, atol=0.25)
    np.testing.assert_allclose(best.shifts, cells.exhaustive(np.arange(36)).shifts, atol=0.01)
    assert refine.exhaustive_searches <= 3


def test_a_cell_with_no_counterpart_does_not_match_or_mislead_the_others():
    cells, shifts = region(drift_and_a_jump, unrelated=[0, 14])
    best, matched = Refiner()(cells)
    assert np.flatnonzero(~matched).tolist() == [0, 14]
    np.testing.assert_allclose(best.shifts[matched], shifts[matched], atol=0.25)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_finds_the_same_shifts():
    cells, shifts = region(drift_and_a_jump, device="cuda")
    np.testing.assert_allclose(Refiner()(cells)[0].shifts, shifts, atol=0.25)
