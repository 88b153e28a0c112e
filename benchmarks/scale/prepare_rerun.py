"""`raypath prepare` with nothing to do, on 2,000 slides, timed as a whole command."""

import csv
import resource
import subprocess
import sys
import time

from benchmarks.scale.planted_slides import planted_study

_SLIDES, _ROUNDS = 2000, 3


def timed(*arguments: object) -> str:
    """The best of a few runs."""
    rounds = []
    for _ in range(_ROUNDS):
        started_s, before_s = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        rounds.append(
            (time.perf_counter() - started_s, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before_s)
        )
    return "{:.1f} s ({:.1f} CPU seconds)".format(*min(rounds))


def main() -> None:
    study = planted_study(_SLIDES)
    print(f"{_SLIDES:,} slides: {timed('-m', 'raypath', 'prepare', study)}")
    print(f"Of that, imports: {timed('-c', 'import raypath.cli, raypath.commands.prepare')}")
    with (study.parent / "out/ledger.csv").open() as ledger:
        reused = [row["reused"].lower() for row in csv.DictReader(ledger) if row["input"] == "slide"]
    if reused != ["true"] * _SLIDES:
        raise SystemExit("Not every bag was reused.")


if __name__ == "__main__":
    main()
