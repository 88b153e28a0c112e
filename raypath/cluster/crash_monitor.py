"""Finds the file that kills its workers. Ray tries a dead worker's job again, but cannot say what it died of."""

from collections import Counter
from collections.abc import Hashable

# A lost node kills a job once. Only the job's own file does so again and again.
DEATHS = 3
NO_FILE = ""


class CrashMonitor:
    """Runs as a Ray actor, and is told of each file before it is touched."""

    def __init__(self) -> None:
        self._at: dict[Hashable, str] = {}
        self._deaths: Counter[tuple[Hashable, str]] = Counter()
        self._deadly: set[str] = set()

    def may_start(self, job: Hashable) -> bool:
        """A job that starts and never ended has died. False if it keeps dying with no file to blame."""
        if job in self._at:
            self._deaths[job, file := self._at[job]] += 1
            if self._deaths[job, file] >= DEATHS and file != NO_FILE:
                self._deadly.add(file)
        self._at[job] = NO_FILE
        return self._deaths[job, NO_FILE] < DEATHS

    def may_touch(self, job: Hashable, file: str) -> bool:
        """False for a file that has killed too many workers, in this job or another."""
        self._at[job] = NO_FILE if file in self._deadly else file
        return file not in self._deadly

    def end(self, job: Hashable) -> None:
        self._at.pop(job, None)
