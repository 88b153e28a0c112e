"""The slide and report demo: four classes, which each input alone narrows down only to two."""

from pathlib import Path

import numpy as np

from raypath.demo.reports import draw_report
from raypath.demo.slides import draw_slide
from raypath.storage.sheets import write_csv

PATIENTS = 72
# The slide shows whether nuclei are crowded, and the report whether the tumour invades.
_CLASSES = {"alphoma": (False, False), "betoma": (False, True), "gammoma": (True, False), "deltoma": (True, True)}

STUDY = """\
# A synthetic study. The slide tells half of the label and the report the other half.
name: demo-slides
synthetic: true
cohort: cohort.csv
patient: case_id
label: subtype
output: out
inputs:
  slide: {kind: slide, column: slide, mpp: 0.5, tile: 256, encoder: resnet18}
  report: {kind: report, column: report, encoder: minilm}
models:
  - {model: mpath_net, epochs: 12}
  - {model: abmil, epochs: 12}
  - logistic
  - tfidf
split: {folds: 3}
seed: 0
tune:  # raypath tune study.yaml
  trials: 8  # in each fold
  grace_epochs: 3
  space:
    fusion: [concat, gated, tensor, cross_attention]
    aggregator: [dsmil, abmil, mean_mil]
    lr: {low: 3e-5, high: 1e-3, log: true}
    dropout: {low: 0, high: 0.5}
"""


def write_cohort(folder: Path, patients: int = PATIENTS) -> None:
    """Draws each patient's files, unless they are there already, and writes `cohort.csv`."""
    rows = []
    for kind in ("slides", "reports"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for number in range(patients):
        rng = np.random.default_rng(number)
        subtype, (crowded, invasive) = list(_CLASSES.items())[number % len(_CLASSES)]
        case = f"SYN-{number:03d}"
        slide, report = f"slides/{case}.svs", f"reports/{case}.pdf"
        if not (folder / report).exists():  # the report is written last
            _draw_slide(folder / slide, rng, crowded=crowded)
            draw_report(folder / report, invasive=invasive, diagnosis=subtype, rng=rng)
        rows.append({"case_id": case, "subtype": subtype, "slide": slide, "report": report})
    rows[1]["report"] = ""  # real cohorts have gaps
    write_csv(str(folder / "cohort.csv"), rows)


def planted_boxes(number: int, scratch: Path) -> np.ndarray:
    """Returns the level-0 boxes of the crowded fields on a patient's slide, by drawing it again in `scratch`."""
    crowded, _ = list(_CLASSES.values())[number % len(_CLASSES)]
    return _draw_slide(scratch / "slide.svs", np.random.default_rng(number), crowded=crowded)


def _draw_slide(path: Path, rng: np.random.Generator, *, crowded: bool) -> np.ndarray:
    """Draws a slide at a random one of two pixel sizes, and returns the boxes of its crowded fields."""
    return draw_slide(path, crowded=crowded, rng=rng, mpp=float(rng.choice([0.25, 0.5], p=[0.25, 0.75])))
