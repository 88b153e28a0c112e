"""Reports through Amazon Textract, each page paid for once.

All that is known of a report lies in a folder named after its bytes, and after no setting or version: `job.json` while
there is a job to finish, then `replies.json`, and `page-<n>.json` for each page that the job lost.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from raypath.errors import S3Error, SourceError
from raypath.inputs.base import BagRequest, Failure, fails_alone
from raypath.inputs.executor import Executor
from raypath.inputs.report import textract_service as service
from raypath.inputs.report.files import read_file
from raypath.reports.document import Document, Page
from raypath.reports.options import DEFAULT, TextOptions
from raypath.reports.reading.files import count_pages, page_as_png
from raypath.reports.reading.textract import read_replies
from raypath.storage import bags, files

# Jobs that are started before any is collected: enough to keep Textract busy, and little to lose if none can be.
_JOBS_PER_WAVE = 100
_MAX_BYTES = dict.fromkeys((".png", ".jpg", ".jpeg"), 10 * 2**20) | dict.fromkeys(
    (".pdf", ".tif", ".tiff"), 500 * 2**20
)


@dataclass(frozen=True)
class TextractDocument:
    """A report's content, at one of the places where it lies, with the folder that keeps what Textract said of it."""

    uri: str
    digest: str
    pages: int
    folder: str

    @classmethod
    def of(cls, order: BagRequest) -> Self:
        """Raises a SourceError for a file that is damaged, or too large for Textract."""
        uri, data = order.source.uri, read_file(order.source.uri)
        digest = bags.digest_of(data)
        return cls(uri, digest, pages_to_send(uri, data), f"{order.store}/textract/{digest}")

    @property
    def job_uri(self) -> str:
        return f"{self.folder}/job.json"

    @property
    def replies_uri(self) -> str:
        return f"{self.folder}/replies.json"

    def page_uri(self, index: int) -> str:
        return f"{self.folder}/page-{index + 1}.json"

    def content(self) -> bytes:
        if bags.digest_of(data := read_file(self.uri)) != self.digest:
            raise self._changed()
        return data

    def kept_pages(self, options: TextOptions = DEFAULT) -> list[Page | None] | None:
        """Each page, or None in place of one that is still to be read; or just None before a job was collected."""
        if (replies := files.read_json(self.replies_uri)) is None:
            return None
        try:
            pages = read_replies(replies, options)
        except SourceError as error:
            raise SourceError(f"{error} To pay for a new job, delete {self.folder}.") from None
        if len(pages) != self.pages:
            raise SourceError(
                f"it has {self.pages} pages and Textract found {len(pages)}. Save the file again as a plain PDF."
            )
        for index, page in enumerate(pages):
            if page is None and (reply := files.read_json(self.page_uri(index))):
                pages[index] = read_replies([reply], options)[0]
        return pages

    def unpaid_pages(self) -> int:
        if (pages := self.kept_pages()) is None:
            job = files.read_json(self.job_uri)
            return 0 if job and not job["has_failed"] else self.pages
        return pages.count(None)

    def document(self, options: TextOptions = DEFAULT) -> Document:
        if (pages := self.kept_pages(options)) is None or None in pages:
            raise self._changed()
        return Document(tuple(page for page in pages if page))

    def _changed(self) -> SourceError:
        return SourceError("it changed while it was being read. Run again.")


def pages_to_send(uri: str, data: bytes) -> int:
    """Counts a PDF's or page image's pages, and refuses a file that Textract would."""
    pages, suffix = count_pages(uri, data), PurePosixPath(uri).suffix.lower()
    if len(data) > _MAX_BYTES[suffix]:
        raise SourceError(f"Textract takes a {suffix} of up to {_MAX_BYTES[suffix] >> 20} MB. Save it at 300 dpi.")
    return pages


@dataclass(frozen=True)
class _Need:
    """The bag in a folder waits for a parcel."""

    folder: str
    parcel: TextractDocument


