from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

from raypath.errors import InputError
from raypath.training import augmentation
from raypath.training.augmentation import Augmenter, mixup
from raypath.training.colour import Jitter, jitter
from raypath.training.geometry import blur_taps, draw_crops, resample, resize_taps

BOTH = {"brightfield": 3, "fluorescence": 4}
GREY_PAIR = {"brightfield": 1, "fluorescence": 1}
ADJUSTMENTS = [tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue]
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
    ),
]


def rng(seed=0):
    return np.random.default_rng(seed)


def noise(*shape):
    return torch.from_numpy(rng(1).integers(0, 256, shape, np.uint8))


def unscaled(modalities, side_px=32, **options):
    channels = sum(modalities.values())
    return Augmenter(modalities, torch.zeros(channels), torch.ones(channels), side_px, **options)


def assert_same_levels(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


def adjusted(image, amounts, order):
    for index in order:
        image = ADJUSTMENTS[index](image, float(amounts[index]))
    return image


def by_torchvision(cell, modalities, views, looks, row, side_px):
    parts = []
    for name, image in zip(modalities, cell.permute(2, 0, 1).split(list(modalities.values())), strict=True):
        effect = looks.effects[row] if name == "brightfield" else None
        image = tv.posterize(image, 3) if effect == "posterise" else image
        image = (tv.solarize(image, 100) if effect == "solarise" else image) / 255
        image = tv.gaussian_blur(image, 5, 1.5) if effect == "blur" else image
        for channels, drawn in looks.jitters[name]:
            image[channels] = adjusted(image[channels], drawn.amounts[row], drawn.order[row])
        image = tv.gaussian_blur(image, 5, float(looks.sigmas_px[row])) if name == "fluorescence" else image
        image = tv.resized_crop(image, *views.corners_px[name][row], *views.sizes_px[row], [side_px] * 2)
        parts.append(tv.horizontal_flip(image) if views.flipped[row] else image)
    return 255 * torch.cat(parts)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("modalities", "shape", "side_px", "options"),
    [
        (BOTH, (8, 256, 256), 224, {}),
        (BOTH, (60, 40, 50), 32, {"misalign_px": 5, "max_misalign_px": 5}),
        (BOTH, (20, 40, 40), 32, {"colour_jitter": False}),
        ({"brightfield": 1}, (20, 36, 36), 64, {}),
        ({"fluorescence": 3}, (5, 200, 200), 32, {}),
        ({"fluorescence": 2, "brightfield": 3}, (20, 40, 40), 40, {}),
    ],
)
def test_training_equals_torchvision_with_the_same_draws(modalities, shape, side_px, options, device):
    channels = sum(modalities.values())
    pixels, mean, std = noise(*shape, channels), torch.linspace(80, 160, channels), torch.linspace(1, 2, channels)
    stored, augmenter = pixels.clone(), Augmenter(modalities, mean, std, side_px, **options)
    with torch.autocast(device, torch.bfloat16):
        actual = augmenter.train(pixels.to(device), rng())
    views, looks = augmenter.draw(pixels, rng())
    expected = [by_torchvision(cell, modalities, views, looks, row, side_px) for row, cell in enumerate(stored)]
    assert_same_levels(actual.cpu(), tv.normalize(torch.stack(expected), mean.tolist(), std.tolist()))
    assert actual.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(pixels, stored)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("side_px", [32, 80, 96])
def test_evaluation_only_standardises_and_resizes(side_px, device):
    pixels, mean, std = noise(3, 80, 80, 7), torch.linspace(80, 160, 7), torch.linspace(1, 2, 7)
    expected = tv.resize(tv.normalize(pixels.permute(0, 3, 1, 2).float(), mean.tolist(), std.tolist()), [side_px] * 2)
    assert_same_levels(Augmenter(BOTH, mean, std, side_px).evaluate(pixels.to(device), rng()).cpu(), expected)


