"""Joins the Ray cluster that the job runs on, or starts a private one."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from raypath.errors import RunError

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds Ray to loopback
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # also how soon a finished group is noticed
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


def is_embedded() -> bool:
    """Whether raypath runs its own Ray. In a submitted job, `RAY_ADDRESS` names the cluster."""
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")


def connect() -> None:
    """Connects once per process."""
    if is_embedded():
        os.environ.update(_PRIVATE_ENVIRONMENT)
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # Ray's C++ code prints advice to developers as errors
    import ray

    if not ray.is_initialized():
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            with _silenced_stderr():
                (_start_private_ray if is_embedded() else ray.init)(**quiet)
        except ConnectionError as error:
            raise RunError(f"Ray is out of reach: {error}\nCorrect RAY_ADDRESS, or unset it to run here.") from error


def this_node() -> dict[str, str]:
    """A label selector for the node that this process is on."""
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


@contextmanager
def beside_driver(kind: type, *arguments: Any) -> Iterator[Any]:
    """An actor on this process's node, where no spot machine can take it along."""
    import ray

    actor = ray.remote(num_cpus=0, label_selector=this_node())(kind).remote(*arguments)
    try:
        yield actor
    finally:
        ray.kill(actor)  # Ray keeps an actor whose handle was pickled until the job ends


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
