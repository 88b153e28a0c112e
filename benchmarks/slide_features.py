"""Slides to stored ResNet-18 features on two cores, Ray included, by the clock on the wall.

    python -m benchmarks.slide_features

The slides are 40× Aperio RGB JPEG at 0.2527 µm/px. A steady rate is the further tiles of a larger cohort over the
further time that its whole command takes, and start-up is the rest of that time. LazySlide is timed slide by slide,
after its first.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

import raypath
from benchmarks.scanner_slides import scanner_slide
from benchmarks.workspace import folder, peer_python
from raypath.encoders.catalogue import image_encoder
from raypath.encoders.images import Normalise, TileEncoder
from raypath.hardware import has_bf16, mixed_precision
from raypath.inputs.spread import InProcess
from raypath.storage.sheets import write_csv

CORES, CPU = 2, torch.device("cpu")
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
_STUDY = """\
{name: speed, cohort: cohort.csv, patient: id, label: label, split: {folds: 2}, compute: {cpus: 2, gpus: 0},
 inputs: {slide: {kind: slide, column: slide, encoder: resnet18, precision: %s}}}
"""


def slide(number: int) -> Path:
    path = folder("slide_features") / f"{number}.svs"
    size = {"tiles_across": 32, "tiles_down": 20, "tissue_share": 0.7}
    return (
        path if path.exists() else scanner_slide(path, mpp=0.2527, stored_px=240, codec="rgb", variant=number, **size)
    )


def write_study(home: Path, slides: Sequence[Path], precision: str) -> Path:
    listed = [*map(str, slides), "", "", ""]  # a split takes four patients
    write_csv(f"{home}/cohort.csv", [{"id": n, "label": "ab"[n % 2], "slide": own} for n, own in enumerate(listed)])
    (home / "study.yaml").write_text(_STUDY % precision)
    return home / "study.yaml"


def together(commands: Sequence[Sequence[object]], **variables: str) -> tuple[float, list[str]]:
    """The seconds until all have ended, and what each printed."""
    started_s, options = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    running = [subprocess.Popen(list(map(str, own)), env=os.environ | variables, **options) for own in commands]
    printed = [process.communicate() for process in running]
    assert not any(process.returncode for process in running), printed
    return time.perf_counter() - started_s, [out for out, _ in printed]


def run_raypath(count: int, precision: str, *, on_ray: bool) -> tuple[float, list[np.ndarray]]:
    """The seconds that a cohort takes, and each slide's features."""
    slides, shares = [slide(number) for number in range(count)], 1 if on_ray else CORES
    with tempfile.TemporaryDirectory() as scratch:
        parts = np.array_split(slides, shares)
        studies = [write_study(Path(scratch, str(n)), part, precision) for n, part in enumerate(parts)]
        if on_ray:
            seconds, _ = together([[sys.executable, "-m", "raypath", "prepare", *studies]])
        else:
            commands = [[sys.executable, "-m", __spec__.name, "--without-ray", study] for study in studies]
            seconds, _ = together(commands, **_ONE_THREAD)
        ledger = [entry for study in studies for entry in raypath.prepare(study, spread=InProcess()).ledger]
        assert all(entry.reused for entry in ledger)
        return seconds, [entry.bag.read().features for entry in sorted(ledger, key=lambda entry: entry.source)]


def steady(run: Callable[[int], tuple[float, list[np.ndarray]]], count: int) -> tuple[float, float, list[np.ndarray]]:
    """Tiles a second, seconds of start-up, and the first slides' features."""
    (few_s, few), (many_s, many) = run(CORES), run(count)
    rate = (sum(map(len, many)) - sum(map(len, few))) / (many_s - few_s)
    return rate, few_s - sum(map(len, few)) / rate, few


def run_lazyslide(form: str) -> tuple[float, float, list[np.ndarray]]:
    slides = [slide(number) for number in range(3)]
    with tempfile.TemporaryDirectory() as scratch:
        script = Path(__file__).with_name("lazyslide_features.py")
        seconds, [printed] = together([[peer_python("lazyslide"), "-P", script, form, scratch, *slides]])
        tiles, times_s = np.array(json.loads(printed.splitlines()[-1])).T
        rate = tiles[1:].sum() / times_s[1:].sum()
        return rate, seconds - tiles.sum() / rate, [np.load(f"{scratch}/{own.stem}.npy") for own in slides[:CORES]]


@torch.inference_mode()
def encoder_alone(precision: str) -> float:
    """Tiles a second of raypath's own form of the network, on tensors that are ready."""
    encoder = TileEncoder.load(image_encoder("resnet18"), "cpu", precision)
    images = Normalise({"mean": [0.5] * 3, "std": [0.25] * 3})(torch.randint(256, (8, 256, 256, 3), dtype=torch.uint8))
    with mixed_precision(CPU, wanted=precision != "fp32"):
        for rounds in (10, 60):  # the first warm it up
            started_s = time.perf_counter()
            for _ in range(rounds):
                encoder._network(images)
    return rounds * len(images) / (time.perf_counter() - started_s)


def mean_cosine(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    """The tools lay their grids differently, so slides are compared by their mean features."""
    means = [[own.astype(float).mean(0) for own in pair] for pair in zip(ours, theirs, strict=True)]
    return min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in means)


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    rates, features = {}, {}

    def measure(title: str, found: tuple[float, float, list[np.ndarray]]) -> None:
        rates[title], start_up_s, features[title] = found
        tiles = len(features[title][0])
        print(f"{title}: {rates[title]:.1f} tiles a second after {start_up_s:.0f} s; {tiles} a slide", flush=True)

    measure("raypath", steady(partial(run_raypath, precision="auto", on_ray=True), 12))
    measure("two processes", steady(partial(run_raypath, precision="auto", on_ray=False), 12))
    measure("raypath fp32", steady(partial(run_raypath, precision="fp32", on_ray=True), 6))
    for form in ("default", "fp32", *["bf16"] * has_bf16(CPU)):
        measure(f"LazySlide {form}", run_lazyslide(form))
    _, printed = together([[sys.executable, "-m", __spec__.name, "--encoder-alone", "auto"]] * CORES, **_ONE_THREAD)
    rates["the encoder alone"] = sum(map(float, printed))

    for ours, theirs in zip(features["raypath"], features["two processes"], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-4)
    cosine = mean_cosine(features["raypath"], features["LazySlide fp32"])
    assert cosine > 0.99
    print(f"Mean features agree with LazySlide's of whole tiles at a cosine of {cosine:.4f}.")
    for other in ("LazySlide default", "LazySlide fp32", "LazySlide bf16", "the encoder alone", "two processes"):
        if other in rates:
            print(f"raypath against {other}: {rates['raypath'] / rates[other]:.2f}×")
    print(f"raypath fp32 against LazySlide fp32: {rates['raypath fp32'] / rates['LazySlide fp32']:.2f}×")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--without-ray", study]:
            raypath.prepare(study, spread=InProcess())
        case ["--encoder-alone", precision]:
            print(encoder_alone(precision))
        case _:
            main()
