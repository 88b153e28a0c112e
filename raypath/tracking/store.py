"""Opens the MLflow store: the server that `MLFLOW_TRACKING_URI` names, or else `mlflow.db` under the output."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from raypath.errors import InputError, RunError
from raypath.experiment.plan import Plan
from raypath.experiment.preparation import Prepared
from raypath.storage import files
from raypath.study.fields import is_temporary
from raypath.tracking.mlflow_setup import brief_reason, quiet_mlflow, without_password
from raypath.tracking.model_registry import check_registered_tasks
from raypath.tracking.tracker import Tracker

if TYPE_CHECKING:
    from mlflow import MlflowClient


def check_tracking(plan: Plan) -> None:
    """Raises an InputError if the store does not answer, has models of another task, or would be lost with the job."""
    server = os.environ.get("MLFLOW_TRACKING_URI", "")
    if server.startswith("sqlite:///") and is_temporary(str(Path(server.removeprefix("sqlite:///")).absolute())):
        raise InputError(
            f"MLFLOW_TRACKING_URI is {server}, which lies in the job's temporary folder. Name a server, or unset it."
        )
    if not server:
        return
    quiet_mlflow()
    from mlflow import MlflowClient

    try:
        check_registered_tasks(MlflowClient(server, server), plan)
    except InputError:
        raise
    except Exception as error:  # noqa: BLE001  Each store has exceptions of its own.
        raise InputError(
            f"MLflow at {without_password(server)} cannot be used: {brief_reason(error)}\n"
            "Correct MLFLOW_TRACKING_URI and its credentials, or unset it to record under `output`."
        ) from None


@contextmanager
def tracked(prepared: Prepared) -> Iterator[Tracker]:
    """Opens a parent run. If MLflow fails, the study is still finished, and only then is a RunError raised."""
    quiet_mlflow()
    from mlflow import MlflowClient

    study = prepared.study
    server = os.environ.get("MLFLOW_TRACKING_URI")
    address = without_password(server) if server else f"sqlite:///{study.output}/mlflow.db"
    tracker = Tracker(address, prepared)
    with ExitStack() as stack:
        if server:
            uri = server
        else:
            database = stack.enter_context(_sqlite_path(f"{study.output}/mlflow.db"))
            uri = f"sqlite:///{database}"

        def open_store() -> tuple["MlflowClient", str]:
            client = MlflowClient(uri, uri)
            return client, _experiment_id(client, study.name, None if server else study.output)

        with tracker.parent_run(open_store):
            yield tracker
    if tracker.failure:
        raise RunError(
            f"MLflow at {address} failed: {tracker.failure}\nThe results, report and models are under {study.output}. "
            "Mend that and run again to record them; every bag and fit will be reused."
        )


def _experiment_id(client: "MlflowClient", name: str, output: str | None) -> str:
    """Returns the id of the study's experiment, which is created if need be.

    With an `output`, the experiment's artifacts lie there, even after the folder was moved.
    """
    if not output:
        artifacts = None
    elif files.is_remote(output):
        artifacts = f"{output}/mlartifacts"
    else:
        artifacts = Path(output, "mlartifacts").as_uri()
    existing = client.get_experiment_by_name(name)
    if existing and (not artifacts or existing.artifact_location == artifacts):
        return existing.experiment_id
    if existing:
        client.rename_experiment(existing.experiment_id, f"{name} (before move {existing.experiment_id})")
    return client.create_experiment(name, artifacts)


@contextmanager
def _sqlite_path(database: str) -> Iterator[str]:
    """Yields a path to the database that SQLite can open and a URL can hold.

    For a path with `%`, `?` or `#` this is a link. For S3 it is a local copy, which is uploaded when the context ends.
    """
    if not files.is_remote(database) and not set(database) & set("%?#"):
        yield database
        return
    with tempfile.TemporaryDirectory() as scratch:
        local = f"{scratch}/mlflow.db"
        if not files.is_remote(database):
            Path(local).symlink_to(database)
        elif files.exists(database):
            files.write_bytes(local, files.read_bytes(database))
        try:
            yield local
        finally:
            if files.is_remote(database):
                files.write_bytes(database, files.read_bytes(local))
