"""libvips, set up for a worker that reads other people's files."""

from functools import cache
from types import ModuleType


@cache
def libvips() -> ModuleType:
    """Imports and sets up pyvips. It is loaded on first use, since most slides never need it."""
    import pyvips

    pyvips.block_untrusted_set(state=True)
    pyvips.concurrency_set(1)  # Its default is a thread for each of the machine's cores, in every worker.
    pyvips.cache_set_max(0)  # It would keep files open, and give the old pixels of one that was replaced.
    return pyvips
