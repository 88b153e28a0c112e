"""`kind: cells`, and the files that cells are stored in."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from raypath.errors import RunError
from raypath.storage import cells, files
from tests.builders import PAIRED_CELLS, prepare_here, write_study

RNG = np.random.default_rng(0)
BRIGHT, GLOW = (RNG.integers(256, size=(5, 32, 32, channels), dtype=np.uint8) for channels in (3, 4))


@pytest.fixture
def study(tmp_path):
    for folder, images in (("bf", BRIGHT), ("fl", GLOW)):
        (tmp_path / folder).mkdir()
        for number, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / folder / f"cell.{number}.png")
    rows = [{"id": f"p{n}", "label": "ab"[n % 2]} | ({} if n else {"bf": "bf", "fl": "fl"}) for n in range(8)]
    return write_study(tmp_path, rows, {"cells": PAIRED_CELLS})


def pixels_of(study, *overrides):
    (entry,) = prepare_here(study, *overrides).ledger
    assert entry.status == "done", entry.reason
    return np.concatenate([np.load(uri) for uri in cells.pixels_uris(entry.bag)])


def test_images_are_paired_by_name_and_packed_unchanged(study, monkeypatch):
    monkeypatch.setattr(cells, "CELLS_PER_FILE", 2)
    np.testing.assert_array_equal(pixels_of(study), np.concatenate([BRIGHT, GLOW], 3))
    (entry,) = prepare_here(study).ledger
    assert entry.reused
    np.testing.assert_allclose(entry.bag.read().features[:, :3], BRIGHT.mean((1, 2)), rtol=1e-6)


def test_folders_as_users_have_them_give_the_same_cells(study, tmp_path):
    for name in ("bf/cell.1.png", "fl/cell.2.png", "fl/cell.3.png"):
        (tmp_path / name).unlink()
    Image.fromarray(BRIGHT[1]).convert("RGBA").save(tmp_path / "bf/Cell.1.PNG")
    tifffile.imwrite(tmp_path / "fl/cell.2.tif", np.moveaxis(GLOW[2], 2, 0), photometric="minisblack")
    tifffile.imwrite(tmp_path / "fl/cell.3.tiff", GLOW[3].astype(np.uint16) * 16)
    for clutter in ("bf/Thumbs.db", "bf/._cell.0.png", "fl/.DS_Store"):
        (tmp_path / clutter).write_text("not a cell")
    np.testing.assert_array_equal(pixels_of(study, "inputs.cells.max_value=4080"), np.concatenate([BRIGHT, GLOW], 3))


def test_a_focal_stack_is_not_taken_for_channels(study, tmp_path):
    (tmp_path / "fl/cell.2.png").unlink()
    tifffile.imwrite(tmp_path / "fl/cell.2.tif", GLOW[:4, ..., 0], imagej=True, metadata={"axes": "ZYX"})
    assert "cell.2.tif is a stack" in prepare_here(study).ledger[0].reason


def test_folders_on_s3_and_behind_links_give_the_same_cells(study, tmp_path, s3):
    files.copy_folder(str(tmp_path), f"{s3}/cells")
    (tmp_path / "bf").rename(tmp_path / "elsewhere")
    (tmp_path / "bf").mkdir()
    (tmp_path / "bf/linked").symlink_to(tmp_path / "elsewhere")
    for overrides in (["inputs.cells={kind: cells, column: bf}"], [f"cohort={s3}/cells/cohort.csv"]):
        np.testing.assert_array_equal(pixels_of(study, *overrides)[..., :3], BRIGHT)
    assert prepare_here(study, *overrides).ledger[0].bag.read_text().split() == [f"cell.{n}.png" for n in range(5)]


def test_a_changed_image_is_packed_again(study, tmp_path):
    pixels_of(study)
    Image.new("RGB", (32, 32), "red").save(tmp_path / "bf/cell.4.png")
    assert (pixels_of(study)[4, ..., :3] == (255, 0, 0)).all()


def test_patch_brings_all_sizes_to_one(study, tmp_path):
    Image.fromarray(BRIGHT[0].repeat(2, 0).repeat(2, 1)).save(tmp_path / "bf/cell.0.png")
    np.testing.assert_array_equal(pixels_of(study, "inputs.cells.patch=32")[..., :3], BRIGHT)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("fl/cell.2.png", Path.unlink, "no partner"),
        ("bf/cell.2.png", lambda path: path.write_bytes(path.read_bytes()[:200]), "cannot be read"),
        ("bf/cell.2.png", Image.new("RGB", (48, 48)).save, "Set `patch`"),
        ("bf/cell.2.png", Image.new("RGB", (32, 48)).save, "square"),
        ("bf/cell.2.jpg", Image.new("RGB", (32, 32)).save, "have one name"),
        ("bf/cell.2.png", Image.fromarray(GLOW[0]).save, "not brightfield"),
        ("fl/cell.2.png", Image.new("I;16", (32, 32)).save, "Set `max_value`"),
    ],
)
def test_a_bad_image_is_named_with_its_remedy(study, tmp_path, name, spoil, message):
    spoil(tmp_path / name)
    (entry,) = prepare_here(study).ledger
    assert entry.status == "failed"
    assert message in entry.reason
    assert "cell.2" in entry.reason


@pytest.mark.parametrize("on_s3", [False, True])
def test_any_cells_are_read_back_in_any_order(tmp_path, s3, on_s3):
    folder = f"{s3 if on_s3 else tmp_path}/pixels"
    cells.write_cells(folder, 0, 3, [(GLOW[:1], {}), (GLOW[1:3], {})])
    cells.write_cells(folder, 1, 2, [(GLOW[3:], {})])
    uris = [cells.pixels_uri(folder, number) for number in (1, 0, 0, 1)]
    np.testing.assert_array_equal(cells.read_cells(uris, [1, 2, 0, 1], GLOW.shape[1:]), GLOW[[4, 2, 0, 4]])
    with pytest.raises(RunError, match=r"cells-00001\.npy cannot be read"):
        cells.read_cells(uris[:1], [2], GLOW.shape[1:])
