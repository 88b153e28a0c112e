"""Runs a study's fits on one Ray Train group, since starting a group costs more than many a fit."""

import logging
import socket
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import ray.train
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raypath.errors import FitError, InputError, reason_for
from raypath.learning.context import Context, Team
from raypath.learning.patients import Patient
from raypath.models.fits import Fit
from raypath.pipeline.board import WAIT, Board
from raypath.pipeline.cluster import connect
from raypath.pipeline.ray_data import stream_batches
from raypath.storage import files
from raypath.study.settings import Compute
from raypath.terminal import progress_bar

_RESTARTS = 10
_MAX_THREADS_PER_WORKER = 8


def run_fits(fits: Sequence[Fit], patients: Mapping[str, Patient], compute: Compute, output: str) -> dict[str, str]:
    """Runs fits for a team on all workers together, then the rest side by side.

    Returns:
        Why each fit that failed did, by its folder.
    """
    with progress_bar(f"training: {len(fits)} fits", len(fits)) as show:
        scaling = _scaling(fits, compute)
        together, apart = ([n for n, fit in enumerate(fits) if (fit.team_size > 1) == side] for side in (True, False))
        numbers = {fit.folder: n for n, fit in enumerate(fits)}
        needs = {n: [numbers[own.folder] for own in fits[n].members if own.folder in numbers] for n in apart}
        board = ray.remote(num_cpus=0)(Board).remote(together, apart, needs)
        storage = f"{output}/cache/ray-{uuid.uuid4().hex[:8]}"  # a name that was used before would be resumed
        threads = int(scaling.resources_per_worker["CPU"])
        trainer = DataParallelTrainer(
            # Ray logs a loop's config, so patients travel by reference instead.
            partial(_work, ray.put((fits, patients)), board, compute.cache_gb * 1e9, threads),
            backend_config=_SharedDevices(),
            scaling_config=scaling,
            run_config=_run_config(storage),
        )
        stopped = _fit_watching(trainer, lambda: show(ray.get(board.done.remote())))
        files.remove_folder(storage)
        errors = ray.get(board.errors.remote())
    return {fit.folder: errors.get(n, stopped) for n, fit in enumerate(fits) if fit.result() is None}


def _scaling(fits: Sequence[Fit], compute: Compute) -> Any:
    capacity = connect(compute)
    workers = max(fit.team_size for fit in fits)
    if workers == 1:
        workers = min(len(fits), compute.workers or capacity.gpus or capacity.cpus)
    threads = max(1, min(capacity.cpus // workers, capacity.cpus_of_largest_node, _MAX_THREADS_PER_WORKER))
    resources = {"CPU": threads} | ({"GPU": 1} if capacity.gpus else {})
    return ray.train.ScalingConfig(num_workers=workers, use_gpu=capacity.gpus > 0, resources_per_worker=resources)


def _run_config(storage: str) -> Any:
    folder, _, name = storage.rpartition("/")
    return ray.train.RunConfig(
        name=name,
        storage_path=folder.removeprefix("s3://"),
        storage_filesystem=PyFileSystem(FSSpecHandler(files.filesystem(folder))) if files.is_remote(folder) else None,
        failure_config=ray.train.FailureConfig(max_failures=_RESTARTS),
    )


def _fit_watching(trainer: DataParallelTrainer, refresh: Callable[[], None]) -> str:
    """Runs the trainer, calling `refresh` meanwhile, and returns why it stopped."""
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(0.5):
            refresh()
        refresh()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        trainer.fit()
    except ray.train.TrainingFailedError as error:
        return f"the workers stopped: {str(error).strip().splitlines()[-1]}"
    finally:
        finished.set()
        watcher.join(5)
    return "its result is not under `output`. Every worker must see the same folder; use S3 or a shared disk."


class _SharedDevicesBackend(Backend):
    share_cuda_visible_devices = True  # NCCL must see the node's other GPUs


class _SharedDevices(BackendConfig):
    """Ray's torch backend, less its rendezvous server, which listens on every network interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevicesBackend


def _work(shared: Any, board: Any, cache_bytes: float, threads: int) -> None:
    fits, patients = ray.get(shared)
    group = ray.train.get_context()
    team = Team(group.get_world_rank(), group.get_world_size())
    alone = Context(device=_take_device(), threads=threads, cache_bytes=cache_bytes, stream=stream_batches)

    def run(number: int, context: Context, *survivable: type[Exception]) -> None:
        def advance(epoch: int, share: float, scores: dict[str, float]) -> None:
            board.advance.remote(number, 0.99 * share)

        error = None
        try:
            fits[number].run(patients, replace(context, on_epoch=advance))
        except survivable as failure:  # one model's failure must not end the others
            error = reason_for(failure)
        except Exception as failure:
            ray.get(board.blame.remote(number, reason_for(failure)))
            raise
        if context.team.rank == 0:
            ray.get(board.finish.remote(number, error))

    def claim_together() -> int | None:
        return broadcast_from_rank_zero(ray.get(board.claim.remote(None)) if team.rank == 0 else None)

    if any(fit.team_size > 1 for fit in fits):
        _join(team, alone.device)
        while (claimed := claim_together()) is not None:
            # Any other error may have met one member only, so it must restart them all.
            run(claimed, replace(alone, team=team), FitError, InputError)
    while (claimed := ray.get(board.claim.remote(team.rank))) is not None:
        if claimed == WAIT:
            time.sleep(0.5)
        else:
            run(claimed, alone, Exception)


def _take_device() -> str:
    if not ray.get_gpu_ids():
        return "cpu"
    import ray.train.torch as train_torch
    import torch

    torch.cuda.set_device(train_torch.get_device())
    return str(train_torch.get_device())


def _join(team: Team, device: str) -> None:
    """Forms torch's process group. The first member listens on its node's address alone: loopback when embedded."""
    import torch.distributed

    address, listener = None, None
    if team.rank == 0:
        server = socket.create_server((ray.util.get_node_ip_address(), 0))
        address, listener = server.getsockname(), server.detach()
    host, port = broadcast_from_rank_zero(address)
    store = torch.distributed.TCPStore(host, port, team.size, is_master=team.rank == 0, master_listen_fd=listener)
    backend = "gloo" if device == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, store=store, rank=team.rank, world_size=team.size)
