"""`raypath demo`: a synthetic cohort through the true pipeline."""

import os
from pathlib import Path

from raypath.demo import clinical, cohort, cytology
from raypath.errors import InputError
from raypath.pipeline.train import Trained, train
from raypath.storage import files
from raypath.study.fields import lasting_folder
from raypath.terminal import progress_bar

_DEMOS = {
    "slides": (cohort, "raypath-demo"),
    "cytology": (cytology, "raypath-demo-cytology"),
    "clinical": (clinical, "raypath-demo-clinical"),
}


def run_demo(out: str | os.PathLike[str] | None = None, name: str = "slides") -> Trained:
    """Writes a synthetic cohort and `study.yaml` into a folder, and runs the study into its `out`."""
    demo, usual_folder = _DEMOS[name]
    uri = files.resolve(os.fspath(out or usual_folder), lasting_folder(str(Path.cwd())))
    if files.is_remote(uri):
        raise InputError(f"The demo draws its slides on a disk, not in {uri}. Give a local folder with --out.")
    folder = Path(uri)
    study = folder / "study.yaml"
    if not study.exists() and not (folder.exists() and (folder.is_file() or any(folder.iterdir()))):
        files.write_bytes(str(study), demo.STUDY.encode())
    if not study.is_file() or f"name: demo-{name}" not in study.read_text():
        raise InputError(f"{folder} holds other files, which the demo could overwrite. Give a new folder with --out.")
    with progress_bar("drawing a synthetic cohort", 1) as show:
        demo.write_cohort(folder)
        show(1)
    return train(study)
