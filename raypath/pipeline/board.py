"""Where training workers take their next fit and the driver sees how far they are."""

from collections import Counter

# A death restarts every worker, so a fit may be cut short once or twice through no fault of its own.
_ATTEMPTS = 3


class Board:
    """Runs as a Ray actor, so it outlives a group of workers that is restarted. Fits go by their numbers."""

    def __init__(self, together: list[int], apart: list[int]) -> None:
        self._unclaimed = {True: together, False: apart}
        self._claims: dict[int | None, int] = {}
        self._attempts: Counter[int] = Counter()
        self._shares: dict[int, float] = {}
        self._errors: dict[int, str] = {}

    def claim(self, rank: int | None) -> int | None:
        """The next fit for one worker, or with no rank for all together. First comes one that they died in."""
        unclaimed = self._unclaimed[rank is None]
        if rank in self._claims and self._attempts[self._claims[rank]] == _ATTEMPTS:
            self.finish(self._claims[rank], f"its workers died {_ATTEMPTS} times, perhaps for lack of memory")
        if rank not in self._claims:
            if not unclaimed:
                return None
            self._claims[rank] = unclaimed.pop(0)
        self._attempts[self._claims[rank]] += 1
        return self._claims[rank]

    def advance(self, fit: int, share: float) -> None:
        self._shares[fit] = max(share, self._shares.get(fit, 0))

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
