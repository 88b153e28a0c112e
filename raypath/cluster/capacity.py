"""How much of the cluster a stage may use. An autoscaler is asked for the first nodes, and never waited for in vain."""

import time
from dataclasses import dataclass
from functools import cache
from typing import Any

from raypath.cluster.connection import connect, is_embedded
from raypath.errors import InputError, RunError
from raypath.study.settings import Compute
from raypath.terminal import err

Bundle = dict[str, float]

ONE_CPU: Bundle = {"CPU": 1}
_POLL_S = 0.5
# Once work could start, more nodes are waited for as long as one takes to boot.
_STRAGGLERS_S = 300


@dataclass(frozen=True)
class Capacity:
    """The most CPUs and GPUs that a stage may hold, and torch's name for the device to compute on."""

    cpus: int
    gpus: int = 0
    device: str = "cpu"


def capacity(compute: Compute, *, wants_gpus: bool) -> Capacity:
    """Connects, and returns once there is a node to start on. Only a stage that wants GPUs launches any."""
    connect()
    if is_embedded():
        _refuse_more_than_there_is(compute)
    gpus = 0
    if wants_gpus and compute.gpus != 0:
        is_required = bool(compute.gpus or compute.accelerator)
        there = grow(compute, one_gpu(compute), wanted=1, least=int(is_required))
        gpus = compute.gpus or there
    there = grow(compute, ONE_CPU, wanted=1, least=1)
    return Capacity(compute.cpus or there, gpus, _device(compute) if gpus else "cpu")


def one_gpu(compute: Compute) -> Bundle:
    """A GPU of the kind asked for. Ray marks a node's kind with a resource, of which a token amount is taken."""
    return {"GPU": 1} | ({f"accelerator_type:{compute.accelerator}": 0.001} if compute.accelerator else {})


def as_options(bundle: Bundle) -> dict[str, Any]:
    """A bundle as the options of a task or actor."""
    others = {name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU")}
    return {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0), "resources": others}


def room_for(bundle: Bundle) -> int:
    """How many such bundles the live nodes could hold if they were idle."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(int(min(node.get(name, 0) / amount for name, amount in bundle.items())) for node in nodes)


def has_autoscaler() -> bool:
    """Ray's version 2 runs only where it is asked for, and is the one that says what it cannot launch."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    return not is_embedded() and is_autoscaler_v2()


def grow(compute: Compute, bundle: Bundle, *, wanted: int, least: int) -> int:
    """Asks for room for `wanted` bundles, and returns how much there is.

    Raises:
        RunError: Room for `least` cannot come, or did not within `compute.wait_minutes`.
    """
    is_waiting_for_workers = least and not room_for(ONE_CPU)
    is_late = room_for(bundle) < wanted and (has_autoscaler() or is_waiting_for_workers)
    is_late = is_late and not _wait_for_nodes(bundle, wanted, least, 60 * compute.wait_minutes)
    if (there := room_for(bundle)) >= least:
        return there
    need = f"{least} × {_in_words(bundle)}"
    if is_late:
        raise RunError(
            f"The cluster gave no room for {need} within compute.wait_minutes ({compute.wait_minutes:g}). See "
            "`ray status` for quotas or machines that are sold out, and run again; what was finished is kept."
        )
    growth = "no node type that it can add would do" if has_autoscaler() else "no autoscaler (version 2) to add nodes"
    raise RunError(
        f"This needs {need}. The cluster has room for {there}, and {growth}. Change compute.accelerator, "
        "compute.gpus or compute.workers, or the cluster; what was finished is kept."
    )


def _wait_for_nodes(bundle: Bundle, wanted: int, least: int, limit_s: float) -> bool:
    """Whether, in time, the nodes came or the autoscaler ruled them out."""
    from ray.util import placement_group, remove_placement_group

    err.print(f"Asking the cluster for {wanted} × {_in_words(bundle)}.")
    requests = [placement_group([bundle]) for _ in range(wanted)]
    try:
        deadline_s = time.monotonic() + limit_s
        while (there := room_for(bundle)) < wanted:
            if has_autoscaler() and _ruled_out({request.id.hex() for request in requests}) >= wanted - there:
                break
            if there >= max(least, 1):
                deadline_s = min(deadline_s, time.monotonic() + _STRAGGLERS_S)
            if time.monotonic() > deadline_s:
                return False
            time.sleep(_POLL_S)
        return True
    finally:
        for request in requests:
            remove_placement_group(request)


def _ruled_out(requests: set[str]) -> int:
    """How many of these placement groups the autoscaler will launch nothing for, once its launches have ended."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    state = GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status()).autoscaling_state
    if state.pending_instance_requests or state.pending_instances:
        return 0
    return sum(gang.details.partition(":")[0] in requests for gang in state.infeasible_gang_resource_requests)


def _in_words(bundle: Bundle) -> str:
    kinds = [name.partition(":")[2] for name in bundle if ":" in name]
    return " ".join([*kinds, "GPU"]) if "GPU" in bundle else "CPU"


@cache
def _device(compute: Compute) -> str:
    import ray

    def has_cuda() -> bool:
        import torch

        return torch.cuda.is_available()

    asked = ray.remote(**as_options(one_gpu(compute)))(has_cuda).remote()
    if not ray.wait([asked], timeout=60 * compute.wait_minutes)[0]:
        ray.cancel(asked)
        raise RunError(
            f"No GPU came free within compute.wait_minutes ({compute.wait_minutes:g}). See `ray status` for what holds "
            "them, and run again; what was finished is kept."
        )
    if ray.get(asked):
        return "cuda"
    err.print(
        "torch cannot use the GPUs that Ray lists, so their nodes compute on CPUs. Install a CUDA build of torch and "
        "a driver for it, or set compute.gpus=0."
    )
    return "cpu"


def _refuse_more_than_there_is(compute: Compute) -> None:
    """A cluster may grow to meet a request. One machine never will."""
    cpus, gpus = room_for(ONE_CPU), room_for({"GPU": 1})
    usable = min(compute.cpus or cpus, (gpus if compute.gpus is None else compute.gpus) or cpus)
    for key, asked, most in (
        ("cpus", compute.cpus, cpus),
        ("gpus", compute.gpus, gpus),
        ("workers", compute.workers, usable),
    ):
        if asked and asked > most:
            raise InputError(f"compute.{key} is {asked}, and this machine has room for {most}. Lower it, or remove it.")
    if compute.accelerator and compute.gpus != 0 and not room_for(one_gpu(compute)):
        raise InputError(f"compute.accelerator is {compute.accelerator}, and this machine has none. Remove it.")
