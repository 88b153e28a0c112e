"""Makes sure that a study writes over nothing but its own earlier results."""

from collections.abc import Collection

from raypath.errors import InputError
from raypath.storage import files
from raypath.study.settings import Study

_SETTINGS = "raypath-study.json"
_TABLES = (
    *("ledger", "slides", "scans", "predictions", "results", "comparisons", "classes", "subgroups"),
    *("confusion", "roc", "calibration", "phrases", "trials", "importance", "duplicates"),
    *("cell_results", "cell_shares", "cell_comparisons", "misalignment"),
)
_WRITTEN = (
    *(f"{table}.csv" for table in _TABLES),
    *("cell_predictions.parquet", "misalignment.png", "models", "report.html", "cases"),
)


def check_output(study: Study) -> None:
    """Raises an InputError if the output holds another study, or somebody's files under names that raypath uses."""
    output = study.output
    tables = [study.cohort, *(getattr(settings, "file", None) for settings in study.inputs.values())]
    try:
        earlier = files.read_json(f"{output}/{_SETTINGS}")
        taken = [
            name
            for name in _WRITTEN
            if f"{output}/{name}" in tables or (not earlier and files.exists(f"{output}/{name}"))
        ]
    except OSError as error:
        raise InputError(f"{output} cannot be used as `output` ({error}). Name another folder.") from None
    if taken:
        raise InputError(
            f"{output} holds {', '.join(taken)}, which raypath would overwrite. Name another folder as `output`."
        )
    if earlier and earlier["name"] != study.name:
        raise InputError(
            f"{output} holds the results of the study '{earlier['name']}'. Name another folder as `output`; "
            f"to reuse the bags, set bag_store: {output}."
        )


def claim_output(study: Study) -> None:
    """Checks the output, and records the study's settings in it."""
    check_output(study)
    try:
        files.write_json(f"{study.output}/{_SETTINGS}", study.as_given())
    except OSError as error:
        raise InputError(f"{study.output} cannot be written to ({error}). Name another folder as `output`.") from None


def leftovers(output: str, models: Collection[str]) -> list[str]:
    """Saved models that this run did not make. They are kept, but must not be taken for its own."""
    saved = [
        path.rstrip("/").rpartition("/")[2] for path in files.filesystem(output).ls(f"{output}/models", detail=False)
    ]
    return [f"models/{name}" for name in sorted(saved) if name not in models]
