"""Finding terms in text that OCR has misspelt, split or joined."""

import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import OSA

Span = tuple[int, int]

_LOOK_ALIKES = {"l": "i", "1": "i", "0": "o", "5": "s", "e": "c"}
# The longer a term, the more damage it can take and still be no other word. In letters:
MIN_FOR_LOOK_ALIKES = 6
MIN_FOR_ONE_EDIT = 8
_MIN_FOR_TWO_EDITS = 12
MIN_FOR_OTHER_INITIAL = 11  # "capillary" is not "papillary"
MIN_FOR_JOINING = 8  # of the word that is joined: "nuclear" does not hold "clear"

PHRASE_END = re.compile(r"[.,;:]\s")
_PREFIX = re.compile(r"(?i).{0,3}|.*o")  # "non", "micro": part of the word, and no word of its own
_MAX_SUFFIX_LETTERS = 3


def find_terms(text: str, terms: Sequence[str]) -> Iterator[Span]:
    """Yields where the terms are, in no order and perhaps overlapping."""
    letters = Letters(text)
    for term in map(_prepare, terms):
        if len(term.key) >= MIN_FOR_LOOK_ALIKES:
            yield from _find_roughly(letters, term)
        elif term.key:
            yield from _find_exactly(letters, term)


def find_joined(letters: "Letters", word: str, start: int) -> Iterator[Span]:
    """Yields where a word is, if it stands at the letter `start` and runs into its neighbours."""
    if letter_span := _as_part_of_word(letters, _prepare(word), start):
        yield letters.span(*letter_span)


class _Folding(dict[int, str]):
    """Maps each character to one plain small letter or digit, or else to a space."""

    def __missing__(self, code: int) -> str:
        plain = unicodedata.normalize("NFKD", chr(code))[0].lower()[0] if chr(code).isalnum() else " "
        self[code] = _LOOK_ALIKES.get(plain, plain)
        return self[code]


_FOLDING = _Folding()


def squeeze(text: str) -> str:
    """A text's letters and digits, with look-alikes made the same."""
    return text.translate(_FOLDING).replace(" ", "")


def has_plural(term: str) -> bool:
    """Whether a term ends in a word, and so has a plural. "type is" is no plural of "type I"."""
    return bool(re.search(r"[^\W\d]{3}$", term))


def spellings_of(term: str) -> frozenset[str]:
    """A term's squeezed letters, its plurals, and how it reads when OCR takes "m" for "rn"."""
    key = squeeze(term)
    spellings = {key, key.replace("m", "rn")}
    if has_plural(term):
        spellings |= {key + "s", key + squeeze("es"), re.sub("y$", squeeze("ies"), key)}
    return frozenset(spellings)


class Letters:
    """A text's letters and digits with nothing between them, so that splits and joins make no difference."""

    def __init__(self, text: str) -> None:
        folded = text.translate(_FOLDING)
        places = np.flatnonzero(np.frombuffer(folded.encode("utf-32-le"), "<u4") != ord(" "))
        self.text = text
        self.squeezed = folded.replace(" ", "")
        self.places: list[int] = places.tolist()
        self.word_edges = {0, len(places), *(np.flatnonzero(np.diff(places) > 1) + 1).tolist()}

    def occurrences(self, piece: str) -> Iterator[int]:
        index = -1
        while (index := self.squeezed.find(piece, index + 1)) >= 0:
            yield index

    def span(self, start: int, end: int) -> Span:
        return self.places[start], self.places[end - 1] + 1


@dataclass(frozen=True)
class _Term:
    words: list[str]
    key: str
    spellings: frozenset[str]
    max_edits: int
    pieces: list[tuple[int, str]]  # one more than max_edits, so that any match holds one of them intact
    exact: re.Pattern[str]
    has_phrase_end: bool


@functools.lru_cache(maxsize=4096)
def _prepare(term: str) -> _Term:
    """Works out a term's spellings and patterns, once for all texts."""
    words = re.findall(r"[^\W_]+", term)
    key = squeeze(term)
    # Two edits could turn a short last word into whichever word follows.
    takes_two_edits = len(key) >= _MIN_FOR_TWO_EDITS and len(words[-1]) >= MIN_FOR_ONE_EDIT
    if takes_two_edits:
        max_edits = 2
    elif len(key) >= MIN_FOR_ONE_EDIT:
        max_edits = 1
    else:
        max_edits = 0
    cuts = [len(key) * index // (max_edits + 1) for index in range(max_edits + 2)]
    pieces = [(cuts[index], key[cuts[index] : cuts[index + 1]]) for index in range(max_edits + 1)]
    if "m" in key:
        pieces.append((0, key.replace("m", "rn")))
    plural = "s?" if has_plural(term) else ""
    exact = re.compile(r"[\s_-]{0,2}".join(words) + plural + r"(?![^\W_]|\.\d)", re.IGNORECASE)
    return _Term(words, key, spellings_of(term), max_edits, pieces, exact, bool(PHRASE_END.search(term)))


def _find_exactly(letters: Letters, term: _Term) -> Iterator[Span]:
    for start in letters.occurrences(term.key):
        if start in letters.word_edges and (match := term.exact.match(letters.text, letters.places[start])):
            yield match.span()


def _find_roughly(letters: Letters, term: _Term) -> Iterator[Span]:
    for near in {index - offset for offset, piece in term.pieces for index in letters.occurrences(piece)}:
        if letter_span := _as_whole_words(letters, term, near) or _as_part_of_word(letters, term, near):
            start, end = letters.span(*letter_span)
            if term.has_phrase_end or not PHRASE_END.search(letters.text, start, end):
                yield start, end


def _as_whole_words(letters: Letters, term: _Term, near: int) -> Span | None:
    """Returns the run of whole words, starting about `near`, that is most like the term."""
    length, slack = len(term.key), term.max_edits
    matches = []
    for start in letters.word_edges.intersection(range(near - slack - 1, near + slack + 1)):
        max_edits = slack
        if not letters.squeezed.startswith((term.key[0], term.key[1:], "rn" + term.key[1:]), start):
            max_edits = int(len(term.words[0]) >= MIN_FOR_OTHER_INITIAL)
        for end in letters.word_edges.intersection(range(start + length - slack, start + length + slack + 3)):
            edits = min(OSA.distance(letters.squeezed[start:end], spelling) for spelling in term.spellings)
            if edits <= max_edits:
                matches.append((edits, end - start, (start, end)))
    return min(matches)[-1] if matches else None


def _as_part_of_word(letters: Letters, term: _Term, start: int) -> Span | None:
    """Returns the term at `start` if it runs into its neighbours, with any of them too short to be a word."""
    if start < 0 or len(term.key) < MIN_FOR_JOINING or not letters.squeezed.startswith(term.key, start):
        return None
    end = start + len(term.key)
    end = min(letters.word_edges.intersection(range(end, end + _MAX_SUFFIX_LETTERS + 1)), default=end)
    if start in letters.word_edges:
        return start, end
    place = letters.places[start]
    if letters.text[place - 1].islower() and letters.text[place].isupper():
        return start, end
    if len(term.words[0]) < MIN_FOR_JOINING:
        return None
    word_start = max(letters.word_edges.intersection(range(start - 20, start)), default=start)
    return word_start if _PREFIX.fullmatch(letters.text, letters.places[word_start], place) else start, end
