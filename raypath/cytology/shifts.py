"""Finds the shift at which a patch of labels best matches a larger window, by mutual information.

Everything takes batches of uint8 labels on any device: patches (cells, p, p) and windows (cells, w, w). A shift is the
x, y of the patch's place, counted from the window's centre.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from raypath.cytology.palette import LABELS

COARSE_STEP = 4
_MAX_CLIMBS = 6
_FEW_PLACES_DIVISOR = 4  # places are few if they span at most a quarter of the window
_CELLS_IN_CACHE = 4


class Match(NamedTuple):
    """Each cell's best shift.

    Attributes:
        shifts: To a fraction of a pixel (cells, 2).
        scores: Mutual information there, in bits.
        sharpness: The share of the score that is lost one pixel away. A chance match loses little, and a shift at the
            window's rim has 0.
    """

    shifts: Tensor
    scores: Tensor
    sharpness: Tensor


def search_exhaustively(patches: Tensor, windows: Tensor) -> Match:
    """Tries every shift at full size, as published."""
    return _climb(patches, windows, _peaks(information_by_shift(patches, windows)).round().long())


def coarse_shifts(patches: Tensor, coarse_windows: Tensor) -> Tensor:
    """Returns the best of every fourth shift, to a whole pixel. The windows hold only every fourth pixel."""
    information = information_by_shift(patches[:, ::COARSE_STEP, ::COARSE_STEP], coarse_windows)
    return (COARSE_STEP * (_peaks(information) - (information.shape[1] - 1) / 2)).round()


def climb_from_centre(patches: Tensor, windows: Tensor) -> Match:
    """Finds the peak that is reached by climbing from a shift of zero."""
    reach = (windows.shape[1] - patches.shape[1]) // 2
    return _climb(patches, windows, torch.full((len(patches), 2), reach, device=patches.device))


def information_by_shift(patches: Tensor, windows: Tensor) -> Tensor:
    """Returns mutual information wherever a patch lies wholly inside its window (cells, w - p + 1, w - p + 1)."""
    side = windows.shape[1]
    places = windows.shape[1] - patches.shape[1] + 1
    labels = torch.arange(LABELS, dtype=torch.uint8, device=patches.device)[:, None, None]
    patch_masks = (patches[:, None] == labels).float()
    # The last label's counts are what the others leave, which saves an eighth of the transforms.
    window_spectra = torch.fft.rfft2((windows[:, None] == labels[:-1]).float())
    patch_counts = patch_masks.sum((2, 3))
    joint = torch.zeros(len(patches), places, places, device=patches.device)
    window_counts = torch.zeros(len(patches), LABELS, places, places, device=patches.device)
    for spectrum, count in zip(torch.fft.rfft2(patch_masks, (side, side)).unbind(1), patch_counts.T, strict=True):
        counts = _cropped_inverse_fft(window_spectra * spectrum[:, None].conj(), places).round()
        counts = torch.cat([counts, count[:, None, None, None] - counts.sum(1, keepdim=True)], 1)
        window_counts += counts
        joint += _n_log_n(counts).sum(1)
    marginal = _n_log_n(window_counts).sum(1) + _n_log_n(patch_counts).sum(1)[:, None, None]
    return _information(joint, marginal, patches[0].numel())


def _cropped_inverse_fft(spectra: Tensor, places: int) -> Tensor:
    """Returns the top left `places` × `places` of each square's inverse real FFT.

    If that is a small part, two matrix products are faster than the transform.
    """
    side, half = spectra.shape[-2:]
    if places * _FEW_PLACES_DIVISOR > side:
        return torch.fft.irfft(torch.fft.ifft(spectra, dim=-2)[..., :places, :], side)[..., :places]
    down, across = _inverse_fft_matrices(side, half, places, spectra.device)
    return torch.view_as_real(down @ spectra).flatten(-2) @ across


@lru_cache
def _inverse_fft_matrices(side: int, half: int, places: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the matrices that compute the first `places` rows, and columns, of an inverse real FFT."""
    down = torch.fft.ifft(torch.eye(side, device=device), dim=0)[:places]
    unit_spectra = torch.view_as_complex(torch.eye(2 * half, device=device).view(-1, half, 2))
    return down.contiguous(), torch.fft.irfft(unit_spectra, side)[:, :places].contiguous()


def _climb(patches: Tensor, windows: Tensor, places: Tensor) -> Match:
    """Steps to the best of the eight neighbours until there is none better. Places count from the top left."""
    last = windows.shape[1] - patches.shape[1]
    places = places.clamp(1, last - 1)
    around = torch.zeros(len(patches), 3, 3, device=patches.device)
    climbing = torch.arange(len(patches), device=patches.device)
    for steps_left in reversed(range(_MAX_CLIMBS)):
        around[climbing] = _information_around(patches, windows, climbing, places[climbing])
        onward = (places + _best_places(around) - 1).clamp(1, last - 1)
        climbing = (onward != places).any(1).nonzero()[:, 0]
        if not (len(climbing) and steps_left):
            break
        places = onward
    scores = around[:, 1, 1]
    beside = around.flatten(1)[:, 1::2].mean(1)
    is_peak = (_best_places(around) == 1).all(1)
    sharpness = is_peak * (1 - beside / scores.clamp(min=1e-6))
    return Match(places + _peaks(around) - 1 - last / 2, scores, sharpness)


