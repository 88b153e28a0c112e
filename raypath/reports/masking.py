"""Deleting the words that give a report's label away."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from raypath.reports.matching import Span, find_terms
from raypath.reports.subtypes import SPELLED_OUT, SUBTYPE_TERMS

MASKING_VERSION = 1  # raise it when the same text and terms would be masked differently

_EVERYDAY = re.compile(
    r"""[a-z] | \d+ | [ivx]{2,4} | one|two|three|four|five | yes|no|not|non|none|true|false|and|or|with|without|of|in|to
    | normal|abnormal|healthy|control|case|other|unknown|na|mixed|class|group|label|type|read|all
    | very|high|low|mid|medium|intermediate|mild|moderate|severe|small|large|short|long|early|late|good|poor|bad
    | positive|negative|pos|neg|present|absent|left|right|upper|lower|male|female|young|old|alive|dead""",
    re.VERBOSE,
)
# The label, SNOMED's M-83103, and 8310/3, whose stroke OCR often takes for a 1.
_MORPHOLOGY_CODE = re.compile(
    r"""(?=[IM189l]) (?: (?<![\w.]) (?:[I1l]CD[ -]{0,3}[O0](?:[ -]{0,3}3)?(?i:[ -]{1,3}codes?)?\b:?
    | M[ -]{0,3}[89][\dO]{3}[0-369]\d?\b)
    | (?<!\d) (?<!\d\.) (?:M[ -]{0,3})? [89][\dO]{3} (?: \ ?/\ ?[0-369]\d? | [1lI|]3 ) (?!\d) )""",
    re.VERBOSE,
)
# Words that mean nothing without the term, and would show where it stood.
_QUALIFIER_BEFORE = re.compile(r"(?i)\bnon[ -]{0,2}\Z")
_QUALIFIER_AFTER = re.compile(r"(?i)\)?[ -]{1,2}(?:(?:sub-?)?types?|variant|like)\b(?! ?:)|['’]s\b")
_CONJUNCTION = re.compile(r"(?i)[ ,/-]*(?:(?:and|or) )?")
_LOOSE_PUNCTUATION = re.compile(r" ++(?=[,;.)\]\n])|(?<=[ \n(]) +|(?<=[,;:]) *,")
_SEPARATORS = " \t\n,;:.-–—/()[]\"'"
_LINKS = " \t-–—/"
_PAIRS = ("()", "[]", '""', "''")
_MAX_PASSES = 3
_MIN_TELLING_LETTERS = 6


@dataclass(frozen=True)
class Masked:
    """A text without its terms, and the number of places where something was deleted."""

    text: str
    deleted: int


def mask_list(classes: Sequence[str], mask_terms: Sequence[str]) -> tuple[str, ...]:
    """List the terms to delete. It is one list for all classes, so what is deleted never depends on the label."""
    terms = {_plain(term) for listed in mask_terms for term in re.split("[,;]", listed)}
    names = [re.sub("^tcga[ -]", "", _plain(name)) for name in classes]
    shared = set.intersection(*(set(name.split()) for name in names)) if len(names) > 1 else set()
    for name in names:
        terms.update(SUBTYPE_TERMS.get(name, ()))
        for word, code in SPELLED_OUT.items():
            terms.update(SUBTYPE_TERMS[code] if word in name.replace("-", " ") else ())
        # Reports seldom use a class's whole name: "Lung adenocarcinoma" is just "adenocarcinoma" there.
        own_words = [word for word in name.split() if word not in shared]
        parts = [name, " ".join(own_words), *(word for word in own_words if len(word) >= _MIN_TELLING_LETTERS)]
        terms.update(part for part in parts if not all(map(_EVERYDAY.fullmatch, re.findall(r"[^\W_]+", part))))
    return tuple(sorted(term for term in terms if any(map(str.isalnum, term))))


def mask(text: str, terms: Sequence[str]) -> Masked:
    """Delete the terms, however OCR has damaged them, and ICD-O morphology codes. No trace marks the place."""
    deleted = 0
    for _ in range(_MAX_PASSES):  # a deletion can bring a term together: "clear (papillary) cell"
        codes = (code.span() for code in _MORPHOLOGY_CODE.finditer(text))
        spans = _merge(text, [*find_terms(text, terms), *codes])
        if not spans:
            break
        text = _delete(text, spans)
        deleted += len(spans)
    return Masked(text, deleted)


def _plain(term: str) -> str:
    return " ".join(term.replace("_", " ").lower().split())


def _merge(text: str, spans: Iterable[Span]) -> list[Span]:
    """Widen each span over its qualifiers, and join those that overlap or form a list."""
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


def _delete(text: str, spans: list[Span]) -> str:
    kept: list[str] = []
    following = text[: spans[0][0]]
    for (start, end), next_start in zip(spans, [*(start for start, _ in spans[1:]), len(text)], strict=True):
        words = following.rstrip(_SEPARATORS)
        before = following[len(words) :]
        kept += [words] * bool(words)
        # A bracket inside the span, as in "(clear) cell", has its partner outside.
        surplus = text.count("(", start, end) - text.count(")", start, end)
        before = f"{before.rstrip(' ')} {'(' * surplus}" if surplus > 0 else before
        rest = ")" * -surplus + text[end:next_start]
        words = rest.lstrip(_SEPARATORS)
        after = rest[: len(rest) - len(words)]
        gap = _close_gap(before, after, at_start=not kept, at_end=not words and next_start == len(text))
        following = _LOOSE_PUNCTUATION.sub("", gap) + words
    return "".join([*kept, following]).strip()


def _close_gap(before: str, after: str, *, at_start: bool, at_end: bool) -> str:
    """Turn the punctuation on both sides of a deletion into what a writer would have put there."""
    while (left := before.rstrip(_LINKS + ","))[-1:] + (right := after.lstrip(_LINKS + ",."))[:1] in _PAIRS:
        before, after = left[:-1], right[1:]
    before, after = before.rstrip(_LINKS), after.lstrip(_LINKS)
    if before.endswith(("\n", "(", "[")) or (at_start and not before):
        return before + after.lstrip(_LINKS + ",;:.\n")
    if before.endswith((".", ":")):
        after = after.lstrip(_LINKS + ",;:.")
    if at_end or after.startswith(tuple(",;:.)]\n")):
        return before.rstrip(",; ") + after
    return f"{before} {after}"
