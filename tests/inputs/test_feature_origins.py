import h5py
import numpy as np
import pytest
import torch

from raypath.errors import InputError
from raypath.inputs.base import BagRequest, Source
from raypath.inputs.executor import InProcess
from raypath.inputs.features.recipe import FeaturesRecipe
from raypath.storage import bags
from tests.builders import FEATURES, feature_rows, prepare_here, write_study

# Out of reading order, so a box that parted from its row would show. A row's features are its number.
CELLS = np.array([[3, 1], [0, 2], [1, 0], [2, 1]])
ROWS = np.repeat(np.arange(4, dtype=np.float32)[:, None], 8, axis=1)
CLAM = {"patch_size": 128, "patch_level": 1, "downsample": (4.0004, 4.0), "downsampled_level_dim": (2500, 1000)}
TRIDENT = {"patch_size": 256, "level0_magnification": 40, "target_magnification": 20, "savetodir": "None"}


def save(path, attributes=None, on=None, **datasets):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.attrs.update(attributes or {})
        for name, dataset_attributes in (on or {}).items():
            file[name].attrs.update(dataset_attributes)
    return path


def trident(path, encoder="uni_v2", **attributes):
    on = {"coords": TRIDENT | attributes, "features": {"encoder": encoder}}
    return save(path, on=on, features=ROWS, coords=CELLS * 512)


def stamp(path, step, **attributes):
    return save(path, attributes, feats=ROWS.astype(np.float16), coords=(CELLS * step).astype(np.float32))


def clam(folder, patches="patches", cells=CELLS):
    save(folder / patches / "a.1.h5", on={"coords": CLAM}, coords=cells * 512)
    return save(folder / "h5_files/a.1.h5", features=ROWS, coords=(CELLS * 512).astype(np.int32))


@pytest.fixture
def imported(tmp_path):
    def imported(path, mpp="", **settings):
        rows = [row | {"file": "", "mpp": ""} for row in feature_rows(tmp_path, 4)]
        rows[0] |= {"file": path, "mpp": mpp}
        entry = prepare_here(write_study(tmp_path, rows, {"x": FEATURES | settings})).ledger[0]
        assert entry.status == "done", entry.reason
        return entry.bag

    return imported


def assert_placed(stored, side_px=512):
    bag = stored.read()
    numbers = bag.features[:, 0].astype(int)
    assert numbers.tolist() == [2, 3, 0, 1]
    assert bag.records["box"].tolist() == [[x * side_px, y * side_px, side_px, side_px] for x, y in CELLS[numbers]]


@pytest.mark.parametrize("attributes", [{"patch_size_level0": 512, "target_magnification": "None"}, {}])
def test_trident_gives_boxes_encoder_and_size_but_no_pixel_size(imported, tmp_path, attributes):
    bag = imported(trident(tmp_path / "a.h5", level0_width=3000, level0_height=2000, **attributes))
    assert_placed(bag)
    assert bag.manifest.details == {"encoder": "uni_v2", "size_px": [3000, 2000], "tile_px": 256}


@pytest.mark.parametrize("array", [ROWS, torch.tensor(ROWS)])
@pytest.mark.parametrize("patches", ["a.1.h5", "a.1_patches.h5"])
def test_a_pt_file_is_placed_by_its_patches_file(imported, tmp_path, array, patches):
    save(tmp_path / "patches" / patches, on={"coords": CLAM}, coords=CELLS * 512)
    (tmp_path / "pt_files").mkdir()
    torch.save(array, tmp_path / "pt_files/a.1.pt")
    assert_placed(imported(tmp_path / "pt_files/a.1.pt"))


