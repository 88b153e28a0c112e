"""Small studies, patients and encoders for tests."""

import csv
import json
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import yaml
from PIL import Image

import raypath
from raypath.cluster.backend import RayBackend
from raypath.experiment.backend import InProcessBackend
from raypath.testing.examples import INPUTS, held, new_model, planted_patients  # noqa: F401  Tests import them from here.

FEATURES = {"kind": "features", "column": "file"}


def write_study(folder, rows, inputs, **settings):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "cohort.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
    study = {"name": "test", "cohort": "cohort.csv", "patient": "id", "label": "label", "inputs": inputs}
    (folder / "study.yaml").write_text(yaml.safe_dump(study | {"split": {"folds": 2}} | settings, sort_keys=False))
    return folder / "study.yaml"


def feature_rows(folder, patients=24, classes=2, width=8, signal=3.0, seed=0):
    """Writes a bag per patient whose first features give away the label, and returns the cohort's rows."""
    rng = np.random.default_rng(seed)
    Path(folder).mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(patients):
        label = number % classes
        features = rng.normal(size=(rng.integers(3, 9), width))
        features[:, label] += signal
        np.save(Path(folder) / f"{number}.npy", features)
        age = round(50 + 10 * label + rng.normal(0, 5))
        rows.append({"id": f"p{number:03d}", "label": "abcdefgh"[label], "file": f"{number}.npy", "age": age})
    return rows


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def in_process(executor=None, **methods):
    """The in-process backend, with another executor, `run_fits` or `run_trials` if they are given."""
    backend = InProcessBackend()
    vars(backend).update(methods)
    if executor:
        backend.executor = lambda compute: executor
    return backend


class RayExceptPreparing(RayBackend):
    executor = InProcessBackend.executor


def prepare_here(study, *overrides):
    return raypath.prepare(study, *overrides, backend=in_process())


def train_here(study, *overrides):
    return raypath.train(study, *overrides, backend=in_process())


def tune_here(study, *overrides):
    return raypath.tune(study, *overrides, backend=in_process())


fit_here = InProcessBackend().run_fits


def trials_here(sweep, seen=None):
    """Runs a sweep's trials, and adds their fits to `seen`."""
    with mock.patch.object(sweep, "end", wraps=sweep.end) as end:
        InProcessBackend().run_trials(sweep)
    if seen is not None:
        seen += [call.args[1] for call in end.call_args_list]


def save_timm_model(architecture, folder, **preprocessing):
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    model = timm.create_model(architecture)
    for name, parameter in model.named_parameters():  # residual branches start at zero, which would hide them
        if name.endswith("weight") and not parameter.any():
            parameter.data.fill_(1)
    Path(folder).mkdir(exist_ok=True)
    save_file(model.state_dict(), Path(folder) / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": model.pretrained_cfg | preprocessing}
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return str(folder)


PAIRED_CELLS = {"kind": "cells", "brightfield": "bf", "fluorescence": "fl"}
_SCRATCH = tempfile.TemporaryDirectory()


def cell_rows(folder, patients, classes=2, seed=0, side_px=32):
    """Writes each patient's cells, whose stripes and brightness give away the label, and returns the cohort's rows."""
    rng, rows = np.random.default_rng(seed), []
    y, x = np.indices((side_px, side_px)) // 4 % 2
    for number in range(patients):
        label, folders = number % classes, {name: Path(folder, name, str(number)) for name in ("bf", "fl")}
        rows.append(
            {"id": f"p{number:03d}", "label": "abc"[label]}
            | {name: str(cell_folder) for name, cell_folder in folders.items()}
        )
        for cell_folder, channels in zip(folders.values(), (3, 4), strict=True):
            cell_folder.mkdir(parents=True)
            for cell in range(7 + number % 3):
                pixels = (
                    100 * (y, x, 0 * x)[label][..., None] + 40 * label + rng.integers(40, size=(*x.shape, channels))
                )
                Image.fromarray(pixels.astype(np.uint8)).save(cell_folder / f"{cell}.png")
    return rows


@cache
def cell_patients(count, classes=2, seed=0, side_px=32):
    folder = tempfile.mkdtemp(dir=_SCRATCH.name)
    rows = cell_rows(folder, max(count, 4 * classes), classes, seed, side_px)
    return prepare_here(write_study(folder, rows, {"cells": PAIRED_CELLS})).patients[:count]


def quick_cells(model, backbone, **settings):
    return {"model": model, "backbone": backbone, "side": 32, "epochs": 8, "batch_size": 12, "lr": 3e-3} | settings


def new_cell_model(entry, classes=2):
    return new_model(entry, classes, {"cells": PAIRED_CELLS})


def image_rows(folder, patients, classes=2, seed=0):
    """Writes an image per patient, whose colour gives away the label, and returns the cohort's rows."""
    rng = np.random.default_rng(seed)
    for number in range(patients):
        pixels = rng.integers(40, 100, size=(40, 48, 3)) + 110 * np.eye(3)[number % classes]
        Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/{number}.png")
    return [{"id": f"p{n:03d}", "label": "abc"[n % classes], "image": f"{folder}/{n}.png"} for n in range(patients)]


def image_input(encoder):
    return {"kind": "image", "column": "image", "encoder": encoder, "size": [32, 48]}


@cache
def image_patients(encoder, count, classes=2, seed=0):
    folder = tempfile.mkdtemp(dir=_SCRATCH.name)
    rows = image_rows(folder, count, classes, seed)
    return prepare_here(write_study(folder, rows, {"image": image_input(encoder)})).patients


def new_image_model(entry, encoder, classes=2):
    return new_model(entry, classes, {"image": image_input(encoder)})


def accuracy(model, patients):
    return np.mean(model.predict(patients).argmax(1) == [patient.label for patient in patients])
