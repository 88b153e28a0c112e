"""The cytology demo: each modality shows only half of a cancer patient's cells as abnormal."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from raypath.demo.scans import ScanDistortions, ScanPair
from raypath.demo.smears import DENSITY, draw_cell, scatter
from raypath.storage.sheets import write_csv

PATIENTS = 12
_CELLS = 48
_SIDE_PX = 1408
_MPP = 0.46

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
    """Builds one patient's pair of scans, with its ground truth. Odd-numbered patients have cancer."""
    rng = np.random.default_rng(number)
    has_cancer = number % 2 == 1
    cells = [draw_cell(_MPP, rng, halo=has_cancer and cell % 2 == 1) for cell in range(_CELLS)]
    if has_cancer:
        for stamp in cells[::2]:
            stamp[..., DENSITY] *= 2.2
    else:  # as much light as a halo gives, or each slide's exposure would reveal its label
        radii_um = np.hypot(*(np.indices(cells[0].shape[:2]) - len(cells[0]) // 2)) * _MPP
        for stamp in cells[1::2]:
            stamp[..., -1] += 0.5 * np.exp(-((radii_um / 7) ** 2))
    faults = ScanDistortions(
        rng.uniform(0, 360), mirrored=number % 3 == 0, drift_px=2, jump_px=1.5, field_px=1000, planes=(3, 3)
    )
    return ScanPair(scatter(cells, _SIDE_PX, _MPP, rng, filled=0.8), _MPP, faults, rng)


def write_cohort(folder: Path, patients: int = PATIENTS) -> None:
    """Scans each patient's smear, unless that was done already, and writes `cohort.csv`."""
    (folder / "scans").mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(partial(_write_patient, folder), range(patients)))
    write_csv(str(folder / "cohort.csv"), rows)


def _write_patient(folder: Path, number: int) -> dict[str, str]:
    """Writes a patient's scans if they are missing, and returns the cohort row."""
    case = f"SYN-{number:03d}"
    scans = {modality: f"scans/{case}.{modality}.ome.tif" for modality in ("brightfield", "fluorescence")}
    fluorescence = folder / scans["fluorescence"]
    if not fluorescence.exists():  # it gets its name only once both scans are complete
        unfinished = fluorescence.with_suffix(".part")
        scan_pair(number).write(folder / scans["brightfield"], unfinished)
        unfinished.rename(fluorescence)
    return {"case_id": case, "diagnosis": "cancer" if number % 2 else "healthy", **scans}
