import itertools

import cv2
import imagecodecs
import numpy as np
import pytest

from benchmarks.slides.tissue_filters import faded, read_picture
from raypath.slides.filters.focus import focus_score
from raypath.slides.options import Tiling
from raypath.slides.resampling import resample
from tests.slides.support import PINK, glass

MIN_FOCUS = Tiling().min_focus


def nuclei(count=1500, blur_um=0.3, seed=0):
    """256 µm of nuclei on smooth cytoplasm, at 0.25 µm/px."""
    pixels, rng = glass(1024, 1024, PINK), np.random.default_rng(seed)
    for x, y, radius in rng.integers((0, 0, 5), (1024, 1024, 16), (count, 3)).tolist():
        cv2.circle(pixels, (x, y), radius, (90, 50, 140), cv2.FILLED)
    return cv2.GaussianBlur(pixels, None, blur_um / 0.25)


def scanned(pixels, noise=2, quality=80):
    grain = np.random.default_rng(0).normal(0, noise, (*pixels.shape[:2], 1))
    return imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode((pixels + grain).clip(0, 255).astype(np.uint8), quality))


def score(pixels, mpp=0.5):
    return focus_score(resample(pixels, round(len(pixels) * 0.25 / mpp)), mpp)


@pytest.mark.parametrize(("blur_um", "is_sharp"), [(0.3, True), (2, False)])
def test_score_depends_on_blur_and_little_else(blur_um, is_sharp):
    pixels = nuclei(blur_um=blur_um)
    fading_to_glass = np.linspace(3, -7, 1024).clip(0, 1)[:, None, None]
    scores = {
        "40x": score(scanned(pixels)),
        "20x": focus_score(scanned(resample(pixels, 512)), 0.5),
        "faded": score(scanned(faded(pixels))),
        "dark": score(scanned(pixels // 3)),
        "poor JPEG": focus_score(scanned(resample(pixels, 512), quality=30), 0.5),
        "noisy": score(scanned(pixels, noise=8)),
        "a quarter tissue": score(scanned(242 + fading_to_glass * (pixels - 242.0))),
        "small tile": score(scanned(pixels[:256, :256])),
    } | {f"{mpp} µm/px": score(scanned(pixels), mpp) for mpp in (0.25, 0.4, 0.64, 1)}
    assert scores == pytest.approx(dict.fromkeys(scores, scores["40x"]), abs=0.05)
    assert {value >= MIN_FOCUS for value in scores.values()} == {is_sharp}


def test_score_falls_as_blur_grows():
    scores = [score(nuclei(blur_um=blur_um)) for blur_um in (0.25, 0.5, 1, 2, 3)]
    assert scores == sorted(scores, reverse=True)


def test_smooth_tissue_with_few_nuclei_and_faint_fat_are_sharp():
    fat = glass(256, 256)
    fat[20::90] = fat[:, 20::90] = (205, 195, 210)
    assert score(scanned(nuclei(count=15))) >= MIN_FOCUS
    assert focus_score(scanned(fat), 0.5) >= MIN_FOCUS


@pytest.mark.parametrize(("noise", "quality"), [*itertools.product((0, 2, 4), (30, 75, 95)), (8, 75), (8, 95)])
def test_blank_glass_scores_nothing(noise, quality):
    unevenly_lit = glass(256, 256, 215) + np.linspace(0, 20, 256)[:, None, None]
    assert focus_score(scanned(unevenly_lit, noise, quality), 0.5) == 0


def test_tile_too_small_to_judge_is_kept():
    assert focus_score(glass(16, 16), 0.5) == 1


@pytest.mark.parametrize("mpp", [0.25, 0.5])
@pytest.mark.parametrize("stain", [np.asarray, faded])
def test_real_field_is_kept_in_focus_and_dropped_out_of_it(real_data, mpp, stain):
    sharp, blurred = (read_picture(real_data / f"he-artefacts/focus/{name}_focus.jpg") for name in ("in", "out_of"))
    assert focus_score(stain(blurred), mpp) < MIN_FOCUS < focus_score(stain(sharp), mpp)
