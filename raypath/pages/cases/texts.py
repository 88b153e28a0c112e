"""A case page's reports and table rows, with the parts that moved each prediction."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raypath.explain.findings import Finding
from raypath.explain.occlusion import Effect, Passage
from raypath.storage.bags import Bag, LazyBag
from raypath.tables.table import Table, level_of

MAX_CHARACTERS, MAX_COLUMNS = 40_000, 30
# A passage is marked if it moves the odds by a tenth, and by a fair part of what the weightiest does.
_LEAST_LOG_ODDS, _LEAST_OF_WEIGHTIEST = 0.1, 0.25


@dataclass(frozen=True)
class Piece:
    """A run of text. A marked one has an effect, and a strength up to 1."""

    text: str
    effect: Effect | None = None
    strength: float = 0


@dataclass(frozen=True)
class Reading:
    """A patient's reports as one model weighed them, or unmarked."""

    finding: Finding | None
    reports: list[list[Piece]]
    left_out: int


@dataclass(frozen=True)
class Column:
    """A column's value, and its effect on each model that weighed it."""

    name: str
    value: str
    effects: list[Effect]


def readings(name: str, bags: Sequence[LazyBag], findings: Sequence[Finding]) -> list[Reading]:
    """The masked text, once for each model that weighed its parts."""
    whole = [bag.read_text() for bag in bags]
    texts = [text[: MAX_CHARACTERS // len(whole)] for text in whole]
    left_out = sum(map(len, whole)) - sum(map(len, texts))
    return [
        Reading(finding, [_pieces(text, source, effects) for source, text in enumerate(texts)], left_out)
        for finding in findings
        if (effects := finding.passages.get(name))
    ] or [Reading(None, [[Piece(text)] for text in texts], left_out)]


def _pieces(text: str, source: int, effects: Mapping[Passage, Effect]) -> list[Piece]:
    weightiest = max(abs(effect.log_odds) for effect in effects.values())
    pieces, shown = [], 0
    for passage, effect in effects.items():
        if passage.source == source and abs(effect.log_odds) >= max(_LEAST_LOG_ODDS, _LEAST_OF_WEIGHTIEST * weightiest):
            marked = Piece(text[passage.first : passage.end], effect, abs(effect.log_odds) / weightiest)
            pieces += [Piece(text[shown : passage.first]), marked]
            shown = passage.end
    return [piece for piece in (*pieces, Piece(text[shown:])) if piece.text]


def columns(
    recipe: Mapping[str, Any], rows: Bag, effects: Sequence[Mapping[str, Effect]], tables: Sequence[Table]
) -> list[Column]:
    """A table's columns, the weightiest first. A bag holds categories as hashes, so their names come from `tables`."""
    values = {
        column: [f"{number:g}" for number in own if not math.isnan(number)]
        for column, own in zip(recipe["numeric"], rows.features.T.tolist(), strict=True)
    }
    for column, own in zip(recipe["categorical"], rows.records["levels"].T.tolist(), strict=True):
        cells = {cell for table in tables if table.find(column) for cell in table.categories(column)}
        names = {level_of(column, cell): cell for cell in ("", *sorted(cells))}
        values[column] = [text for level in own if (text := names.get(level, "a category"))]
    found = [
        Column(column, ", ".join(dict.fromkeys(own)) or "missing", [each[column] for each in effects])
        for column, own in values.items()
    ]
    return sorted(found, key=lambda column: -abs(column.effects[0].log_odds) if effects else 0)
