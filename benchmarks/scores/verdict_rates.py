"""How often whole simulated studies end in "Fusion helps", when that is false and when it is true.

    python -m benchmarks.scores.verdict_rates [STUDIES_OF_EACH_KIND] [KIND ...]

A study has 400 patients and two tables of five columns. One column of the first gives an AUC of 0.75. The second is:

    balanced     noise, with classes of equal size
    imbalanced   noise, with classes of 9 to 1
    missing      noise that 60% of one class and 10% of the other lack
    hospital     a code for the patient's hospital. The ten hospitals have 20% to 80% of the second class
    gain         like the first and independent of it, which together makes an AUC of 0.83

Each goes through the code of `raypath train` with the default settings and `models: [stack]`, up to its verdict.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtri

from raypath.experiment.backend import InProcessBackend
from raypath.experiment.experiment import Experiment
from raypath.experiment.fitting import Outcome, fit_and_score
from raypath.experiment.plan import make_plan
from raypath.experiment.preparation import prepare_plan
from raypath.inputs.executor import InProcess
from raypath.study.settings import Study

KINDS = ("balanced", "imbalanced", "missing", "hospital", "gain")
PATIENTS = 400
COLUMNS = 5
HOSPITALS = 10
# The gap between two normal classes that gives an AUC of 0.75.
GAP = np.sqrt(2) * ndtri(0.75)


def cohort(kind: str, seed: int) -> pd.DataFrame:
    """Returns the table of one simulated study, of a kind that the module's docstring describes."""
    rng = np.random.default_rng([KINDS.index(kind), seed])
    hospitals = rng.integers(HOSPITALS, size=PATIENTS)
    shares = {"imbalanced": 0.1, "hospital": np.linspace(0.2, 0.8, HOSPITALS)[hospitals]}.get(kind, 0.5)
    labels = (rng.random(PATIENTS) < shares).astype(int)
    first, second = rng.normal(size=(2, PATIENTS, COLUMNS))
    first[:, 0] += GAP * labels
    if kind == "gain":
        second[:, 0] += GAP * labels
    elif kind == "missing":
        second[rng.random(PATIENTS) < np.where(labels, 0.1, 0.6)] = np.nan
    elif kind == "hospital":
        second = 0.3 * second + rng.normal(size=(HOSPITALS, COLUMNS))[hospitals]
    tables = [pd.DataFrame(first).add_prefix("first_"), pd.DataFrame(second).add_prefix("second_")]
    table = pd.concat(tables, axis=1).assign(id=[f"p{n}" for n in range(PATIENTS)], label=labels)
    return table.assign(hospital=hospitals) if kind == "hospital" else table


def run_study(table: pd.DataFrame, seed: int = 0, **settings: object) -> Outcome:
    """Fits and scores a study of a table. Every group of columns with one prefix, such as `first_`, is an input."""
    prefixes = dict.fromkeys(column.partition("_")[0] for column in table if "_" in column)
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "cohort.csv"), index=False)
        defaults = {
            "name": "simulated",
            "cohort": f"{folder}/cohort.csv",
            "patient": "id",
            "label": "label",
            "seed": seed,
            "inputs": {name: {"kind": "table", "columns": [f"{name}_*"]} for name in prefixes},
            "output": f"{folder}/out",
            "models": ["stack"],
            "site": "hospital" if "hospital" in table else None,
        }
        study = Study.model_validate(defaults | settings)
        experiment = Experiment.of(prepare_plan(make_plan(study), InProcess()))
        return fit_and_score(replace(experiment, measures_importance=False), study.candidates, InProcessBackend())


def answers(kind: str, seeds: Iterable[int]) -> Counter[str]:
    """Runs one study for each seed, and counts how often each verdict was given."""
    return Counter(run_study(cohort(kind, seed), seed).verdict.answer for seed in seeds)


def helps(counts: Mapping[str, int]) -> int:
    """Counts the verdicts that claim a gain, including any that add that the gain was checked."""
    return sum(count for answer, count in counts.items() if answer.startswith("Fusion helps"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", type=int, nargs="?", default=400)
    parser.add_argument("kinds", nargs="*", default=KINDS)
    arguments = parser.parse_args()
    for name in arguments.kinds:
        counts = answers(name, range(arguments.studies))
        print(f"{name}: fusion helps in {helps(counts)} of {arguments.studies}", flush=True)
        for text, times in counts.most_common():
            print(f"  {times:4} {text}", flush=True)