@dataclass(frozen=True)
class TextractClient:
    """Takes reports to Textract, local ones by way of `staging`. Any step may be killed or repeated."""

    staging: str | None

    def fetch(self, name: str, orders: Sequence[BagRequest], executor: Executor) -> Iterator[Failure]:
        """Sees to it that every order's pages are kept, and yields a failure for each order whose are not."""
        needs: dict[str, list[_Need]] = defaultdict(list)
        for found in executor.map(f"{name}: looking for Textract's replies", orders, self._need):
            if isinstance(found, _Need):
                needs[found.parcel.folder].append(found)
            elif found:
                yield found
        # Of a report's copies always the same one is sent, so that a rerun asks with the same token.
        parcels = [min((need.parcel for need in own), key=lambda parcel: parcel.uri) for own in needs.values()]
        parcels.sort(key=lambda parcel: parcel.uri)
        for first in range(0, len(parcels), _JOBS_PER_WAVE):
            wave = parcels[first : first + _JOBS_PER_WAVE]
            which = f"{first + 1:,}–{first + len(wave):,} of {len(parcels):,}"
            started = list(executor.map(f"{name}: sending {which} to Textract", wave, self._start))
            collect = _Collector(time.time() + service.PATIENCE_S).collect
            for outcome in executor.map(f"{name}: waiting for {which}", started, collect):
                if isinstance(outcome, Failure):
                    yield from (Failure(need.folder, outcome.reason) for need in needs[outcome.folder])

    @fails_alone
    def _need(self, order: BagRequest) -> _Need | None:
        parcel = TextractDocument.of(order)
        return _Need(order.folder, parcel) if files.exists(parcel.job_uri) or parcel.unpaid_pages() else None

    @fails_alone
    def _start(self, parcel: TextractDocument) -> TextractDocument:
        earlier = files.read_json(parcel.job_uri)
        if files.read_json(parcel.replies_uri) is not None or (earlier and service.is_of_use(earlier["id"])):
            return parcel
        _unstage(earlier)
        data = parcel.content()
        staged = None if files.is_remote(parcel.uri) else self._stage(parcel, data)
        location = staged or parcel.uri
        # Whoever asks again, not having heard the answer, gets the same job. After a job that was of no use, a new one.
        token = files.key_of(location, parcel.digest, service.FEATURES, earlier and earlier["id"])
        try:
            job_id = service.start_job(location, token)
        except Exception:
            _unstage({"staged": staged})
            raise
        files.write_json(parcel.job_uri, {"id": job_id, "staged": staged, "has_failed": False})
        return parcel

    def _stage(self, parcel: TextractDocument, data: bytes) -> str:
        uri = f"{self.staging}/raypath-{parcel.digest}{PurePosixPath(parcel.uri).suffix.lower()}"
        try:
            files.write_bytes(uri, data)
        except (FileNotFoundError, S3Error) as error:
            raise service.TextractError(
                f"{self.staging} cannot be written to. Name as `staging` a prefix in a bucket that exists, where your "
                "credentials may put, get and delete objects."
            ) from error
        return uri


@dataclass(frozen=True)
class _Collector:
    """Waits for all the jobs of a wave until one Unix time."""

    deadline_s: float

    @fails_alone
    def collect(self, parcel: TextractDocument) -> None:
        job = files.read_json(parcel.job_uri)
        if job and files.read_json(parcel.replies_uri) is None:
            replies = service.replies_of(job["id"], self.deadline_s)
            if replies[0]["JobStatus"] == "FAILED":
                _unstage(job)
                files.write_json(parcel.job_uri, job | {"has_failed": True})
                reason = replies[0].get("StatusMessage") or "no reason"
                raise SourceError(f"its Textract job failed ({reason}). Run again to start another.")
            files.write_bytes(parcel.replies_uri, json.dumps(replies).encode())
        _unstage(job)
        files.remove_file(parcel.job_uri)
        for index, page in enumerate(parcel.kept_pages() or ()):
            if page is None:
                _read_lost_page(parcel, index)


def _unstage(job: dict | None) -> None:
    if job and job["staged"]:
        files.remove_file(job["staged"])


def _read_lost_page(parcel: TextractDocument, index: int) -> None:
    """A new job would be charged for the pages that the first one did read."""
    try:
        reply = service.analyse_page(page_as_png(parcel.uri, parcel.content(), index))
    except SourceError as error:
        raise SourceError(f"its Textract job lost page {index + 1}, which then failed alone too: {error}") from None
    files.write_bytes(parcel.page_uri(index), json.dumps(reply).encode())
