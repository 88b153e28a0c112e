import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypath.commands.train_detector import train_detector
from raypath.cytology.nuclei.examples import read_examples
from raypath.cytology.nuclei.marks import Marks, read_marks
from raypath.cytology.nuclei.matching import match
from raypath.cytology.nuclei.qupath import centroid
from raypath.cytology.nuclei.regions import detector_key, load_detector, working_mpp
from raypath.cytology.nuclei.training import Crops, bumps
from raypath.errors import InputError, SourceError
from raypath.slides.scans import Scan, open_scan
from raypath.storage import files
from tests.cytology.nuclei_support import detect, smear, write

MPP = 0.92  # so that working pixels are the image's


def ring(x, y, width, height):
    return [[x, y], [x + width, y], [x + width, y + height], [x, y + height], [x, y]]


def feature(kind, coordinates, object_type="annotation", **more):
    geometry = {"type": kind, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": {"objectType": object_type}} | more


def write_table(path, image, points):
    path.write_text("image,x,y\n" + "".join(f"{image},{x},{y}\n" for x, y in points))
    return path


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    pixels, nuclei = smear(720, MPP)
    image = write(tmp_path_factory.mktemp("marked") / "smear.v2.ome.tif", [pixels], MPP)
    return SimpleNamespace(image=image, nuclei=nuclei, table=write_table(image.with_name("marks.csv"), image, nuclei))


def taught(image, marks):
    """Which pixels of the image training would see, and the nuclei on them."""
    with open_scan(image) as scan:
        annotated = np.zeros(scan.size_px[::-1], int)
        points = []
        for example in read_examples(scan, marks, MPP):
            x, y = example.field.to_scan(np.argwhere(example.known)[:, ::-1]).astype(int).T
            annotated[y, x] += 1
            points += example.field.to_scan(example.only_known(example.points)).tolist()
    assert annotated.max() == 1
    return annotated, sorted(points)


def exported(marked, tmp_path, content, name="smear.v2.geojson"):
    shutil.copy(marked.image, tmp_path)
    (tmp_path / name).write_text(json.dumps(content), encoding="utf-8-sig")
    return read_marks(str(tmp_path))[0]


def test_a_table_from_a_european_spreadsheet_is_read(tmp_path):
    (tmp_path / "marks.csv").write_bytes("\ufeffImage;X;Y;mpp\r\nsub\\a.png;1,5;2;0,25\r\nsub/a.png;3;4;\r\n".encode())
    (marks,) = read_marks(str(tmp_path / "marks.csv"))
    assert (marks.image, marks.points.tolist(), marks.mpp) == (f"{tmp_path}/sub/a.png", [[1.5, 2], [3, 4]], 0.25)


@pytest.mark.parametrize("name", ["smear.v2.geojson", "smear.v2.ome.tif.geojson"])
def test_every_qupath_shape_gives_its_nucleus(marked, tmp_path, name):
    nucleus = {"type": "Polygon", "coordinates": [ring(150, 150, 8, 6)]}
    parent = feature("Polygon", [ring(10, 10, 400, 400)])
    parent["properties"]["childObjects"] = [
        feature("Polygon", [ring(130, 130, 30, 30)], "cell", nucleusGeometry=nucleus)
    ]
    shapes = [
        parent,
        feature("Point", [20, 30]),
        feature("MultiPoint", [[40, 50, 0], [60, 70, 0]]),
        feature("Point", [20, 30]),
        feature("Polygon", [[[100, 100], [109, 100], [100, 112], [100, 100]]], "detection"),
        feature("MultiPolygon", [[ring(200, 200, 10, 10)], [ring(300, 200, 10, 10)]]),
        feature("Polygon", [ring(250, 250, 20, 20)], "cell"),
        feature("Polygon", [ring(350, 350, 20, 20)], "tile"),
        feature("LineString", [[0, 0], [9, 9]]),
    ]
    marks = exported(marked, tmp_path, {"type": "FeatureCollection", "features": shapes}, name)
    centres = [[20, 30], [40, 50], [60, 70], [103, 104], [154, 153], [205, 205], [305, 205]]
    np.testing.assert_allclose(taught(marks.image, marks)[1], np.subtract(centres, 0.5))


@pytest.mark.parametrize("named", ["marks", "marks/smear.v2.geojson"])
def test_qupath_marks_and_their_image_may_be_on_s3(marked, s3, named):
    points = json.dumps([feature("MultiPoint", [[40, 50], [60, 70]])]).encode()
    files.upload(marked.image, f"{s3}/marks/{marked.image.name}")
    for name in ("marks/smear.v2.geojson", "marks/old/smear.v2.geojson", "marks-old/smear.v2.geojson"):
        files.write_bytes(f"{s3}/{name}", points)
    (marks,) = read_marks(f"{s3}/{named}")
    assert taught(marks.image, marks)[1] == [[39.5, 49.5], [59.5, 69.5]]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=3, max_size=3), st.integers(0, 200_000))