def seam_scores(patches: Tensor, aligned: Tensor) -> Tensor:
    """Returns how much two halves of each aligned pair gain by moving a pixel apart, as at a stitching seam.

    The gain is a share of what the whole pair loses by moving one pixel, so about 0 if it is of one piece.
    """
    half = patches.shape[1] // 2 - 1

    def quarter_counts(x: int, y: int) -> Tensor:
        return _pair_counts(patches[:, y + 1 :, x + 1 :][:, :half, :half], aligned[:, y:, x:])

    top_left, top_right = quarter_counts(0, 0), quarter_counts(half, 0)
    bottom_left, bottom_right = quarter_counts(0, half), quarter_counts(half, half)
    halves = [top_left + top_right, bottom_left + bottom_right, top_left + bottom_left, top_right + bottom_right]
    around = _information_of(torch.stack(halves, 1), 2 * half * half).flatten(2).unflatten(1, (2, 2))
    together = around.sum(2)
    gains = around.amax(3).sum(2) - together.amax(2)
    losses = together.amax(2) - together[..., 1::2].mean(2)
    return (gains / losses.clamp(min=1e-6)).amax(1)


def _information_around(patches: Tensor, windows: Tensor, cells: Tensor, places: Tensor) -> Tensor:
    """Returns the mutual information at the 3 × 3 shifts around each place."""
    side = patches.shape[1]
    crops = [
        windows[cell, y - 1 : y + side + 1, x - 1 : x + side + 1]
        for cell, (x, y) in zip(cells.tolist(), places.tolist(), strict=True)
    ]
    return _information_of(_pair_counts(patches[cells], torch.stack(crops)), side * side)


def _pair_counts(patches: Tensor, crops: Tensor) -> Tensor:
    """Returns joint histograms of labels, with a patch at the first 3 × 3 places of its crop (cells, 3, 3, 8, 8)."""
    cells = len(patches)
    side = patches.shape[1]
    bins = LABELS**4
    if patches.is_cpu and cells > _CELLS_IN_CACHE:
        return torch.cat(list(map(_pair_counts, patches.split(_CELLS_IN_CACHE), crops.split(_CELLS_IN_CACHE))))
    codes_type = torch.int16 if cells <= _CELLS_IN_CACHE else torch.int32
    # One count covers a patch's label with three of the crop's in a row, so three passes serve nine shifts.
    crops = crops[:, : side + 2, : side + 2].to(codes_type)
    triples = (crops[..., :-2] * LABELS + crops[..., 1:-1]) * LABELS + crops[..., 2:]
    codes = patches.to(codes_type) * LABELS**3 + bins * torch.arange(cells).to(crops)[:, None, None]
    rows = [torch.bincount((codes + triples[:, y : y + side]).flatten(), minlength=cells * bins) for y in range(3)]
    counts = torch.stack(rows).view(3, cells, LABELS, LABELS, LABELS, LABELS).float()
    return torch.stack([counts.sum((4, 5)), counts.sum((3, 5)), counts.sum((3, 4))], 2).transpose(0, 1)


def _information_of(joint: Tensor, pixels: int) -> Tensor:
    """Returns the mutual information, in bits, of joint histograms (..., 8, 8) that each count `pixels`."""
    marginal = _n_log_n(joint.sum(-1)).sum(-1) + _n_log_n(joint.sum(-2)).sum(-1)
    return _information(_n_log_n(joint).sum((-2, -1)), marginal, pixels)


def _n_log_n(counts: Tensor) -> Tensor:
    return counts.clamp(min=1).log2_().mul_(counts)


def _information(joint: Tensor, marginal: Tensor, pixels: int) -> Tensor:
    """Returns mutual information in bits, from the sums of n log n over the joint and the marginal histograms."""
    return (joint - marginal) / pixels + torch.tensor(float(pixels)).log2().item()


def _best_places(scores: Tensor) -> Tensor:
    """Returns the x, y of each map's maximum, in whole pixels."""
    best = scores.flatten(1).argmax(1)
    return torch.stack([best % scores.shape[2], best // scores.shape[2]], 1)


def _peaks(scores: Tensor) -> Tensor:
    """Returns the x, y of each map's maximum, to a fraction of a pixel by a parabola along each axis."""
    best = _best_places(scores)
    cells = torch.arange(len(scores), device=scores.device)
    inner = best.clamp(1, scores.shape[1] - 2)
    x, y = inner.T
    before = torch.stack([scores[cells, y, x - 1], scores[cells, y - 1, x]], 1)
    after = torch.stack([scores[cells, y, x + 1], scores[cells, y + 1, x]], 1)
    curvature = (2 * scores[cells, y, x, None] - before - after).clamp(min=1e-9)
    return (inner + (after - before) / (2 * curvature)).clamp(best - 0.5, best + 0.5)
