"""The patients and folds that every model of a run shares."""

from dataclasses import asdict, dataclass

from raypath.errors import RunError
from raypath.learning.patients import Patient
from raypath.models.bundle import Card
from raypath.models.fits import Fit
from raypath.pipeline.capacity import capacity
from raypath.pipeline.cluster import is_embedded
from raypath.pipeline.prepare import Prepared
from raypath.pipeline.twins import leaders_of
from raypath.storage import files
from raypath.study.cell_settings import CellSettings
from raypath.study.model_choice import Training
from raypath.study.model_settings import EnsembleSettings, ModelSettings
from raypath.study.splits import Fold, untrainable


@dataclass(frozen=True)
class Bench:
    """Folds are the planned ones less the patients with nothing usable, so that mending a file moves nobody else.

    Patients who share identical content go where the first of them was planned.
    """

    prepared: Prepared
    patients: dict[str, Patient]
    folds: list[Fold]

    @classmethod
    def of(cls, prepared: Prepared) -> "Bench":
        """Raises a RunError if too few patients are left."""
        plan, failures = prepared.plan, prepared.failures
        patients = {patient.id: patient for patient in prepared.patients if patient.bags}
        lost = {entry.patient for entry in failures} - set(patients)
        leaders = leaders_of(prepared.twins)
        folds = [fold for planned in plan.folds if (fold := planned.among(patients).joining(leaders)).test]
        problems = untrainable(folds, plan.cohort) if folds else ["No test patient has a usable input."]
        if problems and leaders:
            problems.append(f"{len(leaders)} patients share content, and were kept together. See duplicates.csv.")
        if len(lost) > plan.study.max_lost * len(prepared.patients):
            problems = [
                f"{len(lost)} of {len(prepared.patients)} patients were lost to failed files, which is more than "
                f"max_lost ({plan.study.max_lost:.0%}). Mend the files, or raise max_lost."
            ]
        if problems:
            listed = [f"{entry.source}: {entry.reason}" for entry in failures[:10]]
            raise RunError("\n".join([*listed, *problems, f"{plan.study.output}/ledger.csv accounts for every file."]))
        return cls(prepared, patients, folds)

    def fit(self, model: ModelSettings, fold: Fold) -> Fit:
        """A completed model on a fold."""
        plan, study = self.prepared.plan, self.prepared.plan.study
        card = Card(
            settings=model,
            classes=plan.cohort.classes,
            patient=study.patient,
            label=study.label,
            positive=plan.cohort.positive,
            layouts={name: self.prepared.layouts[name] for name in model.inputs if name in self.prepared.layouts},
            recipes={name: plan.listings[name].recipe.model_dump(mode="json") for name in model.inputs},
            backbones={name: asdict(plan.backbone(name)) for name in model.backbones},
            synthetic=study.synthetic,
        )
        members = [self.fit(member, fold) for member in _members(model)]
        return Fit.keyed(card, fold, self.patients, study.seed, self.team_size(model), study.output, members)

    def team_size(self, model: ModelSettings) -> int:
        """How many workers share each of a model's fits."""
        compute = self.prepared.plan.study.compute
        if not (compute.data_parallel and isinstance(model, Training)):
            return 1
        if stated := compute.workers or (not is_embedded() and compute.gpus):
            return stated
        # The size keys each fit, so a rerun must not take it anew from a cluster that has grown or shrunk.
        uri = f"{self.prepared.plan.study.output}/cache/team-{files.key_of(compute.cpus, compute.gpus)}.json"
        if is_embedded() or (size := files.read_json(uri)) is None:
            room = capacity(compute, wants_gpus=True)
            files.write_json(uri, size := room.gpus or room.cpus)
        return size


def _members(model: ModelSettings) -> tuple[ModelSettings, ...]:
    if isinstance(model, CellSettings) and model.displaced_px and not model.misalign_training:
        return (model.model_copy(update={"displaced_px": 0}),)
    return model.members if isinstance(model, EnsembleSettings) else ()
