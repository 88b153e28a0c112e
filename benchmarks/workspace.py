"""Where benchmarks keep the files that they build, and the environments of other tools.

`python -m benchmarks.workspace [PEER]...` installs those environments, so that the benchmarks need no network.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

PEERS: dict[str, list[str]] = {
    "lazyslide": ["lazyslide==0.13.0", "timm==1.0.32", "torch==2.14.1", "torchvision==0.29.1"],
    "fastslide": ["fastslide==0.8.1", "opencv-python-headless==5.1.0.95"],
    "pyvips": ["pyvips==3.2.0", "pyvips-binary==8.18.7", "opencv-python-headless==5.1.0.95"],
    "tiffslide": ["tiffslide==3.0.1", "opencv-python-headless==5.1.0.95"],
}


def folder(name: str) -> Path:
    """Returns a folder in the workspace, and creates it if need be."""
    root = os.environ.get("RAYPATH_BENCH_DIR") or Path(__file__).parents[1] / ".bench"
    path = Path(root, name).absolute()
    path.mkdir(parents=True, exist_ok=True)
    return path


def peer_python(name: str) -> Path:
    """Returns the interpreter of another tool's environment, which is installed from PyPI on first use."""
    prefix = folder(f"peers/{name}")
    python = prefix / "bin/python"
    installed_list = prefix / "installed.txt"
    requirements = "\n".join(PEERS[name])
    if not installed_list.exists() or installed_list.read_text() != requirements:
        venv.create(prefix, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS[name]], check=True)
        installed_list.write_text(requirements)
    return python


if __name__ == "__main__":
    for peer in sys.argv[1:] or PEERS:
        peer_python(peer)
