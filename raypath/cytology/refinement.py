"""Each cell's own shift, on top of the global alignment. Most start from their neighbours' and need little search."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree

from raypath.cytology.palette import Palette
from raypath.cytology.shifts import COARSE_STEP, Match, climb_from_centre, coarse_shifts, search_exhaustively, tears
from raypath.cytology.views import Sheet

_SHARP, _SAME_BITS = 0.015, 1e-4
_NEAR_SHARE, _AGREEING_SHARE = 8, 64  # of the patch's side: ±32 and ±4 px for 256
_CLIMB_PX = 5
_GUIDES, _SURROUNDING = 3, 8
_PALETTE_CELLS, _PALETTE_PIXELS = 16, 4096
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
        self.corners, self.side_px = corners, patches.shape[1]
        self._fluorescence, self._device = fluorescence, torch.device(device)
        sampled = corners[:: -(-len(corners) // _PALETTE_CELLS)]
        self._palettes = (
            Palette.fit(patches, _PALETTE_PIXELS),
            Palette.fit(fluorescence.cut(sampled - self.side_px, 3 * self.side_px, 4 * COARSE_STEP), _PALETTE_PIXELS),
        )
        self._patches = self._labels(patches, modality=0)

    def exhaustive(self, cells: np.ndarray) -> Shifts:
        """The published search, in a window of three times the patch's side."""
        return self._search(search_exhaustively, cells, np.zeros((len(cells), 2)), self.side_px)

    def wide(self, cells: np.ndarray) -> Shifts:
        """The same window at a sixteenth of the cost."""
        return self._coarse_to_fine(cells, np.zeros((len(cells), 2)), self.side_px)

    def near(self, cells: np.ndarray, guesses: np.ndarray) -> Shifts:
        return self._coarse_to_fine(cells, np.rint(guesses), self.near_px)

    def tears(self, brightfield: np.ndarray, fluorescence: np.ndarray) -> np.ndarray:
        """`shifts.tears` of the cells' finished patches."""
        pairs = self._labels(brightfield, modality=0).split(1), self._labels(fluorescence, modality=1).split(1)
        return torch.cat(list(map(tears, *pairs))).numpy(force=True)

    def has_peak(self, found: Shifts) -> np.ndarray:
        return (found.sharpness > 0) & (found.scores > self.chance_bits)

    @property
    def near_px(self) -> int:
        return self.side_px // _NEAR_SHARE

    @property
    def chance_bits(self) -> float:
        """More information than noise shows at its best shift."""
        return 0.02 + 1000 / self.side_px**2

    def _coarse_to_fine(self, cells: np.ndarray, guesses: np.ndarray, reach_px: int) -> Shifts:
        coarse = torch.cat([coarse_shifts(*batch) for batch in self._batches(cells, guesses, reach_px, COARSE_STEP)])
        return self._search(climb_from_centre, cells, guesses + coarse.numpy(force=True), _CLIMB_PX)

    def _search(self, search: Search, cells: np.ndarray, guesses: np.ndarray, reach_px: int) -> Shifts:
        found = [search(*batch) for batch in self._batches(cells, guesses, reach_px)]
        shifts, *rest = (torch.cat(parts).numpy(force=True) for parts in zip(*found, strict=True))
        return Shifts(shifts + guesses, *rest)

    def _batches(
        self, cells: np.ndarray, guesses: np.ndarray, reach_px: int, step: int = 1
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The labels of some patches, and of the windows about their guesses."""
        window_px = self.side_px + 2 * reach_px
        size = max(1, _WINDOW_PIXELS_AT_ONCE[self._device.type] // window_px**2)
        for first in range(0, len(cells), size):
            own, starts = cells[first : first + size], guesses[first : first + size]
            windows = self._fluorescence.cut(self.corners[own] + starts - reach_px, window_px, step)
            yield self._patches[own], self._labels(windows, modality=1)

    def _labels(self, pixels: np.ndarray, modality: int) -> torch.Tensor:
        return torch.from_numpy(self._palettes[modality](pixels)).to(self._device)


class Refiner:
    """Aligns one region after another, and remembers the cells that matched as guides for the next.

    A cell has matched if its peak is sharp, or lies where a guide's does, or is the best in the whole window.
    """

    def __init__(self) -> None:
        self._corners, self._shifts = np.zeros((0, 2)), np.zeros((0, 2))
        self.exhaustive_searches = 0

    def __call__(self, region: Region) -> tuple[Shifts, np.ndarray]:
        """Each cell's best shift, and whether it matched."""
        count = len(region.corners)
        found = Shifts(np.zeros((count, 2)), *np.zeros((2, count), np.float32))
        matched, searched_wide, searched_whole, hopeless = np.zeros((4, count), bool)
        tried = np.zeros((count, 0, 2))
        surrounding = _nearest(region.corners, region.corners, _SURROUNDING)
        while True:
            guides = self._guides(region.corners)
            agrees = _is_among(found.shifts[:, None], guides, region.side_px / _AGREEING_SHARE)[:, 0]
            if (
                newly := ~matched & region.has_peak(found) & (agrees | searched_whole | (found.sharpness >= _SHARP))
            ).any():
                matched |= newly
                self._corners = np.vstack([self._corners, region.corners[newly]])
                self._shifts = np.vstack([self._shifts, found.shifts[newly]])
                continue
            untried = ~_is_among(guides, tried, region.near_px / 2) & ~(matched | searched_whole)[:, None]
            # Among matched neighbours, a shift far from theirs would be dropped anyway.
            adrift = ~(matched | hopeless) & (matched[surrounding].mean(1) < 0.5)
            if len(cells := np.flatnonzero(untried.any(1))):
                tried = np.concatenate([tried, np.full((count, 1, 2), np.nan)], axis=1)
                tried[cells, -1] = guides[cells, untried[cells].argmax(1)]
                latest = region.near(cells, tried[cells, -1])
            elif len(cells := np.flatnonzero(adrift)[:1]) and not searched_wide[cells]:
                latest, searched_wide[cells] = region.wide(cells), True
                searched_whole[cells] = region.has_peak(latest) & (latest.scores >= found.scores[cells] - _SAME_BITS)
            elif len(cells):
                latest = region.exhaustive(cells)
                self.exhaustive_searches += 1
                searched_whole[cells] = hopeless[cells] = True
                hopeless[surrounding[cells, : _SURROUNDING // 2]] |= latest.scores[0] <= region.chance_bits
            else:
                return found, matched
            better = searched_whole[cells] | (latest.scores > found.scores[cells])
            for column, values in zip(found, latest, strict=True):
                column[cells[better]] = values[better]

    def _guides(self, corners: np.ndarray) -> np.ndarray:
        """The shifts of the nearest matched cells (cells, guides, 2)."""
        if not len(self._corners):
            return np.zeros((len(corners), 0, 2))
        return self._shifts[_nearest(self._corners, corners, _GUIDES)]


def _is_among(shifts: np.ndarray, others: np.ndarray, within_px: float) -> np.ndarray:
    """Whether each of a cell's shifts (cells, any, 2) is near one of its others."""
    return (np.abs(shifts[:, :, None] - others[:, None]).max(3) <= within_px).any(2)


def _nearest(points: np.ndarray, to: np.ndarray, count: int) -> np.ndarray:
    return KDTree(points).query(to, list(range(1, min(count, len(points)) + 1)))[1]
