"""The cytology demo: each modality shows only half of a cancer patient's cells as abnormal."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from raypath.demo.scans import Faults, ScanPair
from raypath.demo.smears import DENSITY, draw_cell, scatter
from raypath.storage.sheets import write_csv

PATIENTS = 12
_CELLS, _SIDE_PX, _MPP = 48, 1408, 0.46

STUDY = """\
# A synthetic study. In cancer, half the cells stain darkly, which only brightfield shows, and the others have a halo,
# which only fluorescence does. The network is timm's smallest ResNet, so that two cores are enough.
name: demo-cytology
synthetic: true
cohort: cohort.csv
patient: case_id
label: diagnosis
positive: cancer
output: out
inputs:
  cells: {kind: scans, brightfield: brightfield, fluorescence: fluorescence, mpp: 0.46, patch: 128}
models:
  - model: early_fusion
    name: early_fusion
    backbone: test_resnet.r160_in1k
    side: 48
    epochs: 14
    batch_size: 16
    lr: 3e-3
    mixup: 0
    colour_jitter: false
split: {folds: 3, val: 0.17}
seed: 0
"""


def scan_pair(number: int) -> ScanPair:
    """The truth about one patient's scans. Odd numbers have cancer."""
    rng, has_cancer = np.random.default_rng(number), number % 2 == 1
    cells = [draw_cell(_MPP, rng, halo=has_cancer and cell % 2 == 1) for cell in range(_CELLS)]
    if has_cancer:
        for stamp in cells[::2]:
            stamp[..., DENSITY] *= 2.2
    else:  # as much light as a halo gives, or each slide's exposure would tell its label
        radii_um = np.hypot(*(np.indices(cells[0].shape[:2]) - len(cells[0]) // 2)) * _MPP
        for stamp in cells[1::2]:
            stamp[..., -1] += 0.5 * np.exp(-((radii_um / 7) ** 2))
    faults = Faults(
        rng.uniform(0, 360), mirrored=number % 3 == 0, drift_px=2, jump_px=1.5, field_px=1000, planes=(3, 3)
    )
    return ScanPair(scatter(cells, _SIDE_PX, _MPP, rng, filled=0.8), _MPP, faults, rng)


def write_cohort(folder: Path, patients: int = PATIENTS) -> None:
    """Scans each patient's smear, unless that was done already, and writes `cohort.csv`."""
    (folder / "scans").mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(4) as scanners:
        write_csv(str(folder / "cohort.csv"), list(scanners.map(partial(_write_patient, folder), range(patients))))


def _write_patient(folder: Path, number: int) -> dict[str, str]:
    case = f"SYN-{number:03d}"
    scans = {modality: f"scans/{case}.{modality}.ome.tif" for modality in ("brightfield", "fluorescence")}
    if not (last := folder / scans["fluorescence"]).exists():
        scan_pair(number).write(folder / scans["brightfield"], unfinished := last.with_suffix(".part"))
        unfinished.rename(last)
    return {"case_id": case, "diagnosis": ("healthy", "cancer")[number % 2], **scans}
