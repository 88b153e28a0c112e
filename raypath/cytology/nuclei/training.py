"""Trains the U-Net on small random crops."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice
from operator import attrgetter

import cv2
import numpy as np
import torch
from scipy.spatial import KDTree

from raypath.cytology.nuclei.blobs import BlobDetector
from raypath.cytology.nuclei.examples import Example
from raypath.cytology.nuclei.fields import dark_spots
from raypath.cytology.nuclei.peaks import MERGE_PX
from raypath.cytology.nuclei.unet import UNet, with_channels

STEPS_PER_EPOCH = 16
_BATCH_CROPS = 8
_CROP_PX = 48
_TARGET_SIGMA_PX = 3
_LEARNING_RATE = 1e-3
_MAX_TURN_DEGREES = 30
_MAX_SHIFT = 0.3
_MAX_ZOOM = 1.3
_MAX_STAIN_GAIN = 1.3
_MAX_LAMP_GAIN = 1.1
_LOOKALIKE_SCORE = 0.06
_SPOT_GRID_PX = 6


class Crops:
    """Draws augmented crops: half on marks, and the rest on lookalikes and dark spots, as glass teaches little."""

    def __init__(self, examples: Sequence[Example], seed: int) -> None:
        self.channels = max(example.field.planes[0].shape[2] for example in examples)
        self._random = np.random.default_rng(seed)
        marks = _crop_centres(examples, attrgetter("points"))
        lookalikes = _crop_centres(examples, _lookalikes)
        spots = _crop_centres(examples, _spots)
        self._pools = [pool for pool in (marks, lookalikes, marks, spots) if pool]

    def batch(self, size: int) -> tuple[np.ndarray, ...]:
        """Returns pixels (size, side, side, channels), and the targets and their weights (size, side, side)."""
        crops = []
        for pool in islice(cycle(self._pools), size):
            example, centre = pool[self._random.integers(len(pool))]
            crops.append(self._crop(example, centre))
        return tuple(np.array(part, np.float32) for part in zip(*crops, strict=True))

    def _crop(self, example: Example, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the pixels, targets and weights of one randomly transformed crop near `centre`."""
        random = self._random
        size = (_CROP_PX, _CROP_PX)
        turn = random.uniform(-_MAX_TURN_DEGREES, _MAX_TURN_DEGREES)
        zoom = _MAX_ZOOM ** random.uniform(-1, 1)
        flips = random.permutation(np.diag(random.choice([-1, 1], 2)))
        linear = flips @ cv2.getRotationMatrix2D((0, 0), turn, zoom)[:, :2]
        shift = _CROP_PX * (0.5 + random.uniform(-_MAX_SHIFT, _MAX_SHIFT, 2)) - linear @ centre
        matrix = np.column_stack([linear, shift])
        plane = example.field.planes[random.integers(len(example.field.planes))]
        pixels = cv2.warpAffine(plane, matrix, size, borderMode=cv2.BORDER_REPLICATE).reshape(*size, -1)
        stain, lamp = _MAX_STAIN_GAIN ** random.uniform(-1, 1), _MAX_LAMP_GAIN ** random.uniform(-1, 1, pixels.shape[2])
        pixels = np.minimum(255 * lamp * (pixels / 255) ** stain, 255).astype(np.uint8)
        weights = cv2.warpAffine(example.known, matrix, size, flags=cv2.INTER_NEAREST)
        return with_channels(pixels, self.channels), bumps(example.points @ linear.T + shift, _CROP_PX), weights


def bumps(points: np.ndarray, side_px: int) -> np.ndarray:
    """Returns a target map (side, side): the maximum of Gaussians of height 1, one on each point."""
    across, down = np.exp(-0.5 * ((np.arange(side_px) - points.T[..., None]) / _TARGET_SIGMA_PX) ** 2)
    heights = (down[:, :, None] * across[:, None, :]).max(axis=0, initial=0)
    return heights.round(6)  # the tails would be denormal numbers, which are slow


def _crop_centres(
    examples: Sequence[Example], points_of: Callable[[Example], np.ndarray]
) -> list[tuple[Example, np.ndarray]]:
    """Returns every point that `points_of` gives on annotated pixels, with its example."""
    return [(example, point) for example in examples for point in example.only_known(points_of(example))]


def _lookalikes(example: Example) -> np.ndarray:
    """Returns what a lenient blob detector finds and the user did not mark: leucocytes, debris and folds."""
    plane = example.field.planes[0]
    blobs, _ = BlobDetector(min_score=_LOOKALIKE_SCORE)(plane, dark_spots(plane))
    return blobs[KDTree(example.points).query(blobs)[0] > MERGE_PX]


def _spots(example: Example) -> np.ndarray:
    """Returns an even sample of the pixels at which a nucleus would be sought."""
    return np.argwhere(dark_spots(example.field.planes[0])[::_SPOT_GRID_PX, ::_SPOT_GRID_PX])[:, ::-1] * _SPOT_GRID_PX


def fit(examples: Sequence[Example], epochs: int, seed: int, device: str, on_step: Callable[[int], None]) -> UNet:
    """Trains a U-Net by squared error over the annotated pixels. `on_step` is called with the number of steps done."""
    crops = Crops(examples, seed)
    torch.manual_seed(seed)
    network = UNet(crops.channels)
    sample = torch.from_numpy(crops.batch(256)[0]).flatten(0, 2)
    network.mean = sample.mean(0)
    network.deviation = sample.std(0)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    steps = epochs * STEPS_PER_EPOCH
    optimizer = torch.optim.RMSprop(network.parameters(), _LEARNING_RATE, alpha=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _LEARNING_RATE, steps, pct_start=0.1, cycle_momentum=False
    )
    for step in range(steps):
        pixels, targets, weights = (torch.from_numpy(part).to(device) for part in crops.batch(_BATCH_CROPS))
        optimizer.zero_grad()
        loss = (weights * (network(pixels) - targets).square()).mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        on_step(step + 1)
    return network.eval()
