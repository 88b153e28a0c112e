"""The clinical demo, whose label follows the sum of two risks: one in the image, and one in the table."""

from pathlib import Path

import cv2
import numpy as np

from raypath.storage.sheets import write_csv

PATIENTS = 180
_HEIGHT_PX = 192
_WIDTH_PX = 256

STUDY = """\
# A synthetic study. Cancer follows from crowded, large nuclei in the image together with lesion size and tobacco in
# the table. The other columns are noise. The encoder and images are smaller than published, to suit two cores.
name: demo-clinical
synthetic: true
cohort: cohort.csv
patient: case_id
label: diagnosis
positive: cancer
output: out
inputs:
  image: {kind: image, column: image, encoder: resnet18, size: [96, 128]}
  clinical: {kind: table, columns: [lesion_cm, tobacco, age, sex, location]}
models: [logistic, svm, knn, {model: random_forest, trees: 100}, {model: xgboost, trees: 100}]
split: {folds: 3}
seed: 0
"""


def write_cohort(folder: Path, patients: int = PATIENTS) -> None:
    """Draws each patient's image, unless that was done already, and writes `cohort.csv`."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    write_csv(str(folder / "cohort.csv"), [_write_patient(folder, number) for number in range(patients)])


def _write_patient(folder: Path, number: int) -> dict[str, object]:
    """Draws a patient's risks until they fit the label, writes the image if missing, and returns the cohort row."""
    rng = np.random.default_rng(number)
    has_cancer = number % 2
    while True:
        atypia = rng.uniform(-1, 1)
        size = rng.uniform(-0.7, 0.7)
        smokes = rng.random() < 0.5
        risk = atypia + size + 0.6 * (smokes - 0.5)
        fits_label = risk > 0.1 if has_cancer else risk < -0.1
        if fits_label:
            break
    image = f"images/{number:03d}.png"
    row = {
        "case_id": f"SYN-{number:03d}",
        "diagnosis": "cancer" if has_cancer else "leukoplakia",
        "image": image,
        "lesion_cm": f"{2.5 + 2.5 * size:.1f}",
        "tobacco": "yes" if smokes else "no",
        "age": rng.integers(35, 85),
        "sex": rng.choice(["F", "M"]),
        "location": rng.choice(["tongue", "lip", "palate"]),
    }
    path = folder / image
    if not path.exists():
        path.write_bytes(cv2.imencode(".png", _draw_tissue(atypia, rng))[1].tobytes())
    return row


def _draw_tissue(atypia: float, rng: np.random.Generator) -> np.ndarray:
    """Draws a BGR image whose nuclei are larger and more crowded as `atypia` goes from -1 to 1."""
    stroma = cv2.GaussianBlur(rng.normal(0, 90, (_HEIGHT_PX, _WIDTH_PX)), (0, 0), 3)[..., None]
    image = (stroma + np.array([205, 170, 230])).clip(0, 255).astype(np.uint8)
    for _ in range(round(130 + 80 * atypia)):
        centre = rng.uniform(0, (_WIDTH_PX, _HEIGHT_PX))
        axes = rng.uniform(0.8, 1.2, 2) * (8 + 2 * atypia)
        colour = rng.normal((140, 60, 95), 10).tolist()
        cv2.ellipse(image, (centre.tolist(), axes.tolist(), rng.uniform(0, 180)), colour, cv2.FILLED, cv2.LINE_AA)
    return image
