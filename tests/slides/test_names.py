import subprocess
import sys

import pytest

from raypath.slides.names import slide_name
from raypath.slides.readers.companions import companion_files

TCGA = "TCGA-AB-0001-01Z-00-DX1.0a1b2c3d-1111-2222-3333-444455556666"


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("a.1.svs", "a.1"),
        ("x.y/a.2.svs", "a.2"),
        ("b.ome.tif", "b"),
        ("B.OME.TIFF", "B"),
        ("c.tiff", "c"),
        ("c.svs.tiff", "c.svs"),
        ("scan.v2", "scan.v2"),
        (".svs", ".svs"),
        (f"s3://bucket/{TCGA}.svs", TCGA),
    ],
)
def test_one_known_extension_is_stripped_once(path, name):
    assert slide_name(path) == name


@pytest.mark.parametrize(
    ("slide", "parts"),
    [
        ("a.1.mrxs", ["a.1/Data0000.dat", "a.1/Slidedat.ini"]),
        ("b.vms", ["b(1,0).jpg", "b.jpg", "b.opt"]),
        ("level0.dcm", ["level1.DCM"]),
        ("a.1.svs", []),
    ],
)
def test_companions_are_the_other_parts_of_the_slide(tmp_path, slide, parts):
    (tmp_path / "a.1").mkdir()
    for name in [slide, "a.1/Data0000.dat", "a.1/Slidedat.ini", "b.jpg", "b(1,0).jpg", "b.opt", "b2.jpg", "level1.DCM"]:
        (tmp_path / name).touch()
    index = "[Virtual Microscope Specimen]\nImageFile=b.jpg\nImageFile(1,0)=b(1,0).jpg\nOptimisationFile=b.opt\n"
    (tmp_path / "b.vms").write_text(index)
    assert companion_files(str(tmp_path / slide)) == [str(tmp_path / part) for part in parts]


def test_names_and_options_load_no_imaging_library():
    code = (
        "import sys, raypath.slides.names, raypath.slides.options; sys.exit(bool({'cv2', 'numpy'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
