"""Turns the files of a planned study into patients with bags, and writes the ledger."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raypath.errors import InputError
from raypath.experiment.audits.masking_check import MaskingCheck, check_masking, masking_problems
from raypath.experiment.duplicates import Duplicates, duplicate_rows, find_duplicates, group_ids_of
from raypath.experiment.output.folder import Output
from raypath.experiment.plan import Plan
from raypath.inputs.executor import Executor
from raypath.inputs.gathering import Entry, gather
from raypath.inputs.listing import FileListing
from raypath.storage.bags import StoredBag
from raypath.study.cohort import Cohort
from raypath.study.input_settings import ReportInput
from raypath.study.settings import Study
from raypath.training.patients import Patient

_LEDGER_COLUMNS = ("patient", "input", "source", "status", "reason", "instances", "reused")


@dataclass(frozen=True)
class Prepared:
    """A row of the ledger for every listed file, every patient with their bags, and those who share content."""

    plan: Plan
    ledger: list[Entry]
    patients: list[Patient]
    duplicates: list[Duplicates]

    @property
    def study(self) -> Study:
        return self.plan.study

    @property
    def cohort(self) -> Cohort:
        return self.plan.cohort

    @property
    def succeeded(self) -> bool:
        """Whether no file failed."""
        return not self.failures

    @property
    def failures(self) -> list[Entry]:
        return [entry for entry in self.ledger if entry.status == "failed"]

    @cached_property
    def layouts(self) -> dict[str, str]:
        """What the bags of each input of files have in common."""
        stored = {own.input: own.bag for own in self.ledger if own.status == "done" and isinstance(own.bag, StoredBag)}
        return {
            name: listing.recipe.layout(stored[name].manifest)
            for name, listing in self.plan.listings.items()
            if name in stored and isinstance(listing, FileListing)
        }

    @cached_property
    def masking_checks(self) -> dict[str, MaskingCheck]:
        """For each input of masked reports, how closely what is left in them follows the label."""
        checks = {}
        for name, settings in self.plan.study.inputs.items():
            if isinstance(settings, ReportInput) and settings.mask:
                patients = [patient for patient in self.patients if name in patient.bags]
                texts = (patient.read_text(name) for patient in patients)
                checks[name] = check_masking(settings, texts, [patient.label for patient in patients])
        return checks

    @property
    def slides(self) -> list[dict[str, Any]]:
        """A row for each slide that could be read, with the one that has the least tissue first."""
        cohort, inputs = self.plan.cohort, self.plan.study.inputs
        rows = []
        for entry in self.ledger:
            if inputs[entry.input].kind == "slide" and isinstance(entry.bag, StoredBag):
                details = entry.bag.manifest.details
                rows.append(
                    {"patient": entry.patient, "label": cohort.classes[cohort.labels[entry.patient]]}
                    | {"input": entry.input, "source": entry.source, "tiles": entry.instances}
                    | {name: details[name] for name in ("mpp", "mpp_source", "tile_mpp", "ink_fraction")}
                    | {"thumbnail": f"{self.plan.study.store}/{details['thumbnail']}"}
                    | {f"removed_{name}": count for name, count in details["removed"].items()}
                    | {"scenes": entry.bag.manifest.scene_count}
                    | {"scenes_with_tiles": sum(scene["instances"] > 0 for scene in entry.bag.manifest.scenes)}
                )
        return sorted(rows, key=lambda row: row["tiles"])

    @property
    def scans(self) -> list[dict[str, Any]]:
        """A row for each pair of scans that gave cells, with how many were kept and why the others were not."""
        cohort, study = self.plan.cohort, self.plan.study
        rows = []
        for entry in self.ledger:
            if study.inputs[entry.input].kind == "scans" and entry.instances and isinstance(entry.bag, StoredBag):
                details = entry.bag.manifest.details
                rows.append(
                    {"patient": entry.patient, "label": cohort.classes[cohort.labels[entry.patient]]}
                    | {"input": entry.input, "source": entry.source, "nuclei": sum(details["counts"].values())}
                    | details["counts"]
                    | {f"{modality}_planes": details[modality]["planes"] for modality in details["channels"]}
                    | {name: details[name] for name in ("angle_deg", "mirrored", "confidence")}
                    | {"picture": f"{study.store}/{details['picture']}"}
                )
        return rows


def prepare_plan(plan: Plan, executor: Executor) -> Prepared:
    """Prepares a study that has claimed its output."""
    output = Output(plan.study.output)
    ledger, bags = gather(plan.listings, plan.cohort.labels, plan.study.store, executor)
    group_ids = group_ids_of(duplicates := find_duplicates(plan, ledger))
    patients = [
        Patient(patient, bags[patient], label, plan.cohort.sites.get(patient, ""), group_ids.get(patient, ""))
        for patient, label in plan.cohort.labels.items()
    ]
    prepared = Prepared(plan, ledger, patients, duplicates)
    write_ledger(output, ledger)
    output.write_table("slides", prepared.slides)
    output.write_table("scans", prepared.scans)
    output.write_table("duplicates", duplicate_rows(duplicates))
    if problems := masking_problems(prepared.masking_checks, plan.cohort.classes):
        raise InputError(*problems)
    return prepared


def write_ledger(output: Output, ledger: list[Entry]) -> None:
    """Writes `ledger.csv`."""
    output.write_table("ledger", [{name: getattr(entry, name) for name in _LEDGER_COLUMNS} for entry in ledger])