@pytest.mark.parametrize("amounts", [(0.5, 0.8, 0.8, -0.2), (1.5, 1.2, 1.2, 0.2), (1, 1, 1, 0.07), (1, 1, 1, 0)])
def test_jitter_equals_torchvision_in_every_order_over_the_colour_cube(amounts):
    cube = torch.cartesian_prod(*[torch.linspace(0, 1, 16)] * 3).T.reshape(3, 64, 64)  # with greys and ties
    orders = np.array(list(permutations(range(4))))
    images = 255 * cube.repeat(24, 1, 1, 1)
    jitter(images, Jitter(np.tile(np.float32(amounts), (24, 1)), orders))
    assert_same_levels(images, 255 * torch.stack([adjusted(cube, amounts, order) for order in orders]))


@given(st.integers(0, 9), st.integers(1, 70), st.integers(1, 40), st.booleans(), st.floats(0.3, 3.2))
def test_taps_equal_torchvision(start, length, side, flipped, sigma):
    image = noise(1, 2, 80, 6).float()
    resize = resize_taps(torch.tensor([start]), torch.tensor([length]), torch.tensor([flipped]), side, 80)
    actual = resample(image, [blur_taps(torch.tensor([sigma]), 80), resize], [blur_taps(torch.tensor([sigma]), 6)])
    expected = tv.resized_crop(tv.gaussian_blur(image, 5, sigma), start, 0, length, 6, [side, 6])
    assert_same_levels(actual, expected.flip(2) if flipped else expected)


@given(st.integers(8, 300), st.integers(8, 300))
def test_crops_stay_inside(height, width):
    corners, sizes = draw_crops(50, np.array([height, width]), rng())
    assert corners.min() >= 0
    assert sizes.min() > 0
    assert (corners + sizes <= (height, width)).all()


def test_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    crop, image = v2.RandomResizedCrop(224, (0.5, 1)), torch.empty(1, 256, 256)
    expected = np.array([list(crop.make_params([image]).values()) for _ in range(2000)])
    actual = np.hstack(draw_crops(2000, np.array([256, 256]), rng()))
    assert ks_2samp(actual, expected).pvalue.min() > 0.01


def test_draws_have_the_published_rates_and_ranges_and_are_independent():
    count = 20_000
    views, looks = unscaled(BOTH).draw(torch.empty(count, 64, 64, 7, device="meta"), rng())
    shares = {effect: times / count for effect, times in Counter(looks.effects).items()}
    assert shares == pytest.approx({"posterise": 0.2, "blur": 0.2, "solarise": 0.2, "none": 0.4}, abs=0.01)
    assert views.flipped.mean() == pytest.approx(0.5, abs=0.01)
    jitters = [drawn for name in BOTH for _, drawn in looks.jitters[name]]
    assert [len(np.unique(drawn.order, axis=0)) for drawn in jitters] == [24, 2, 2, 2, 2]
    amounts = np.column_stack([looks.sigmas_px, *(drawn.amounts for drawn in jitters)])
    np.testing.assert_allclose(amounts.min(0), [0.3, 0.5, 0.8, 0.8, -0.2] + [0.2] * 8, atol=0.002)
    np.testing.assert_allclose(amounts.max(0), [3.2, 1.5, 1.2, 1.2, 0.2] + [1.8] * 8, atol=0.002)
    with_next_cell = np.hstack([amounts[:-1], amounts[1:]])
    assert np.abs(np.corrcoef(with_next_cell.T) - np.eye(26)).max() < 0.04


def test_copies_of_a_cell_all_differ_and_only_the_seed_decides_how(monkeypatch):
    pixels, augmenter = noise(1, 32, 32, 7).expand(30, -1, -1, -1), unscaled(BOTH)
    first = augmenter.train(pixels, rng())
    assert len(first.mean((1, 2, 3)).unique()) == 30
    assert torch.equal(augmenter.train(pixels, rng()), first)
    assert not torch.equal(augmenter.train(pixels, rng(1)), first)
    monkeypatch.setattr(augmentation, "_CPU_CHUNK_PIXELS", 1)
    assert_same_levels(augmenter.train(pixels, rng()), first)


def test_a_spot_lands_on_the_same_place_in_both_modalities():
    pixels = torch.zeros(40, 64, 64, 2, dtype=torch.uint8)
    pixels[:, 24:28, 36:40] = 64  # neither posterisation nor solarisation erases it
    images = unscaled(GREY_PAIR, 64, colour_jitter=False).train(pixels, rng())
    centres = torch.stack([images.sum(axis) @ torch.arange(64.0) for axis in (2, 3)]) / images.sum((2, 3))
    torch.testing.assert_close(centres[..., 0], centres[..., 1], atol=0.1, rtol=0)
    assert centres.std(1).min() > 3


