"""MLflow. Only the driver logs, through a client with explicit run ids, and it logs no patient's row or text."""

import math
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.requirements import Requirement

from raypath.errors import RunError
from raypath.models.base import Curves
from raypath.pipeline.mlflow_manners import quiet_mlflow, without_password
from raypath.pipeline.prepare import Prepared
from raypath.pipeline.results import Result
from raypath.storage import files
from raypath.study.model_settings import ModelSettings
from raypath.terminal import progress_bar

if TYPE_CHECKING:
    from mlflow import MlflowClient

    from raypath.pipeline.sweep import Trial

_MAX_PARAMETER_CHARS = 6000
# None of these has a patient's row or a report's words.
_SHARED_TABLES = (
    *("results.csv", "comparisons.csv", "classes.csv", "confusion.csv", "roc.csv", "calibration.csv"),
    *("cell_results.csv", "cell_comparisons.csv", "misalignment.csv", "importance.csv"),
)


class Tracker:
    """A study run's parent run, and a child for each model."""

    def __init__(self, client: "MlflowClient", address: str, experiment: str, prepared: Prepared) -> None:
        self.address = address
        self._client, self._experiment, self._prepared = client, experiment, prepared
        self._study = prepared.plan.study
        self._parent = ""
        self._versions: dict[str, str] = {}

    @contextmanager
    def parent_run(self) -> Iterator[None]:
        with self._run(self._study.name) as self._parent:
            statuses = Counter(f"files_{entry.status}" for entry in self._prepared.ledger)
            settings = self._study.model_dump(mode="json", exclude={"models", "tune"})
            self._record(self._parent, settings, {"patients": len(self._prepared.patients), **statuses})
            yield

    def log(self, results: Sequence[Result], failed: Mapping[str, str]) -> None:
        """Records each model's settings, curves and metrics, and registers it as `<study>-<model>`."""
        with progress_bar("recording in MLflow", len(results)) as show:
            for done, result in enumerate(results, 1):
                with self._run(result.name) as run:
                    self._record_result(run, result)
                    if result.folder and result.is_registered(self._study):
                        self._register(run, result.name, result.folder)
                show(done)
        for name in failed:
            self._client.set_terminated(self._start(name), "FAILED")
        for table in _SHARED_TABLES:
            if files.exists(uri := f"{self._study.output}/{table}"):
                self._client.log_text(self._parent, files.read_bytes(uri).decode(), table)

    def log_report(self, html: str) -> None:
        """Records the report's copy that names no patient, file or phrase."""
        self._client.log_text(self._parent, html, "report.html")

    def log_trial(self, trial: "Trial", model: ModelSettings) -> None:
        """Records a trial that has ended. Every trial has the same flat parameters, so that they can be compared."""
        run = self._start(f"fold {trial.fold} trial {trial.number}")
        settings = model.model_dump(mode="json", exclude={"name", "inputs", "aggregator"}) | trial.values
        self._record(
            run, settings | {"fold": trial.fold, "trial": trial.number}, trial.scores, _points("epoch", trial.curves)
        )
        status = {"finished": "FINISHED", "stopped": "KILLED"}.get(trial.status, "FAILED")
        self._client.set_terminated(run, status)

    def set_alias(self, model: str, alias: str) -> None:
        """Points an alias at the version of a model that this run registered."""
        self._client.set_registered_model_alias(f"{self._study.name}-{model}", alias, self._versions[model])

    def _start(self, name: str) -> str:
        tags = {"raypath.version": metadata.version("raypath"), "synthetic_data": str(self._study.synthetic).lower()}
        tags |= {"mlflow.parentRunId": self._parent} if self._parent else {}
        return self._client.create_run(self._experiment, run_name=name, tags=tags).info.run_id

    @contextmanager
    def _run(self, name: str) -> Iterator[str]:
        run, status = self._start(name), "FAILED"
        try:
            yield run
            status = "FINISHED"
        except (KeyboardInterrupt, SystemExit):
            status = "KILLED"
            raise
        finally:
            self._client.set_terminated(run, status)

    def _record_result(self, run: str, result: Result) -> None:
        folds = {
            fold: card.settings.model_dump(mode="json") | {"input": card.recipes} for fold, card in result.cards.items()
        }
        by_fold = {f"fold-{fold}": own for fold, own in folds.items()}
        settings = (by_fold if result.contender.by_fold else next(iter(folds.values()))) | {"seed": self._study.seed}
        levels = {"": result.estimates, "cell_": result.cells.bootstrap.estimates() if result.cells else []}
        metrics = {
            prefix + estimate.metric + suffix: value
            for prefix, estimates in levels.items()
            for estimate in estimates
            for suffix, value in (("", estimate.value), ("_low", estimate.low), ("_high", estimate.high))
        }
        curves = [point for fold, own in result.curves.items() for point in _points(f"fold-{fold}", own)]
        counts = {"test_patients": len(result.patients), "test_patients_without_inputs": result.blind}
        self._record(run, settings, metrics | counts, curves)

    def _record(
        self, run: str, settings: dict, metrics: Mapping[str, float], curves: Sequence[tuple[str, float, int]] = ()
    ) -> None:
        from mlflow.entities import Metric, Param

        now_ms = int(time.time() * 1000)
        points = [*((name, value, 0) for name, value in metrics.items()), *curves]
        self._client.log_batch(
            run,
            metrics=[Metric(name, value, now_ms, step) for name, value, step in points if math.isfinite(value)],
            params=[Param(name, text[:_MAX_PARAMETER_CHARS]) for name, text in _flattened(settings)],
        )

    def _register(self, run: str, model: str, folder: str) -> None:
        import mlflow.pyfunc
        from mlflow.exceptions import MlflowException

        with tempfile.TemporaryDirectory() as scratch:
            files.copy_folder(folder, f"{scratch}/model")
            mlflow.pyfunc.save_model(
                f"{scratch}/packed",
                python_model=str(Path(__file__).with_name("mlflow_model.py")),
                artifacts={"model": f"{scratch}/model"},
                code_paths=[str(Path(__file__).parents[1])],
                pip_requirements=_installed_requirements(),
                signature=False,
            )
            self._client.log_artifacts(run, f"{scratch}/packed", "model")
        name = f"{self._study.name}-{model}"
        try:
            self._client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        source = f"{self._client.get_run(run).info.artifact_uri}/model"
        version = self._client.create_model_version(
            name, source, run, tags={"synthetic_data": str(self._study.synthetic).lower()}
        )
        self._versions[model] = version.version


