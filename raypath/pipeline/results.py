"""From finished fits to each model's scores, and the planned comparisons between them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations, compress

import numpy as np
from scipy import stats

from raypath.evaluation.cell_metrics import CellPredictions
from raypath.evaluation.comparisons import differences, holm
from raypath.evaluation.intervals import Bootstrap, Estimate
from raypath.evaluation.metrics import METRICS, Predictions
from raypath.models.base import Curves
from raypath.models.bundle import Card
from raypath.models.fits import Fit
from raypath.models.importance import MEASURES, columns_of
from raypath.pipeline.bench import Bench
from raypath.pipeline.output import Output
from raypath.study.lineup import Contender
from raypath.study.settings import Study


@dataclass(frozen=True)
class CellResult:
    """The test patients who have cells, their cells' scores, and the threshold of each one's fold."""

    patients: list[str]
    predictions: CellPredictions
    bootstrap: Bootstrap
    thresholds: np.ndarray


@dataclass(frozen=True)
class Importance:
    """A row of `importance.csv`: how much a measure rises when a column is shuffled, over `n` test patients."""

    input: str
    column: str
    measure: str
    rise: float
    low: float
    high: float
    n: int


@dataclass(frozen=True)
class Result:
    """One model: what it said of each test patient, and how well it did.

    Attributes:
        cards: Each fold's description.
        folder: Where it is saved. A control or a misaligned form is not.
        blind: How many test patients had none of its inputs.
        cells: What it said of their cells, if it scores cells.
        importance: What its table columns are worth, the most first.
    """

    contender: Contender
    cards: dict[str, Card]
    folder: str | None
    patients: list[str]
    bootstrap: Bootstrap
    estimates: list[Estimate]
    curves: dict[str, Curves]
    blind: int
    cells: CellResult | None
    importance: list[Importance]

    @property
    def name(self) -> str:
        return self.contender.name

    @property
    def inputs(self) -> str:
        return "+".join(self.contender.settings.inputs)

    @property
    def predictions(self) -> Predictions:
        return self.bootstrap.predictions

    @property
    def caveat(self) -> str:
        """What must be said beside its scores."""
        lacked = f"{self.blind} of {len(self.patients)} test patients have no {self.inputs.replace('+', ' or ')}"
        return f"{lacked}, and were given the training class shares" if self.blind else ""

    def is_registered(self, study: Study) -> bool:
        """Whether it is saved, and may go to MLflow."""
        return bool(self.folder) and all(study.registers(card.settings) for card in self.cards.values())

    def score(self, metric: str) -> float:
        """A metric's value."""
        return float(self.bootstrap.values[metric])


@dataclass(frozen=True)
class Comparison:
    """A row of `comparisons.csv`. `p` is corrected within its question and metric."""

    model: str
    against: str
    metric: str
    difference: float
    low: float
    high: float
    p: float
    p_uncorrected: float
    question: str
    note: str


def collect(bench: Bench, contender: Contender, fits: Sequence[Fit]) -> Result:
    """Saves the model that a finished fit per fold makes up, and scores it."""
    cohort, study = bench.prepared.plan.cohort, bench.prepared.plan.study
    folder, blind = None, 0
    if contender.role in ("asked", "single"):
        folds = {fit.fold.name: (fit.card, fit.folder) for fit in fits}
        folder = Output(study.output).save_model(contender.name, folds)
    if contender.settings.inputs:
        blind = sum(not bench.patients[p].has_any(fit.card.settings.inputs) for fit in fits for p in fit.fold.test)
    found = {fit.fold.name: fitted for fit in fits if (fitted := fit.result())}
    patients = [patient for fit in fits for patient in fit.fold.test]
    predictions = Predictions(
        labels=np.array([cohort.labels[patient] for patient in patients]),
        probabilities=np.concatenate([fitted.probabilities for fitted in found.values()]),
        folds=np.array([fit.fold.name for fit in fits for _ in fit.fold.test]),
        positive=cohort.positive,
    )
    bootstrap = Bootstrap(predictions, cohort.classes, study.seed)
    cards, curves = {fit.fold.name: fit.card for fit in fits}, {fold: fitted.curves for fold, fitted in found.items()}
    cells = _collect_cells(bench, fits, patients, predictions)
    return Result(
        contender, cards, folder, patients, bootstrap, bootstrap.estimates(), curves, blind, cells, _importance(fits)
    )