@pytest.mark.parametrize("by_px", [0, 3, 4, 8, 16])
def test_misalignment_moves_real_pixels_apart_and_keeps_the_field_of_view(by_px):
    addresses = torch.cartesian_prod(torch.arange(64), torch.arange(64)).view(64, 64, 2).byte()
    augmenter = unscaled({"brightfield": 2, "fluorescence": 2}, 48, misalign_px=by_px, max_misalign_px=16)
    seen = augmenter.evaluate(addresses.repeat(40, 1, 1, 2), rng())
    corners = seen[:, :, :1, :1]
    assert_same_levels(seen - corners, addresses[:48, :48].permute(2, 0, 1).repeat(40, 2, 1, 1).float())
    assert ((corners[:, :2] + corners[:, 2:]) / 2 - 8).abs().max() <= 0.5
    shifts = (corners[:, 2:] - corners[:, :2]).flatten(1).tolist()
    assert set(map(tuple, shifts)) == {(0, by_px), (0, -by_px), (by_px, 0), (-by_px, 0)}


def test_displacements_share_every_other_draw_and_can_spare_training():
    pixels = noise(12, 48, 48, 7)
    aligned, displaced, test_only = (
        unscaled(BOTH, max_misalign_px=8, **options)
        for options in ({}, {"misalign_px": 8}, {"misalign_px": 8, "misalign_training": False})
    )
    assert torch.equal(test_only.train(pixels, rng()), aligned.train(pixels, rng()))
    assert torch.equal(test_only.evaluate(pixels, rng()), displaced.evaluate(pixels, rng()))
    (views, looks), (aligned_views, aligned_looks) = displaced.draw(pixels, rng()), aligned.draw(pixels, rng())
    np.testing.assert_equal((views[1:], looks), (aligned_views[1:], aligned_looks))
    assert (np.abs(np.subtract(*views.corners_px.values())).sum(1) == 8).all()


def test_displacements_that_cannot_be_shown_are_refused():
    with pytest.raises(ValueError, match="max_misalign_px"):
        unscaled(BOTH, misalign_px=4)
    with pytest.raises(InputError, match="within 16 px"):
        unscaled(BOTH, max_misalign_px=18).evaluate(noise(1, 32, 32, 7), rng())


def test_a_constant_channel_and_an_empty_batch_are_harmless():
    augmenter, pixels = Augmenter(BOTH, torch.zeros(7), torch.zeros(7), 32), torch.zeros(2, 40, 40, 7).byte()
    for prepare in (augmenter.train, augmenter.evaluate):
        assert not prepare(pixels, rng()).any()
        assert prepare(pixels[:0], rng()).shape == (0, 7, 32, 32)


@pytest.mark.parametrize("device", DEVICES)
def test_mixup_blends_whole_cells_with_one_weight(device):
    pixels = noise(9, 8, 8, 7).to(device).float().permute(0, 3, 1, 2)
    mixed, permutation, weight = mixup(pixels, rng())
    assert sorted(permutation.tolist()) == list(range(9)) != permutation.tolist()
    torch.testing.assert_close(mixed, weight * pixels + (1 - weight) * pixels[permutation])
    assert mixed.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(mixup(pixels, rng(), alpha=0)[0], pixels)


def test_mixup_weights_have_the_published_spread():
    generator = rng()
    weights = [mixup(torch.zeros(1), generator)[2] for _ in range(4000)]
    assert np.var(weights) == pytest.approx(1 / (4 * (2 * 0.8 + 1)), rel=0.05)


def test_flips_alone_give_each_cell_or_its_mirror_image():
    pixels = torch.randint(256, (16, 32, 32, 3), dtype=torch.uint8)
    actual = Augmenter({"brightfield": 3}, torch.zeros(3), torch.ones(3), 32).flip(pixels, np.random.default_rng(0))
    original = pixels.permute(0, 3, 1, 2)
    same = (actual - original).abs().amax((1, 2, 3)) < 1e-3
    mirrored = (actual.flip(3) - original).abs().amax((1, 2, 3)) < 1e-3
    assert (same ^ mirrored).all()
    assert 0 < same.sum() < 16
