"""Packs and unpacks the archives of stored studies, which have /STUDY in place of the study's folder."""

import hashlib
import io
import json
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
PLACEHOLDER = b"/STUDY"


def pack(folder, archive_name):
    with tarfile.open(HERE / archive_name, "w:xz") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            content = path.read_bytes()
            if path.suffix not in (".safetensors", ".npy"):
                content = content.replace(bytes(folder), PLACEHOLDER)
            entry = tarfile.TarInfo(str(path.relative_to(folder)))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def files_in(archive_name):
    """Each file's name and content."""
    with tarfile.open(HERE / archive_name) as archive:
        for entry in archive:
            yield entry.name, archive.extractfile(entry).read()


def unpack(folder, archive_name="format-1.tar.xz"):
    for name, content in files_in(archive_name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.replace(PLACEHOLDER, bytes(folder)))
    return folder


def released_bag_key(kind, sources, cache_key):
    """The name that the first release gives a bag's folder. It covers the path, size and time of each source file."""
    identities = [[str(path), path.stat().st_size, str(path.stat().st_mtime_ns)] for path in sources]
    return _key_of(kind, _key_of(identities, None, None), cache_key)


def _key_of(*parts):
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
