"""Stratified splits of patients."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from raypath.errors import InputError
from raypath.study.cohort import Cohort
from raypath.study.settings import DEFAULT_FOLDS, Split
from raypath.study.site_splits import divide_sites
from raypath.study.tables import folded

_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Fold:
    """Three groups of patient ids with nobody in two of them."""

    name: str
    train: tuple[str, ...]
    val: tuple[str, ...]
    test: tuple[str, ...]

    def among(self, patients: Collection[str]) -> "Fold":
        """The fold without anybody else."""
        return Fold(
            self.name, *(tuple(p for p in group if p in patients) for group in (self.train, self.val, self.test))
        )

    def joining(self, leaders: Mapping[str, str]) -> "Fold":
        """The fold with some patients moved to wherever another is."""
        groups = [set(group) for group in (self.train, self.val, self.test)]
        everyone = sorted(set().union(*groups))
        return Fold(self.name, *(tuple(p for p in everyone if leaders.get(p, p) in group) for group in groups))


def make_folds(cohort: Cohort, split: Split, seed: int) -> list[Fold]:
    """Divides the cohort. No patient is tested twice, and every fold trains on every class."""
    rng = np.random.default_rng(seed)
    everyone = list(cohort.labels)
    given_val: list[str] = []
    count = split.folds or DEFAULT_FOLDS
    if split.column is not None:
        tests, given_val = _from_column(cohort, split.column)
        if split.val_fold is not None:
            tests, given_val = _set_aside(cohort, tests, split)
        if split.by == "site":
            _refuse_shared_sites(cohort, tests, split.column)
    elif (share := split.test_share) is not None and split.by == "site":
        tests = {"0": divide_sites(cohort, [share, 1 - share], rng)[0]}
    elif share is not None:
        tests = {"0": _draw(everyone, cohort, round(share * len(everyone)) or 1, rng)}
    elif split.by == "site":
        tests = {str(fold): test for fold, test in enumerate(divide_sites(cohort, [1 / count] * count, rng))}
    elif count <= len(everyone):
        dealt = [patient for group in _shuffled_classes(everyone, cohort, rng) for patient in group]
        tests = {str(fold): dealt[fold::count] for fold in range(count)}
    else:
        raise InputError(f"{cohort.table.uri}: {len(everyone)} patients cannot fill {count} folds. Lower split.folds.")

    folds = []
    for name, test in tests.items():
        rest = sorted(set(everyone) - set(test))
        val = given_val or _draw(rest, cohort, round(split.val * len(everyone)), rng)
        folds.append(Fold(name, tuple(sorted(set(rest) - set(val))), tuple(sorted(val)), tuple(sorted(test))))
    if problems := untrainable(folds, cohort):
        raise InputError(*problems)
    return folds


def untrainable(folds: Sequence[Fold], cohort: Cohort) -> list[str]:
    """A problem for each class that some fold could not learn."""
    return [
        f"{cohort.table.uri}: no training patient of fold {', '.join(lacking)} has the label '{name}'. "
        "Add patients of that class, merge it with another, or remove it."
        for name, lacking in _absences(folds, cohort, "train").items()
    ]


def thin_classes(folds: Sequence[Fold], cohort: Cohort) -> list[str]:
    """A note for each class that some fold cannot test."""
    sizes = Counter(cohort.classes[label] for label in cohort.labels.values())
    return [
        f"Class '{name}' ({sizes[name]} patients) has no test patient in fold {', '.join(lacking)}, "
        "so its AUC is undefined there."
        for name, lacking in _absences(folds, cohort, "test").items()
    ]


def _absences(folds: Sequence[Fold], cohort: Cohort, group: str) -> dict[str, list[str]]:
    absences: dict[str, list[str]] = {}
    for fold in folds:
        present = {cohort.labels[patient] for patient in getattr(fold, group)}
        for label, name in enumerate(cohort.classes):
            if label not in present:
                absences.setdefault(name, []).append(fold.name)
    return absences


def _shuffled_classes(patients: Sequence[str], cohort: Cohort, rng: np.random.Generator) -> list[list[str]]:
    groups: list[list[str]] = [[] for _ in cohort.classes]
    for position in rng.permutation(len(patients)):
        groups[cohort.labels[patients[position]]].append(patients[position])
    return groups


def _draw(patients: Sequence[str], cohort: Cohort, count: int, rng: np.random.Generator) -> list[str]:
    """Draws patients in the classes' proportions, but never the last of a class."""
    ranked = [
        ((rank + 0.5) / len(group), patient)
        for group in _shuffled_classes(patients, cohort, rng)
        for rank, patient in enumerate(group[:-1])
    ]
    return [patient for _, patient in sorted(ranked)[:count]]


def _from_column(cohort: Cohort, column: str) -> tuple[dict[str, list[str]], list[str]]:
    """Each fold's test patients, and the validation patients if the column names them."""
    groups: dict[str, list[str]] = {}
    for patient, cell in cohort.assigned.items():
        groups.setdefault(_ROLES.get(cell.lower(), cell), []).append(patient)
    roles = set(groups) & set(_ROLES.values())
    if not roles and len(groups) > 1:
        in_order = sorted(groups, key=lambda name: (len(name), name))
        # Folds name folders, so odd characters go; their position keeps such names apart.
        return {
            name if re.fullmatch(r"[\w.-]+", name) else f"{position}_" + re.sub(r"\W", "_", name): groups[name]
            for position, name in enumerate(in_order)
        }, []
    if roles == set(groups) and roles >= {"train", "test"}:
        return {"0": groups["test"]}, groups.get("val", [])
    raise InputError(
        f"{cohort.table.uri}: column '{column}' holds {', '.join(map(repr, sorted(groups)))}. "
        "It must hold train, test and optionally val, or else the names of two or more folds."
    )


def _set_aside(cohort: Cohort, tests: dict[str, list[str]], split: Split) -> tuple[dict[str, list[str]], list[str]]:
    """The folds that are left to test, and the patients of the one that validates."""
    val = [patient for patient, cell in cohort.assigned.items() if folded(cell) == folded(split.val_fold or "")]
    left = {name: test for name, test in tests.items() if test != val}
    if len(left) < 2 or len(left) == len(tests):
        raise InputError(
            f"{cohort.table.uri}: column '{split.column}' holds {', '.join(sorted(set(cohort.assigned.values())))}. "
            f"split.val_fold ({split.val_fold}) must name one of three or more folds."
        )
    return left, val


def _refuse_shared_sites(cohort: Cohort, tests: dict[str, list[str]], column: str) -> None:
    for test in map(set, tests.values()):
        tested = {cohort.sites[patient] for patient in test}
        if shared := tested & {site for patient, site in cohort.sites.items() if patient not in test}:
            raise InputError(
                f"{cohort.table.uri}: column '{column}' puts {', '.join(map(repr, sorted(shared)))} on both sides of "
                "a split. Give each hospital to one side, or remove split.by."
            )
