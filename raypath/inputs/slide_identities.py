"""What changes when a slide or pair of scans does, and a guard against one that changes between two steps."""

from raypath.errors import S3Error
from raypath.inputs.base import Source
from raypath.slides.companions import companion_files, companion_identities
from raypath.storage import files
from raypath.storage.ranges import Identity


def files_of(source: Source) -> list[str]:
    """Its files, each followed by its companions, and its mask."""
    return [part for uri in source.uris for part in (uri, *companion_files(uri))] + [*filter(None, [source.mask])]


def identities_of(source: Source) -> list[Identity]:
    """Those of `files_of`. On S3 one listing gives all the companions in a folder."""
    parts = [part for uri in source.uris for part in (files.identity(uri), *companion_identities(uri))]
    return parts + ([files.identity(source.mask)] if source.mask else [])


def require_unchanged(source: Source, identity: str) -> None:
    """Raises S3Error unless the objects are still those for which the order with this `identity` was made.

    Every step opens them anew, and would store another version's pixels under this one's key. An open file keeps to
    its version, so this comes after opening.
    """
    is_remote = any(map(files.is_remote, (*source.uris, source.mask or "")))
    if is_remote and files.key_of(identities_of(source), source.mpp, source.fluorescence_mpp) != identity:
        raise S3Error("it, or a file that goes with it, was replaced on S3 during this run. Run again.")
