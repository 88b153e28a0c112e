"""MLflow. Only the driver logs, through a client with explicit run ids, and it logs no patient's row or text."""

import math
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from raypath.experiment.output.folder import SHARED_TABLES, Output
from raypath.experiment.preparation import Prepared
from raypath.experiment.scoring.results import Result
from raypath.models.base import Curves
from raypath.models.saving.saved_model import copy_without_ids
from raypath.storage import files
from raypath.study.model_settings import ModelSettings
from raypath.terminal import progress_bar
from raypath.tracking.mlflow_setup import in_brief
from raypath.tracking.model_registry import OUTPUT_TAG, SYNTHETIC_TAG, register

if TYPE_CHECKING:
    from mlflow import MlflowClient

    from raypath.experiment.sweep import Trial

_MAX_PARAMETER_CHARS = 6000
# Mask terms can be people's names, and so can be in a recipe's `terms` and `masking`. A fold can be named by an id.
_PRIVATE_SETTINGS = ("mask_terms", "terms", "masking", "val_fold")

_Arguments = ParamSpec("_Arguments")


def _until_failure(
    method: Callable[Concatenate["Tracker", _Arguments], None],
) -> Callable[Concatenate["Tracker", _Arguments], None]:
    """Keeps MLflow's first failure instead of raising it, and from then on does nothing."""

    def guarded(tracker: "Tracker", /, *arguments: _Arguments.args, **options: _Arguments.kwargs) -> None:
        try:
            if not tracker.failure:
                method(tracker, *arguments, **options)
        except Exception as error:  # noqa: BLE001  Each store and artifact repository has exceptions of its own.
            tracker.failure = in_brief(error)

    return guarded


class Tracker:
    """A study run's parent run, and a child for each model. `failure` says why recording stopped, if it did."""

    _client: "MlflowClient"

    def __init__(self, address: str, prepared: Prepared) -> None:
        self.address, self.failure = address, ""
        self._prepared, self._study = prepared, prepared.study
        self._output = Output(self._study.output)
        self._experiment = self._parent = self._output_id = ""
        self._versions: dict[str, str] = {}

    @contextmanager
    def parent_run(self, open_store: Callable[[], tuple["MlflowClient", str]]) -> Iterator[None]:
        """`open_store` gives the client and the experiment's id."""
        self._begin(open_store)
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except (KeyboardInterrupt, SystemExit):
            status = "KILLED"
            raise
        finally:
            self._end(status)

    @_until_failure
    def _begin(self, open_store: Callable[[], tuple["MlflowClient", str]]) -> None:
        self._client, self._experiment = open_store()
        self._output_id = _id_of(self._study.output)
        self._end_open_runs("KILLED")  # this job has the output to itself, so theirs died
        self._parent = self._start(self._study.name)
        statuses = Counter(f"files_{entry.status}" for entry in self._prepared.ledger)
        settings = self._study.model_dump(mode="json", exclude={"models", "tune"})
        self._record(self._parent, settings, {"patients": len(self._prepared.patients), **statuses})

    def _end(self, status: str) -> None:
        earlier, self.failure = self.failure, ""  # the server may be back by now
        if self._parent:
            self._end_all("FAILED" if earlier else status)
        self.failure = earlier or self.failure

    @_until_failure
    def _end_all(self, status: str) -> None:
        self._client.set_terminated(self._parent, status)
        self._end_open_runs("KILLED" if status == "KILLED" else "FAILED")

    def _end_open_runs(self, status: str) -> None:
        still_open = f"attributes.status = 'RUNNING' and tags.`{OUTPUT_TAG}` = '{self._output_id}'"
        for run in self._client.search_runs([self._experiment], still_open):
            self._client.set_terminated(run.info.run_id, status)

    @_until_failure
    def log(self, results: Sequence[Result], failed: Mapping[str, str]) -> None:
        """Records each model's settings, curves and metrics, and registers it as `<study>-<model>`."""
        with progress_bar("recording in MLflow", len(results)) as show:
            for done, result in enumerate(results, 1):
                self._record_result(run := self._start(result.name), result)
                if result.folder and result.is_registered(self._study):
                    self._register(run, result.name, result.folder)
                self._client.set_terminated(run, "FINISHED")
                show(done)
        for name in failed:
            self._client.set_terminated(self._start(name), "FAILED")
        for table in SHARED_TABLES:
            if content := self._output.read(table):
                self._client.log_text(self._parent, content.decode(), table)

    @_until_failure
    def log_report(self, html: str) -> None:
        """Records the report's copy that names no patient, file or phrase."""
        self._client.log_text(self._parent, html, "report.html")

    @_until_failure
    def log_trial(self, trial: "Trial", model: ModelSettings) -> None:
        """Records a trial that has ended. Every trial has the same flat parameters, so that they can be compared."""
        run = self._start(f"fold {trial.fold} trial {trial.number}")
        settings = model.model_dump(mode="json", exclude={"name", "inputs", "aggregator"}) | trial.values
        self._record(
            run, settings | {"fold": trial.fold, "trial": trial.number}, trial.scores, _points("epoch", trial.curves)
        )
        status = {"finished": "FINISHED", "stopped": "KILLED"}.get(trial.status, "FAILED")
        self._client.set_terminated(run, status)

    @_until_failure
    def set_alias(self, model: str, alias: str) -> None:
        """Points an alias at the version of a model that this run registered."""
        self._client.set_registered_model_alias(f"{self._study.name}-{model}", alias, self._versions[model])

    def _start(self, name: str) -> str:
        tags = {"raypath.version": metadata.version("raypath"), SYNTHETIC_TAG: str(self._study.synthetic).lower()}
        tags |= {OUTPUT_TAG: self._output_id} | ({"mlflow.parentRunId": self._parent} if self._parent else {})
        return self._client.create_run(self._experiment, run_name=name, tags=tags).info.run_id

    def _record_result(self, run: str, result: Result) -> None:
        folds = {
            fold: card.settings.model_dump(mode="json") | {"input": card.recipes} for fold, card in result.cards.items()
        }
        by_fold = {f"fold-{fold}": own for fold, own in folds.items()}
        settings = (by_fold if result.candidate.by_fold else next(iter(folds.values()))) | {"seed": self._study.seed}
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
        name = f"{self._study.name}-{model}"
        with tempfile.TemporaryDirectory() as scratch:
            copy = f"{scratch}/model"
            copy_without_ids(folder, self._output.model_files(model), copy, self._prepared.patients)
            self._versions[model] = register(self._client, run, name, copy, self._prepared.plan, self._output_id)
        self._client.set_tag(run, "raypath.model", f"models:/{name}/{self._versions[model]}")


def _id_of(output: str) -> str:
    """Tells this output from one at the same path on another machine, and from a copy of it."""
    if (token := files.read_json(uri := f"{output}/cache/id.json")) is None:
        files.write_json(uri, token := uuid.uuid4().hex)
    return files.key_of(output, token)


def _points(prefix: str, curves: Curves) -> list[tuple[str, float, int]]:
    return [
        (f"{prefix}/{name}", value, epoch) for epoch, scores in enumerate(curves, 1) for name, value in scores.items()
    ]


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Settings as parameters with dotted names, without those that can name a person."""
    for name, value in settings.items():
        if name.rpartition(".")[2] in _PRIVATE_SETTINGS:
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, ", ".join(map(str, value)) if isinstance(value, list) else str(value)