def test_a_triangle_has_its_centroid_at_the_mean_of_its_corners(corners, far):
    corners = np.add(corners, far + 0.1)
    np.testing.assert_allclose(centroid(corners), corners.mean(0), rtol=0, atol=1e-3)


def test_only_rectangles_and_the_surroundings_of_other_marks_are_taught(marked, tmp_path):
    shapes = [
        feature("Polygon", [ring(200, 220, 100, 80)]),
        feature("Polygon", [ring(500, 20, 60, 60)]),
        feature("Polygon", [[[0, 500], [200, 500], [0, 700], [0, 500]]]),
        feature("MultiPoint", [[250, 250], [600, 600]]),
    ]
    annotated, points = taught(marked.image, exported(marked, tmp_path, shapes))
    assert len(points) == 2
    assert annotated[221:299, 201:299].all()
    assert annotated[21:79, 501:559].all()
    assert annotated[595:605, 595:605].all()
    assert annotated.sum() < 102 * 82 + 62 * 62 + 20 * 20


def test_without_rectangles_the_gap_between_far_groups_is_not_taught(marked):
    points = np.array([(20.0, 20), (120, 110), (650, 660), (750, 740)])
    annotated, _ = taught(marked.image, Marks(str(marked.image), points))
    assert annotated[20:110, 20:120].all()
    assert annotated[660:740, 650:750].all()
    assert not annotated[130:640].any()


def test_qupath_positions_start_at_the_scanned_bounds(marked):
    marks = Marks("", np.array([(10.0, 20)]), ([np.array(ring(45, 45, 10, 10), float)],), is_cropped=True)
    with open_scan(marked.image) as scan:
        scan.backend.bounds_px = (300, 400, 200, 200)
        for drawn, first in (marks, [310, 420]), (replace(marks, is_cropped=False), [10, 20]):
            (example,) = read_examples(scan, drawn, MPP)
            assert example.field.to_scan(example.points).tolist() == [first, np.add(first, (40, 30)).tolist()]


def test_a_rectangle_round_a_whole_slide_is_refused_before_it_is_read():
    scan = Scan(SimpleNamespace(levels=[SimpleNamespace(size_px=(100_000, 100_000))]), 0.23)
    with pytest.raises(SourceError, match="smaller rectangles"):
        read_examples(scan, Marks("", np.ones((1, 2)), ([np.array(ring(0, 0, 99_999, 99_999))],)), MPP)


def test_targets_peak_at_one_and_combine_by_maximum():
    heights = bumps(np.array([(10, 20), (14, 20)]), 32)
    np.testing.assert_allclose(heights[20, [7, 10, 12, 14]], np.exp([-1 / 2, 0, -4 / 18, 0]), atol=1e-5)


def test_augmented_targets_stay_on_their_nuclei(marked):
    with open_scan(marked.image) as scan:
        pixels, targets, weights = Crops(read_examples(scan, Marks("", marked.nuclei), MPP), seed=0).batch(64)
    assert (targets * weights > 0.9).sum() > 100
    assert pixels[targets * weights > 0.9, 1].max() < 110 < pixels[(targets < 0.01) & (weights > 0), 1].min()


