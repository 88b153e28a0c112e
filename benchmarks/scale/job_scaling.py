"""What Ray Data itself costs as a cohort grows: jobs that do nothing, handed out as a slide's blocks are."""

import subprocess
import sys
import time

from benchmarks.memory import peak_memory_gb
from raypath.cluster.ray_data import RayData
from raypath.study.settings import Compute


def measure(jobs: int) -> None:
    started_s = time.perf_counter()
    results = RayData(Compute(cpus=2, gpus=0)).encode("nothing", range(jobs), int, lambda device: int)
    first = next(results)
    first_s = time.perf_counter()
    if sorted([first, *results]) != list(range(jobs)):
        raise SystemExit("Jobs were lost or repeated.")
    print(
        f"{jobs:,} jobs: the first ends after {first_s - started_s:.0f} s, then "
        f"{1000 * (time.perf_counter() - first_s) / jobs:.1f} ms each; the driver peaks at {peak_memory_gb():.2f} GB"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]))
    else:
        for count in (4_000, 40_000):
            subprocess.run([sys.executable, "-m", __spec__.name, str(count)], check=True)
