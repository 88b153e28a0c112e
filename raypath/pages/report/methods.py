"""The report's account of what was done. It names no folder and no masked word, so MLflow may have all of it."""

import math
import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Any

from raypath.evaluation.resampling import PERMUTATIONS, RESAMPLES
from raypath.experiment.experiment import Experiment
from raypath.experiment.plan import Plan
from raypath.experiment.preparation import Prepared
from raypath.experiment.scoring.results import Result
from raypath.study.cell_settings import CellSettings
from raypath.wording import counted, series, setting, settings

if TYPE_CHECKING:
    from raypath.experiment.sweep import Sweep
    from raypath.experiment.trained import Trained

_LIBRARIES = (
    *("raypath", "torch", "timm", "transformers", "scikit-learn", "numpy", "scipy", "ray", "mlflow"),
    *("openslide-python", "tifffile", "rapidocr"),
)
_MOST_DESCRIBED = 8


def methods(trained: "Trained", sweep: "Sweep | None") -> dict[str, Any]:
    """A paragraph, and the settings of each input and of each model that the study lists."""
    plan = trained.plan
    asked = [result for result in trained.results.values() if result.candidate.role == "asked"]
    sentences = [
        _cohort(trained),
        *(_input(trained.prepared, name) for name in list(plan.listings)[:_MOST_DESCRIBED]),
        _models(list(trained.results.values()), asked),
        _split(trained.experiment),
        *([_sweep(sweep)] if sweep else []),
        _calibration(trained.experiment),
        _statistics(plan, asked[0] if asked else next(iter(trained.results.values()))),
        f"The software was {_versions()}.",
    ]
    entries = [
        (name, settings(_counting_terms(own.model_dump(mode="json")))) for name, own in plan.study.inputs.items()
    ]
    entries += [(own.name, _model_settings(own)) for own in asked]
    return {"paragraph": " ".join(sentences), "settings": entries, "reused_fits": trained.reused_fits}


def sweep_winners(sweep: "Sweep") -> dict[str, Any]:
    """What each fold chose, and how that did on its validation patients."""
    tune, winners = sweep.space.tune, [sweep.winner(fold.key) for fold in sweep.experiment.folds]
    return {
        "metric": tune.metric,
        "statuses": series(f"{n:,} {status}" for status, n in Counter(own.status for own in sweep.trials).items()),
        "keys": list(tune.space),
        "winners": [
            (
                own.fold,
                own.number,
                [setting(_counting_terms(own.values)[key]) for key in tune.space],
                own.scores.get(f"val_{tune.metric}", math.nan),
            )
            for own in winners
        ],
    }


def _cohort(trained: "Trained") -> str:
    study, cohort = trained.study, trained.cohort
    sizes = Counter(cohort.labels.values())
    classes = series(f"{cohort.classes[label]} ({size:,})" for label, size in sizes.most_common())
    patients = counted(len(cohort.labels), "synthetic patient" if study.synthetic else "patient")
    hospitals = f" from {counted(len(set(cohort.sites.values())), 'hospital')}" * bool(cohort.sites)
    unscored = f", of whom {len(trained.unscored):,} had no usable input" * bool(trained.unscored)
    return f"The cohort had {patients}{hospitals}{unscored}. The classes of “{study.label}” were {classes}."


def _input(prepared: Prepared, name: str) -> str:
    description = prepared.plan.listings[name].recipe.describe(prepared.manifests(name))
    return f"The input “{name}” was {description} {prepared.audits[name].summary}".rstrip()


def _models(results: Sequence[Result], asked: Sequence[Result]) -> str:
    roles = Counter[str](result.candidate.role for result in results)
    added = {"single": "single-input form", "misaligned": "misaligned form", "control": "control"}
    names = [own.name for own in asked] + [counted(roles[role], noun) for role, noun in added.items() if roles[role]]
    text = f"The models were {series(names, _MOST_DESCRIBED + len(added))}."
    if any(isinstance(own.candidate.settings, CellSettings) for own in asked):
        text += " Each cell had its patient's label, and a patient was scored by the share of cells called each class."
    return text


def _split(experiment: Experiment) -> str:
    study, folds, repeats = experiment.study, experiment.folds, experiment.repeats
    how = "by hospital" if experiment.tests_unseen_hospitals else "at random within each class"
    if study.split.column:
        how = f"as the column “{study.split.column}” says"
    parts = f"into {len(repeats[0])} folds" if len(repeats[0]) > 1 else "once"
    train, val, test = (
        round(sum(len(getattr(fold, side)) for fold in folds) / len(folds)) for side in ("train", "val", "test")
    )
    text = (
        f"Patients were divided {parts} {how} (seed {study.seed}), with {'on average ' if len(folds) > 1 else ''}"
        f"{train:,} for training, {val:,} for validation and {test:,} for testing, the same for all models."
    )
    if len(repeats) > 1:
        text += f" All of this was done {len(repeats)} times with successive seeds, and scores are the means."
    return text


def _sweep(sweep: "Sweep") -> str:
    tune = sweep.space.tune
    return (
        f"Within each fold, {'a grid' if tune.search == 'grid' else 'an Optuna'} search of "
        f"{counted(len(sweep.trials) // len(sweep.experiment.folds), 'trial')} chose {series(tune.space)} for "
        f"{sweep.space.base.name} by {tune.metric} on that fold's validation patients."
    )


def _calibration(experiment: Experiment) -> str:
    if not any(fold.val for fold in experiment.folds):
        return "No patient was held out for validation, so only models with inner cross-validation were calibrated."
    return "Probabilities were temperature-calibrated on held-out patients of each fold's training side."


def _statistics(plan: Plan, result: Result) -> str:
    positive = plan.cohort.positive
    averages = "are macro averages" if positive is None else f"describe {plan.cohort.classes[positive]}"
    by_hospital, is_repeated = result.bootstrap.units[-1].are_hospitals, len(result.repeats) > 1
    resampled = "hospitals or patients, whichever gave the wider," if by_hospital else "patients"
    luck = "include the spread between repeats" if is_repeated else "are conditional on the fitted models"
    test = f"{PERMUTATIONS:,} swaps of their answers"
    if not is_repeated:
        test = f"the exact McNemar test for patients' accuracy and otherwise by {test}"
    if spreads := [name for name, applies in (("hospitals", by_hospital), ("repeats", is_repeated)) if applies]:
        test += f", or by a t test over {series(spreads)} where that gave a larger p"
    return (
        f"Precision, recall and F1 {averages}, and AUC is one class against the rest, taken within folds and weighted "
        f"by their patients. The 95% intervals come from {RESAMPLES:,} resamples of the test {resampled} and {luck}. "
        f"Models were compared on the same patients, by {test}; p-values, but not intervals, are Holm-corrected within "
        "each metric and question."
    )


@cache
def _versions() -> str:
    libraries = [f"{name} {metadata.version(name)}" for name in _LIBRARIES]
    return f"{series(libraries, len(libraries))}, on Python {platform.python_version()}"


def _counting_terms(values: Mapping[str, Any]) -> dict[str, Any]:
    """Mask terms are often phrases taken from the reports, so only their number is given."""
    return {
        key: counted(len(value) if isinstance(value, list) else 1, "term") if key.endswith("mask_terms") else value
        for key, value in values.items()
    }


def _model_settings(result: Result) -> str:
    by_fold = [card.settings.model_dump(mode="json", exclude={"name"}) for card in result.cards.values()]
    return settings({k: v if all(own.get(k) == v for own in by_fold) else "by fold" for k, v in by_fold[0].items()})
