"""Case pages: a file per patient that shows what each model said, and why."""

from collections.abc import Mapping, Sequence
from typing import Any

from raypath.errors import reason_for
from raypath.experiment.output.case_files import page_name, remove_pages
from raypath.explain.findings import Finding, examine
from raypath.explain.heatmaps import key_colours
from raypath.models.saving.saved_model import SavedModel
from raypath.pages.cases import texts
from raypath.pages.cases.cells import galleries
from raypath.pages.cases.slides import scenes_of, slide_views
from raypath.pages.pictures import jpeg_address
from raypath.pages.rendering import render
from raypath.storage import files
from raypath.storage.bags import StoredBag
from raypath.tables.table import Table
from raypath.training.patients import Patient

_MAX_IMAGES, _IMAGE_PX = 12, 768


def write_pages(
    folder: str,
    patients: Sequence[Patient],
    models: Mapping[str, SavedModel],
    notes: Mapping[str, Sequence[str]],
    *,
    tables: Sequence[Table] = (),
    known: Mapping[tuple[str, str], Finding] | None = None,
) -> dict[str, str]:
    """Replaces the case pages in a folder by those of these patients, and returns each one's file name.

    Args:
        folder: Files in it that are not case pages stay.
        patients: With label -1 where it is unknown.
        models: By the name to show.
        notes: By patient, warnings for the top of the page.
        tables: Those that the patients' rows came from, which give categories their names.
        known: By model and patient, answers that need not be worked out again.
    """
    remove_pages(folder)
    names = {}
    for patient in patients:
        findings = [
            examine((known or {}).get((name, patient.id)) or Finding(name, model.card), model, patient)
            for name, model in models.items()
        ]
        names[patient.id] = write_page(folder, patient, findings, notes.get(patient.id, ()), tables)
    return names


def write_page(
    folder: str, patient: Patient, findings: Sequence[Finding], notes: Sequence[str], tables: Sequence[Table]
) -> str:
    """Writes one page, and returns its file name."""
    name, card = page_name(patient.id), findings[0].card
    recipes = {input_name: recipe for finding in findings for input_name, recipe in finding.card.recipes.items()}
    page = render(
        "case.html",
        file_name=name,
        patient=patient.id,
        label=card.classes[patient.label] if patient.label >= 0 else None,
        classes=card.classes,
        synthetic=any(finding.card.synthetic for finding in findings),
        notes=notes,
        findings=findings,
        lacking=[own for own in recipes if own not in patient.bags],
        sections=[
            _section(own, recipe, patient, findings, tables) for own, recipe in recipes.items() if own in patient.bags
        ],
        key_colours=key_colours(),
    )
    files.write_bytes(f"{folder}/{name}", page)
    return name


def _section(
    name: str, recipe: Mapping[str, Any], patient: Patient, findings: Sequence[Finding], tables: Sequence[Table]
) -> dict[str, Any]:
    """What the template shows of one input."""
    stored = [bag for bag in patient.bags[name] if isinstance(bag, StoredBag)]
    readers = [finding for finding in findings if name in finding.card.recipes]
    instance = readers[0].card.instance_of(name)
    section = {"name": name, "instance": instance, "files": len(stored), "readers": readers}
    try:
        match instance:
            case "tile" | "vector":
                views = slide_views(name, recipe["settings"], stored, readers)
                remarks = [f"{bag.manifest.source}: {bag.manifest.reason}." for bag in stored if bag.manifest.reason]
                return section | {"slides": views, "scenes": len(scenes_of(stored)), "remarks": remarks}
            case "passage":
                return section | {"readings": texts.readings(name, patient.bags[name], readers)}
            case "image":
                return section | {"images": [_image(name, bag, readers) for bag in stored[:_MAX_IMAGES]]}
            case "row":
                weighing = [finding for finding in readers if finding.columns.get(name)]
                found = texts.columns(recipe, patient.read(name), [own.columns[name] for own in weighing], tables)
                return section | {"weighing": weighing, "columns": found[: texts.MAX_COLUMNS], "total": len(found)}
            case "cell":
                return section | {"galleries": galleries(name, stored, readers)}
    except Exception as error:  # noqa: BLE001  One input must not cost the page, nor one page the others.
        return section | {"problem": reason_for(error)}


def _image(name: str, bag: StoredBag, findings: Sequence[Finding]) -> dict[str, Any]:
    return {
        "name": bag.manifest.source.rpartition("/")[2],
        "picture": jpeg_address(bag.read_pixels(), _IMAGE_PX),
        "shares": {own.name: own.attention[name][bag.key].weights.sum() for own in findings if name in own.attention},
    }
