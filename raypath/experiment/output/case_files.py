"""The names of case pages, and how they are told from other files in their folder."""

import re

from raypath.storage import files

_PAGE_NAME = re.compile(r"[\w-]+-[0-9a-f]{12}\.html")
# A page names its own file at its start, so a copy that somebody keeps under another name is not taken for one.
_MARK = 'data-raypath-case="{}"'
_MARK_WITHIN_BYTES = 32_768


def page_name(patient: str) -> str:
    """Returns a file name that is safe on any disk.

    The hash keeps apart ids that differ only in case or punctuation.
    """
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", patient).strip("-")[:60] or "case"
    return f"{readable}-{files.key_of(patient)[:12]}.html"


def pages_in(folder: str) -> list[str]:
    """Returns the names of the case pages that raypath wrote into a folder."""
    names = filter(_PAGE_NAME.fullmatch, files.names_below(folder))
    return [
        name
        for name in names
        if _MARK.format(name).encode() in files.read_start(f"{folder}/{name}", _MARK_WITHIN_BYTES)
    ]


def remove_pages(folder: str) -> None:
    """Removes the case pages that raypath wrote into a folder, and nothing else."""
    for name in pages_in(folder):
        files.remove_file(f"{folder}/{name}")
