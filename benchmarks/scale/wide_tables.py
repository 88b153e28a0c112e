"""CPU time and peak memory of the commands on a table of genes, imports included.

`python -m benchmarks.scale.wide_tables` runs `check` on 1,000 patients and 20,000 genes in several forms, and
`prepare`, `train` and `predict` on one of them. With `large`, it runs `check` on ten times the patients, and on 60,000
genes.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.memory import peak_memory_gb
from benchmarks.workspace import folder

_PLANTED_GENES = 200


def write_study(patients: int, genes: int, form: str, suffix: str) -> Path:
    """A study of one table, in which a few genes are raised in one class. It is written once."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    root = folder(f"wide_tables/{patients}x{genes}-{form}-{suffix}")
    if (study := root / "study.yaml").exists():
        return study
    rng, labels = np.random.default_rng(0), np.arange(patients) % 2
    columns: dict[str, Any] = {"id": [f"p{number}" for number in range(patients)], "label": labels}
    for gene in range(genes):
        values = rng.lognormal(rng.uniform(0, 7) + labels * (gene < _PLANTED_GENES))
        if form == "counts":
            columns[f"G{gene}"] = values.astype(int)
        elif form == "words":
            columns[f"G{gene}"] = pa.array(["WT", "MUT"]).take((values > np.quantile(values, 0.8)).astype(int))
        else:
            numbers = values if form == "unrounded" else values.round(3)
            columns[f"G{gene}"] = pa.array(numbers, mask=rng.random(patients) < 0.02)
    table = root / f"genes.{suffix}"
    if suffix == "parquet":
        parquet.write_table(pa.table(columns), table)
    else:
        options = csv.WriteOptions(delimiter="\t" if suffix == "tsv" else ",", quoting_style="none")
        csv.write_csv(pa.table(columns), table, options)
    settings = {"name": "genes", "cohort": table.name, "patient": "id", "label": "label", "models": ["logistic"]}
    study.write_text(json.dumps(settings | {"inputs": {"genes": {"kind": "table", "columns": "*"}}}))
    return study


def run(command: str, study: Path) -> None:
    """Runs one command in this process, and makes sure of its result."""
    import raypath
    import raypath.cli

    if command == "check":
        if problems := raypath.check(study).problems:
            raise SystemExit("\n".join(problems))
        return

    from raypath.experiment.backend import InProcessBackend

    if command == "prepare":
        shutil.rmtree(study.parent / "out", ignore_errors=True)
        raypath.prepare(study, backend=InProcessBackend())
    elif command == "train":
        auc = raypath.train(study, backend=InProcessBackend()).results["logistic"].score("auc")
        if auc < 0.9:
            raise SystemExit(f"The planted genes were missed: the AUC is {auc:.2f}.")
    else:
        (table,) = study.parent.glob("genes.*")
        raypath.predict(
            study.parent / "out/models/logistic", table, study.parent / "out/new", backend=InProcessBackend()
        )


def measure(command: str, patients: int, genes: int, form: str = "rounded", suffix: str = "csv") -> float:
    """Prints the cost of a command in a new process, and returns its CPU seconds."""
    study = write_study(patients, genes, form, suffix)
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.scale.wide_tables", command, str(study)])
    seconds, peak_gb = json.loads(output.splitlines()[-1])
    size_mb = (study.parent / f"genes.{suffix}").stat().st_size / 1e6
    what = f"{command}, {patients:,} × {genes:,}, {form}, {suffix} of {size_mb:,.0f} MB"
    print(f"{what}: {seconds:.1f} CPU seconds, {peak_gb:.2f} GB", flush=True)
    return seconds


def main(*, large: bool) -> None:
    usual_s = measure("check", 1_000, 20_000)
    if large:
        measure("check", 1_000, 60_000)
        print(f"Ten times the cells take {measure('check', 10_000, 20_000) / usual_s:.1f}× as long")
        return
    for form, suffix in (("unrounded", "csv"), ("counts", "tsv"), ("unrounded", "parquet"), ("words", "csv")):
        measure("check", 1_000, 20_000, form, suffix)
    for command in ("prepare", "train", "predict"):
        measure(command, 1_000, 20_000)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        run(sys.argv[1], Path(sys.argv[2]))
        print(json.dumps([time.process_time(), peak_memory_gb()]))
    else:
        main(large=sys.argv[1:] == ["large"])
