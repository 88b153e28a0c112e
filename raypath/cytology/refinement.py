"""Finds each cell's shift on top of the global alignment.

Most cells start from their neighbours' shifts, and so need little search.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree

from raypath.cytology.palette import Palette
from raypath.cytology.shifts import (
    COARSE_STEP,
    Match,
    climb_from_centre,
    coarse_shifts,
    seam_scores,
    search_exhaustively,
)
from raypath.cytology.views import Sheet

_MIN_SHARPNESS = 0.015
_TOLERANCE_BITS = 1e-4
# The patch's side is divided by these: ±32 and ±4 px for 256.
_NEAR_DIVISOR = 8
_AGREEMENT_DIVISOR = 64
_CLIMB_PX = 5
_GUIDES = 3
_NEIGHBOURS = 8
_PALETTE_CELLS = 16
_PALETTE_PIXELS = 4096
_WINDOW_PIXELS_AT_ONCE = {"cpu": 2**20, "cuda": 2**25}

Search = Callable[[torch.Tensor, torch.Tensor], Match]


class Shifts(NamedTuple):
    """`Match` as arrays, with shifts counted from where the global alignment puts each cell."""

    shifts: np.ndarray
    scores: np.ndarray
    sharpness: np.ndarray


class Region:
    """Neighbouring cells' brightfield patches, and fluorescence that reaches a patch's side beyond each."""

    def __init__(self, corners: np.ndarray, patches: np.ndarray, fluorescence: Sheet, device: str = "cpu") -> None:
        self.corners = corners
        self.side_px = patches.shape[1]
        self._fluorescence = fluorescence
        self._device = torch.device(device)
        sampled = corners[:: -(-len(corners) // _PALETTE_CELLS)]
        self._palettes = (
            Palette.fit(patches, _PALETTE_PIXELS),
            Palette.fit(fluorescence.cut(sampled - self.side_px, 3 * self.side_px, 4 * COARSE_STEP), _PALETTE_PIXELS),
        )
        self._patches = self._labels(patches, modality=0)

    def exhaustive(self, cells: np.ndarray) -> Shifts:
        """Runs the published search: every shift in a window of three times the patch's side."""
        return self._search(search_exhaustively, cells, np.zeros((len(cells), 2)), self.side_px)

    def wide(self, cells: np.ndarray) -> Shifts:
        """Searches the same window as `exhaustive`, coarse to fine, at a sixteenth of the cost."""
        return self._coarse_to_fine(cells, np.zeros((len(cells), 2)), self.side_px)

    def near(self, cells: np.ndarray, guesses: np.ndarray) -> Shifts:
        """Searches within `near_px` of each cell's guessed shift."""
        return self._coarse_to_fine(cells, np.rint(guesses), self.near_px)

    def seam_scores(self, brightfield: np.ndarray, fluorescence: np.ndarray) -> np.ndarray:
        """Returns how much the halves of each cell's aligned patch gain by moving apart, as at a stitching seam."""
        patches = self._labels(brightfield, modality=0).split(1)
        aligned = self._labels(fluorescence, modality=1).split(1)
        return torch.cat(list(map(seam_scores, patches, aligned))).numpy(force=True)

    def has_peak(self, shifts: Shifts) -> np.ndarray:
        """Returns whether each shift is at a peak of information that is higher than chance."""
        return (shifts.sharpness > 0) & (shifts.scores > self.chance_bits)

    @property
    def near_px(self) -> int:
        return self.side_px // _NEAR_DIVISOR

    @property
    def chance_bits(self) -> float:
        """A level of mutual information above what noise shows at its best shift."""
        return 0.02 + 1000 / self.side_px**2

    def _coarse_to_fine(self, cells: np.ndarray, guesses: np.ndarray, reach_px: int) -> Shifts:
        """Tries every fourth shift within reach of each guess, then climbs from the best at full resolution."""
        coarse = torch.cat([coarse_shifts(*batch) for batch in self._batches(cells, guesses, reach_px, COARSE_STEP)])
        return self._search(climb_from_centre, cells, guesses + coarse.numpy(force=True), _CLIMB_PX)

    def _search(self, search: Search, cells: np.ndarray, guesses: np.ndarray, reach_px: int) -> Shifts:
        """Runs a search around each guess, in batches."""
        matches = [search(*batch) for batch in self._batches(cells, guesses, reach_px)]
        shifts, scores, sharpness = (torch.cat(parts).numpy(force=True) for parts in zip(*matches, strict=True))
        return Shifts(shifts + guesses, scores, sharpness)

    def _batches(
        self, cells: np.ndarray, guesses: np.ndarray, reach_px: int, step: int = 1
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields batches of the patches' labels, with the labels of the windows around their guesses."""
        window_px = self.side_px + 2 * reach_px
        batch_size = max(1, _WINDOW_PIXELS_AT_ONCE[self._device.type] // window_px**2)
        for first in range(0, len(cells), batch_size):
            batch = cells[first : first + batch_size]
            starts = guesses[first : first + batch_size]
            windows = self._fluorescence.cut(self.corners[batch] + starts - reach_px, window_px, step)
            yield self._patches[batch], self._labels(windows, modality=1)

    def _labels(self, pixels: np.ndarray, modality: int) -> torch.Tensor:
        """Quantises pixels with a modality's palette: 0 for brightfield, 1 for fluorescence."""
        return torch.from_numpy(self._palettes[modality](pixels)).to(self._device)


class Refiner:
    """Aligns one region after another, and remembers the cells that matched as guides for the next.

    A cell has matched if its peak is sharp, or lies where a guide's does, or is the best in the whole window.
    """

    def __init__(self) -> None:
        self._corners, self._shifts = np.zeros((0, 2)), np.zeros((0, 2))
        self.exhaustive_searches = 0

    def __call__(self, region: Region) -> tuple[Shifts, np.ndarray]:
        """Returns each cell's best shift, and whether it matched.

        Each round does the cheapest useful step: it accepts the cells that have matched, or searches near the guides'
        shifts, or searches one cell's whole window, first coarsely and then exhaustively.
        """
        count = len(region.corners)
        best = Shifts(np.zeros((count, 2)), np.zeros(count, np.float32), np.zeros(count, np.float32))
        matched, searched_wide, searched_whole, given_up = np.zeros((4, count), bool)
        tried = np.zeros((count, 0, 2))
        neighbours = _nearest(region.corners, region.corners, _NEIGHBOURS)
        while True:
            guides = self._guides(region.corners)
            agrees = _is_among(best.shifts[:, None], guides, region.side_px / _AGREEMENT_DIVISOR)[:, 0]
            newly_matched = (
                ~matched & region.has_peak(best) & (agrees | searched_whole | (best.sharpness >= _MIN_SHARPNESS))
            )
            if newly_matched.any():
                matched |= newly_matched
                self._corners = np.vstack([self._corners, region.corners[newly_matched]])
                self._shifts = np.vstack([self._shifts, best.shifts[newly_matched]])
                continue
            untried = ~_is_among(guides, tried, region.near_px / 2) & ~(matched | searched_whole)[:, None]
            # Among matched neighbours, a shift far from theirs would be dropped anyway.
            needs_whole_search = ~(matched | given_up) & (matched[neighbours].mean(1) < 0.5)
            if untried.any():
                cells = np.flatnonzero(untried.any(1))
                tried = np.concatenate([tried, np.full((count, 1, 2), np.nan)], axis=1)
                tried[cells, -1] = guides[cells, untried[cells].argmax(1)]
                latest = region.near(cells, tried[cells, -1])
            elif needs_whole_search.any():
                cells = np.flatnonzero(needs_whole_search)[:1]  # one at a time, since a match then guides the rest
                if not searched_wide[cells[0]]:
                    latest = region.wide(cells)
                    searched_wide[cells] = True
                    is_best_so_far = latest.scores >= best.scores[cells] - _TOLERANCE_BITS
                    searched_whole[cells] = region.has_peak(latest) & is_best_so_far
                else:
                    latest = region.exhaustive(cells)
                    self.exhaustive_searches += 1
                    searched_whole[cells] = given_up[cells] = True
                    given_up[neighbours[cells, : _NEIGHBOURS // 2]] |= latest.scores[0] <= region.chance_bits
            else:
                return best, matched
            better = searched_whole[cells] | (latest.scores > best.scores[cells])
            for column, values in zip(best, latest, strict=True):
                column[cells[better]] = values[better]

    def _guides(self, corners: np.ndarray) -> np.ndarray:
        """Returns the shifts of the nearest matched cells (cells, guides, 2)."""
        if not len(self._corners):
            return np.zeros((len(corners), 0, 2))
        return self._shifts[_nearest(self._corners, corners, _GUIDES)]


def _is_among(shifts: np.ndarray, others: np.ndarray, within_px: float) -> np.ndarray:
    """Returns whether each of a cell's `shifts` (cells, any, 2) is near any of the same cell's `others`."""
    return (np.abs(shifts[:, :, None] - others[:, None]).max(3) <= within_px).any(2)


def _nearest(points: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of up to `count` of the `points` nearest to each of `queries`."""
    return KDTree(points).query(queries, list(range(1, min(count, len(points)) + 1)))[1]
