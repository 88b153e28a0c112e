"""Mask terms that are stored and found as salted hashes, so that a saved model does not spell them out."""

import functools
import hashlib
import itertools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raypath.reports.masking import matching
from raypath.reports.masking.diagnoses import words_of
from raypath.reports.masking.matching import Letters, Span

_DIGEST_BYTES = 6
_END_LETTERS = 3
_MAX_EXTRA_LETTERS = 4  # a plural, and "rn" for "m"
_ANY_LETTER = "?"


@dataclass(frozen=True)
class HashedTerm:
    """What is kept of a term.

    Attributes:
        letters: How many letters and digits it has.
        head: One byte of the hash of its first three letters.
        tail: The same of its last three. One slip spares either end, so most of a text needs no other hash.
        digests: The hashes of its spellings, and of a long term with each letter in turn left open, between spaces.
    """

    letters: int
    head: str
    tail: str
    digests: str


def hash_term(term: str, salt: str) -> HashedTerm:
    """Hashes a term, with the spellings under which it is to be found."""
    key = matching.squeeze(term)
    if len(key) < matching.MIN_FOR_LOOK_ALIKES:
        words = words_of(term)
        spellings = {" ".join(words), "".join(words)}
        if matching.has_plural(term):
            spellings |= {spelling + "s" for spelling in spellings}
    else:
        spellings = set(matching.spellings_of(term))
    if len(key) >= matching.MIN_FOR_ONE_EDIT:
        # As with a readable term, the first letter must be right unless the first word is long.
        first = 0 if len(words_of(term)[0]) >= matching.MIN_FOR_OTHER_INITIAL else 1
        spellings |= {key[:place] + _ANY_LETTER + key[place + 1 :] for place in range(first, len(key))}
    digests = " ".join(sorted(_digest(salt, spelling) for spelling in spellings))
    return HashedTerm(len(key), _end_byte(salt, key[:_END_LETTERS]), _end_byte(salt, key[-_END_LETTERS:]), digests)


def find_hashed(text: str, terms: Sequence[HashedTerm], salt: str) -> Iterator[Span]:
    """Yields where the terms are, in no order and perhaps overlapping."""
    if not terms:
        return
    letters = Letters(text)
    edges = sorted(letters.word_edges)
    lengths = {min(term.letters, _END_LETTERS) for term in terms}
    by_head: dict[str, list[int]] = defaultdict(list)
    by_tail: dict[str, list[int]] = defaultdict(list)
    for length, edge in itertools.product(lengths, edges):
        by_head[_end_byte(salt, letters.squeezed[edge : edge + length])].append(edge)
        by_tail[_end_byte(salt, letters.squeezed[edge - length : edge])].append(edge)
    for term in terms:
        starts, ends = by_head[term.head], by_tail[term.tail]
        digests = frozenset(term.digests.split())
        for run in _runs_of_words(edges, starts, ends, term.letters):
            start, end = letters.span(*run)
            spellings = _spellings(text[start:end], term.letters)
            if any(_digest(salt, spelling) in digests for spelling in spellings):
                yield start, end
        if term.letters >= matching.MIN_FOR_JOINING:
            # Joined to a neighbour, it must be spelt right.
            for start in {*starts, *(end - term.letters for end in ends if end >= term.letters)}:
                key = letters.squeezed[start : start + term.letters]
                if _digest(salt, key) in digests:
                    yield from matching.find_joined(letters, key, start)


def _runs_of_words(edges: list[int], starts: list[int], ends: list[int], length: int) -> set[Span]:
    """The runs of whole words, of about `length` letters, that have one of these starts or ends."""
    shortest, longest = max(length - 1, 1), length + _MAX_EXTRA_LETTERS

    def edges_within(low: int, high: int) -> list[int]:
        return edges[bisect_left(edges, low) : bisect_right(edges, high)]

    runs = {(start, end) for start in starts for end in edges_within(start + shortest, start + longest)}
    return runs | {(start, end) for end in ends for start in edges_within(end - longest, end - shortest)}


def _spellings(written: str, length: int) -> Iterator[str]:
    """What a term of `length` letters may have been hashed as, if `written` is that term with at most one slip."""
    if length < matching.MIN_FOR_LOOK_ALIKES:
        yield " ".join(words_of(written))
        return
    key = matching.squeeze(written)
    yield key
    if length < matching.MIN_FOR_ONE_EDIT or matching.PHRASE_END.search(written):
        return
    if len(key) == length - 1:
        yield from (key[:place] + _ANY_LETTER + key[place:] for place in range(length))
    elif len(key) == length:
        yield from (key[:place] + _ANY_LETTER + key[place + 1 :] for place in range(length))
        yield from (key[:place] + key[place + 1] + key[place] + key[place + 2 :] for place in range(1, length - 1))
    elif len(key) == length + 1:
        # Not the first or last letter, which may be a word of its own.
        yield from (key[:place] + key[place + 1 :] for place in range(1, length))


def _digest(salt: str, spelling: str) -> str:
    return hashlib.blake2b(f"{salt}:{spelling}".encode(), digest_size=_DIGEST_BYTES).hexdigest()


@functools.lru_cache(maxsize=2**15)
def _end_byte(salt: str, letters: str) -> str:
    return _digest(salt, f"<{letters}>")[:2]
