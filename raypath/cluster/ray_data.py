"""Spreads an input's jobs, and the reading of cells for training, over the cluster with Ray Data."""

import logging
import math
import pickle
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from raypath.cluster.capacity import ONE_CPU, Capacity, as_options, capacity, grow, one_gpu, room_for
from raypath.cluster.connection import beside_driver, this_node
from raypath.cluster.crash_monitor import DEATHS, CrashMonitor
from raypath.cluster.worker_environment import WorkerEnvironment
from raypath.errors import RunError, SourceError, StorageError
from raypath.inputs.executor import Job, Material, Result, before_file
from raypath.study.settings import Compute
from raypath.terminal import progress_bar

if TYPE_CHECKING:
    from ray.data import Dataset

# Enough to keep workers evenly busy, without paying for a task per tiny file.
_TASKS_PER_CPU = 16
_MAX_JOBS_PER_TASK = 16
# The driver pays for each block before any work starts, so past this many they hold several jobs each.
_MAX_ENCODING_BLOCKS = 4096
_JOBS_WORTH_A_WORKER = 4
# Ray's half hour is less than OCR of a task's longest reports can take.
_STALLED_AFTER_S = 4 * 3600
# The witness ends a job that keeps dying. This is for deaths that it never hears of.
_RETRIES = 100
_READERS_PER_WORKER, _BATCHES_AHEAD, _READER_RETRIES = 2, 8, 3

_LOADING = threading.Lock()

# Jobs and results are raypath's own objects. They cross between its own workers pickled, and are never stored.
Row = dict[str, Any]


