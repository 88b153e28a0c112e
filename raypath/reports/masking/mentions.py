"""The diagnoses and the stage that a report states, whether or not they are masked."""

import re
from collections.abc import Iterator

from raypath.reports.masking import diagnoses
from raypath.reports.masking.diagnoses import ends_like_diagnosis
from raypath.reports.masking.matching import Span
from raypath.reports.masking.scales import find_scale
from raypath.reports.masking.statements import is_qualified

_WORD = re.compile(r"[^\W_]+")
_WITHIN_TERM = re.compile(r"[\s'’-]{1,3}")
_BEGINNINGS = frozenset(
    " ".join(words[:count]) for words in map(str.split, diagnoses.TERMS) for count in range(1, len(words) + 1)
)
_SUBTYPE_AFTER = re.compile(r"(?i)[ ,(-]{1,3}(?:of )?(?:the )?([a-z]{4,}(?: cell)?)[ -](?:(?:sub-?)?type|variant)\b")
_SUBTYPE_BEFORE = re.compile(r"(?i)(?<![^\W_])([a-z]{4,}(?:[ -]cell)?)[ -]\Z")
# Before a diagnosis, these words describe it or link it to the sentence, and name no subtype.
_NO_SUBTYPE = re.compile(
    r"""cell | with | from | this | that | these | shows? | reveals? | \w+(?:ed|ing|ly|sis) | type | grade | stage
    | large | small | left | right | upper | lower | central | peripheral | single | solitary | multiple | \w*focal
    | \w*lateral | \w*invasive | infiltrative | metastatic | primary | secondary | residual | recurrent | malignant
    | benign | necrotic | extensive | microscopic | viable | early | other | same | tumou?r | histologic(?:al)?""",
    re.VERBOSE,
)
_CATEGORY = re.compile(r"(?<![A-Z])([TNM]) ?([0-4lIO])")
_STAGE_NUMBER = re.compile(r"(?i)\b(iv|[il]{1,3}|[1-4])[a-c]?\d?\Z")
_AS_DIGIT = {"o": "0", "l": "1", "i": "1", "ii": "2", "iii": "3", "iv": "4"}
_LONGEST_SUBTYPE_CHARS = 40


def diagnoses_in(text: str) -> set[str]:
    """The diagnoses that a text affirms, in small letters: those of the vocabulary, and any named like one."""
    affirmed: set[str] = set()
    for term, span in _mentions(text):
        is_denied = text[max(0, span[0] - 4) : span[0]].lower() in ("non-", "non ")
        if term not in affirmed and not is_denied and not is_qualified(text, span):
            affirmed.add(term)
    return affirmed


def stages_in(text: str) -> set[str]:
    """The stage groups and TNM categories that a text states, without their letters: "stage 1", "T2", "N1"."""
    stages = set()
    for start, end in find_scale(text, "stage"):
        written = text[start:end]
        if categories := _CATEGORY.findall(written):
            stages |= {letter + _as_digit(level) for letter, level in categories}
        elif group := _STAGE_NUMBER.search(written):
            stages.add(f"stage {_as_digit(group[1].lower().replace('l', 'i'))}")
    # Where others have NX or MX, these show only that someone looked, which depends on the organ and the hospital.
    return stages - {"N0", "M0"}


def _as_digit(level: str) -> str:
    return _AS_DIGIT.get(level.lower(), level)


def _mentions(text: str) -> Iterator[tuple[str, Span]]:
    words = list(_WORD.finditer(text))
    for index, word in enumerate(words):
        yield from _vocabulary_terms(text, words, index)
        name = word[0].lower()
        if name.endswith("omas"):
            name = name.removesuffix("s")
        if ends_like_diagnosis(name):
            yield name, word.span()
            yield from _subtypes(text, name, word.span())


def _vocabulary_terms(text: str, words: list[re.Match[str]], first: int) -> Iterator[tuple[str, Span]]:
    """The terms that start at the word `first`."""
    last, phrase = first, words[first][0].lower()
    while phrase in _BEGINNINGS:
        if phrase in diagnoses.TERMS:
            yield phrase, (words[first].start(), words[last].end())
        last += 1
        if last == len(words) or not _WITHIN_TERM.fullmatch(text, words[last - 1].end(), words[last].start()):
            return
        phrase += " " + words[last][0].lower()


def _subtypes(text: str, name: str, span: Span) -> Iterator[tuple[str, Span]]:
    """The subtype in "tubulocystic carcinoma" or in "carcinoma, tubulocystic type"."""
    before = _SUBTYPE_BEFORE.search(text, max(0, span[0] - _LONGEST_SUBTYPE_CHARS), span[0])
    if before:
        subtype = before[1].lower().replace("-", " ")
        if not _NO_SUBTYPE.fullmatch(subtype):
            yield f"{subtype} {name}", (before.start(), span[1])
    after = _SUBTYPE_AFTER.match(text, span[1])
    if after and not _NO_SUBTYPE.fullmatch(after[1].lower()):
        yield after[1].lower(), after.span(1)
