"""What the input kinds share."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, Protocol, Self, TypeVar

from pydantic import BaseModel

from raypath.errors import EncoderError, StorageError, reason_for
from raypath.inputs.executor import Executor, before_file
from raypath.storage import files
from raypath.storage.bags import Manifest, StoredBag
from raypath.tables.table import Table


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
class Workload:
    """A rough upper estimate, from headers alone."""

    tiles: int = 0
    pages: int = 0
    cells: int = 0
    core_seconds: float = 0
    disk_bytes: float = 0


class FileRecipe(BaseModel, frozen=True):
    """All that decides how one input's files become bags. Saved models carry it."""

    settings: Any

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

    def layout(self, manifest: Manifest) -> str:
        """In words, what all the input's bags must have in common."""
        return f"{manifest.width} features"

    @abstractmethod
    def cache_key(self) -> Any:
        """The settings and algorithm versions that shape a bag, as plain values."""

    @abstractmethod
    def inspect(self, source: Source) -> Workload:
        """Reads headers only, and raises SourceError if the source could not be used."""

    @abstractmethod
    def make(self, name: str, requests: Sequence[BagRequest], executor: Executor) -> Iterator[StoredBag | Failure]:
        """Publishes each order's bag as soon as it is whole, or says why it could not."""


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
