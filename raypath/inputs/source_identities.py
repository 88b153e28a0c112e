"""Works out a source's identity, on which its bag and its cached earlier stages are keyed.

A path, size and time cannot tell two files from one archive apart, so local files add a fingerprint of their content.
It is worked out again only when a file's inode or change time differs. An S3 object's ETag already follows its content.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from raypath.inputs.base import Source
from raypath.storage import files
from raypath.storage.ranges import Identity

# A source of up to this size is read whole. Of a larger one, this much is read in evenly spaced blocks.
_SAMPLE_BYTES = 8 << 20
_BLOCK_BYTES = 16 << 10


class SourceIdentities:
    """The identities of sources in one bag store. It changes the store only if `writes` is set."""

    def __init__(self, store: str, *, writes: bool) -> None:
        self._store, self._writes = store, writes
        marker = f"{store}/bags/fingerprints.json"
        is_marked = files.exists(marker)
        self._has_bags = is_marked or not files.is_empty(f"{store}/bags")
        self._predates_fingerprints = self._has_bags and not is_marked
        if not self._has_bags:
            self._write(marker, "Every local source in this store is keyed with a fingerprint of its content.")

    def of(self, source: Source, parts: Sequence[Identity]) -> str:
        """Returns the identity of a source, given `files.identity` of each of its files."""
        plain = source.identity(parts)
        paths = [Path(uri) for uri, _, _ in parts if not files.is_remote(uri)]
        if not paths or not (self._has_bags or self._writes):  # with no bag to find or make, nothing need be read
            return plain
        fingerprint = self._fingerprint(plain, paths)
        if self._predates_fingerprints and self._first_fingerprint(plain, fingerprint) == fingerprint:
            return plain
        return f"{plain}-{fingerprint}"

    def _fingerprint(self, plain: str, paths: Sequence[Path]) -> str:
        """Returns a hash of the files' content, which is cached until an inode or a change time differs."""
        uri = f"{self._store}/cache/fingerprints/{plain}.json"
        stamp = files.key_of([(status.st_ino, status.st_ctime_ns) for status in map(Path.stat, paths)])
        cached = files.read_json(uri)
        if cached and cached["stamp"] == stamp:
            return cached["fingerprint"]
        blocks = max(2, _SAMPLE_BYTES // _BLOCK_BYTES // len(paths))
        fingerprint = files.key_of([_sampled_digest(path, blocks) for path in paths if path.is_file()])
        self._write(uri, {"stamp": stamp, "fingerprint": fingerprint})
        return fingerprint

    def _first_fingerprint(self, plain: str, fingerprint: str) -> str:
        """Returns the first fingerprint that was recorded for a source, and records this one if there is none.

        A bag that was stored without a fingerprint is assumed to be of the content that is first seen afterwards.
        """
        uri = f"{self._store}/bags/first-fingerprints/{plain}.json"
        first = files.read_json(uri)
        if first is None:
            self._write(uri, fingerprint)
        return first or fingerprint

    def _write(self, uri: str, value: object) -> None:
        if self._writes:
            with suppress(OSError):  # a store that is shared read-only still gives its bags
                files.write_json(uri, value)


def without_fingerprint(identity: str) -> str:
    """Returns the part of an identity that `Source.identity` gave."""
    return identity.partition("-")[0]


def _sampled_digest(path: Path, blocks: int) -> str:
    """Hashes this many evenly spaced blocks of a file, or the whole file if it is no larger than they are."""
    digest = hashlib.sha256()
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= blocks * _BLOCK_BYTES:
            digest.update(file.read())
        else:
            for start in np.linspace(0, size - _BLOCK_BYTES, blocks, dtype=np.int64):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
