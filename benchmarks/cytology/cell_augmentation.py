"""Cell pairs per CPU second, loaded and augmented as published: raypath against torchvision, cell by cell.

    RAYPATH_TEST_DATA=/path/to/data python -m benchmarks.cytology.cell_augmentation

Cells are 256 px with 3 + 4 channels, and leave at 224 px in shuffled batches. Decoding time follows the content, so
they are cut from real images: a Pap-stained field, and four grey panels of a multiplex fluorescence set. torchvision's
side decodes two PNG files a cell, and keeps them contiguous and uint8 until after the resize, which speeds it up. Both
sides run on one thread, read files that the system has cached, and take turns batch by batch.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.io import decode_image
from torchvision.transforms import v2

from raypath.storage.cells import pixels_uri, read_cells, write_cells
from raypath.training.augmentation import Augmenter

STORED_PX = 256
SIDE_PX = 224
MODALITIES = {"brightfield": 3, "fluorescence": 4}
MEAN = torch.full((7,), 120.0)
STD = torch.full((7,), 50.0)

BRIGHTFIELD = v2.Compose(
    [
        v2.RandomChoice([v2.RandomPosterize(3), v2.GaussianBlur(5, 1.5), v2.RandomSolarize(100)], [0.4, 0.2, 0.4]),
        v2.ColorJitter(0.5, 0.2, 0.2, 0.2),
    ]
)
CHANNEL_JITTER = v2.ColorJitter(0.8, 0.8)
FLUORESCENCE_BLUR = v2.GaussianBlur(5, (0.3, 3.2))
SHARED = v2.Compose(
    [
        v2.RandomResizedCrop(SIDE_PX, (0.5, 1)),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32),
        v2.Normalize(MEAN.tolist(), STD.tolist(), inplace=True),
    ]
)


def augment_one(brightfield: Tensor, fluorescence: Tensor) -> Tensor:
    """Augments one cell with torchvision."""
    fluorescence = FLUORESCENCE_BLUR(torch.cat([CHANNEL_JITTER(channel) for channel in fluorescence.split(1)]))
    return SHARED(torch.cat([BRIGHTFIELD(brightfield), fluorescence]))


def write_both_ways(data: Path, folder: Path, count: int, generator: np.random.Generator) -> None:
    """Cuts cells from real images, and stores them both as PNG files and in raypath's format."""
    field = np.asarray(Image.open(data / "oralscreen-nuclei/000024.jpg").convert("RGB"))
    panels = np.hsplit(np.asarray(Image.open(data / "ihc-fluorescence/Lung1.png").convert("L")), 6)[1:5]
    cells = np.empty((count, STORED_PX, STORED_PX, 7), np.uint8)
    for number, cell in enumerate(cells):
        for name, source, part in zip(MODALITIES, (field, np.dstack(panels)), np.dsplit(cell, [3]), strict=True):
            y, x = generator.integers(np.array(source.shape[:2]) - STORED_PX)
            part[:] = source[y : y + STORED_PX, x : x + STORED_PX]
            Image.fromarray(part).save(folder / f"{name}-{number}.png")
    write_cells(str(folder), 0, count, [(cells, {})])


def decode_cells(folder: Path, numbers: np.ndarray) -> list[list[Tensor]]:
    return [
        [decode_image(str(folder / f"{name}-{number}.png")).contiguous() for name in MODALITIES] for number in numbers
    ]


def load_cells(folder: Path, numbers: np.ndarray) -> Tensor:
    uris = [pixels_uri(str(folder), 0)] * len(numbers)
    return torch.from_numpy(read_cells(uris, numbers, (STORED_PX, STORED_PX, 7)))


def timed(work: Callable, *arguments: object) -> tuple[object, float]:
    """Returns the result of a call, and its CPU seconds."""
    started_s = time.process_time()
    return work(*arguments), time.process_time() - started_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=256)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--batches", type=int, default=8)
    options = parser.parse_args()
    if "RAYPATH_TEST_DATA" not in os.environ:
        parser.error("set RAYPATH_TEST_DATA to the folder of real test files")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    augmenter = Augmenter(MODALITIES, MEAN, STD, SIDE_PX)
    seconds = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_both_ways(Path(os.environ["RAYPATH_TEST_DATA"]), folder, options.cells, generator)
        for _ in range(1 + options.batches):  # the first warms up
            numbers = generator.choice(options.cells, options.batch, replace=False)
            pixels, read_s = timed(load_cells, folder, numbers)
            _, batched_s = timed(augmenter.train, pixels, generator)
            pairs, decode_s = timed(decode_cells, folder, numbers)
            _, one_by_one_s = timed(lambda pairs: torch.stack([augment_one(*pair) for pair in pairs]), pairs)
            seconds.append([(read_s, decode_s), (batched_s, one_by_one_s)])
    loading, augmenting = np.mean(seconds[1:], axis=0) / options.batch
    steps = {"loading": loading, "augmenting": augmenting, "both": loading + augmenting}
    for step, (ours_s, theirs_s) in steps.items():
        print(f"{step:11}{1 / ours_s:5.0f} against {1 / theirs_s:4.0f} cells/s = {theirs_s / ours_s:4.1f}×")


if __name__ == "__main__":
    main()
