import h5py
import numpy as np
import pytest
import torch

import raypath
from tests.builders import FEATURES, feature_rows, prepare_here, write_study

ARRAY = np.arange(24, dtype=np.float32).reshape(3, 8)


def save_h5(path, array, name="features"):
    with h5py.File(path, "w") as file:
        file[name] = array


@pytest.fixture
def study(tmp_path):
    def study(name):
        rows = feature_rows(tmp_path, 4)
        rows[0]["file"] = name
        return write_study(tmp_path, rows, {"x": FEATURES})

    return study


@pytest.mark.parametrize(
    ("name", "save", "rows"),
    [
        ("a.h5", lambda path: save_h5(path, ARRAY), 3),
        ("a.H5", lambda path: save_h5(path, ARRAY.astype(np.float16), "feats"), 3),
        ("a.npy", lambda path: np.save(path, np.asfortranarray(ARRAY, float)), 3),
        ("a.npy", lambda path: np.save(path, ARRAY[0]), 1),
        ("a.pt", lambda path: torch.save(torch.tensor(ARRAY)[None], path), 3),
        ("a.pt", lambda path: torch.save({"features": torch.tensor(ARRAY).bfloat16()}, path), 3),
    ],
)
def test_each_format_gives_its_array(study, tmp_path, name, save, rows):
    save(tmp_path / name)
    assert prepare_here(study(name)).patients[0].read("x").features.tolist() == ARRAY[:rows].tolist()


def test_a_file_with_no_rows_is_excluded(study, tmp_path):
    save_h5(tmp_path / "a.h5", np.zeros((0, 8), np.float32))
    prepared = prepare_here(study("a.h5"))
    assert (prepared.ledger[0].status, prepared.patients[0].bags) == ("excluded", {})
    assert prepared.ledger[0].reason.startswith("no_tissue")


@pytest.mark.parametrize(
    ("name", "save", "reason"),
    [
        ("a.npy", lambda path: np.save(path, ARRAY * np.nan), "24 of its values are NaN"),
        ("a.npy", lambda path: np.save(path, ARRAY[:, :5]), "5 features and most files have 8"),
        ("a.npy", lambda path: np.save(path, np.zeros((2, 3, 8))), "shape (2, 3, 8)"),
        ("a.h5", lambda path: save_h5(path, ARRAY, "coords"), "Name the array 'features'"),
        ("a.pt", lambda path: torch.save({name: {"feats": ARRAY} for name in "ab"}, path), "several groups"),
        ("a.h5", lambda path: path.write_bytes(b"junk"), "cannot be read as .h5"),
        ("a.csv", lambda path: path.write_text("1,2"), ".h5, .npy or .pt"),
        ("a.npy", lambda path: None, "there is no a.npy"),
    ],
)
def test_a_bad_file_fails_alone(study, tmp_path, name, save, reason):
    save(tmp_path / name)
    ledger = prepare_here(study(name)).ledger
    assert [entry.status for entry in ledger] == ["failed", "done", "done", "done"]
    assert reason in ledger[0].reason


@pytest.mark.parametrize("name", ["a.pt", "a.npy"])
def test_a_file_cannot_run_code(study, tmp_path, name):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save(Touches(), tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([Touches()]))
    assert len(raypath.check(study(name)).problems) == len(prepare_here(study(name)).failures) == 1
    assert not (tmp_path / "touched").exists()
