import cv2
import numpy as np
import pytest

from raypath.pages.report.methods import _describe_input
from tests.builders import prepare_here, write_study
from tests.slides.support import glass, texture
from tests.slides.tiff_files import write_slide


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "as blurred or blank (focus score under 0.42)"),
        ({"min_focus": 0, "edge_threshold": 15}, "by the edge filter (score of at most 15)"),
    ],
)
def test_methods_count_the_tiles_that_each_filter_removed(tmp_path, tiny_encoder, settings, cause):
    blurred = cv2.GaussianBlur(texture(256, 256), None, 4)
    write_slide(tmp_path / "a.svs", np.hstack([texture(768, 256), blurred, glass(512, 256)]), mpp=0.5)
    rows = [{"id": f"p{n}", "label": "ab"[n % 2], "slide": "" if n else "a.svs"} for n in range(4)]
    inputs = {"slide": {"kind": "slide", "column": "slide", "encoder": tiny_encoder} | settings}
    text = _describe_input(prepare_here(write_study(tmp_path, rows, inputs)), "slide")
    assert text.endswith(f"Of 6 tiles, 3 were kept; the filters removed 2 as glass and 1 {cause}.")
