"""Time and peak memory of `raypath train` on 2,000 and 20,000 prepared patients.

It is the driver's whole path: plan, look-up, duplicates, statistics, MLflow, case pages and report. Two folds of
`logistic`, of its single-input forms and of the controls are fitted in the same process, and timed apart.
"""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import raypath
from benchmarks.memory import peak_memory_gb
from benchmarks.scale.planted_slides import planted_study
from raypath.experiment.backend import InProcessBackend
from raypath.models.fits import Fit
from raypath.study.settings import Compute
from raypath.training.context import Context
from raypath.training.patients import Patient

_PATIENTS = (2_000, 20_000)


def measure(study: Path) -> dict[str, float]:
    """Trains a study in this process. Returns the CPU seconds of each phase, the peak memory and the score."""
    seconds = {}

    class Timed(InProcessBackend):
        def run_fits(self, fits: Sequence[Fit], patients: Mapping[str, Patient], compute: Compute) -> dict[str, str]:
            seconds["before_s"] = time.process_time()
            for fit in fits:
                fit.run(patients, Context(threads=1))
            seconds["fits_s"] = time.process_time() - seconds["before_s"]
            return {}

    shutil.rmtree(study.parent / "out/cache/fits", ignore_errors=True)
    result = raypath.train(study, backend=Timed()).results["logistic"]
    seconds["after_s"] = time.process_time() - sum(seconds.values())
    return seconds | {"peak_gb": peak_memory_gb(), "auc": result.score("auc"), "scored": len(result.patients)}


def main() -> None:
    runs = []
    for patients in _PATIENTS:
        command = [sys.executable, "-m", "benchmarks.scale.cohort_scaling", str(planted_study(patients))]
        run = json.loads(subprocess.check_output(command).splitlines()[-1])
        runs.append(run)
        if run["scored"] != patients or run["auc"] < 0.7:
            raise SystemExit(f"The planted signal was missed: {run}")
        print(
            f"{patients:,} patients: {run['before_s']:.1f} CPU seconds before the fits, {run['fits_s']:.1f} in them "
            f"and {run['after_s']:.1f} after; peak {run['peak_gb']:.2f} GB"
        )
    small_s, large_s = (run["before_s"] + run["fits_s"] + run["after_s"] for run in runs)
    growth_kb = 1e6 * (runs[1]["peak_gb"] - runs[0]["peak_gb"]) / (_PATIENTS[1] - _PATIENTS[0])
    print(f"Ten times the patients take {large_s / small_s:.1f}× as long, and {growth_kb:.0f} kB more for each")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(Path(sys.argv[1]))))
    else:
        main()
