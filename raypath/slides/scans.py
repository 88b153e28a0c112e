"""Reads any box of any focal plane of a scan, slide or picture, at any whole-number shrink and in bounded memory."""

import math
from dataclasses import dataclass
from os import PathLike

import numpy as np

from raypath.errors import SourceError
from raypath.slides.coordinates import Box
from raypath.slides.opening import OpenFile, checked_mpp, opened
from raypath.slides.readers.backends import open_backend
from raypath.slides.readers.base import Choice, is_plausible
from raypath.slides.regions import read_region

_MAX_ASPECT = 1.01


@dataclass(frozen=True)
class Scan(OpenFile):
    """One open scene, for one thread at a time. Its top left is (0, 0), wherever the stage was."""

    mpp: float | None

    @property
    def channels(self) -> tuple[str, ...]:
        return self.backend.contents.channels

    @property
    def is_brightfield(self) -> bool:
        return self.backend.contents.is_brightfield

    @property
    def dtype(self) -> np.dtype:
        return self.backend.contents.dtype

    @property
    def bit_depth(self) -> int:
        return self.backend.contents.bit_depth

    @property
    def planes(self) -> int:
        return self.backend.contents.planes

    @property
    def planes_um(self) -> tuple[float, ...] | None:
        return self.backend.contents.planes_um

    def read(self, box: Box, plane: int, shrink: int = 1) -> np.ndarray:
        """The area average of a level-0 box, as (height / shrink, width / shrink, channels).

        What is unscanned or outside the scan is white in brightfield, and otherwise 0. Damage raises SourceError.
        """
        if shrink < 1 or any(value % shrink for value in box) or min(box[2:]) < 0:
            raise ValueError(f"the box {box} must be in multiples of the shrink, {shrink}, with no negative side")
        if plane not in range(self.planes):
            raise ValueError(f"there is no plane {plane} among {self.planes}")
        x, y, width, height = (int(value) // int(shrink) for value in box)
        return read_region(self.backend, plane, int(shrink), (x, y, width, height))

    def overview(self, plane: int, shrink: int) -> np.ndarray:
        """Reads a whole plane. Its last row and column may overhang."""
        width_px, height_px = (-(-side_px // shrink) * shrink for side_px in self.size_px)
        return self.read((0, 0, width_px, height_px), plane, shrink)


def open_scan(
    path: str | PathLike[str],
    mpp: float | None = None,
    scene: int | None = None,
    time: int | None = None,
    scene_setting: str = "scene",
    *,
    headers_only: bool = False,
) -> Scan:
    """Opens a file on a disk or S3. `mpp` overrides its header; `scene` and `time` count from 0.

    `scene_setting` is the name under which an error asks for a scene.

    Raises:
        SourceError: The file is unreadable, its pixels are not square, or it has several scenes or time points and
            none was chosen.
        NeedsCopyError: With `headers_only`, in place of a download.
        RunError: S3 or the local cache failed. Reading pixels may raise it too.
    """
    choice = Choice(scene, time, scene_setting)
    with opened(str(path), lambda place: open_backend(place, choice), headers_only=headers_only) as (backend, place):
        return Scan(backend, _square_mpp(backend.mpp_xy) if mpp is None else checked_mpp(mpp), place=place)


def _square_mpp(stated: tuple[float, float] | None) -> float | None:
    """Returns the header's pixel size as one number, or None if it is missing or implausible."""
    if stated is None or not all(map(is_plausible, stated)):
        return None
    if max(stated) > _MAX_ASPECT * min(stated):
        raise SourceError(
            f"its pixels are not square: {stated[0]:.4g} by {stated[1]:.4g} µm. "
            "Resample it to square pixels, or give its mpp if the header is wrong."
        )
    return math.sqrt(stated[0] * stated[1])
