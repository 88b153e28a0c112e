"""Where training workers take their next fit and the driver sees how far they are."""

from collections import Counter
from collections.abc import Mapping, Sequence

WAIT = -1
# A death restarts every worker, so a fit may be cut short once or twice through no fault of its own.
_ATTEMPTS = 3


class FitQueue:
    """Runs as a Ray actor, so it outlives a group of workers that is restarted. Fits go by their numbers.

    `needs` has the fits that each should start after.
    """

    def __init__(self, together: list[int], apart: list[int], needs: Mapping[int, Sequence[int]]) -> None:
        self._together, self._apart, self._needs = together, apart, needs
        self._suspects: list[int] = []
        self._claims: dict[int | None, int] = {}
        self._attempts: Counter[int] = Counter()
        self._shares: dict[int, float] = {}
        self._errors: dict[int, str] = {}
        self._last_words: dict[int, str] = {}

    def claim(self, rank: int | None) -> int | None:
        """The next fit for one worker, or with no rank for all together, or WAIT. First comes one that they died in."""
        if rank in self._claims and self._attempts[self._claims[rank]] >= _ATTEMPTS:
            self._give_up(rank)
        if rank not in self._claims:
            queue = self._together if rank is None else self._apart
            ready = [fit for fit in queue if all(self._shares.get(need) == 1 for need in self._needs.get(fit, ()))]
            if not (ready or self._claims):
                queue = ready = self._suspects or queue
            if not ready:
                return WAIT if queue else None
            self._claims[rank] = queue.pop(queue.index(ready[0]))
        self._attempts[self._claims[rank]] += 1
        return self._claims[rank]

    def regroup(self, workers: int) -> None:
        """A smaller group has no heirs for the last ranks' fits, so those go back to the head of the queue."""
        for rank in [rank for rank in self._claims if rank is not None and rank >= workers]:
            self._apart.insert(0, self._claims.pop(rank))

    def advance(self, fit: int, share: float) -> None:
        """A fit that gets further than before has not been what killed its workers."""
        if share > self._shares.get(fit, 0):
            self._shares[fit], self._attempts[fit] = share, 1

    def blame(self, fit: int, reason: str) -> None:
        """Records the error that is about to end a worker."""
        self._last_words.setdefault(fit, reason)

    def finish(self, fit: int, error: str | None = None) -> None:
        self._shares[fit] = 1
        self._claims = {rank: claimed for rank, claimed in self._claims.items() if claimed != fit}
        if error:
            self._errors[fit] = error

    def done(self) -> float:
        """The number of fits that are done, counting those under way by their share."""
        return sum(self._shares.values())

    def errors(self) -> dict[int, str]:
        return self._errors

    def _give_up(self, rank: int | None) -> None:
        """Any of the fits that ran side by side may be to blame, so each gets one more try, alone and at the end."""
        fit = self._claims.pop(rank)
        if (self._claims or self._suspects) and self._attempts[fit] == _ATTEMPTS:
            self._suspects.append(fit)
        else:
            self.finish(fit, self._last_words.get(fit, "its workers kept dying, perhaps for lack of memory"))
