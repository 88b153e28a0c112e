"""`raypath train`: prepares what is missing, then fits and compares every model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raypath.errors import Problems, RunError, StorageError, reason_for
from raypath.explain.report_words import series
from raypath.inputs.spread import Spread
from raypath.learning.patients import Patient
from raypath.models.fits import Fit
from raypath.pipeline.bench import Bench
from raypath.pipeline.cases import write_cases
from raypath.pipeline.cell_results import write_cell_results
from raypath.pipeline.cluster import connect
from raypath.pipeline.input_audits import audit_inputs
from raypath.pipeline.output import REPORT, Output
from raypath.pipeline.output_claim import claimed_output
from raypath.pipeline.plan import Plan, check_backbones, make_plan
from raypath.pipeline.prepare import Prepared, prepare_plan
from raypath.pipeline.report import write_report
from raypath.pipeline.result_files import write_results
from raypath.pipeline.results import Comparison, Result, collect, compare_results
from raypath.pipeline.tracking import Tracker
from raypath.pipeline.tracking_store import check_tracking, tracked
from raypath.study.lineup import Contender
from raypath.study.loading import StudyLike, load_study
from raypath.study.settings import Compute, Study
from raypath.study.splits import thin_classes

if TYPE_CHECKING:
    from raypath.pipeline.sweep import Sweep

FitRunner = Callable[[Sequence[Fit], Mapping[str, Patient], Compute], dict[str, str]]


@dataclass(frozen=True)
class Trained:
    """How a study came out.

    Attributes:
        prepared: The ledger and patients.
        results: By model.
        comparisons: The rows of `comparisons.csv`.
        cell_comparisons: Those of `cell_comparisons.csv`.
        failed_models: Why each model that has no result failed.
        notes: What a reader of the scores should know. MLflow gets them, so they name no patient, file or phrase.
        reused_fits: How many fits an earlier run had finished.
        tracking: MLflow's address.
        report: The URI of `report.html`.
    """

    prepared: Prepared
    results: dict[str, Result]
    comparisons: list[Comparison]
    cell_comparisons: list[Comparison]
    failed_models: dict[str, str]
    notes: list[str]
    reused_fits: int
    tracking: str
    report: str

    @property
    def unscored(self) -> list[str]:
        """Patients with nothing usable, whether through failed or excluded files."""
        return [patient.id for patient in self.prepared.patients if not patient.bags]


def train(
    study: StudyLike, *overrides: str, spread: Spread | None = None, run_fits: FitRunner | None = None
) -> Trained:
    """Runs a study, and writes its predictions, results, models and report under its output and to MLflow.

    `spread` replaces Ray Data, and `run_fits` Ray Train.

    Raises:
        InputError: The settings or tables are wrong, and nothing was started.
        RunError: Too many patients were lost, or no model could be fitted. Finished bags and fits are kept. Also if
            the report or the case pages could not be written, by when the models are registered.
    """
    with set_up(make_plan(load_study(study, overrides)), spread) as (bench, tracker):
        lineup = bench.prepared.plan.study.lineup
        trained = compare(bench, lineup, tracker, run_fits)
        present(trained, lineup, tracker)
    return trained


@contextmanager
def set_up(plan: Plan, spread: Spread | None, as_given: Study | None = None) -> Iterator[tuple[Bench, Tracker]]:
    """Claims the output, prepares the bags and opens a run, once it is known that backbones and MLflow can be had."""
    check_backbones(as_given or plan.study, problems := Problems())
    with problems.gathered():
        check_tracking(plan)
    problems.raise_any()
    with claimed_output(plan, as_given):
        bench = Bench.of(prepare_plan(plan, spread))
        with tracked(bench.prepared) as tracker:
            yield bench, tracker


def compare(bench: Bench, lineup: Sequence[Contender], tracker: Tracker, run_fits: FitRunner | None) -> Trained:
    """Fits what is not fitted yet, then scores, saves and records every contender."""
    plan = bench.prepared.plan
    fits = {
        own.name: [bench.fit(own.by_fold.get(fold.name, own.settings).renamed(own.name), fold) for fold in bench.folds]
        for own in lineup
    }
    distinct = {part.folder: part for own in fits.values() for fit in own for part in fit.with_members()}
    to_do = sorted((fit for fit in distinct.values() if fit.result() is None), key=lambda fit: bool(fit.members))
    errors = (run_fits or _on_ray_train)(to_do, bench.patients, plan.study.compute) if to_do else {}

    failed = {name: errors[fit.folder] for name, own in fits.items() for fit in own if fit.folder in errors}
    if all(own.name in failed or own.role == "control" for own in lineup):
        raise RunError("\n".join(f"{name} could not be fitted: {reason}" for name, reason in failed.items()))
    output = Output(plan.study.output)
    results = {own.name: collect(bench, own, fits[own.name]) for own in lineup if own.name not in failed}
    comparisons = compare_results(results, plan.study.seed)
    write_results(bench, list(results.values()), comparisons)
    cell_comparisons = compare_results(results, plan.study.seed, of_cells=True)
    write_cell_results(bench, list(results.values()), cell_comparisons)
    notes = [
        *audit_inputs(bench),
        *thin_classes(bench.folds, plan.cohort),
        *(
            f"{series(name for name, own in results.items() if own.caveat == caveat)}: {caveat}."
            for caveat in dict.fromkeys(own.caveat for own in results.values() if own.caveat)
        ),
        *(
            f"Fold {own.name} has no validation patient, so networks keep their last epoch."
            for own in bench.folds
            if not own.val
        ),
        *(
            f"{name} holds training patients' rows, so it is saved but not registered. To send it to MLflow, set "
            "register_training_rows: true."
            for name, result in results.items()
            if result.contender.role == "asked" and not result.is_registered(plan.study)
        ),
    ]
    notes += output.finish_results(results)  # after the last table
    tracker.log(list(results.values()), failed)
    return Trained(
        bench.prepared,
        results,
        comparisons,
        cell_comparisons,
        failed,
        notes,
        len(distinct) - len(to_do),
        tracker.address,
        output.uri(REPORT),
    )


def present(trained: Trained, lineup: Sequence[Contender], tracker: Tracker, sweep: "Sweep | None" = None) -> None:
    """Writes the case pages and the report. It comes last, so that no fault in a page can cost a model."""
    pages: dict[str, str] = {}
    shared_copy = ""
    try:
        try:
            pages = write_cases(trained)
        finally:
            shared_copy = write_report(trained, lineup, pages, sweep)
    except StorageError:
        raise
    except Exception as error:
        lost = "case pages" if shared_copy else "report"
        raise RunError(
            f"The {lost} could not be written ({reason_for(error)}). The models and tables are saved under "
            f"{trained.prepared.plan.study.output}{'' if tracker.failure else ' and recorded in MLflow'}, and another "
            "run will reuse every fit."
        ) from error
    tracker.log_report(shared_copy)


def _on_ray_train(fits: Sequence[Fit], patients: Mapping[str, Patient], compute: Compute) -> dict[str, str]:
    connect()  # before Ray is imported, which reads the environment
    from raypath.pipeline.ray_train import run_fits

    return run_fits(fits, patients, compute)
