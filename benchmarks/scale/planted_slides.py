"""Large prepared cohorts, made cheaply: one real slide is prepared, and its bag is stored again for every patient."""

import os
import shutil
from pathlib import Path

import numpy as np
import yaml

import raypath
from benchmarks.workspace import folder
from raypath.experiment.backend import InProcessBackend
from raypath.experiment.plan import make_plan
from raypath.inputs.base import BagRequest
from raypath.inputs.gathering import look_up
from raypath.inputs.listing import FileListing
from raypath.storage import bags
from raypath.storage.bags import Bag, StoredBag
from raypath.storage.sheets import write_csv
from raypath.study.loading import load_study

_TILES = 4
_DUPLICATE_EVERY = 100


def planted_study(patients: int) -> Path:
    """Writes a study with a slide and a table row for each patient, and its bags. One slide in 100 repeats another."""
    first = raypath.prepare(_write_study(folder("planted/first"), 8, slides=1), backend=InProcessBackend())
    real = first.patients[0].bags["slide"][0]
    assert isinstance(real, StoredBag)
    tiles = real.read().among(np.arange(_TILES))
    study = _write_study(folder(f"planted/{patients}"), patients, slides=patients)
    plan = make_plan(load_study(study, ()))
    listing = plan.listings["slide"]
    assert isinstance(listing, FileListing)
    thumbnails = folder(f"planted/{patients}/out/thumbnails")
    for number, request in enumerate(look_up(listing, plan.study.store)):
        if isinstance(request, BagRequest):
            features = np.random.default_rng(number).normal(0.05 * (number % 2), size=tiles.features.shape)
            bags.write_part(request.folder, 0, Bag(features.astype(np.float16), tiles.records))
            picture = thumbnails / f"{request.identity}.jpg"
            picture.unlink(missing_ok=True)
            picture.hardlink_to(Path(first.plan.study.store, real.manifest.details["thumbnail"]))
            # A duplicate has the digest of the last slide of the same class.
            digest = number - 2 if number % _DUPLICATE_EVERY == 2 else number
            manifest_changes = {
                "source": request.source.uri,
                "instances": _TILES,
                "parts": 1,
                "digest": f"{digest:024x}",
                "details": real.manifest.details | {"thumbnail": f"thumbnails/{picture.name}"},
            }
            bags.publish(request.folder, real.manifest.model_copy(update=manifest_changes))
    return study


def _write_study(root: Path, patients: int, slides: int) -> Path:
    """Writes a study and its cohort, in which the first `slides` patients have a link to one real slide."""
    slide = root / "real.svs"
    if not slide.exists():
        shutil.copyfile(Path(os.environ["RAYPATH_TEST_DATA"], "slides/svs/cmu-1-small-region.svs"), slide)
    (root / "slides").mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    rows = []
    for number in range(patients):
        name = f"slides/{number:05d}.svs" if number < slides else ""
        if name and not (root / name).exists():
            (root / name).hardlink_to(slide)
        rows.append(
            {
                "id": f"p{number:05d}",
                "label": "ab"[number % 2],
                "site": f"h{rng.integers(20)}",
                "slide": name,
                "age": round(rng.normal(60 + 5 * (number % 2), 10)),
                "sex": "fm"[rng.integers(2)],
            }
        )
    write_csv(f"{root}/cohort.csv", rows)
    inputs = {
        "slide": {"kind": "slide", "column": "slide", "encoder": "resnet18"},
        "clinical": {"kind": "table", "columns": ["age", "sex"]},
    }
    study = {"name": "planted", "cohort": "cohort.csv", "patient": "id", "label": "label", "site": "site"}
    rest = {"inputs": inputs, "models": ["logistic"], "split": {"folds": 2}}
    (root / "study.yaml").write_text(yaml.safe_dump(study | rest, sort_keys=False))
    return root / "study.yaml"
