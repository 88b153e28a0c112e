"""Deleting parts of a text so that nothing shows where they stood."""

import re
from collections.abc import Iterable

from raypath.reports.masking.matching import Span

# Words that mean nothing without the term, and would show where it stood.
_QUALIFIER_BEFORE = re.compile(r"(?i)\bnon[ -]{0,2}\Z")
_QUALIFIER_AFTER = re.compile(r"(?i)\)?[ -]{1,2}(?:(?:sub-?)?types?|variant|like)\b(?! ?:)|['’]s\b")
_CONJUNCTION = re.compile(r"(?i)[ ,/-]*(?:(?:and|or) )?")
_LOOSE_PUNCTUATION = re.compile(r" ++(?=[,;.)\]\n])|(?<=[ \n(]) +|(?<=[,;:]) *,")
_SEPARATORS = " \t\n,;:.-–—/()[]\"'"
_LINKS = " \t-–—/"
_PAIRS = ("()", "[]", '""', "''")


def merge_spans(text: str, spans: Iterable[Span]) -> list[Span]:
    """Widens each span over its qualifiers, and joins those that overlap or form a list."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if before := _QUALIFIER_BEFORE.search(text, max(0, start - 5), start):
            start = before.start()
        if after := _QUALIFIER_AFTER.match(text, end):
            end = after.end()
        if merged and (start <= merged[-1][1] or _CONJUNCTION.fullmatch(text, merged[-1][1], start)):
            earlier_start, earlier_end = merged.pop()
            start, end = min(start, earlier_start), max(end, earlier_end)
        merged.append((start, end))
    return merged


def delete_spans(text: str, spans: list[Span]) -> str:
    """Deletes spans that are in order and apart, and mends the punctuation around them."""
    kept: list[str] = []
    following = text[: spans[0][0]]
    for (start, end), next_start in zip(spans, [*(start for start, _ in spans[1:]), len(text)], strict=True):
        words = following.rstrip(_SEPARATORS)
        before = following[len(words) :]
        if words:
            kept.append(words)
        # A bracket inside the span, as in "(clear) cell", has its partner outside.
        surplus = text.count("(", start, end) - text.count(")", start, end)
        rest = text[end:next_start]
        if surplus > 0:
            before = f"{before.rstrip(' ')} {'(' * surplus}"
        elif surplus < 0:
            rest = ")" * abs(surplus) + rest
        words = rest.lstrip(_SEPARATORS)
        after = rest[: len(rest) - len(words)]
        gap = _close_gap(before, after, at_start=not kept, at_end=not words and next_start == len(text))
        following = _LOOSE_PUNCTUATION.sub("", gap) + words
    return "".join([*kept, following]).strip()


def _close_gap(before: str, after: str, *, at_start: bool, at_end: bool) -> str:
    """Turns the punctuation on both sides of a deletion into what a writer would have put there."""
    # Brackets and quotation marks that now enclose nothing are dropped.
    while True:
        left, right = before.rstrip(_LINKS + ","), after.lstrip(_LINKS + ",.")
        if left[-1:] + right[:1] not in _PAIRS:
            break
        before, after = left[:-1], right[1:]
    before, after = before.rstrip(_LINKS), after.lstrip(_LINKS)
    if before.endswith(("\n", "(", "[")) or (at_start and not before):
        return before + after.lstrip(_LINKS + ",;:.\n")
    if before.endswith((".", ":")):
        after = after.lstrip(_LINKS + ",;:.")
    if at_end or after.startswith(tuple(",;:.)]\n")):
        return before.rstrip(",; ") + after
    return f"{before} {after}"
