import json

import numpy as np
import pytest

from raypath.errors import RunError
from raypath.storage import bags, files
from raypath.storage.bags import Bag, Manifest
from raypath.storage.sheets import write_csv
from tests.builders import read_csv


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    name = "odd [name] *"
    return (
        f"{tmp_path}/{name}" if request.param == "folder" else f"{request.getfixturevalue('s3')}/{tmp_path.name}/{name}"
    )


def tiles(*corners):
    boxes = np.array([[x, y, 10, 10] for x, y in corners]).reshape(-1, 4)
    return Bag(boxes[:, :2].astype(np.float16), {"box": boxes})


def test_a_bag_is_invisible_until_published_and_reads_back_in_coordinate_order(place):
    for part, bag in [
        (2, tiles((0, 0), (0, 10))),
        (0, tiles((20, 10), (20, 0))),
        (1, tiles()),
        (2, tiles((0, 0), (0, 10))),
    ]:
        bags.write_part(place, part, bag)
    assert bags.open_bag(place) is None
    bags.publish(place, Manifest(source="s", instances=4, width=2, parts=3))
    bag = bags.open_bag(place).read()
    assert bag.features.tolist() == bag.records["box"][:, :2].tolist() == [[0, 0], [20, 0], [0, 10], [20, 10]]


def test_half_written_files_count_as_absent(place):
    stored = bags.publish_single_part(place, "slide.svs", tiles((0, 0)), {})
    for uri in (bags.part_uri(place, 0), f"{place}/manifest.json"):
        files.write_bytes(uri, files.read_bytes(uri)[:-3])
    assert bags.open_bag(place) is None
    assert bags.read_part(place, 0) is None
    with pytest.raises(RunError, match=r"damaged.*slide\.svs"):
        stored.read()


def test_folders_copy_and_go(place):
    files.write_bytes(f"{place}/a/deep/file", b"content")
    files.write_bytes(f"{place}/ab/file", b"neighbour")
    files.copy_folder(f"{place}/a", f"{place}/b")
    files.remove_folder(f"{place}/a")
    assert not files.filesystem(place).exists(f"{place}/a/deep/file")
    assert [files.read_bytes(f"{place}/{name}") for name in ("b/deep/file", "ab/file")] == [b"content", b"neighbour"]


def test_identity_changes_with_the_file(place):
    files.write_bytes(f"{place}/f", b"one")
    before = files.identity(f"{place}/f")
    assert files.identity(f"{place}/f") == before
    files.write_bytes(f"{place}/f", b"other")
    assert files.identity(f"{place}/f") != before


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": bags.BAG_FORMAT + 1}))
    with pytest.raises(RunError, match="newer raypath"):
        bags.open_bag(str(tmp_path))


def test_pooled_instances_remember_their_file():
    pooled = bags.pool([tiles((0, 0)), tiles((0, 0), (10, 0))])
    assert pooled.records["source"].tolist() == [0, 1, 1]
    assert pooled.records["box"][:, 0].tolist() == [0, 0, 10]


def test_text_that_a_spreadsheet_would_run_stays_text(tmp_path):
    cells = ["=1+1", "@x", "-cmd", "+A1", "-1", "+", "007", -0.5, float("nan")]
    write_csv(str(tmp_path / "t.csv"), [{"n": 1, "cell": cell} for cell in cells])
    written = [row["cell"] for row in read_csv(tmp_path / "t.csv")]
    assert written == ["'=1+1", "'@x", "'-cmd", "'+A1", "-1", "+", "007", "-0.5", ""]


def test_tiles_dealt_at_random_among_many_parts_keep_their_own_boxes(place):
    rng, corners = np.random.default_rng(0), [(x, y) for y in range(9) for x in range(7)]
    whole, parts = tiles(*corners), np.array_split(rng.permutation(len(corners)), 5)
    for part, rows in enumerate(parts):
        bags.write_part(place, part, whole.among(rows))
    read_back = bags.publish(place, Manifest(source="slide", parts=len(parts))).read()
    np.testing.assert_array_equal(read_back.features, whole.features, strict=True)
    np.testing.assert_array_equal(read_back.records["box"], whole.records["box"])
