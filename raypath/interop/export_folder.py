"""The folder that an export goes to. Only files that an earlier export left, and nobody changed, are written over."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from raypath.errors import InputError, RunError
from raypath.storage import files

_RECORD = "raypath-export.json"
_NAMED_AT_MOST = 3


class ExportFolder:
    """An export's folder, with a record of the size and the time or ETag of each file that raypath wrote there."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.written: list[str] = []
        try:
            record = files.read_json(f"{uri}/{_RECORD}")
        except OSError as error:
            raise InputError(f"{uri} cannot be exported to ({error}). Name another folder.") from None
        self._record = record if isinstance(record, dict) else {}

    @contextmanager
    def claimed(self, paths: Collection[str], sources: Collection[str]) -> Iterator[None]:
        """Checks that `paths` may be written, and saves the record when the block ends.

        Raises an InputError if one of them is somebody else's file or one of the study's `sources`.
        """
        try:
            taken = [path for path in paths if f"{self.uri}/{path}" in sources or self._is_foreign(path)]
            if taken:
                more = f" and {len(taken) - _NAMED_AT_MOST} more" if len(taken) > _NAMED_AT_MOST else ""
                raise InputError(
                    f"{self.uri} holds {', '.join(taken[:_NAMED_AT_MOST])}{more}, which raypath did not write, or "
                    "which was changed since, or which the study reads. Nothing was written. Name another folder."
                )
            self._save_record()
        except OSError as error:
            raise InputError(f"{self.uri} cannot be exported to ({error}). Name another folder.") from None
        try:
            try:
                yield
            finally:
                self._save_record()
        except OSError as error:
            raise RunError(f"The export to {self.uri} stopped ({error}). Mend that, and run it again.") from error

    @contextmanager
    def writing(self, path: str) -> Iterator[str]:
        """Yields the URI to write a claimed file to, and records the file afterwards."""
        uri = f"{self.uri}/{path}"
        try:
            yield uri
        finally:  # A half-written file is recorded too, so that a rerun may replace it.
            if files.exists(uri):
                self._record[path] = list(files.identity(uri)[1:])
        self.written.append(uri)

    def write(self, path: str, content: bytes) -> None:
        with self.writing(path) as uri:
            files.write_bytes(uri, content)

    def _is_foreign(self, path: str) -> bool:
        """Whether a file exists that raypath did not write, or that was changed since."""
        uri = f"{self.uri}/{path}"
        return files.exists(uri) and list(files.identity(uri)[1:]) != self._record.get(path)

    def _save_record(self) -> None:
        files.write_json(f"{self.uri}/{_RECORD}", self._record)
