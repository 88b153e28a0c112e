"""Makes sure that a study writes over nothing but its own earlier results."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from raypath.errors import InputError
from raypath.pipeline.cluster import is_embedded, off_temporary_folder
from raypath.pipeline.plan import Plan
from raypath.pipeline.sharing import local_networks, local_sources, require_shared
from raypath.storage import files
from raypath.storage.occupancy import occupied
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
        raise InputError(f"{output} cannot be used as `output` ({error}). Mend that, or name another folder.") from None
    if taken:
        raise InputError(
            f"{output} holds {', '.join(taken)}, which raypath would overwrite. Name another folder as `output`."
        )
    if earlier and earlier["name"] != study.name:
        raise InputError(
            f"{output} holds the results of the study '{earlier['name']}'. Name another folder as `output`; "
            f"to reuse the bags, set bag_store: {output}."
        )


@contextmanager
def claimed_output(plan: Plan, as_given: Study | None = None) -> Iterator[None]:
    """Checks the output, keeps other jobs out of it, and records the study's settings in it."""
    study = as_given or plan.study
    check_output(study)
    with occupied(study.output), off_temporary_folder():
        check_output(study)  # a job that has just ended may have been another study
        if not is_embedded():
            backbones = [plan.backbone(name) for own in study.lineup for name in own.settings.backbones]
            networks = [path for path, _ in local_networks(plan.listings, backbones)]
            require_shared([study.output, study.store], [*local_sources(plan.listings), *networks], study.compute)
        files.write_json(f"{study.output}/{_SETTINGS}", study.as_given())
        yield


def leftovers(output: str, models: Collection[str]) -> list[str]:
    """Saved models that this run did not make. They are kept, but must not be taken for its own."""
    saved = {path.partition("/")[0] for path in files.names_below(f"{output}/models")}
    return [f"models/{name}" for name in sorted(saved) if name not in models]
