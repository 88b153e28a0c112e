"""Cuts text into passages that an encoder reads whole."""

import math
from collections.abc import Sequence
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

    def quality_of_cut(before: int) -> tuple[bool, bool, int]:
        end = tokens[before - 1][1]
        between_words = text[end : end + 1].isspace()
        return between_words and (text[end - 1] in ".;!?" or text[end] == "\n"), between_words, -abs(before - even)

    cuts = [0]
    while (left := len(tokens) - cuts[-1]) > limit:
        even = cuts[-1] + round(left / math.ceil(left / limit))
        last = min(cuts[-1] + limit, len(tokens) - limit // 4)
        cuts.append(max(range(cuts[-1] + max(1, limit // 2), last + 1), key=quality_of_cut))
    cuts.append(len(tokens))
    return [(tokens[first][0], tokens[end - 1][1], end - first) for first, end in pairwise(cuts) if end > first]
