"""What changes when a slide or pair of scans does, and a guard against one that changes between two steps."""

from raypath.errors import S3Error
from raypath.inputs.base import Source
from raypath.inputs.source_identities import without_fingerprint
from raypath.slides.readers.companions import companion_identities
from raypath.storage import files
from raypath.storage.ranges import Identity


def identities_of(source: Source) -> list[Identity]:
    """Those of its files, each followed by its companions, and of its mask. On S3 one listing gives the companions."""
    parts = [part for uri in source.uris for part in (files.identity(uri), *companion_identities(uri))]
    return parts + ([files.identity(source.mask)] if source.mask else [])


def require_unchanged(source: Source, identity: str) -> None:
    """Raises S3Error unless the objects are still those for which the order with this `identity` was made.

    Every step opens them anew, and would store another version's pixels under this one's key. An open file keeps to
    its version, so this comes after opening.
    """
    is_remote = any(map(files.is_remote, (*source.uris, source.mask or "")))
    if is_remote and source.identity(identities_of(source)) != without_fingerprint(identity):
        raise S3Error("it, or a file that goes with it, was replaced on S3 during this run. Run again.")
