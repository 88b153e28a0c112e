"""`raypath check`: every problem that tables and file headers show, and what the study will cost."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

from raypath.errors import InputError, Problems, StorageError, reason_for
from raypath.experiment.output.claim import check_output
from raypath.experiment.plan import check_backbones, draft_plan
from raypath.inputs.base import BagRequest, Failure, Workload
from raypath.inputs.gathering import look_up
from raypath.inputs.listing import FileListing, Listing
from raypath.inputs.report.recipe import ReportRecipe
from raypath.inputs.report.textract_jobs import TextractDocument
from raypath.reports.masking.mask import given_terms
from raypath.storage.bags import StoredBag
from raypath.study.cohort import Cohort
from raypath.study.loading import StudyLike, load_study
from raypath.study.selection import LeftOut
from raypath.study.settings import Study
from raypath.study.space import Space
from raypath.study.splits import thin_classes
from raypath.tables.table import read_table
from raypath.terminal import progress_bar

_LookedUp = Sequence[StoredBag | BagRequest | Failure]


@dataclass(frozen=True)
class InputSummary:
    """One input: how many patients have it, how many of its files are still to do, and what that will take."""

    patients: int
    files: int = 0
    prepared: int = 0
    workload: Workload = field(default_factory=Workload)
    mask_terms: tuple[str, ...] | None = None
    columns: tuple[int, int] | None = None  # numeric, categorical
    textract_pages: int | None = None  # that would be sent and paid for


@dataclass
class Findings:
    """What `check` found. The study can run whole only if there are no `problems`."""

    study: Study | None = None
    problems: Problems = field(default_factory=Problems)
    notes: list[str] = field(default_factory=list)
    class_sizes: dict[str, int] = field(default_factory=dict)
    left_out: LeftOut = field(default_factory=LeftOut)
    folds: int = 0
    inputs: dict[str, InputSummary] = field(default_factory=dict)


def check(study: StudyLike, *overrides: str) -> Findings:
    """Checks a study without starting Ray or writing to its output. Encoders that are missing are downloaded."""
    findings = Findings()
    try:
        given, study = study, load_study(study, overrides)
        findings.study = study
        table = read_table(study.cohort, study.patient)
    except InputError as error:
        return Findings(problems=Problems(error.problems))
    check_backbones(study, findings.problems)
    if study.tune:
        with findings.problems.gathered():
            Space(given, overrides)
    draft = draft_plan(study, table, findings.problems)
    cohort = draft.cohort
    if cohort:
        findings.left_out = cohort.left_out
        sizes = Counter(cohort.labels.values())
        findings.class_sizes = {name: sizes[label] for label, name in enumerate(cohort.classes)}
    if cohort and draft.folds:
        findings.folds, findings.notes = len(draft.folds), thin_classes(draft.folds, cohort)
    with findings.problems.gathered():
        check_output(study, cohort.classes if cohort else ())
    for name, listing in draft.listings.items():
        try:
            stored = look_up(listing, study.store) if isinstance(listing, FileListing) else []
            findings.inputs[name] = _summary(name, listing, stored, findings.problems)
            if cohort and isinstance(listing, FileListing):
                _check_masking(name, listing, stored, cohort, findings)
        except StorageError as error:  # which each further file would only repeat
            findings.problems.append(str(error))
            break
    return findings


def _summary(name: str, listing: Listing, stored: _LookedUp, problems: Problems) -> InputSummary:
    if not isinstance(listing, FileListing):
        return InputSummary(len(listing.rows), columns=(len(listing.recipe.numeric), len(listing.recipe.categorical)))
    recipe, workloads, prepared = listing.recipe, [Workload()], 0
    reports = recipe if isinstance(recipe, ReportRecipe) else None
    unpaid: dict[str, int] = {}
    with progress_bar(f"{name}: reading headers", len(listing.sources)) as show:
        for done, (source, found) in enumerate(zip(listing.sources, stored, strict=True), 1):
            if isinstance(found, Failure):
                problems.append(f"{source.uri}: {found.reason}")
            elif not isinstance(found, BagRequest):
                prepared += 1
            else:
                try:
                    workloads.append(recipe.inspect(source))
                    if reports and reports.sends(source):
                        parcel = TextractDocument.of(found)
                        unpaid[parcel.digest] = parcel.unpaid_pages()
                except StorageError:
                    raise
                except Exception as error:  # noqa: BLE001  One file must not hide the others' problems.
                    problems.append(f"{source.uri}: {reason_for(error)}")
            show(done)
    return InputSummary(
        patients=len({source.patient for source in listing.sources}),
        files=len(listing.sources),
        prepared=prepared,
        workload=Workload(*map(sum, zip(*map(astuple, workloads), strict=True))),
        mask_terms=_what_is_masked(reports) if reports and reports.settings.mask else None,
        textract_pages=sum(unpaid.values()) if reports and reports.settings.ocr == "textract" else None,
    )


def _check_masking(name: str, listing: FileListing, stored: _LookedUp, cohort: Cohort, findings: Findings) -> None:
    """Checks the masked reports whose text can be had without OCR, and notes how many others there are."""
    recipe = listing.recipe
    if not (isinstance(recipe, ReportRecipe) and recipe.settings.mask):
        return
    from raypath.experiment.audits.masking_check import (  # SciPy's statistics are slow to import
        check_masking,
        masking_problems,
    )

    texts: dict[str, list[str]] = {}
    unread = 0
    with progress_bar(f"{name}: checking masking", len(listing.sources)) as show:
        for done, (source, found) in enumerate(zip(listing.sources, stored, strict=True), 1):
            text = _masked_text(recipe, found)
            if text is None:
                unread += 1
            elif text:
                texts.setdefault(source.patient, []).append(text)
            show(done)
    labels = [cohort.labels[patient] for patient in texts]
    masking = check_masking(recipe.settings, map("\n".join, texts.values()), labels)
    findings.problems += masking_problems({name: masking}, cohort.classes)
    if unread:
        findings.notes.append(
            f"{name}: {unread:,} of {len(listing.sources):,} reports have not been read yet. Whether they still state "
            "the label after masking is checked after reading, by `prepare`, `train` or `tune`."
        )


def _masked_text(recipe: ReportRecipe, found: StoredBag | BagRequest | Failure) -> str | None:
    """A report's masked text, "" if no model would get it, or None if it needs OCR."""
    if isinstance(found, Failure):
        return ""
    try:
        if isinstance(found, BagRequest):
            return recipe.text_without_ocr(found)
        return found.read_text() if found.manifest.status == "done" else ""
    except StorageError:
        raise
    except Exception:  # noqa: BLE001  Reading its header has already put a bad file among the problems.
        return ""


def _what_is_masked(recipe: ReportRecipe) -> tuple[str, ...]:
    scales = [f"any {scale}" for scale in recipe.masking.scales]
    return (*scales, *sorted(given_terms(recipe.settings.mask_terms).union(recipe.terms)))
