"""Reads a report file's bytes."""

from raypath.errors import SourceError
from raypath.reports.reading.files import MAX_FILE_BYTES
from raypath.storage import files


def read_file(uri: str) -> bytes:
    """Returns a file's bytes. Raises SourceError if it is too large to be one report."""
    if files.identity(uri)[1] > MAX_FILE_BYTES:
        raise SourceError(f"it has over {MAX_FILE_BYTES:,} bytes. Keep one report in each file.")
    return files.read_bytes(uri)