CORNERS = CELLS * 512
SIDE = {"patch_size_level0": 512}
LAYOUTS = {
    "batch axis": {"features": ROWS[None], "coords": CORNERS[None], "coords_patching": CORNERS},
    "two batch axes": {"features": ROWS[None, None], "coords": CORNERS[None, None]},
    "batches of one": {"features": ROWS[:, None], "coords": CORNERS[:, None]},
    "another name": {"embeddings": ROWS, "Coordinates": CORNERS.astype(np.uint32)},
    "a row for each axis": {"features": ROWS, "coords": CORNERS.T},
    "an array for each axis": {"features": ROWS, "coords/x": CORNERS[:, 0], "coords/y": CORNERS[:, 1]},
    "fields": {"features": ROWS, "coords": np.rec.fromarrays(CORNERS.T[::-1], names="y,x")},
    "one group": {"slide/features": ROWS, "slide/coords": CORNERS, "before/coords": CORNERS + 1},
    "two groups": {"uni/features": ROWS, "tiles/coords": CORNERS},
    "unfiltered coords first": {"features": ROWS, "coords": np.zeros((9, 2)), "tile_coords": CORNERS},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiles_are_placed_wherever_a_file_keeps_its_coordinates(imported, tmp_path, layout):
    assert_placed(imported(save(tmp_path / "a.h5", **LAYOUTS[layout]), tile_level0_px=512))


@pytest.mark.parametrize(
    "content",
    [
        LAYOUTS["batch axis"] | {"on": {"coords_patching": CLAM}},
        LAYOUTS["batch axis"] | {"on": {"coords_patching": {"patch_size": 512, "patch_level": 0}}},
        LAYOUTS["batch axis"] | {"on": {"coords_patching": CLAM | {"patch_size": 64, "custom_downsample": 2}}},
        LAYOUTS["one group"] | {"on": {"slide": SIDE, "before/coords": {"patch_size_level0": 100}}},
        LAYOUTS["another name"] | SIDE,
        {"features": ROWS, "attributes": SIDE | {"coords": CORNERS}},
        {"features": ROWS, "coords": np.hstack([CORNERS, CORNERS + 512])},
        {"features": ROWS, "coords": np.hstack([CORNERS, np.full((4, 2), 512)])},
    ],
)
def test_the_size_of_tiles_is_read_wherever_a_file_keeps_it(imported, tmp_path, content):
    assert_placed(imported(save(tmp_path / "a.h5", **content)))


@pytest.mark.parametrize("coords", [torch.tensor(CORNERS)[None], CORNERS, CORNERS.tolist()])
def test_a_torch_dictionary_is_placed_by_its_own_entries(imported, tmp_path, coords):
    torch.save({"tile_embeds": torch.tensor(ROWS), "coords": coords, "settings": SIDE}, tmp_path / "a.pt")
    assert_placed(imported(tmp_path / "a.pt"))


def test_slide2vec_is_placed_by_its_coordinates_file(imported, tmp_path):
    for name in ("tiles", "tile_embeddings"):
        (tmp_path / name).mkdir()
    np.savez(tmp_path / "tiles/a.coordinates.npz", tile_index=range(4), x=CORNERS[:, 0], y=CORNERS[:, 1])
    torch.save(torch.tensor(ROWS), tmp_path / "tile_embeddings/a.pt")
    assert_placed(imported(tmp_path / "tile_embeddings/a.pt", tile_level0_px=512))


def test_a_bag_that_an_earlier_release_left_unplaced_is_placed_once(imported, tmp_path):
    path = save(tmp_path / "a.h5", SIDE, **LAYOUTS["batch axis"])
    folder = imported(path).folder
    bags.publish_single_part(folder, str(path), bags.Bag(ROWS), {"encoder": "", "unplaced": "it has no `coords`"})
    assert_placed(imported(path))
    assert prepare_here(tmp_path / "study.yaml").ledger[0].reused


def test_a_model_whose_files_were_unplaced_still_gets_their_rows_in_order(tmp_path):
    recipe = FeaturesRecipe(settings=FEATURES, top_coords_only=True)
    paths = save(tmp_path / "a.h5", SIDE, **LAYOUTS["batch axis"]), trident(tmp_path / "b.h5")
    bag_requests = [BagRequest(Source("p", str(path)), "", f"{path}.bag", str(tmp_path)) for path in paths]
    batched, plain = recipe.make("x", bag_requests, InProcess())
    assert batched.read().features.tolist() == ROWS.tolist()
    assert_placed(plain)
    assert recipe.cache_key() != FeaturesRecipe(settings=FEATURES).cache_key()


def test_stamp_1_needs_the_size_of_its_tiles(imported, tmp_path):
    path = stamp(tmp_path / "a.h5", 224, extractor="STAMP-extract-001_01-10-2023_xiyuewang-ctranspath-7c998680")
    assert "Set `tile_um`" in imported(path, mpp=0.25).manifest.details["unplaced"]
    assert_placed(imported(path, mpp=0.25, tile_um=448), 1792)


def test_a_real_stamp_file_imports_and_is_placed_once_its_scale_is_given(tmp_path, real_data):
    (path,) = (real_data / "stamp-features").glob("*.h5")
    with h5py.File(path) as file:
        features, cells = file["feats"][()], file["coords"][()] // 224
    rows = [{"id": f"p{n}", "label": "ab"[n % 2], "file": "" if n else path, "mpp": 0.25} for n in range(4)]
    study = write_study(tmp_path, rows, {"x": FEATURES})
    unplaced, placed = (prepare_here(study, *more).ledger[0].bag for more in ([], ["inputs.x.tile_um=448"]))
    assert np.array_equal(unplaced.read().features, features)
    assert "Set `tile_um`" in unplaced.manifest.details["unplaced"]
    order = np.lexsort(cells.T)
    assert np.array_equal(placed.read().features, features[order])
    assert placed.read().records["box"].tolist() == [[x, y, 1792, 1792] for x, y in cells[order] * 1792]


def test_clam_is_placed_once_its_patches_file_or_a_setting_gives_the_size(imported, tmp_path):
    path = clam(tmp_path, "elsewhere")
    assert "Set `patches`" in imported(path).manifest.details["unplaced"]
    assert_placed(imported(path, tile_level0_px=512))
    assert_placed(imported(path, patches="elsewhere"))
    (tmp_path / "elsewhere").rename(tmp_path / "patches")
    assert_placed(bag := imported(path, mpp=0.25))
    details = {"encoder": "", "size_px": [10_001, 4000], "mpp": 0.25, "tile_um": 128, "tile_px": 128}
    assert bag.manifest.details == details


@pytest.mark.parametrize(
    ("step", "attributes", "settings"),
    [
        (256, {"extractor": "uni2", "unit": "um", "tile_size_um": 256.0, "tile_size_px": 224}, {}),
        (256, {"extractor": "uni2-02627079", "unit": "um", "tile_size": 256.0}, {}),
        (256, {"extractor": np.bytes_("uni2")}, {"tile_um": 256}),
        (224, {"extractor": "uni2"}, {}),
    ],
)
def test_every_age_of_stamp_needs_the_pixel_size(imported, tmp_path, step, attributes, settings):
    path = stamp(tmp_path / "a.h5", step, **attributes)
    assert "mpp column" in imported(path, **settings).manifest.details["unplaced"]
    assert_placed(bag := imported(path, mpp=0.25, **settings), 1024)
    assert (bag.manifest.details["encoder"], bag.manifest.details["tile_um"]) == ("uni2", 256)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: save(path, feats=ROWS, coords=CELLS * 224), "tiles' size"),
        (lambda path: stamp(path, 448, extractor="uni"), "tiles' size"),
        (lambda path: stamp(path, np.nan, tile_size_um=256), "outside the slide"),
        (lambda path: stamp(path, -256, tile_size_um=256), "outside the slide"),
        (lambda path: trident(path, level0_width=1000, level0_height=1000), "outside the slide"),
        (lambda path: trident(path, patch_size="None"), "tiles' size"),
        (lambda path: save(path, features=ROWS, coords=CELLS[:3]), "4 rows of features and 3"),
        (lambda path: save(path, features=ROWS, coords=np.zeros((4, 3))), "no `coords`"),
        (lambda path: save(path, SIDE, features=ROWS, coords=np.zeros((2, 2, 2))), "no `coords`"),
        (lambda path: save(path, SIDE, features=ROWS, coords=np.arange(16).reshape(4, 4) ** 2), "no `coords`"),
        (lambda path: save(path, {"raypath": "[1]"}, features=ROWS, coords="x"), "no `coords`"),
        (lambda path: clam(path.parent, cells=CELLS + 1), "lists other tiles"),
        (lambda path: (clam(path.parent), (path.parent / "patches/a.1.h5").write_text("junk"))[0], "cannot be read"),
    ],
)
def test_features_are_kept_and_nothing_is_guessed_when_coordinates_are_unusable(imported, tmp_path, make, reason):
    stored = imported(make(tmp_path / "a.h5"), mpp=0.5)
    assert reason in stored.manifest.details["unplaced"]
    assert (stored.read().features.tolist(), stored.read().records) == (ROWS.tolist(), {})


