"""Tile encoding, per-cell alignment and two training steps against their plain forms. It needs no Ray, data or weights.

    python -m benchmarks.models.device_steps [--device cuda]

Both sides start from uint8 pixels in main memory. A plain form is what one would first write in PyTorch: fp32, the
usual layout, and for CAFNet whole attention matrices. It is timed in bf16 too. A training step is the network's
alone; `cell_augmentation` times the rest. On a CPU the work is smaller.
"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import cv2
import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from raypath.cytology.refinement import Refiner, Region
from raypath.cytology.views import Sheet
from raypath.encoders.images import TileEncoder
from raypath.hardware import has_bf16, mixed_precision
from raypath.models.cell.networks import cafnet
from raypath.models.cell.networks.backbones import weightless_backbone
from raypath.models.cell.networks.catalogue import build_network

SIDE_PX = 256
_ROUNDS = 3


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Returns the shortest time of several rounds, after one to warm up."""
    clock = time.perf_counter if device.type == "cuda" else time.process_time
    times = []
    for _ in range(1 + _ROUNDS):
        started_s = clock()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(clock() - started_s)
    return min(times[1:])


def compare(
    title: str, count: int, ours: Callable[[], object], plain: Callable[..., object], device: torch.device
) -> None:
    """Prints raypath's rate for `count` items, and its speed-up over the plain form."""
    raypath_s = seconds(ours, device)
    ratios = [f"{seconds(partial(plain, bf16=False), device) / raypath_s:.2f}× plain fp32"]
    if has_bf16(device):
        ratios.append(f"{seconds(partial(plain, bf16=True), device) / raypath_s:.2f}× plain bf16")
    print(f"{title}: {count / raypath_s:,.1f} a second, {', '.join(ratios)}")


def texture(side_px: int, seed: int = 0) -> np.ndarray:
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(side_px, side_px)), (0, 0), 2.5)
    return (128 + 45 * noise / noise.std()).clip(0, 255).astype(np.uint8)


def encoding(architecture: str, count: int, device: torch.device) -> None:
    """Times `TileEncoder` against a plain forward pass, after checking that their features agree."""
    network = timm.create_model(architecture, num_classes=0).eval()
    preprocessing = network.pretrained_cfg
    side_px = 224 if architecture.startswith("vit") else SIDE_PX
    distinct = [np.dstack([texture(side_px, 3 * n + channel) for channel in range(3)]) for n in range(8)]
    tiles = [distinct[n % 8].copy() for n in range(count)]
    encoder = TileEncoder.folded(copy.deepcopy(network), preprocessing, device, "auto")
    mean, std = (torch.tensor(preprocessing[name], device=device).view(3, 1, 1) for name in ("mean", "std"))
    network.to(device)

    @torch.inference_mode()
    def plain(*, bf16: bool) -> Tensor:
        features = []
        step = 128 if device.type == "cuda" else 8
        for first in range(0, count, step):
            pixels = torch.from_numpy(np.stack(tiles[first:][:step])).to(device).permute(0, 3, 1, 2).contiguous()
            with mixed_precision(device, wanted=bf16):
                features.append(network((pixels / 255 - mean) / std).float())
        return torch.cat(features).cpu()

    assert functional.cosine_similarity(torch.tensor(encoder(tiles)).float(), plain(bf16=False)).min() > 0.999
    compare(f"{architecture} tiles", count, partial(encoder, tiles), plain, device)


def alignment(across: int, device: torch.device) -> None:
    """Times `Refiner` against the exhaustive search, on a square of cells with planted shifts."""
    picture = texture((across + 6) * SIDE_PX)
    corners = np.mgrid[3 : 3 + across, 3 : 3 + across].reshape(2, -1).T * SIDE_PX
    shifts = corners // 400 + [20, -40]
    patches = np.stack([picture[y : y + SIDE_PX, x : x + SIDE_PX, None] for x, y in corners + shifts])
    region = partial(Region, corners.astype(float), patches, Sheet(255 - picture[..., None], np.eye(2, 3)), str(device))
    searched_cells = np.arange(len(corners) if device.type == "cuda" else 4)
    assert np.abs(Refiner()(region())[0].shifts - shifts).max() < 1
    ready = region()
    assert np.abs(ready.exhaustive(searched_cells).shifts - shifts[searched_cells]).max() < 1
    raypath_s = seconds(lambda: Refiner()(region()), device) / len(corners)
    plain_s = seconds(lambda: ready.exhaustive(searched_cells), device) / len(searched_cells)
    print(f"Aligned cells: {1 / raypath_s:,.1f} a second, {plain_s / raypath_s:.1f}× the exhaustive search")


def _whole_attention(queries: Tensor, keys: Tensor, values: Tensor, *, transposed: bool) -> Tensor:
    weights = (queries @ keys.mT).softmax(2)
    return (weights.mT if transposed else weights) @ values


def training(model: str, batch: int, side_px: int, device: torch.device) -> None:
    """Times a training step against its plain form, after checking that their losses agree."""
    torch.manual_seed(0)
    plain_network = build_network(model, (3, 4), 1, weightless_backbone("resnet50"))
    for name, parameter in plain_network.named_parameters():
        if name.endswith("gain"):  # at its first value, 0, attention would not show in the loss
            parameter.data.fill_(0.1)
    tuned_network = copy.deepcopy(plain_network).to(device, memory_format=torch.channels_last)
    plain_network.to(device)
    pixels = torch.randint(256, (batch, side_px, side_px, 7), dtype=torch.uint8)
    labels = (torch.arange(batch, device=device) % 2).float()
    optimizers = {
        net: torch.optim.AdamW(net.parameters(), 1e-5, fused=net is tuned_network)
        for net in (plain_network, tuned_network)
    }

    def step(network: nn.Module, images: Tensor, *, bf16: bool) -> Tensor:
        torch.manual_seed(0)  # the same dropout on both sides
        with mixed_precision(device, wanted=bf16):
            logits = network(images)
        loss = functional.binary_cross_entropy_with_logits(logits.float()[:, 0], labels)
        optimizers[network].zero_grad()
        loss.backward()
        optimizers[network].step()
        return loss.detach()

    def ours(*, bf16: bool = True) -> Tensor:
        return step(tuned_network, pixels.to(device, non_blocking=True).permute(0, 3, 1, 2) / 255, bf16=bf16)

    def plain(*, bf16: bool) -> Tensor:
        with mock.patch.object(cafnet, "attend", _whole_attention):
            return step(plain_network, (pixels.permute(0, 3, 1, 2) / 255).contiguous().to(device), bf16=bf16)

    assert abs(ours(bf16=False) - plain(bf16=False)) < 0.01
    compare(f"{model} cells in training", batch, ours, plain, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    is_gpu = device.type == "cuda"
    print(torch.cuda.get_device_name(device) if is_gpu else "One CPU core")
    if not is_gpu:
        torch.set_num_threads(1)
    encoding("resnet18", 2048 if is_gpu else 32, device)
    encoding("vit_large_patch16_224", 1024 if is_gpu else 2, device)
    alignment(8, device)
    training("early_fusion", *((128, SIDE_PX) if is_gpu else (4, 128)), device)
    training("cafnet", *((32, SIDE_PX) if is_gpu else (2, 128)), device)


if __name__ == "__main__":
    main()
