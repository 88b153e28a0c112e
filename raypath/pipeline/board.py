"""Where training workers take their next fit and the driver sees how far they are."""


class Board:
    """Runs as a Ray actor, so it outlives a group of workers that is restarted."""

    def __init__(self, unclaimed: list[int]) -> None:
        self._unclaimed = unclaimed
        self._claims: dict[int, int] = {}
        self._shares: dict[int, float] = {}
        self._errors: dict[int, str] = {}

    def claim(self, rank: int) -> int | None:
        """The next fit for a worker: first the one that it was killed in, if any."""
        if rank not in self._claims and self._unclaimed:
            self._claims[rank] = self._unclaimed.pop(0)
        return self._claims.get(rank)

    def advance(self, fit: int, share: float) -> None:
        self._shares[fit] = max(share, self._shares.get(fit, 0))

    def finish(self, fit: int, error: str | None = None) -> None:
        self._shares[fit] = 1
        self._claims = {rank: claimed for rank, claimed in self._claims.items() if claimed != fit}
        if error:
            self._errors[fit] = error

    def is_finished(self, fit: int) -> bool:
        return self._shares.get(fit) == 1

    def done(self) -> float:
        """The number of fits that are done, counting those under way by their share."""
        return sum(self._shares.values())

    def errors(self) -> dict[int, str]:
        return self._errors
