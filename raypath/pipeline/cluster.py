"""Joins the Ray cluster that the job runs on, or starts a private one."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from raypath.errors import InputError
from raypath.study.settings import Compute

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds Ray to loopback
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


@dataclass(frozen=True)
class Capacity:
    """How much of the cluster a study may use."""

    cpus: int
    gpus: int
    cpus_of_largest_node: int


def connect(compute: Compute) -> Capacity:
    """Connects once per process: to `RAY_ADDRESS` if that is set, as it is in a submitted job."""
    embedded = os.environ.get("RAY_ADDRESS", "local") in ("", "local")
    if embedded:
        os.environ.update(_PRIVATE_ENVIRONMENT)
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # Ray's C++ code prints advice to developers as errors
    import ray

    if not ray.is_initialized():
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        with _silenced_stderr():
            (_start_private_ray if embedded else ray.init)(**quiet)
    resources = ray.cluster_resources()
    if embedded:
        _refuse_more_than_there_is(compute, int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))
    return Capacity(
        cpus=compute.cpus or max(1, int(resources.get("CPU", 0))),
        gpus=int(resources.get("GPU", 0)) if compute.gpus is None else compute.gpus,
        cpus_of_largest_node=max(1, *(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"])),
    )


def _refuse_more_than_there_is(compute: Compute, cpus: int, gpus: int) -> None:
    """A cluster may grow to meet a request. One machine never will, and Ray would wait for ever."""
    usable = min(compute.cpus or cpus, (gpus if compute.gpus is None else compute.gpus) or cpus)
    for key, asked, most in (
        ("cpus", compute.cpus, cpus),
        ("gpus", compute.gpus, gpus),
        ("workers", compute.workers, usable),
    ):
        if asked and asked > most:
            raise InputError(f"compute.{key} is {asked}, and this machine has room for {most}. Lower it, or remove it.")


def _start_private_ray(**options: object) -> None:
    import ray
    from ray._private import node, ray_constants

    # Without a dashboard, Ray's API server runs only the usage module, and that asks cloud metadata addresses which
    # provider it is on even when usage statistics are off. Ray has no setting to leave it out.
    with (
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", new=False),
    ):
        ray.init("local", include_dashboard=False, **options)


@contextmanager
def _silenced_stderr() -> Iterator[None]:
    """Ray's C++ code announces itself before it reads any log level. A failure to start is still raised."""
    saved = os.dup(2)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
