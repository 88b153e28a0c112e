"""The interface that every reader of slides and scans implements, and the types that it uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from raypath.errors import SourceError
from raypath.slides.coordinates import Box, Grid, Level, Size

RGB = ("red", "green", "blue")
TRUNCATED = "it is truncated: part of its data is not in the file. Copy or download it again."
ONE_PLANE_ONLY = (
    "Export one brightfield plane as an RGB pyramidal TIFF, or use kind: scans, "
    "which reads stacks and fluorescence from NDPI, CZI, OME-TIFF and QPTIFF."
)
# From a 100× oil objective to a 1× overview. Beyond lie unit errors and print resolutions such as 72 dpi.
MIN_MPP, MAX_MPP = 0.07, 16.0

_UINT8 = np.dtype(np.uint8)


def is_plausible(mpp: float) -> bool:
    """Whether a microscope could have this pixel size."""
    return MIN_MPP <= mpp <= MAX_MPP


def cause_of(error: OSError) -> str:
    """Why a file cannot be read. For a missing object, s3fs gives only its key."""
    return "No such file or directory" if isinstance(error, FileNotFoundError) else error.strerror or str(error)


class Patch(NamedTuple):
    """The pixels of one cell."""

    pixels: np.ndarray  # (h, w, channels), with the background colour where nothing was scanned
    unscanned: np.ndarray  # bool (h, w)


@lru_cache(maxsize=16)
def all_scanned(shape: tuple[int, int]) -> np.ndarray:
    """Returns a mask with nothing unscanned. It takes no memory, and is shared so that `is` can recognise it."""
    return np.broadcast_to(np.False_, shape)


@dataclass(frozen=True)
class Contents:
    """The channels, bit depth and focal planes of a scene. The defaults describe a slide."""

    channels: tuple[str, ...] = RGB
    is_brightfield: bool = True
    dtype: np.dtype = _UINT8
    bit_depth: int = 8
    planes: int = 1
    planes_um: tuple[float, ...] | None = None  # rising

    @property
    def background(self) -> int:
        """White in brightfield, and otherwise black."""
        if not self.is_brightfield:
            return 0
        return 1 if self.dtype.kind == "f" else min(2**self.bit_depth - 1, np.iinfo(self.dtype).max)

    def blank(self, height_px: int, width_px: int) -> np.ndarray:
        return np.full((height_px, width_px, len(self.channels)), self.background, self.dtype)


def channel_names(stated: Sequence[str], count: int) -> tuple[str, ...]:
    """The file's names if it has one for each channel; numbers stand in for the rest."""
    names = stated if len(stated) == count else [""] * count
    return tuple(name or ("grey" if count == 1 else f"channel {index}") for index, name in enumerate(names))


@dataclass(frozen=True)
class Choice:
    """The scene and time point that the user asked for. If a file has several, there is no default."""

    scene: int | None = None
    time: int | None = None
    scene_setting: str = "scene"  # what the user calls it

    def scene_among(self, descriptions: Sequence[str]) -> int:
        """Returns the chosen scene's index, or raises SourceError with the scenes' descriptions."""
        listing = "; ".join(f"{index}: {text}" for index, text in enumerate(descriptions))
        remedy = f"Set {self.scene_setting} to one of 0 to {len(descriptions) - 1}, or export one alone."
        return _chosen("scene", self.scene, len(descriptions), f"scenes ({listing}). {remedy}")

    def time_among(self, count: int) -> int:
        """Returns the chosen time point's index, or raises SourceError."""
        return _chosen("time", self.time, count, "time points. Export one alone.")

    def require_first(self) -> None:
        """Raises SourceError if the user asked a file of one scene and one time point for any other."""
        self.scene_among([""])
        self.time_among(1)


def _chosen(part: str, index: int | None, count: int, several: str) -> int:
    if count == 1 and index not in (None, 0):
        raise SourceError(f"it has no {part} {index}, since it holds only one. Leave that setting out.")
    if count > 1 and index not in range(count):
        raise SourceError(f"it holds {count} {several}")
    return index or 0


class Reader(Protocol):
    """An open slide or scan file."""

    name: str
    scene_count: int  # in the whole file, of which this reads one
    levels: list[Level]  # largest first
    bounds_px: Box
    mpp_xy: tuple[float, float] | None  # as the header states it, however unlikely
    contents: Contents
    block_side: int  # squares of this many tiles a side can be read apart with little decoded twice
    max_cell_px: Size  # cells up to this size, row by row, cover a large area with little waste of time or memory

    def icc_profile(self) -> bytes | None: ...

    def read(
        self, grid: Grid, cells: np.ndarray, shrink: int, *, plane: int = 0, draft: bool = False
    ) -> Iterator[Patch | None]:
        """Yields each cell in turn, or None if its data is damaged. A cell's pixels never depend on the other cells.

        The caller will shrink each patch by `shrink`, which divides the cell's sides and position, so a backend may
        return it already shrunk by any factor of that. With `draft`, it need not do so by area averaging. What lies
        beyond the level's right and bottom edges is not defined.
        """

    def close(self) -> None: ...
