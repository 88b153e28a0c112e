"""`raypath train`: prepares what is missing, then fits and scores every model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from raypath.errors import RunError
from raypath.inputs.spread import Spread
from raypath.learning.patients import Patient
from raypath.models.bundle import Card
from raypath.models.fits import Fit
from raypath.pipeline.cluster import connect
from raypath.pipeline.plan import Plan
from raypath.pipeline.prepare import Prepared, prepare
from raypath.pipeline.results import Result, collect, write_results
from raypath.pipeline.tracking import tracked
from raypath.study.loading import StudyLike
from raypath.study.model_settings import ModelSettings, NetworkSettings
from raypath.study.settings import Compute
from raypath.study.splits import Fold, thin_classes, untrainable

FitRunner = Callable[[Sequence[Fit], Mapping[str, Patient], Compute, str], dict[str, str]]


@dataclass(frozen=True)
class Trained:
    """How a study came out.

    Attributes:
        prepared: The ledger and patients.
        unscored: Patients with nothing usable, whether through failed or excluded files.
        results: By model.
        failed_models: Why each model that has no result failed.
        notes: What a reader of the scores should know.
        reused_fits: How many fits an earlier run had finished.
        tracking: MLflow's address.
    """

    prepared: Prepared
    unscored: list[str]
    results: dict[str, Result]
    failed_models: dict[str, str]
    notes: list[str]
    reused_fits: int
    tracking: str


def train(
    study: StudyLike, *overrides: str, spread: Spread | None = None, run_fits: FitRunner | None = None
) -> Trained:
    """Runs a study, and writes its predictions, results and models under its output and to MLflow.

    `spread` replaces Ray Data, and `run_fits` Ray Train.

    Raises:
        InputError: The settings or tables are wrong, and nothing was started.
        RunError: Too many patients were lost, or no model could be fitted. Finished bags and fits are kept.
    """
    prepared = prepare(study, *overrides, spread=spread)
    plan, output = prepared.plan, prepared.plan.study.output
    patients = {patient.id: patient for patient in prepared.patients if patient.bags}
    folds = _usable_folds(prepared, patients)
    fits = {model.name: fits_of(model, plan, folds, patients) for model in plan.study.lineup}
    distinct = {fit.folder: fit for own in fits.values() for fit in own}

    with tracked(prepared) as tracker:
        to_do = [fit for fit in distinct.values() if fit.result() is None]
        errors = (run_fits or _on_ray_train)(to_do, patients, plan.study.compute, output) if to_do else {}
        found = {folder: fitted for folder, fit in distinct.items() if (fitted := fit.result())}
        failed = {name: errors[fit.folder] for name, own in fits.items() for fit in own if fit.folder in errors}
        results = {name: collect(plan, own, found) for name, own in fits.items() if name not in failed}
        if not results:
            raise RunError("\n".join(f"{name} could not be fitted: {reason}" for name, reason in failed.items()))
        write_results(plan, list(results.values()))
        tracker.log(list(results.values()), failed)

    unscored = [patient.id for patient in prepared.patients if not patient.bags]
    reused = len(distinct) - len(to_do)
    return Trained(prepared, unscored, results, failed, thin_classes(folds, plan.cohort), reused, tracker.address)


def _usable_folds(prepared: Prepared, patients: Mapping[str, Patient]) -> list[Fold]:
    """The planned folds less the patients who have nothing usable, so that mending a file moves nobody else."""
    plan, failures = prepared.plan, prepared.failures
    lost = {entry.patient for entry in failures} - set(patients)
    folds = [fold for planned in plan.folds if (fold := planned.among(patients)).test]
    problems = untrainable(folds, plan.cohort) if folds else ["No test patient has a usable input."]
    if len(lost) > plan.study.max_lost * len(prepared.patients):
        problems = [
            f"{len(lost)} of {len(prepared.patients)} patients were lost to failed files, which is more than "
            f"max_lost ({plan.study.max_lost:.0%}). Mend the files, or raise max_lost."
        ]
    if problems:
        listed = [f"{entry.source}: {entry.reason}" for entry in failures[:10]]
        raise RunError("\n".join([*listed, *problems, f"{plan.study.output}/ledger.csv accounts for every file."]))
    return folds


def fits_of(model: ModelSettings, plan: Plan, folds: list[Fold], patients: Mapping[str, Patient]) -> list[Fit]:
    """A model's fit for each fold."""
    study, team_size = plan.study, 1
    if study.compute.data_parallel and isinstance(model, NetworkSettings):
        team_size = study.compute.workers or (capacity := connect(study.compute)).gpus or capacity.cpus
    card = Card(
        settings=model,
        classes=plan.cohort.classes,
        patient=study.patient,
        recipes={name: plan.listings[name].recipe.model_dump(mode="json") for name in model.inputs},
        synthetic=study.synthetic,
    )
    return [Fit.keyed(card, fold, patients, study.seed, team_size, study.output) for fold in folds]


def _on_ray_train(
    fits: Sequence[Fit], patients: Mapping[str, Patient], compute: Compute, output: str
) -> dict[str, str]:
    connect(compute)  # before Ray is imported, which reads the environment
    from raypath.pipeline.ray_train import run_fits

    return run_fits(fits, patients, compute, output)
