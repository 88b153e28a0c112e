"""The folder that an export goes to. Only files that an earlier export left, and nobody changed, are written over."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from raypath.errors import InputError, RunError
from raypath.storage import files

_RECORD = "raypath-export.json"
_NAMED_AT_MOST = 3


class ExportFolder:
    """Keeps a record of the size and the time or ETag of each file that it wrote."""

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
        """Raises an InputError if one of `paths` is somebody's file or one of the study's `sources`."""
        try:
            taken = [path for path in paths if f"{self.uri}/{path}" in sources or self._is_foreign(path)]
            if taken:
                more = f" and {len(taken) - _NAMED_AT_MOST} more" if len(taken) > _NAMED_AT_MOST else ""
                raise InputError(
                    f"{self.uri} holds {', '.join(taken[:_NAMED_AT_MOST])}{more}, which raypath did not write, or "
                    "which was changed since, or which the study reads. Nothing was written. Name another folder."
                )
            self._save()
        except OSError as error:
            raise InputError(f"{self.uri} cannot be exported to ({error}). Name another folder.") from None
        try:
            try:
                yield
            finally:
                self._save()
        except OSError as error:
            raise RunError(f"The export to {self.uri} stopped ({error}). Mend that, and run it again.") from error

    @contextmanager
    def writing(self, path: str) -> Iterator[str]:
        """The URI to write a claimed file to."""
        uri = f"{self.uri}/{path}"
        try:
            yield uri
        finally:  # Half a file is raypath's too.
            if files.exists(uri):
                self._record[path] = list(files.identity(uri)[1:])
        self.written.append(uri)

    def write(self, path: str, content: bytes) -> None:
        with self.writing(path) as uri:
            files.write_bytes(uri, content)

    def _is_foreign(self, path: str) -> bool:
        uri = f"{self.uri}/{path}"
        return files.exists(uri) and list(files.identity(uri)[1:]) != self._record.get(path)

    def _save(self) -> None:
        files.write_json(f"{self.uri}/{_RECORD}", self._record)
