"""A script's input kind takes part in everything that a built-in one does."""

import numpy as np
import pytest

import raypath
from raypath import registry
from raypath.errors import InputError
from raypath.inputs.arrays import ArrayRecipe
from raypath.study.input_choice import FileInput
from raypath.study.model_choice import ModelChoice
from raypath.testing import check_input
from tests.builders import FEATURES, feature_rows, in_process, prepare_here, read_csv, tune_here, write_study

SPECTRA = {"kind": "spectra", "column": "file"}


class SpectraSettings(FileInput):
    first_band: int = 0


class Spectra(ArrayRecipe):
    settings: SpectraSettings

    def read(self, file):
        return np.load(file)[..., self.settings.first_band :]


@pytest.fixture(autouse=True)
def _only_spectra(monkeypatch):
    monkeypatch.setattr(registry, "_decorated", {})
    raypath.register_input("spectra")(Spectra)


def test_it_is_checked_swept_reported_saved_and_predicted_from(tmp_path):
    rows = feature_rows(tmp_path, 24, signal=6)
    tune = {"search": "grid", "space": {"inputs.x.first_band": [4, 0], "epochs": [8]}}
    network = {"model": "abmil", "lr": 0.01, "batch_size": 4}
    split = {"test": 0.25, "val": 0.34}
    path = write_study(tmp_path, rows, {"x": SPECTRA}, models=[network], tune=tune, split=split, case_pages=1)
    findings = raypath.check(path)
    assert (findings.problems, findings.inputs["x"].lines()) == ([], ["24 files of 24 patients, 0 prepared."])

    tuned = tune_here(path)
    assert [trial.values["inputs.x.first_band"] for trial in tuned.winners.values()] == ["0"]
    assert "The input “x” was files of the kind “spectra”." in (tmp_path / "out/report.html").read_text()
    (page,) = (tmp_path / "out/cases").glob("*.html")
    assert ".npy" in page.read_text()
    assert "cannot be shown" not in page.read_text()

    model = tmp_path / "out/models/abmil-tuned"
    (tmp_path / "new.csv").write_text("id,moved\nfirst,0.npy\nsecond,1.npy\n")
    raypath.predict(model, tmp_path / "new.csv", tmp_path / "new", "inputs.x.column=moved", backend=in_process())
    assert [row["predicted"] for row in read_csv(tmp_path / "new/predictions.csv")] == ["a", "b"]
    registry._decorated.clear()
    with pytest.raises(InputError, match=r"needs the input 'spectra'"):
        raypath.load_model(model)


def test_it_gets_the_models_and_controls_that_features_do(tmp_path):
    def candidates(entry):
        inputs = {"x": entry, "clinical": {"kind": "table", "columns": ["age"]}}
        return [model.settings for model in raypath.load_study(write_study(tmp_path, [], inputs)).candidates]

    assert candidates(SPECTRA) == candidates(FEATURES)


def test_a_model_may_name_the_only_kinds_that_it_takes(tmp_path):
    class OfSpectra(ModelChoice):
        kinds = ("spectra",)

    inputs = raypath.load_study(write_study(tmp_path, [], {"x": SPECTRA, "y": FEATURES})).inputs
    assert OfSpectra(model="mine").completed(inputs).inputs == ("x",)
    with pytest.raises(ValueError, match="takes inputs of kind spectra"):
        OfSpectra(model="mine", inputs=["y"]).completed(inputs)


def test_bags_are_reused_until_the_code_or_a_setting_changes(tmp_path):
    path = write_study(tmp_path, feature_rows(tmp_path, 8), {"x": SPECTRA})

    def reused(*overrides):
        return sum(entry.reused for entry in prepare_here(path, *overrides).ledger)

    assert [reused(), reused(), reused("inputs.x.first_band=1")] == [0, 8, 0]

    @raypath.register_input("spectra")
    class Doubled(Spectra):
        def read(self, file):
            return 2 * super().read(file)

    assert reused() == 0


def test_a_bad_file_fails_alone_and_says_why(tmp_path):
    path = write_study(tmp_path, feature_rows(tmp_path, 12), {"x": SPECTRA})
    for number, array in enumerate([np.ones((0, 8)), np.full(8, np.nan), np.ones((2, 2, 8)), np.ones(3), np.ones(8)]):
        np.save(tmp_path / f"{number}.npy", array)
    (tmp_path / "5.npy").write_bytes(b"")
    ledger = prepare_here(path).ledger
    assert [entry.status for entry in ledger] == ["excluded", *3 * ["failed"], "done", "failed", *6 * ["done"]]
    for entry, cause in zip(ledger, ["no_instances", "NaN", "shape (2, 2, 8)", "3 features", "", "EOF"], strict=False):
        assert cause in entry.reason


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"kind": "spectrum"}, "inputs.x: unknown kind 'spectrum'. Did you mean 'spectra'"),
        ({"kind": "spectra"}, "inputs.x.column is missing"),
        (SPECTRA | {"first_bands": 1}, "inputs.x: unknown key 'first_bands'. Did you mean 'first_band'"),
        ({"kind": "settings_only"}, "is not a subclass of raypath.inputs.arrays.ArrayRecipe"),
    ],
)
def test_a_wrong_entry_is_named_with_its_remedy(tmp_path, entry, message):
    raypath.register_input("settings_only")(SpectraSettings)
    with pytest.raises(InputError, match=message):
        raypath.load_study(write_study(tmp_path, [], {"x": entry}))


@pytest.mark.parametrize(
    ("read", "rule"),
    [
        (lambda file: np.random.default_rng().random(4), "the same instances each time"),
        (lambda file: np.ones(4), "Different files"),
        (lambda file: np.ones(int(np.load(file)[0, 0] > 5) + 1), "Make all of them in one way"),
    ],
)
def test_the_check_catches_faulty_kinds(tmp_path, read, rule):
    @raypath.register_input("faulty")
    class Faulty(ArrayRecipe):
        def read(self, file):
            return read(file)

    files = [tmp_path / row["file"] for row in feature_rows(tmp_path, 2, signal=10)]
    check_input("features", files)
    with pytest.raises(AssertionError, match=rule):
        check_input("faulty", files)
