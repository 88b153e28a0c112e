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
    root = os.environ.get("RAYPATH_BENCH_DIR") or Path(__file__).parents[1] / ".bench"
    (path := Path(root, name).absolute()).mkdir(parents=True, exist_ok=True)
    return path


def peer_python(name: str) -> Path:
    """The interpreter of a peer's own environment, which is installed from PyPI on first use."""
    prefix, wanted = folder(f"peers/{name}"), "\n".join(PEERS[name])
    python, done = prefix / "bin/python", prefix / "installed.txt"
    if not done.exists() or done.read_text() != wanted:
        venv.create(prefix, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS[name]], check=True)
        done.write_text(wanted)
    return python


if __name__ == "__main__":
    for peer in sys.argv[1:] or PEERS:
        peer_python(peer)
