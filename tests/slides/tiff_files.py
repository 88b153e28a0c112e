"""Writes slides as scanners lay them out, with tags and levels that libvips cannot give."""

from pathlib import Path

import tifffile

from tests.slides.scan_files import shrunk


def write_slide(path, pixels, *, mpp, downsamples=(1, 4), stored_tile_px=256, quality=85, **tiff_options):
    """A tiled JPEG pyramid: Aperio's if `path` ends in `.svs`, else a generic TIFF. `tiff_options` go to tifffile."""
    is_svs = Path(path).suffix == ".svs"
    with tifffile.TiffWriter(path) as tiff:
        for downsample in downsamples:
            options = {"photometric": "rgb", "tile": (stored_tile_px,) * 2, "metadata": None}
            if "compression" not in tiff_options:
                options |= {"compression": "jpeg", "compressionargs": {"level": quality}}
            if is_svs:
                options["description"] = "Aperio-style synthetic slide\n" + (f"|MPP = {mpp}" if mpp else "")
            elif mpp:
                options |= {"resolution": (10_000 / (mpp * downsample),) * 2, "resolutionunit": "centimeter"}
            is_reduced = downsample > 1 and not is_svs
            tiff.write(shrunk(pixels, downsample), subfiletype=int(is_reduced), **options | tiff_options)
