"""The shift at which a patch of labels best matches a larger window, by mutual information.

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
_FEW_PLACES = _CELLS_IN_CACHE = 4


class Match(NamedTuple):
    """Each cell's best shift.

    Attributes:
        shifts: To a fraction of a pixel (cells, 2).
        scores: Mutual information there, in bits.
        sharpness: The share of it that is lost one pixel away. A chance likeness loses little, and a shift at the
            window's rim has 0.
    """

    shifts: Tensor
    scores: Tensor
    sharpness: Tensor


def search_exhaustively(patches: Tensor, windows: Tensor) -> Match:
    """Tries every shift at full size, as published."""
    return _climb(patches, windows, _peaks(information_by_shift(patches, windows)).round().long())


def coarse_shifts(patches: Tensor, coarse_windows: Tensor) -> Tensor:
    """The best of every fourth shift, to a whole pixel. The windows hold only every fourth pixel."""
    information = information_by_shift(patches[:, ::COARSE_STEP, ::COARSE_STEP], coarse_windows)
    return (COARSE_STEP * (_peaks(information) - (information.shape[1] - 1) / 2)).round()


def climb_from_centre(patches: Tensor, windows: Tensor) -> Match:
    """The nearest peak to no shift."""
    reach = (windows.shape[1] - patches.shape[1]) // 2
    return _climb(patches, windows, torch.full((len(patches), 2), reach, device=patches.device))


def information_by_shift(patches: Tensor, windows: Tensor) -> Tensor:
    """Mutual information wherever a patch lies wholly inside its window (cells, w - p + 1, w - p + 1)."""
    side, places = windows.shape[1], windows.shape[1] - patches.shape[1] + 1
    labels = torch.arange(LABELS, dtype=torch.uint8, device=patches.device)[:, None, None]
    patch_masks = (patches[:, None] == labels).float()
    # The last label's counts are what the others leave, which saves an eighth of the transforms.
    window_spectra = torch.fft.rfft2((windows[:, None] == labels[:-1]).float())
    patch_counts = patch_masks.sum((2, 3))
    joint = torch.zeros(len(patches), places, places, device=patches.device)
    window_counts = torch.zeros(len(patches), LABELS, places, places, device=patches.device)
    for spectrum, count in zip(torch.fft.rfft2(patch_masks, (side, side)).unbind(1), patch_counts.T, strict=True):
        counts = _first_of_inverse(window_spectra * spectrum[:, None].conj(), places).round()
        counts = torch.cat([counts, count[:, None, None, None] - counts.sum(1, keepdim=True)], 1)
        window_counts += counts
        joint += _n_log_n(counts).sum(1)
    separate = _n_log_n(window_counts).sum(1) + _n_log_n(patch_counts).sum(1)[:, None, None]
    return _information(joint, separate, patches[0].numel())


def _first_of_inverse(spectra: Tensor, places: int) -> Tensor:
    """The top left of each square's inverse real FFT. If that is a small part, two products with waves are faster."""
    side, half = spectra.shape[-2:]
    if places * _FEW_PLACES > side:
        return torch.fft.irfft(torch.fft.ifft(spectra, dim=-2)[..., :places, :], side)[..., :places]
    down, across = _waves(side, half, places, spectra.device)
    return torch.view_as_real(down @ spectra).flatten(-2) @ across


@lru_cache
def _waves(side: int, half: int, places: int, device: torch.device) -> tuple[Tensor, Tensor]:
    down = torch.fft.ifft(torch.eye(side, device=device), dim=0)[:places]
    each_part = torch.view_as_complex(torch.eye(2 * half, device=device).view(-1, half, 2))
    return down.contiguous(), torch.fft.irfft(each_part, side)[:, :places].contiguous()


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
    return Match(places + _peaks(around) - 1 - last / 2, scores, is_peak * (1 - beside / scores.clamp(min=1e-6)))


