"""What the input kinds share."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, TypeVar

from pydantic import BaseModel

from raypath.encoders import hub
from raypath.encoders.spec import Encoder
from raypath.errors import EncoderError, StorageError, reason_for
from raypath.inputs.executor import Executor, before_file
from raypath.inputs.summary import InputSummary, Workload
from raypath.slides.names import slide_name
from raypath.slides.options import Tiling
from raypath.storage import files
from raypath.storage.bags import Manifest, StoredBag
from raypath.study.cohort import Cohort
from raypath.tables.table import Table
from raypath.training.patients import Patient
from raypath.wording import setting

_SHORT_REVISION = 12


@dataclass(frozen=True)
class Source:
    """A file that the cohort lists, with what the cohort says about it."""

    patient: str
    uri: str
    mpp: float | None = None
    mask: str | None = None
    fluorescence: str = ""
    fluorescence_mpp: float | None = None

    @property
    def uris(self) -> tuple[str, ...]:
        """The file, and the fluorescence one that it is paired with."""
        return (self.uri, self.fluorescence) if self.fluorescence else (self.uri,)

    def identity(self, of_files: Sequence[tuple[str, int, str]]) -> str:
        """Changes whenever one of its files' identities does, or what the cohort says about it."""
        return files.key_of(of_files, self.mpp, self.fluorescence_mpp)


@dataclass(frozen=True)
class BagRequest:
    """A bag to make.

    Attributes:
        source: Its file.
        identity: Changes whenever that file, or what the cohort says about it, does.
        folder: Where the bag goes.
        store: The study's bag store, under which earlier stages are cached.
    """

    source: Source
    identity: str
    folder: str
    store: str


@dataclass(frozen=True)
class Failure:
    """Why the bag for a folder could not be made."""

    folder: str
    reason: str


@dataclass(frozen=True)
class Audit:
    """What was found in checking that an input does not give the label away.

    Attributes:
        problems: Why the study is refused. They may quote patients' data.
        notes: What could not be checked yet.
        summary: For the report's methods.
        safeguard: For the report's list of safeguards.
    """

    problems: Sequence[str] = ()
    notes: Sequence[str] = ()
    summary: str = ""
    safeguard: str = ""


@dataclass(frozen=True)
class TileExtraction:
    """How raypath itself made a bag of tiles. `encoder_name` is as the study gave it."""

    tiling: Tiling
    encoder_name: str
    encoder: Encoder


LookedUp = StoredBag | BagRequest | Failure
Maker = Callable[[Executor], Iterator[StoredBag | Failure]]


class Recipe(BaseModel, frozen=True):
    """All that decides how one input becomes bags, and what is said about them. Saved models carry it.

    Attributes:
        quality_table: The output's table that has a `quality_row` for each of its files, if there is one.
    """

    quality_table: ClassVar[str] = ""

    settings: Any

    @abstractmethod
    def cache_key(self) -> Any:
        """The settings and algorithm versions that shape a bag, as plain values."""

    def layout(self, manifest: Manifest) -> str:
        """In words, what all the input's bags must have in common."""
        return f"{manifest.width} features"

    def local_weights(self) -> dict[str, list[Path]]:
        """The files of each network that it needs and that is not on a hub, by that network's path."""
        return {}

    def describe(self, manifests: Sequence[Manifest]) -> str:
        """For the report's methods, what follows "The input … was". It names no folder and quotes no patient's data."""
        return f"files of the kind “{self.settings.kind}”."

    def remarks(self, manifests: Sequence[Manifest]) -> list[str]:
        """Lines for the terminal about its prepared files."""
        return []

    def quality_row(self, manifest: Manifest, store: str) -> dict[str, Any] | None:
        """A file's columns in `quality_table`, unless it has no row."""
        return None

    def audit(self, name: str, patients: Sequence[Patient], classes: Sequence[str]) -> Audit:
        """Checks the bags of the patients who have this input for what would give the label away."""
        return Audit()


