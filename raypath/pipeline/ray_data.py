"""Spreads an input's jobs, and the reading of cells for training, over the cluster with Ray Data."""

import logging
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from raypath.errors import RunError
from raypath.inputs.spread import Job, Material, Result
from raypath.pipeline.cluster import connect
from raypath.study.settings import Compute
from raypath.terminal import progress_bar

if TYPE_CHECKING:
    from ray.data import Dataset

# Enough to keep workers evenly busy, without paying for a task per tiny file.
_TASKS_PER_CPU = 16
_MAX_JOBS_PER_TASK = 16
# Ray's half hour is less than OCR of a task's longest reports can take.
_STALLED_AFTER_S = 4 * 3600
_GPUS_PER_ENCODER = 1
# Ray's default is no limit, with which a file that crashes its decoder would be tried for ever.
_RETRIES = 3
_READERS_PER_WORKER, _BATCHES_AHEAD = 2, 8

# Jobs and results are raypath's own objects. They cross between its own workers pickled, and are never stored.
Row = dict[str, Any]


class RayData:
    """A `Spread` that starts Ray only when it is given something to do."""

    def __init__(self, compute: Compute) -> None:
        self._compute = compute

    def map(self, title: str, jobs: Sequence[Job], work: Callable[[Job], Result]) -> Iterator[Result]:
        if not jobs:
            return
        with progress_bar(title, len(jobs)) as show:
            cpus = connect(self._compute).cpus
            tasks = max(cpus * _TASKS_PER_CPU, len(jobs) // _MAX_JOBS_PER_TASK)
            yield from _results(self._as_tasks(_dataset(jobs, tasks), work), title, show)

    def encode(
        self,
        title: str,
        jobs: Sequence[Job],
        read: Callable[[Job], Material],
        start_encoder: Callable[[str], Callable[[Material], Result]],
    ) -> Iterator[Result]:
        if not jobs:
            return
        with progress_bar(title, len(jobs)) as show:
            capacity = connect(self._compute)
            from ray.data import ActorPoolStrategy

            dataset = _dataset(jobs, len(jobs))
            if capacity.gpus:
                # CPU tasks decode and GPU actors only encode. The actors hold no CPU, so they cannot starve the tasks.
                dataset, actors = self._as_tasks(dataset, read), capacity.gpus
                options = {
                    "fn_constructor_args": (start_encoder, "cuda", None),
                    "num_gpus": _GPUS_PER_ENCODER,
                    "num_cpus": 0,
                }
            else:
                # On CPUs each actor reads for itself, so pixels never pass through the object store.
                actors = capacity.cpus
                options = {"fn_constructor_args": (start_encoder, "cpu", read), "num_cpus": 1}
            pool = ActorPoolStrategy(size=min(actors, len(jobs)), max_tasks_in_flight_per_actor=2)
            yield from _results(dataset.map(_Encoder, compute=pool, max_task_retries=_RETRIES, **options), title, show)

    def _as_tasks(self, dataset: "Dataset", work: Callable) -> "Dataset":
        from ray.data import TaskPoolStrategy

        return dataset.map(
            partial(_apply, work), compute=TaskPoolStrategy(size=self._compute.cpus), num_cpus=1, max_retries=_RETRIES
        )


def stream_batches(read: Callable[[np.ndarray], np.ndarray], batches: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Feeds a Ray Train worker its batches of cells in order, read by actors a few batches ahead.

    They mostly wait for storage and hold no CPU, so workers that hold every CPU cannot starve them. Tasks would not
    do: on such a node, Ray ends a process that idles for a second, and starts another for the next batch.
    """
    from ray.data import ActorPoolStrategy, ExecutionResources

    yield (first := read(batches[0]))
    if len(batches) > 1:
        dataset = _dataset(batches[1:], len(batches))
        options = dataset.context.execution_options
        options.preserve_order = True
        options.resource_limits = ExecutionResources.for_limits(object_store_memory=_BATCHES_AHEAD * first.nbytes)
        pool = ActorPoolStrategy(size=_READERS_PER_WORKER, max_tasks_in_flight_per_actor=2)
        reading = dataset.map(_Reader, fn_constructor_args=(read,), compute=pool, num_cpus=0, max_task_retries=_RETRIES)
        yield from _results(reading, "reading cells", lambda done: None)


class _Reader:
    """An actor that is sent the cells' addresses once."""

    def __init__(self, read: Callable) -> None:
        self._read = read

    def __call__(self, row: Row) -> Row:
        return _apply(self._read, row)


class _Encoder:
    """An actor that keeps its network loaded."""

    def __init__(self, start: Callable[[str], Callable], device: str, read: Callable | None) -> None:
        self._start, self._device, self._read = start, device, read

    @cached_property
    def _encode(self) -> Callable:
        """Loaded with the first job: an error then reaches the driver, where one in a constructor is retried."""
        return self._start(self._device)

    def __call__(self, row: Row) -> Row:
        return _apply(lambda job: self._encode(self._read(job) if self._read else job), row)


def _apply(work: Callable, row: Row) -> Row:
    return {"item": pickle.dumps(work(pickle.loads(row["item"])), pickle.HIGHEST_PROTOCOL)}


def _dataset(jobs: Sequence, most_blocks: int) -> "Dataset":
    import ray.data

    context = ray.data.DataContext.get_current()
    context.raise_original_map_exception, context.execution_no_progress_timeout_s = True, _STALLED_AFTER_S
    context.enable_progress_bars = context.print_on_execution_start = False
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # no named parameter limits retries yet
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    rows = [{"item": pickle.dumps(job)} for job in jobs]
    return ray.data.from_items(rows, override_num_blocks=min(len(jobs), most_blocks))


def _results(dataset: "Dataset", title: str, show: Callable[[float], None]) -> Iterator[Any]:
    from ray.data.exceptions import ExecutionTimeoutError
    from ray.exceptions import RayError

    try:
        batches = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        for done, item in enumerate((item for batch in batches for item in batch["item"].to_pylist()), 1):
            show(done)
            yield pickle.loads(item)
    except (RayError, ExecutionTimeoutError) as error:
        cause = getattr(error, "cause", error)
        raise RunError(f"Stopped at '{title}': {cause}\nWhat was finished is kept; run again to go on.") from error
