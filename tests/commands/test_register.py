import json

import cv2
import numpy as np
import pytest
import tifffile

from raypath.commands.register import register
from raypath.errors import InputError

# Half the size and a quarter turn anticlockwise.
TRUTH = np.array([[0, 0.5, -0.25], [-0.5, 0, 159.25]])


def write_pair(folder, fixed_mpp=None, moving_mpp=None):
    """A colour picture, and a stack of which only the middle plane shows the same."""
    noise = cv2.GaussianBlur(np.random.default_rng(0).standard_normal((320, 320)), (0, 0), 3)
    fixed = cv2.normalize(noise, None, 0, 255, cv2.NORM_MINMAX).astype(np.uint8)
    stack = np.zeros((3, 160, 160), np.uint16)
    stack[1] = np.rot90(cv2.resize(~fixed, (160, 160), interpolation=cv2.INTER_AREA))
    paths = str(folder / "fixed.ome.tif"), str(folder / "moving.ome.tif")
    for path, pixels, axes, mpp in [
        (paths[0], np.dstack([fixed] * 3), "YXS", fixed_mpp),
        (paths[1], stack, "ZYX", moving_mpp),
    ]:
        sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
        photometric = "rgb" if "S" in axes else "minisblack"
        tifffile.imwrite(path, pixels, photometric=photometric, metadata={"axes": axes, **sizes})
    return paths


def written(folder):
    return json.loads((folder / "transform.json").read_text()), cv2.imread(str(folder / "overlay.png"))


@pytest.mark.parametrize(
    ("sizes", "scale", "source"),
    [((0.25, 0.5), None, "pixel sizes"), ((None, None), 0.5, "--scale"), ((0.25, 0.25), 0.5, "--scale")],
)
def test_the_transform_and_its_origins_are_written(tmp_path, sizes, scale, source):
    found = register(*write_pair(tmp_path, *sizes), str(tmp_path / "new/out"), scale)
    record, picture = written(tmp_path / "new/out")
    assert np.abs((record["matrix"] - TRUTH) @ [[0, 319], [0, 319], [1, 1]]).max() < 0.5
    assert (record["ok"], record["mirrored"], record["scale_source"], record["message"]) == (True, False, source, "")
    assert (record["angle_deg"], record["score"]) == (pytest.approx(-90, abs=0.2), found.score)
    assert (record["moving"]["plane"], record["moving"]["planes"]) == (1, 3)
    assert abs(np.corrcoef(picture[..., 0].ravel(), picture[..., 1].ravel())[0, 1]) > 0.95


def test_a_wrongly_assumed_scale_is_refused_with_advice(tmp_path):
    assert not register(*write_pair(tmp_path, 0.25, None), str(tmp_path)).ok
    record, picture = written(tmp_path)
    assert (record["ok"], record["initial_scale"], record["scale_source"]) == (False, 1, "assumed")
    assert "give --scale" in record["message"]
    assert picture.shape == (320, 320, 3)


def test_a_picture_too_small_to_compare_says_so(tmp_path):
    cv2.imwrite(str(tmp_path / "icon.png"), np.eye(16, dtype=np.uint8))
    assert not register(str(tmp_path / "icon.png"), write_pair(tmp_path)[0], str(tmp_path)).ok
    assert "under 90 px" in written(tmp_path)[0]["message"]


def test_both_bad_files_are_named_and_nothing_is_written(tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    with pytest.raises(InputError, match=r"(?s)notes\.png: .*absent\.tif: "):
        register(str(tmp_path / "notes.png"), str(tmp_path / "absent.tif"), str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("scale", [0, -1, float("nan"), float("inf")])
def test_an_impossible_scale_is_an_error(tmp_path, scale):
    with pytest.raises(InputError, match="--scale"):
        register(*write_pair(tmp_path), str(tmp_path), scale)


def test_an_input_is_not_overwritten(tmp_path):
    with pytest.raises(InputError, match="overwrite"):
        register(str(tmp_path / "overlay.png"), write_pair(tmp_path)[0], str(tmp_path))
