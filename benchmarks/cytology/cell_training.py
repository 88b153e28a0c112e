"""Peak memory of training, Ray's processes and object store included, as the cells grow tenfold.

    python -m benchmarks.cytology.cell_training FOLDER

Cells are 128 px pairs of noise with seven channels. None is kept between epochs, as in a cohort larger than `cache_gb`,
so all stream through Ray Data into Ray Train. Linux only.
"""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import tifffile
import yaml

from raypath.storage.sheets import write_csv

PATIENTS, SIDE_PX, CHANNELS = 10, 128, {"brightfield": 3, "fluorescence": 4}


def write_study(folder: Path, cells: int) -> Path:
    for (name, channels), patient in product(CHANNELS.items(), range(PATIENTS)):
        (own := folder / name / str(patient)).mkdir(parents=True)
        noise = np.random.default_rng(patient).integers(256, size=(SIDE_PX, SIDE_PX, channels), dtype=np.uint8)
        tifffile.imwrite(own / "0.tif", noise)
        for cell in range(1, cells // PATIENTS):
            (own / f"{cell}.tif").hardlink_to(own / "0.tif")
    rows = [{"id": n, "label": "ab"[n % 2]} | {name: f"{name}/{n}" for name in CHANNELS} for n in range(PATIENTS)]
    write_csv(str(folder / "cohort.csv"), rows)
    study = {"name": "memory", "cohort": "cohort.csv", "patient": "id", "label": "label", "controls": False}
    study["inputs"] = {"cells": {"kind": "cells"} | {name: name for name in CHANNELS}}
    study["models"] = [
        {"model": "early_fusion", "backbone": "test_resnet.r160_in1k", "side": 32, "epochs": 1, "batch_size": 64}
    ]
    study |= {"split": {"train": 0.6, "val": 0.2, "test": 0.2}, "compute": {"cache_gb": 0}}
    (folder / "study.yaml").write_text(yaml.safe_dump(study))
    return folder / "study.yaml"


def peak_gb(command: list[str]) -> float:
    """The most that a command and all its descendants held together, counting shared pages once."""
    process, peak_bytes = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in family))
        time.sleep(1)
    if process.returncode:
        raise SystemExit(process.returncode)
    return peak_bytes / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    root = parser.parse_args().folder.resolve()
    for cells in (3_000, 30_000):
        study = str(write_study(root / str(cells), cells))
        subprocess.run([sys.executable, "-m", "raypath", "prepare", study], check=True, stdout=subprocess.DEVNULL)
        started_s, peak = time.monotonic(), peak_gb([sys.executable, "-m", "raypath", "train", study])
        stored_gb = cells * SIDE_PX**2 * sum(CHANNELS.values()) / 1e9
        print(f"{cells:,} cells ({stored_gb:.2f} GB): a peak of {peak:.2f} GB, in {time.monotonic() - started_s:.0f} s")


if __name__ == "__main__":
    main()
