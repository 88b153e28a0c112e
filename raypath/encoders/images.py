"""Encodes tiles into features."""

from collections.abc import Sequence

import numpy as np
import timm
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.nn import functional

from raypath.encoders.networks import load_network
from raypath.encoders.spec import Encoder
from raypath.errors import EncoderError, SourceError
from raypath.hardware import has_bf16

# A CPU is fastest while a batch's activations stay in cache.
_BATCH_TILES = {"cpu": 8, "cuda": 128}


class Normalise(nn.Module):
    """Turns uint8 tiles (n, side, side, 3) into a network's input (n, 3, h, w), on their own device.

    Args:
        preprocessing: timm's description: `mean`, `std`, and with `fixed_input_size`, `input_size` and `interpolation`.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, preprocessing: dict) -> None:
        super().__init__()
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(preprocessing[name]).view(1, -1, 1, 1), persistent=False)
        self._size_px = tuple(preprocessing["input_size"][1:]) if preprocessing.get("fixed_input_size") else None
        self._interpolation = "bilinear" if preprocessing.get("interpolation") == "bilinear" else "bicubic"

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        images = tiles.permute(0, 3, 1, 2).float()
        if self._size_px not in (None, images.shape[2:]):
            # The whole tile is resized, never cropped: its physical size is what the study stated.
            images = functional.interpolate(images, self._size_px, mode=self._interpolation, antialias=True)
            images.clamp_(0, 255)
        # Three interleaved channels are too short a run to vectorise, so the constants are laid out as a row of pixels.
        mean = torch.empty_like(images[:1, :, :1]).copy_(self.mean)
        std = torch.empty_like(images[:1, :, :1]).copy_(self.std)
        return images.sub_(mean).div_(std)


class TileEncoder:
    """Encodes tiles with a network and its preprocessing, which are kept on one device.

    Args:
        network: Takes normalised images (n, 3, h, w) and gives features (n, width).
        preprocessing: As `Normalise` takes it.
        device: Where to compute.
        precision: `fp32`, `bf16`, or `auto` for bf16 where the hardware has it.
    """

    def __init__(self, network: nn.Module, preprocessing: dict, device: torch.device, precision: str) -> None:
        self.device = device
        if precision == "auto":
            precision = "bf16" if has_bf16(device) else "fp32"
        self.precision = precision
        self._network = network.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._normalise = Normalise(preprocessing).to(device)
        self._batch_tiles = _BATCH_TILES[device.type]
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @classmethod
    def load(cls, encoder: Encoder, device: str, precision: str) -> "TileEncoder":
        """Builds an encoder's network for inference."""
        return cls.folded(*load_network(encoder), torch.device(device), precision)

    @classmethod
    def folded(cls, network: nn.Module, preprocessing: dict, device: torch.device, precision: str) -> "TileEncoder":
        """Builds a tile encoder, first folding batch norm into the convolutions if the network is a ResNet."""
        if isinstance(network, timm.models.ResNet) and isinstance(network.bn1, nn.BatchNorm2d):
            network = fuse(network, inplace=True)
        return cls(network, preprocessing, device, precision)

    def __call__(self, pixels: Sequence[np.ndarray]) -> np.ndarray:
        """Encodes uint8 tiles (side, side, 3). Features are float16 unless one is too large for that."""
        return self.checked(self._encode(pixels, bf16=self.precision == "bf16"), pixels)

    def encode_groups(self, groups: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """Encodes several groups of tiles, in batches that may span groups. Pass each group's features to `checked`."""
        features = self._encode([tile for group in groups for tile in group], bf16=self.precision == "bf16")
        return np.split(features, np.cumsum(list(map(len, groups)))[:-1])

    def checked(self, features: np.ndarray, pixels: Sequence[np.ndarray]) -> np.ndarray:
        """Returns tiles' features in the type that is stored, after encoding them again in fp32 if they overflowed."""
        if self.precision == "bf16" and not np.isfinite(features).all():
            features = self._encode(pixels, bf16=False)
        if not np.isfinite(features).all():
            raise SourceError(
                "The encoder gave NaN or infinity, even in fp32. Check its weights, or use another encoder"
            )
        if np.abs(features).max() > np.finfo(np.float16).max:
            return features
        return features.astype(np.float16)

    def _encode(self, pixels: Sequence[np.ndarray], *, bf16: bool) -> np.ndarray:
        """Encodes tiles in batches. The batch size is halved until it fits the device, and stays at that size."""
        while True:
            batch_size = self._batch_tiles
            try:
                return self._in_batches(pixels, batch_size, bf16=bf16)
            except RuntimeError as error:
                if batch_size == 1 or not isinstance(error, torch.OutOfMemoryError):
                    raise EncoderError(
                        f"The encoder failed on {self.device}: {error}\nIf other work holds its memory, end that; if "
                        "it fails again, use another encoder or device."
                    ) from error
                self._batch_tiles = batch_size // 2

    @torch.inference_mode()
    def _in_batches(self, pixels: Sequence[np.ndarray], batch_size: int, *, bf16: bool) -> np.ndarray:
        features = []
        with torch.autocast(self.device.type, torch.bfloat16, enabled=bf16):
            for first in range(0, len(pixels), batch_size):
                tiles = self._on_device(pixels[first : first + batch_size])
                features.append(self._network(self._normalise(tiles)).float())
        return torch.cat(features).cpu().numpy()

    def _on_device(self, tiles: Sequence[np.ndarray]) -> torch.Tensor:
        """Stacks tiles into one tensor on the device.

        On a GPU this does not wait, so a batch is gathered and copied while the one before is computed.
        """
        if self._copy_stream is None:
            return torch.from_numpy(np.stack(tiles))
        pinned = torch.empty((len(tiles), *tiles[0].shape), dtype=torch.uint8, pin_memory=True)
        np.stack(tiles, out=pinned.numpy())
        compute_stream = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copy_stream):
            batch = pinned.to(self.device, non_blocking=True)
        compute_stream.wait_stream(self._copy_stream)
        batch.record_stream(compute_stream)
        return batch