@contextmanager
def tracked(prepared: Prepared) -> Iterator[Tracker]:
    """Opens a parent run on the server that `MLFLOW_TRACKING_URI` names, or else in `mlflow.db` under the output."""
    quiet_mlflow()
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    study, server = prepared.plan.study, os.environ.get("MLFLOW_TRACKING_URI")
    address = without_password(server) if server else f"sqlite:///{study.output}/mlflow.db"
    try:
        with ExitStack() as stack:
            uri = server or f"sqlite:///{stack.enter_context(_plain_path(f'{study.output}/mlflow.db'))}"
            client = MlflowClient(uri, uri)
            tracker = Tracker(
                client, address, _experiment(client, study.name, None if server else study.output), prepared
            )
            with tracker.parent_run():
                yield tracker
    except MlflowException as error:
        raise RunError(
            f"MLflow at {address} failed: {error.message}\nBags and fits are kept under {study.output}; "
            "mend that and run again."
        ) from error


def _experiment(client: "MlflowClient", name: str, output: str | None) -> str:
    """The study's experiment. With an `output`, its artifacts lie there even after the folder was moved."""
    artifacts = output and (
        f"{output}/mlartifacts" if files.is_remote(output) else Path(output, "mlartifacts").as_uri()
    )
    known = client.get_experiment_by_name(name)
    if known and (not artifacts or known.artifact_location == artifacts):
        return known.experiment_id
    if known:
        client.rename_experiment(known.experiment_id, f"{name} (before move {known.experiment_id})")
    return client.create_experiment(name, artifacts)


@contextmanager
def _plain_path(database: str) -> Iterator[str]:
    """A path that SQLite can open and a URL can hold: a link if it has odd characters, and for S3 a copy."""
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


def _points(prefix: str, curves: Curves) -> list[tuple[str, float, int]]:
    return [
        (f"{prefix}/{name}", value, epoch) for epoch, scores in enumerate(curves, 1) for name, value in scores.items()
    ]


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _installed_requirements() -> list[str]:
    """Raypath's own code travels with the model, so only what it depends on is installed."""
    needs = map(Requirement, metadata.requires("raypath") or ())
    names = [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]
