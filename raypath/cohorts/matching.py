"""Finds the patient of each file, and decides whether the file belongs in the cohort."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from raypath.cohorts import tcga
from raypath.cohorts.account import Account, Reason
from raypath.cohorts.folders import PARTIAL, File, is_kind, stem
from raypath.cohorts.records import Mention, Records
from raypath.errors import InputError, Problems
from raypath.storage import files
from raypath.tables.cell_text import folded

_MADE_FROM_SLIDES = ("slide", "features")


class Matcher:
    """Finds the patient of a file, or of a slide that a split file names."""

    def __init__(self, records: Records, id_pattern: str | None) -> None:
        self.records = records
        try:
            self._pattern = re.compile(id_pattern) if id_pattern else None
        except re.error as error:
            raise InputError(f"--id-pattern '{id_pattern}' is no regular expression ({error}). Correct it.") from None

    def mention(self, path: str) -> Mention | None:
        """Returns the slide table's row for a file, if any. STAMP's tables name a TCGA slide without its UUID."""
        slide = tcga.slide_in(stem(path))
        by_barcode = self.records.slides.get(folded(slide.barcode)) if slide else None
        return self.records.slides.get(folded(stem(path)), by_barcode)

    def patients(self, path: str, kind: str = "slide") -> list[str]:
        """Returns the patients in the tables that a path could belong to.

        A report or an image may be named after its slide or its patient, and a slide's id may also be a patient's.
        """
        mention = self.mention(path)
        by_id = self._patients_by_id(path)
        if not mention:
            return by_id
        if kind in _MADE_FROM_SLIDES:
            return [mention.patient]
        if by_id and self._pattern:
            return by_id
        return sorted({mention.patient, *by_id})

    def _patients_by_id(self, path: str) -> list[str]:
        """Returns the patients whose id is in a path: by the pattern, as a TCGA barcode, or as a name or folder."""
        patients = self.records.patients
        if self._pattern:
            match = self._pattern.search(path)
            group = 1 if self._pattern.groups else 0
            ids = [match[group] or ""] if match else []
        elif case := tcga.case_in(PurePosixPath(path).name):
            ids = [case]
        else:
            name = stem(path)
            ids = [name, *PurePosixPath(path).parent.parts]
            if folded(name) not in patients:
                ids += [name[: separator.start()] for separator in re.finditer(r"[\W_]", name)]
        return sorted({patients[key] for key in map(folded, ids) if key in patients})


def match_files(
    input_files: Sequence[File], matcher: Matcher, unwanted: Collection[str], account: Account
) -> dict[str, list[File]]:
    """Returns each patient's files. `unwanted` names the kinds of TCGA slide to leave out: frozen, normal."""
    with_named_slides = {mention.patient for mention in matcher.records.slides.values()}
    files_by_patient: dict[str, list[File]] = {}
    for file in input_files:
        patients = matcher.patients(file.path.removesuffix(PARTIAL), file.kind)
        objection = (
            _unwanted_reason(file.name, unwanted)
            or _unfinished_reason(file, matcher.records)
            or _unmatched_reason(patients)
        )
        listed_slides_only = file.kind in _MADE_FROM_SLIDES and with_named_slides.intersection(patients)
        if not objection and listed_slides_only and not matcher.mention(file.path):
            objection = "orphan", "the tables name other slides of this patient, but not this one"
        if objection:
            account.leave_out(*objection, patient=patients[0] if len(patients) == 1 else "", source=file.uri)
        else:
            files_by_patient.setdefault(patients[0], []).append(file)
    _list_missing(input_files, matcher, unwanted, account)
    problems = Problems()
    distinct = {
        patient: _without_copies(patient, patient_files, matcher, account, problems)
        for patient, patient_files in files_by_patient.items()
    }
    problems.raise_any()
    return distinct