class RayData:
    """A `Executor` that starts Ray only when it is given something to do. `temporary` files are sent to every node."""

    def __init__(self, compute: Compute, temporary: Sequence[Path] = ()) -> None:
        self._compute, self._temporary = compute, temporary

    def has_gpus(self) -> bool:
        return capacity(self._compute, wants_gpus=True).gpus > 0

    def map(self, title: str, jobs: Sequence[Job], work: Callable[[Job], Result]) -> Iterator[Result]:
        if not jobs:
            return
        cpus = self._make_room(len(jobs), wants_gpus=False).cpus
        with progress_bar(title, len(jobs)) as show, beside_driver(CrashMonitor) as crash_monitor:
            tasks = max(cpus * _TASKS_PER_CPU, len(jobs) // _MAX_JOBS_PER_TASK)
            yield from _results(
                _as_tasks(_dataset(jobs, tasks), self._watched(work, crash_monitor), min(cpus, len(jobs))), title, show
            )

    def encode(
        self,
        title: str,
        jobs: Sequence[Job],
        read: Callable[[Job], Material],
        start_encoder: Callable[[str], Callable[[Material], Result]],
        gpu_threads: int = 1,
    ) -> Iterator[Result]:
        if not jobs:
            return
        room = self._make_room(len(jobs), wants_gpus=True)
        with progress_bar(title, len(jobs)) as show, beside_driver(CrashMonitor) as crash_monitor:
            from ray.data import ActorPoolStrategy

            dataset = _dataset(jobs, _MAX_ENCODING_BLOCKS)
            if room.gpus:
                # CPU tasks decode and GPU actors only encode. The actors hold no CPU, so they cannot starve the tasks.
                dataset = _as_tasks(dataset, self._watched(read, crash_monitor), min(room.cpus, len(jobs)))
                encoder, bundle, most = _Encoder(start_encoder, room.device, None), one_gpu(self._compute), room.gpus
            else:
                # On CPUs each actor reads for itself, so pixels never pass through the object store.
                encoder, bundle, most = _Encoder(start_encoder, "cpu", read), ONE_CPU, room.cpus
            # The pool starts on the nodes that there are, and takes any that come late.
            most = min(most, len(jobs))
            least = max(1, min(most, room_for(bundle)))
            at_once = gpu_threads if room.gpus else 1
            pool = ActorPoolStrategy(
                min_size=least,
                max_size=most,
                max_tasks_in_flight_per_actor=at_once + 1,
                max_concurrent_calls_per_actor=at_once,
                enable_true_multi_threading=True,  # so that one call at a time stays on the main thread's heap
            )
            encoding = dataset.map(
                _Actor,
                fn_constructor_args=(self._watched(encoder, crash_monitor),),
                compute=pool,
                max_task_retries=_RETRIES,
                **as_options(bundle),
            )
            yield from _results(encoding, title, show)

    def _make_room(self, jobs: int, *, wants_gpus: bool) -> Capacity:
        """Grows the cluster as far as these jobs can use. Ray Data would add one node at a time."""
        room, usable = capacity(self._compute, wants_gpus=wants_gpus), math.ceil(jobs / _JOBS_WORTH_A_WORKER)
        if room.gpus:
            grow(self._compute, one_gpu(self._compute), wanted=min(room.gpus, usable), least=1)
        grow(self._compute, ONE_CPU, wanted=min(room.cpus, usable), least=1)
        _keep_requests_within(room)
        return room

    def _watched(self, work: Callable, crash_monitor: Any) -> Callable[[Row], Row]:
        return partial(_apply_watched, work, self._environment, crash_monitor, uuid.uuid4().hex)

    @cached_property
    def _environment(self) -> WorkerEnvironment:
        return WorkerEnvironment(self._temporary)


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
        reading = dataset.map(
            _Actor,
            fn_constructor_args=(partial(_apply, read, WorkerEnvironment()),),
            compute=ActorPoolStrategy(size=_READERS_PER_WORKER, max_tasks_in_flight_per_actor=2),
            num_cpus=0,
            label_selector=this_node(),
            max_task_retries=_READER_RETRIES,
        )
        yield from _results(reading, "reading cells", lambda done: None)


def _as_tasks(dataset: "Dataset", work: Callable[[Row], Row], cpus: int) -> "Dataset":
    from ray.data import TaskPoolStrategy

    return dataset.map(work, compute=TaskPoolStrategy(size=cpus), num_cpus=1, max_retries=_RETRIES)


class _Actor:
    """Is sent its work once, and keeps what that loads."""

    def __init__(self, work: Callable[[Row], Row]) -> None:
        self._work = work

    def __call__(self, row: Row) -> Row:
        return self._work(row)


class _Encoder:
    """Loads with the first job: an error then reaches the driver, where one in an actor's constructor is retried."""

    def __init__(self, start: Callable[[str], Callable], device: str, read: Callable | None) -> None:
        self._start, self._device, self._read = start, device, read
        self._encode: Callable | None = None

    def __call__(self, job: Any) -> Any:
        from raypath.hardware import keep_freed_memory

        with _LOADING:
            if self._encode is None:
                keep_freed_memory()
                self._encode = self._start(self._device)
        return self._encode(self._read(job) if self._read else job)


def _apply(work: Callable, environment: WorkerEnvironment, row: Row) -> Row:
    environment.unpack()
    return row | {"item": pickle.dumps(work(pickle.loads(row["item"])), pickle.HIGHEST_PROTOCOL)}


def _apply_watched(work: Callable, environment: WorkerEnvironment, crash_monitor: Any, step: str, row: Row) -> Row:
    import ray

    job = step, int(row["number"])

    def announce(folder: str) -> None:
        if not ray.get(crash_monitor.may_touch.remote(job, folder)):
            raise SourceError(
                f"it crashed its worker {DEATHS} times. Copy it again or convert it; if it is sound, give each "
                "CPU more memory."
            )

    if not ray.get(crash_monitor.may_start.remote(job)):
        raise RunError("its workers keep dying, perhaps for lack of memory. Lower compute.cpus.")
    token = before_file.set(announce)
    try:
        return _apply(work, environment, row)
    finally:
        before_file.reset(token)
        ray.get(crash_monitor.end.remote(job))


def _keep_requests_within(room: Capacity) -> None:
    """Ray Data asks for one more of whatever is busy, which replaces lost nodes. Past the limit it rents an A100."""
    from ray.data._internal.cluster_autoscaler import rate_based_cluster_autoscaler, shape_requests

    def is_short(shape: dict[str, float]) -> bool:
        return room_for({"GPU": 1}) < room.gpus if shape.get("GPU") else room_for(ONE_CPU) < room.cpus

    def busy_and_short(*arguments: Any) -> list:
        return [shape for shape in shape_requests.select_over_utilized_shapes(*arguments) if is_short(dict(shape))]

    rate_based_cluster_autoscaler.select_over_utilized_shapes = busy_and_short


def _dataset(jobs: Sequence, most_blocks: int) -> "Dataset":
    import ray.data

    context = ray.data.DataContext.get_current()
    context.raise_original_map_exception, context.execution_no_progress_timeout_s = True, _STALLED_AFTER_S
    context.enable_progress_bars = context.print_on_execution_start = False
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # no named parameter limits retries yet
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    rows = [{"number": number, "item": pickle.dumps(job)} for number, job in enumerate(jobs)]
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
        advice = "" if isinstance(cause, StorageError) else "\nWhat was finished is kept; run again to go on."
        raise RunError(f"Stopped at '{title}': {cause}{advice}") from error