def test_a_file_from_another_encoder_fails_and_spelling_does_not_matter(tmp_path):
    rows = feature_rows(tmp_path, 4)
    trident(tmp_path / "0.h5", "virchow2")
    trident(tmp_path / "1.h5", "h_optimus_0")
    trident(tmp_path / "2.h5", "H-optimus-0")
    stamp(tmp_path / "3.h5", 256, extractor="h-optimus-0-1a2b3c4d")
    rows = [row | {"file": f"{number}.h5"} for number, row in enumerate(rows)]
    for number in range(4):  # identical files would be duplicates
        with h5py.File(tmp_path / f"{number}.h5", "a") as file:
            file["feats" if number == 3 else "features"][0, 1] = 10 + number
    ledger = prepare_here(write_study(tmp_path, rows, {"x": FEATURES})).ledger
    assert [entry.status for entry in ledger] == ["failed", "done", "done", "done"]
    assert "8 features from virchow2 and most files have 8 features from h_optimus_0" in ledger[0].reason


def test_a_patients_file_may_stand_beside_slides_of_two_pixel_sizes(tmp_path):
    rows = [row | {"mpp": 0.5} for row in feature_rows(tmp_path, 4)]
    ledger = prepare_here(write_study(tmp_path, [*rows, rows[0] | {"mpp": 0.25}], {"x": FEATURES})).ledger
    assert [entry.bag.manifest.details.get("mpp") for entry in ledger] == [None, 0.5, 0.5, 0.5]


def test_two_units_are_refused(imported):
    with pytest.raises(InputError, match="tile_level0_px"):
        imported("a.h5", tile_level0_px=512, tile_um=256)
