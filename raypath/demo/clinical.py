"""The clinical demo: the label follows the sum of a risk that only the image shows and one that only the table does."""

from pathlib import Path

import cv2
import numpy as np

from raypath.storage.sheets import write_csv

PATIENTS = 180
_HEIGHT_PX, _WIDTH_PX = 192, 256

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
    rng, has_cancer = np.random.default_rng(number), number % 2
    while True:
        atypia, size, smokes = rng.uniform(-1, 1), rng.uniform(-0.7, 0.7), rng.random() < 0.5
        if (atypia + size + 0.6 * (smokes - 0.5)) * (2 * has_cancer - 1) > 0.1:
            break
    row = {"case_id": f"SYN-{number:03d}", "diagnosis": ("leukoplakia", "cancer")[has_cancer]}
    row |= {
        "image": f"images/{number:03d}.png",
        "lesion_cm": f"{2.5 + 2.5 * size:.1f}",
        "tobacco": ("no", "yes")[int(smokes)],
    }
    noise = {
        "age": rng.integers(35, 85),
        "sex": rng.choice(["F", "M"]),
        "location": rng.choice(["tongue", "lip", "palate"]),
    }
    if not (path := folder / row["image"]).exists():
        path.write_bytes(cv2.imencode(".png", _tissue(atypia, rng))[1].tobytes())
    return {**row, **noise}


def _tissue(atypia: float, rng: np.random.Generator) -> np.ndarray:
    """Blue, green and red."""
    stroma = cv2.GaussianBlur(rng.normal(0, 90, (_HEIGHT_PX, _WIDTH_PX)), (0, 0), 3)[..., None]
    image = (stroma + np.array([205, 170, 230])).clip(0, 255).astype(np.uint8)
    for _ in range(round(130 + 80 * atypia)):
        centre, axes = rng.uniform(0, (_WIDTH_PX, _HEIGHT_PX)), rng.uniform(0.8, 1.2, 2) * (8 + 2 * atypia)
        colour = rng.normal((140, 60, 95), 10).tolist()
        cv2.ellipse(image, (centre.tolist(), axes.tolist(), rng.uniform(0, 180)), colour, cv2.FILLED, cv2.LINE_AA)
    return image
