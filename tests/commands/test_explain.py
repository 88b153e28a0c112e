import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from PIL import Image

import raypath
from raypath import cli
from raypath.experiment.output.case_files import page_name
from raypath.experiment.saved_study import open_saved_study
from raypath.explain import occlusion
from raypath.pages.cases import of_study, texts
from raypath.pages.cases.page import write_pages
from tests import builders
from tests.browser import opened
from tests.builders import FEATURES, feature_rows, in_process, read_csv, train_here, write_study
from tests.pages.case_support import decoded, overlays, top_tiles
from tests.slides.support import texture
from tests.slides.tiff_files import write_slide

# Not square, not a whole number of tiles, and cut at another size and scale than the usual.
SIZE_PX, SIDE_PX = (731, 419), 96
MARKERS = {(0, 0, SIDE_PX, SIDE_PX), (576, 288, SIDE_PX, SIDE_PX)}
GREEN = (40, 170, 60)


def explain(study, patient, *overrides):
    return Path(raypath.explain_cases(study, *overrides, patients=[patient], backend=in_process())[patient])


def is_green(pixels):
    return np.abs(pixels.mean((0, 1)) - GREEN).max() < 20


@pytest.fixture(scope="module")
def slides(tmp_path_factory, tiny_encoder):
    folder, rows = tmp_path_factory.mktemp("slides"), []
    for number in range(12):
        pixels = texture(*SIZE_PX, seed=number)
        for x, y, width, height in MARKERS:
            pixels[y : y + height, x : x + width] = texture(width, height, ((90, 40, 140), GREEN)[number % 2], number)
        write_slide(folder / f"{number}.tif", pixels, mpp=0.25)
        rows.append({"id": f"p{number}", "label": "ab"[number % 2], "slide": f"{number}.tif"})
    slide = {"kind": "slide", "column": "slide", "tile": 48, "encoder": tiny_encoder, "remove_pen": False}
    models = [{"model": "abmil", "name": name, "epochs": n, "lr": 3e-3} for name, n in (("one", 8), ("other", 2))]
    study = write_study(folder, rows, {"slide": slide}, models=models, controls=False, split={"folds": 2, "val": 0})
    return study, train_here(study)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    rows = [row | {"site": ["<north>", "south", ""][n % 3]} for n, row in enumerate(feature_rows(folder, signal=0.4))]
    inputs = {"bag": FEATURES, "clinical": {"kind": "table", "columns": ["age", "site"]}}
    study = write_study(folder, rows, inputs, models=[{"model": "logistic", "c": 1}], controls=False)
    return study, train_here(study)


def test_the_overlay_and_top_tiles_land_on_markers_in_two_corners(slides):
    path = explain(slides[0], "p1")
    top = top_tiles(path.read_text())[0]
    assert {box for box, _ in top[:2]} == MARKERS
    assert [is_green(picture) for _, picture in top] == [True] * 2 + [False] * 4

    with opened(path) as page:

        def seen():
            return np.asarray(Image.open(io.BytesIO(page.locator(".viewer").first.screenshot())).convert("RGB"), int)

        page.fill("input[type=range]", "1")
        heat = seen()
        page.uncheck("input[type=checkbox]")
        tissue = seen()
    red, green = heat[..., 0] - heat[..., 1:].max(2) > 90, tissue[..., 1] - tissue[..., 0] > 60
    assert green.mean() == pytest.approx(2 * SIDE_PX**2 / np.prod(SIZE_PX), rel=0.15)
    assert (red & green).sum() / (red | green).sum() > 0.85  # outlines and numbers cover a little


def test_zoom_and_pan_move_every_models_view_alike(slides):
    with opened(explain(slides[0], "p1")) as page:

        def view():
            one, other = page.eval_on_selector_all(".viewer svg", "all => all.map(svg => svg.getAttribute('viewBox'))")
            assert one == other
            return np.array(one.split(), float)

        assert view().tolist() == [0, 0, *SIZE_PX]
        page.click("[aria-label='Zoom in']")
        zoomed = view()
        assert zoomed == pytest.approx(np.tile(SIZE_PX, 2) * [0.25, 0.25, 0.5, 0.5])
        (second := page.locator(".viewer svg").last).hover()
        frame = second.bounding_box()
        page.mouse.down()
        page.mouse.move(frame["x"] + frame["width"] * 0.25, frame["y"] + frame["height"] / 2)
        page.mouse.up()
        assert view() - zoomed == pytest.approx([zoomed[2] / 4, 0, 0, 0], abs=3)
        page.mouse.wheel(0, -200)
        page.wait_for_function(f"() => document.querySelector('.viewer svg').viewBox.baseVal.width < {zoomed[2] - 1}")
        page.click("[data-box='576 288 96 96']")
        assert view()[:2] + view()[2:] / 2 == pytest.approx([624, 336])
        page.click("text=Whole slide")
        assert view().tolist() == [0, 0, *SIZE_PX]
        ruler = page.locator(".ruler").first
        length_um = ruler.bounding_box()["width"] / frame["width"] * SIZE_PX[0] * 0.25
        assert float(ruler.text_content().removesuffix(" µm")) == pytest.approx(length_um, rel=0.02)


