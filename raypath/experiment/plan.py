"""Everything about a study that its tables decide, before any slide or report is opened."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from raypath.encoders.catalogue import image_encoder
from raypath.encoders.spec import Encoder
from raypath.errors import InputError, Problems
from raypath.inputs.listing import Listing, TableListing, list_files
from raypath.inputs.recipes import Recipe, file_recipe
from raypath.inputs.table.recipe import TableRecipe, rows_of
from raypath.study.cell_settings import CellSettings
from raypath.study.cohort import Cohort, read_cohort
from raypath.study.input_settings import CellsInput, FileInput, ScansInput, SlideInput, TableInput
from raypath.study.selection import LeftOut, select_rows
from raypath.study.settings import Study
from raypath.study.splits import Fold, make_folds
from raypath.tables.patient_tables import read_joined
from raypath.tables.table import Table, read_table


@dataclass(frozen=True)
class Plan:
    """A study with its patients, their folds and what they list."""

    study: Study
    cohort: Cohort
    folds: list[Fold]
    listings: dict[str, Listing]
    backbones: dict[str, Encoder] = field(default_factory=dict)

    def backbone(self, name: str) -> Encoder:
        """A backbone at the one revision that this run uses."""
        if name not in self.backbones:
            self.backbones[name] = image_encoder(name)
        return self.backbones[name]


@dataclass(frozen=True)
class Draft:
    """The parts of a plan that could be made. A study with problems may lack the cohort, the folds or some inputs."""

    cohort: Cohort | None
    folds: list[Fold]
    listings: dict[str, Listing]


def make_plan(study: Study, trained: Mapping[str, Recipe] | None = None) -> Plan:
    """The study's plan, or an InputError with every problem found.

    `trained` has the recipes of the study's saved models, whose tables are then read as they were in training.
    """
    problems = Problems()
    draft = draft_plan(study, read_table(study.cohort, study.patient), problems, trained)
    if problems or draft.cohort is None:
        raise InputError(*problems)
    return Plan(study, draft.cohort, draft.folds, draft.listings)


def draft_plan(study: Study, table: Table, problems: Problems, trained: Mapping[str, Recipe] | None = None) -> Draft:
    """Plans as much of a study as can be planned, and adds to `problems` for the rest."""
    cohort, folds = None, []
    with problems.gathered():
        cohort = read_cohort(study, table)
        folds = make_folds(cohort, study.split, study.seed)
    return Draft(cohort, folds, _list_inputs(study, table, cohort, problems, trained))


def check_backbones(study: Study, problems: Problems) -> None:
    """Downloads the backbones that a study's models name, and adds to `problems` for those that they cannot use."""
    leaves = [leaf for candidate in study.candidates for leaf in candidate.settings.leaves]
    for name, for_cells in sorted(
        {(name, isinstance(leaf, CellSettings)) for leaf in leaves for name in leaf.backbones}
    ):
        from raypath.encoders.networks import load_network
        from raypath.models.cell.networks.backbones import architecture_of

        with problems.gathered():
            (architecture_of if for_cells else load_network)(image_encoder(name))


def _list_inputs(
    study: Study, table: Table, cohort: Cohort | None, problems: Problems, trained: Mapping[str, Recipe] | None = None
) -> dict[str, Listing]:
    """Lists every input that can be listed for the rows that take part, and adds to `problems` for the rest."""
    listings = {}
    with problems.gathered():
        table, left_out = (cohort.table, cohort.left_out) if cohort else select_rows(study, table)
        for name, settings in study.inputs.items():
            with problems.gathered():
                if isinstance(settings, TableInput):
                    saved = trained.get(name) if trained else None
                    listings[name] = _list_table(study, table, cohort, left_out, settings, saved)
                else:
                    listings[name] = _list_files(study, table, cohort, settings)
    return listings


def _list_files(study: Study, cohort_table: Table, cohort: Cohort | None, settings: FileInput) -> Listing:
    patients = cohort_table.cells(study.patient)
    sharing_mpp = [name for name, own in study.inputs.items() if isinstance(own, SlideInput) and not own.mpp_column]
    if len(sharing_mpp) > 1 and cohort_table.find("mpp"):
        raise InputError(
            f"{cohort_table.uri}: column 'mpp' could describe any of {', '.join(sharing_mpp)}. "
            "Rename it, and name it as `mpp_column` of the inputs that it describes."
        )
    classes = cohort.classes if cohort else ()
    listing = list_files(file_recipe(settings, classes, study.label), cohort_table, patients)
    if not listing.sources:
        column = settings.columns[0] if isinstance(settings, ScansInput | CellsInput) else settings.column
        raise InputError(f"{cohort_table.uri}: column '{column}' is empty. Fill it, or remove that input.")
    return listing


def _list_table(
    study: Study, table: Table, cohort: Cohort | None, left_out: LeftOut, settings: TableInput, saved: Recipe | None
) -> Listing:
    patients = set(table.cells(study.patient))
    if settings.file:
        joined = read_joined(settings.file, study.patient, patients, settings.patient)
        table = rows_of(joined, study.patient, patients, [*left_out.unmatched, *left_out.unlabelled])
    roles = ("column", "mpp_column", "mask_column", "brightfield", "fluorescence")
    file_columns = [getattr(other, role, None) for other in study.inputs.values() for role in roles]
    file_columns += ["mpp", "brightfield_mpp", "fluorescence_mpp"]
    reserved = [name for name in (study.patient, study.label, study.site, study.split.column, *file_columns) if name]
    recipe = TableRecipe.for_table(settings, table, reserved)
    if isinstance(saved, TableRecipe):
        recipe = recipe.as_trained(saved)
    rows = recipe.bags(table, study.patient, patients)
    labels = {patient: cohort.classes[cohort.labels[patient]] for patient in rows} if cohort else {}
    return TableListing(recipe, table.uri, rows, recipe.refuse_leaks(table, rows, labels))
