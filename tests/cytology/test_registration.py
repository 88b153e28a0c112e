import tracemalloc
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mutual_info_score

from raypath.cytology.registration.information import CrossInformation, shared_bits
from raypath.cytology.registration.overlay import overlay
from raypath.cytology.registration.overviews import Overview, rescaled, shrinks_for
from raypath.cytology.registration.rigid import Alignment, align_images, align_overviews
from raypath.demo.scans import SCALE, ScanDistortions, ScanPair
from raypath.demo.smears import draw_cell, scatter
from raypath.slides.scans import open_scan


def texture(seed, shape=(240, 240), grain_px=2):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).standard_normal(shape, np.float32), (0, 0), grain_px)
    return noise / noise.std()


def pose(fixed_shape, moving_shape, angle_deg, mirrored=False, shift=(0, 0), scale=1):
    """Takes the fixed image's centre to `shift` from the moving one's."""
    linear = cv2.getRotationMatrix2D((0, 0), -angle_deg, scale)[:, :2] * [-1 if mirrored else 1, 1]
    fixed_centre, moving_centre = ((np.array(shape[1::-1]) - 1) / 2 for shape in (fixed_shape, moving_shape))
    return np.column_stack([linear, moving_centre + shift - linear @ fixed_centre])


def moved(image, matrix, shape):
    return cv2.warpAffine(image, matrix, shape[1::-1])


def worst_corner_px(found, truth, shape):
    corners = np.array([(x, y, 1) for x in (0, shape[1] - 1) for y in (0, shape[0] - 1)])
    return np.hypot(*((found.matrix - truth) @ corners.T)).max()


def round_smear(seed, side_px, cells):
    """Overviews of a spot of cells of about a pixel, each as dark and as bright as it likes."""
    rng = np.random.default_rng(seed)
    places = 0.45 * side_px * np.sqrt(rng.random(cells)) * np.exp(2j * np.pi * rng.random(cells))
    at = (places.imag + side_px / 2).astype(int), (places.real + side_px / 2).astype(int)
    layers = np.zeros((2, side_px, side_px), np.float32)
    for layer in layers:
        np.add.at(layer, at, rng.lognormal(0, 0.6, cells))
    dye, glow = (cv2.GaussianBlur(layer, (0, 0), 1) for layer in layers)
    return 240 * np.exp(-dye), 500 * glow + rng.normal(100, 3, glow.shape)


@given(st.integers(0, 999), st.integers(3, 40), st.integers(3, 40), st.integers(2, 12), st.floats(0, 0.9))
def test_information_at_a_shift_equals_counting_pixels(seed, height, width, template_px, overhang):
    rng, overhang_px = np.random.default_rng(seed), int(overhang * template_px)
    image, template = rng.integers(3, size=(height, width)), rng.integers(4, size=(template_px, template_px))
    bits = shared_bits(CrossInformation(image, 3, template_px, overhang_px).counts(template))
    padded = np.pad(image, (overhang_px, template_px), constant_values=3)
    for y, x in [(0, 0), np.subtract(bits.shape, 1), rng.integers(bits.shape)]:
        under = padded[y : y + template_px, x : x + template_px]
        both = (under < 3) & (template < 3)
        expected = both.sum() * mutual_info_score(under[both], template[both]) / np.log(2) if both.any() else 0
        assert bits[y, x] == pytest.approx(expected, abs=0.01)


@given(st.floats(-179, 179), st.booleans(), st.floats(0.2, 5), st.integers(1, 64), st.integers(1, 64))
def test_a_matrix_tells_its_parts_and_follows_shrinking(angle_deg, mirrored, scale, fixed_shrink, moving_shrink):
    matrix = pose((90, 70), (50, 60), angle_deg, mirrored, (3, -8), scale)
    found = Alignment(matrix, 1, 1)
    assert (found.angle_deg, found.mirrored, found.scale) == (pytest.approx(angle_deg), mirrored, pytest.approx(scale))
    shrunk = rescaled(matrix, fixed_shrink, moving_shrink) @ [5, 7, 1]
    expected = matrix @ [5.5 * fixed_shrink - 0.5, 7.5 * fixed_shrink - 0.5, 1]
    assert (shrunk + 0.5) * moving_shrink - 0.5 == pytest.approx(expected)


