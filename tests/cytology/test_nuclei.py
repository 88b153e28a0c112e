import pickle
import subprocess
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from raypath.cytology.nuclei import unet
from raypath.cytology.nuclei.fields import REACH_PX, detection_planes
from raypath.cytology.nuclei.matching import match
from raypath.cytology.nuclei.peaks import is_highest_nearby
from raypath.cytology.nuclei.regions import load_detector, read_field, working_mpp
from raypath.errors import SourceError
from raypath.slides.scans import open_scan
from tests.cytology.nuclei_support import CYTOPLASM, GLASS, NUCLEUS, detect, smear, write

DEFAULT = load_detector(None)


def found_in(tmp_path, planes, mpp, detector=DEFAULT, **options):
    with open_scan(write(tmp_path / "scan.ome.tif", planes, mpp)) as scan:
        return detect(scan, detector, **options)[:, :2]


def random_unet(device="cpu"):
    """Random weights that give peaks everywhere, and so depend on all that the network can see."""
    torch.manual_seed(0)
    network = unet.UNet(3)
    torch.nn.init.normal_(network.output.weight)
    torch.nn.init.constant_(network.output.bias, 100)
    return unet.UNetDetector(network, device)


@pytest.mark.parametrize("mpp", [0.17, 0.23, 0.25, 0.35, 0.46, 0.7, 1.2])
def test_planted_nuclei_are_found_within_a_micrometre_at_any_pixel_size(tmp_path, mpp):
    pixels, nuclei = smear(200, mpp)
    assert match(found_in(tmp_path, [pixels], mpp), nuclei, 1 / mpp).f1 == 1


def test_enlarged_nuclei_are_found_once(tmp_path):
    pixels, nuclei = smear(280, 0.46, nucleus_um=(12, 20))
    assert match(found_in(tmp_path, [pixels], 0.46), nuclei, 2 / 0.46).f1 == 1


def test_small_nuclei_are_found_when_their_size_is_given(tmp_path):
    pixels, nuclei = smear(150, 0.23, nucleus_um=(3, 4))
    assert len(found_in(tmp_path, [pixels], 0.23)) == 0
    assert match(found_in(tmp_path, [pixels], mpp=0.23, seen_mpp=working_mpp(None, 3.5)), nuclei, 4).f1 == 1


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("gain", [np.uint8(1), np.uint16(4), np.uint16(16), np.uint16(257)])
def test_grey_and_deep_pixels_give_the_same_nuclei(tmp_path, grey, gain):
    pixels, nuclei = smear(150, 0.35)
    assert match(found_in(tmp_path, [(pixels[..., 1] if grey else pixels) * gain], 0.35), nuclei, 3).f1 == 1


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("glass", [255, 235, 140])
def test_noisy_glass_and_the_edges_of_a_scan_are_blank(tmp_path, glass, channels):
    noise = np.random.default_rng(0).normal(0, 4, (701, 903, channels))
    cv2.imwrite(tmp_path / "glass.jpg", np.clip(glass + noise, 0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 50])
    with open_scan(tmp_path / "glass.jpg", 0.25) as scan:
        assert read_field(scan, (0, 0, *scan.size_px), working_mpp(None)).planes == ()
        assert len(detect(scan, random_unet())) == 0