@pytest.fixture(scope="module")
def barely_trained(marked, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    (folder / "notes.txt").write_text("mine")
    return train_detector(marked.table, folder, epochs=1, nucleus_um=10)


def test_training_reports_its_marks_and_saves_beside_other_files(marked, barely_trained):
    assert (barely_trained.images, barely_trained.points) == (1, len(marked.nuclei))
    assert 0 < barely_trained.held_out < len(marked.nuclei) / 3
    assert barely_trained.default_f1 > 0.9
    assert f"{len(marked.nuclei)} marks on 1 image." in str(barely_trained)
    assert working_mpp(barely_trained.folder, 5) == pytest.approx(0.92 * 10 / 9)
    assert files.read_bytes(f"{barely_trained.folder}/notes.txt") == b"mine"
    with pytest.raises(InputError, match="already holds a detector"):
        train_detector(marked.table, barely_trained.folder)


def test_the_key_follows_the_weights_and_not_the_folder(barely_trained, tmp_path):
    copy = str(shutil.copytree(barely_trained.folder, tmp_path / "copy"))
    assert detector_key(copy) == detector_key(barely_trained.folder) != detector_key(None)
    weights = files.read_arrays(f"{copy}/detector.safetensors")
    files.write_arrays(f"{copy}/detector.safetensors", weights | {"mean": weights["mean"] + 1})
    assert detector_key(copy) != detector_key(barely_trained.folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("detector.json", "", "no whole detector.json"),
        ("detector.json", '{"format": 1, "mpp": -1, "channels": 3}', "no whole detector.json"),
        ("detector.json", '{"format": 2}', "newer raypath"),
        ("detector.safetensors", "cut", "missing or damaged"),
    ],
)
@pytest.mark.parametrize("use", [detector_key, load_detector])
def test_a_damaged_detector_is_refused(barely_trained, tmp_path, name, content, message, use):
    copy = shutil.copytree(barely_trained.folder, tmp_path / "copy")
    (copy / name).write_text(content)
    with pytest.raises(InputError, match=message):
        use(str(copy))


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("m.csv", "image,x,y\na.png,1,", {}, "line 2: a mark needs"),
        ("m.csv", "image,x,y\n", {}, "0 nuclei are marked"),
        ("m.csv", "image,x,y\na.png,1,1", {}, "a.png: it states no pixel size"),
        ("m.csv", "image,x,y\nlost.png,1,1", {"mpp": 1}, "lost.png"),
        ("m.csv", "image,x,y\na.png,900,1", {"mpp": 1}, "outside its 64 × 64 px"),
        ("m.csv", "image,x,y,mpp\na.png,1,1,1\na.png,2,2,2", {}, "one pixel size"),
        ("m.csv", "image,x,y\na.png,1,1", {"epochs": 0}, "epochs is 0"),
        ("a.geojson", '{"type": "FeatureCollection", "featu', {}, "not whole GeoJSON"),
        ("a.geojson", '{"type": "Point", "coordinates": [NaN, 1]}', {}, "not whole GeoJSON"),
        ("c.geojson", "[]", {}, "no image beside it"),
        ("b.geojson", "[]", {}, "b.jpg or b.png"),
    ],
)
def test_bad_marks_are_named_and_nothing_is_written(tmp_path, name, content, options, message):
    for image in ("a.png", "b.png", "b.jpg"):
        cv2.imwrite(tmp_path / image, np.full((64, 64), 200, np.uint8))
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        train_detector(tmp_path / name, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_unet_trained_on_part_of_a_grey_scan_finds_nuclei_in_another_at_another_scale(tmp_path):
    pixels, nuclei = smear(700, MPP)
    write(tmp_path / "a.ome.tif", [pixels[..., 1]], MPP)
    table = write_table(tmp_path / "marks.csv", "a.ome.tif", nuclei[(nuclei < 295).all(axis=1)])
    folder = train_detector(table, tmp_path / "out", epochs=8).folder
    pixels, nuclei = smear(300, 0.35, seed=1)
    with open_scan(write(tmp_path / "b.ome.tif", [pixels], 0.35)) as scan:
        assert match(detect(scan, load_detector(folder), [400])[:, :2], nuclei, 2 / 0.35).f1 > 0.95
