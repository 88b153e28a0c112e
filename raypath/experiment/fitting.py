"""Fits a study's models, then scores, compares and judges them. It writes nothing but the fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from raypath.errors import RunError
from raypath.evaluation.resampling import FEWEST_RESAMPLED_HOSPITALS
from raypath.experiment.backend import Backend
from raypath.experiment.experiment import Experiment
from raypath.experiment.scoring.comparing import Comparison, compare_results
from raypath.experiment.scoring.results import Result, collect
from raypath.experiment.scoring.shortcuts import (
    UnseenHospitals,
    hospital_check,
    plan_unseen_hospitals,
    presence_check,
    telling_shortcuts,
)
from raypath.experiment.scoring.verdict import Check, Design, Scoreboard, Shortcut, Verdict, fusion_verdict
from raypath.models.fits import Fit
from raypath.study.candidates import Candidate
from raypath.wording import counted


@dataclass(frozen=True)
class Outcome:
    """How a study's models did.

    Attributes:
        results: By model.
        failed_models: Why each model that has no result failed.
        comparisons: The rows of `comparisons.csv`.
        cell_comparisons: Those of `cell_comparisons.csv`.
        unseen_hospitals: The plain models with hospitals held out, if the study's own folds do not hold them out.
        verdict: Whether fusion helps.
        cell_verdict: The same for single cells, if a fused model scores them.
        reused_fits: How many fits an earlier run had finished.
    """

    results: dict[str, Result]
    failed_models: dict[str, str]
    comparisons: list[Comparison]
    cell_comparisons: list[Comparison]
    unseen_hospitals: UnseenHospitals | None
    verdict: Verdict
    cell_verdict: Verdict | None
    reused_fits: int


def fit_and_score(experiment: Experiment, candidates: Sequence[Candidate], backend: Backend) -> Outcome:
    """Fits what is not fitted yet, all in one call of the backend.

    Raises:
        RunError: Only controls could be fitted.
    """
    study = experiment.study
    candidates = [model for model in candidates if _applies(model, experiment)]
    unseen = plan_unseen_hospitals(experiment, candidates)
    fits = _fits(experiment, candidates)
    unseen_fits = _fits(unseen.experiment, unseen.candidates) if unseen and unseen.experiment else {}
    planned = [fit for by_fold in (*fits.values(), *unseen_fits.values()) for fit in by_fold]
    distinct = {part.folder: part for fit in planned for part in fit.with_members()}
    to_do = sorted((fit for fit in distinct.values() if fit.result() is None), key=lambda fit: bool(fit.members))
    errors = backend.run_fits(to_do, experiment.patients, study.compute) if to_do else {}

    failed = _failures(fits, errors)
    if all(model.name in failed or model.role == "control" for model in candidates):
        raise RunError("\n".join(f"{name} could not be fitted: {reason}" for name, reason in failed.items()))
    results = {
        model.name: collect(experiment, model, fits[model.name]) for model in candidates if model.name not in failed
    }
    if unseen and unseen.experiment and not _failures(unseen_fits, errors):
        found = {model.name: collect(unseen.experiment, model, unseen_fits[model.name]) for model in unseen.candidates}
        unseen = replace(unseen, results=found, comparisons=compare_results(found, study.seed))

    comparisons = compare_results(results, study.seed)
    scores = {name: result.score(study.metric) for name, result in results.items()}
    board = Scoreboard(candidates, study.metric, scores, comparisons)
    design = _design(experiment, board, results, unseen)
    cell_comparisons = compare_results(results, study.seed, of_cells=True)
    return Outcome(
        results,
        failed,
        comparisons,
        cell_comparisons,
        unseen,
        verdict=fusion_verdict(board, design),
        cell_verdict=_cell_verdict(replace(board, comparisons=cell_comparisons), results, design),
        reused_fits=len(distinct) - len(to_do),
    )


def _applies(model: Candidate, experiment: Experiment) -> bool:
    """Whether a model is worth fitting. A control is not if the study's design leaves it nothing to know."""
    if model.settings.model == "site_only":
        return experiment.tests_known_hospitals
    if model.settings.model == "presence_only":
        return len({frozenset(patient.bags) for patient in experiment.patients.values()}) > 1
    return True


def _fits(experiment: Experiment, candidates: Sequence[Candidate]) -> dict[str, list[Fit]]:
    return {
        model.name: [
            experiment.fit(model.by_fold.get(fold.key, model.settings).renamed(model.name), fold)
            for fold in experiment.folds
        ]
        for model in candidates
    }


def _failures(fits: Mapping[str, Sequence[Fit]], errors: Mapping[str, str]) -> dict[str, str]:
    return {name: errors[fit.folder] for name, by_fold in fits.items() for fit in by_fold if fit.folder in errors}


def _design(
    experiment: Experiment, board: Scoreboard, results: Mapping[str, Result], unseen: UnseenHospitals | None
) -> Design:
    shortcuts, model = telling_shortcuts(results), board.judged
    checks: dict[Shortcut, Check] = {}
    if unseen:
        checks["hospital"] = hospital_check(unseen, board)
    if model:
        # A fused model also gains if its rivals had to guess for some patients, even from two copies of one input.
        may_only_cover_more = board.tone(model) == "good" and any(results[g.against].blind for g in board.gains(model))
        if "presence" in shortcuts or may_only_cover_more:
            checks["presence"] = presence_check(experiment, board, model, results)
    if not experiment.tests_unseen_hospitals:
        return Design(len(experiment.repeats), "", shortcuts, checks)
    tested = {experiment.patients[patient].site for fold in experiment.folds for patient in fold.test}
    caveats = []
    if len(tested) < FEWEST_RESAMPLED_HOSPITALS:
        caveats.append(
            f"With {counted(len(tested), 'test hospital')}, this cannot tell how the gain varies between hospitals."
        )
    return Design(len(experiment.repeats), "on unseen hospitals", shortcuts, checks, caveats)


def _cell_verdict(board: Scoreboard, results: Mapping[str, Result], design: Design) -> Verdict | None:
    """The checks were made on patients, so for cells a shortcut stays unchecked."""
    if not any(comparison.question == "fusion" for comparison in board.comparisons):
        return None
    scores = {
        name: float(result.cells.bootstrap.values[board.metric]) for name, result in results.items() if result.cells
    }
    candidates = [model for model in board.candidates if model.name in scores]
    scope = " ".join(filter(None, ["for single cells", design.scope]))
    return fusion_verdict(replace(board, candidates=candidates, scores=scores), replace(design, scope=scope, checks={}))
