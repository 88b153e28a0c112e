"""`kind: scans`, on files with a known truth."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile
from scipy.spatial import KDTree

import raypath
from benchmarks.cytology import scan_pairs
from benchmarks.cytology.scan_pairs import accuracy, drawn, prepare_pair, write_pair
from raypath.cluster.ray_data import RayData
from raypath.cytology import cutting
from raypath.demo.scans import ScanDistortions
from raypath.inputs.scans import nuclei as scan_nuclei
from raypath.inputs.scans import recipe, surveys
from raypath.slides.scans import open_scan
from raypath.storage.cells import pixels_uris
from raypath.study.settings import Compute
from tests.builders import prepare_here, read_csv, write_study

SMALL = {"mpp": 0.46, "patch": 128}
SCANS = {"cells": {"kind": "scans", "brightfield": "bf", "fluorescence": "fl"} | SMALL}
FAULTS = ScanDistortions(angle_deg=217, mirrored=True, drift_px=3, jump_px=1.5, field_px=1100, planes=(3, 3))


def small_pair(folder, seed, cells=44):
    return write_pair(drawn(cells, 1408, 0.46, seed, filled=0.8), folder, FAULTS, 0.46)


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    pair, source = small_pair(folder, seed=0)
    return pair, source, prepare_pair(source, folder / "out", **SMALL)


def study_of(folder, brightfield, fluorescence, **columns):
    rows = [{"id": f"p{n}", "label": "ab"[n % 2]} for n in range(8)]
    rows[0] |= {"bf": brightfield, "fl": fluorescence, **columns}
    return write_study(folder, rows, SCANS, models=[{"model": "early_fusion", "backbone": "resnet18"}])


def test_cells_are_found_aligned_and_in_focus(scanned):
    pair, _, bag = scanned
    found = accuracy(pair, bag)
    assert found.true_kept >= 0.9
    assert found.within_1_px > 0.97  # all but one of so few, which lies on a seam
    assert found.median_error_px < 0.2
    assert found.right_planes.min() >= 0.95
    assert (bag.manifest.details["mirrored"], sum(bag.manifest.details["counts"].values())) == (True, 44)


def test_stored_pixels_are_the_scans_own_at_the_recorded_place_and_plane(scanned):
    pair, source, bag = scanned
    records, (uri,) = bag.read().records, pixels_uris(bag)
    stored = np.load(uri)[records["row"]]
    assert stored.shape[1:] == (128, 128, 7)
    with open_scan(source.uri) as scan:
        for cell, (x, y), (plane, _) in zip(
            stored, (records["position"] - 63.5).astype(int), records["planes"], strict=True
        ):
            np.testing.assert_array_equal(cell[..., :3], scan.read((x, y, 128, 128), plane))
            glow = pair.smear.draw((x, y, 128, 128))[..., 3]
            assert np.corrcoef(glow.ravel(), cell[..., 3].ravel())[0, 1] > 0.95


def test_regions_and_files_on_ray_give_the_same_cells(scanned, cluster, tmp_path, monkeypatch):
    _, source, whole = scanned
    monkeypatch.setattr(scan_nuclei, "_REGION_PX", 512)
    monkeypatch.setattr(cutting, "_PATCHES_PER_REGION_SIDE", 4)
    monkeypatch.setattr(cutting, "CELLS_PER_FILE", 16)
    parts = prepare_pair(source, tmp_path, RayData(Compute()), **SMALL)
    assert len(pixels_uris(parts)) >= 3
    assert sum(parts.manifest.details["counts"].values()) == 44
    assert parts.manifest.instances == pytest.approx(whole.manifest.instances, abs=1)  # each region has its own labels
    one, other = (np.hstack([bag.read().records[name] for name in ("position", "shift")]) for bag in (whole, parts))
    assert np.sum(KDTree(one).query(other)[0] > 0.5) <= 1


def test_a_study_lists_counts_and_a_picture_and_a_new_filter_cuts_nothing_again(scanned, tmp_path, monkeypatch):
    _, source, bag = scanned
    study, store = study_of(tmp_path, source.uri, source.fluorescence), bag.folder.rsplit("/", 2)[0]
    monkeypatch.setattr(recipe, "cut_cells", None)
    monkeypatch.setattr(scan_nuclei, "find_nuclei", None)
    monkeypatch.setattr(surveys, "survey_pair", None)
    (entry,) = prepare_here(study, f"bag_store={store}", "inputs.cells.drop_low_contrast=0.5").ledger
    (row,) = read_csv(tmp_path / "out/scans.csv")
    assert (entry.status, entry.reused) == ("done", False)
    assert int(row["kept"]) == entry.instances < 24 < bag.manifest.instances
    assert (row["nuclei"], row["brightfield_planes"]) == ("44", "3")
    assert cv2.imread(row["picture"]).std() > 20


def test_another_slides_fluorescence_gives_no_cells(scanned, tmp_path):
    other = small_pair(tmp_path, seed=1)[1]
    (entry,) = prepare_here(study_of(tmp_path, scanned[1].uri, other.fluorescence)).ledger
    assert entry.status == "failed"
    assert "cannot be aligned" in entry.reason
    assert not list(tmp_path.rglob("*.npy"))


def test_check_names_swapped_columns_half_a_pair_and_a_missing_pixel_size(scanned, tmp_path):
    source, bare = scanned[1], str(tmp_path / "bare.tif")
    tifffile.imwrite(bare, np.ones((256, 256), np.uint16))
    for pair, message in {
        (source.fluorescence, source.uri): "columns swapped",
        (source.uri, ""): "Fill both",
        (source.uri, bare): "fluorescence_mpp",
    }.items():
        assert message in raypath.check(study_of(tmp_path, *pair)).problems[0]
    assert not raypath.check(study_of(tmp_path, source.uri, bare, fluorescence_mpp=0.7)).problems


@pytest.mark.slow
def test_real_pap_fields_are_aligned_and_focused(real_data, tmp_path):
    pair, source = write_pair(scan_pairs.oral(real_data), tmp_path, replace(scan_pairs.FAULTS, planes=(3, 3)))
    found = accuracy(pair, prepare_pair(source, tmp_path / "out"))
    assert found.within_1_px >= 0.97
    assert found.detected_kept >= 0.85
    assert found.right_planes.min() >= 0.95
