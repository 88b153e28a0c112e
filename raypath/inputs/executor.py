"""The interface through which input kinds run their jobs, in this process or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Protocol, TypeVar

Job = TypeVar("Job")
Material = TypeVar("Material")
Result = TypeVar("Result")

# Set by an executor whose workers can die. It is called with a bag's folder before each step on that bag, and may
# raise to fail the bag.
before_file: ContextVar[Callable[[str], None]] = ContextVar("before_file")


class Executor(Protocol):
    """Runs jobs and yields their results in any order. A job may run twice, which must be harmless."""

    def map(self, title: str, jobs: Sequence[Job], work: Callable[[Job], Result]) -> Iterator[Result]:
        """Runs each job on a CPU."""

    def encode(
        self,
        title: str,
        jobs: Sequence[Job],
        read: Callable[[Job], Material],
        start_encoder: Callable[[str], Callable[[Material], Result]],
        gpu_threads: int = 1,
    ) -> Iterator[Result]:
        """Reads each job on a CPU and passes the result to a long-lived encoder, started with its device's name.

        On a GPU, up to `gpu_threads` may call one encoder at once.
        """

    def has_gpus(self) -> bool:
        """Returns whether encoders get a GPU. Call it only just before `encode`: a cluster may launch one to answer."""


class InProcess:
    """An executor that runs the jobs one after another in this process."""

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    def has_gpus(self) -> bool:
        return self._device != "cpu"

    def map(self, title: str, jobs: Sequence[Job], work: Callable[[Job], Result]) -> Iterator[Result]:
        return map(work, jobs)

    def encode(
        self,
        title: str,
        jobs: Sequence[Job],
        read: Callable[[Job], Material],
        start_encoder: Callable[[str], Callable[[Material], Result]],
        gpu_threads: int = 1,
    ) -> Iterator[Result]:
        if jobs:
            yield from map(start_encoder(self._device), map(read, jobs))