def _importance(fits: Sequence[Fit]) -> list[Importance]:
    by_column: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    for fit in fits:
        if (rises := fit.importance()) is not None:
            for column, own in zip(columns_of(fit.card), rises.swapaxes(0, 1), strict=True):
                by_column[column] += list(own[~np.isnan(own[:, 0])])
    rows = []
    for column, own in sorted(
        by_column.items(), key=lambda found: -np.sum(found[1], axis=0).flat[0] / max(len(found[1]), 1)
    ):
        for measure, rises in zip(MEASURES, np.transpose(own), strict=False):
            reach = stats.t.ppf(0.975, len(rises) - 1) * stats.sem(rises)
            rows.append(
                Importance(*column, measure, rises.mean(), rises.mean() - reach, rises.mean() + reach, len(rises))
            )
    return rows


def _collect_cells(
    bench: Bench, fits: Sequence[Fit], patients: list[str], predictions: Predictions
) -> CellResult | None:
    found = [cells for fit in fits if (cells := fit.cells())]
    counts = np.concatenate([cells["counts"] for cells in found] or [np.zeros(0)])
    if len(found) < len(fits) or not (has_cells := counts > 0).any():
        return None
    plan = bench.prepared.plan
    probabilities = np.vstack([cells["probabilities"] for cells in found])
    own = CellPredictions.of(predictions.among(has_cells), counts[has_cells], probabilities)
    thresholds = np.repeat([cells["threshold"] for cells in found], [len(cells["counts"]) for cells in found])
    bootstrap = Bootstrap(own.patients, plan.cohort.classes, plan.study.seed, own)
    return CellResult(list(compress(patients, has_cells)), own, bootstrap, thresholds[has_cells])


def compare_results(results: Mapping[str, Result], seed: int, *, of_cells: bool = False) -> list[Comparison]:
    """Asks four questions, each of pairs that were fixed before any score was seen."""
    bootstraps = {name: own.bootstrap for name, own in results.items()}
    if of_cells:
        bootstraps = {name: own.cells.bootstrap for name, own in results.items() if own.cells}
    asked, controls = (
        [name for name, own in results.items() if own.contender.role == role] for role in ("asked", "control")
    )
    pairs_by_question = {
        "fusion": [(name, single) for name in asked for single in results[name].contender.singles],
        "ranking": list(combinations(asked, 2)),
        "control": [(name, control) for name in asked for control in controls],
        "misalignment": [(name, own.contender.aligned) for name, own in results.items() if own.contender.aligned],
    }
    comparisons = []
    for question, pairs in pairs_by_question.items():
        found = [
            Comparison(
                model,
                against,
                **asdict(replace(own, note=joined(own.note, *_caveats(results[model], results[against])))),
                p_uncorrected=own.p,
                question=question,
            )
            for model, against in pairs
            if model in bootstraps
            and against in bootstraps
            and (not of_cells or results[model].inputs == results[against].inputs)
            for own in differences(bootstraps[model], bootstraps[against], seed)
        ]
        for metric in METRICS:
            family = [own for own in found if own.metric == metric]
            corrected = holm([own.p for own in family]).tolist()
            comparisons += [replace(own, p=p) for own, p in zip(family, corrected, strict=True)]
    return comparisons


def joined(*notes: str) -> str:
    """Those of the notes that say something, as one."""
    return "; ".join(filter(None, notes))


def _caveats(model: Result, against: Result) -> list[str]:
    """Reasons for a gap that are not the merit of the inputs or the model."""
    guessed = [f"{own.name} had to guess for {own.blind} of the patients" for own in (model, against) if own.blind]
    is_borrowed = against.contender.role == "single" and bool(against.contender.by_fold)
    return guessed + [f"{against.name} has the settings that were tuned for the fused model"] * is_borrowed
