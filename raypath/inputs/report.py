"""`kind: report`. Three stages are cached apart, so that a new label, mask term or encoder never repeats OCR."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from raypath.encoders.catalogue import ENCODING_VERSION
from raypath.encoders.spec import Encoder
from raypath.errors import SourceError
from raypath.inputs.base import Failure, FileRecipe, Order, Source, Workload, fails_alone, reason_for
from raypath.inputs.spread import Spread
from raypath.reports.cleaning import CLEANING_VERSION, clean
from raypath.reports.document import Document
from raypath.reports.masking import MASKING_VERSION, mask
from raypath.reports.reading import MAX_FILE_BYTES, OCR_VERSION, count_pages, read_report
from raypath.storage import bags, files
from raypath.storage.bags import Bag, Manifest, StoredBag
from raypath.study.input_settings import ReportInput

_REPORTS_PER_JOB = 16
_CORE_SECONDS_PER_PAGE = 5
_BYTES_PER_PAGE = 60_000
# Different patients can have the same stock sentence as their whole report.
_DISTINCTIVE_BYTES = 200


@dataclass(frozen=True)
class _Text:
    """A report whose masked text lies in its bag's folder. Text goes from worker to worker, never to the driver."""

    folder: str
    source: str
    details: dict[str, Any]


class ReportRecipe(FileRecipe, frozen=True):
    """Reports to bags of passage embeddings. `terms` is the whole mask list."""

    settings: ReportInput
    encoder: Encoder
    terms: tuple[str, ...]

    def shaping(self) -> list:
        passage_tokens = self.encoder.passage_limit(self.settings.passage_tokens)
        return [self._text_key(), ENCODING_VERSION, self.encoder.revision, passage_tokens]

    def inspect(self, source: Source) -> Workload:
        pages = count_pages(source.uri, read_file(source.uri))
        core_seconds = 0.3 if source.uri.lower().endswith(".txt") else pages * _CORE_SECONDS_PER_PAGE
        return Workload(pages=pages, core_seconds=core_seconds, disk_bytes=pages * _BYTES_PER_PAGE)

    def make(self, name: str, orders: Sequence[Order], spread: Spread) -> Iterator[StoredBag | Failure]:
        texts = []
        for outcome in spread.map(f"{name}: reading", orders, self._write_text):
            if isinstance(outcome, _Text):
                texts.append(outcome)
            else:
                yield outcome
        texts.sort(key=lambda text: text.source)  # the same batches in every run
        jobs = [texts[first : first + _REPORTS_PER_JOB] for first in range(0, len(texts), _REPORTS_PER_JOB)]
        for outcomes in spread.encode(f"{name}: embedding passages", jobs, list, self._start_encoder):
            yield from outcomes

    def _text_key(self) -> str:
        return files.key_of(OCR_VERSION, CLEANING_VERSION, self.settings.mask and [MASKING_VERSION, self.terms])

    @fails_alone
    def _write_text(self, order: Order) -> _Text | StoredBag:
        uri = f"{order.store}/cache/text/{files.key_of(order.identity, self._text_key())}.json"
        found = files.read_json(uri)
        if found is None:
            found = self._masked(_read_once(order))
            files.write_json(uri, found)
        if found["excluded"]:
            manifest = Manifest(
                source=order.source.uri, status="excluded", reason=found["excluded"], details=found["details"]
            )
            return bags.publish(order.folder, manifest)
        files.write_bytes(bags.text_uri(order.folder), found["text"].encode())
        return _Text(order.folder, order.source.uri, found["details"])

    def _masked(self, document: Document) -> dict[str, Any]:
        cleaned = clean(document)
        text, removed = cleaned.text, cleaned.removed
        if self.settings.mask:
            masked = mask(text, self.terms)
            text, removed = masked.text, removed | {"masked": masked.deleted}
        excluded = cleaned.excluded or (
            None if any(map(str.isalnum, text)) else "no_text: nothing is left after masking"
        )
        return {"text": text, "excluded": excluded, "details": {"pages": len(document.pages), "removed": removed}}

    def _start_encoder(self, device: str) -> "partial[list[StoredBag | Failure]]":
        from raypath.encoders.texts import PassageEncoder

        return partial(_embed, PassageEncoder(self.encoder, device, self.settings.passage_tokens))


def read_file(uri: str) -> bytes:
    """A report file's content."""
    if files.identity(uri)[1] > MAX_FILE_BYTES:
        raise SourceError(f"it has over {MAX_FILE_BYTES:,} bytes. Keep one report in each file.")
    return files.read_bytes(uri)


def _read_once(order: Order) -> Document:
    uri = f"{order.store}/cache/ocr/{files.key_of(order.identity, OCR_VERSION)}.json"
    if (cached := files.read_json(uri)) is not None:
        return Document.from_json(cached)
    document = read_report(order.source.uri, read_file(order.source.uri))
    files.write_json(uri, document.to_json())
    return document


def _embed(encoder: Callable[[list[str]], list[Bag]], texts: list[_Text]) -> list[StoredBag | Failure]:
    try:
        contents = [files.read_bytes(bags.text_uri(text.folder)) for text in texts]
        digests = [bags.digest_of(content) if len(content) >= _DISTINCTIVE_BYTES else "" for content in contents]
        return [
            bags.publish_whole(text.folder, text.source, bag, text.details, digest)
            for text, bag, digest in zip(texts, encoder([own.decode() for own in contents]), digests, strict=True)
        ]
    except Exception as error:  # noqa: BLE001  One report must not take the rest of its batch with it.
        if len(texts) == 1:
            return [Failure(texts[0].folder, reason_for(error))]
        return [outcome for text in texts for outcome in _embed(encoder, [text])]
