"""From a model's finished fits to its scores, and the files that hold them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from raypath.evaluation.intervals import Estimate, estimates
from raypath.evaluation.metrics import Predictions
from raypath.models.base import Curves
from raypath.models.bundle import Card, save_model
from raypath.models.fits import Fit, Fitted
from raypath.pipeline.plan import Plan
from raypath.storage.sheets import write_csv


@dataclass(frozen=True)
class Result:
    """One model: where it is saved, what it said of each test patient, and how well it did."""

    card: Card
    folder: str
    patients: list[str]
    predictions: Predictions
    estimates: list[Estimate]
    curves: dict[str, Curves]

    @property
    def name(self) -> str:
        return self.card.settings.name

    def score(self, metric: str) -> float:
        """A metric's value."""
        return next(estimate.value for estimate in self.estimates if estimate.metric == metric)


def collect(plan: Plan, fits: Sequence[Fit], found: Mapping[str, Fitted]) -> Result:
    """Saves the model that a fit per fold makes up, and scores it."""
    card, cohort = fits[0].card, plan.cohort
    folder = f"{plan.study.output}/models/{card.settings.name}"
    save_model(folder, card, {fit.fold.name: fit.folder for fit in fits})
    patients = [patient for fit in fits for patient in fit.fold.test]
    predictions = Predictions(
        labels=np.array([cohort.labels[patient] for patient in patients]),
        probabilities=np.concatenate([found[fit.folder].probabilities for fit in fits]),
        folds=np.array([fit.fold.name for fit in fits for _ in fit.fold.test]),
        positive=cohort.positive,
    )
    curves = {fit.fold.name: found[fit.folder].curves for fit in fits}
    return Result(card, folder, patients, predictions, estimates(predictions, cohort.classes, plan.study.seed), curves)


def write_results(plan: Plan, results: Sequence[Result]) -> None:
    """Writes `predictions.csv` and `results.csv`."""
    classes, output = plan.cohort.classes, plan.study.output
    write_csv(
        f"{output}/predictions.csv",
        [
            {"model": result.name, "fold": str(fold), "patient": patient}
            | {"label": classes[label], "predicted": classes[probabilities.argmax()]}
            | {f"p_{name}": probability for name, probability in zip(classes, probabilities.tolist(), strict=True)}
            for result in results
            for patient, fold, label, probabilities in zip(
                result.patients,
                result.predictions.folds,
                result.predictions.labels,
                result.predictions.probabilities,
                strict=True,
            )
        ],
    )
    write_csv(f"{output}/results.csv", [row for result in results for row in result_rows(result)])


def result_rows(result: Result) -> list[dict]:
    """A model's rows of `results.csv`."""
    return [
        {"model": result.name, "inputs": "+".join(result.card.settings.inputs), **asdict(estimate)}
        | {"note": "; ".join(filter(None, [estimate.note, "synthetic data" * result.card.synthetic]))}
        for estimate in result.estimates
    ]