@pytest.mark.parametrize(
    ("fixed_shape", "moving_shape", "angle_deg", "mirrored", "shift", "scale"),
    [
        pytest.param((240, 240), (240, 240), 0, False, (0.5, -0.5), 1, id="half a pixel"),
        pytest.param((240, 240), (240, 240), 90, True, (118, 0), 1, id="half overlap"),
        pytest.param((240, 240), (240, 240), -141, False, (-65, 65), 1, id="diagonal"),
        pytest.param((150, 150), (450, 380), 33, True, (-90, 110), 1, id="fixed inside moving"),
        pytest.param((400, 450), (220, 220), 200, False, (150, -120), 1.472, id="moving inside fixed"),
        pytest.param((150, 500), (300, 200), 80, True, (5, 20), 0.68, id="oblong"),
    ],
)
def test_a_planted_pose_is_found_through_a_change_of_contrast(
    fixed_shape, moving_shape, angle_deg, mirrored, shift, scale
):
    world, truth = texture(1, (1200, 1200)), pose(fixed_shape, moving_shape, angle_deg, mirrored, shift, scale)
    fixed = world[400:, 400:][: fixed_shape[0], : fixed_shape[1]]
    from_world = truth @ [[1, 0, -400], [0, 1, -400], [0, 0, 1]]
    moving = np.exp(-moved(world, from_world, moving_shape)) + 0.2 * texture(2, moving_shape, 0.5)
    found = align_images(fixed, moving, scale)
    assert found.ok
    assert worst_corner_px(found, truth, fixed_shape) < 1