def test_a_slide_that_has_gone_costs_its_tiles_and_not_the_run(slides, tmp_path):
    study, trained = slides
    moved = [(path, path.rename(tmp_path / path.name)) for path in sorted(study.parent.glob("*.tif"))]
    try:
        html = (study.parent / "out" / next(iter(of_study.write_cases(trained).values()))).read_text()
        with pytest.raises(raypath.InputError, match=r"there is no 1\.tif"):
            explain(study, "p1")
    finally:
        for path, away in moved:
            away.rename(path)
    assert "No tiles can be shown from" in html
    assert len(overlays(html)) == 2
    assert 'class="overview"' in html


def test_the_default_pages_are_the_confident_errors_each_by_the_fold_that_tested_them(features):
    study, trained = features
    rows = {row["patient"]: row for row in read_csv(study.parent / "out/predictions.csv")}
    asked_for = explain(study, "p003")
    pages = of_study.write_cases(trained)
    wrong = {patient for patient, row in rows.items() if row["label"] != row["predicted"]}
    assert wrong
    assert wrong < set(pages)
    assert sorted(rows[patient]["label"] for patient in set(pages) - wrong) == ["a", "b"]
    assert {f"cases/{path.name}" for path in asked_for.parent.iterdir()} == set(pages.values())
    for patient, page in pages.items():
        html, row = (study.parent / "out" / page).read_text(), rows[patient]
        assert f"tested in fold {row['fold']}" in html
        assert f"predicts <b>{row['predicted']}</b> ({float(row['p_' + row['predicted']]):.0%})" in html
    tested = list(open_saved_study(study, backend=in_process()).tested("logistic"))
    assert sorted(tested_patient.id for _, patients in tested for tested_patient in patients) == sorted(rows)
    assert not any(model.has_seen(tested_patient.id) for model, patients in tested for tested_patient in patients)


def test_a_tables_numbers_and_categories_are_shown(features):
    pages = [explain(features[0], f"p00{number}").read_text() for number in range(3)]
    values = [dict(re.findall(r"<th>(age|site)</th><td>(.*?)</td>", html)) for html in pages]
    ages = [row["age"] for row in read_csv(features[0].parent / "cohort.csv")]
    assert values == [
        {"age": age, "site": site} for age, site in zip(ages, ("&lt;north&gt;", "south", "missing"), strict=False)
    ]


def test_after_a_sweep_the_winner_leads_and_a_patient_whom_no_fold_tested_gets_a_warning(tmp_path):
    inputs = {"bag": FEATURES, "clinical": {"kind": "table", "columns": ["age"]}}
    tune = {"search": "grid", "space": {"inputs.clinical.scaling": ["quantile"]}}
    settings = {"models": [{"model": "logistic", "c": 1}], "split": {"test": 0.3, "val": 0.2}, "tune": tune}
    study = write_study(tmp_path, feature_rows(tmp_path), inputs, **settings)
    with pytest.raises(raypath.InputError, match="has not been trained"):
        explain(study, "p000")
    trained = builders.tune_here(study, "case_pages=0", "controls=false").trained
    assert of_study.write_cases(trained) == {}
    assert not list(tmp_path.glob("out/cases/*"))
    tested = trained.leading_result.patients
    untested = next(patient.id for patient in trained.prepared.patients if patient.id not in tested)
    assert "was trained or validated on this patient" in explain(study, untested).read_text()
    html = explain(study, tested[0]).read_text()
    assert "was trained or validated on this patient" not in html
    assert "logistic-tuned predicts" in html


def test_a_sweep_over_an_input_of_a_model_that_reads_only_one_gets_its_pages(tmp_path, tiny_encoder):
    tune = {"search": "grid", "space": {"inputs.cells.patch": [32, 48]}}
    models = [builders.quick_cells("early_fusion", tiny_encoder, epochs=1)]
    inputs = {"cells": builders.PAIRED_CELLS}
    study = write_study(tmp_path, builders.cell_rows(tmp_path, 12), inputs, models=models, tune=tune, controls=False)
    winner = builders.tune_here(study).model
    assert f"{winner} predicts" in next(tmp_path.glob("out/cases/*")).read_text()
    assert f"{winner}: the cells most like" in explain(study, "p001").read_text()


def fail(*_, **__):
    raise ValueError("a fault")


def test_a_fault_in_the_pages_costs_neither_the_registered_winner_nor_the_report(tmp_path, monkeypatch):
    monkeypatch.setattr(of_study, "write_page", fail)
    tune = {"search": "grid", "space": {"c": [1]}}
    study = write_study(tmp_path, feature_rows(tmp_path), {"x": FEATURES}, models=["logistic"], tune=tune)
    with pytest.raises(raypath.RunError, match=r"case pages could not be written \(ValueError: a fault\)"):
        builders.tune_here(study, "controls=false")
    registry = MlflowClient(*[f"sqlite:///{tmp_path}/out/mlflow.db"] * 2)
    assert int(registry.get_model_version_by_alias("test-logistic-tuned", "best").version) == 1
    assert "logistic-tuned" in (tmp_path / "out/report.html").read_text()


