"""The stored studies are small, and say nothing of the machine that made them."""

import io
import re
import zipfile

import pandas as pd
import pytest

from tests.stored.archives import HERE, files_in

ARCHIVES = sorted(path.name for path in HERE.glob("*.tar.xz"))
MACHINE_PATH = re.compile(rb"/(?:home|root|work|tmp|var|usr|opt|mnt|Users|private)/[\w.-]+|site-packages")


def opened(name, content):
    """A file's name and content, and those of whatever is compressed within it."""
    yield name, content
    if name.endswith(".parquet"):
        yield name, pd.read_parquet(io.BytesIO(content)).to_csv().encode()
    elif zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in archive.namelist():
                yield from opened(f"{name}/{member}", archive.read(member))
    else:
        assert not name.endswith((".gz", ".xz", ".bz2", ".zst")), f"{name} cannot be searched"


def machine_paths(files):
    return {
        name: found[0] for file in files for name, content in opened(*file) if (found := MACHINE_PATH.search(content))
    }


@pytest.mark.parametrize("archive", ARCHIVES)
def test_no_file_holds_a_path_of_a_machine(archive):
    assert machine_paths(files_in(archive)) == {}


def test_a_path_within_a_nested_archive_is_found():
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("notes.txt", "It was made in /home/user, " * 20)
    assert machine_paths([("code.zip", packed.getvalue())]) == {"code.zip/notes.txt": b"/home/user"}


def test_the_archives_are_small():
    assert 0 < sum((HERE / archive).stat().st_size for archive in ARCHIVES) < 450_000
