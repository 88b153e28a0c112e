"""Cuts text into passages that an encoder reads whole."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise


def cut_passages(text: str, tokens: Sequence[tuple[int, int]], limit: int) -> list[tuple[int, int, int]]:
    """Divides all of a text into passages of similar length, ending at sentences or else at words where it can.

    Args:
        text: The text.
        tokens: Each token's first and end character.
        limit: The most tokens in a passage.

    Returns:
        Each passage's first character, end character and number of tokens.
    """

    def quality_of_cut(cut: int, even_cut: int) -> tuple[bool, bool, int]:
        """Ranks a cut before this token: best after a sentence, then between words, then nearest to `even_cut`."""
        end = tokens[cut - 1][1]
        between_words = text[end : end + 1].isspace()
        between_sentences = between_words and (text[end - 1] in ".;!?" or text[end] == "\n")
        return between_sentences, between_words, -abs(cut - even_cut)

    cuts = [0]
    while len(tokens) - cuts[-1] > limit:
        start = cuts[-1]
        remaining = len(tokens) - start
        even_cut = start + round(remaining / math.ceil(remaining / limit))
        earliest = start + max(1, limit // 2)
        latest = min(start + limit, len(tokens) - limit // 4)
        cuts.append(max(range(earliest, latest + 1), key=partial(quality_of_cut, even_cut=even_cut)))
    cuts.append(len(tokens))
    return [(tokens[first][0], tokens[end - 1][1], end - first) for first, end in pairwise(cuts) if end > first]
