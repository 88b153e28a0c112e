"""The regression U-Net, whose output is a bump of height 1 on each nucleus."""

from itertools import product

import cv2
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from raypath.cytology.nuclei.fields import REACH_PX, green
from raypath.cytology.nuclei.peaks import local_maxima, refined
from raypath.cytology.nuclei.saved import read_card, read_weights
from raypath.errors import InputError
from raypath.hardware import mixed_precision

_WIDTH = 64
_MIN_HEIGHT = 0.5
# Small tiles let a CPU skip more glass and stay in its cache.
_TILE_PX = {"cpu": 208, "cuda": 1280}


def with_channels(plane: np.ndarray, channels: int) -> np.ndarray:
    """Converts a grey or RGB plane to the given number of channels, 1 or 3."""
    return plane if plane.shape[2] == channels else np.repeat(green(plane)[..., None], channels, axis=2)


def _conv_block(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, _WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(_WIDTH), nn.ReLU())


class UNet(nn.Module):
    """Eight convolutions from pixels (n, height, width, channels), in 0 to 255, to maps (n, height, width).

    Sides are multiples of 8. An output depends on pixels up to 29 away. `mean` and `deviation` come from the training
    images, never from the input, so a pixel's output does not depend on the region that it is read in.
    """

    mean: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("deviation", torch.ones(channels))
        self.down = nn.ModuleList([_conv_block(channels), _conv_block(_WIDTH), _conv_block(_WIDTH)])
        self.bottleneck = _conv_block(_WIDTH)
        self.up = nn.ModuleList(_conv_block(2 * _WIDTH) for _ in range(3))
        self.output = nn.Linear(_WIDTH, 1)  # a 1×1 convolution, on channels that come last
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features = ((pixels - self.mean) / self.deviation).permute(0, 3, 1, 2)
        skips = []
        with mixed_precision(pixels.device):
            for layer in self.down:
                skips.append(layer(features))
                features = functional.max_pool2d(skips[-1], 2)
            features = self.bottleneck(features)
            for layer in self.up:
                features = layer(torch.cat([functional.interpolate(features, scale_factor=2), skips.pop()], dim=1))
        # In bfloat16 the top of a bump would be flat.
        return self.output(features.permute(0, 2, 3, 1).float())[..., 0]


class UNetDetector:
    """Finds nuclei as the peaks of a U-Net's output, and scores them by their height."""

    def __init__(self, network: UNet, device: str) -> None:
        self._device = torch.device(device)
        for layer in network.eval().modules():
            if isinstance(layer, nn.Sequential):
                layer[0] = fuse_conv_bn_eval(*layer[:2])
                layer[1] = nn.Identity()
        self._network = network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def __call__(self, plane: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights = self._heights(plane, needed=cv2.dilate(allowed.view(np.uint8), np.ones((3, 3), np.uint8)))
        peaks = local_maxima(heights, _MIN_HEIGHT, allowed)
        return refined(heights, peaks), heights[peaks[:, 1], peaks[:, 0]]

    @torch.inference_mode()
    def _heights(self, plane: np.ndarray, needed: np.ndarray) -> np.ndarray:
        """Returns the network's output, left at 0 near the plane's edge and on tiles where no pixel is needed."""
        pixels = torch.tensor(with_channels(plane, len(self._network.mean)), device=self._device)
        heights = np.zeros(plane.shape[:2], np.float32)
        side_px = _TILE_PX[self._device.type]
        inner = np.s_[REACH_PX:-REACH_PX, REACH_PX:-REACH_PX]
        height, width = heights[inner].shape
        for top, left in product(range(0, height, side_px), range(0, width, side_px)):
            tile = np.s_[top : top + side_px + 2 * REACH_PX, left : left + side_px + 2 * REACH_PX]
            if needed[tile][inner].any():
                heights[tile][inner] = self._network(pixels[tile][None])[0][inner].cpu().numpy()
        return heights


def load_unet(folder: str, device: str) -> UNetDetector:
    """Loads the detector that `train_detector` saved."""
    network = UNet(read_card(folder).channels)
    try:
        network.load_state_dict({name: torch.tensor(array) for name, array in read_weights(folder).items()})
    except RuntimeError:
        raise InputError(f"{folder}: the weights are not those of this detector. Copy it again, whole.") from None
    return UNetDetector(network, device)