def tears(patches: Tensor, aligned: Tensor) -> Tensor:
    """How much two halves of each aligned pair would gain by moving a pixel apart, as across a stitching seam.

    The gain is a share of what the whole pair loses by moving one pixel, so about 0 if it is of one piece.
    """
    half = patches.shape[1] // 2 - 1
    quarters = [
        [_pair_counts(patches[:, y + 1 :, x + 1 :][:, :half, :half], aligned[:, y:, x:]) for x in (0, half)]
        for y in (0, half)
    ]
    (top_left, top_right), (bottom_left, bottom_right) = quarters
    halves = [top_left + top_right, bottom_left + bottom_right, top_left + bottom_left, top_right + bottom_right]
    around = _information_of(torch.stack(halves, 1), 2 * half * half).flatten(2).unflatten(1, (2, 2))
    together = around.sum(2)
    gains = around.amax(3).sum(2) - together.amax(2)
    losses = together.amax(2) - together[..., 1::2].mean(2)
    return (gains / losses.clamp(min=1e-6)).amax(1)


def _information_around(patches: Tensor, windows: Tensor, cells: Tensor, places: Tensor) -> Tensor:
    """Mutual information at the 3 × 3 shifts about each place."""
    side = patches.shape[1]
    crops = [
        windows[cell, y - 1 : y + side + 1, x - 1 : x + side + 1]
        for cell, (x, y) in zip(cells.tolist(), places.tolist(), strict=True)
    ]
    return _information_of(_pair_counts(patches[cells], torch.stack(crops)), side * side)


def _pair_counts(patches: Tensor, crops: Tensor) -> Tensor:
    """How often each two labels meet, with a patch at the first 3 × 3 places of its crop (cells, 3, 3, 8, 8)."""
    cells, side, bins = len(patches), patches.shape[1], LABELS**4
    if patches.is_cpu and cells > _CELLS_IN_CACHE:
        return torch.cat(list(map(_pair_counts, patches.split(_CELLS_IN_CACHE), crops.split(_CELLS_IN_CACHE))))
    codes_type = torch.int16 if cells <= _CELLS_IN_CACHE else torch.int32
    # One count covers a patch's label with three of the crop's in a row, so three passes serve nine shifts.
    crops = crops[:, : side + 2, : side + 2].to(codes_type)
    triples = (crops[..., :-2] * LABELS + crops[..., 1:-1]) * LABELS + crops[..., 2:]
    codes = patches.to(codes_type) * LABELS**3 + bins * torch.arange(cells).to(crops)[:, None, None]
    rows = [torch.bincount((codes + triples[:, y : y + side]).flatten(), minlength=cells * bins) for y in range(3)]
    counts = torch.stack(rows).view(3, cells, *(LABELS,) * 4).float()
    return torch.stack([counts.sum((4, 5)), counts.sum((3, 5)), counts.sum((3, 4))], 2).transpose(0, 1)


def _information_of(joint: Tensor, pixels: int) -> Tensor:
    separate = _n_log_n(joint.sum(-1)).sum(-1) + _n_log_n(joint.sum(-2)).sum(-1)
    return _information(_n_log_n(joint).sum((-2, -1)), separate, pixels)


def _n_log_n(counts: Tensor) -> Tensor:
    return counts.clamp(min=1).log2_().mul_(counts)


def _information(joint: Tensor, separate: Tensor, pixels: int) -> Tensor:
    return (joint - separate) / pixels + torch.tensor(float(pixels)).log2().item()


def _best_places(scores: Tensor) -> Tensor:
    best = scores.flatten(1).argmax(1)
    return torch.stack([best % scores.shape[2], best // scores.shape[2]], 1)


def _peaks(scores: Tensor) -> Tensor:
    """The x, y of each map's maximum, between its pixels by a parabola along each axis."""
    best, cells = _best_places(scores), torch.arange(len(scores), device=scores.device)
    x, y = (inner := best.clamp(1, scores.shape[1] - 2)).T
    before = torch.stack([scores[cells, y, x - 1], scores[cells, y - 1, x]], 1)
    after = torch.stack([scores[cells, y, x + 1], scores[cells, y + 1, x]], 1)
    bend = (2 * scores[cells, y, x, None] - before - after).clamp(min=1e-9)
    return (inner + (after - before) / (2 * bend)).clamp(best - 0.5, best + 0.5)
