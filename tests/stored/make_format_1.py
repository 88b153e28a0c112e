"""Makes `format-1.tar.xz`: a small synthetic study with its output, as the first release stored it.

Run it with a checkout of commit 902eabf as PYTHONPATH. The archive leaves out what a run rebuilds (fits, reports' bags,
MLflow's database, the code packed with a model), and has /STUDY in place of the study's folder.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from archives import pack

import raypath
from raypath.inputs.spread import InProcess
from raypath.models.bundle import MODEL_FORMAT
from tests.builders import FEATURES, feature_rows, train_here, write_study

PATIENTS, NEW_PATIENTS = 40, 6
INPUTS = {
    "slide": FEATURES,
    "report": {"kind": "report", "column": "report", "encoder": "minilm", "mask_terms": ["quartzite"]},
    "clinical": {"kind": "table", "columns": ["age", "side"]},
}
# At this rate it is far too sure of itself, and gets a high temperature.
NETWORK = {"model": "max_mil", "inputs": ["slide"], "epochs": 1, "batch_size": 4, "lr": 0.2}
INNER = {"model": "ensemble", "members": [NETWORK, {"model": "logistic", "inputs": ["clinical"]}]}
MODELS = [
    NETWORK,
    {"model": "dsmil", "inputs": ["slide"], "epochs": 2, "batch_size": 4},
    "logistic",
    "tfidf",
    {"model": "ensemble", "members": [INNER, "tfidf"]},
]


def write_files(folder):
    rng = np.random.default_rng(0)
    rows = feature_rows(folder, PATIENTS + NEW_PATIENTS, signal=1.0)
    for number, row in enumerate(rows):
        words = ["firm", "tan", "soft", "round", "quartzite", {"a": "cystic", "b": "solid"}[row["label"]]]
        (folder / f"{number}.txt").write_text(f"The nodule is {' and '.join(rng.choice(words, 5))}. Margins are free.")
        row |= {"report": f"{number}.txt", "side": rng.choice(["left", "right"])}
    rows[3]["report"] = rows[-1]["file"] = rows[-2]["report"] = ""
    pd.DataFrame([rows[0], *rows[PATIENTS:]]).to_csv(folder / "new.csv", index=False)
    settings = {
        "models": MODELS,
        "controls": False,
        "synthetic": True,
        "case_pages": 1,
        "split": {"folds": 2, "val": 0.2},
    }
    return write_study(folder, rows[:PATIENTS], INPUTS, **settings)


def main(folder):
    assert MODEL_FORMAT == 1
    trained, out = train_here(write_files(folder)), folder / "out"
    expected = {"feature_shaping": trained.prepared.plan.listings["slide"].recipe.shaping(), "probabilities": {}}
    for name in trained.results:
        answers = raypath.predict(out / "models" / name, folder / "new.csv", folder.parent / name, spread=InProcess())
        expected["probabilities"][name] = [answer.row("ab")["p_b"] for answer in answers.answers]
    (folder / "expected.json").write_text(json.dumps(expected))

    mlflow.set_tracking_uri(f"sqlite:///{out}/mlflow.db")
    mlflow.artifacts.download_artifacts("models:/test-ensemble/1", dst_path=str(folder / "registered"))
    for rebuilt in ("registered/code", "out/cache", "out/mlartifacts"):
        shutil.rmtree(folder / rebuilt)
    (out / "mlflow.db").unlink()
    for text in out.glob("bags/*/text.txt"):
        shutil.rmtree(text.parent)

    description = folder / "registered/MLmodel"
    description.write_text(re.sub(r": /\S+/", ": ", description.read_text()))
    pack(folder, "format-1.tar.xz")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "study"))
