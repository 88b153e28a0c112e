"""What Ray Tune and MLflow add to 24 trials on the demo cohort.

python -m benchmarks.scale.sweep_overhead DEMO_FOLDER    (after raypath demo --out DEMO_FOLDER)
"""

import sys
import time
from pathlib import Path

import raypath
from raypath.cluster.backend import RayBackend
from raypath.cluster.capacity import capacity
from raypath.experiment.sweep import Sweep

folder = Path(sys.argv[1]).resolve()
cpus = capacity(raypath.load_study(folder / "study.yaml").compute, wants_gpus=False).cpus


class Timed(RayBackend):
    """Prints how long the trials took."""

    def run_trials(self, sweep: Sweep) -> None:
        started_s = time.monotonic()
        super().run_trials(sweep)
        wall_s = time.monotonic() - started_s
        count = len(sweep.trials)
        fitting_s = sum(trial.seconds for trial in sweep.trials) / cpus
        print(
            f"{count} trials took {wall_s:.1f} s on {cpus} cores, against {fitting_s:.1f} s of fitting spread evenly."
        )
        print(f"Overhead, with the start of the actors: {(wall_s - fitting_s) / count:.2f} s a trial.")


# A new output, so that no trial is reused.
raypath.tune(
    folder / "study.yaml",
    f"output=sweep-{int(time.time())}",
    "bag_store=out",
    "models=[{model: mpath_net, epochs: 12}]",
    "controls=false",
    backend=Timed(),
)
