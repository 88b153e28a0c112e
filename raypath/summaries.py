"""What each command prints when it ends."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from raypath import wording
from raypath.errors import RunError
from raypath.tables.cell_text import quoted
from raypath.terminal import out

if TYPE_CHECKING:
    from raypath.commands.check import Findings
    from raypath.commands.cohort import Built
    from raypath.commands.predict import Predicted
    from raypath.commands.tune import Tuned
    from raypath.evaluation.intervals import Estimate
    from raypath.experiment.preparation import Prepared
    from raypath.experiment.scoring.comparing import Comparison
    from raypath.experiment.scoring.results import Result
    from raypath.experiment.trained import Trained
    from raypath.study.selection import LeftOut

_SHOWN_METRICS = ("accuracy", "f1", "auc")


def print_list(console: Console, heading: str, lines: Sequence[str], most: int = 20) -> None:
    """Prints a heading over its lines, if there are any."""
    if lines:
        console.print(heading, style="bold")
        for line in lines[:most]:
            console.print(f"  {line}")
        if len(lines) > most:
            console.print(f"  … and {len(lines) - most} more")


def cohort_built(built: "Built") -> None:
    """Prints what a new cohort holds, and a few of each kind of thing that it leaves out."""
    classes = ", ".join(f"{name} {size}" for name, size in built.class_sizes.items())
    out.print(f"Wrote {built.uri}. {sum(built.class_sizes.values())} patients: {classes}.")
    for kind, (count, patients) in built.file_counts.items():
        out.print(f"{kind}: {count} files of {patients} patients.")
    for reason, count in Counter(entry.reason for entry in built.left_out).items():
        lines = [
            f"{omitted.source or omitted.patient}: {omitted.detail}"
            for omitted in built.left_out
            if omitted.reason == reason
        ]
        print_list(out, f"Left out as {reason} ({count}):", lines, most=3)
    if built.left_out:
        out.print(f"All of these are in {built.left_out_uri}.")
    print_list(out, "Notes:", built.notes)


def checked(findings: "Findings") -> None:
    """Prints all that `check` found except its problems."""
    if findings.class_sizes:
        classes = ", ".join(f"{name} {size}" for name, size in findings.class_sizes.items())
        out.print(f"{sum(findings.class_sizes.values())} patients: {classes}. Folds: {findings.folds}.")
    _print_left_out(findings.left_out)
    for name, summary in findings.inputs.items():
        out.print(f"{name}: " + "\n  ".join(summary.lines()))
    if findings.study:
        out.print(f"Models: {', '.join(model.name for model in findings.study.candidates)}")
    print_list(out, "Notes:", findings.notes)
    if not findings.problems:
        out.print("No problems found.")


def prepared(outcome: "Prepared") -> None:
    """Prints what became of the files, failures first."""
    print_list(out, "Failed:", [f"{entry.source} ({entry.patient}): {entry.reason}" for entry in outcome.failures])
    _print_left_out(outcome.plan.cohort.left_out)
    excluded = [entry for entry in outcome.ledger if entry.status == "excluded"]
    print_list(out, "Excluded:", [f"{entry.source} ({entry.patient}): {entry.reason}" for entry in excluded], most=5)
    for name, listing in outcome.plan.listings.items():
        entries = [entry for entry in outcome.ledger if entry.input == name]
        status_counts = Counter(entry.status for entry in entries)
        statuses = ", ".join(f"{count} {status}" for status, count in sorted(status_counts.items()))
        instances = sum(entry.instances for entry in entries)
        reused = sum(entry.reused for entry in entries)
        out.print(f"{name}: {statuses} ({reused} reused), {instances:,} instances")
        for remark in listing.recipe.remarks(outcome.manifests(name)):
            out.print(f"  {remark}")
    if ink := outcome.ink_by_class:
        out.print("Pen ink by class: " + ", ".join(f"{label} {share:.1%}" for label, share in ink.items()))
    if scans := outcome.scans:
        from raypath.cytology.filters import VERDICTS

        counts = ", ".join(f"{name} {sum(row[name] for row in scans):,}" for name in VERDICTS)
        out.print(f"Cells: {counts}. scans.csv has each patient's, and names their pictures.")
    if duplicates := outcome.duplicates:
        conflicts = [
            ", ".join(f"{patient} ({label})" for patient, label in group.labels.items())
            for group in duplicates
            if group.conflicts
        ]
        out.print(
            f"{len(duplicates)} groups of patients share identical content. No split parts them; see duplicates.csv."
        )
        print_list(out, f"In {len(conflicts)} of them the labels conflict, so at least one is wrong:", conflicts)
    out.print(f"Ledger: {outcome.plan.study.output}/ledger.csv")


def trained(outcome: "Trained") -> None:
    """Prints what was lost, then the scores and the verdict."""
    from raypath.pages.report.concerns import failing_groups

    study = outcome.study
    print_list(out, "Not scored, having no usable input:", outcome.unscored)
    prepared(outcome.prepared)
    print_list(out, "Models that failed:", [f"{name}: {reason}" for name, reason in outcome.failed_models.items()])
    print_list(out, "Notes:", outcome.notes)

    results = list(outcome.results.values())
    synthetic = " (synthetic data)" if study.synthetic else ""
    metric = wording.metric_in_text(study.metric)
    cell_results = [(result, result.cells) for result in results if result.cells]
    if cell_results:
        _, first_cells = cell_results[0]
        title = f"{study.name}: {len(first_cells.predictions.probabilities):,} test cells, 95% intervals over patients"
        cell_estimates = [(result, cells.bootstrap.estimates()) for result, cells in cell_results]
        _print_scores(title + synthetic, cell_estimates, study.metric)
        _print_gains(f"cells' {metric}", outcome.cell_comparisons, study.metric)
    title = f"{study.name}: {len(results[0].patients)} test patients, 95% intervals"
    if study.repeats > 1:
        title += f", mean of {study.repeats} repeats"
    _print_scores(title + synthetic, [(result, result.estimates) for result in results], study.metric)
    _print_gains(metric, outcome.comparisons, study.metric)
    lead = outcome.leading_result
    print_list(out, f"{lead.name} does clearly worse in these groups (subgroups.csv):", failing_groups(outcome, lead))
    with_importance = [result for result in results if result.importance]
    if with_importance:
        first = with_importance[0]
        rises = [
            f"{row.column}: {_signed(row.rise, row.low, row.high)}" for row in first.importance if row.measure == "loss"
        ]
        print_list(out, f"Rise in {first.name}'s loss when a column is shuffled (importance.csv):", rises, most=5)
    for verdict in filter(None, (outcome.verdict, outcome.cell_verdict)):
        out.print(f"{verdict.answer}: {verdict.evidence}", style="bold")
        for sentence in (*verdict.checks, *verdict.caveats):
            out.print(f"  {sentence}")
    if study.synthetic:
        out.print("This data is synthetic: the scores show that the pipeline works, and nothing about any disease.")
    tables = "results.csv, cell_results.csv" if cell_results else "results.csv"
    out.print(f"Results: {study.output}/{tables} and comparisons.csv")
    out.print(f"Report: {outcome.report}")
    out.print(f"MLflow: {outcome.tracking}")


def tuned(outcome: "Tuned") -> None:
    """Prints the comparison, then what each fold chose."""
    trained(outcome.trained)
    study = outcome.trained.study
    failed = [
        f"fold {trial.fold}, trial {trial.number}: {trial.error}"
        for trial in outcome.trials
        if trial.status == "failed"
    ]
    print_list(out, "Trials that failed:", failed)
    winners = []
    for fold, winning_trial in outcome.winners.items():
        values = ", ".join(_setting(key, value) for key, value in winning_trial.values.items())
        winners.append(f"fold {fold}: {values}")
    print_list(out, f"{outcome.model} is each fold's best on its validation patients:", winners)
    status_counts = Counter(trial.status for trial in outcome.trials)
    statuses = ", ".join(f"{count} {status}" for status, count in status_counts.items())
    out.print(f"Trials: {statuses} ({outcome.reused_trials} reused), in {study.output}/trials.csv")
    if winner := outcome.trained.results.get(outcome.model):
        address = f"models:/{study.name}-{winner.name}@best" if winner.is_registered(study) else winner.folder
        out.print(f"Winner: {address}")


def predicted(outcome: "Predicted") -> None:
    """Prints what was lost or looks wrong, then the calls and any scores."""
    card, answers = outcome.card, outcome.answers
    failed_entries = [entry for entry in outcome.ledger if entry.status == "failed"]
    failures = [f"{entry.source} ({entry.patient}): {entry.reason}" for entry in failed_entries]
    print_list(out, "Failed:", failures)
    unscored = [
        f"{answer.patient.id}: {'; '.join(answer.reasons)}" for answer in answers if answer.probabilities is None
    ]
    print_list(out, "Not predicted, having no usable input:", unscored)
    flagged = [f"{answer.patient.id}: {'; '.join(answer.flags)}" for answer in answers if answer.flags]
    print_list(out, "Unlike the training data:", flagged)
    seen = [answer.patient.id for answer in answers if answer.trained_on]
    print_list(
        out, f"The model was trained on these {len(seen)} ids or their files, so no score counts them:", seen, 10
    )
    print_list(out, "Notes:", outcome.notes)
    calls = Counter(
        card.classes[answer.probabilities.argmax()] for answer in answers if answer.probabilities is not None
    )
    counts = ", ".join(f"{name} {calls[name]}" for name in card.classes)
    out.print(f"{card.settings.name} predicted {calls.total()} of {len(answers)} patients: {counts}.")
    if incomplete := sum(answer.probabilities is not None and bool(answer.reasons) for answer in answers):
        out.print(f"{incomplete} of them lack an input or a file; the column `reason` says which.")
    if outcome.estimates:
        scores = [
            f"{wording.METRIC_NAMES[estimate.metric]} {_interval(estimate)}"
            for estimate in outcome.estimates
            if estimate.metric in _SHOWN_METRICS
        ]
        out.print(f"On {outcome.estimates[0].n} new patients with labels, with 95% intervals: {', '.join(scores)}.")
    if card.synthetic:
        out.print("This model was trained on synthetic data, and says nothing about any disease.")
    with_results = ", with results.csv" if outcome.estimates else ""
    out.print(f"Predictions: {outcome.out}/predictions.csv{with_results}")
    if outcome.pages:
        out.print(f"Case pages: {len(outcome.pages)} in {outcome.out}/cases")


def registered(folder: str) -> None:
    """Prints the transform that `register` wrote, or raises a RunError if the images did not match."""
    from raypath.storage import files
    from raypath.study.fields import output_folder

    transform = files.read_json(f"{output_folder(folder)}/transform.json")
    if not transform["ok"]:
        raise RunError(f"{transform['message']} The best try is {folder}/overlay.png.")
    pose = f"turned by {transform['angle_deg']:.1f}°, at a scale of {transform['scale']:.4g}"
    if transform["mirrored"]:
        pose = f"mirrored, {pose}"
    out.print(f"Matched with confidence {transform['confidence']:.1f}: {pose}.")
    matched_by, error_px = transform["matched_by"], transform["error_px"]
    out.print(f"By its {matched_by}, most tissue is placed within {error_px:.1f} fixed pixels.")
    for name in ("fixed", "moving"):
        if transform[name]["planes"] > 1:
            out.print(f"Of the {name} file's {transform[name]['planes']} focal planes, the middle one was used.")
    out.print(f"Transform: {folder}/transform.json, with overlay.png")


def _print_left_out(left_out: "LeftOut") -> None:
    if sentence := left_out.describe():
        out.print(sentence)
    if left_out.unlabelled:
        out.print(f"  No label: {quoted(left_out.unlabelled)}")


def _print_scores(title: str, rows: Sequence[tuple["Result", list["Estimate"]]], metric: str) -> None:
    """Prints a table with a row of scores for each model."""
    metrics = dict.fromkeys([*_SHOWN_METRICS, metric])
    headings = ("Model", "Inputs", *(wording.METRIC_NAMES[name] for name in metrics))
    table = Table(*headings, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for result, estimates in rows:
        by_metric = {estimate.metric: estimate for estimate in estimates}
        table.add_row(result.name, result.inputs, *(_interval(by_metric[name]) for name in metrics))
    out.print()
    # A narrow terminal or a log may wrap lines, but must not cut names and numbers short.
    Console(markup=False, highlight=False, emoji=False, width=max(out.width, 200)).print(table)


def _print_gains(measure: str, comparisons: Sequence["Comparison"], metric: str) -> None:
    """Prints each fused model's gain in one metric over each of its rivals."""
    gains = []
    for comparison in comparisons:
        if (comparison.question, comparison.metric) == ("fusion", metric):
            difference = _signed(comparison.difference, comparison.low, comparison.high)
            gain = f"{comparison.model} against {comparison.against}: {difference}"
            gains.append("; ".join(filter(None, [f"{gain}, p = {comparison.p:.2g}", comparison.note])))
    print_list(out, f"What fusion adds to {measure} (paired, Holm-corrected):", gains)


def _setting(key: str, value: object) -> str:
    """Formats `key=value`, with three significant digits for a float."""
    return f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"


def _signed(difference: float, low: float, high: float) -> str:
    """Formats a signed difference with its interval."""
    return f"{wording.decimal(difference, signed=True)} ({wording.interval(low, high, signed=True)})"


def _interval(estimate: "Estimate") -> str:
    """Formats an estimate's value with its interval."""
    if math.isnan(estimate.value):
        return "undefined"
    return f"{estimate.value:.3f} ({estimate.low:.2f}–{estimate.high:.2f})"