def test_planes_are_united_and_a_nucleus_on_several_counts_once(tmp_path):
    planes = np.full((3, 200, 400, 3), CYTOPLASM, np.uint8)
    nuclei = np.array([(60, 100), (150, 100), (240, 100), (330, 100)])
    for plane, (x, y) in [(0, nuclei[0]), (1, nuclei[1]), (2, nuclei[2]), *((n, nuclei[3] + n) for n in range(3))]:
        cv2.circle(planes[plane], (int(x), int(y)), 10, NUCLEUS, cv2.FILLED)
    for x in (60, 240):  # out of focus in the middle plane
        planes[1, :, x - 45 : x + 45] = cv2.GaussianBlur(planes[x // 120, :, x - 45 : x + 45], (0, 0), 14)
    assert len(found_in(tmp_path, planes[1:2], 0.46)) == 2
    assert match(found_in(tmp_path, planes, 0.46), nuclei, 4).f1 == 1


@pytest.mark.parametrize(
    ("count", "step_um", "chosen"),
    [(11, 0.4, [5, 0, 10]), (21, 0.5, [10, 6, 14]), (3, 10, [1]), (7, None, [3, 0, 6]), (2, None, [1, 0]), (1, 1, [0])],
)
def test_planes_are_chosen_by_depth(count, step_um, chosen):
    depths_um = None if step_um is None else tuple(30 + step_um * np.arange(count))
    assert detection_planes(SimpleNamespace(planes=count, planes_um=depths_um)) == chosen


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Three planes of overlapping spots, many of them close enough to merge."""
    rng = np.random.default_rng(0)
    planes = np.full((3, 301, 397, 3), GLASS, np.uint8)
    for plane in planes:
        for x, y, radius, shade in rng.integers((0, 0, 5, 30), (300, 301, 14, 170), (90, 4)).tolist():
            cv2.circle(plane, (x, y), radius, (shade,) * 3, cv2.FILLED)
    return write(tmp_path_factory.mktemp("crowded") / "scan.ome.tif", planes, 0.46)


@given(
    mpp=st.sampled_from([0.31, 0.4, 0.46, 0.55, 0.92]),
    columns=st.sets(st.integers(1, 396), min_size=1, max_size=3),
    rows=st.sets(st.integers(1, 300), max_size=2),
)
def test_regions_together_find_exactly_what_the_whole_scan_does(crowded, mpp, columns, rows):
    with open_scan(crowded, mpp) as scan:
        whole = detect(scan, DEFAULT)
        assert len(whole) > 20
        np.testing.assert_allclose(detect(scan, DEFAULT, columns, rows), whole, rtol=0, atol=1e-5)


@settings(max_examples=4)
@given(mpp=st.sampled_from([0.4, 0.55]), column=st.integers(50, 300), row=st.integers(50, 250))
def test_so_do_they_with_the_unet(crowded, mpp, column, row):
    with open_scan(crowded, mpp) as scan:
        detector = random_unet()
        whole = detect(scan, detector)
        assert len(whole) > 20
        np.testing.assert_allclose(detect(scan, detector, [column], [row]), whole, rtol=0, atol=1e-3)


def test_a_border_through_the_centre_of_a_nucleus_neither_loses_nor_repeats_it(tmp_path):
    pixels = np.full((256, 256, 3), CYTOPLASM, np.uint8)
    pixels[np.hypot(*(np.indices((256, 256)) - 127.5)) < 20] = NUCLEUS
    assert found_in(tmp_path, [pixels], 0.23, columns=[128], rows=[128]).tolist() == [[127.5, 127.5]]


def test_the_unet_has_the_specified_layers_and_sees_no_further_than_the_margin():
    network = unet.UNet(3).eval()
    layers = 9 * 64 * (3 + 3 * 64 + 3 * 128) + 7 * 2 * 64
    assert sum(parameter.numel() for parameter in network.parameters()) == layers + 65
    torch.nn.init.normal_(network.output.weight)
    pixels = torch.rand(1, 88, 88, 3, requires_grad=True)
    network(pixels)[0, 40:48, 40:48].sum().backward()
    seen = pixels.grad[0].abs().sum(2).nonzero()
    assert 40 - REACH_PX < seen.min() < 24
    assert 63 < seen.max() < 47 + REACH_PX


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_finds_what_the_cpu_does(crowded):
    with open_scan(crowded) as scan:
        on_gpu, on_cpu = (detect(scan, random_unet(device))[:, :2] for device in ("cuda", "cpu"))
    assert match(on_gpu, on_cpu, 2).f1 > 0.8


def test_close_detections_merge_to_the_highest():
    points = np.array([(0, 0), (6, 0), (12.1, 0), (40, 40), (40, 41)])
    assert is_highest_nearby(points, np.array([1, 2, 1, 3, 3])).tolist() == [False, True, True, True, False]


@given(*[st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=12)] * 2)
def test_matching_pairs_as_many_as_an_assignment(detected, marked):
    detected, marked = np.reshape(detected, (-1, 2)), np.reshape(marked, (-1, 2))
    is_near = cdist(detected, marked) <= 5
    assert match(detected, marked, 5).matched == is_near[linear_sum_assignment(is_near, maximize=True)].sum()


def test_a_field_survives_pickling(crowded):
    with open_scan(crowded) as scan:
        field = read_field(scan, (100, 100, 100, 100), working_mpp(None))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(field)).planes, field.planes)


def test_scans_that_cannot_be_searched_are_refused(tmp_path):
    cv2.imwrite(tmp_path / "plain.png", np.zeros((8, 8), np.uint8))
    with open_scan(tmp_path / "plain.png") as scan, pytest.raises(SourceError, match="no pixel size"):
        read_field(scan, (0, 0, 8, 8), 1)
    with pytest.raises(SourceError, match="DAPI, FITC"):
        read_field(SimpleNamespace(mpp=1, channels=("DAPI", "FITC"), is_brightfield=False), (0, 0, 8, 8), 1)


def test_the_default_detector_needs_no_torch():
    code = "import sys, raypath.cytology.nuclei.regions as r; r.load_detector(None); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("name", "least"), [("isbi", 0.85), ("oral", 0.78)])
def test_the_default_detector_keeps_its_f1_on_the_images_it_was_tuned_on(real_data, name, least):
    from benchmarks.cytology import nuclei

    protocol = getattr(nuclei, name)(real_data)
    assert nuclei.score(protocol.training, protocol, None).f1 > least
