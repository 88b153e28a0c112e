"""How much of a slide an S3 server sends while the slide is planned and all its blocks are read.

The server is moto on loopback, so bytes and requests are real and times are not. Two slides are one fifth tissue:
one has drawn tissue on noisy glass, and one repeats the tissue and the glass of a real scan. The rest are the small
SVS files in RAYPATH_TEST_DATA. All are read as 0.5 µm/px.
"""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import tifffile
from moto.moto_server.werkzeug_app import DomainDispatcherApplication
from moto.server import ThreadedMotoServer

from raypath.demo.slides import write_pyramid
from raypath.slides.opening import open_slide
from raypath.slides.options import Tiling
from raypath.slides.planning import plan_tiles
from raypath.slides.tiles import read_tiles
from raypath.storage import files

TISSUE_SHARE = 0.2


@dataclass
class Served:
    """The path and bytes of each reply to a GET. `fault` may answer a path with a status and an S3 error code."""

    replies: list[tuple[str, int]] = field(default_factory=list)
    fault: Callable[[str], tuple[str, str] | None] = lambda _: None

    def sizes(self, ending: str = "") -> list[int]:
        return [size for path, size in self.replies if path.endswith(ending)]


@contextmanager
def watching() -> Iterator[Served]:
    """Records the replies of every moto server in this process."""
    served = Served()
    answer = DomainDispatcherApplication.__call__

    def watched(application: DomainDispatcherApplication, request: dict, start_response: Callable) -> list[bytes]:
        if request["REQUEST_METHOD"] != "GET":
            return answer(application, request, start_response)
        if fault := served.fault(request["PATH_INFO"]):
            start_response(fault[0], [("Content-Type", "application/xml")])
            return [f"<Error><Code>{fault[1]}</Code><Message>planted</Message></Error>".encode()]
        body = b"".join(answer(application, request, start_response))
        served.replies.append((request["PATH_INFO"], len(body)))
        return [body]

    with patch.object(DomainDispatcherApplication, "__call__", watched):
        yield served


def drawn_patches(glass_noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Draws a patch of tissue, and a patch of glass with sensor noise of this standard deviation."""
    rng = np.random.default_rng(0)
    grain = cv2.resize(rng.normal(0, 22, (200, 200)), (600, 600), interpolation=cv2.INTER_CUBIC)[..., None]
    noise = rng.normal(0, glass_noise, (600, 600, 1))
    tissue, glass = np.add((220, 140, 185), grain), np.add((236, 235, 237), noise)
    return tissue.clip(0, 255).astype(np.uint8), glass.clip(0, 255).astype(np.uint8)


def write_fifth_tissue_slide(path: Path, tissue: np.ndarray, glass: np.ndarray, side_px: int) -> Path:
    """Writes a square 20× slide with a disc of tissue on a fifth of its area."""
    pixels, stained = (
        np.pad(sample, [(0, side_px - len(sample)), (0, side_px - sample.shape[1]), (0, 0)], "wrap")
        for sample in (glass, tissue)
    )
    centre = (int(0.45 * side_px), int(0.55 * side_px))
    radius = round(side_px * (TISSUE_SHARE / np.pi) ** 0.5)
    cv2.copyTo(stained, cv2.circle(np.zeros((side_px, side_px), np.uint8), centre, radius, 1, cv2.FILLED), pixels)
    write_pyramid(path, pixels, mpp=0.5)
    return path


def stored_bytes_under(path: Path, cells: np.ndarray) -> int:
    """Returns the bytes of the stored tiles at these cells, which any reader must fetch.

    Stored tiles and cells must coincide.
    """
    with tifffile.TiffFile(path) as tiff:
        counts = np.reshape(tiff.pages.first.databytecounts, tiff.pages.first.chunked[:2])
    return int(counts[cells[:, 1], cells[:, 0]].sum())


def tile_all(uri: str) -> tuple[np.ndarray, int]:
    """Opens the slide for its plan and again for each block, as `prepare` does.

    Returns the planned cells and the grid's size.
    """
    with open_slide(uri, mpp=0.5) as slide:
        plan = plan_tiles(slide, Tiling())
    for block in np.unique(plan.block):
        with open_slide(uri, mpp=0.5) as slide:
            read_tiles(slide, Tiling(), plan.cells[plan.block == block])
    return plan.cells, plan.grid_tiles


def _report(name: str, path: Path, *, is_aligned: bool = True) -> None:
    uri = f"s3://slides/{name}.svs"
    files.upload(path, uri)
    with watching() as served:
        cells, grid_tiles = tile_all(uri)
    size = path.stat().st_size
    needed = f", of which {stored_bytes_under(path, cells) / size:.1%} lie under planned tiles" if is_aligned else ""
    print(
        f"{name}: {len(cells) / grid_tiles:.1%} of {grid_tiles} tiles planned; {size / 1e6:.0f} MB{needed}; "
        f"{sum(served.sizes()) / size:.1%} fetched in {len(served.sizes())} requests"
    )


def main() -> None:
    real = Path(os.environ["RAYPATH_TEST_DATA"], "slides/svs")
    scan = tifffile.imread(real / "cmu-1-small-region.svs")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing")
    os.environ |= dict.fromkeys(
        ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), "http://{}:{}".format(*server.get_host_and_port())
    )
    os.environ["AWS_DEFAULT_REGION"] = "us-east-1"
    files.filesystem("s3://slides").mkdir("slides")
    patches = {
        "noisy glass": drawn_patches(5),
        "real tissue and glass": (scan[900:1400, 1000:1400], scan[:600, 200:700]),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (tissue, glass) in patches.items():
            _report(name, write_fifth_tissue_slide(Path(folder, "slide.svs"), tissue, glass, 16_384))
    for path in sorted(real.glob("*.svs")):
        _report(path.stem, path, is_aligned=False)
    server.stop()


if __name__ == "__main__":
    main()
