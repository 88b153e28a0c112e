"""Reads case pages back, and holds the slides demo's attention to what was planted."""

import base64
import io
import json
import re
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

from raypath.commands.explain import explain_cases
from raypath.commands.export import export
from raypath.demo.cohort import planted_boxes
from raypath.experiment.saved_study import open_saved_study
from raypath.explain.attention import attention_of
from tests.builders import in_process


def decoded(address, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert(mode))


def overlays(html):
    """Each panel's overlay, as RGBA."""
    return [decoded(data_uri, "RGBA") for data_uri in re.findall(r'class="overlay"[^>]*href="([^"]+)"', html)]


def top_tiles(html):
    """Each panel's top tiles: the box, and the picture if there is one."""
    return [
        [
            (tuple(map(int, box.split())), decoded(picture) if picture else None)
            for box, picture in re.findall(r'data-box="([^"]+)"[^>]*>\s*(?:<img src="([^"]+)")?', panel)
        ]
        for panel in html.split('<div class="tiles">')[1:]
    ]


def redness(overlay, size_px, boxes):
    """Red less blue at the middle of each level-0 box."""
    x, y = ((boxes[:, :2] + boxes[:, 2:] / 2) * overlay.shape[1::-1] / size_px).astype(int).T
    return overlay[y, x, 0].astype(int) - overlay[y, x, 2]


def is_among(boxes, others):
    return (np.asarray(boxes)[:, None] == others).all(2).any(1)


def planted_tile_scores(demo_folder, name):
    """How well a model's attention finds the crowded tiles of test patients, as means over their slides."""
    study = Path(demo_folder) / "study.yaml"
    saved_study = open_saved_study(study, backend=in_process())
    panel = saved_study.asked.index(name)
    found = {name: [] for name in ("attention", "overlay", "top_tiles", "geojson")}
    with tempfile.TemporaryDirectory() as scratch:
        planted = {
            patient_id: planted_boxes(int(patient_id.removeprefix("SYN-")), Path(scratch))
            for patient_id in saved_study.patients
        }
        planted = {patient: boxes for patient, boxes in planted.items() if len(boxes)}
        for model, patients in saved_study.tested(name):
            for patient in patients:
                if patient.id not in planted:
                    continue
                ((_, bag, weights),) = attention_of(model, patient)["slide"]
                is_planted = is_among(bag.records["box"], planted[patient.id])
                assert is_planted.sum() == len(planted[patient.id])
                found["attention"].append(roc_auc_score(is_planted, weights))

        for patient, page in explain_cases(study, patients=list(planted), backend=in_process()).items():
            html, (stored,) = Path(page).read_text(), saved_study.patients[patient].bags["slide"]
            boxes = stored.read().records["box"]
            colours = redness(overlays(html)[panel], stored.manifest.details["size_px"], boxes)
            found["overlay"].append(roc_auc_score(is_among(boxes, planted[patient]), colours))
            top = [box for box, _ in top_tiles(html)[panel][: len(planted[patient])]]
            found["top_tiles"].append(is_among(top, planted[patient]).mean())

        export(study, format="qupath", model=name, out=f"{scratch}/qupath", backend=in_process())
        for patient, boxes in planted.items():
            features = json.loads(Path(scratch, "qupath", f"{patient}.geojson").read_text())["features"]
            tiles = [feature for feature in features if feature["properties"]["objectType"] == "tile"]
            rings = np.array([tile["geometry"]["coordinates"][0] for tile in tiles])
            is_planted = is_among(np.hstack([rings.min(1), np.ptp(rings, axis=1)]), boxes)
            weights = [tile["properties"]["measurements"]["attention"] for tile in tiles]
            found["geojson"].append(roc_auc_score(is_planted, weights))
    return {name: float(np.mean(patient_scores)) for name, patient_scores in found.items()}


def assert_attention_finds_planted_tiles(demo_folder):
    """Attention, overlay and GeoJSON rank the planted tiles first, and most of the top tiles are planted."""
    for name, least in (("abmil", 0.9), ("mpath_net", 0.9)):
        print(name, scores := planted_tile_scores(demo_folder, name))
        assert min(scores["attention"], scores["overlay"], scores["geojson"]) >= least
        assert scores["top_tiles"] >= least - 0.1  # by chance, a third
