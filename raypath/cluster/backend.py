"""The backend that runs a study on Ray Data, Ray Train and Ray Tune."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from raypath.cluster.capacity import capacity
from raypath.cluster.connection import connect, is_embedded
from raypath.cluster.ray_data import RayData
from raypath.cluster.shared_paths import local_networks, local_sources, require_shared
from raypath.encoders.spec import Encoder
from raypath.experiment.backend import Backend
from raypath.experiment.sweep import Sweep
from raypath.inputs.executor import Executor
from raypath.inputs.listing import Listing
from raypath.models.fits import Fit
from raypath.storage import files
from raypath.study.settings import Compute, Study
from raypath.training.patients import Patient


class RayBackend(Backend):
    """A backend that joins the job's cluster or starts a private Ray, but only once there is work to do.

    A model from MLflow or S3 unpacks its encoders into a temporary folder. With `sends_temporary_files`, such files
    are copied to the other nodes, and need not be on a shared disk.
    """

    def __init__(self, *, sends_temporary_files: bool = False) -> None:
        self._sends_temporary_files = sends_temporary_files
        self._files_to_send: list[Path] = []

    def executor(self, compute: Compute) -> Executor:
        return RayData(compute, self._files_to_send)

    def run_fits(self, fits: Sequence[Fit], patients: Mapping[str, Patient], compute: Compute) -> dict[str, str]:
        connect()  # before Ray is imported, which reads the environment
        from raypath.cluster.ray_train import run_fits

        return run_fits(fits, patients, compute)

    def run_trials(self, sweep: Sweep) -> None:
        connect()
        from raypath.cluster.ray_tune import run_trials

        run_trials(sweep)

    def data_parallel_size(self, study: Study) -> int:
        compute = study.compute
        if compute.workers:
            return compute.workers
        if is_embedded():
            return _available_workers(compute)
        if compute.gpus:
            return compute.gpus
        # The size is in each fit's cache key, so a rerun must keep it even if the cluster has grown or shrunk.
        uri = f"{study.output}/cache/team-{files.key_of(compute.cpus, compute.gpus)}.json"
        size = files.read_json(uri)
        if size is None:
            size = _available_workers(compute)
            files.write_json(uri, size)
        return size

    def share_paths(
        self, written: Sequence[str], listings: Mapping[str, Listing], backbones: Iterable[Encoder], compute: Compute
    ) -> None:
        if is_embedded():
            return
        read = local_sources(listings)
        for path, network_files in dict(local_networks(listings, backbones)).items():
            if self._sends_temporary_files and Path(path).is_relative_to(tempfile.gettempdir()):
                self._files_to_send += network_files
            else:
                read.append(path)
        require_shared(written, read, compute)


def _available_workers(compute: Compute) -> int:
    """Returns one worker for each GPU, or without GPUs one for each CPU."""
    available = capacity(compute, wants_gpus=True)
    return available.gpus or available.cpus
