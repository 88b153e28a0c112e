"""CPU time and peak memory of planning an untiled picture and reading all its tiles, at two sizes.

    RAYPATH_TEST_DATA=/path/to/data python -m benchmarks.slides.untiled_slides

The pictures repeat real H&E at 0.5 µm/px. Each is measured in a new process with an empty cache, so the time includes
making its decoded copy.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tifffile

from benchmarks.slides.slide_scaling import measure
from benchmarks.workspace import folder
from raypath.slides.readers.vips import libvips

SIDES_PX = (8192, 16_384)
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "JPEG": ("jpg", {"Q": 85}),
    "PNG": ("png", {"compression": 1}),
    "TIFF in deflate strips": ("tif", {"compression": "deflate", "level": 1}),
}


def write_picture(path: Path, side_px: int, options: dict[str, Any]) -> None:
    """Writes a picture of glass with a square of tissue in the middle, on a quarter of the area."""
    scan = tifffile.imread(Path(os.environ["RAYPATH_TEST_DATA"], "slides/svs/cmu-1-small-region.svs"))
    patch = libvips().Image.new_from_array(scan[1940:2452, 760:1272], interpretation="srgb")
    tissue = patch.replicate(*[side_px // 2 // patch.width] * 2)
    picture = tissue.gravity("centre", side_px, side_px, background=[243, 242, 244])
    picture.copy(xres=2000, yres=2000).write_to_file(str(path), **options)


def main() -> None:
    for name, (suffix, options) in FORMATS.items():
        for side_px in SIDES_PX:
            with TemporaryDirectory(dir=folder("untiled")) as scratch:
                os.environ["RAYPATH_CACHE_DIR"] = scratch
                path = Path(scratch, f"slide.{suffix}")
                write_picture(path, side_px, options)
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    cost = process.submit(measure, path).result()
            megapixels = side_px**2 / 1e6
            print(
                f"{name}, {megapixels:.0f} megapixels: {cost.kept} tiles, {cost.total_s:.1f} CPU s "
                f"({1000 * cost.total_s / megapixels:.0f} s a gigapixel), peak {cost.peak_gb:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
