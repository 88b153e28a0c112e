"""Runs a study's fits on one Ray Train group, since starting a group costs more than many a fit."""

import logging
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raypath.cluster.capacity import ONE_CPU, Capacity, capacity, grow, one_gpu, room_for
from raypath.cluster.connection import beside_driver, is_embedded
from raypath.cluster.fit_queue import WAIT, FitQueue
from raypath.cluster.ray_data import stream_batches
from raypath.cluster.worker_environment import WorkerEnvironment
from raypath.errors import FitError, InputError, reason_for
from raypath.models.fits import Fit
from raypath.study.settings import Compute
from raypath.terminal import progress_bar
from raypath.training.context import Context, ProcessGroup
from raypath.training.patients import Patient

_RESTARTS_WITHOUT_PROGRESS = 10
_MAX_THREADS_PER_WORKER = 8


def run_fits(fits: Sequence[Fit], patients: Mapping[str, Patient], compute: Compute) -> dict[str, str]:
    """Runs fits for a team on all workers together, then the rest side by side.

    Returns:
        Why each fit that failed did, by its folder.
    """
    room = capacity(compute, wants_gpus=any(fit.card.settings.has_network for fit in fits))
    together, apart = ([n for n, fit in enumerate(fits) if (fit.group_size > 1) == side] for side in (True, False))
    numbers = {fit.folder: n for n, fit in enumerate(fits)}
    needs = {n: [numbers[own.folder] for own in fits[n].members if own.folder in numbers] for n in apart}
    with beside_driver(FitQueue, together, apart, needs) as fit_queue:
        environment = WorkerEnvironment()  # first, since it decides how plugins' settings are pickled
        # Ray logs a loop's config, so patients travel by reference instead.
        work = partial(_work, ray.put((fits, patients)), fit_queue, environment, compute.cache_gb * 1e9, room.device)
        with progress_bar(f"training: {len(fits)} fits", len(fits)) as show, _showing(fit_queue, show):
            stopped = _keep_going(work, fit_queue, lambda: _scaling(fits, compute, room), 60 * compute.wait_minutes)
        errors = ray.get(fit_queue.errors.remote())
    return {fit.folder: errors.get(n, stopped) for n, fit in enumerate(fits) if fit.result() is None}


