"""How the report writes numbers and lists."""

import math
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

METRIC_NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "auc": "AUC",
}
# A difference below this is floating-point error.
_ROUNDING = 1e-9


def metric_in_text(metric: str, *, with_article: bool = False) -> str:
    """A metric's name as it stands within a sentence: `AUC`, `balanced accuracy`, or `an AUC`."""
    name = METRIC_NAMES[metric] if metric in ("auc", "f1") else METRIC_NAMES[metric].lower()
    if not with_article:
        return name
    return f"{'an' if metric in ('auc', 'f1', 'accuracy') else 'a'} {name}"


def decimal(value: float, *, signed: bool = False) -> str:
    """A score or a difference, to three places. A difference that would round to zero gets as many as it needs."""
    if not math.isfinite(value):
        return "undefined"
    places = 3
    if signed and _ROUNDING < abs(value) < 0.0005:
        places = -math.floor(math.log10(abs(value)))
    return f"{value:{'+' if signed else ''}z.{places}f}".replace("-", "−")


def interval(low: float, high: float, *, signed: bool = False) -> str:
    """`0.812 to 0.904`."""
    return f"{decimal(low, signed=signed)} to {decimal(high, signed=signed)}"


def p_value(p: float) -> str:
    """A p-value, which is never written as 0."""
    return "< 0.001" if p < 0.001 else decimal(p)


def counted(count: int, one: str, several: str = "") -> str:
    """`1 file`, `2,000 files`, or with `several` another ending than s."""
    return f"{count:,} {one if count == 1 else several or f'{one}s'}"


def series(names: Iterable[str], most: int = 8) -> str:
    """`a, b and c`, ending in how many more there are if they are too many."""
    own = list(names)
    if len(own) > most:
        own[most - 1 :] = [f"{len(own) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(own[:-1]), *own[-1:]]))


def setting(value: Any) -> str:
    """A setting's value as a study file would have it, but a path without its folders."""
    match value:
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.4g}"
        case str() if value.startswith(("/", "s3://")):
            return PurePosixPath(value).name
        case list() | tuple():
            return f"[{', '.join(map(setting, value))}]"
        case dict():
            return f"{{{settings(value)}}}"
    return str(value)


def settings(values: Mapping[str, Any]) -> str:
    """Those settings that have a value, on one line."""
    return ", ".join(f"{name}: {setting(value)}" for name, value in values.items() if value not in (None, [], ()))
