"""The text of one cell of a table: how it is compared, and how a message quotes it."""

import re
import unicodedata
from collections.abc import Sequence

MISSING = {
    *("", "na", "n/a", "#n/a", "<na>", "nan", "null", ".", "--", "'--", "not reported"),
    *("[not available]", "[not applicable]", "[not evaluated]", "[unknown]", "[discrepancy]", "[pending]"),
}
INVISIBLE = re.compile("[\\x00\\xad\\u200b-\\u200f\\u2060\\ufeff]")
_WHOLE_WITH_DECIMALS = re.compile(r"^(-?\d+)[.,]0{1,2}$")
_LONGEST_QUOTE = 80


def folded(text: str) -> str:
    """Text without the differences of letter case and spacing that typing brings."""
    if text.isascii():  # for speed alone
        return " ".join(text.replace("\0", "").lower().split())
    return " ".join(INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).casefold().split())


def is_missing(cell: str) -> bool:
    """Whether a cell is empty or holds a usual word for that. Never asked of an id."""
    return cell.casefold() in MISSING


def category_name(cell: str) -> str:
    """A cell as the name of a category: `1.0` is `1`, and a missing one is ""."""
    return "" if is_missing(cell) else _WHOLE_WITH_DECIMALS.sub(r"\1", cell)


def category_key(cell: str) -> str:
    """What all spellings of one category, such as a label, have in common."""
    return folded(category_name(cell)).removesuffix(".")


def id_key(patient: str) -> str:
    """What ids have in common that are too alike to be different patients'."""
    return folded(patient).removesuffix(".0")


def shortened(cell: str) -> str:
    """A cell as a message may show it. A long one may be a report, so none of its words are shown."""
    if len(cell) > _LONGEST_QUOTE:
        return f"<text of {len(cell):,} characters>"
    return " ".join(cell.splitlines())


def quoted(cells: Sequence[str], most: int = 5) -> str:
    """The first few cells or names, for a message."""
    shown = ", ".join(f"'{shortened(cell)}'" for cell in cells[:most])
    return f"{shown} and {len(cells) - most:,} more" if len(cells) > most else shown
