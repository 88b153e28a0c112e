"""`..` goes where the system goes."""

import itertools
import os
from pathlib import Path

import numpy as np

from raypath.storage import files
from tests.builders import FEATURES, feature_rows, prepare_here, write_study


def test_a_table_in_a_linked_folder_names_the_files_beside_its_real_folder(tmp_path):
    rows = [row | {"file": f"../features/{row['file']}"} for row in feature_rows(tmp_path / "real/features", 8)]
    feature_rows(tmp_path / "features", 8, seed=1)
    write_study(tmp_path / "real/tables", rows, {"x": FEATURES})
    (tmp_path / "link").symlink_to("real/tables")
    bag = prepare_here(tmp_path / "link/study.yaml").ledger[0].bag.read()
    np.testing.assert_allclose(bag.features, np.load(tmp_path / "link/../features/0.npy"), rtol=1e-6)


def test_every_path_opens_what_the_system_does_and_keeps_its_plain_spelling_if_it_can(tmp_path):
    (tmp_path / "a/b/a").mkdir(parents=True)
    (tmp_path / "b").symlink_to("a/b")
    (tmp_path / "near").symlink_to("a")
    (tmp_path / "a/b/b").symlink_to(tmp_path / "near")
    respelled = 0
    for parts in itertools.product(["a", "b", "near", "..", "."], repeat=4):
        path = Path(tmp_path, *parts)
        if path.exists():
            resolved, plain = files.resolve("/".join(parts), str(tmp_path)), os.path.normpath(path)
            assert path.samefile(resolved)
            assert ".." not in Path(resolved).parts
            if Path(plain).exists() and path.samefile(plain):
                assert resolved == plain
            respelled += resolved != plain
    assert respelled > 10
