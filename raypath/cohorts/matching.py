"""Whose each file is, and whether it belongs in the cohort."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from raypath.cohorts import tcga
from raypath.cohorts.account import Account, Reason
from raypath.cohorts.folders import PARTIAL, File, is_kind, stem
from raypath.cohorts.records import Mention, Records
from raypath.errors import InputError, Problems
from raypath.storage import files
from raypath.tables.table import folded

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
        """The slide table's row for a file. STAMP's tables name a TCGA slide without its UUID."""
        slide = tcga.slide_in(stem(path))
        by_barcode = self.records.slides.get(folded(slide.barcode)) if slide else None
        return self.records.slides.get(folded(stem(path)), by_barcode)

    def patients(self, path: str, kind: str = "slide") -> list[str]:
        """The tables' patients that a path could belong to.

        A report or an image may be named after its slide or its patient, and one's id may be the other's.
        """
        mention, by_id = self.mention(path), self._by_id(path)
        if mention and kind in _MADE_FROM_SLIDES:
            return [mention.patient]
        return by_id if not mention or (by_id and self._pattern) else sorted({mention.patient, *by_id})

    def _by_id(self, path: str) -> list[str]:
        known = self.records.patients
        if self._pattern:
            found = self._pattern.search(path)
            ids = [found[min(1, self._pattern.groups)] or ""] if found else []
        elif case := tcga.case_in(PurePosixPath(path).name):
            ids = [case]
        else:
            name = stem(path)
            starts = [] if folded(name) in known else [name[: end.start()] for end in re.finditer(r"[\W_]", name)]
            ids = [name, *starts, *PurePosixPath(path).parent.parts]
        return sorted({known[folded(own)] for own in ids if folded(own) in known})


def match_files(
    found: Sequence[File], matcher: Matcher, unwanted: Collection[str], account: Account
) -> dict[str, list[File]]:
    """Each patient's files. `unwanted` names the kinds of TCGA slide to leave out: frozen, normal."""
    with_named_slides = {mention.patient for mention in matcher.records.slides.values()}
    owned: dict[str, list[File]] = {}
    for file in found:
        patients = matcher.patients(file.path.removesuffix(PARTIAL), file.kind)
        objection = _unwanted(file.name, unwanted) or _unfinished(file, matcher.records) or _unowned(patients)
        listed_slides_only = file.kind in _MADE_FROM_SLIDES and with_named_slides.intersection(patients)
        if not objection and listed_slides_only and not matcher.mention(file.path):
            objection = "orphan", "the tables name other slides of this patient, but not this one"
        if objection:
            account.leave(*objection, patient=patients[0] if len(patients) == 1 else "", source=file.uri)
        else:
            owned.setdefault(patients[0], []).append(file)
    _list_missing(found, matcher, unwanted, account)
    problems = Problems()
    distinct = {patient: _distinct(patient, own, matcher, account, problems) for patient, own in owned.items()}
    problems.raise_any()
    return distinct


def _unwanted(name: str, unwanted: Collection[str]) -> tuple[Reason, str] | None:
    slide = tcga.slide_in(name)
    if slide and slide.normal and "normal" in unwanted:
        return "normal", "its barcode marks normal tissue; see --normal"
    if slide and slide.frozen and "frozen" in unwanted:
        return "frozen", "its barcode marks a frozen section; see --frozen"
    return None


def _unfinished(file: File, records: Records) -> tuple[Reason, str] | None:
    if file.size_bytes is None:
        return "missing", "it is a link to nothing"
    if file.path.endswith(PARTIAL):
        return "incomplete", "its download has not ended"
    if (listed := records.downloads.get(file.name)) and listed.size_bytes not in (None, file.size_bytes):
        return "incomplete", f"it has {file.size_bytes:,} bytes, not the {listed.size_bytes:,.0f} of {listed.place}"
    return None


def _unowned(patients: list[str]) -> tuple[Reason, str] | None:
    if not patients:
        return "orphan", "its path holds no id of the tables; see --id-pattern"
    if len(patients) > 1:
        return "ambiguous", f"it could belong to {' or '.join(map(repr, patients))}; see --id-pattern"
    return None


def _list_missing(found: Sequence[File], matcher: Matcher, unwanted: Collection[str], account: Account) -> None:
    """Lists the files that the tables name and that no folder of their kind holds."""
    kinds, names = {file.kind for file in found}, {file.name for file in found}
    absent = [
        (mention, kind)
        for name, mention in matcher.records.downloads.items()
        for kind in kinds
        if is_kind(name, kind) and name not in names
    ]
    for kind in kinds:
        present = {matcher.mention(file.name) for file in found if file.kind == kind}
        absent += [
            (mention, kind)
            for mention in matcher.records.slides.values()
            if mention not in present
            and (kind in _MADE_FROM_SLIDES or (is_kind(mention.name, kind) and not is_kind(mention.name, "slide")))
        ]
    for mention, kind in absent:
        lacking: tuple[Reason, str] = "missing", f"{mention.place} names it, but no {kind} folder holds it"
        account.leave(*_unwanted(mention.name, unwanted) or lacking, patient=mention.patient, source=mention.name)


def _distinct(patient: str, own: list[File], matcher: Matcher, account: Account, problems: Problems) -> list[File]:
    """Keeps one of a file's copies. Names such as `1.png` may recur in other folders without being copies."""
    kept: dict[tuple[str, str, str], File] = {}
    for file in own:
        name = folded(stem(file.name))
        tells_whose = folded(patient) in name or matcher.mention(file.name)
        first = kept.setdefault((file.kind, name, "" if tells_whose else file.uri.rpartition("/")[0]), file)
        if first is file:
            continue
        if file.kind not in _MADE_FROM_SLIDES and first.name == file.name and not _same_bytes(first, file):
            kept[file.kind, name, file.uri] = file
        elif (first.name, first.size_bytes) == (file.name, file.size_bytes):
            account.leave("duplicate", f"it has the name and size of {first.uri}", patient=patient, source=file.uri)
        else:
            problems.append(
                f"{file.uri}: it is called like {first.uri}, but differs in size or format. "
                "Move or rename one, or name a folder that holds only one."
            )
    return list(kept.values())


def _same_bytes(one: File, other: File) -> bool:
    """One camera's uncompressed images all have one size."""
    return one.size_bytes == other.size_bytes and files.read_bytes(one.uri) == files.read_bytes(other.uri)
