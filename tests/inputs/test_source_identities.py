"""Files of one size and time, as an archive leaves them, are told apart by their content."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from raypath.demo.slides import draw_slide
from raypath.inputs import source_identities
from raypath.inputs.base import Source
from raypath.inputs.source_identities import SourceIdentities
from raypath.storage import files
from tests.builders import FEATURES, prepare_here, write_study


def as_from_one_archive(paths):
    size = max(path.stat().st_size for path in paths)
    for path in paths:
        path.write_bytes(path.read_bytes().ljust(size, b" "))
        os.utime(path, (1e9, 1e9))


def swap(first, second):
    held = first.rename(first.with_name("held"))
    second.rename(first)
    held.rename(second)


def study_of(folder, suffix, settings):
    as_from_one_archive([folder / f"{number}{suffix}" for number in range(4)])
    rows = [{"id": number, "label": "ab"[number % 2], "file": f"{number}{suffix}"} for number in range(4)]
    return write_study(folder, rows, {"x": settings}, split={"folds": 2, "val": 0})


@pytest.fixture
def features(tmp_path):
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", np.full((2, 3), float(number)))
    return study_of(tmp_path, ".npy", FEATURES)


def values_and_reuse(study):
    return [(entry.bag.read().features[0, 0], entry.reused) for entry in prepare_here(study).ledger]


@pytest.mark.parametrize("store_predates_fingerprints", [False, True])
def test_swapped_feature_files_are_imported_again(features, tmp_path, store_predates_fingerprints):
    if store_predates_fingerprints:
        (tmp_path / "out/bags/an-old-bag").mkdir(parents=True)
    prepare_here(features)
    swap(tmp_path / "0.npy", tmp_path / "1.npy")
    shutil.rmtree(tmp_path / "out/cache")
    assert values_and_reuse(features) == [(1, False), (0, False), (2, True), (3, True)]
    swap(tmp_path / "0.npy", tmp_path / "1.npy")
    assert values_and_reuse(features) == [(0, True), (1, True), (2, True), (3, True)]


def test_swapped_reports_are_read_again(tmp_path):
    for number, word in enumerate(["firm", "soft", "pale", "dark"]):
        (tmp_path / f"{number}.txt").write_text(f"The nodule is {word} and its margins are free.")
    study = study_of(tmp_path, ".txt", {"kind": "report", "column": "file", "encoder": "minilm"})
    prepare_here(study)
    swap(tmp_path / "0.txt", tmp_path / "1.txt")
    assert [entry.bag.read_text().split()[3] for entry in prepare_here(study).ledger] == [
        "soft",
        "firm",
        "pale",
        "dark",
    ]


def test_swapped_slides_get_each_others_tiles(tmp_path, tiny_encoder):
    for number in range(4):
        draw_slide(tmp_path / f"{number}.svs", crowded=bool(number % 2), rng=np.random.default_rng(number), mpp=0.5)
    study = study_of(tmp_path, ".svs", {"kind": "slide", "column": "file", "encoder": tiny_encoder})

    def contents():
        bags = [entry.bag for entry in prepare_here(study).ledger]
        return [(bag.manifest.digest, bag.read().records["box"].tolist()) for bag in bags]

    first, second, *others = contents()
    swap(tmp_path / "0.svs", tmp_path / "1.svs")
    assert first != second
    assert contents() == [second, first, *others]


def test_a_copy_with_its_times_or_a_change_of_mode_redoes_nothing(features, tmp_path):
    prepare_here(features)
    (tmp_path / "0.npy").chmod(0o400)
    Path(shutil.copy2(tmp_path / "1.npy", tmp_path / "copy")).replace(tmp_path / "1.npy")
    assert all(entry.reused for entry in prepare_here(features).ledger)


def test_a_large_file_is_sampled_once_and_not_read_on_a_rerun(tmp_path, monkeypatch):
    with (path := tmp_path / "slide").open("wb") as file:
        file.truncate(1 << 40)  # sparse, and far too large to read within a test

    def identity():
        return SourceIdentities(f"{tmp_path}/out", writes=True).of(Source("p", str(path)), [files.identity(str(path))])

    first = identity()
    monkeypatch.delattr(source_identities, "_sampled_digest")
    assert identity() == first