def test_a_fault_in_one_part_of_a_page_leaves_the_rest(features, monkeypatch):
    monkeypatch.setattr(occlusion, "column_effects", fail)
    monkeypatch.setattr(texts, "columns", fail)
    html = explain(features[0], "p001").read_text()
    for expected in ("logistic predicts", "could not be explained: ValueError", "cannot be shown: ValueError"):
        assert expected in html


def test_the_command_prints_each_pages_place(features, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["explain", str(features[0]), "--patient", "p001", "--patient", "p002"])
    pages = capsys.readouterr().out.split()
    assert [re.findall("<h1>(.*)</h1>", Path(page).read_text()) for page in pages] == [["p001"], ["p002"]]


def test_a_setting_that_came_after_training_counts_as_its_default(slides, tmp_path):
    out = shutil.copytree(slides[0].with_name("out"), tmp_path / "out")
    for path in out.glob("models/**/model.json"):
        card = json.loads(path.read_text())
        del card["recipes"]["slide"]["settings"]["icc"]
        path.write_text(json.dumps(card))
    assert is_green(top_tiles(explain(slides[0], "p1", f"output={out}").read_text())[0][0][1])


def test_a_study_that_has_changed_is_refused(features, tmp_path):
    study = Path(shutil.copytree(features[0].parent, tmp_path / "copy")) / "study.yaml"
    assert explain(study, "p002").name == page_name("p002")
    with pytest.raises(raypath.InputError, match="Did you mean 'p002'"):
        explain(study, "P002")
    with pytest.raises(raypath.InputError, match="'clinical' had other settings"):
        explain(study, "p002", "inputs.clinical.columns=[age]")
    np.save(study.parent / "2.npy", 5 * np.eye(8)[1:2] - 5 * np.eye(8)[:1])
    with pytest.raises(raypath.InputError, match="no longer predicts 'p002'"):
        explain(study, "p002")
    cohort = study.parent / "cohort.csv"
    cohort.write_text(cohort.read_text().replace("p004,a", "p004,b"))
    with pytest.raises(raypath.InputError, match="'p004' had the label 'a'"):
        explain(study, "p001")


def test_the_most_suspicious_cell_is_shown_in_both_modalities(tmp_path, monkeypatch):
    monkeypatch.setattr(occlusion, "SAMPLED_CELLS", 4)
    rows = builders.cell_rows(tmp_path, 8)
    for name, colour in (("bf", (230, 230, 230)), ("fl", (240, 240, 240, 240))):
        Image.new("RGBA" if name == "fl" else "RGB", (32, 32), colour).save(tmp_path / name / "1/5.png")
    ensemble = {"model": "ensemble", "members": ["mean_colour", {"model": "logistic", "inputs": ["clinical"]}]}
    inputs = {"cells": builders.PAIRED_CELLS, "clinical": {"kind": "table", "columns": ["age"]}}
    rows = [row | {"age": 50 + n % 3} for n, row in enumerate(rows)]
    study = write_study(tmp_path, rows, inputs, models=[ensemble], positive="b", split={"folds": 2, "val": 0})
    trained = train_here(study)
    saved = {"new": raypath.load_model(trained.results["ensemble"].folder)}
    predicted = write_pages(f"{tmp_path}/new", trained.prepared.patients[1:2], saved, {})["p001"]
    for path in (explain(study, "p001"), tmp_path / "new" / predicted):
        html = path.read_text()
        assert "the most suspicious cells" in html
        assert "weighed on at most about 4 of the cells" in html
        first, second = re.findall(r"<figure>(.*?)</figure>", html, re.DOTALL)[:2]
        assert "cell 5" in first
        pictures = {name: decoded(data_uri) for data_uri, name in re.findall(r'src="(.*?)" alt="(\w+)"', first)}
        assert pictures["brightfield"] == pytest.approx(230, abs=2)
        assert pictures["fluorescence"].min() > decoded(re.findall(r'src="(.*?)"', second)[1]).max()
        assert re.findall(r'<tr><th>(\w+)</th><td><span class="effect"', html) == ["cells", "clinical"]


def test_ordinary_images_are_shown(tmp_path, tiny_encoder):
    inputs = {"image": builders.image_input(tiny_encoder)}
    study = write_study(
        tmp_path, builders.image_rows(tmp_path, 8), inputs, controls=False, split={"folds": 2, "val": 0}
    )
    train_here(study)
    (shown,) = re.findall(r'<img src="(.*?)" alt="1.png"', explain(study, "p001").read_text())
    assert decoded(shown).mean((0, 1)) == pytest.approx(np.mean(Image.open(tmp_path / "1.png"), (0, 1)), abs=3)
