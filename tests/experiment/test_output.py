"""A run touches only what raypath wrote, and keeps the results that it replaces."""

import json
import shutil
from pathlib import Path

import pytest

import raypath
from raypath.errors import InputError
from raypath.experiment.output.folder import Output
from raypath.models.saving.saved_model import Card
from raypath.storage import files
from tests.builders import FEATURES, feature_rows, prepare_here, train_here, write_study


def contents(folder, *patterns):
    found = [path for pattern in patterns for path in Path(folder).glob(pattern) if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


RUN = ("*.csv", "report.html", "raypath-study.json", "cases/*", "models/**/*")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "study"
    rows = [row | {"grade": "xy"[number // 2 % 2]} for number, row in enumerate(feature_rows(folder, 16, signal=1))]
    train_here(write_study(folder, rows, {"x": FEATURES}, models=["logistic"], controls=False, case_pages=2))
    shutil.copytree(folder, folder.with_name("backup"), ignore=shutil.ignore_patterns("mlflow.db"))
    return folder


@pytest.fixture
def study(first_run):
    """The study as its first run left it."""
    for path in (first_run / "out").iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != "mlflow.db":  # MLflow keeps it open
            path.unlink()
    shutil.copytree(first_run.with_name("backup"), first_run, dirs_exist_ok=True)
    return first_run / "study.yaml"


@pytest.mark.parametrize("has_record", [True, False])
def test_a_rerun_leaves_a_users_files_and_unchanged_models_alone(study, has_record):
    out = study.parent / "out"
    if not has_record:
        (out / "raypath-output.json").unlink()
    theirs = ["models/logistic/notes.txt", "models/mine/a.txt", "slides.csv", "phrases.csv", "cell_results.csv"]
    for name in theirs:
        files.write_bytes(str(out / name), b"mine,too\n1,2\n")
    times = {path: path.stat().st_mtime_ns for path in out.glob("models/**/*.*")}
    assert train_here(study).notes == []
    assert all((out / name).read_bytes() == b"mine,too\n1,2\n" for name in theirs)
    assert {path: path.stat().st_mtime_ns for path in out.glob("models/**/*.*")} == times
    assert not (out / "earlier").exists()
    assert b"mine,too\n1,2\n" not in contents(out, "mlartifacts/**/*").values()


def test_another_seed_keeps_the_whole_earlier_run(study):
    out = study.parent / "out"
    first = contents(out, *RUN)
    (out / "models/logistic/notes.txt").write_text("mine")
    prepare_here(study, "seed=1")
    assert "kept in earlier/1" in train_here(study, "seed=1").notes[-1]
    assert contents(out / "earlier/1", "**/*") == first
    assert (out / "predictions.csv").read_bytes() != first["predictions.csv"]
    assert (out / "models/logistic/notes.txt").read_text() == "mine"
    assert raypath.load_model(out / "earlier/1/models/logistic").card.classes == ("a", "b")


def test_another_label_or_other_classes_are_refused(study):
    out = study.parent / "out"
    before = contents(out, *RUN)
    with pytest.raises(InputError, match=r"models of the label 'label', not 'grade'.*bag_store"):
        train_here(study, "label=grade")
    cohort = study.parent / "cohort.csv"
    cohort.write_text(cohort.read_text().replace(",b,", ",c,"))
    with pytest.raises(InputError, match="classes a, b, not a, c"):
        train_here(study)
    assert contents(out, *RUN) == before


def test_a_users_file_under_a_name_that_is_needed_is_refused(tmp_path):
    (tmp_path / "roc.csv").write_text("mine")
    with pytest.raises(InputError, match=r"holds roc\.csv, which raypath would overwrite"):
        Output(str(tmp_path)).write_table("roc", [{"a": 1}])
    assert (tmp_path / "roc.csv").read_text() == "mine"


def test_a_table_that_was_edited_is_kept(tmp_path):
    output = Output(str(tmp_path))
    for name in ("roc", "slides"):
        output.write_table(name, [{"a": 1}])
        (tmp_path / f"{name}.csv").write_text(f"my {name}")
    output.write_table("roc", [{"a": 1}])
    output.write_table("slides", [])
    assert list(contents(tmp_path, "earlier/edited/*").values()) == [b"my roc"]
    assert contents(tmp_path, "*.csv") == {"roc.csv": b"a\n1\n", "slides.csv": b"my slides"}
    assert "earlier/edited" in output.finish_results()[0]


def write_run(folder, source, seed, models=("m",)):
    """What a run does to its output, with weights that stand for a seed's."""
    files.write_bytes(f"{source}/{seed}/weights.safetensors", f"weights {seed}".encode())
    card = Card(settings={"model": "logistic"}, classes=("a", "b"), patient="id", recipes={})
    output = Output(folder)
    output.begin()
    output.write_bytes("raypath-study.json", json.dumps({"seed": seed}).encode())
    output.write_table("ledger", [{"seed": seed}])
    for model in models:
        output.save_model(model, dict.fromkeys("01", (card, f"{source}/{seed}")))
    output.write_table("confusion", [{"the same": 1}])
    output.write_table("predictions", [{"seed": seed}])
    output.write_table("roc", [{"seed": seed}] if seed == 0 else [])
    output.finish_results(models)
    output.write_bytes("report.html", f"report {seed}".encode())


def run_in(folder):
    names = [name for name in files.names_below(folder) if not name.startswith(("earlier/", "cache/", "raypath-out"))]
    return {name: files.read_bytes(f"{folder}/{name}") for name in names}


def test_a_run_killed_at_any_write_loses_nothing(tmp_path, monkeypatch):
    for seed in (0, 1):
        write_run(f"{tmp_path}/whole-{seed}", tmp_path, seed)
    replacing, remove_file = files._replacing, files.remove_file
    steps_left = [0]

    def until_killed(function):
        def counted(uri):
            steps_left[0] -= 1
            if steps_left[0] == 0:
                raise SystemExit
            return function(uri)

        return counted

    monkeypatch.setattr(files, "_replacing", until_killed(replacing))
    monkeypatch.setattr(files, "remove_file", until_killed(remove_file))
    for step in range(1, 200):
        folder = str(shutil.copytree(tmp_path / "whole-0", tmp_path / f"killed-{step}"))
        steps_left[0] = step
        try:
            write_run(folder, tmp_path, 1)
        except SystemExit:
            write_run(folder, tmp_path, 1)
        else:
            break
        assert run_in(folder) == run_in(f"{tmp_path}/whole-1")
        assert [path.name for path in Path(folder, "earlier").iterdir()] == ["1"]
        assert run_in(f"{folder}/earlier/1") == run_in(f"{tmp_path}/whole-0")
    assert 30 < step < 199


def test_on_s3_each_run_is_kept_with_its_own_models(tmp_path, s3):
    folder = f"{s3}/kept-runs"
    write_run(folder, tmp_path, 0, ["m", "other"])
    first = run_in(folder)
    write_run(folder, tmp_path, 1)
    write_run(folder, tmp_path, 2, ["m", "other"])
    assert run_in(f"{folder}/earlier/1") == first
    second = run_in(f"{folder}/earlier/2")
    assert second["models/m/fold-0/weights.safetensors"] == b"weights 1"
    assert not [name for name in second if "other" in name]