def _unwanted_reason(name: str, unwanted: Collection[str]) -> tuple[Reason, str] | None:
    """Returns why a file is left out, if its barcode marks an unwanted kind of TCGA slide."""
    slide = tcga.slide_in(name)
    if slide and slide.normal and "normal" in unwanted:
        return "normal", "its barcode marks normal tissue; see --normal"
    if slide and slide.frozen and "frozen" in unwanted:
        return "frozen", "its barcode marks a frozen section; see --frozen"
    return None


def _unfinished_reason(file: File, records: Records) -> tuple[Reason, str] | None:
    """Returns why a file is left out, if it is a broken link or an incomplete download."""
    if file.size_bytes is None:
        return "missing", "it is a link to nothing"
    if file.path.endswith(PARTIAL):
        return "incomplete", "its download has not ended"
    listed = records.downloads.get(file.name)
    if listed and listed.size_bytes not in (None, file.size_bytes):
        return "incomplete", f"it has {file.size_bytes:,} bytes, not the {listed.size_bytes:,.0f} of {listed.place}"
    return None


def _unmatched_reason(patients: list[str]) -> tuple[Reason, str] | None:
    """Returns why a file is left out, unless exactly one patient matches it."""
    if not patients:
        return "orphan", "its path holds no id of the tables; see --id-pattern"
    if len(patients) > 1:
        return "ambiguous", f"it could belong to {' or '.join(map(repr, patients))}; see --id-pattern"
    return None


def _list_missing(input_files: Sequence[File], matcher: Matcher, unwanted: Collection[str], account: Account) -> None:
    """Lists the files that the tables name and that no folder of their kind holds."""
    kinds = {file.kind for file in input_files}
    names = {file.name for file in input_files}
    absent: list[tuple[Mention, str]] = []
    for name, mention in matcher.records.downloads.items():
        if name not in names:
            absent += [(mention, kind) for kind in kinds if is_kind(name, kind)]
    for kind in kinds:
        present = {matcher.mention(file.name) for file in input_files if file.kind == kind}
        for mention in matcher.records.slides.values():
            if mention in present:
                continue
            if kind in _MADE_FROM_SLIDES or (is_kind(mention.name, kind) and not is_kind(mention.name, "slide")):
                absent.append((mention, kind))
    for mention, kind in absent:
        missing: tuple[Reason, str] = "missing", f"{mention.place} names it, but no {kind} folder holds it"
        reason, detail = _unwanted_reason(mention.name, unwanted) or missing
        account.leave_out(reason, detail, patient=mention.patient, source=mention.name)


def _without_copies(
    patient: str, patient_files: list[File], matcher: Matcher, account: Account, problems: Problems
) -> list[File]:
    """Keeps one of a file's copies. Names such as `1.png` may recur in other folders without being copies."""
    kept: dict[tuple[str, str, str], File] = {}
    for file in patient_files:
        name = folded(stem(file.name))
        name_identifies_patient = folded(patient) in name or matcher.mention(file.name)
        folder = "" if name_identifies_patient else file.uri.rpartition("/")[0]
        first = kept.setdefault((file.kind, name, folder), file)
        if first is file:
            continue
        if file.kind not in _MADE_FROM_SLIDES and first.name == file.name and not _same_bytes(first, file):
            kept[file.kind, name, file.uri] = file
        elif (first.name, first.size_bytes) == (file.name, file.size_bytes):
            account.leave_out("duplicate", f"it has the name and size of {first.uri}", patient=patient, source=file.uri)
        else:
            problems.append(
                f"{file.uri}: it is called like {first.uri}, but differs in size or format. "
                "Move or rename one, or name a folder that holds only one."
            )
    return list(kept.values())


def _same_bytes(first: File, second: File) -> bool:
    """Compares two files' contents. Sizes are not enough, since one camera's uncompressed images all have one size."""
    return first.size_bytes == second.size_bytes and files.read_bytes(first.uri) == files.read_bytes(second.uri)
