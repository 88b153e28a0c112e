"""Decoded copies of large pictures that are stored from top to bottom, in the machine's cache.

Each block of tiles opens its slide anew. If each decoded the rows above it, or strips as wide as the slide, time would
grow faster than the picture. So the first block to be read makes an uncompressed copy, and the others use that.
"""

import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from raypath.errors import RunError, StorageError
from raypath.slides.readers.places import Place
from raypath.storage import files, staging

MAX_PIXELS_IN_MEMORY = 4096**2  # about one block of tiles

_COPY_VERSION = 1


class RawCopy:
    """Stands for an array of (height, width, samples), which `write` saves row by row when it is first needed.

    `page` tells the pictures of one file apart.
    """

    def __init__(
        self, place: Place, page: int, shape: tuple[int, int, int], dtype: np.dtype, write: Callable[[BinaryIO], None]
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._place, self._page, self._write = place, page, write
        self._held = ExitStack()

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        rows, columns = (range(side_px)[part] for side_px, part in zip(self.shape, window, strict=False))
        pixels = np.empty((len(rows), len(columns), self.shape[2]), self.dtype)
        pixel_bytes = self.shape[2] * self.dtype.itemsize
        descriptor = self._descriptor
        for y, row in zip(rows, pixels, strict=True):
            os.preadv(descriptor, [row], (y * self.shape[1] + columns.start) * pixel_bytes)
        return pixels

    def close(self) -> None:
        self._held.close()

    @cached_property
    def _descriptor(self) -> int:
        """The file descriptor of the copy, which is made first if no process has made it yet."""
        size_bytes = math.prod(self.shape) * self.dtype.itemsize
        source = files.identity(str(Path(self._place.local_path()).resolve()))
        identity = files.key_of(source, self._page, _COPY_VERSION), size_bytes, ""
        (entry,) = self._held.enter_context(staging.room_for([[identity]]))
        copy = entry / "pixels"
        try:
            with staging.locked(entry / "decoding.lock"):
                if not staging.has_size(copy, size_bytes):
                    self._make(copy)
            return self._held.enter_context(copy.open("rb")).fileno()
        except RunError:
            raise
        except OSError as error:
            raise StorageError(
                f"{entry.parent}: an untiled slide cannot be unpacked here ({error.strerror}). Set RAYPATH_CACHE_DIR "
                "to a local disk with room, and run again; what was finished is kept."
            ) from error

    def _make(self, copy: Path) -> None:
        partial = copy.with_name("partial")
        try:
            with partial.open("wb") as file:
                self._write(file)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(copy)
        finally:
            partial.unlink(missing_ok=True)