class FileRecipe(Recipe, frozen=True):
    """The recipe of an input whose files the cohort lists."""

    @classmethod
    def for_study(cls, settings: Any, classes: tuple[str, ...], label: str) -> Self:
        """The recipe that pins what the settings leave open, such as an encoder's revision."""
        return cls(settings=settings)

    def sources(self, table: Table, patients: Sequence[str]) -> list[Source | None]:
        """What each row of a table lists for this input. `patients` has each row's id."""
        paths = table.paths(self.settings.column)
        return [Source(patient, path) if path else None for patient, path in zip(patients, paths, strict=True)]

    def completed(self, sources: Sequence[Source]) -> Self:
        """This recipe with what all the sources must share, where the settings leave that to the files."""
        return self

    def as_trained(self, trained: Self) -> Self:
        """This recipe with a saved model's choices, wherever the study leaves a choice to raypath."""
        return self

    def _with_defaults_of(self, trained: Self, *names: str) -> Self:
        """This recipe with a saved model's values for those of the named settings that are at their default."""
        fields = type(self.settings).model_fields
        at_default = [name for name in names if getattr(self.settings, name) == fields[name].default]
        settings = self.settings.model_copy(update={name: getattr(trained.settings, name) for name in at_default})
        return self.model_copy(update={"settings": settings})

    def files_of(self, source: Source) -> list[str]:
        """Every file whose change must remake the source's bag."""
        return [source.uri]

    def identities(self, source: Source) -> list[tuple[str, int, str]]:
        return list(map(files.identity, self.files_of(source)))

    def accepts(self, manifest: Manifest) -> bool:
        """Whether a stored bag meets the limits that are not part of its key."""
        return True

    @abstractmethod
    def inspect(self, source: Source) -> Workload:
        """Reads headers only, and raises SourceError if the source could not be used."""

    @abstractmethod
    def make(self, name: str, requests: Sequence[BagRequest], executor: Executor) -> Iterator[StoredBag | Failure]:
        """Publishes each requested bag as soon as it is whole, or says why it could not."""

    @classmethod
    def joint_makers(cls, lacking: Mapping[str, tuple[Any, Sequence[BagRequest]]]) -> dict[str, Maker]:
        """For each input that is better made together with others of this kind, what makes the bags of them all.

        Args:
            lacking: The recipe and the requests of each input of this kind, by name.
        """
        return {}

    def unpaid_pages(self, request: BagRequest) -> dict[str, int]:
        """How many pages a paid service would charge for, by the digest of the document that has them."""
        return {}

    def complete_summary(self, summary: InputSummary, unpaid_pages: int) -> InputSummary:
        """The summary for `check`, with anything that only this kind has to say."""
        return summary

    def audit_early(self, name: str, found: Sequence[tuple[Source, LookedUp]], cohort: Cohort) -> Audit:
        """As much of `audit` as `check` can do, before any bag is made."""
        return Audit()

    def export_name(self, uri: str) -> str:
        """What a file's exports are named after."""
        return slide_name(uri)

    def slide_header(self, details: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of a bag's details that describe the slide on which its instances are placed."""
        return details

    def point_side_px(self, details: Mapping[str, Any]) -> float | None:
        """How large an instance is drawn on its slide, if it has a position and no box."""
        return None

    def tile_extraction(self) -> TileExtraction | None:
        """How its tiles are cut and encoded, unless that was done elsewhere or it has none."""
        return None


class EncodingRecipe(FileRecipe, frozen=True):
    """The recipe of an input that a frozen network encodes."""

    encoder: Encoder

    @property
    def encoder_in_words(self) -> str:
        """The encoder and its revision, without any folder."""
        return f"{setting(self.encoder.source)} (revision {self.encoder.revision[:_SHORT_REVISION]})"

    def local_weights(self) -> dict[str, list[Path]]:
        return local_weights_of(self.encoder)


def local_weights_of(encoder: Encoder) -> dict[str, list[Path]]:
    """An encoder's files by its path, unless it is on a hub."""
    source = Path(encoder.source)
    return {encoder.source: hub.model_files(source)} if source.is_absolute() else {}


def removed_in(manifests: Iterable[Manifest]) -> Counter[str]:
    """How much was left out of some slides or reports, by reason."""
    removed: Counter[str] = Counter()
    for manifest in manifests:
        removed.update(manifest.details["removed"])
    return removed


class _HasFolder(Protocol):
    @property
    def folder(self) -> str: ...


class _Numbered(_HasFolder, Protocol):
    @property
    def number(self) -> int: ...


_Part = TypeVar("_Part", bound=_Numbered)
_Owner = TypeVar("_Owner")
_Job = TypeVar("_Job", bound=_HasFolder)
_Result = TypeVar("_Result")


def fails_alone(step: Callable[[_Owner, _Job], _Result]) -> Callable[[_Owner, _Job | Failure], _Result | Failure]:
    """Turns any error in a method's work on one file into a Failure, and passes an earlier step's Failure on."""

    @wraps(step)
    def guarded(owner: _Owner, job: _Job | Failure) -> _Result | Failure:
        if isinstance(job, Failure):
            return job
        try:
            if announce := before_file.get(None):
                announce(job.folder)
            return step(owner, job)
        except (StorageError, EncoderError):
            raise
        except Exception as error:  # noqa: BLE001  One file must not end the others' work.
            return Failure(job.folder, reason_for(error))

    return guarded


def whole_groups(parts: Iterable[_Part | Failure], expected: Mapping[str, int]) -> Iterator[list[_Part] | Failure]:
    """Yields each folder's parts in order as soon as all have come, or else its first failure. One may come twice."""
    waiting: dict[str, dict[int, _Part]] = {folder: {} for folder in expected}
    for part in parts:
        if part.folder not in waiting:
            continue
        if isinstance(part, Failure):
            del waiting[part.folder]
            yield part
            continue
        waiting[part.folder][part.number] = part
        if len(waiting[part.folder]) == expected[part.folder]:
            yield [own for _, own in sorted(waiting.pop(part.folder).items())]
