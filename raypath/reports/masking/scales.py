"""Stage and grade: how reports write them, and whether a study's label is one of them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from raypath.reports.masking.diagnoses import words_of
from raypath.reports.masking.matching import Span

Scale = Literal["stage", "grade"]

# OCR reads 1 and I as each other or as l, and 0 as O.
_ROMAN = r"(?:IV|[Il1]{1,3}|iv|i{1,3})"
_BETWEEN = r"(?:\ ?\([^()\n]{0,30}\))? [\ :=.-]{0,4} (?i:(?:is|of)\ )?"
_PREFIX = r"(?:[yr]?[pcP]|[yr])"
_T = r"T(?:is|\ ?[0-4lIOXx](?:mi|\ ?[a-d](?![a-z])|[A-D])?[12]?)"
_N = r"N\ ?[0-3lIOoXx](?:mi|[a-cA-C])?"
_M = r"M\ ?[01lIOoXx][a-dA-D]?"
_NOTE = r"(?:\ ?\((?:m|sn|[im]\w{0,2}[+-]|\d+(?:/\d+)?)\))?"
# "NO" and "Tl" count only with a prefix or in a row of categories, since alone they are other words.
_TNM = rf"""
    (?: {_PREFIX}\ ?(?:{_T}|{_N}|{_M}) | {_T}(?=[\ ,;/]{{0,3}}{_PREFIX}?{_N})
      | (?=[TNM](?:[0-4Xx]|is))(?:{_T}|{_N}|{_M}) )
    {_NOTE} (?: (?![\ ,;/]{{1,3}}N[Oo]\ (?!{_PREFIX}?{_M})\w) [\ ,;/]{{0,3}} {_PREFIX}? (?:{_N}|{_M}) {_NOTE} )*
    | [yr]?p[TN][0-4][^\W_]{{0,10}}"""
_STAGE_GROUP = rf"""
    (?i:(?:(?:patholog\w+|clinical|tumou?r|anatomic|ajcc|uicc|figo|p?tnm)\ ){{0,3}}
        (?:stag(?:e|ing)(?:\ group(?:ing)?)?|stadium|figo|ajcc|uicc)) {_BETWEEN}
    (?:{_ROMAN}|[0-4]) (?:[\ -]?[A-C][1-3]?|[a-c][1-3]?)? (?!\.\d)
    | (?i:dukes'?\ (?:stage\ )?[a-d][12]?) | (?i:(?:early|late|advanced)[\ -]stage)"""
_LEVEL = rf"(?:G\ ?)?(?:{_ROMAN}|[1-5])[ab]?"
_GRADE = rf"""
    (?i:gleason(?:'?s)?(?:\ (?:score|sum|grade|pattern)s?)?) {_BETWEEN} \d\d? (?:\ ?\(?[+=/]?\ ?\d\d?\)?(?!\.\d)){{0,4}}
    | (?i:(?:(?:fuhrman'?s?|who|isup|nottingham|figo|nuclear|histologic(?:al)?|tumou?r)[\ /]){{0,3}}
        (?:grade(?:\ group)?|grading|isup|fuhrman)) {_BETWEEN}
      {_LEVEL} (?:\ ?(?:[/-]|(?i:(?:out\ )?of|to))\ ?{_LEVEL}){{0,2}} (?!\.\d)
    | G[1-4](?:-G?[1-4])? | (?i:(?:low|intermediate|high)[\ -]grade|grade:\ (?:low|intermediate|high))
    | (?i:(?:(?:well|moderate(?:ly)?|poor(?:ly)?)[\ /-]{{0,2}}(?:to[\ -])?){{1,2}}differentiated|undifferentiated)"""
_WRITTEN: dict[Scale, re.Pattern[str]] = {
    "stage": re.compile(rf"(?<![^\W_]) (?:{_STAGE_GROUP}|{_TNM}) (?![^\W_])", re.VERBOSE),
    "grade": re.compile(rf"(?<![^\W_]) (?:{_GRADE}) (?![^\W_])", re.VERBOSE),
}
_WORDS: dict[Scale, re.Pattern[str]] = {
    "stage": re.compile(r"\w*stag(?:e|ing)\w*|p?tnm|ajcc|uicc|figo|dukes"),
    "grade": re.compile(r"\w*grad(?:e|ing)\w*|gleason\w*|isup|fuhrman|nottingham|differentiat(?:ed|ion)"),
}
_TNM_COLUMN = re.compile(r"(?:(?:path\w*|clin\w*) [tnm]|y?[pc]?[tnm])(?: category| status)?")
_VALUES: dict[Scale, re.Pattern[str]] = {
    "stage": re.compile(r"(?:y?[pc]?(?:t(?:is|a|[0-4x])|n[0-3x]|m[01x])[a-d]?)+|(?:iv|i{1,3})[a-c][1-3]?"),
    "grade": re.compile(r"gg?[1-5x]"),
}
_BARE_NUMERAL = re.compile(r"iv|i{1,3}")


def find_scale(text: str, scale: Scale) -> Iterator[Span]:
    """Yields where a text states a stage, with TNM categories, or a grade."""
    for match in _WRITTEN[scale].finditer(text):
        yield match.span()


def scales_named(name: str) -> set[Scale]:
    """The scales that a column's, class's or mask term's name mentions."""
    words = words_of(name)
    named = {scale for scale, pattern in _WORDS.items() if any(map(pattern.fullmatch, words))}
    if "grade" in named and not any("stag" in word for word in words):
        return {"grade"}  # FIGO has a grade as well as a stage
    return named


def scales_of_class(name: str) -> set[Scale]:
    """The scales of which a class's name is a value, as "Stage II", "pT2" and "G3" are."""
    joined = "".join(words_of(name))
    return scales_named(name) | {scale for scale, pattern in _VALUES.items() if pattern.fullmatch(joined)}


def scales_of_label(column: str, classes: Sequence[str]) -> set[Scale]:
    """The scales that a label is a value of, judged by its column's name and by its classes' names."""
    scales = scales_named(column).union(*map(scales_of_class, classes))
    if _TNM_COLUMN.fullmatch(" ".join(words_of(column))):
        scales.add("stage")
    if not scales and _are_numerals(word for name in classes for word in words_of(name)):
        return {"stage", "grade"}
    return scales


def _are_numerals(words: Iterable[str]) -> bool:
    matches = [_BARE_NUMERAL.fullmatch(word) for word in words]
    return bool(matches) and all(matches)