def _scaling(fits: Sequence[Fit], compute: Compute, room: Capacity) -> Any:
    """A whole team, or for fits side by side as many workers as can be had now."""
    gpu = one_gpu(compute) if room.gpus else {}
    least = max(fit.group_size for fit in fits)
    worth_a_worker = sum(fit.card.settings.has_network for fit in fits) if gpu else len(fits)
    wanted = least if least > 1 else min(worth_a_worker, compute.workers or room.gpus or room.cpus)
    workers = min(wanted, grow(compute, ONE_CPU | gpu, wanted=wanted, least=least))
    most = max(1, min((compute.cpus or room_for(ONE_CPU)) // workers, _MAX_THREADS_PER_WORKER))
    threads = next((count for count in range(most, 0, -1) if room_for({"CPU": count} | gpu) >= workers), 1)
    return ray.train.ScalingConfig(num_workers=workers, use_gpu=bool(gpu), resources_per_worker={"CPU": threads} | gpu)


def _keep_going(work: Callable[[int], None], fit_queue: Any, size: Callable[[], Any], wait_s: float) -> str:
    """Starts groups until one ends, and returns why a fit might still lack a result.

    Ray would restart a group at its old size, and wait for ever on a cluster that has lost a node for good.
    """
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    done, deaths, ran_at_s = 0, 0, time.monotonic()
    while True:
        scaling = size()
        fit_queue.regroup.remote(scaling.num_workers)
        try:
            _run_group(partial(work, int(scaling.resources_per_worker["CPU"])), scaling)
        except ray.train.ControllerError as error:  # the group never started
            if time.monotonic() - ran_at_s > wait_s:
                return f"no workers started within compute.wait_minutes: {_last_line(error)}"
        except ray.train.TrainingFailedError as error:
            before, done, ran_at_s = done, ray.get(fit_queue.done.remote()), time.monotonic()
            deaths = 1 if done > before else deaths + 1
            if deaths > _RESTARTS_WITHOUT_PROGRESS:
                return f"the workers stopped: {_last_line(error)}"
        else:
            return "its result is not under `output`. Every worker must see the same folder; use S3 or a shared disk."


def _run_group(work: Callable[[], None], scaling: Any) -> None:
    no_restarts = ray.train.FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
    with tempfile.TemporaryDirectory() as scratch:  # fits keep their own checkpoints, so Ray has none to store
        config = ray.train.RunConfig(name="fits", storage_path=scratch, failure_config=no_restarts)
        _Trainer(work, backend_config=_SharedDevices(), scaling_config=scaling, run_config=config).fit()


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]


@contextmanager
def _showing(fit_queue: Any, show: Callable[[float], None]) -> Iterator[None]:
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(0.5):
            show(ray.get(fit_queue.done.remote()))
        show(ray.get(fit_queue.done.remote()))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join(5)


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list:
        """The cleaner of placement groups needs a dashboard. A private Ray has none, and would wait 12 s to stop it."""
        callbacks = super()._create_default_callbacks()
        return [own for own in callbacks if not (is_embedded() and "PlacementGroupCleaner" in type(own).__name__)]


class _SharedDevicesBackend(Backend):
    share_cuda_visible_devices = True  # NCCL must see the node's other GPUs


class _SharedDevices(BackendConfig):
    """Ray's torch backend, less its rendezvous server, which listens on every network interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevicesBackend


def _work(
    shared: Any, fit_queue: Any, environment: WorkerEnvironment, cache_bytes: float, device: str, threads: int
) -> None:
    environment.unpack()
    fits, patients = ray.get(shared)
    group = ray.train.get_context()
    process_group = ProcessGroup(group.get_world_rank(), group.get_world_size())
    alone = Context(device=_take(device), threads=threads, cache_bytes=cache_bytes, stream=stream_batches)

    def run(number: int, context: Context, *survivable: type[Exception]) -> None:
        def advance(epoch: int, share: float, scores: dict[str, float]) -> None:
            fit_queue.advance.remote(number, 0.99 * share)

        error = None
        try:
            # The group before this one may have died between saving the fit and telling the board.
            is_saved = fits[number].result() is not None
            if not (broadcast_from_rank_zero(is_saved) if context.process_group.size > 1 else is_saved):
                fits[number].run(patients, replace(context, on_epoch=advance))
        except survivable as failure:  # one model's failure must not end the others
            error = reason_for(failure)
        except Exception as failure:
            ray.get(fit_queue.blame.remote(number, reason_for(failure)))
            raise
        if context.process_group.rank == 0:
            ray.get(fit_queue.finish.remote(number, error))

    def claim_together() -> int | None:
        return broadcast_from_rank_zero(ray.get(fit_queue.claim.remote(None)) if process_group.rank == 0 else None)

    if any(fit.group_size > 1 for fit in fits):
        _join(process_group, alone.device)
        while (claimed := claim_together()) is not None:
            # Any other error may have met one member only, so it must restart them all.
            run(claimed, replace(alone, process_group=process_group), FitError, InputError)
    while (claimed := ray.get(fit_queue.claim.remote(process_group.rank))) is not None:
        if claimed == WAIT:
            time.sleep(0.5)
        else:
            run(claimed, alone, Exception)


def _take(device: str) -> str:
    if device == "cpu":
        return device
    import ray.train.torch as train_torch
    import torch

    torch.cuda.set_device(train_torch.get_device())
    return str(train_torch.get_device())


def _join(process_group: ProcessGroup, device: str) -> None:
    """Forms torch's process group. The first member listens on its node's address alone: loopback when embedded."""
    import torch.distributed

    address, listener = None, None
    if process_group.rank == 0:
        server = socket.create_server((ray.util.get_node_ip_address(), 0))
        address, listener = server.getsockname(), server.detach()
    host, port = broadcast_from_rank_zero(address)
    store = torch.distributed.TCPStore(
        host, port, process_group.size, is_master=process_group.rank == 0, master_listen_fd=listener
    )
    backend = "gloo" if device == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, store=store, rank=process_group.rank, world_size=process_group.size)
