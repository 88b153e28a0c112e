"""Fixtures for slides on S3."""

import uuid

import pytest

from benchmarks.slides.s3_slides import watching
from raypath.storage import files

DENIED = ("403 Forbidden", "AccessDenied")


@pytest.fixture
def served(s3):
    with watching() as served:
        yield served


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYPATH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("RAYPATH_CACHE_GB", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def prefix(s3):
    return f"{s3}/slides-{uuid.uuid4().hex}"


@pytest.fixture
def put(prefix):
    """Uploads a file under its own name, or another, and gives its address."""

    def put(path, name=None):
        files.upload(path, uri := f"{prefix}/{name or path.name}")
        return uri

    return put


def copies_in(cache):
    return sorted(path.name for path in cache.glob("*/*/whole/**/*") if path.is_file())
