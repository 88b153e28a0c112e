"""Columns and rows of a table that would let a model look up the answer. Labels only refuse here, and never select."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations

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
_IDENTIFIER = re.compile(
    r"(.* )?(ids?|uuid|mrn|barcode|accession)|unnamed 0"
    r"|((patient|case|record|row|sample|study|hospital) )?(index|no|nr|num|number)"
)
_GDC_PREFIX = re.compile(r"^(cases|demographic|diagnoses|treatments)\.")
_MOST_COLUMNS_SET_ASIDE = 3


def leak_in(column: str, values: Sequence, labels: Sequence[str], *, is_numeric: bool) -> str:
    """Why a column must not be a feature, or "". It has a value per patient, None where that is missing."""
    name = re.sub(r"[\W_]+", " ", folded(re.sub(r"(?<=[a-z])(?=ID$|Id$)", " ", _GDC_PREFIX.sub("", column)))).strip()
    present = [value for value in values if value is not None]
    distinct = len(set(present))
    is_varied = distinct > max(_FEW_CATEGORIES, len(present) / 2)
    if _DIAGNOSIS.fullmatch(name):
        return "is named like a diagnosis, or like something that follows from one"
    if not is_numeric and _quotes_label(values, labels):
        return "spells out the label"
    if is_varied and not is_numeric:
        return "has other text in most rows, like an id, a path, a date or a note"
    if (distinct > _FEW_CATEGORIES and _IDENTIFIER.fullmatch(name)) or (is_varied and _counts_rows(present)):
        return "looks like something that identifies the patient"
    has_levels = distinct <= max(_FEW_CATEGORIES, len(present) / _LEAST_FOR_LOOKUP)
    is_present = np.array([value is not None for value in values], bool)
    for label in sorted(set(labels)):
        is_own = np.equal(labels, label)
        # Being missing may be what gives the label away, or may only blur a column that does.
        is_key = has_levels and (_looks_up(values, is_own) or _looks_up(present, is_own[is_present]))
        if is_key or (is_numeric and _separates(values, is_own)):
            return f"alone tells '{label}' from the other labels almost without error"
    return ""


def copied_rows(rows: Mapping[str, tuple], labels: Mapping[str, str]) -> dict[str, tuple]:
    """The rows, if many seem to be copies of one patient's. A few columns may vary, such as those about an image."""
    varieties = [len(set(column)) for column in zip(*rows.values(), strict=True)]
    most_varied = np.argsort(varieties, kind="stable")[::-1].tolist()
    for count in range(min(_MOST_COLUMNS_SET_ASIDE + 1, len(varieties))):
        for aside in combinations(most_varied[: 2 * _MOST_COLUMNS_SET_ASIDE], count):
            narrowed = {p: tuple(own for n, own in enumerate(row) if n not in aside) for p, row in rows.items()}
            if _are_copies(narrowed, labels):
                return narrowed
    return {}


def _are_copies(rows: Mapping[str, tuple], labels: Mapping[str, str]) -> bool:
    """Whether many patients repeat a row that is too unusual for chance, and its label too."""
    sharing = defaultdict(list)
    for patient, row in rows.items():
        sharing[row].append(labels[patient])
    if len(rows) - len(sharing) < (many := max(_LEAST_CLASS, len(rows) / 5)):
        return False
    counts = [Counter(column) for column in zip(*rows.values(), strict=True)]

    def expected_others(row: tuple) -> float:
        return len(rows) * float(np.prod([own[value] / len(rows) for own, value in zip(counts, row, strict=True)]))

    groups = [Counter(own) for row, own in sharing.items() if len(own) > 1 and expected_others(row) < 0.5]
    repeats = sum(group.total() - 1 for group in groups)
    dissenting = sum(group.total() - max(group.values()) for group in groups)
    by_chance = repeats * (1 - max(Counter(labels[patient] for patient in rows).values()) / len(rows))
    return repeats >= many and dissenting < by_chance / 4


def _quotes_label(values: Sequence, labels: Sequence[str]) -> bool:
    """It must hold in two classes, since a label such as `no` is in most cells of many a column."""
    words = {label: re.compile(rf"(?<![^\W_]){re.escape(folded(label))}(?![^\W_])") for label in set(labels)}
    seen = Counter((folded(value), label) for value, label in zip(values, labels, strict=True) if value is not None)
    quoted, sizes = Counter[str](), Counter[str]()
    for (value, label), count in seen.items():
        named = [other for other, word in words.items() if word.search(value)]
        quoted[label] += count * (max(named, key=len, default="") == label)
        sizes[label] += count
    classes = [label for label, size in sizes.items() if quoted[label] >= max(_LEAST_FOR_LOOKUP, _QUOTING_SHARE * size)]
    return len(classes) > 1 and quoted.total() >= _LEAST_CLASS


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
    orders = math.comb(own + others, min(own, others, _LEAST_CLASS))
    if min(own, others) < _LEAST_FOR_LOOKUP or orders < math.comb(2 * _LEAST_CLASS, _LEAST_CLASS):
        return False
    auc = (rankdata(numbers[has])[is_own[has]].sum() - own * (own + 1) / 2) / (own * others)
    return bool(max(auc, 1 - auc) >= _SEPARATING_AUC)