def test_a_dim_inverted_image_with_a_hot_spot_is_aligned_and_always_alike():
    fixed = (128 + 30 * texture(3)).clip(0, 255).astype(np.uint8)
    truth = pose(fixed.shape, fixed.shape, 12, shift=(20, -13))
    moving = moved((255 - fixed).astype(np.uint16) // 8, truth, fixed.shape)
    cv2.circle(moving, (100, 140), 9, 65535, -1)
    cv2.circle(fixed, (50, 60), 9, 0, -1)
    found = align_images(fixed, moving)
    assert found.ok
    assert worst_corner_px(found, truth, fixed.shape) < 1
    assert (align_images(fixed, moving).matrix == found.matrix).all()


def test_masks_missing_values_and_many_channels_are_aligned():
    field, truth = texture(4, grain_px=3), pose((240, 240), (240, 240), 60)
    moving = moved(field, truth, field.shape)[..., None] * np.linspace(-1, 2, 7)
    moving[:20] = np.nan
    found = align_images(field > 0, moving)
    assert found.ok
    assert worst_corner_px(found, truth, field.shape) < 1


@pytest.mark.parametrize("misstated", [0.97, 1.03])
def test_a_round_smear_is_aligned_though_its_scale_is_misstated(misstated):
    brightfield, fluorescence = round_smear(0, 700, 40_000)
    truth = pose(brightfield.shape, (540, 540), 117, True, (9, -14), 1 / SCALE)
    found = align_images(brightfield, moved(fluorescence, truth, (540, 540)), misstated / SCALE)
    assert found.ok
    assert worst_corner_px(found, truth, brightfield.shape) < 1


@pytest.mark.slow
def test_a_pair_alike_only_in_fine_detail_is_found_from_a_finer_start():
    def coarse(seed):
        return texture(seed, (700, 700), 5)

    shared, truth = texture(5, (700, 700), 1), pose((700, 700), (700, 700), -70, shift=(30, 10))
    shared -= cv2.GaussianBlur(shared, (0, 0), 2)
    found = align_images(shared + coarse(6), moved(shared, truth, shared.shape) + coarse(7))
    assert found.ok
    assert worst_corner_px(found, truth, shared.shape) < 1


def test_a_stated_scale_is_kept_if_the_images_show_no_other():
    fixed, truth = texture(1), pose((240, 240), (240, 240), 40)
    found = align_images(fixed, moved(fixed, truth, fixed.shape) + 2 * texture(2, grain_px=1))
    assert (found.ok, found.matched_by, found.scale) == (True, "detail", pytest.approx(1))
    assert worst_corner_px(found, truth, fixed.shape) < found.error_px < 4


def disc(radius_px):
    return cv2.circle(np.zeros((240, 240), np.float32), (120, 120), radius_px, 1, -1, cv2.LINE_AA)


UNRELATED = {
    "textures": lambda: (texture(1, (160, 160)), texture(2, (160, 160))),
    "one outline": lambda: (disc(100) * (8 + texture(1)), disc(100) * (8 + texture(2))),
    "round smears": lambda: (round_smear(1, 240, 20_000)[0], round_smear(2, 240, 20_000)[1]),
    "a speck each": lambda: ((texture(seed) + 999 * disc(8))[50:190, 50:190] for seed in (1, 2)),
    "a speck alone": lambda: (disc(12)[50:190, 50:190],) * 2,
    "one blank": lambda: (texture(1), np.zeros((120, 120), np.uint16)),
    "both blank": lambda: (np.full((120, 120, 3), 255, np.uint8), np.zeros((120, 120, 4))),
    "tiny": lambda: (texture(1)[:9, :9], texture(1)),
    "a sliver": lambda: (texture(1).reshape(1, -1), texture(1)),
}


@pytest.mark.parametrize("kind", UNRELATED)
def test_unrelated_images_are_refused(kind):
    found = align_images(*UNRELATED[kind]())
    assert not found.ok
    assert np.isfinite([*found.matrix.flat, found.score, found.confidence]).all()


def test_the_overlay_is_grey_only_where_the_images_agree():
    fixed, truth = np.pad(texture(1).clip(0), 50), pose((340, 340), (340, 340), 90, True, (7, 3))
    moving = 9 - moved(fixed, truth, fixed.shape)
    right, wrong = (overlay(fixed, moving, matrix).astype(int) for matrix in (truth, np.eye(2, 3)))
    assert right.shape == (340, 340, 3)
    assert np.ptp(right, axis=2).max() <= 1
    assert np.ptp(wrong, axis=2).max() > 200


def align_scans(fixed, moving, scale, correct=None):
    shrinks = shrinks_for(fixed, moving, scale)
    return align_overviews(Overview.of(fixed, shrinks[0]), Overview.of(moving, shrinks[1], correct), scale)


def test_scans_are_aligned_in_their_own_pixels(tmp_path):
    rng, paths = np.random.default_rng(0), (tmp_path / "b.ome.tif", tmp_path / "f.ome.tif")
    smear = scatter([draw_cell(0.8, rng) for _ in range(8)] * 8, 1500, 0.8, rng)
    pair = ScanPair(smear, 0.8, ScanDistortions(131, mirrored=True, drift_px=0, jump_px=0, planes=(1, 3)), rng)
    pair.write(*paths)
    with open_scan(paths[0]) as fixed, open_scan(paths[1]) as moving:
        found = align_scans(fixed, moving, 1 / 1.435)
        blanked = align_scans(fixed, moving, 1 / 1.435, correct=lambda pixels, shrink: pixels[::8, ::8] * 0)
    points = np.array([[300, 300], [800, 350], [500, 800]])
    assert found.ok
    assert pair.in_brightfield(points) @ found.matrix[:, :2].T + found.matrix[:, 2] == pytest.approx(points, abs=1)
    assert not blanked.ok


@pytest.mark.slow
def test_memory_is_bounded_for_huge_scans_that_take_every_start():
    def noise(side_px, channels):
        def overview(plane, shrink):
            shape = (side_px // shrink, side_px // shrink, channels)
            return np.random.default_rng(side_px).integers(4096, size=shape, dtype=np.uint16)

        return SimpleNamespace(size_px=(side_px, side_px), planes=5, overview=overview)

    tracemalloc.start()
    found = align_scans(noise(180_000, 3), noise(150_000, 4), 0.68)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not found.ok
    assert peak_bytes < 600e6


def real_cores(real_data):
    names = sorted(path.name for path in (real_data / "he-shg/he").iterdir())
    return [[cv2.imread(str(real_data / "he-shg" / kind / name), 0) for name in names] for kind in ("he", "shg")]


@pytest.mark.parametrize("core", range(5))
def test_real_cores_are_aligned_within_two_pixels(real_data, core):
    he, shg = (images[core] for images in real_cores(real_data))
    rng = np.random.default_rng(core)
    truth = pose(he.shape, shg.shape, rng.uniform(0, 360), core % 2, rng.uniform(-120, 120, 2))
    found = align_images(he, moved(shg, truth, shg.shape))
    assert found.ok
    assert worst_corner_px(found, truth, he.shape) < 2


@pytest.mark.slow
def test_a_real_core_with_a_hundredth_of_its_signal_is_aligned_at_its_stated_scale(real_data):
    he, shg = (images[0] for images in real_cores(real_data))
    truth = pose(he.shape, shg.shape, 75, shift=(20, -30))
    found = align_images(he, moved(cv2.subtract(shg, np.quantile(shg, 0.99)), truth, shg.shape))
    assert (found.ok, found.scale) == (True, pytest.approx(1))
    assert worst_corner_px(found, truth, he.shape) < 2


@pytest.mark.slow
@pytest.mark.parametrize("core", range(3))
def test_different_real_cores_are_refused(real_data, core):
    he, shg = real_cores(real_data)
    assert not align_images(he[core], shg[core - 1]).ok
