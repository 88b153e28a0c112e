"""Patterns and tests that tell words from the other things that end up in a report's text."""

import re

from rapidfuzz import fuzz, process

BARCODE = re.compile(r"(?:(?<!\S)[Il|]{3,6}+ (?:[Il1|]{1,6}+ ){0,9})?[Il1|!]{7,}+(?: {1,3}[Il1|!]++(?![\w.]))*+")
REDACTION = re.compile(r"[█▇▆■▮]+|\[(?i:redacted)\]|(?:Redacted|REDACTED)\b|\bX{4,}\b")
PAGE_FURNITURE = re.compile(
    r"""(?ix)(?=[pec])\b(?: page\ ?[\dIl]{1,3}\ ?(?:of|/)\ ?\d{1,3}\b | page:?\ \d{1,3}\s*$ | end\ of\ report
    | continued\ (?:on\ )?next\ page | ^confidential\b[^:\d]{0,120}(?:\d{4}\.)?$ )"""
)
# The same with a colon, glued to the word before it, or misread.
MISREAD_PAGE_NUMBER = re.compile(
    r"""(?x) (?: P[an][gs][eoc~] | PAGE | \b(?:page|[Pp]g\.?) ) :?\ ?[\dIlJ]{1,3}\ ?(?i:o[frt]|/)\ ?'?\d{1,3}\b
    | (?i: \bcontinu[eo]d\ on\ \S{4}\ pag[eo] )"""
)
# Rules, dotted leaders, and symbols that no typist uses.
STRAY_MARKS = re.compile(r"[-_=*~.·]{4,}|[_*]{2,}|[\\{}«»¬¦•�]+|(?<!\S)[~^_`'\"|·]++(?!\S)(?! ?\d)")
_BOX = r"(?:[☐☑☒□❑❒]|\[[ xX✓✔]?\])"
# One pair of empty brackets within a sentence is more often a blanked name.
TICK_BOX_ROW = re.compile(rf"[☐☑☒□❑❒]|^{_BOX}|{_BOX}$|{_BOX}.*{_BOX}")
FORM_IN_RUNNING_TEXT = re.compile(
    rf"(?:{_BOX}(?: ?[\w/-]++){{1,4}} ?)+{_BOX}(?: ?[\w/-]+)?"
    r"|(?:Diagnosis|Primary Tumor Site|HIPAA) Discrepancy|Dual/Synchronous Primary(?: Noted)?"
    r"|Case is \(circle\):?|Reviewer Initials|(?:QUALIFIED ?/ ?)?DISQUALIFIED"
)

_REVIEW_STAMP_ROWS = (
    "diagnosis discrepancy",
    "primary tumor site discrepancy",
    "hipaa discrepancy",
    "prior malignancy history",
    "dual/synchronous primary",
    "dual/synchronous primary noted",
    "case is (circle):",
    "case is (circle): qualified / disqualified",
    "reviewer initials",
    "reviewer initials date reviewed:",
    "criteria yes no",
)
_WORD = re.compile(r"[A-Z]*+[a-z]*+(?:[A-Z][a-z]{2,}+)*+")  # or several, run together
_UNSPEAKABLE = re.compile(r"(?i)[^aeiouy]{6}|^[^aeiouy]{4,}$|(.)\1\1")
_MEASURE_OR_CODE = re.compile(r"(?i)[a-z]{0,4}\d+(?:[.,x/-]\d+)*[a-z%]{0,3}\d?|[ypc]{0,2}[tnm][xo]|i{1,3}|iv")


def is_review_stamp(text: str) -> bool:
    """Whether a text is a row of the check list that TCGA stamped on its reports, however badly it was read."""
    text = text.lower()
    if re.search(r":.*[a-z]{2}", text) and not text.startswith(("case", "review")):
        return False  # an answer in words belongs to the report
    return process.extractOne(text, _REVIEW_STAMP_ROWS, scorer=fuzz.ratio, score_cutoff=78) is not None


def legible_share(text: str) -> float:
    """Returns the share of characters, spaces apart, that form plausible words, measurements or codes."""
    tokens = re.findall(r"[^\s,;:()/-]+", text)
    return sum(len(token) for token in tokens if _is_plausible(token)) / max(1, sum(map(len, tokens)))


def _is_plausible(token: str) -> bool:
    token = token.strip(".\"'?+<>=%#*[]")
    if not token.isascii():
        return sum(map(str.isalpha, token)) >= 0.8 * len(token)  # another language's spelling is not ours to judge
    if _WORD.fullmatch(token) and not _UNSPEAKABLE.search(token):
        return len(token) > 1
    return bool(_MEASURE_OR_CODE.fullmatch(token))
