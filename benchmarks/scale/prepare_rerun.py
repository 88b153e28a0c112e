"""`raypath prepare` with nothing to do, on 2,000 slides, timed as a whole command."""

import csv
import resource
import subprocess
import sys
import time

from benchmarks.scale.planted_slides import planted_study

_SLIDES = 2000
_ROUNDS = 3


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(*arguments: object) -> str:
    """Runs Python with these arguments a few times, and describes the times of the fastest run."""
    rounds = []
    for _ in range(_ROUNDS):
        started_s = time.perf_counter()
        cpu_before_s = _children_cpu_s()
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        rounds.append((time.perf_counter() - started_s, _children_cpu_s() - cpu_before_s))
    wall_s, cpu_s = min(rounds)
    return f"{wall_s:.1f} s ({cpu_s:.1f} CPU seconds)"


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
