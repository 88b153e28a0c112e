"""Columns and rows of a table that would let a model look up the answer. Labels only refuse here, and never select."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.stats import rankdata

from raypath.study.tables import folded

# From here on, chance does not separate a class even in one of thousands of columns.
_LEAST_CLASS, _LEAST_FOR_LOOKUP = 12, 5
_LOOKUP_ACCURACY, _SEPARATING_AUC, _QUOTING_SHARE = 0.95, 0.995, 0.9
_FEW_CATEGORIES = 12
_DIAGNOSIS = re.compile(
    r"((primary|final|origin|patch|histolog\w*|patholog\w*) )?diagnos[ie]s|dysplasia severity|task ?(ii|iii|iv)"
    r"|morphology|icd ?(10|o|o ?3)( code| histology)?|biopsy type|type of biopsy"
)
_IDENTIFIER = re.compile(r"(^| )(ids?|uuid|mrn|barcode|index|accession|no|nr|num|number|unnamed 0)$")


def leak_in(column: str, values: Sequence, labels: Sequence[str], *, is_numeric: bool) -> str:
    """Why a column must not be a feature, or "". It has a value per patient, None where that is missing."""
    name = re.sub(r"[\W_]+", " ", folded(re.sub(r"(?<=[a-z])(?=ID$|Id$)", " ", column.rpartition(".")[2]))).strip()
    present = [value for value in values if value is not None]
    is_varied = len(set(present)) > max(_FEW_CATEGORIES, len(present) / 2)
    if _DIAGNOSIS.fullmatch(name):
        return "is named like a diagnosis, or like something that follows from one"
    if not is_numeric and _quotes_label(values, labels):
        return "spells out the label"
    if is_varied and not is_numeric:
        return "has other text in most rows, like an id, a path, a date or a note"
    if is_varied and (_IDENTIFIER.search(name) or _counts_rows(present)):
        return "looks like a number that identifies the patient"
    has_levels = len(set(present)) <= max(_FEW_CATEGORIES, len(present) / _LEAST_FOR_LOOKUP)
    for label in sorted(set(labels)):
        is_own = np.equal(labels, label)
        if (has_levels and _looks_up(values, is_own)) or (is_numeric and _separates(values, is_own)):
            return f"alone tells '{label}' from the other labels almost without error"
    return ""


def repeated_patients(rows: Mapping[str, tuple], labels: Mapping[str, str]) -> int:
    """How many patients share a row too unusual for chance, or 0 unless many do and their labels agree."""
    sharing = defaultdict(list)
    for patient, row in rows.items():
        sharing[row].append(labels[patient])
    counts = [Counter(column) for column in zip(*rows.values(), strict=True)]

    def expected_others(row: tuple) -> float:
        return len(rows) * float(np.prod([own[value] / len(rows) for own, value in zip(counts, row, strict=True)]))

    groups = [Counter(own) for row, own in sharing.items() if len(own) > 1 and expected_others(row) < 0.5]
    repeats = sum(group.total() - 1 for group in groups)
    dissenting = sum(group.total() - max(group.values()) for group in groups)
    by_chance = repeats * (
        1 - max(Counter(labels[patient] for patient in rows).values(), default=0) / max(len(rows), 1)
    )
    return repeats + len(groups) if repeats >= max(_LEAST_CLASS, len(rows) / 5) and dissenting < by_chance / 4 else 0


def _quotes_label(values: Sequence, labels: Sequence[str]) -> bool:
    """Short labels such as 0 or yes are in many a column's cells for no reason."""
    words = {label: re.compile(rf"(?<![^\W_]){re.escape(folded(label))}(?![^\W_])") for label in set(labels)}
    seen = Counter((folded(value), label) for value, label in zip(values, labels, strict=True) if value is not None)
    quoted = Counter[str]()
    for (value, label), count in seen.items():
        named = [other for other, word in words.items() if word.search(value)]
        quoted[label] += count * (max(named, key=len, default="") == label)
    return len(+quoted) > 1 and quoted.total() >= max(_LEAST_CLASS, _QUOTING_SHARE * seen.total())


def _counts_rows(numbers: Sequence[float]) -> bool:
    """Whole numbers that never repeat, though so close together that measurements would."""
    span = max(numbers) - min(numbers) + 1
    return len(set(numbers)) == len(numbers) > 4 * np.sqrt(span) and all(float(own).is_integer() for own in numbers)


def _looks_up(values: Sequence, is_own: np.ndarray) -> bool:
    """Whether the other patients with the same value nearly always tell whether one has this label."""
    if min(is_own.sum(), (~is_own).sum()) < _LEAST_FOR_LOOKUP or len(is_own) < 2 * _LEAST_CLASS:
        return False
    levels = np.unique([str(value) for value in values], return_inverse=True)[1]
    within, elsewhere = (np.bincount(levels, side)[levels] - side for side in (is_own, ~is_own))
    return bool(min((within > elsewhere)[is_own].mean(), (within <= elsewhere)[~is_own].mean()) >= _LOOKUP_ACCURACY)


def _separates(values: Sequence, is_own: np.ndarray) -> bool:
    numbers = np.array(values, float)
    has = ~np.isnan(numbers)
    own, others = (is_own & has).sum(), (~is_own & has).sum()
    if min(own, others) < _LEAST_CLASS:
        return False
    auc = (rankdata(numbers[has])[is_own[has]].sum() - own * (own + 1) / 2) / (own * others)
    return bool(max(auc, 1 - auc) >= _SEPARATING_AUC)
