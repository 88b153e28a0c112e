import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import raypath
from tests.docs.manual import ROOT


@pytest.mark.slow
def test_a_new_built_in_model_is_one_file(tmp_path):
    shutil.copytree(Path(raypath.__file__).parent, tmp_path / "raypath")
    blocks = (ROOT / "docs/plugins.md").read_text().split("```")
    (example,) = [block.removeprefix("python") for block in blocks if 'register_model("centroid")' in block]
    source = "from raypath.registry import register_model\n" + example.replace("@raypath.register_", "@register_")
    (tmp_path / "raypath/models/centroid.py").write_text(source)
    script = """
from raypath.registry import MODELS
from raypath.testing import check_model
assert MODELS.find("centroid").is_built_in
check_model("centroid")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, check=True)
