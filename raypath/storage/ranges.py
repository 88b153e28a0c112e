"""Parts of an S3 object, all from one version of it, in few requests."""

import io
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any

from raypath.errors import RunError, S3Error
from raypath.storage import files

Identity = tuple[str, int, str]  # as `files.identity` gives it
Span = tuple[int, int]  # the first byte, and the one after the last

_REQUESTS_AT_ONCE = 8  # botocore keeps ten connections
MAX_REQUEST_BYTES = 8 << 20
_MAX_GAP_BYTES = 16 << 10  # Wider gaps are mostly glass, which is cheaper to leave out than a request is to make.
_BATCH_BYTES = 32 << 20
_PAGE_BYTES = 16 << 10
_MAX_REMEMBERED_PAGES = (128 << 20) // _PAGE_BYTES

_remembered: OrderedDict[Identity, dict[int, bytes]] = OrderedDict()
_remembering = threading.Lock()


class S3Object:
    """The version of an object that was there on opening. Any failure to read it is a RunError."""

    def __init__(self, uri: str) -> None:
        with files.storage_errors(uri):
            # s3fs sends this file's ETag as If-Match with every request.
            self._file = files.filesystem(uri).open(uri, cache_type="none")
        if self._file.details["type"] != "file":
            raise IsADirectoryError("it is a folder")
        self.uri = uri
        self.size_bytes: int = self._file.size
        self.identity: Identity = (uri, self.size_bytes, self._file.details.get("ETag", ""))

    def fetch(self, span: Span) -> bytes:
        """The bytes of a span inside the object."""
        from s3fs.utils import FileExpired  # Studies on a disk need not load s3fs.

        try:
            with files.storage_errors(self.uri):
                content: bytes = self._file._fetch_range(*span)  # Unlike `read`, it is safe in several threads.
        except RunError:
            raise
        except (FileExpired, FileNotFoundError) as error:
            raise replaced(self.uri) from error
        except Exception as error:  # Callers would take a ValueError or RuntimeError for damaged data.
            raise S3Error(f"S3 kept breaking off {self.uri} ({type(error).__name__}). Run again.") from error
        if len(content) != span[1] - span[0]:
            raise S3Error(
                f"S3 sent {len(content):,} bytes of {self.uri} when asked for {span[1] - span[0]:,}. "
                "Run again, and check that the server supports range requests."
            )
        return content

    def requests(self) -> ThreadPoolExecutor:
        """Threads in which to `fetch`."""
        return ThreadPoolExecutor(_REQUESTS_AT_ONCE)


def replaced(uri: str) -> S3Error:
    """The error for an object that is no longer the one that work began on."""
    return S3Error(f"{uri} was replaced or removed while it was being read. Run again once it has stopped changing.")


class RangeFile(io.RawIOBase):
    """An object as a file for one thread.

    Reads that were announced with `expect` are fetched together. Any other read is taken to be of a header: it is
    fetched in whole pages, which the process remembers for the next opening of the same version.
    """

    def __init__(self, source: S3Object) -> None:
        self.name, self._source, self._position = source.uri, source, 0
        self._pages = _pages_of(source.identity)
        self._batch_of: dict[Span, list[Span]] = {}
        self._fetched: dict[Span, memoryview] = {}
        self._failure: RunError | None = None

    def expect(self, spans: Iterable[Span]) -> None:
        """Announces the next reads, in their order. However many they are, only one batch is in memory."""
        inside = (span for span in spans if span[0] < span[1] <= self._source.size_bytes)
        self._batch_of = {span: batch for batch in _batches(inside) for span in batch}

    def header_pages(self) -> list[tuple[int, bytes]]:
        """The offset and content of every page read so far."""
        return [(number * _PAGE_BYTES, page) for number, page in self._pages.copy().items()]

    def raise_any_failure(self) -> None:
        """For after a parser that takes a failed read for the end of the file, and carries on."""
        if self._failure:
            raise self._failure

    def read(self, size: int | None = -1, /) -> bytes:
        self.raise_any_failure()
        start, end = self._position, self._source.size_bytes
        stop = end if size is None or size < 0 else min(start + size, end)
        if start >= stop:
            return b""
        try:
            content = self._expected((start, stop)) if (start, stop) in self._batch_of else self._paged(start, stop)
        except RunError as error:
            self._failure = error
            raise
        self._position = stop
        return content

    def readinto(self, buffer: Any, /) -> int:
        target = memoryview(buffer).cast("B")
        content = self.read(len(target))
        target[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if (position := int(offset) + (0, self._position, self._source.size_bytes)[whence]) < 0:
            raise ValueError("a position is negative")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _expected(self, span: Span) -> bytes:
        if span not in self._fetched:
            self._fetched, groups = {}, merged(self._batch_of[span])
            with self._source.requests() as requests:
                replies = requests.map(self._source.fetch, [whole for whole, _ in groups])
                for ((first, _), parts), reply in zip(groups, replies, strict=True):
                    self._fetched |= {part: memoryview(reply)[part[0] - first : part[1] - first] for part in parts}
        return bytes(self._fetched[span])

    def _paged(self, start: int, stop: int) -> bytes:
        numbers = range(start // _PAGE_BYTES, -(-stop // _PAGE_BYTES))
        for is_known, group in groupby(numbers, self._pages.__contains__):
            if not is_known:
                run = list(group)
                end = min((run[-1] + 1) * _PAGE_BYTES, self._source.size_bytes)
                reply = self._source.fetch((run[0] * _PAGE_BYTES, end))
                self._pages |= {number: reply[n * _PAGE_BYTES : (n + 1) * _PAGE_BYTES] for n, number in enumerate(run)}
        skipped = numbers[0] * _PAGE_BYTES
        return b"".join(self._pages[number] for number in numbers)[start - skipped : stop - skipped]


def merged(spans: Sequence[Span]) -> list[tuple[Span, list[Span]]]:
    """The requests that cover the spans, each with those that it holds."""
    groups: list[tuple[Span, list[Span]]] = []
    for start, stop in sorted(set(spans)):
        (first, last), parts = groups[-1] if groups else ((0, 0), [])
        if parts and start - last <= _MAX_GAP_BYTES and stop - first <= MAX_REQUEST_BYTES:
            parts.append((start, stop))
            groups[-1] = (first, max(last, stop)), parts
        else:
            groups.append(((start, stop), [(start, stop)]))
    return groups


def _batches(spans: Iterable[Span]) -> Iterator[list[Span]]:
    batch: list[Span] = []
    size_bytes = 0
    for start, stop in spans:
        if size_bytes + stop - start > _BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
        batch.append((start, stop))
        size_bytes += stop - start
    yield batch


def _pages_of(identity: Identity) -> dict[int, bytes]:
    with _remembering:
        pages = _remembered.pop(identity, {})
        while sum(map(len, _remembered.values())) > _MAX_REMEMBERED_PAGES:
            _remembered.popitem(last=False)
        _remembered[identity] = pages
        return pages
