"""Tests a planted signal that neither modality holds alone: whether their granules lie in the same places.

    python -m benchmarks.cytology.pixel_relation FOLDER

Every cell has twelve dark granules in brightfield and twelve bright ones in fluorescence, all placed at random. In
cancer they coincide. Models are trained aligned, and tested at each displacement.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import yaml

import raypath
from raypath.storage.sheets import write_csv

PATIENTS = 20
CELLS = 100
STORED_PX = 80
_GRANULES = 12
_GRANULE_PX = 4
TRAINING = {"backbone": "test_resnet.r160_in1k", "side": 64, "epochs": 12, "batch_size": 32, "lr": 3e-3, "mixup": 0}


def granules(rng: np.random.Generator) -> np.ndarray:
    """Draws a soft mask of randomly placed granules."""
    mask = np.zeros((STORED_PX, STORED_PX), np.float32)
    for centre in rng.integers(STORED_PX, size=(_GRANULES, 2)).tolist():
        cv2.circle(mask, centre, _GRANULE_PX, 1, cv2.FILLED)
    return cv2.GaussianBlur(mask, (0, 0), 1)[..., None]


def write_study(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    rows = []
    for patient in range(PATIENTS):
        has_cancer = patient % 2
        folders = {name: f"{name}/{patient}" for name in ("brightfield", "fluorescence")}
        rows.append({"id": patient, "label": "cancer" if has_cancer else "healthy", **folders})
        for cell in range(CELLS):
            dark = granules(rng)
            bright = dark if has_cancer else granules(rng)
            images = 200 - dark * [90, 130, 120], 40 + bright * [150, 100, 60, 120]
            for cell_folder, image in zip(folders.values(), images, strict=True):
                noisy = rng.normal(image, 6).clip(0, 255).astype(np.uint8)
                path = folder / cell_folder / f"{cell}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                if not path.exists():
                    cv2.imwrite(str(path), noisy)
    write_csv(str(folder / "cohort.csv"), rows)
    displaced = TRAINING | {"misalign_px": [0, 4, 8, 16], "misalign_training": False}
    study = {
        "name": "pixel-relation",
        "synthetic": True,
        "cohort": "cohort.csv",
        "patient": "id",
        "label": "label",
        "positive": "cancer",
        "inputs": {"cells": {"kind": "cells", "brightfield": "brightfield", "fluorescence": "fluorescence"}},
        "models": [{"model": name} | displaced for name in ("cafnet", "early_fusion")],
        "split": {"train": 0.6, "val": 0.1, "test": 0.3},
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    return folder / "study.yaml"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name, result in raypath.train(write_study(parser.parse_args().folder.resolve())).results.items():
        if result.cells:
            print(f"{name:28} cell AUC {result.cells.bootstrap.values['auc']:.3f}")
